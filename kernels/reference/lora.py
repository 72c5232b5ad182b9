"""Unmerged LoRA adapters."""

from torch import Tensor

from rollout.kernels.layer_options import Activation
from rollout.kernels.lora import NO_ADAPTER, LoraBatch, LoraWeights
from rollout.kernels.reference.linear import apply_gated_activation
from rollout.kernels.tables import PADDING_INDEX


def add_lora_delta(x: Tensor, weights: LoraWeights, batch: LoraBatch, partial_sums: Tensor) -> None:
    other_count = weights.a.shape[1] - 1
    output_sizes = [weights.first_output_size] + [weights.other_output_size] * other_count
    for slot in set(batch.tile_slots.tolist()) - {NO_ADAPTER}:
        tokens = batch.tile_tokens[batch.tile_slots == slot]
        tokens = tokens[tokens != PADDING_INDEX]
        outputs = partial_sums[0].split(output_sizes, dim=1)
        factors = zip(weights.a[slot], weights.b[slot].split(output_sizes), strict=True)
        for output, (a, b) in zip(outputs, factors, strict=True):
            output[tokens] += x[tokens] @ a.T @ b.T


def apply_lora_swiglu(
    x: Tensor,
    weights: LoraWeights,
    batch: LoraBatch,
    partial_sums: Tensor,
    bias: Tensor | None,
    out: Tensor,
    activation: Activation,
) -> None:
    gate_up = partial_sums.float().sum(0, keepdim=True)
    add_lora_delta(x, weights, batch, gate_up)
    if bias is not None:
        gate_up += bias
    out.copy_(apply_gated_activation(gate_up[0], activation))
