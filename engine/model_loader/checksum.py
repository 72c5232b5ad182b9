"""The checksum with which a sender verifies the weights that the engine received."""

import zlib

import torch
from torch import Tensor


def compute_checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    """Return the CRC-32 of the bytes of `tensor` after conversion to `dtype`."""
    converted = tensor.detach().to(dtype).cpu().contiguous().view(-1)
    return zlib.crc32(converted.view(torch.uint8).numpy().data)
