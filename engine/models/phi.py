"""Phi-3: Mistral with partial RoPE. Its checkpoints store fused QKV and gate-up projections."""

from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, ModelSpec
from rollout.engine.models.common import build_decoder_spec, build_mlp_spec


def build_phi3_spec(hf_config: Any) -> ModelSpec:
    layer = LayerSpec(
        attention=AttentionSpec(sliding_window=hf_config.sliding_window or 0),
        ffn=build_mlp_spec(hf_config, hf_config.intermediate_size),
    )
    layers = [layer] * hf_config.num_hidden_layers
    return build_decoder_spec(hf_config, layers, has_partial_rope=True)
