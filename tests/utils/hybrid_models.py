"""Tiny Qwen3.5 and Qwen3-Next models."""

import torch

from tests.utils.models import make_tiny_model

HYBRID_CONFIG = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
EXPERT_CONFIG = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
HYBRID_CONFIGS = {
    "qwen3_5_text": HYBRID_CONFIG,
    "qwen3_5_moe_text": HYBRID_CONFIG | EXPERT_CONFIG,
    # A recurrent layer comes last, and the first layer is dense.
    "qwen3_next": HYBRID_CONFIG
    | EXPERT_CONFIG
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {"mlp_only_layers": [0]},
}


def make_tiny_hybrid_model(model_type="qwen3_5_text", seed=0, **config):
    """Return a model whose recurrent state decays slowly enough to affect distant tokens."""
    model = make_tiny_model(model_type, seed, **HYBRID_CONFIGS[model_type] | config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight += torch.linspace(-6, -1, len(weight))
        elif "norm" in name and "linear_attn" not in name:
            weight -= 1  # these norms scale by 1 + weight
    return model
