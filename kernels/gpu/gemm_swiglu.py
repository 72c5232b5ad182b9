"""SwiGLU for many tokens: a persistent GEMM with a fused activation, and the activation alone."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.gpu.fast_math import apply_activation
from rollout.kernels.gpu.gemm_common import get_tile_origin
from rollout.kernels.gpu.launch import (
    get_current_profile,
    launch_kernel,
    prefetch_to_l2,
    wait_for_inputs,
)
from rollout.kernels.layer_options import (
    Activation,
)
from rollout.kernels.tuning import SWIGLU_PREFETCH_K, GemmConfig, count_tiles

_ACTIVATION_BLOCK_N = 1024


def run_swiglu_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    config: GemmConfig,
    activation: Activation = "silu",
) -> None:
    """Write `activation(gate) * up` to `out`. The activation is applied in registers."""
    M, K = x.shape
    N = out.shape[1]
    program_count = min(count_tiles(M, N, config), get_current_profile().sm_count)
    # Adding a bias takes shared memory, which leaves space for one stage fewer.
    num_stages = config.num_stages if bias is None else config.num_stages - 1
    launch_kernel(
        _swiglu_gemm_kernel,
        (program_count,),
        TensorDescriptor.from_tensor(x, [config.block_m, config.block_k]),
        TensorDescriptor.from_tensor(weight.view(2, N, K), [2, config.block_n, config.block_k]),
        TensorDescriptor.from_tensor(out, [config.block_m, config.block_n]),
        weight,
        bias,
        M,
        N=N,
        K=K,
        ACTIVATION=activation,
        PREFETCH_K=min(K, SWIGLU_PREFETCH_K),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_stages=num_stages,
        num_warps=config.num_warps,
    )


def apply_swiglu(gate_up: Tensor, bias: Tensor | None, out: Tensor, activation: Activation) -> None:
    """Add `bias` to `gate_up`, [M, 2 * N], and write `activation(gate) * up` to `out`."""
    M, N = out.shape
    grid = (M, triton.cdiv(N, _ACTIVATION_BLOCK_N))
    launch_kernel(
        _swiglu_kernel,
        grid,
        gate_up,
        bias,
        out,
        N=N,
        ACTIVATION=activation,
        BLOCK_N=_ACTIVATION_BLOCK_N,
    )


@triton.jit(do_not_specialize=["M"])
def _swiglu_gemm_kernel(
    x_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m_tile_count = tl.cdiv(M, BLOCK_M)
    n_tile_count = tl.cdiv(N, BLOCK_N)
    if m_tile_count == 1:
        # Reading the weight is the bottleneck, so prefetch the start of the first tile's rows.
        index = tl.arange(0, 2 * BLOCK_N)
        gate_rows = tl.minimum(tl.program_id(0) * BLOCK_N + index % BLOCK_N, N - 1)
        prefetch_to_l2(weight_ptr + (gate_rows + index // BLOCK_N * N) * K, PREFETCH_K * 2)
    wait_for_inputs()
    for tile in tl.range(
        tl.program_id(0), m_tile_count * n_tile_count, tl.num_programs(0), flatten=True
    ):
        m_start, n_start = get_tile_origin(tile, m_tile_count, n_tile_count, BLOCK_M, BLOCK_N)
        accumulator = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for k_start in range(0, K, BLOCK_K):
            weight = weight_desc.load([0, n_start, k_start]).reshape(2 * BLOCK_N, BLOCK_K)
            accumulator = tl.dot(x_desc.load([m_start, k_start]), weight.T, accumulator)
        gate, up = accumulator.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        if bias_ptr is not None:
            n = n_start + tl.arange(0, BLOCK_N)[None, :]
            gate += tl.load(bias_ptr + n, mask=n < N)
            up += tl.load(bias_ptr + N + n, mask=n < N)
        out_desc.store(
            [m_start, n_start], (apply_activation(gate, ACTIVATION) * up).to(out_desc.dtype)
        )


@triton.jit
def _swiglu_kernel(
    gate_up_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = n < N
    wait_for_inputs()
    gate = tl.load(gate_up_ptr + m * 2 * N + n, mask=mask).to(tl.float32)
    up = tl.load(gate_up_ptr + (m * 2 + 1) * N + n, mask=mask).to(tl.float32)
    if bias_ptr is not None:
        gate += tl.load(bias_ptr + n, mask=mask)
        up += tl.load(bias_ptr + N + n, mask=mask)
    tl.store(out_ptr + m * N + n, apply_activation(gate, ACTIVATION) * up, mask=mask)
