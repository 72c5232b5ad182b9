"""Loads EAGLE checkpoints of every supported format, and saves them in SpecForge's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.model_loader.checkpoint import read_weights
from rollout.engine.model_loader.hub import read_saved_config
from rollout.engine.spec_decode.checkpoint_writer import CheckpointWriter
from rollout.engine.spec_decode.eagle.eagle1 import parse_eagle1_checkpoint
from rollout.engine.spec_decode.eagle.eagle3 import (
    AUX_LAYER_IDS_KEY,
    COPIES_LM_HEAD_KEY,
    FC_BIAS_KEY,
    HIDDEN_NORM_NAME,
    Eagle3Config,
    get_input_norm_aliases,
    parse_eagle3_checkpoint,
)
from rollout.engine.spec_decode.eagle.model import LAYER_NAME, EagleConfig
from rollout.engine.spec_decode.weight_schema import (
    D2T_NAME,
    EMBEDDING_NAME,
    T2D_NAME,
    check_checkpoint_tensors,
    compute_t2d,
)

# Only other training frameworks need these tensors.
UNUSED_NAME_PARTS = ("t2d", "verifier_", "rotary_emb")
# A draft model that is overwritten may differ in these fields. It still loads with the new tensors.
REPLACEABLE_CONFIG_KEYS = (
    AUX_LAYER_IDS_KEY,
    COPIES_LM_HEAD_KEY,
    FC_BIAS_KEY,
    "eagle_config",
    "layer_types",
    "sliding_window",
)

Config = TypeVar("Config", bound=EagleConfig, covariant=True)


@dataclass(frozen=True, kw_only=True)
class EagleCheckpoint(Generic[Config]):
    """A draft model of any EAGLE version: a config and host tensors."""

    config: Config
    tensors: dict[str, Tensor]  # may omit an LM head that is a copy of the target's

    def drop_embedding(self) -> Self:
        """Return a checkpoint that uses the target's embedding."""
        return replace(
            self,
            config=replace(self.config, has_own_embedding=False),
            tensors={name: t for name, t in self.tensors.items() if name != EMBEDDING_NAME},
        )


def normalize_tensor_name(name: str) -> str | None:
    """Return a tensor's name in SpecForge's format, or None if the engine does not use it."""
    if any(part in name for part in UNUSED_NAME_PARTS):
        return None
    if name.endswith(EMBEDDING_NAME):
        return EMBEDDING_NAME
    return name.replace("layers.0.", f"{LAYER_NAME}.")


def load_checkpoint(
    path: str, target_spec: ModelSpec, option_name: str
) -> EagleCheckpoint[EagleConfig]:
    """Load and validate a checkpoint. Errors name `option_name` as the source of `path`."""
    saved_config = read_saved_config(path, option_name)
    try:
        tensors = _select_used_tensors(read_weights(path))
        config: EagleConfig
        if HIDDEN_NORM_NAME in tensors:
            config, tensors = parse_eagle3_checkpoint(saved_config, tensors, target_spec)
        else:
            config, tensors = parse_eagle1_checkpoint(saved_config, tensors, target_spec)
        check_tensors(config, tensors)
    except ValueError as error:
        raise ValueError(f"{option_name} {path!r}: {error}") from error
    return EagleCheckpoint(config=config, tensors=tensors)


class Eagle3CheckpointWriter(CheckpointWriter):
    """Writes SpecForge's format."""

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__(config.saved_config, REPLACEABLE_CONFIG_KEYS)
        self._config = config
        self._aliases = get_input_norm_aliases(config.spec.layer_count)

    def export_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        copies = {alias: tensors[name].clone() for alias, name in self._aliases.items()}
        t2d = compute_t2d(tensors[D2T_NAME], self._config.target_vocab_size)
        return tensors | copies | {T2D_NAME: t2d}

    def has_matching_tensors(self, saved_tensors: dict[str, Tensor]) -> bool:
        config = self._config
        expected_shapes = config.get_weight_shapes()
        expected_shapes[EMBEDDING_NAME] = torch.Size(
            [config.target_vocab_size, config.spec.hidden_size]
        )
        optional_names = (D2T_NAME, EMBEDDING_NAME, LM_HEAD_WEIGHT_NAME)
        shapes = {name: expected_shapes[name] for name in optional_names}
        for name, tensor in _select_used_tensors(saved_tensors.items()).items():
            shapes[self._aliases.get(name, name)] = tensor.shape
        return shapes == expected_shapes


def check_tensors(config: EagleConfig, tensors: dict[str, Tensor]) -> None:
    """Raise `ValueError` unless `tensors` are the weights of a model with `config`."""
    optional_names = {LM_HEAD_WEIGHT_NAME} if config.copies_target_lm_head else set()
    expected_shapes = config.get_weight_shapes()
    check_checkpoint_tensors(tensors, expected_shapes, config.target_vocab_size, optional_names)


def _select_used_tensors(named_tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return the tensors that the engine uses, by normalized name."""
    tensors = {}
    for saved_name, tensor in named_tensors:
        name = normalize_tensor_name(saved_name)
        if name is not None:
            tensors[name] = tensor
    return tensors
