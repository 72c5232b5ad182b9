"""The mixture-of-experts layer, computed one expert at a time."""

import torch
from torch import Tensor

from rollout.kernels.fp8 import E4M3, QuantizedTensor
from rollout.kernels.moe import ROUTING_WEIGHT_SUM_EPS, ClampedSwiGLU, MoEWeights, SigmoidRouting
from rollout.kernels.reference.fp8 import quantize_rows
from rollout.kernels.reference.linear import run_linear, run_swiglu_linear
from rollout.kernels.reference.norm_rope import add_partial_sums
from rollout.kernels.tables import NULL_PAGE


def run_fused_moe(
    x: Tensor,
    weights: MoEWeights,
    slots: Tensor,
    page_size: int,
    routed_experts: Tensor | None,
    workspace: Tensor,
) -> Tensor:
    is_active = slots // page_size != NULL_PAGE
    router_logits = run_linear(x.float(), weights.router, workspace)[0]
    expert_ids, routing_weights = _select_experts(router_logits, weights)
    if routed_experts is not None:
        routed_experts[slots[is_active]] = expert_ids[is_active].to(routed_experts.dtype)

    expert_outputs = x.new_zeros(weights.top_k, *x.shape)
    for expert in expert_ids[is_active].unique().tolist():
        local_expert = expert - weights.first_expert
        if not 0 <= local_expert < len(weights.down):
            continue
        token_indices, top_k_indices = torch.where((expert_ids == expert) & is_active[:, None])
        output = _run_expert(x[token_indices], weights, local_expert, workspace)
        weighted_output = output * routing_weights[token_indices, top_k_indices, None]
        expert_outputs[top_k_indices, token_indices] = weighted_output.to(x.dtype)
    return expert_outputs


def add_shared_expert_output(
    partial_sums: Tensor, x: Tensor, gate_weight: Tensor | None, out: Tensor
) -> None:
    output = add_partial_sums(partial_sums, None)
    if gate_weight is not None:
        output = output * (x.float() * gate_weight).sum(1, keepdim=True).sigmoid()
    out.copy_(out + output)


def _select_experts(logits: Tensor, weights: MoEWeights) -> tuple[Tensor, Tensor]:
    """Return the ids and the routing weights of each token's experts."""
    routing = weights.sigmoid_routing
    bias = 0.0 if weights.router_bias is None else weights.router_bias
    if routing is None:
        scores = (logits + bias).softmax(1)
        selection_scores = scores
    else:
        scores = logits.sigmoid()
        selection_scores = _mask_unselected_groups(scores + bias, routing)
    expert_ids = selection_scores.argsort(dim=1, descending=True, stable=True)[:, : weights.top_k]
    routing_weights = scores.gather(1, expert_ids)
    if weights.renormalize:
        total = routing_weights.sum(1, keepdim=True)
        routing_weights = routing_weights / (total + ROUTING_WEIGHT_SUM_EPS)
    return expert_ids, routing_weights if routing is None else routing_weights * routing.scale


def _mask_unselected_groups(selection_scores: Tensor, routing: SigmoidRouting) -> Tensor:
    if routing.top_k_groups == routing.group_count:
        return selection_scores
    grouped_scores = selection_scores.unflatten(1, (routing.group_count, -1))
    group_scores = grouped_scores.topk(2).values.sum(2)
    group_ranks = group_scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    is_unselected = group_ranks[:, :, None] >= routing.top_k_groups
    return grouped_scores.masked_fill(is_unselected, -torch.inf).flatten(1)


def _run_expert(x: Tensor, weights: MoEWeights, expert: int, workspace: Tensor) -> Tensor:
    intermediate = x.new_empty(len(x), weights.down.shape[2])
    x, gate_up = _get_gemm_operands(x, weights.gate_up, weights.gate_up_scales, expert)
    bias = None if weights.gate_up_bias is None else weights.gate_up_bias[expert]
    if weights.clamped_swiglu is None:
        run_swiglu_linear(x, gate_up, bias, workspace, intermediate)
    else:
        gate_up_output = add_partial_sums(run_linear(x, gate_up, workspace), bias)
        intermediate.copy_(_apply_clamped_swiglu(gate_up_output, weights.clamped_swiglu))
    intermediate, down = _get_gemm_operands(intermediate, weights.down, weights.down_scales, expert)
    output = run_linear(intermediate, down, workspace)[0]
    return output if weights.down_bias is None else output + weights.down_bias[expert]


def _apply_clamped_swiglu(gate_up: Tensor, activation: ClampedSwiGLU) -> Tensor:
    gate = gate_up[:, 0::2].clamp(max=activation.limit)
    up = gate_up[:, 1::2].clamp(-activation.limit, activation.limit)
    return (up + 1) * gate * torch.sigmoid(activation.alpha * gate)


def _get_gemm_operands(
    x: Tensor, weight: Tensor, scales: Tensor | None, expert: int
) -> tuple[Tensor, Tensor]:
    """Return the input and one expert's weight. With FP8 weights, `x` is fake-quantized too."""
    if scales is None:
        return x, weight[expert]
    quantized_x = QuantizedTensor(
        data=torch.empty_like(x, dtype=E4M3), scales=scales.new_empty(len(x))
    )
    quantize_rows(x, quantized_x)
    quantized_weight = QuantizedTensor(data=weight[expert], scales=scales[expert])
    return quantized_x.dequantize(), quantized_weight.dequantize()
