"""gpt-oss: attention sinks, sliding windows, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from rollout.engine.layers.spec import AttentionSpec, LayerSpec, ModelSpec, WeightNaming
from rollout.engine.models.common import build_decoder_spec, build_moe_spec, get_sliding_windows
from rollout.kernels.moe import ClampedSwiGLU

WEIGHT_NAMING = WeightNaming(renames=((".mlp.router.", ".mlp.gate."),))


def build_gpt_oss_spec(hf_config: Any) -> ModelSpec:
    # A softmax over the top-k logits equals a renormalized softmax over all logits.
    moe = replace(
        build_moe_spec(hf_config, hf_config.intermediate_size, renormalize=True),
        clamped_swiglu=ClampedSwiGLU(alpha=hf_config.swiglu_alpha, limit=hf_config.swiglu_limit),
    )
    layers = []
    for window in get_sliding_windows(hf_config):
        attention = AttentionSpec(
            sliding_window=window,
            has_qkv_bias=hf_config.attention_bias,
            has_output_bias=hf_config.attention_bias,
            has_sinks=True,
        )
        layers.append(LayerSpec(attention=attention, ffn=moe))
    return replace(build_decoder_spec(hf_config, layers), weight_naming=WEIGHT_NAMING)
