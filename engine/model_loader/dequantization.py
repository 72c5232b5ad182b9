"""Converts the tensors of a quantized checkpoint to floating-point weights, module by module."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from rollout.engine.model_loader.kv_scales import is_kv_scale_name

# The tensors of one module, by the last segment of their names.
ModuleTensors = dict[str, Tensor]
Dequantizer = Callable[[str, ModuleTensors], ModuleTensors]

# Calibrated values that are discarded, since the engine computes each token's own.
STATIC_SCALE_NAMES = frozenset(
    f"{tensor}_{parameter}"
    for tensor in ("input", "output", "q", "k", "v", "kv", "prob")
    for parameter in ("scale", "zero_point", "global_scale")
)


def get_quantization_method(quantization_config: Any) -> str:
    """Return the `quant_method` of a `quantization_config`, or raise if it is not supported."""
    method = quantization_config
    if isinstance(quantization_config, dict):
        method = quantization_config.get("quant_method")
    if not isinstance(quantization_config, dict) or method not in list(DEQUANTIZER_FACTORIES):
        raise ValueError(
            f"quantization_config with quant_method={method!r} is not supported: "
            f"expected one of {', '.join(DEQUANTIZER_FACTORIES)}"
        )
    return str(method)


def create_dequantizer(quantization_config: Any) -> Dequantizer:
    """Raise ValueError for a config that is not supported, or whose library is not installed."""
    method = get_quantization_method(quantization_config)
    if method not in ("fp8", "mxfp4") and find_spec("compressed_tensors") is None:
        raise ValueError(f"quant_method={method!r} needs `pip install rollout-engine[quantized]`")
    return DEQUANTIZER_FACTORIES[method](quantization_config)


def convert_modules(
    tensors: Iterable[tuple[str, Tensor]], convert: Dequantizer
) -> Iterator[tuple[str, Tensor]]:
    """Yield the converted tensors of each module. Its inputs may be in different files."""
    modules: dict[str, ModuleTensors] = defaultdict(dict)
    for name, tensor in tensors:
        module_name, _, local_name = name.rpartition(".")
        if is_kv_scale_name(name):
            yield name, tensor
        elif local_name not in STATIC_SCALE_NAMES:
            modules[module_name][local_name] = tensor
    for module_name, module_tensors in modules.items():
        try:
            converted = convert(module_name, module_tensors)
        except (AssertionError, IndexError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"cannot dequantize {module_name} from {sorted(module_tensors)}: {error!r}"
            ) from error
        for local_name, tensor in converted.items():
            yield f"{module_name}.{local_name}", tensor


def _create_fp8_dequantizer(config: dict[str, Any]) -> Dequantizer:
    return partial(_dequantize_fp8, config.get("weight_block_size"))


def _dequantize_fp8(block_size: list[int] | None, _: str, tensors: ModuleTensors) -> ModuleTensors:
    converted = dict(tensors)
    for scale_name in tensors:
        if not scale_name.endswith(("_scale", "_scale_inv")):
            continue
        name = scale_name.rpartition("_scale")[0]
        weight = tensors[name]
        scales = converted.pop(scale_name)
        if not (weight.is_floating_point() and scales.is_floating_point()):
            raise RuntimeError(
                f"expected FP8 with float scales, not {weight.dtype}, {scales.dtype}"
            )
        scales = scales.float()
        if block_size is not None:
            scales = scales.repeat_interleave(block_size[0], -2)[..., : weight.shape[-2], :]
            scales = scales.repeat_interleave(block_size[1], -1)[..., : weight.shape[-1]]
        elif scales.ndim == 1:
            scales = scales[:, None]
        converted[name] = weight.float() * scales
    return converted


def _create_mxfp4_dequantizer(_config: dict[str, Any]) -> Dequantizer:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def dequantize(_: str, tensors: ModuleTensors) -> ModuleTensors:
        converted = dict(tensors)
        for blocks_name in tensors:
            if blocks_name.endswith("_blocks"):
                name = blocks_name.removesuffix("_blocks")
                converted[name] = convert_moe_packed_tensors(
                    converted.pop(blocks_name), converted.pop(f"{name}_scales")
                )
        return converted

    return dequantize


def _create_compressed_tensors_dequantizer(config: dict[str, Any]) -> Dequantizer:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_name

    if config.get("transform_config"):
        raise ValueError("quantization_config.transform_config is not supported")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("quantization_config.sparsity_config is not supported")
    parsed_config = QuantizationConfig.model_validate(config)
    schemes: list[Any] = list(parsed_config.config_groups.values())

    def find_scheme(module_name: str) -> Any:
        """A target that names the module takes precedence over one that names its class."""
        for scheme in schemes:
            if any(match_name(module_name, target) for target in scheme.targets):
                return scheme
        class_name = "Embedding" if "embed_tokens" in module_name else "Linear"
        for scheme in schemes:
            if class_name in scheme.targets:
                return scheme
        raise KeyError("no entry of config_groups has this module among its targets")

    def dequantize(module_name: str, tensors: ModuleTensors) -> ModuleTensors:
        if "weight_scale" not in tensors:
            return tensors
        scheme = find_scheme(module_name)
        compressor = BaseCompressor.get_value_from_registry(scheme.format or parsed_config.format)
        decompressed = compressor.decompress(tensors, scheme)
        return {name: decompressed[name] for name in ("weight", "bias") if name in decompressed}

    return dequantize


def _create_awq_dequantizer(config: dict[str, Any]) -> Dequantizer:
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    layout = str(config.get("format") or config.get("version") or "gemm").lower()
    if config.get("zero_point") is False:
        raise ValueError("quantization_config.zero_point=False is not supported for AWQ")
    converter = AutoAWQConverter(
        bits=config.get("bits", 4),
        group_size=config.get("group_size", 128),
        version=layout,
        ignore=(),
    )
    decompress = _create_compressed_tensors_dequantizer(converter.update_config(None).to_dict())

    def dequantize(module_name: str, tensors: ModuleTensors) -> ModuleTensors:
        prefix = f"{module_name}."
        repacked = converter.process({prefix + name: tensor for name, tensor in tensors.items()})
        return decompress(
            module_name, {name.removeprefix(prefix): tensor for name, tensor in repacked.items()}
        )

    return dequantize


def _create_gptq_dequantizer(config: dict[str, Any]) -> Dequantizer:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise ValueError(
            f"quantization_config.checkpoint_format={layout!r} is not supported: "
            "expected 'gptq' or 'gptq_v2', without is_marlin_format"
        )
    zero_offset = 1 if layout == "gptq" else 0  # The first version stores each zero point minus 1.

    def dequantize(_: str, tensors: ModuleTensors) -> ModuleTensors:
        if "qweight" not in tensors:
            return tensors
        converted = dict(tensors)
        packed_values = converted.pop("qweight")
        packed_zeros = converted.pop("qzeros")
        scales = converted.pop("scales")
        group_count, output_size = scales.shape
        bit_count = 32 * packed_zeros.shape[1] // output_size  # It may differ by module.
        input_size = 32 * len(packed_values) // bit_count
        default_groups = torch.arange(input_size, device="cpu") * group_count // input_size
        groups = converted.pop("g_idx", default_groups).long()

        # The library subtracts half of the range from every value.
        half_range = 1 << (bit_count - 1)
        shape = torch.Size([input_size, output_size])
        values = unpack_from_int32(packed_values, bit_count, shape, packed_dim=0).int() + half_range
        zeros = unpack_from_int32(packed_zeros, bit_count, scales.shape).int() + half_range
        zeros = (zeros + zero_offset) % (1 << bit_count)
        converted["weight"] = ((values - zeros[groups]) * scales[groups].float()).T
        return converted

    return dequantize


DEQUANTIZER_FACTORIES: dict[str, Callable[[dict[str, Any]], Dequantizer]] = {
    "awq": _create_awq_dequantizer,
    "compressed-tensors": _create_compressed_tensors_dequantizer,
    "fp8": _create_fp8_dequantizer,
    "gptq": _create_gptq_dequantizer,
    "mxfp4": _create_mxfp4_dequantizer,
}
