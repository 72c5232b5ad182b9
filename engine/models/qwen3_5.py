"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollout.engine.layers.mtp_spec import MtpSpec
from rollout.engine.layers.spec import (
    GatedDeltaSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    WeightNaming,
)
from rollout.engine.models.common import (
    build_decoder_spec,
    build_mlp_spec,
    build_moe_spec,
    check_field,
)
from rollout.engine.models.qwen import add_shared_expert, build_moe_model_ffn, build_qwen3_attention

# Each matrix of the recurrent state is one tile of the kernels.
SUPPORTED_LINEAR_HEAD_SIZES = (16, 32, 64, 128)
# The names of the multimodal classes are accepted too. transformers' classes have no MTP head.
WEIGHT_NAMING = WeightNaming(
    renames=(("model.language_model.", "model."),), ignored_prefixes=("mtp.", "model.visual.")
)
MTP_SPEC = MtpSpec(
    prefix="mtp.",
    layer_module="mtp.layers.0",
    embedding_norm_module="mtp.pre_fc_norm_embedding",
    hidden_norm_module="mtp.pre_fc_norm_hidden",
    projection_module="mtp.fc",
    final_norm_module="mtp.norm",
)


def build_qwen3_5_spec(hf_config: Any) -> ModelSpec:
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size)
    return _build_hybrid_spec(hf_config, [mlp] * hf_config.num_hidden_layers, is_interleaved=False)


def build_qwen3_5_moe_spec(hf_config: Any) -> ModelSpec:
    moe = build_moe_spec(hf_config, hf_config.moe_intermediate_size, renormalize=True)
    ffns = [add_shared_expert(hf_config, moe)] * hf_config.num_hidden_layers
    return _build_hybrid_spec(hf_config, ffns, is_interleaved=False)


def build_qwen3_next_spec(hf_config: Any) -> ModelSpec:
    ffns = [
        add_shared_expert(hf_config, build_moe_model_ffn(hf_config, layer_index))
        for layer_index in range(hf_config.num_hidden_layers)
    ]
    return _build_hybrid_spec(hf_config, ffns, is_interleaved=True)


def _build_hybrid_spec(
    hf_config: Any, ffns: Sequence[MLPSpec | MoESpec], *, is_interleaved: bool
) -> ModelSpec:
    check_field("hidden_act", hf_config.hidden_act, "silu", "swish")
    layer_types = hf_config.layer_types
    if set(layer_types) != {"linear_attention", "full_attention"}:
        raise ValueError(
            f"layer_types={layer_types} is not supported: expected both 'linear_attention' and "
            "'full_attention' layers, and no others"
        )
    attention = build_qwen3_attention(hf_config, sliding_window=0)
    layers = [
        LayerSpec(attention=attention, ffn=ffn, is_recurrent=layer_type == "linear_attention")
        for layer_type, ffn in zip(layer_types, ffns, strict=True)
    ]
    return replace(
        build_decoder_spec(hf_config, layers, has_partial_rope=True),
        norm_weight_offset=1.0,
        has_attention_gate=True,
        gated_delta=_build_gated_delta_spec(hf_config, is_interleaved),
        weight_naming=WEIGHT_NAMING,
        mtp=MTP_SPEC,
    )


def _build_gated_delta_spec(hf_config: Any, is_interleaved: bool) -> GatedDeltaSpec:
    head_size = hf_config.linear_value_head_dim
    check_field("linear_value_head_dim", head_size, *SUPPORTED_LINEAR_HEAD_SIZES)
    check_field("linear_key_head_dim", hf_config.linear_key_head_dim, head_size)
    check_field("linear_conv_kernel_dim", hf_config.linear_conv_kernel_dim, 4)
    key_head_count = hf_config.linear_num_key_heads
    value_head_count = hf_config.linear_num_value_heads
    if not 0 < key_head_count <= value_head_count or value_head_count % key_head_count:
        raise ValueError(
            f"linear_num_value_heads={value_head_count} must be a multiple of "
            f"linear_num_key_heads={key_head_count}"
        )
    return GatedDeltaSpec(
        key_head_count=key_head_count,
        value_head_count=value_head_count,
        head_size=head_size,
        conv_tap_count=hf_config.linear_conv_kernel_dim,
        is_interleaved=is_interleaved,
    )
