"""Checks, before any weight is written, that a policy or checkpoint fits the running model."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from rollout.engine.layers.spec import LayerSpec, ModelSpec, MoESpec
from rollout.engine.model_loader.adapter import read_adapter
from rollout.engine.model_loader.hub import CONFIG_FILE_NAME, fetch_file, read_json
from rollout.engine.model_loader.loader import read_base_chunks
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_loader.weight_schema import WeightSchema
from rollout.engine.models.registry import build_model_spec, parse_hf_config

# Matches the names of config fields that do not change a logit in evaluation mode.
INERT_FIELD_PATTERN = re.compile(
    r"dropout|pdrop|loss|jitter|_token_id$|^use_cache$|^initializer_range$|^output_router_logits$"
)


def check_config_matches(
    model_info: ModelInfo, config_values: PreTrainedConfig | Mapping[str, Any], source: str
) -> None:
    """Raise ValueError if a model with this config computes another function from the same weights.

    `config_values` is a transformers config or the contents of a config.json file, and `source`
    names it in the error. The engine's `json_model_override_args` are applied to it first, so
    overridden fields always match. Fields that cannot change a logit are ignored.
    """
    # A wrapper or a value head changes the class name, but not the decoder.
    values = get_config_dict(config_values) | {"architectures": None}
    try:
        hf_config = parse_hf_config(values, model_info.config_overrides)
        is_native = model_info.spec.transformers_config is None
        spec = build_model_spec(hf_config) if is_native else None
    except ValueError as error:
        raise ValueError(f"{source} does not match the engine's model: {error}") from error

    if spec is None:
        expected_fields = _get_generic_fields(model_info.hf_config)
        _check_fields_equal(_get_generic_fields(hf_config), expected_fields, source)
        return
    expected_spec = model_info.spec
    context_length = expected_spec.max_context_length
    _check_fields_equal(_get_model_fields(spec), _get_model_fields(expected_spec), source)
    if spec.vision is not None and expected_spec.vision is not None:
        _check_fields_equal(
            spec.vision.get_compared_fields(), expected_spec.vision.get_compared_fields(), source
        )
    # Different parameters can give the same frequencies, and equal ones can give different
    # frequencies if YaRN derives its factor from max_position_embeddings.
    if (spec.rope, spec.sliding_rope) != (expected_spec.rope, expected_spec.sliding_rope):
        _check_fields_equal(
            _get_rope_fields(hf_config.get_text_config()),
            _get_rope_fields(model_info.hf_config.get_text_config()),
            source,
        )
    for layer_index, (layer, expected_layer) in enumerate(
        zip(spec.layers, expected_spec.layers, strict=True)
    ):
        _check_fields_equal(
            _get_layer_fields(layer, context_length),
            _get_layer_fields(expected_layer, context_length),
            f"layer {layer_index} of {source}",
        )


def validate_checkpoint(
    model_info: ModelInfo, schema: WeightSchema, model_path: str, load_format: str
) -> None:
    """Raise ValueError unless the checkpoint can replace all weights of the running model.

    This checks the config, the files, and the name, shape and dtype of every tensor. It reads only
    file headers, except to compare tied weights that are both stored.
    """
    config_path = fetch_file(model_path, CONFIG_FILE_NAME)
    if config_path is not None:
        check_config_matches(model_info, read_json(config_path, dict[str, Any]), str(config_path))
    read_adapter(schema, model_path)
    tied_names = {*schema.aliases, *schema.aliases.values()}
    chunks = read_base_chunks(schema, model_path, load_format)
    schema.check_tied_chunks([chunk for chunk in chunks if chunk.name in tied_names])


def get_config_dict(config_values: PreTrainedConfig | Mapping[str, Any]) -> dict[str, Any]:
    """Return the config.json contents that describe a loaded model's config."""
    if isinstance(config_values, Mapping):
        return dict(config_values)
    values: dict[str, Any] = config_values.to_dict()
    # A loaded model may have been dequantized. If it was not, its tensors fail the dtype check.
    values.pop("quantization_config", None)
    if values["model_type"] == "mistral":
        values.pop("layer_types", None)  # MistralForCausalLM ignores it
    return values


