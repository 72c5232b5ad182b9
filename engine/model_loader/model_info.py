"""Reads a checkpoint's config, tokenizer and end-of-sequence tokens."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers import AutoTokenizer

from rollout.engine.config import EngineConfig
from rollout.engine.layers.mtp_spec import MtpSpec
from rollout.engine.layers.pooling import build_pooling_spec
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.model_loader.block_fp8 import enable_block_fp8
from rollout.engine.model_loader.dequantization import create_dequantizer
from rollout.engine.model_loader.hub import (
    CONFIG_FILE_NAME,
    fetch_files,
    read_json,
    read_saved_config,
)
from rollout.engine.model_loader.sentence_transformers import check_last_token_pooling
from rollout.engine.models.mtp import select_mtp_head
from rollout.engine.models.registry import build_model_spec, parse_hf_config
from rollout.engine.models.vision_language import omit_vision_tower
from rollout.kernels.fp8 import KV_DTYPES

logger = logging.getLogger("rollout")

PROCESSOR_TEMPLATE_FILE_NAME = "chat_template.json"
METADATA_FILE_PATTERNS = [
    "*config.json",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "*.model",
    "*.jinja",
    PROCESSOR_TEMPLATE_FILE_NAME,
    "*.index.json",
]
TOKENIZER_FILE_NAMES = ("tokenizer.json", "tokenizer.model", "vocab.json")
GENERATION_CONFIG_FILE_NAME = "generation_config.json"


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Everything about a model except its weights."""

    spec: ModelSpec
    mtp: MtpSpec | None  # of the family, whether or not the checkpoint has such a head
    hf_config: Any  # the transformers config, with `config_overrides` applied
    config_overrides: dict[str, Any]  # the parsed json_model_override_args
    saved_dtype: torch.dtype | None
    dequantized_method: str | None  # the `quant_method` of a checkpoint that loads as floats
    tokenizer: Any  # None if the checkpoint has none
    eos_token_ids: tuple[int, ...]
    vocab_limit: int  # one past the tokenizer's last id; the LM head often has more rows

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class score, if the model is a sequence classifier."""
        return () if self.spec.pooling is None else self.spec.pooling.labels


def read_model_info(config: EngineConfig) -> ModelInfo:
    """Read and validate the metadata of the checkpoint at `config.checkpoint_path`."""
    saved_config = read_saved_config(config.checkpoint_path, "model_path")
    overrides = config.model_overrides
    directory = fetch_files(config.checkpoint_path, METADATA_FILE_PATTERNS)
    eos_token_ids = _read_eos_token_ids(directory, saved_config, overrides)
    quantization_config = saved_config.get("quantization_config")
    if quantization_config:
        create_dequantizer(quantization_config)  # Rejects a format before any rank starts.
    hf_config = parse_hf_config(saved_config, overrides)
    spec = replace(
        build_model_spec(hf_config, config.model_impl),
        pooling=build_pooling_spec(hf_config, config.is_embedding),
        is_quantized=config.quantization == "fp8",
        kv_dtype=KV_DTYPES[config.kv_cache_dtype],
        has_kv_scales=bool(quantization_config) and config.kv_cache_dtype != "auto",
    )
    spec = spec.partition_experts(config.ep_size)
    spec = enable_block_fp8(spec, (saved_config | overrides).get("quantization_config"), config)
    dequantized_method = None
    if quantization_config and not spec.has_block_scales:
        dequantized_method = quantization_config["quant_method"]
    if spec.transformers_config is not None:
        _check_generic_options(config)
    if spec.pooling is not None:
        check_last_token_pooling(config.checkpoint_path)
    if config.language_model_only:
        spec = omit_vision_tower(spec)
    # If config.json omits eos_token_id, the config class supplies a default.
    eos_token_ids |= _parse_eos_token_id(
        hf_config.get_text_config().eos_token_id, directory / CONFIG_FILE_NAME
    )

    # Needed even with skip_tokenizer_init, since it defines the valid ids and an EOS token.
    tokenizer = _load_tokenizer(config, directory)
    vocab_limit = spec.vocab_size
    if tokenizer is not None:
        vocab_limit = min(vocab_limit, max(tokenizer.get_vocab().values()) + 1)
        if tokenizer.eos_token_id is not None:
            eos_token_ids.add(tokenizer.eos_token_id)
    valid_eos_token_ids = [token_id for token_id in eos_token_ids if 0 <= token_id < vocab_limit]
    return ModelInfo(
        spec=select_mtp_head(spec, config),
        mtp=spec.mtp,
        hf_config=hf_config,
        config_overrides=overrides,
        saved_dtype=hf_config.dtype,
        dequantized_method=dequantized_method,
        tokenizer=tokenizer,
        eos_token_ids=tuple(sorted(valid_eos_token_ids)),
        vocab_limit=vocab_limit,
    )


def log_fallbacks(model_info: ModelInfo) -> None:
    """Tell the caller of anything that makes the model slower or larger than it may expect."""
    if model_info.spec.transformers_config is not None:
        logger.warning(
            "model_type=%r runs on the generic backend, which is slower than a native family.",
            model_info.hf_config.model_type,
        )
    if model_info.dequantized_method is not None:
        logger.warning(
            "The checkpoint's %s weights are dequantized as they load: they save no memory, and "
            "its activation scales are not used.",
            model_info.dequantized_method,
        )


def has_tokenizer_files(directory: Path) -> bool:
    return any((directory / name).is_file() for name in TOKENIZER_FILE_NAMES)


def _check_generic_options(config: EngineConfig) -> None:
    options = {
        "quantization": config.quantization,
        "enable_deterministic_inference": config.enable_deterministic_inference,
        "enable_lora": config.enable_lora,
        "enable_return_routed_experts": config.enable_return_routed_experts,
    }
    for name, value in options.items():
        if value:
            raise ValueError(f"{name}={value!r} is not supported by the generic backend")


def _read_eos_token_ids(
    directory: Path, saved_config: dict[str, Any], overrides: dict[str, Any]
) -> set[int]:
    """Return the EOS ids that config.json (or its override) and generation_config.json list."""
    if "eos_token_id" in overrides:
        token_ids = _parse_eos_token_id(overrides["eos_token_id"], "json_model_override_args")
    else:
        config_path = directory / CONFIG_FILE_NAME
        token_ids = _parse_eos_token_id(saved_config.get("eos_token_id"), config_path)
    generation_config_path = directory / GENERATION_CONFIG_FILE_NAME
    if generation_config_path.is_file():
        value = read_json(generation_config_path, dict[str, Any]).get("eos_token_id")
        token_ids |= _parse_eos_token_id(value, generation_config_path)
    return token_ids


def _parse_eos_token_id(value: Any, source: Path | str) -> set[int]:
    try:
        entries = msgspec.convert(value if isinstance(value, list) else [value], list[int | None])
    except msgspec.ValidationError:
        raise ValueError(
            f"{source}: eos_token_id={value!r} must be an integer or a list of integers"
        ) from None
    return {token_id for token_id in entries if token_id is not None}


def _load_tokenizer(config: EngineConfig, model_directory: Path) -> Any:
    """Return the tokenizer, or None if there is no tokenizer_path and the checkpoint has none."""
    directory = model_directory
    if config.tokenizer_path and config.tokenizer_path != config.model_path:
        directory = fetch_files(config.tokenizer_path, METADATA_FILE_PATTERNS, "tokenizer_path")
    if not has_tokenizer_files(directory):
        if config.tokenizer_path:
            raise ValueError(
                f"tokenizer_path {config.tokenizer_path!r} has none of {TOKENIZER_FILE_NAMES}"
            )
        return None
    try:
        # With mistral-common installed, the default backend for Mistral has no Jinja chat template
        # and hides the bytes of partial characters, which the detokenizer needs.
        tokenizer = AutoTokenizer.from_pretrained(
            directory, trust_remote_code=config.trust_remote_code, mistral_format=False
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"cannot read the tokenizer in {directory}: {error}") from error
    # Older vision-language checkpoints keep the template that handles images in this file.
    template_path = directory / PROCESSOR_TEMPLATE_FILE_NAME
    if template_path.is_file() and not (directory / "chat_template.jinja").is_file():
        tokenizer.chat_template = read_json(template_path, dict[str, Any]).get("chat_template")
    return tokenizer
