"""The result of `Engine.rollout` and `Engine.score`: padded tensors, ready for a loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rollout.arguments import Array, convert_to_list
from rollout.engine.detokenizer import TokenBytesCache
from rollout.engine.media import PromptMedia
from rollout.engine.request import FinishReason, Sample
from rollout.groups import PartialGroup
from rollout.model_inputs import collate_media, map_to_rope_positions
from rollout.sample_output import OutputText, iter_version_spans
from rollout.sampling_masks import SamplingMasks
from rollout.stats import RolloutReport


@dataclass(kw_only=True)
class RolloutBatch:
    """One row for each sample, grouped by prompt.

    Prompts are padded on the left and responses on the right. The masks are true at tokens.
    """

    prompt_ids: Tensor
    prompt_mask: Tensor
    response_ids: Tensor  # Includes the stop token, if there was one.
    response_mask: Tensor
    logprobs: Tensor  # 0 at padding.
    entropies: Tensor | None  # Of the distributions that the logprobs are taken from.
    # The most likely tokens at each response position, in descending order: [rows, positions, k].
    top_token_ids: Tensor | None = None
    top_logprobs: Tensor | None = None  # 0 at padding.
    finish_reasons: list[FinishReason]
    labels: list[Any]  # The label of each row's prompt.
    weight_version: str  # The newest version.
    report: RolloutReport
    # For each token, the ids that it was sampled from. None for a sample without truncation.
    kept_sets: list[SamplingMasks | None] | None
    unfinished: list[PartialGroup]
    _samples: list[Sample] = field(repr=False)
    _token_bytes: TokenBytesCache | None = field(repr=False)

    def __len__(self) -> int:
        return len(self.response_ids)

    def __bool__(self) -> bool:
        """A batch without rows is also true, since it has a report and may have `unfinished`."""
        return True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Make NumPy store a batch as one object. It would otherwise index rows recursively."""
        array = np.empty((), object)
        array[()] = self
        return array

    def __getitem__(self, index: int | slice | Sequence[int] | Array) -> Self:
        """Return a batch of the rows that an integer, a slice, indices or a boolean mask select.

        The tensors keep their widths. `report` and `unfinished` still describe the whole call.
        """
        selected = np.arange(len(self))[convert_to_list(index)]
        if selected.ndim > 1:
            raise IndexError(f"a batch index must have one dimension, not {selected.ndim}")
        rows = np.atleast_1d(selected).tolist()
        changes: dict[str, Any] = {
            name: tensor[rows] for name, tensor in self._get_tensors().items()
        }
        return replace(
            self,
            finish_reasons=[self.finish_reasons[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            kept_sets=None if self.kept_sets is None else [self.kept_sets[row] for row in rows],
            _samples=[self._samples[row] for row in rows],
            **changes,
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Return a batch with the tensors on `device`. This batch does not change."""
        changes: dict[str, Any] = {
            name: tensor.to(device=device, non_blocking=non_blocking)
            for name, tensor in self._get_tensors().items()
        }
        return replace(self, **changes)

    @property
    def input_ids(self) -> Tensor:
        """Each prompt followed by its response. All responses start in the same column."""
        return torch.cat([self.prompt_ids, self.response_ids], dim=1)

    @property
    def attention_mask(self) -> Tensor:
        """1 at the tokens of `input_ids`, and 0 at padding."""
        return torch.cat([self.prompt_mask, self.response_mask], dim=1).long()

    @property
    def position_ids(self) -> Tensor:
        """The position of each token of `input_ids` in its unpadded sequence.

        If a row has media and the model uses M-RoPE, the shape is [3, rows, tokens].
        """
        indices = (self.attention_mask.cumsum(dim=1) - 1).clamp(min=0)
        return map_to_rope_positions(indices, get_row_media(self))

    @property
    def model_inputs(self) -> dict[str, Tensor]:
        """The arguments of the model's forward pass, with the pixels of any images and videos."""
        device = self.prompt_ids.device
        media_inputs = collate_media(get_row_media(self))
        return {
            "input_ids": self.input_ids,
            "attention_mask": self.attention_mask,
            "position_ids": self.position_ids,
            **{name: tensor.to(device) for name, tensor in media_inputs.items()},
        }

    @cached_property
    def versions(self) -> list[str]:
        """The weight versions that sampled any of the tokens."""
        versions = (version for sample in self._samples for version, _ in sample.version_spans)
        return list(dict.fromkeys(versions))

    @cached_property
    def token_versions(self) -> Tensor:
        """For each response token, the index in `versions` of its weights. -1 at padding."""
        version_indices = np.full(self.response_ids.shape, -1)
        for row, sample in zip(version_indices, self._samples, strict=True):
            for version, start, end in iter_version_spans(sample):
                row[start:end] = self.versions.index(version)
        return torch.from_numpy(version_indices).to(self.response_ids.device)

    @property
    def routed_experts(self) -> list[np.ndarray] | None:
        """If requested, each row's expert ids: [prompt + response - 1, layers, top_k], unpadded."""
        arrays = (sample.routed_experts for sample in self._samples)
        return [array for array in arrays if array is not None] or None

    @property
    def errors(self) -> list[str | None]:
        return [sample.error for sample in self._samples]

    @cached_property
    def texts(self) -> list[str]:
        token_bytes = self._token_bytes
        if token_bytes is None:
            raise RuntimeError("texts needs a tokenizer, and the engine has none")
        return [
            OutputText(token_bytes, sample.request).update_text(sample) for sample in self._samples
        ]

    def _get_tensors(self) -> dict[str, Tensor]:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}


class SampleError(RuntimeError):
    """Some samples failed or were aborted.

    `batch` has the whole result. A failed sample is a row with the finish reason "abort", and a
    group with an aborted sample is in `batch.unfinished`.
    """

    def __init__(self, message: str, batch: RolloutBatch | None = None) -> None:
        super().__init__(message)
        self.batch = batch


def get_chat_flags(batch: RolloutBatch) -> list[bool]:
    """Return for each row whether its response is a chat reply."""
    return [sample.request.output_options.is_chat for sample in batch._samples]


def get_row_media(batch: RolloutBatch) -> list[PromptMedia | None]:
    return [sample.request.media for sample in batch._samples]


def check_batch(batch: RolloutBatch, allow_unfinished: bool) -> None:
    """Raise SampleError if a sample failed, or if a group is missing unexpectedly.

    In a padded batch, a failed sample would look like a short response, and a missing group would
    shift the rows after it.
    """
    for index, error in enumerate(batch.errors):
        if error is not None:
            raise SampleError(f"sample {index} failed: {error}", batch)
    if batch.unfinished and not allow_unfinished:
        raise SampleError(f"{len(batch.unfinished)} of the groups were aborted", batch)
