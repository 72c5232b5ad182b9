"""MiMo-7B: Qwen2, whose checkpoints also hold multi-token prediction layers."""

from dataclasses import replace
from typing import Any

from rollout.engine.layers.mtp_spec import MtpSpec
from rollout.engine.layers.spec import ModelSpec, WeightNaming
from rollout.engine.models.qwen import build_qwen2_spec

MTP_MODULE = "model.mtp_layers.0"
MTP_SPEC = MtpSpec(
    prefix=f"{MTP_MODULE}.",
    layer_module=MTP_MODULE,
    embedding_norm_module=f"{MTP_MODULE}.token_layernorm",
    hidden_norm_module=f"{MTP_MODULE}.hidden_layernorm",
    projection_module=f"{MTP_MODULE}.input_proj",
    final_norm_module=f"{MTP_MODULE}.final_layernorm",
    is_hidden_state_first=True,
)


def build_mimo_spec(hf_config: Any) -> ModelSpec:
    weight_naming = WeightNaming(ignored_prefixes=("model.mtp_layers.",))
    return replace(build_qwen2_spec(hf_config), weight_naming=weight_naming, mtp=MTP_SPEC)
