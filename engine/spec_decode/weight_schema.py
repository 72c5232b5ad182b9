"""Validates the tensors of a draft model, in a checkpoint or in a weight update."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set

import torch
from torch import Tensor

from rollout.engine.model_loader.weight_schema import DRAFT_PREFIX

D2T_NAME = "d2t"  # draft to target: target_id = draft_id + d2t[draft_id]
T2D_NAME = "t2d"  # target to draft: whether each target id is in the draft vocabulary
EMBEDDING_NAME = "embed_tokens.weight"


class BaseWeightSchema(ABC):
    """A `DraftWeightSchema`. It holds no tensors, so a sender can use it."""

    def __init__(self, shapes: dict[str, torch.Size]) -> None:
        self.shapes = shapes

    @abstractmethod
    def normalize_name(self, name: str) -> str | None:
        """Return the engine's name for a checkpoint's tensor, or None if it is unused."""

    @abstractmethod
    def read_checkpoint(self, path: str, load_format: str) -> dict[str, Tensor] | None:
        """Return a draft checkpoint's tensors by `draft.` name, or None for any other model."""

    def resolve_name(self, name: str) -> str | None:
        """Return the key in `shapes` for a `draft.` name, or None for an unused tensor."""
        resolved_name = self.normalize_name(name.removeprefix(DRAFT_PREFIX))
        if resolved_name is not None and resolved_name not in self.shapes:
            raise ValueError(f"the draft model has no weight named {name!r}")
        return resolved_name

    def check_tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        resolved_name = self.resolve_name(name)
        if resolved_name is None:
            return
        expected_shape = tuple(self.shapes[resolved_name])
        if tuple(shape) != expected_shape:
            raise ValueError(f"{name} has shape {tuple(shape)}, expected {expected_shape}")
        if resolved_name == D2T_NAME:
            if dtype != torch.int64:
                raise ValueError(f"{name} has dtype {dtype}, expected torch.int64")
        elif not dtype.is_floating_point:
            raise ValueError(f"{name} has dtype {dtype}, expected a floating-point dtype")


def check_d2t(d2t: Tensor, target_vocab_size: int, first_draft_id: int = 0) -> None:
    """Raise `ValueError` unless these entries of `d2t` all map to ids of the target."""
    draft_ids = torch.arange(first_draft_id, first_draft_id + len(d2t), device="cpu")
    target_ids = draft_ids + d2t.cpu()
    if ((target_ids < 0) | (target_ids >= target_vocab_size)).any():
        raise ValueError(
            f"{D2T_NAME} maps to token ids outside the target's vocab_size of {target_vocab_size}"
        )


def compute_t2d(d2t: Tensor, target_vocab_size: int) -> Tensor:
    t2d = torch.zeros(target_vocab_size, dtype=torch.bool, device="cpu")
    return t2d.index_fill_(0, d2t + torch.arange(len(d2t), device="cpu"), True)


def check_checkpoint_tensors(
    tensors: dict[str, Tensor],
    expected_shapes: dict[str, torch.Size],
    target_vocab_size: int,
    optional_names: Set[str] = frozenset(),
) -> None:
    """Raise `ValueError` for a missing, unexpected or misshapen tensor, or an invalid `d2t`."""
    missing_names = sorted(expected_shapes.keys() - tensors.keys() - optional_names)
    if missing_names:
        raise ValueError(f"missing tensors: {', '.join(missing_names)}")
    for name, tensor in tensors.items():
        if name not in expected_shapes:
            raise ValueError(f"unexpected tensor {name} for a draft model with this config")
        if tensor.shape != expected_shapes[name]:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, expected {tuple(expected_shapes[name])}"
            )
    if D2T_NAME in tensors:
        check_d2t(tensors[D2T_NAME], target_vocab_size)
