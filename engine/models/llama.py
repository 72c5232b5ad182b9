"""Llama: full attention and a dense MLP, both with optional biases."""

from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, ModelSpec
from rollout.engine.models.common import build_decoder_spec, build_mlp_spec


def build_llama_spec(hf_config: Any) -> ModelSpec:
    attention = AttentionSpec(
        has_qkv_bias=hf_config.attention_bias, has_output_bias=hf_config.attention_bias
    )
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size, has_bias=hf_config.mlp_bias)
    layers = [LayerSpec(attention=attention, ffn=mlp) for _ in range(hf_config.num_hidden_layers)]
    return build_decoder_spec(hf_config, layers)
