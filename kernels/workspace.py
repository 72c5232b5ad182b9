"""Temporary memory for kernels.

Kernels allocate nothing, so that a CUDA graph owns no memory. They take their temporary tensors
from a byte buffer, the workspace, that the caller provides.
"""

import math

import torch
from torch import Tensor

# In bytes. Tensors that share one allocation start at multiples of this, like CUDA's allocations.
ALIGNMENT = 256
# Enough for the split-K partial sums of any small-M GEMM.
SPLIT_K_WORKSPACE_BYTES = 32 << 20
# Capacity of each token's candidate list in the top-k/top-p kernel.
MAX_CANDIDATE_COUNT = 4096


def view_workspace(workspace: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """View the start of the byte buffer `workspace` as a tensor of `dtype` and `shape`."""
    return workspace[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def slice_workspace_after(workspace: Tensor, byte_count: int) -> Tensor:
    """Return the aligned remainder of `workspace`, whose first `byte_count` bytes are in use."""
    return workspace[math.ceil(byte_count / ALIGNMENT) * ALIGNMENT :]


def get_sampling_workspace_bytes(token_count: int, vocab_size: int) -> int:
    """Return the workspace size of the penalty, top-k/top-p and sampling kernels."""
    penalty_bitmap_bytes = vocab_size // 8 + 4
    candidate_list_bytes = MAX_CANDIDATE_COUNT * torch.float32.itemsize
    return token_count * max(penalty_bitmap_bytes, candidate_list_bytes)
