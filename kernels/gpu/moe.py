"""The grouped GEMMs of a mixture-of-experts layer.

A tile covers some of one expert's tokens, some output columns, and all of K. No sum is split or
shared between tokens, so the result is batch-invariant. An expert without tokens is not read.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.fp8 import QuantizedTensor
from rollout.kernels.fp8_tuning import adapt_config_to_block_scales
from rollout.kernels.gpu.fast_math import multiply_by_sigmoid
from rollout.kernels.gpu.fp8 import quantize_rows
from rollout.kernels.gpu.gemm_common import (
    apply_interleaved_swiglu,
    compute_block_scaled_tile,
    get_interleaved_gate_up_rows,
    split_interleaved_gate_up,
)
from rollout.kernels.gpu.launch import get_current_profile, launch_kernel, wait_for_inputs
from rollout.kernels.gpu.moe_routing import EXPERT_COUNTER_STRIDE, route_tokens
from rollout.kernels.moe import MoEWeights, MoEWorkspace, view_moe_workspace
from rollout.kernels.moe_tuning import select_moe_config
from rollout.kernels.tuning import GemmConfig


def run_fused_moe(
    x: Tensor,
    weights: MoEWeights,
    slots: Tensor,
    page_size: int,
    routed_experts: Tensor | None,
    workspace: Tensor,
) -> Tensor:
    buffers = view_moe_workspace(workspace, x, weights)
    tokens_per_expert = len(x) * weights.top_k / len(weights.router)
    profile = get_current_profile()
    route_tokens(x, weights, slots, page_size, routed_experts, buffers)
    if len(weights.down) < len(weights.router):
        buffers.expert_outputs.zero_()  # No GEMM writes the outputs of other ranks' experts.
        buffers = buffers._replace(
            assignment_counts=buffers.assignment_counts[weights.first_expert :],
            assignments=buffers.assignments[weights.first_expert :],
        )
    config = select_moe_config(x, tokens_per_expert, profile, is_swiglu=True)
    _run_expert_gemm(x, weights, buffers, config, is_swiglu=True)
    config = select_moe_config(x, tokens_per_expert, profile, is_swiglu=False)
    _run_expert_gemm(buffers.intermediate, weights, buffers, config, is_swiglu=False)
    return buffers.expert_outputs


def _run_expert_gemm(
    x: Tensor, weights: MoEWeights, buffers: MoEWorkspace, config: GemmConfig, is_swiglu: bool
) -> None:
    """Run the gate and up projection if `is_swiglu`, and otherwise the down projection."""
    weight = weights.gate_up if is_swiglu else weights.down
    weight_scales = weights.gate_up_scales if is_swiglu else weights.down_scales
    bias = weights.gate_up_bias if is_swiglu else weights.down_bias
    clamped_swiglu = weights.clamped_swiglu if is_swiglu else None
    out = buffers.intermediate if is_swiglu else buffers.expert_outputs
    expert_count, _, K = weight.shape
    N = out.shape[-1]
    assignment_count = len(buffers.intermediate)
    token_count = buffers.expert_outputs.shape[1]
    # Only the device knows the routing, so the grid covers the worst case.
    max_m_tile_count = min(
        assignment_count,
        assignment_count // config.block_m + expert_count,
        expert_count * triton.cdiv(token_count, config.block_m),
    )
    if buffers.quantized_input is not None and buffers.input_scales is not None:
        data = buffers.quantized_input[: x.numel()].view(x.shape)
        quantize_rows(x, QuantizedTensor(data=data, scales=buffers.input_scales))
        x = data
        # Load the same number of bytes in each block as with 16-bit operands.
        config = config._replace(block_k=2 * config.block_k)
    has_block_scales = weight_scales is not None and weight_scales.ndim == 3
    if has_block_scales:
        config = adapt_config_to_block_scales(config, is_swiglu)
    launch_kernel(
        _expert_gemm_kernel,
        (max_m_tile_count * triton.cdiv(N, config.block_n),),
        x,
        weight,
        weight_scales,
        bias,
        out,
        buffers,
        token_count,
        EXPERT_COUNT=expert_count,
        N=N,
        K=K,
        IS_SWIGLU=is_swiglu,
        HAS_BLOCK_SCALES=has_block_scales,
        SWIGLU_ALPHA=None if clamped_swiglu is None else clamped_swiglu.alpha,
        SWIGLU_LIMIT=None if clamped_swiglu is None else clamped_swiglu.limit,
        EVICTION_POLICY="evict_first" if config.block_m < 128 else "",
        BLOCK_EXPERTS=triton.next_power_of_2(expert_count),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_stages=config.num_stages,
        num_warps=config.num_warps,
    )


@triton.jit(do_not_specialize=["token_count"])
def _expert_gemm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    buffers: MoEWorkspace,
    token_count: int,
    EXPERT_COUNT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    IS_SWIGLU: tl.constexpr,
    HAS_BLOCK_SCALES: tl.constexpr,
    SWIGLU_ALPHA: tl.constexpr,
    SWIGLU_LIMIT: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Programs are numbered expert by expert. Find this program's expert from the tile counts.
    N_TILE_COUNT: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    all_experts = tl.arange(0, BLOCK_EXPERTS)
    wait_for_inputs()
    assignment_counts = tl.load(
        buffers.assignment_counts + all_experts * EXPERT_COUNTER_STRIDE,
        mask=all_experts < EXPERT_COUNT,
        other=0,
    )
    tile_counts = tl.cdiv(assignment_counts, BLOCK_M) * N_TILE_COUNT
    is_earlier_expert = tl.cumsum(tile_counts) <= tl.program_id(0)
    expert = tl.sum(is_earlier_expert.to(tl.int32))
    if expert >= EXPERT_COUNT:
        return
    M = tl.load(buffers.assignment_counts + expert * EXPERT_COUNTER_STRIDE)
    # Consecutive programs read the same weight tile, so L2 serves all but the first.
    tile = tl.program_id(0) - tl.sum(tl.where(is_earlier_expert, tile_counts, 0))
    m_tile_count = tl.cdiv(M, BLOCK_M)
    m = tile % m_tile_count * BLOCK_M + tl.arange(0, BLOCK_M)
    n_start = tile // m_tile_count * BLOCK_N
    assignments = tl.load(buffers.assignments + expert * token_count + m, mask=m < M, other=0)
    m_mask = m[None, :] < M

    n = n_start + tl.arange(0, BLOCK_N)
    if IS_SWIGLU:
        weight_rows = get_interleaved_gate_up_rows(n_start, N, BLOCK_N)
        if SWIGLU_LIMIT is not None:
            weight_rows = weight_rows % N * 2 + weight_rows // N
        weight_ptr += expert.to(tl.int64) * (2 * N * K)
        x_rows = assignments % token_count
    else:
        weight_rows = n % N
        weight_ptr += expert.to(tl.int64) * (N * K)
        x_rows = assignments
    k = tl.arange(0, BLOCK_K)
    weight_ptrs = weight_ptr + (weight_rows[:, None] * K + k[None, :])
    x_ptrs = x_ptr + (x_rows[None, :].to(tl.int64) * K + k[:, None])

    # The tile is transposed, as in `compute_transposed_tile`. Here the operands may be fp32.
    if HAS_BLOCK_SCALES:
        scale_rows = expert * (2 * N if IS_SWIGLU else N) + weight_rows
        scale_ptrs = weight_scales_ptr + scale_rows * (K // BLOCK_K)
        accumulator = compute_block_scaled_tile(
            weight_ptrs, scale_ptrs, x_ptrs, m_mask, K, BLOCK_K, EVICTION_POLICY
        )
    else:
        accumulator = tl.zeros((weight_rows.shape[0], BLOCK_M), tl.float32)
        for k_start in range(0, K, BLOCK_K):
            if K % BLOCK_K:
                weight = tl.load(weight_ptrs + k_start, mask=k_start + k[None, :] < K, other=0.0)
                x = tl.load(x_ptrs + k_start, mask=m_mask & (k_start + k[:, None] < K), other=0.0)
            else:
                weight = tl.load(weight_ptrs + k_start, eviction_policy=EVICTION_POLICY)
                x = tl.load(x_ptrs + k_start, mask=m_mask, other=0.0)
            accumulator = tl.dot(weight, x, accumulator, input_precision="ieee")

    if weight_scales_ptr is not None:
        if not HAS_BLOCK_SCALES:
            expert_scales_ptr = weight_scales_ptr + expert * (2 * N if IS_SWIGLU else N)
            accumulator *= tl.load(expert_scales_ptr + weight_rows)[:, None]
        accumulator *= tl.load(buffers.input_scales + x_rows)[None, :]
    if bias_ptr is not None:
        accumulator += tl.load(bias_ptr + expert * (2 * N if IS_SWIGLU else N) + weight_rows)[
            :, None
        ]
    if SWIGLU_LIMIT is not None:
        gate, up = split_interleaved_gate_up(accumulator)
        gate = tl.minimum(gate, SWIGLU_LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -SWIGLU_LIMIT, SWIGLU_LIMIT, tl.PropagateNan.ALL)
        result = multiply_by_sigmoid((up + 1) * gate, SWIGLU_ALPHA * gate).reshape(BLOCK_N, BLOCK_M)
    elif IS_SWIGLU:
        result = apply_interleaved_swiglu(accumulator, "silu")
    else:
        result = accumulator * tl.load(buffers.routing_weights + assignments)[None, :]
    out_ptrs = out_ptr + assignments[None, :].to(tl.int64) * N + n[:, None]
    tl.store(out_ptrs, result, mask=m_mask & (n[:, None] < N))
