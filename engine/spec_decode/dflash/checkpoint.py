"""Loads DFlash and DSpark checkpoints, at startup and in weight updates, and saves them."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import Tensor

from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.model_loader.checkpoint import read_weights
from rollout.engine.model_loader.hub import fetch_file, read_saved_config
from rollout.engine.model_loader.weight_schema import DRAFT_PREFIX
from rollout.engine.spec_decode.checkpoint_writer import CheckpointWriter
from rollout.engine.spec_decode.dflash.config import DFlashConfig, parse_dflash_config
from rollout.engine.spec_decode.dflash.model import FC_WEIGHT_NAME, get_weight_shapes
from rollout.engine.spec_decode.weight_schema import (
    D2T_NAME,
    EMBEDDING_NAME,
    T2D_NAME,
    BaseWeightSchema,
    check_checkpoint_tensors,
    compute_t2d,
)

# Draft trees are ranked by their noisy scores, so DSpark's confidence head is not used.
UNUSED_NAME_PREFIXES = ("t2d", "verifier_", "rotary_emb.", "confidence_head.")
MASK_EMBEDDING_FILE_NAME = "mask_embedding.pt"
# Enough to reach `fc.weight`, which follows the confidence head, d2t and the embedding.
INSPECTED_TENSOR_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class DFlashCheckpoint:
    """A config and host tensors."""

    config: DFlashConfig
    tensors: dict[str, Tensor]
    saved_config: dict[str, Any]  # the contents of config.json

    def drop_embedding(self) -> "DFlashCheckpoint":
        """Return a checkpoint that uses the target's embedding."""
        return self._drop_tensor(EMBEDDING_NAME, replace(self.config, has_own_embedding=False))

    def drop_lm_head(self) -> "DFlashCheckpoint":
        """Return a checkpoint that uses the target's LM head."""
        return self._drop_tensor(LM_HEAD_WEIGHT_NAME, replace(self.config, has_own_lm_head=False))

    def _drop_tensor(self, dropped_name: str, config: DFlashConfig) -> "DFlashCheckpoint":
        tensors = {name: tensor for name, tensor in self.tensors.items() if name != dropped_name}
        return replace(self, config=config, tensors=tensors)


class DFlashWeightSchema(BaseWeightSchema):
    """The `DraftWeightSchema` of a DFlash or DSpark model."""

    def __init__(self, config: DFlashConfig, target_spec: ModelSpec) -> None:
        super().__init__(get_weight_shapes(config))
        self._config = config
        self._target_spec = target_spec

    def normalize_name(self, name: str) -> str | None:
        if name in (EMBEDDING_NAME, LM_HEAD_WEIGHT_NAME) and name not in self.shapes:
            return None
        return name if _is_tensor_used(name, self._config) else None

    def read_checkpoint(self, path: str, load_format: str) -> dict[str, Tensor] | None:
        first_tensors = islice(read_weights(path, load_format), INSPECTED_TENSOR_COUNT)
        if all(name != FC_WEIGHT_NAME for name, _ in first_tensors):
            return None
        checkpoint = load_dflash_checkpoint(path, self._target_spec, "model_path")
        if not self._config.has_own_embedding:
            checkpoint = checkpoint.drop_embedding()
        if not self._config.has_own_lm_head:
            checkpoint = checkpoint.drop_lm_head()
        if checkpoint.config != self._config:
            raise ValueError(
                f"model_path {path!r} holds a draft model whose config differs from this engine's"
            )
        return {DRAFT_PREFIX + name: tensor for name, tensor in checkpoint.tensors.items()}


class DFlashCheckpointWriter(CheckpointWriter):
    """Writes the format of `checkpoint`, which was loaded from `source_path`.

    Tensors that the engine does not hold, such as DSpark's confidence head, are read from there.
    """

    def __init__(self, checkpoint: DFlashCheckpoint, source_path: str) -> None:
        super().__init__(checkpoint.saved_config)
        self._config = checkpoint.config
        self._source_path = source_path

    def export_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            # Copies, because safetensors rejects tensors that share their storage.
            unused_tensors = {
                name: tensor.clone()
                for name, tensor in read_weights(self._source_path)
                if name not in tensors
            }
        except ValueError as error:
            raise ValueError(
                "saving a DFlash or DSpark model needs the checkpoint at "
                f"speculative_draft_model_path {self._source_path!r}: {error}"
            ) from error
        if D2T_NAME in tensors:
            unused_tensors[T2D_NAME] = compute_t2d(
                tensors[D2T_NAME], self._config.target_vocab_size
            )
        return unused_tensors | tensors

    def has_matching_tensors(self, saved_tensors: dict[str, Tensor]) -> bool:
        shapes = {
            name: tensor.shape
            for name, tensor in saved_tensors.items()
            if _is_tensor_used(name, self._config)
        }
        ignored_shapes = dict.fromkeys((EMBEDDING_NAME, LM_HEAD_WEIGHT_NAME))
        return shapes | ignored_shapes == get_weight_shapes(self._config) | ignored_shapes


def load_dflash_checkpoint(path: str, target_spec: ModelSpec, option_name: str) -> DFlashCheckpoint:
    """Load and validate a checkpoint. Errors name `option_name` as the source of `path`."""
    saved_config = read_saved_config(path, option_name)
    try:
        config = parse_dflash_config(saved_config, target_spec)
        if fetch_file(path, MASK_EMBEDDING_FILE_NAME, option_name) is not None:
            raise ValueError(f"a separate {MASK_EMBEDDING_FILE_NAME} is not supported")
        tensors = {
            name: tensor for name, tensor in read_weights(path) if _is_tensor_used(name, config)
        }
        has_reduced_vocabulary = config.spec.vocab_size < config.target_vocab_size
        config = replace(
            config,
            has_own_embedding=EMBEDDING_NAME in tensors,
            has_own_lm_head=has_reduced_vocabulary or LM_HEAD_WEIGHT_NAME in tensors,
        )
        check_checkpoint_tensors(tensors, get_weight_shapes(config), config.target_vocab_size)
    except ValueError as error:
        raise ValueError(f"{option_name} {path!r}: {error}") from error
    return DFlashCheckpoint(config=config, tensors=tensors, saved_config=saved_config)


def _is_tensor_used(name: str, config: DFlashConfig) -> bool:
    if name == D2T_NAME:
        return config.spec.vocab_size < config.target_vocab_size
    return not name.startswith(UNUSED_NAME_PREFIXES)
