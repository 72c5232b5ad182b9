"""A split-K GEMM for a few tokens, where reading the weight is the bottleneck."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.fast_math import apply_activation
from rollout.kernels.gpu.gemm_common import compute_transposed_tile
from rollout.kernels.gpu.launch import launch_kernel, prefetch_to_l2, wait_for_inputs
from rollout.kernels.layer_options import (
    Activation,
)
from rollout.kernels.tuning import GemmConfig


def run_small_m_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    config: GemmConfig,
    is_swiglu: bool,
    activation: Activation = "silu",
) -> None:
    """Write [split_k, M, N] partial sums to `out` or, with `is_swiglu`, [M, N] activations.

    `bias` and `activation` apply only with `is_swiglu`.
    """
    M, K = x.shape
    N = out.shape[-1]
    launch_kernel(
        _small_m_gemm_kernel,
        (N // config.block_n, config.split_k),
        x,
        weight,
        bias,
        out,
        M,
        N=N,
        K=K,
        K_PER_SPLIT=K // config.split_k,
        IS_SWIGLU=is_swiglu,
        ACTIVATION=activation,
        PREFETCH_K=config.prefetch_k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_stages=config.num_stages,
        num_warps=config.num_warps,
    )


@triton.jit(do_not_specialize=["M"])
def _small_m_gemm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    IS_SWIGLU: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = tl.arange(0, BLOCK_M)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    weight_rows = n
    if IS_SWIGLU:
        # BLOCK_N gate rows, then the same rows of the up projection.
        index = tl.arange(0, 2 * BLOCK_N)
        weight_rows = tl.program_id(0) * BLOCK_N + index % BLOCK_N + index // BLOCK_N * N
    weight_ptrs = weight_ptr + weight_rows * K + split * K_PER_SPLIT
    if PREFETCH_K:
        prefetch_to_l2(weight_ptrs, PREFETCH_K * 2)
    wait_for_inputs()

    k_offsets = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + m * K + split * K_PER_SPLIT
    accumulator = compute_transposed_tile(
        weight_ptrs, x_ptrs, m, k_offsets, M, K_PER_SPLIT, BLOCK_K, "evict_first"
    )

    if IS_SWIGLU:
        if bias_ptr is not None:
            accumulator += tl.load(bias_ptr + weight_rows)[:, None]
        gate, up = accumulator.reshape(2, BLOCK_N, BLOCK_M).permute(1, 2, 0).split()
        accumulator = apply_activation(gate, ACTIVATION) * up
    out_ptrs = out_ptr + (split * M + m[None, :]) * N + n[:, None]
    tl.store(out_ptrs, accumulator, mask=m[None, :] < M)
