"""DeepSeek-V3 and Moonlight: latent attention and a sigmoid router, which GLM models share."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollout.engine.layers.mtp_spec import MtpSpec
from rollout.engine.layers.rotary import build_rope_spec
from rollout.engine.layers.spec import (
    AttentionSpec,
    LatentSpec,
    LayerSpec,
    ModelSpec,
    MoESpec,
    WeightNaming,
)
from rollout.engine.models.common import build_decoder_spec, build_mlp_spec, check_field
from rollout.kernels.moe import SigmoidRouting


def build_deepseek_v3_spec(hf_config: Any) -> ModelSpec:
    return build_latent_spec(hf_config, list_moe_layers(hf_config))


def build_latent_spec(hf_config: Any, has_experts: Sequence[bool]) -> ModelSpec:
    """Return the spec of a model with latent attention, and experts in the given layers."""
    check_field("attention_bias", hf_config.attention_bias, False)
    check_field("num_key_value_heads", hf_config.num_key_value_heads, hf_config.num_attention_heads)
    latent = LatentSpec(
        kv_rank=hf_config.kv_lora_rank,
        query_rank=hf_config.q_lora_rank or 0,
        nope_size=hf_config.qk_nope_head_dim,
        value_size=hf_config.v_head_dim,
        softmax_scale=_compute_softmax_scale(hf_config),
    )
    # The layer stores these activations in buffers that are sized by the other two fields.
    if latent.value_size > latent.kv_rank or latent.query_rank > hf_config.hidden_size:
        raise ValueError(
            f"v_head_dim={latent.value_size} must not exceed kv_lora_rank={latent.kv_rank}, nor "
            f"q_lora_rank={latent.query_rank} hidden_size={hf_config.hidden_size}"
        )
    layers = build_sigmoid_moe_layers(hf_config, AttentionSpec(), has_experts)
    rope = build_rope_spec(hf_config, hf_config.qk_rope_head_dim)
    spec = replace(
        build_decoder_spec(hf_config, layers),
        kv_head_count=1,
        head_size=latent.kv_rank + rope.rotary_size,
        rope=replace(rope, is_interleaved=bool(hf_config.rope_interleave)),
        latent=latent,
    )
    return add_nextn_layers(spec, hf_config)


def build_sigmoid_moe_layers(
    hf_config: Any, attention: AttentionSpec, has_experts: Sequence[bool]
) -> list[LayerSpec]:
    """Return layers with a dense MLP, or with a sigmoid router and an ungated shared expert."""
    mlp = build_mlp_spec(hf_config, hf_config.intermediate_size)
    moe = _build_moe_spec(hf_config)
    return [LayerSpec(attention=attention, ffn=moe if is_moe else mlp) for is_moe in has_experts]


def list_moe_layers(hf_config: Any) -> list[bool]:
    """Return whether each layer has experts."""
    first_moe_index = hf_config.first_k_dense_replace
    return [index >= first_moe_index for index in range(hf_config.num_hidden_layers)]


def add_nextn_layers(spec: ModelSpec, hf_config: Any) -> ModelSpec:
    """Accept the MTP layers that follow the model's in `model.layers`. The first can draft."""
    values = vars(hf_config)
    nextn_count = values.get("num_mtp_layers", values.get("num_nextn_predict_layers", 1))
    indices = range(hf_config.num_hidden_layers, hf_config.num_hidden_layers + nextn_count)
    if not indices:
        return spec
    module = f"model.layers.{indices[0]}"
    mtp = MtpSpec(
        prefix=f"{module}.",
        layer_module=module,
        embedding_norm_module=f"{module}.enorm",
        hidden_norm_module=f"{module}.hnorm",
        projection_module=f"{module}.eh_proj",
        final_norm_module=f"{module}.shared_head.norm",
        ignored_prefixes=(f"{module}.embed_tokens.", f"{module}.shared_head.head."),
    )
    naming = WeightNaming(ignored_prefixes=tuple(f"model.layers.{index}." for index in indices))
    return replace(spec, weight_naming=naming, mtp=mtp)


def _compute_softmax_scale(hf_config: Any) -> float:
    """With RoPE scaling, `mscale_all_dim` applies YaRN's attention factor to all channels."""
    parameters = hf_config.rope_parameters
    mscale = 1.0
    if parameters["rope_type"] != "default" and parameters.get("mscale_all_dim"):
        mscale += 0.1 * parameters["mscale_all_dim"] * math.log(max(parameters["factor"], 1))
    return mscale**2 / math.sqrt(hf_config.qk_nope_head_dim + hf_config.qk_rope_head_dim)


def _build_moe_spec(hf_config: Any) -> MoESpec:
    # Only the checkpoints' own model code reads the last three fields.
    check_field("hidden_act", hf_config.hidden_act, "silu", "swish")
    check_field("scoring_func", vars(hf_config).get("scoring_func", "sigmoid"), "sigmoid")
    check_field("topk_method", vars(hf_config).get("topk_method", "noaux_tc"), "noaux_tc")
    check_field("moe_layer_freq", vars(hf_config).get("moe_layer_freq", 1), 1)
    shared_size = hf_config.n_shared_experts * hf_config.moe_intermediate_size
    if shared_size < 1:
        raise ValueError(f"n_shared_experts={hf_config.n_shared_experts} must be positive")
    return MoESpec(
        expert_count=hf_config.n_routed_experts,
        top_k=hf_config.num_experts_per_tok,
        intermediate_size=hf_config.moe_intermediate_size,
        renormalize=bool(hf_config.norm_topk_prob),
        sigmoid_routing=_build_routing(hf_config),
        shared_expert=build_mlp_spec(hf_config, shared_size),
    )


def _build_routing(hf_config: Any) -> SigmoidRouting:
    expert_count = hf_config.n_routed_experts
    group_count = hf_config.n_group
    top_k_groups = hf_config.topk_group
    top_k = hf_config.num_experts_per_tok
    if not 0 < 2 * (group_count or 0) <= expert_count or expert_count % group_count:
        raise ValueError(
            f"n_group={group_count} must divide n_routed_experts={expert_count} into groups of "
            "at least 2"
        )
    if not 0 < (top_k_groups or 0) <= group_count:
        raise ValueError(f"topk_group={top_k_groups} must be between 1 and n_group={group_count}")
    candidate_count = top_k_groups * expert_count // group_count
    if not 0 < (top_k or 0) <= candidate_count:
        raise ValueError(
            f"num_experts_per_tok={top_k} must be between 1 and {candidate_count}, the number of "
            f"experts in topk_group={top_k_groups} groups"
        )
    return SigmoidRouting(
        group_count=group_count,
        top_k_groups=top_k_groups,
        scale=float(hf_config.routed_scaling_factor),
    )
