"""Conversions to and from FP8."""

import torch
from torch import Tensor

from rollout.kernels.fp8 import E4M3, MIN_SCALE, QuantizedTensor
from rollout.kernels.tables import LayerKV


def cast_with_saturation(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to FP8 as a GPU does. Torch's conversion overflows to NaN or infinity."""
    max_value = torch.finfo(dtype).max
    return x.clamp(-max_value, max_value).to(dtype)


def quantize_rows(x: Tensor, out: QuantizedTensor) -> None:
    x = x.float()
    amax = x.abs().amax(1)
    out.scales.copy_((amax * (1 / torch.finfo(E4M3).max)).clamp(min=MIN_SCALE))
    out.data.copy_(cast_with_saturation(x * out.scales.reciprocal()[:, None], E4M3))


def dequantize_kv_pages(kv: LayerKV, pages: Tensor, out: Tensor) -> None:
    assert kv.amax is not None
    scales = kv.amax[pages].movedim(-1, 0)[..., None] / torch.finfo(kv.k.dtype).max
    out.copy_(torch.stack([kv.k[pages].float(), kv.v[pages].float()]) * scales)
