"""Granite: Llama with multipliers on the embedding, the scores, each output and the logits."""

from dataclasses import replace
from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, MLPSpec, ModelSpec, WeightNaming
from rollout.engine.models.common import (
    build_decoder_spec,
    build_mlp_spec,
    check_field,
)

HYBRID_WEIGHT_NAMING = WeightNaming(
    renames=(
        (".shared_mlp.input_linear.", ".mlp.gate_up_proj."),
        (".shared_mlp.output_linear.", ".mlp.down_proj."),
    )
)


def build_granite_spec(hf_config: Any) -> ModelSpec:
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size, has_bias=hf_config.mlp_bias)
    return _build_spec(hf_config, mlp, use_rope=True)


def build_granite_hybrid_spec(hf_config: Any) -> ModelSpec:
    """The Granite 4 models that have neither Mamba layers nor experts."""
    check_field("num_local_experts", hf_config.num_local_experts, 0)
    for layer_type in hf_config.layer_types:
        check_field("layer_types entry", layer_type, "full_attention", "attention")
    mlp = build_mlp_spec(hf_config, hf_config.shared_intermediate_size)
    spec = _build_spec(hf_config, mlp, use_rope=hf_config.position_embedding_type == "rope")
    return replace(
        spec, intermediate_size=mlp.intermediate_size, weight_naming=HYBRID_WEIGHT_NAMING
    )


def _build_spec(hf_config: Any, mlp: MLPSpec, *, use_rope: bool) -> ModelSpec:
    attention = AttentionSpec(
        use_rope=use_rope,
        has_qkv_bias=hf_config.attention_bias,
        has_output_bias=hf_config.attention_bias,
        softmax_scale=float(hf_config.attention_multiplier),
    )
    layer = LayerSpec(
        attention=attention, ffn=mlp, residual_scale=float(hf_config.residual_multiplier)
    )
    return replace(
        build_decoder_spec(hf_config, [layer] * hf_config.num_hidden_layers),
        embedding_scale=float(hf_config.embedding_multiplier),
        logit_scale=1 / hf_config.logits_scaling,
    )
