"""Refuses the options that a model or a device does not support."""

import torch

from rollout.engine.config import EngineConfig
from rollout.engine.layers.spec import ModelSpec

HOPPER_MAJOR_VERSION = 9


def check_options_are_supported(
    config: EngineConfig, spec: ModelSpec, dtype: torch.dtype, device: torch.device
) -> None:
    if (config.context_length or 0) > spec.max_context_length:
        raise ValueError(
            f"context_length {config.context_length} exceeds the model's "
            f"{spec.max_context_length} positions"
        )
    if spec.is_quantized or spec.kv_dtype is not None:
        _check_fp8_is_supported(config, spec, device)
    if config.enable_deterministic_inference and device.type == "cuda":
        _check_determinism_is_supported(spec, dtype, device)
    if config.enable_lora and spec.is_quantized:
        raise ValueError("enable_lora is not supported with FP8 weights")
    if config.enable_return_routed_experts and spec.moe is None:
        raise ValueError("enable_return_routed_experts needs a model with experts")


def _check_fp8_is_supported(config: EngineConfig, spec: ModelSpec, device: torch.device) -> None:
    option = f"kv_cache_dtype={config.kv_cache_dtype!r}"
    if spec.is_quantized:
        option = "quantization='fp8'"
    if spec.has_block_scales:
        option = "an FP8 checkpoint without the override quantization_config=null"
    if device.type == "cuda" and not _is_hopper(device):
        raise ValueError(
            f"{option} needs a Hopper GPU or the CPU, not {torch.cuda.get_device_name(device)}"
        )
    if spec.kv_dtype is not None and spec.latent is not None:
        raise ValueError(
            f"kv_cache_dtype={config.kv_cache_dtype!r} is not supported with latent attention"
        )
    if config.enable_deterministic_inference:
        raise ValueError(f"{option} is not supported with enable_deterministic_inference")


def _check_determinism_is_supported(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device
) -> None:
    if dtype != torch.bfloat16 or not _is_hopper(device):
        raise ValueError(
            "enable_deterministic_inference needs the CPU, or a Hopper GPU and dtype 'bfloat16'"
        )
    sizes = (spec.hidden_size, spec.intermediate_size, spec.query_size)
    if any(size % 8 for size in sizes):
        raise ValueError(
            "enable_deterministic_inference needs hidden, intermediate and query sizes on each "
            f"GPU that are multiples of 8, not {sizes}"
        )


def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == HOPPER_MAJOR_VERSION
