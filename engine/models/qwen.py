"""Qwen2 (QKV biases), Qwen3 (QK norm) and their MoE variants."""

from dataclasses import replace
from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, MLPSpec, ModelSpec, MoESpec
from rollout.engine.models.common import (
    build_decoder_spec,
    build_mlp_spec,
    build_moe_spec,
    get_sliding_windows,
)


def build_qwen2_spec(hf_config: Any) -> ModelSpec:
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size)
    layers = [
        LayerSpec(attention=AttentionSpec(sliding_window=window, has_qkv_bias=True), ffn=mlp)
        for window in get_sliding_windows(hf_config)
    ]
    return build_decoder_spec(hf_config, layers)


def build_qwen3_spec(hf_config: Any) -> ModelSpec:
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size)
    layers = [
        LayerSpec(attention=build_qwen3_attention(hf_config, window), ffn=mlp)
        for window in get_sliding_windows(hf_config)
    ]
    return build_decoder_spec(hf_config, layers)


def build_qwen2_moe_spec(hf_config: Any) -> ModelSpec:
    """Each MoE layer also has a shared expert with a sigmoid gate."""
    layers = []
    for layer_index, window in enumerate(get_sliding_windows(hf_config)):
        attention = AttentionSpec(sliding_window=window, has_qkv_bias=hf_config.qkv_bias)
        ffn = add_shared_expert(hf_config, build_moe_model_ffn(hf_config, layer_index))
        layers.append(LayerSpec(attention=attention, ffn=ffn))
    return build_decoder_spec(hf_config, layers)


def build_qwen3_moe_spec(hf_config: Any) -> ModelSpec:
    attention = build_qwen3_attention(hf_config, hf_config.sliding_window or 0)
    layers = [
        LayerSpec(attention=attention, ffn=build_moe_model_ffn(hf_config, layer_index))
        for layer_index in range(hf_config.num_hidden_layers)
    ]
    return build_decoder_spec(hf_config, layers)


def add_shared_expert(hf_config: Any, ffn: MLPSpec | MoESpec) -> MLPSpec | MoESpec:
    """Return `ffn` with a gated shared expert, unless it is a dense MLP."""
    if isinstance(ffn, MLPSpec):
        return ffn
    shared_expert = build_mlp_spec(hf_config, hf_config.shared_expert_intermediate_size)
    return replace(ffn, shared_expert=shared_expert, has_shared_expert_gate=True)


def build_moe_model_ffn(hf_config: Any, layer_index: int) -> MLPSpec | MoESpec:
    """Every `decoder_sparse_step`-th layer has experts, unless it is in `mlp_only_layers`."""
    sparse_step = hf_config.decoder_sparse_step
    if sparse_step < 1:
        raise ValueError(f"decoder_sparse_step={sparse_step} must be positive")
    is_sparse = (layer_index + 1) % sparse_step == 0
    if hf_config.num_experts and is_sparse and layer_index not in hf_config.mlp_only_layers:
        return build_moe_spec(
            hf_config, hf_config.moe_intermediate_size, renormalize=hf_config.norm_topk_prob
        )
    return build_mlp_spec(hf_config, hf_config.intermediate_size)


def build_qwen3_attention(hf_config: Any, sliding_window: int) -> AttentionSpec:
    return AttentionSpec(
        sliding_window=sliding_window,
        has_qkv_bias=hf_config.attention_bias,
        has_output_bias=hf_config.attention_bias,
        has_qk_norm=True,
    )
