"""A persistent GEMM for many tokens, whose result is bitwise equal to the small-M GEMM's.

Hopper's tensor cores accumulate along K in order, 16 elements at a time, for any tile size. Two
GEMMs therefore agree if they split K at the same indices and add the splits from left to right.
This kernel either adds the splits in registers, or writes each one as a partial sum for the next
kernel to add. Any scaling of the result must be applied before the splits are added.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.gpu.gemm_common import get_tile_origin
from rollout.kernels.gpu.launch import get_current_profile, launch_kernel, wait_for_inputs
from rollout.kernels.tuning import GemmConfig, count_tiles


def run_large_m_gemm(
    x: Tensor, weight: Tensor, out: Tensor, split_k: int, config: GemmConfig
) -> None:
    """Compute `x @ weight.T` in `split_k` splits. `out` is fp32, [1 or split_k, M, N]."""
    partial_sum_count, M, N = out.shape
    K = x.shape[1]
    output_tile_count = count_tiles(M, N, config) * partial_sum_count
    launch_kernel(
        _large_m_gemm_kernel,
        (min(output_tile_count, get_current_profile().sm_count),),
        TensorDescriptor.from_tensor(x, [config.block_m, config.block_k]),
        TensorDescriptor.from_tensor(weight, [config.block_n, config.block_k]),
        out,
        M,
        N=N,
        PARTIAL_SUM_COUNT=partial_sum_count,
        SPLITS_PER_SUM=split_k // partial_sum_count,
        K_PER_SPLIT=K // split_k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_stages=config.num_stages,
        num_warps=config.num_warps,
    )


@triton.jit(do_not_specialize=["M"])
def _large_m_gemm_kernel(
    x_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    out_ptr: tl.tensor,
    M: int,
    N: tl.constexpr,
    PARTIAL_SUM_COUNT: tl.constexpr,
    SPLITS_PER_SUM: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m_tile_count = tl.cdiv(M, BLOCK_M)
    n_tile_count = tl.cdiv(N, BLOCK_N)
    tile_count = m_tile_count * n_tile_count
    # A task is one tile of one partial sum. This program runs every num_programs-th task.
    task_count = tl.cdiv(tile_count * PARTIAL_SUM_COUNT - tl.program_id(0), tl.num_programs(0))
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    wait_for_inputs()
    for iteration in tl.range(0, task_count * SPLITS_PER_SUM, flatten=True):
        task = tl.program_id(0) + iteration // SPLITS_PER_SUM * tl.num_programs(0)
        split_in_sum = iteration % SPLITS_PER_SUM
        sum_index = task // tile_count
        m_start, n_start = get_tile_origin(
            task % tile_count, m_tile_count, n_tile_count, BLOCK_M, BLOCK_N
        )
        accumulator = tl.zeros_like(result)
        for k_offset in range(0, K_PER_SPLIT, BLOCK_K):
            # At most one of `sum_index` and `split_in_sum` is nonzero.
            k_start = (sum_index + split_in_sum) * K_PER_SPLIT + k_offset
            x = x_desc.load([m_start, k_start])
            weight = weight_desc.load([n_start, k_start])
            accumulator = tl.dot(x, weight.T, accumulator)
        if SPLITS_PER_SUM > 1:
            result = tl.where(split_in_sum == 0, 0.0, result) + accumulator
        if split_in_sum == SPLITS_PER_SUM - 1:
            m = m_start + tl.arange(0, BLOCK_M)[:, None]
            row_ptrs = out_ptr + (sum_index * M + m).to(tl.int64) * N
            _store_tile(row_ptrs, m < M, n_start, result if SPLITS_PER_SUM > 1 else accumulator, N)


@triton.jit
def _store_tile(
    row_ptrs: tl.tensor, m_mask: tl.tensor, n_start: tl.tensor, tile: tl.tensor, N: tl.constexpr
) -> None:
    """Store 64 columns at a time: a store uses shared memory, and the pipeline leaves little."""
    BLOCK_N: tl.constexpr = tile.shape[1]
    if BLOCK_N > 64:
        left, right = tile.reshape(tile.shape[0], 2, BLOCK_N // 2).permute(0, 2, 1).split()
        _store_tile(row_ptrs, m_mask, n_start, left, N)
        _store_tile(row_ptrs, m_mask, n_start + BLOCK_N // 2, right, N)
    else:
        n = n_start + tl.arange(0, BLOCK_N)[None, :]
        tl.store(row_ptrs + n, tile, mask=m_mask & (n < N))
