"""Linear layers with FP8 inputs and weights. One kernel serves every M."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.fp8 import QuantizedTensor
from rollout.kernels.fp8_tuning import FP8_MAX_FP32_OUTPUT_M, select_fp8_config
from rollout.kernels.gpu.gemm_common import (
    apply_interleaved_swiglu,
    compute_block_scaled_tile,
    compute_transposed_tile,
    get_interleaved_gate_up_rows,
    get_tile_origin,
)
from rollout.kernels.gpu.launch import (
    get_current_profile,
    launch_kernel,
    prefetch_to_l2,
    wait_for_inputs,
)
from rollout.kernels.layer_options import (
    Activation,
)
from rollout.kernels.ops import GemmOperand
from rollout.kernels.tuning import GemmConfig, count_tiles
from rollout.kernels.workspace import view_workspace


def run_linear(x: GemmOperand, weight: GemmOperand, workspace: Tensor) -> Tensor:
    assert isinstance(x, QuantizedTensor) and isinstance(weight, QuantizedTensor)
    M = len(x.data)
    N = len(weight.data)
    config = _select_config(M, weight, is_swiglu=False)
    dtype = torch.float32 if config.split_k > 1 or M <= FP8_MAX_FP32_OUTPUT_M else torch.bfloat16
    partial_sums = view_workspace(workspace, dtype, config.split_k, M, N)
    _run_fp8_gemm(x, weight, None, partial_sums, config, is_swiglu=False)
    return partial_sums


def run_swiglu_linear(
    x: GemmOperand,
    weight: GemmOperand,
    bias: Tensor | None,
    workspace: Tensor,
    out: Tensor,
    activation: Activation = "silu",
) -> None:
    assert isinstance(x, QuantizedTensor) and isinstance(weight, QuantizedTensor)
    config = _select_config(len(out), weight, is_swiglu=True)
    _run_fp8_gemm(x, weight, bias, out, config, is_swiglu=True, activation=activation)


def _select_config(M: int, weight: QuantizedTensor, is_swiglu: bool) -> GemmConfig:
    has_block_scales = weight.scales.ndim == 2
    return select_fp8_config(M, weight.data, get_current_profile(), is_swiglu, has_block_scales)


def _run_fp8_gemm(
    x: QuantizedTensor,
    weight: QuantizedTensor,
    bias: Tensor | None,
    out: Tensor,
    config: GemmConfig,
    is_swiglu: bool,
    activation: Activation = "silu",
) -> None:
    """Write [split_k, M, N] partial sums to `out` or, with `is_swiglu`, [M, N] activations."""
    M, N = out.shape[-2:]
    K = weight.data.shape[1]
    is_weight_read_once = config.block_m >= M
    launch_kernel(
        _fp8_gemm_kernel,
        (count_tiles(M, N, config), config.split_k),
        x,
        weight,
        bias,
        out,
        M,
        N=N,
        K=K,
        K_PER_SPLIT=K // config.split_k,
        X_STRIDE=x.data.stride(0),
        IS_SWIGLU=is_swiglu,
        HAS_BLOCK_SCALES=weight.scales.ndim == 2,
        ACTIVATION=activation,
        PREFETCH_K=config.prefetch_k,
        EVICTION_POLICY="evict_first" if is_weight_read_once else "",
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_stages=config.num_stages,
        num_warps=config.num_warps,
    )


@triton.jit(do_not_specialize=["M"])
def _fp8_gemm_kernel(
    x: QuantizedTensor,
    weight: QuantizedTensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    X_STRIDE: tl.constexpr,
    IS_SWIGLU: tl.constexpr,
    HAS_BLOCK_SCALES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m_tile_count = tl.cdiv(M, BLOCK_M)
    n_tile_count = tl.cdiv(N, BLOCK_N)
    m_start, n_start = get_tile_origin(
        tl.program_id(0), m_tile_count, n_tile_count, BLOCK_M, BLOCK_N
    )
    m = m_start + tl.arange(0, BLOCK_M)
    n = n_start + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    k_offsets = tl.arange(0, BLOCK_K)
    m_mask = m[None, :] < M
    weight_rows = n % N
    if IS_SWIGLU:
        weight_rows = get_interleaved_gate_up_rows(n_start, N, BLOCK_N)
    weight_ptrs = weight.data + weight_rows.to(tl.int64) * K + split * K_PER_SPLIT
    x_ptrs = x.data + m.to(tl.int64) * X_STRIDE + split * K_PER_SPLIT
    if PREFETCH_K:
        prefetch_to_l2(weight_ptrs, PREFETCH_K)
    if not HAS_BLOCK_SCALES:
        weight_scales = tl.load(weight.scales + weight_rows)
    wait_for_inputs()

    x_scales = tl.load(x.scales + m[None, :], mask=m_mask, other=0.0)
    if HAS_BLOCK_SCALES:
        first_block = split * (K_PER_SPLIT // BLOCK_K)
        accumulator = x_scales * compute_block_scaled_tile(
            weight_ptrs[:, None] + k_offsets[None, :],
            weight.scales + weight_rows * (K // BLOCK_K) + first_block,
            x_ptrs[None, :] + k_offsets[:, None],
            m_mask,
            K_PER_SPLIT,
            BLOCK_K,
            EVICTION_POLICY,
        )
    else:
        accumulator = compute_transposed_tile(
            weight_ptrs, x_ptrs, m, k_offsets, M, K_PER_SPLIT, BLOCK_K, EVICTION_POLICY
        )
        accumulator = accumulator * weight_scales[:, None] * x_scales
    if IS_SWIGLU:
        if bias_ptr is not None:
            accumulator += tl.load(bias_ptr + weight_rows)[:, None]
        accumulator = apply_interleaved_swiglu(accumulator, ACTIVATION)
    out_ptrs = out_ptr + (split * M + m[None, :]).to(tl.int64) * N + n[:, None]
    tl.store(out_ptrs, accumulator, mask=m_mask & (n[:, None] < N))
