"""SmolLM3: Llama in which some layers (by default every fourth) use no position embedding."""

from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, ModelSpec
from rollout.engine.models.common import build_decoder_spec, build_mlp_spec, get_sliding_windows


def build_smollm3_spec(hf_config: Any) -> ModelSpec:
    # Despite its name, `no_rope_layers` holds 1 for a layer that uses RoPE.
    rope_flags = hf_config.no_rope_layers
    if len(rope_flags) < hf_config.num_hidden_layers:
        raise ValueError(
            f"no_rope_layers={rope_flags} needs an entry for each of the "
            f"num_hidden_layers={hf_config.num_hidden_layers} layers"
        )
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size, has_bias=hf_config.mlp_bias)
    layers = []
    for layer_index, window in enumerate(get_sliding_windows(hf_config)):
        attention = AttentionSpec(
            sliding_window=window,
            use_rope=bool(rope_flags[layer_index]),
            has_qkv_bias=hf_config.attention_bias,
            has_output_bias=hf_config.attention_bias,
        )
        layers.append(LayerSpec(attention=attention, ffn=mlp))
    return build_decoder_spec(hf_config, layers)
