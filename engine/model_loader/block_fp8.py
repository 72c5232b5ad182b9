"""Block FP8: weights in E4M3 whose `weight_scale_inv` has a multiplier for each 128 x 128 block."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.memory.region import make_meta_arena
from rollout.engine.models.decoder import DecoderWeights
from rollout.kernels.fp8 import E4M3, SCALE_BLOCK_SIZE, QuantizedTensor

SCALE_SUFFIX = "_scale_inv"
E4M3_NAN_BITS = 0x7F  # With either sign. The format has no infinity.


def is_block_fp8_config(quantization_config: Any) -> bool:
    return (
        isinstance(quantization_config, dict)
        and quantization_config.get("quant_method") == "fp8"
        and quantization_config.get("weight_block_size") == [SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE]
    )


def enable_block_fp8(spec: ModelSpec, quantization_config: Any, config: EngineConfig) -> ModelSpec:
    """Return a spec that stores the checkpoint's own FP8 values, or `spec` if that is impossible.

    Unless `config.quantization` is set, it is not done at the price of quantizing other weights.
    """
    if (
        not is_block_fp8_config(quantization_config)
        or spec.transformers_config is not None
        or config.enable_deterministic_inference
    ):
        return spec
    block_spec = replace(spec, is_quantized=True, has_block_scales=True)
    try:
        weights = DecoderWeights(block_spec, torch.bfloat16, 0, config.tp_size, make_meta_arena())
    except ValueError:  # A rank's columns are not whole blocks.
        return spec
    quantized_names = " ".join(f".{name}" for name in weights.table.scales)
    for field in ("modules_to_not_convert", "ignored_layers"):
        for module in quantization_config.get(field) or ():
            if config.quantization is None and _matches_any_weight(module, quantized_names):
                return spec
    return block_spec


def _matches_any_weight(module: str, joined_weight_names: str) -> bool:
    """`module` is consecutive segments of a name, and may have the wildcards `*` and `.*`."""
    pattern = f".{module}.".replace("\\.", ".").replace("language_model.", "")
    if "*" not in pattern:  # A model with experts has too many names to match them one by one.
        return pattern in joined_weight_names
    return bool(fnmatch.filter(joined_weight_names.split(), f"*{pattern.replace('.*', '*')}*"))


def order_scales_first(_module_name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Reorder a module's tensors, so that `BlockFp8Assembler` need not copy a weight."""
    scale_names = [name + SCALE_SUFFIX for name in tensors if tensors[name].dtype == E4M3]
    return {name: tensors[name] for name in scale_names} | tensors


def get_scale_shape(weight_shape: Sequence[int]) -> tuple[int, ...]:
    block_counts = [math.ceil(size / SCALE_BLOCK_SIZE) for size in weight_shape[-2:]]
    return (*weight_shape[:-2], *block_counts)


def is_block_fp8_tensor(name: str, dtype: torch.dtype) -> bool:
    """Return whether a tensor is one half of a pair of FP8 values and their scales."""
    return dtype == E4M3 or name.endswith(SCALE_SUFFIX)


def write_block_fp8(table: WeightTable, name: str, weight: QuantizedTensor) -> Tensor:
    """Copy this rank's shard of `weight`. Return a number that is finite if all its values are."""
    shard = table.shards[name]
    block_size = SCALE_BLOCK_SIZE if shard.dim == 1 else 1
    data = table.tensors[name]
    scales = table.scales[name]
    if shard.length == 0:  # An expert of other ranks.
        return scales.new_zeros(())
    data.copy_(weight.data.narrow(shard.dim, shard.start, shard.length))
    scales.copy_(
        weight.scales.narrow(shard.dim, shard.start // block_size, shard.length // block_size)
    )
    has_nan = (data.view(torch.uint8) & E4M3_NAN_BITS).max() == E4M3_NAN_BITS
    return scales.abs().max().masked_fill(has_nan, torch.nan)


class _HeldRows(NamedTuple):
    chunks: list[Tensor]
    row_count: int


class BlockFp8Assembler:
    """Holds a copy of whichever half of a pair arrives first. They may come in different calls."""

    def __init__(self) -> None:
        self._held: dict[str, _HeldRows] = {}

    def add_rows(
        self, name: str, rows: Tensor, first_row: int, weight_shape: Sequence[int]
    ) -> QuantizedTensor | None:
        """Add consecutive rows of either half. Return the weight once both halves are complete.

        Packed experts are flattened to a matrix, and the scales are repeated for every row.
        """
        rows = rows.flatten(0, -2)
        held = self._held.pop(name, None)
        if held is None or first_row == 0:
            held = _HeldRows(chunks=[], row_count=0)
        if first_row != held.row_count:
            raise ValueError(
                f"chunk of weight {name!r} is out of order: first_row={first_row}, "
                f"expected 0 or {held.row_count}"
            )
        self._held[name] = _HeldRows(chunks=[*held.chunks, rows], row_count=first_row + len(rows))

        weight_name = name.removesuffix(SCALE_SUFFIX)
        scale_name = weight_name + SCALE_SUFFIX
        scale_shape = get_scale_shape(weight_shape)
        if not (
            self._is_complete(weight_name, weight_shape)
            and self._is_complete(scale_name, scale_shape)
        ):
            self._held[name].chunks[-1] = rows.clone()  # The sender may reuse its memory.
            return None
        data = self._pop_tensor(weight_name)
        scales = self._pop_tensor(scale_name).view(scale_shape).to(data.device, torch.float32)
        row_scales = scales.repeat_interleave(SCALE_BLOCK_SIZE, -2)[..., : weight_shape[-2], :]
        return QuantizedTensor(data=data, scales=row_scales.flatten(0, -2))

    def clear(self) -> None:
        self._held.clear()

    def _is_complete(self, name: str, shape: Sequence[int]) -> bool:
        return name in self._held and self._held[name].row_count == math.prod(shape[:-1])

    def _pop_tensor(self, name: str) -> Tensor:
        chunks = self._held.pop(name).chunks
        return chunks[0].contiguous() if len(chunks) == 1 else torch.cat(chunks)
