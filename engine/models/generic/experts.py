"""Selects an implementation of transformers' experts that a CUDA graph can capture."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface

DENSE_EXPERTS = "rollout_engine_dense"
# The GPU generations on which torch's grouped GEMM does not read the group sizes on the host.
GROUPED_GEMM_MAJOR_VERSIONS = (9, 10)


def select_experts_implementation(device: torch.device, dtype: torch.dtype) -> str:
    if device.type != "cuda":
        return "eager"
    major_version, _ = torch.cuda.get_device_capability(device)
    if dtype == torch.bfloat16 and major_version in GROUPED_GEMM_MAJOR_VERSIONS:
        return "grouped_mm"
    return DENSE_EXPERTS


def run_experts_densely(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run every expert on every token.

    transformers' "batched_mm" does not synchronize either, but copies an expert for each token.
    """
    output = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert_id, gate_up_weight in enumerate(experts.gate_up_proj):
        intermediate = experts._apply_gate(functional.linear(hidden_states, gate_up_weight))
        expert_output = functional.linear(intermediate, experts.down_proj[expert_id])
        routing_weights = (top_k_weights * (top_k_index == expert_id)).sum(1, keepdim=True)
        # An expert that a token does not select may overflow.
        output += (routing_weights * expert_output).masked_fill_(routing_weights == 0, 0)
    return output.to(hidden_states.dtype)


ExpertsInterface.register(DENSE_EXPERTS, run_experts_densely)
