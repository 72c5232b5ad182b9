"""MoE routing in two kernels: the router GEMM, then the top-k selection and grouping by expert."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import moe
from rollout.kernels.gpu.constants import NULL_PAGE
from rollout.kernels.gpu.launch import launch_kernel, prefetch_to_l2, wait_for_inputs
from rollout.kernels.gpu.partial_sums import load_bias
from rollout.kernels.moe import ROUTER_K_PER_SPLIT, MoEWeights, MoEWorkspace

EXPERT_COUNTER_STRIDE = tl.constexpr(moe.EXPERT_COUNTER_STRIDE)
ROUTING_WEIGHT_SUM_EPS = tl.constexpr(moe.ROUTING_WEIGHT_SUM_EPS)
MIN_INT32 = tl.constexpr(-(2**31))
_ROUTER_BLOCK_N = 64


def route_tokens(
    x: Tensor,
    weights: MoEWeights,
    slots: Tensor,
    page_size: int,
    routed_experts: Tensor | None,
    buffers: MoEWorkspace,
) -> None:
    """Write the routing weights and each expert's assignments to `buffers`."""
    token_count, hidden_size = x.shape
    expert_count = len(weights.router)
    split_k = len(buffers.router_logits)
    block_m = 16 if token_count <= 256 else 64
    launch_kernel(
        _router_gemm_kernel,
        (triton.cdiv(token_count, block_m), triton.cdiv(expert_count, _ROUTER_BLOCK_N), split_k),
        x,
        weights.router,
        buffers,
        token_count,
        N=expert_count,
        K=hidden_size,
        K_PER_SPLIT=ROUTER_K_PER_SPLIT,
        BLOCK_M=block_m,
        BLOCK_N=_ROUTER_BLOCK_N,
        BLOCK_K=64,
        num_stages=2,
    )
    routing = weights.sigmoid_routing
    launch_kernel(
        _select_experts_kernel,
        (token_count,),
        buffers,
        weights.router_bias,
        slots,
        routed_experts,
        EXPERT_COUNT=expert_count,
        HIDDEN_SIZE=hidden_size,
        SPLIT_K=split_k,
        TOP_K=weights.top_k,
        RENORMALIZE=weights.renormalize,
        IS_SIGMOID=routing is not None,
        GROUP_COUNT=1 if routing is None else routing.group_count,
        TOP_K_GROUPS=1 if routing is None else routing.top_k_groups,
        ROUTING_SCALE=1.0 if routing is None else routing.scale,
        PAGE_SIZE=page_size,
        ROUTED_EXPERTS_STRIDE=0 if routed_experts is None else routed_experts.stride(0),
        BLOCK_EXPERTS=triton.next_power_of_2(expert_count),
        BLOCK_TOP_K=triton.next_power_of_2(weights.top_k),
        BLOCK_HIDDEN=256,
        num_warps=1,
    )


