"""The FP8 formats. Each row has a dynamic scale, so there is no calibration to become stale."""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
KV_DTYPES = {"auto": None, "fp8_e4m3": E4M3, "fp8_e5m2": torch.float8_e5m2}
# The columns that share a scale in a block-scaled weight. In checkpoints, as many rows do too.
SCALE_BLOCK_SIZE = 128
# The scale of a row of zeros.
MIN_SCALE = 1e-30
# Attention over FP8 KV multiplies in fp16, so keys and values saturate at the largest fp16 number.
MAX_KV_AMAX = torch.finfo(torch.float16).max


class QuantizedTensor(NamedTuple):
    """A weight or activation matrix in FP8, with a scale for each row or each block of a row."""

    data: Tensor  # [row_count, column_count], E4M3
    scales: Tensor  # fp32, [row_count] or, for a weight, [row_count, block_count]

    def dequantize(self) -> Tensor:
        if self.scales.ndim == 1:
            return self.data.float() * self.scales[:, None]
        scales = self.scales.repeat_interleave(SCALE_BLOCK_SIZE, 1)
        return self.data.float() * scales[:, : self.data.shape[1]]
