"""Reads an MTP head from the target's checkpoint, and saves and loads it as a draft model.

A saved head has the target checkpoint's names, with a tensor for each expert, and `d2t`.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.model_loader.checkpoint import read_weights
from rollout.engine.model_loader.dummy_weights import generate_dummy_weights
from rollout.engine.model_loader.hub import CONFIG_FILE_NAME, fetch_file, read_saved_config
from rollout.engine.model_loader.loader import read_mtp_tensors
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_loader.weight_schema import DRAFT_PREFIX, normalize_weight_name
from rollout.engine.models.mtp import MtpWeights, build_mtp_head_spec
from rollout.engine.spec_decode.checkpoint_writer import CheckpointWriter
from rollout.engine.spec_decode.eagle.checkpoint import EagleCheckpoint, check_tensors
from rollout.engine.spec_decode.eagle.mtp import MtpConfig
from rollout.engine.spec_decode.weight_schema import D2T_NAME, BaseWeightSchema

logger = logging.getLogger("rollout")

SAVED_CONFIG = {"architectures": ["MtpDraftModel"]}
# A head that the engine trains drafts only this many tokens, which training chooses by frequency.
DRAFT_VOCAB_SIZE = 32768
# Every rank holds the whole head, and uploads it after each release. "auto" skips a larger one.
MAX_AUTO_PARAMETER_COUNT = 2 * 10**9
# Without these, a head starts with the lowest token ids and the target's LM head.
VOCABULARY_NAMES = (D2T_NAME, LM_HEAD_WEIGHT_NAME)
WEIGHTLESS_LOAD_FORMATS = ("dummy", "none")
WEIGHT_PATTERNS = ("*.safetensors", "*.bin")


class MtpWeightSchema(BaseWeightSchema):
    """The `DraftWeightSchema` of an MTP head."""

    def __init__(self, config: MtpConfig) -> None:
        super().__init__(config.get_weight_shapes())
        self._config = config

    def normalize_name(self, name: str) -> str | None:
        return name

    def read_checkpoint(self, path: str, load_format: str) -> dict[str, Tensor] | None:
        has_config = fetch_file(path, CONFIG_FILE_NAME) is not None
        if not (has_config and is_saved_head(read_saved_config(path, "model_path"))):
            return None
        tensors = _read_saved_tensors(path, self._config, "model_path")
        return {DRAFT_PREFIX + name: tensor for name, tensor in tensors.items()}


class MtpCheckpointWriter(CheckpointWriter):
    def __init__(self, config: MtpConfig) -> None:
        super().__init__(SAVED_CONFIG)
        self._shapes = config.get_weight_shapes()

    def export_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if name != LM_HEAD_WEIGHT_NAME}

    def has_matching_tensors(self, saved_tensors: dict[str, Tensor]) -> bool:
        shapes = {name: tensor.shape for name, tensor in saved_tensors.items()}
        ignored_shapes = dict.fromkeys(VOCABULARY_NAMES)
        return shapes | ignored_shapes == self._shapes | ignored_shapes


def is_saved_head(saved_config: dict[str, Any]) -> bool:
    return saved_config.get("architectures") == SAVED_CONFIG["architectures"]


def create_updatable_head(
    config: EngineConfig, target_spec: ModelSpec
) -> EagleCheckpoint[MtpConfig]:
    """Return a head over the whole vocabulary, whose weights arrive with the target's.

    It has no tensors, or random ones if the engine reads no checkpoint.
    """
    mtp_config = MtpConfig(
        spec=build_mtp_head_spec(target_spec), target_vocab_size=target_spec.vocab_size
    )
    if config.load_format not in WEIGHTLESS_LOAD_FORMATS:
        _check_checkpoint_has_head(config, target_spec)
        return EagleCheckpoint(config=mtp_config, tensors={})
    logger.warning(
        "With load_format=%r the MTP head is random, and its drafts are rejected until a weight "
        "update includes it.",
        config.load_format,
    )
    weights = MtpWeights(mtp_config.spec, torch.bfloat16, _allocate_on_host)
    tensors = {chunk.name: chunk.rows for chunk in generate_dummy_weights(weights, seed=0)}
    return EagleCheckpoint(config=mtp_config, tensors=tensors)


def find_target_head(
    config: EngineConfig, model_info: ModelInfo
) -> EagleCheckpoint[MtpConfig] | None:
    """Return the head in the target's checkpoint over a reduced vocabulary, if it has a usable one.

    Many fine-tuned checkpoints have none, although their config.json describes one.
    """
    if model_info.mtp is None:
        return None
    mtp_config = _build_reduced_config(model_info)
    try:
        _check_head_size(mtp_config)
        path, load_format = _locate_target_weights(config, model_info)
        tensors = read_mtp_tensors(replace(model_info.spec, mtp=model_info.mtp), path, load_format)
        tensors = _complete_tensors(tensors, mtp_config)
    except ValueError as error:
        logger.info("speculative_algorithm='auto' does not draft with an MTP head: %s", error)
        return None
    return EagleCheckpoint(config=mtp_config, tensors=tensors)


def load_saved_head(path: str, model_info: ModelInfo) -> EagleCheckpoint[MtpConfig]:
    """Load the output of `MtpCheckpointWriter`."""
    option_name = "speculative_draft_model_path"
    if model_info.mtp is None:
        raise ValueError(
            f"{option_name} {path!r} holds an MTP head, but model_type="
            f"{model_info.hf_config.model_type!r} supports none"
        )
    mtp_config = _build_reduced_config(model_info)
    tensors = _read_saved_tensors(path, mtp_config, option_name)
    return EagleCheckpoint(config=mtp_config, tensors=tensors)


def _build_reduced_config(model_info: ModelInfo) -> MtpConfig:
    head_spec = build_mtp_head_spec(replace(model_info.spec, mtp=model_info.mtp))
    return MtpConfig(
        spec=replace(head_spec, vocab_size=min(model_info.vocab_limit, DRAFT_VOCAB_SIZE)),
        target_vocab_size=model_info.spec.vocab_size,
        copies_target_lm_head=True,
    )


def _read_saved_tensors(path: str, config: MtpConfig, option_name: str) -> dict[str, Tensor]:
    try:
        return _complete_tensors(dict(read_weights(path)), config)
    except ValueError as error:
        raise ValueError(f"{option_name} {path!r}: {error}") from error


def _complete_tensors(tensors: dict[str, Tensor], config: MtpConfig) -> dict[str, Tensor]:
    """Validate `tensors`, and return them with a `d2t` if the vocabulary is reduced."""
    if not tensors:
        raise ValueError("the checkpoint has no tensors of an MTP head")
    if config.copies_target_lm_head:
        identity_d2t = torch.zeros(config.spec.vocab_size, dtype=torch.int64, device="cpu")
        tensors = {D2T_NAME: identity_d2t} | tensors
    else:
        tensors = {name: tensor for name, tensor in tensors.items() if name != D2T_NAME}
    check_tensors(config, tensors)
    return tensors


def _check_head_size(config: MtpConfig) -> None:
    parameter_count = sum(shape.numel() for shape in config.get_weight_shapes().values())
    if parameter_count > MAX_AUTO_PARAMETER_COUNT:
        raise ValueError(
            f"it has {parameter_count} parameters, and the limit is {MAX_AUTO_PARAMETER_COUNT}"
        )


def _locate_target_weights(config: EngineConfig, model_info: ModelInfo) -> tuple[str, str]:
    """Return a path and its load format. An engine that reads no checkpoint downloads none."""
    if config.load_format not in WEIGHTLESS_LOAD_FORMATS:
        return config.checkpoint_path, config.load_format
    name = config.model_path
    directory = Path(name).expanduser()
    # The config of a model in memory is in a directory without weights, and names its checkpoint.
    if directory.is_dir() and not any(any(directory.glob(pattern)) for pattern in WEIGHT_PATTERNS):
        name = model_info.hf_config.name_or_path or name
    if Path(name).expanduser().is_dir():
        return name, "auto"
    config_path = try_to_load_from_cache(name, CONFIG_FILE_NAME, revision=config.revision)
    if not isinstance(config_path, str):
        raise ValueError(f"{name!r} is not in the Hugging Face cache")
    return str(Path(config_path).parent), "auto"


def _allocate_on_host(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _check_checkpoint_has_head(config: EngineConfig, target_spec: ModelSpec) -> None:
    assert target_spec.mtp is not None
    prefix = target_spec.mtp.prefix
    for name, _ in read_weights(config.checkpoint_path, config.load_format):
        if normalize_weight_name(name).startswith(prefix):
            return
    raise ValueError(
        f"speculative_algorithm={config.speculative_algorithm!r} needs the MTP head, but "
        f"model_path {config.model_path!r} has no weights named {prefix}*: transformers drops "
        "them when it saves a model"
    )