def _check_fields_equal(
    fields: dict[str, Any], expected_fields: dict[str, Any], source: str
) -> None:
    for name, expected_value in expected_fields.items():
        if fields[name] != expected_value:
            raise ValueError(
                f"{source} has {name}={fields[name]!r}, but the engine's model has "
                f"{name}={expected_value!r}: start a new engine with the matching config"
            )


def _get_generic_fields(hf_config: Any) -> dict[str, Any]:
    """Return the fields that the model's config class declares, except those for training."""
    names = {field.name for field in dataclasses.fields(hf_config)}
    names -= {field.name for field in dataclasses.fields(PreTrainedConfig)}
    values = json.loads(json.dumps(hf_config.to_dict(), default=str))
    return {"model_type": hf_config.model_type} | {
        name: values.get(name) for name in sorted(names) if not INERT_FIELD_PATTERN.search(name)
    }


def _get_model_fields(spec: ModelSpec) -> dict[str, Any]:
    return {
        "num_hidden_layers": spec.layer_count,
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "num_attention_heads": spec.head_count,
        "num_key_value_heads": spec.kv_head_count,
        "head_dim": spec.head_size,
        "rms_norm_eps": spec.rms_norm_eps,
        "tie_word_embeddings": spec.tie_word_embeddings,
        "embedding_multiplier": spec.embedding_scale,
        "logits_scaling": 1 / spec.logit_scale,
        "norm_weight_offset": spec.norm_weight_offset,
        "attn_output_gate": spec.has_attention_gate,
        "linear_attention": spec.gated_delta,
        "latent_attention": spec.latent,
        "rope_interleave": spec.rope.is_interleaved,
    }


def _get_rope_fields(hf_config: Any) -> dict[str, Any]:
    scaling = dict(hf_config.rope_parameters)
    return {
        "rope_theta": scaling.pop("rope_theta", None),  # None if the parameters are by layer type
        "rope_scaling": scaling,
        "max_position_embeddings": hf_config.max_position_embeddings,
    }


def _get_layer_fields(layer: LayerSpec, context_length: int) -> dict[str, Any]:
    """Describe a layer with config.json's field names.

    The fields that follow `num_experts` depend on whether it is 0, so it is compared before them.
    """
    attention = layer.attention
    # A window that spans the whole context is the same as full attention.
    is_sliding = 0 < attention.sliding_window < context_length
    fields: dict[str, Any] = {
        "layer_types": "linear_attention" if layer.is_recurrent else "full_attention",
        "sliding_window": attention.sliding_window if is_sliding else None,
        "no_rope_layers": 1 if attention.use_rope else 0,
        "attention_bias": {"qkv_proj": attention.has_qkv_bias, "o_proj": attention.has_output_bias},
        "qk_norm": attention.has_qk_norm,
        "qk_norm_scope": attention.qk_norm_scope,
        "softmax_scale": attention.softmax_scale,
        "sinks": attention.has_sinks,
        "norm_names": layer.norm_names,
        "residual_multiplier": layer.residual_scale,
    }
    if isinstance(layer.ffn, MoESpec):
        return fields | {
            "num_experts": layer.ffn.expert_count,
            "num_experts_per_tok": layer.ffn.top_k,
            "norm_topk_prob": layer.ffn.renormalize,
            "moe_intermediate_size": layer.ffn.intermediate_size,
            "sigmoid_routing": layer.ffn.sigmoid_routing,
            "clamped_swiglu": layer.ffn.clamped_swiglu,
            "shared_expert": layer.ffn.shared_expert,
        }
    return fields | {
        "num_experts": 0,
        "intermediate_size": layer.ffn.intermediate_size,
        "mlp_bias": layer.ffn.has_bias,
        "hidden_act": layer.ffn.activation,
    }
