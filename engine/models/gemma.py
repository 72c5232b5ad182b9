"""Gemma 3: four norms per layer that scale by `1 + weight`, QK norm, GELU and sliding windows."""

import copy
from dataclasses import replace
from typing import Any

from rollout.engine.layers.spec import (
    AttentionSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    NormNames,
    WeightNaming,
)
from rollout.engine.models.common import (
    ACTIVATIONS,
    build_decoder_spec,
    check_field,
    get_sliding_windows,
)

NORM_NAMES = NormNames(
    attention_output="post_attention_layernorm",
    ffn_input="pre_feedforward_layernorm",
    ffn_output="post_feedforward_layernorm",
)
# A model in memory has `model.` before each of the checkpoint's top-level modules.
MULTIMODAL_WEIGHT_NAMING = WeightNaming(
    renames=(
        ("language_model.model.", "model."),
        ("model.language_model.", "model."),
        ("language_model.lm_head.", "lm_head."),
    ),
    ignored_prefixes=(
        "vision_tower.",
        "model.vision_tower.",
        "multi_modal_projector.",
        "model.multi_modal_projector.",
    ),
)


def build_gemma3_spec(hf_config: Any) -> ModelSpec:
    """The decoder of a checkpoint that also has a vision tower, whose weights are discarded."""
    text_config = copy.deepcopy(hf_config.text_config)
    text_config.tie_word_embeddings = hf_config.tie_word_embeddings
    return replace(build_gemma3_text_spec(text_config), weight_naming=MULTIMODAL_WEIGHT_NAMING)


def build_gemma3_text_spec(hf_config: Any) -> ModelSpec:
    check_field("hidden_activation", hf_config.hidden_activation, *ACTIVATIONS)
    check_field("attn_logit_softcapping", hf_config.attn_logit_softcapping, None)
    check_field("final_logit_softcapping", hf_config.final_logit_softcapping, None)
    check_field("use_bidirectional_attention", hf_config.use_bidirectional_attention, False, None)
    mlp = MLPSpec(
        intermediate_size=hf_config.intermediate_size,
        activation=ACTIVATIONS[hf_config.hidden_activation],
    )
    layers = []
    for window in get_sliding_windows(hf_config):
        attention = AttentionSpec(
            sliding_window=window,
            has_qkv_bias=hf_config.attention_bias,
            has_output_bias=hf_config.attention_bias,
            has_qk_norm=True,
            softmax_scale=hf_config.query_pre_attn_scalar**-0.5,
        )
        layers.append(LayerSpec(attention=attention, ffn=mlp, norm_names=NORM_NAMES))
    spec = build_decoder_spec(hf_config, layers, has_rope_per_layer_type=True)
    return replace(spec, norm_weight_offset=1.0, embedding_scale=hf_config.hidden_size**0.5)