@triton.jit(do_not_specialize=["M"])
def _router_gemm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    buffers: MoEWorkspace,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write the partial sums of the logits of N experts, and reset the experts' counters.

    The GEMM has about fp32 precision, because 16 bits would turn close logits into ties.
    """
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    weight_ptrs = weight_ptr + n % N * K
    if K % K_PER_SPLIT == 0 and BLOCK_M == 16:
        prefetch_to_l2(weight_ptrs + split * K_PER_SPLIT, K_PER_SPLIT * 4)
    wait_for_inputs()
    if tl.program_id(0) + split == 0:
        tl.store(buffers.assignment_counts + n * EXPERT_COUNTER_STRIDE, 0, mask=n < N)

    accumulator = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k_start in range(0, K_PER_SPLIT, BLOCK_K):
        k = split * K_PER_SPLIT + k_start + tl.arange(0, BLOCK_K)
        weight = tl.load(weight_ptrs[:, None] + k[None, :], mask=k[None, :] < K, other=0.0)
        x_mask = (k[:, None] < K) & (m < M)
        x = tl.load(x_ptr + m.to(tl.int64) * K + k[:, None], mask=x_mask, other=0.0)
        accumulator = tl.dot(weight, x.to(tl.float32), accumulator, input_precision="tf32x3")
    out_ptrs = buffers.router_logits + (split * M + m) * N + n[:, None]
    tl.store(out_ptrs, accumulator, mask=(n[:, None] < N) & (m < M))


@triton.jit
def _select_experts_kernel(
    buffers: MoEWorkspace,
    bias_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    routed_experts_ptr: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    ROUTING_SCALE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROUTED_EXPERTS_STRIDE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    token_count = tl.num_programs(0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    top_k_indices = tl.arange(0, BLOCK_TOP_K)
    expert_mask = experts < EXPERT_COUNT
    bias = load_bias(bias_ptr, experts, expert_mask)
    wait_for_inputs()
    slot = tl.load(slots_ptr + token).to(tl.int64)
    logits = tl.where(expert_mask, 0.0, -float("inf"))
    for split in tl.static_range(SPLIT_K):
        logits_ptr = buffers.router_logits + (split * token_count + token) * EXPERT_COUNT
        logits += tl.load(logits_ptr + experts, mask=expert_mask, other=0.0)

    if slot // PAGE_SIZE == NULL_PAGE:
        # No expert GEMM writes the outputs of a padding token, so zero them here.
        for assignment in range(token, TOP_K * token_count, token_count):
            for start in range(0, HIDDEN_SIZE, BLOCK_HIDDEN):
                columns = start + tl.arange(0, BLOCK_HIDDEN)
                tl.store(
                    buffers.expert_outputs + tl.cast(assignment, tl.int64) * HIDDEN_SIZE + columns,
                    0.0,
                    mask=columns < HIDDEN_SIZE,
                )
    else:
        if IS_SIGMOID:
            scores = tl.sigmoid(logits)
            selection_scores = tl.where(expert_mask, scores + bias, -float("inf"))
            if TOP_K_GROUPS < GROUP_COUNT:
                selection_scores = _mask_unselected_groups(
                    selection_scores, experts, EXPERT_COUNT, GROUP_COUNT, TOP_K_GROUPS
                )
            top_k_experts, routing_weights = _select_by_sigmoid(
                scores, selection_scores, experts, top_k_indices, EXPERT_COUNT, TOP_K
            )
            if RENORMALIZE:
                routing_weights /= tl.sum(routing_weights) + ROUTING_WEIGHT_SUM_EPS
            routing_weights *= ROUTING_SCALE
        else:
            if bias_ptr is not None:
                logits += bias
            top_k_experts, routing_weights = _select_by_softmax(
                logits, experts, top_k_indices, EXPERT_COUNT, TOP_K, RENORMALIZE
            )
        mask = top_k_indices < TOP_K
        assignments = top_k_indices * token_count + token
        tl.store(buffers.routing_weights + assignments, routing_weights, mask=mask)
        # The order of the atomics determines an assignment's row in a tile, which changes no value.
        counter_ptrs = buffers.assignment_counts + top_k_experts * EXPERT_COUNTER_STRIDE
        list_indices = tl.atomic_add(counter_ptrs, 1, mask=mask, sem="relaxed")
        list_ptrs = buffers.assignments + top_k_experts * token_count + list_indices
        tl.store(list_ptrs, assignments, mask=mask)
        if routed_experts_ptr is not None:
            out_ptrs = routed_experts_ptr + slot * ROUTED_EXPERTS_STRIDE + top_k_indices
            tl.store(out_ptrs, top_k_experts, mask=mask)


@triton.jit
def _select_top_k(
    sort_keys: tl.tensor,
    experts: tl.tensor,
    top_k_indices: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the experts with the largest keys, and their keys. Keys must exceed MIN_INT32.

    The keys are integers, so that NaN scores also select distinct, valid experts.
    """
    sort_keys = tl.where(experts < EXPERT_COUNT, sort_keys, MIN_INT32)
    top_k_experts = tl.zeros_like(top_k_indices)
    top_k_keys = tl.zeros_like(top_k_indices)
    for index in tl.static_range(TOP_K):
        max_key = tl.max(sort_keys)
        best_expert = tl.min(tl.where(sort_keys == max_key, experts, EXPERT_COUNT))
        top_k_experts = tl.where(top_k_indices == index, best_expert, top_k_experts)
        top_k_keys = tl.where(top_k_indices == index, max_key, top_k_keys)
        sort_keys = tl.where(experts == best_expert, MIN_INT32, sort_keys)
    return top_k_experts, top_k_keys


@triton.jit
def _select_by_softmax(
    logits: tl.tensor,
    experts: tl.tensor,
    top_k_indices: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the selected experts and their routing weights."""
    exp_logits = tl.exp(logits - tl.max(logits))
    sort_keys = exp_logits.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    top_k_experts, top_k_keys = _select_top_k(
        sort_keys, experts, top_k_indices, EXPERT_COUNT, TOP_K
    )
    top_k_exp_logits = top_k_keys.to(tl.float32, bitcast=True)
    return top_k_experts, top_k_exp_logits / tl.sum(top_k_exp_logits if RENORMALIZE else exp_logits)


@triton.jit
def _select_by_sigmoid(
    scores: tl.tensor,
    selection_scores: tl.tensor,
    experts: tl.tensor,
    top_k_indices: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the experts with the largest `selection_scores`, and their `scores`."""
    bits = selection_scores.to(tl.int32, bitcast=True)
    magnitudes = bits & 0x7FFFFFFF
    sort_keys = tl.where(bits < 0, -magnitudes, magnitudes)
    top_k_experts, _ = _select_top_k(sort_keys, experts, top_k_indices, EXPERT_COUNT, TOP_K)
    return top_k_experts, tl.where(top_k_indices < TOP_K, tl.gather(scores, top_k_experts, 0), 0.0)


@triton.jit
def _mask_unselected_groups(
    selection_scores: tl.tensor,
    experts: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Set the scores outside the TOP_K_GROUPS best groups to -inf. The lower group wins a tie."""
    groups = experts // (EXPERT_COUNT // GROUP_COUNT)
    group_scores = tl.full(experts.shape, -float("inf"), tl.float32)  # of each expert's group
    for group in tl.static_range(GROUP_COUNT):
        member_scores = tl.where(groups == group, selection_scores, -float("inf"))
        best_score, best_expert = tl.max(member_scores, 0, return_indices=True)
        second_score = tl.max(tl.where(experts == best_expert, -float("inf"), member_scores))
        group_scores = tl.where(groups == group, best_score + second_score, group_scores)
    masked_scores = tl.full(experts.shape, -float("inf"), tl.float32)
    for _ in tl.static_range(TOP_K_GROUPS):
        is_best_group = groups == tl.argmax(group_scores, 0) // (EXPERT_COUNT // GROUP_COUNT)
        masked_scores = tl.where(is_best_group, selection_scores, masked_scores)
        group_scores = tl.where(is_best_group, -float("inf"), group_scores)
    return masked_scores
