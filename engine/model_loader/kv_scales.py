"""The calibrated `k_scale` and `v_scale` tensors of a quantized checkpoint, for an FP8 KV cache.

A scale is used as a lower bound: a key or value that would saturate gets its own, larger scale. So
scales that an update omits can be kept, even if the new weights exceed their range.
"""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.layers.weight_table import WeightTable

# The columns of `LayerKV.min_scales` that a tensor sets. `kv_scale` is from older checkpoints.
COLUMNS_BY_SUFFIX = {".k_scale": slice(0, 1), ".v_scale": slice(1, 2), ".kv_scale": slice(0, 2)}
KV_SCALE_SUFFIXES = tuple(COLUMNS_BY_SUFFIX)
# A scale belongs to the attention module, or to a submodule such as `k_proj`.
ATTENTION_PREFIX_PATTERN = re.compile(r"model\.layers\.\d+\.self_attn\.")


def is_kv_scale_name(name: str) -> bool:
    return name.endswith(KV_SCALE_SUFFIXES)


class KVScaleSchema:
    """Validates KV scales and writes them. `spec` describes the whole model."""

    def __init__(self, spec: ModelSpec) -> None:
        self._kv_head_count = spec.kv_head_count
        self._layer_by_prefix: dict[str, int] = {}
        for index, layer in enumerate(spec.layers):
            if spec.has_kv_scales and not layer.is_recurrent:
                prefix = f"model.layers.{index}.self_attn."
                self._layer_by_prefix[prefix] = len(self._layer_by_prefix)

    def find_layer(self, name: str) -> int | None:
        """Return a scale's index among the attention layers, or None if the scale is unused."""
        match = ATTENTION_PREFIX_PATTERN.match(name)
        return None if match is None else self._layer_by_prefix.get(match.group())

    def check_tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        if math.prod(shape) not in (1, self._kv_head_count):
            raise ValueError(
                f"{name} has shape {tuple(shape)}: expected one scale, or one for each of the "
                f"num_key_value_heads={self._kv_head_count}"
            )
        if not dtype.is_floating_point or dtype.itemsize == 1:
            raise ValueError(f"{name} must hold 16-, 32- or 64-bit floats, not {dtype}")

    def write_scale(self, name: str, tensor: Tensor, table: WeightTable, out: Tensor) -> None:
        """Write this rank's heads to `out`, which has the shape [attention layers, KV heads, 2]."""
        # Workers receive the model's dtype, so converting first makes all transports agree.
        scales = tensor.to(table.dtype).reshape(-1, 1)
        if not (scales.isfinite() & (scales >= 0)).all():
            raise ValueError(f"{name} must be finite and not negative, but is {tensor.tolist()}")
        first_head = table.tp_rank * self._kv_head_count // table.tp_size
        local_scales = scales.expand(self._kv_head_count, 1).narrow(0, first_head, out.shape[1])
        columns = COLUMNS_BY_SUFFIX[name[name.rindex(".") :]]
        out[self.find_layer(name), :, columns].copy_(local_scales)
