"""The supported model families, and the conversion of a Hugging Face config to a `ModelSpec`."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from rollout.engine.layers.pooling import get_supported_architectures
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.models import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    llama,
    mimo,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_5,
    smollm3,
    vision_language,
)
from rollout.engine.models.overrides import apply_overrides, create_hf_config

# An installed package adds a `ModelFamily` as an entry point that is named after its `model_type`.
ENTRY_POINT_GROUP = "rollout.model_families"


class ModelFamily(NamedTuple):
    """The transformers class of a `model_type`, and the function that reads its config."""

    architecture: str
    build_spec: Callable[[Any], ModelSpec]


MODEL_FAMILIES = {
    "deepseek_v3": ModelFamily(
        architecture="DeepseekV3ForCausalLM", build_spec=deepseek.build_deepseek_v3_spec
    ),
    "gemma3": ModelFamily(
        architecture="Gemma3ForConditionalGeneration", build_spec=gemma.build_gemma3_spec
    ),
    "gemma3_text": ModelFamily(
        architecture="Gemma3ForCausalLM", build_spec=gemma.build_gemma3_text_spec
    ),
    "glm4": ModelFamily(architecture="Glm4ForCausalLM", build_spec=glm.build_glm4_spec),
    "glm4_moe": ModelFamily(architecture="Glm4MoeForCausalLM", build_spec=glm.build_glm4_moe_spec),
    "glm4_moe_lite": ModelFamily(
        architecture="Glm4MoeLiteForCausalLM", build_spec=glm.build_glm4_moe_lite_spec
    ),
    "gpt_oss": ModelFamily(architecture="GptOssForCausalLM", build_spec=gpt_oss.build_gpt_oss_spec),
    "granite": ModelFamily(
        architecture="GraniteForCausalLM", build_spec=granite.build_granite_spec
    ),
    "granitemoehybrid": ModelFamily(
        architecture="GraniteMoeHybridForCausalLM", build_spec=granite.build_granite_hybrid_spec
    ),
    "idefics3": ModelFamily(
        architecture="Idefics3ForConditionalGeneration",
        build_spec=vision_language.build_idefics3_spec,
    ),
    "llama": ModelFamily(architecture="LlamaForCausalLM", build_spec=llama.build_llama_spec),
    "mimo": ModelFamily(architecture="MiMoForCausalLM", build_spec=mimo.build_mimo_spec),
    "ministral": ModelFamily(
        architecture="MinistralForCausalLM", build_spec=mistral.build_ministral_spec
    ),
    "mistral": ModelFamily(
        architecture="MistralForCausalLM", build_spec=mistral.build_mistral_spec
    ),
    "mixtral": ModelFamily(
        architecture="MixtralForCausalLM", build_spec=mistral.build_mixtral_spec
    ),
    "olmo2": ModelFamily(architecture="Olmo2ForCausalLM", build_spec=olmo.build_olmo2_spec),
    "olmo3": ModelFamily(architecture="Olmo3ForCausalLM", build_spec=olmo.build_olmo3_spec),
    "phi3": ModelFamily(architecture="Phi3ForCausalLM", build_spec=phi.build_phi3_spec),
    "qwen2": ModelFamily(architecture="Qwen2ForCausalLM", build_spec=qwen.build_qwen2_spec),
    "qwen2_5_vl": ModelFamily(
        architecture="Qwen2_5_VLForConditionalGeneration",
        build_spec=vision_language.build_qwen2_5_vl_spec,
    ),
    "qwen2_moe": ModelFamily(
        architecture="Qwen2MoeForCausalLM", build_spec=qwen.build_qwen2_moe_spec
    ),
    "qwen3": ModelFamily(architecture="Qwen3ForCausalLM", build_spec=qwen.build_qwen3_spec),
    "qwen3_5": ModelFamily(
        architecture="Qwen3_5ForConditionalGeneration",
        build_spec=vision_language.build_qwen3_5_spec,
    ),
    "qwen3_5_moe": ModelFamily(
        architecture="Qwen3_5MoeForConditionalGeneration",
        build_spec=vision_language.build_qwen3_5_moe_spec,
    ),
    "qwen3_5_moe_text": ModelFamily(
        architecture="Qwen3_5MoeForCausalLM", build_spec=qwen3_5.build_qwen3_5_moe_spec
    ),
    "qwen3_5_text": ModelFamily(
        architecture="Qwen3_5ForCausalLM", build_spec=qwen3_5.build_qwen3_5_spec
    ),
    "qwen3_moe": ModelFamily(
        architecture="Qwen3MoeForCausalLM", build_spec=qwen.build_qwen3_moe_spec
    ),
    "qwen3_next": ModelFamily(
        architecture="Qwen3NextForCausalLM", build_spec=qwen3_5.build_qwen3_next_spec
    ),
    "qwen3_vl": ModelFamily(
        architecture="Qwen3VLForConditionalGeneration",
        build_spec=vision_language.build_qwen3_vl_spec,
    ),
    "qwen3_vl_moe": ModelFamily(
        architecture="Qwen3VLMoeForConditionalGeneration",
        build_spec=vision_language.build_qwen3_vl_moe_spec,
    ),
    "smollm3": ModelFamily(
        architecture="SmolLM3ForCausalLM", build_spec=smollm3.build_smollm3_spec
    ),
    "smolvlm": ModelFamily(
        architecture="SmolVLMForConditionalGeneration",
        build_spec=vision_language.build_idefics3_spec,
    ),
}


def parse_hf_config(saved_config: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """Return the transformers config for the contents of config.json, with `overrides` applied.

    Raises ValueError for an unsupported architecture.
    """
    values = saved_config | overrides
    _check_architecture(values.get("model_type"), values.get("architectures"))
    hf_config = create_hf_config(apply_overrides(saved_config, overrides))
    if False in (values.get("is_causal"), vars(hf_config.get_text_config()).get("is_causal")):
        raise ValueError("is_causal=False is not supported: expected True")
    return hf_config


def build_model_spec(hf_config: Any, model_impl: str = "auto") -> ModelSpec:
    """Describe the model of a `parse_hf_config` result, or raise ValueError if it cannot run."""
    family = _find_model_family(hf_config.model_type)
    if family is not None and model_impl == "auto":
        return family.build_spec(hf_config)
    from rollout.engine.models.generic.inspection import build_generic_spec

    return build_generic_spec(hf_config)


def _find_model_family(model_type: str) -> ModelFamily | None:
    if model_type in MODEL_FAMILIES:
        return MODEL_FAMILIES[model_type]
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=model_type):
        family = entry_point.load()
        if not isinstance(family, ModelFamily):
            raise ValueError(f"the entry point {entry_point.value} must be a ModelFamily")
        return family
    return None


def _check_architecture(model_type: Any, architectures: Any) -> None:
    family = _find_model_family(str(model_type))
    if family is not None:
        class_name = family.architecture
    else:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(model_type), "")
    description = f"architectures={architectures} with model_type={model_type!r}"
    if not class_name:
        raise ValueError(
            f"{description} is not supported: transformers has no causal language model of that "
            "type, and a checkpoint's code never runs"
        )
    supported_names = get_supported_architectures(class_name)
    # FSDP2 prefixes the model's class name, and some transformers versions save that name.
    accepted_names = [*supported_names, *(f"FSDP{name}" for name in supported_names)]
    if architectures and not any(name in architectures for name in accepted_names):
        raise ValueError(
            f"{description} is not supported: expected one of {', '.join(supported_names)}"
        )
