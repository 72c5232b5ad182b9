"""Readers for the config fields that several model families share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollout.engine.layers.rotary import build_rope_spec, get_max_context_length
from rollout.engine.layers.spec import LayerSpec, MLPSpec, ModelSpec, MoESpec
from rollout.kernels.layer_options import Activation

SUPPORTED_LAYER_TYPES = ("full_attention", "sliding_attention")
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def build_decoder_spec(
    hf_config: Any,
    layers: Sequence[LayerSpec],
    *,
    has_partial_rope: bool = False,
    has_rope_per_layer_type: bool = False,
) -> ModelSpec:
    """Return the spec of a model that differs from Llama only in its `layers` and its RoPE."""
    head_count = hf_config.num_attention_heads
    kv_head_count = hf_config.num_key_value_heads
    if kv_head_count < 1 or head_count % kv_head_count:
        raise ValueError(
            f"num_attention_heads={head_count} must be a multiple of "
            f"num_key_value_heads={kv_head_count}"
        )
    # Some config classes, such as Qwen2's, have `head_dim` only if config.json sets it.
    head_size = vars(hf_config).get("head_dim") or hf_config.hidden_size // head_count
    # Some MoE configs, such as Qwen3.5's, have no size for a dense MLP.
    intermediate_size = vars(hf_config).get("intermediate_size") or 4 * hf_config.hidden_size
    layer_type = "full_attention" if has_rope_per_layer_type else None
    spec = ModelSpec(
        vocab_size=hf_config.vocab_size,
        hidden_size=hf_config.hidden_size,
        intermediate_size=intermediate_size,
        head_count=head_count,
        kv_head_count=kv_head_count,
        head_size=head_size,
        rms_norm_eps=hf_config.rms_norm_eps,
        tie_word_embeddings=hf_config.tie_word_embeddings,
        rope=build_rope_spec(hf_config, head_size, layer_type, is_partial=has_partial_rope),
        max_context_length=get_max_context_length(hf_config, layer_type),
        layers=tuple(layers),
    )
    if has_rope_per_layer_type and spec.has_sliding_window:
        sliding_rope = build_rope_spec(hf_config, head_size, "sliding_attention")
        return replace(spec, sliding_rope=sliding_rope)
    return spec


def check_field(name: str, value: Any, *supported_values: Any) -> None:
    """Raise ValueError if the config field `name` selects mathematics that is not implemented."""
    if value not in supported_values:
        expected = " or ".join(map(repr, supported_values))
        raise ValueError(f"{name}={value!r} is not supported: expected {expected}")


def build_mlp_spec(hf_config: Any, intermediate_size: int, *, has_bias: bool = False) -> MLPSpec:
    check_field("hidden_act", hf_config.hidden_act, *ACTIVATIONS)
    return MLPSpec(
        intermediate_size=intermediate_size,
        has_bias=has_bias,
        activation=ACTIVATIONS[hf_config.hidden_act],
    )


def get_sliding_windows(hf_config: Any) -> list[int]:
    """Return each layer's sliding window according to `layer_types`, with 0 for full attention."""
    windows = []
    for layer_type in hf_config.layer_types:
        if layer_type not in SUPPORTED_LAYER_TYPES:
            raise ValueError(
                f"layer_types entry {layer_type!r} is not supported: "
                f"expected one of {SUPPORTED_LAYER_TYPES}"
            )
        is_sliding = layer_type == "sliding_attention"
        windows.append((hf_config.sliding_window or 0) if is_sliding else 0)
    return windows


def build_moe_spec(hf_config: Any, intermediate_size: int, *, renormalize: bool) -> MoESpec:
    """Read the routing settings of a config whose experts have this `intermediate_size`."""
    check_field("hidden_act", hf_config.hidden_act, "silu", "swish")
    expert_count = hf_config.num_experts
    top_k = hf_config.num_experts_per_tok
    if not 0 < top_k <= expert_count:
        raise ValueError(
            f"num_experts_per_tok={top_k} must be between 1 and num_experts={expert_count}"
        )
    return MoESpec(
        expert_count=expert_count,
        top_k=top_k,
        intermediate_size=intermediate_size,
        renormalize=renormalize,
    )
