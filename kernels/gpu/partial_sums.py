"""The reduction of a GEMM's split-K partial sums, inside the kernel that consumes them.

With `batch_invariant`, one compiled kernel serves every split-K and token count, because another
specialization could order its sums or fuse its multiply-adds differently.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import tuning


def get_split_k_arguments(
    partial_sums: Tensor | None, batch_invariant: bool
) -> tuple[int | None, int]:
    """Return the number of partial sums to pass at run time, if any, and that to compile for."""
    if partial_sums is None:
        return None, 0
    split_k = len(partial_sums)
    if batch_invariant:
        return split_k, max(split_k, tuning.MAX_SPLIT_K)
    return None, split_k


@triton.jit
def add_partial_sums(
    partial_sums_ptr: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    split_k: int | None,
    MAX_SPLIT_K: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """Return `columns` of the GEMM result for this program's token."""
    result = tl.zeros(columns.shape, tl.float32)
    for split in tl.static_range(MAX_SPLIT_K):
        row = (split * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
        split_mask = mask if split_k is None else mask & (split < split_k)
        result += tl.load(partial_sums_ptr + row * N + columns, mask=split_mask, other=0.0)
    return result


@triton.jit
def load_bias(bias_ptr: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Call this before `wait_for_inputs`, to hide the latency: weights are rarely in the cache."""
    bias = tl.zeros(columns.shape, tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    return bias
