"""Mistral, Ministral and Mixtral: sliding-window attention without biases."""

from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, ModelSpec
from rollout.engine.models.common import (
    build_decoder_spec,
    build_mlp_spec,
    build_moe_spec,
    get_sliding_windows,
)


def build_mistral_spec(hf_config: Any) -> ModelSpec:
    attention = AttentionSpec(sliding_window=hf_config.sliding_window or 0)
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size)
    layers = [LayerSpec(attention=attention, ffn=mlp) for _ in range(hf_config.num_hidden_layers)]
    return build_decoder_spec(hf_config, layers)


def build_ministral_spec(hf_config: Any) -> ModelSpec:
    """Mistral in which `layer_types` selects the layers that use the sliding window."""
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size)
    layers = [
        LayerSpec(attention=AttentionSpec(sliding_window=window), ffn=mlp)
        for window in get_sliding_windows(hf_config)
    ]
    return build_decoder_spec(hf_config, layers)


def build_mixtral_spec(hf_config: Any) -> ModelSpec:
    """Mistral with a mixture of experts in every layer."""
    attention = AttentionSpec(sliding_window=hf_config.sliding_window or 0)
    moe = build_moe_spec(hf_config, hf_config.intermediate_size, renormalize=True)
    layers = [LayerSpec(attention=attention, ffn=moe) for _ in range(hf_config.num_hidden_layers)]
    return build_decoder_spec(hf_config, layers)
