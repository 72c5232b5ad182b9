"""OLMo 2 and 3: norms on each output, not on each input, and QK norms that span all heads."""

from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, ModelSpec, NormNames
from rollout.engine.models.common import build_decoder_spec, build_mlp_spec, get_sliding_windows

NORM_NAMES = NormNames(
    attention_input=None,
    attention_output="post_attention_layernorm",
    ffn_input=None,
    ffn_output="post_feedforward_layernorm",
)


def build_olmo2_spec(hf_config: Any) -> ModelSpec:
    layers = [_build_layer(hf_config, sliding_window=0)] * hf_config.num_hidden_layers
    return build_decoder_spec(hf_config, layers)


def build_olmo3_spec(hf_config: Any) -> ModelSpec:
    """OLMo 2 with sliding windows. RoPE scaling applies only to the full-attention layers."""
    layers = [_build_layer(hf_config, window) for window in get_sliding_windows(hf_config)]
    return build_decoder_spec(hf_config, layers, has_rope_per_layer_type=True)


def _build_layer(hf_config: Any, sliding_window: int) -> LayerSpec:
    attention = AttentionSpec(
        sliding_window=sliding_window,
        has_qkv_bias=hf_config.attention_bias,
        has_output_bias=hf_config.attention_bias,
        has_qk_norm=True,
        qk_norm_scope="all_heads",
    )
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size)
    return LayerSpec(attention=attention, ffn=mlp, norm_names=NORM_NAMES)
