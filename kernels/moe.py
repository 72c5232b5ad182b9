"""The weights and the workspace layout of the mixture-of-experts kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.fp8 import E4M3
from rollout.kernels.workspace import ALIGNMENT, view_workspace

# K of each split of the router GEMM. It is fixed so that the summation order is batch-invariant.
ROUTER_K_PER_SPLIT = 256
# Stride between the experts' int32 counters, which gives each counter its own cache line.
EXPERT_COUNTER_STRIDE = 32
# Added to the divisor of a renormalization, because all selected sigmoid scores can be 0.
ROUTING_WEIGHT_SUM_EPS = 1e-20

# The dtype and shape of each field of `MoEWorkspace`, in memory order.
_Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]


class SigmoidRouting(NamedTuple):
    """DeepSeek-V3's router, whose scores are the sigmoids of the logits.

    An expert's selection score is its score plus `router_bias`, and a group's is the sum of its two
    largest selection scores. Experts are selected within the `top_k_groups` best groups. Their
    routing weights are the scores without the bias, multiplied by `scale` after renormalization.
    """

    group_count: int
    top_k_groups: int
    scale: float


class ClampedSwiGLU(NamedTuple):
    """The activation of gpt-oss: `(up + 1) * gate * sigmoid(alpha * gate)`.

    `gate` is first clamped to at most `limit`, and `up` to [-limit, limit]. The gate and up rows
    of the weights and biases alternate.
    """

    alpha: float
    limit: float


class MoEWeights(NamedTuple):
    """The weights and routing options of one MoE layer.

    Under expert parallelism the router covers all experts, and the other tensors only those from
    `first_expert` on. The output of any other expert is zero.
    """

    router: Tensor  # [expert_count, hidden_size], fp32
    gate_up: Tensor  # [expert_count, 2 * intermediate_size, hidden_size], gate rows first
    down: Tensor  # [expert_count, hidden_size, intermediate_size]
    top_k: int
    renormalize: bool  # whether a token's top-k routing weights are scaled to sum to 1
    gate_up_scales: Tensor | None = None  # FP8 only: [expert_count, 2 * intermediate_size]
    down_scales: Tensor | None = None  # FP8 only: [expert_count, hidden_size]
    sigmoid_routing: SigmoidRouting | None = None  # None for a softmax router
    router_bias: Tensor | None = None  # [expert_count], fp32. A softmax router adds it to logits.
    gate_up_bias: Tensor | None = None  # [expert_count, 2 * intermediate_size]
    down_bias: Tensor | None = None  # [expert_count, hidden_size]
    clamped_swiglu: ClampedSwiGLU | None = None  # None for `silu(gate) * up`
    first_expert: int = 0


class MoEWorkspace(NamedTuple):
    """The temporary tensors of one MoE layer.

    An assignment is a token and one of its top-k experts. Its index is
    `top_k_index * token_count + token_index`.
    """

    expert_outputs: Tensor  # [top_k, token_count, hidden_size]
    intermediate: Tensor  # [assignment_count, intermediate_size]
    router_logits: Tensor  # [split_k, token_count, expert_count], split-K partial sums
    routing_weights: Tensor  # [assignment_count]
    assignment_counts: Tensor  # [expert_count, EXPERT_COUNTER_STRIDE], used in column 0
    assignments: Tensor  # [expert_count, token_count], each expert's assignments in any order
    quantized_input: Tensor | None = None  # FP8 only: the input of either expert GEMM
    input_scales: Tensor | None = None


def view_moe_workspace(workspace: Tensor, x: Tensor, weights: MoEWeights) -> MoEWorkspace:
    """Divide the byte buffer `workspace` into the temporary tensors for the input `x`."""
    _, hidden_size, intermediate_size = weights.down.shape
    layout = _get_layout(
        dtype=x.dtype,
        token_count=len(x),
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        expert_count=len(weights.router),
        top_k=weights.top_k,
        quantized=weights.down_scales is not None,
    )
    tensors = {}
    for name, (dtype, shape) in layout.items():
        tensors[name] = view_workspace(workspace, dtype, *shape)
        workspace = workspace[_get_aligned_bytes(dtype, shape) :]
    return MoEWorkspace(**tensors)


def get_moe_workspace_bytes(
    dtype: torch.dtype,
    token_count: int,
    hidden_size: int,
    intermediate_size: int,
    expert_count: int,
    top_k: int,
    quantized: bool = False,
) -> int:
    """Return the workspace size of `run_fused_moe` for `token_count` tokens of `dtype`."""
    layout = _get_layout(
        dtype, token_count, hidden_size, intermediate_size, expert_count, top_k, quantized
    )
    return sum(_get_aligned_bytes(field_dtype, shape) for field_dtype, shape in layout.values())


def _get_layout(
    dtype: torch.dtype,
    token_count: int,
    hidden_size: int,
    intermediate_size: int,
    expert_count: int,
    top_k: int,
    quantized: bool,
) -> _Layout:
    assignment_count = top_k * token_count
    router_split_k = math.ceil(hidden_size / ROUTER_K_PER_SPLIT)
    layout: _Layout = {
        "expert_outputs": (dtype, (top_k, token_count, hidden_size)),
        "intermediate": (dtype, (assignment_count, intermediate_size)),
        "router_logits": (torch.float32, (router_split_k, token_count, expert_count)),
        "routing_weights": (torch.float32, (assignment_count,)),
        "assignment_counts": (torch.int32, (expert_count, EXPERT_COUNTER_STRIDE)),
        "assignments": (torch.int32, (expert_count, token_count)),
    }
    if quantized:
        max_input_size = max(token_count * hidden_size, assignment_count * intermediate_size)
        layout["quantized_input"] = (E4M3, (max_input_size,))
        layout["input_scales"] = (torch.float32, (assignment_count,))
    return layout


def _get_aligned_bytes(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    byte_count = math.prod(shape) * dtype.itemsize
    return math.ceil(byte_count / ALIGNMENT) * ALIGNMENT
