"""GLM-4 and GLM-4.5 (QKV biases, partial RoPE), and GLM-4.7-Flash (latent attention)."""

from dataclasses import replace
from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, ModelSpec, NormNames
from rollout.engine.models.common import (
    build_decoder_spec,
    build_mlp_spec,
    check_field,
)
from rollout.engine.models.deepseek import (
    add_nextn_layers,
    build_latent_spec,
    build_sigmoid_moe_layers,
    list_moe_layers,
)

GLM4_NORM_NAMES = NormNames(
    attention_output="post_self_attn_layernorm", ffn_output="post_mlp_layernorm"
)


def build_glm4_spec(hf_config: Any) -> ModelSpec:
    """The dense model has four norms per layer, and its RoPE pairs adjacent channels."""
    layer = LayerSpec(
        attention=AttentionSpec(has_qkv_bias=hf_config.attention_bias),
        ffn=build_mlp_spec(hf_config, hf_config.intermediate_size),
        norm_names=GLM4_NORM_NAMES,
    )
    layers = [layer] * hf_config.num_hidden_layers
    spec = build_decoder_spec(hf_config, layers, has_partial_rope=True)
    return replace(spec, rope=replace(spec.rope, is_interleaved=True))


def build_glm4_moe_spec(hf_config: Any) -> ModelSpec:
    attention = AttentionSpec(
        has_qkv_bias=hf_config.attention_bias, has_qk_norm=hf_config.use_qk_norm
    )
    layers = build_sigmoid_moe_layers(hf_config, attention, list_moe_layers(hf_config))
    spec = build_decoder_spec(hf_config, layers, has_partial_rope=True)
    return add_nextn_layers(spec, hf_config)


def build_glm4_moe_lite_spec(hf_config: Any) -> ModelSpec:
    layer_types = hf_config.mlp_layer_types[: hf_config.num_hidden_layers]
    check_field("len(mlp_layer_types)", len(layer_types), hf_config.num_hidden_layers)
    return build_latent_spec(hf_config, [layer_type == "sparse" for layer_type in layer_types])
