"""Applies `json_model_override_args` to the contents of a config.json file."""

import copy
from typing import Any

from transformers import AutoConfig

# A saved config stores these per-layer lists, which transformers derived from the fields shown.
# Overriding such a field has no effect unless the list is derived again.
DERIVED_LIST_SOURCES = {
    "no_rope_layers": {"no_rope_layer_interval"},
    "layer_types": {
        "use_sliding_window",
        "sliding_window",
        "max_window_layers",
        "sliding_window_pattern",
        "no_rope_layers",
        "no_rope_layer_interval",
    },
}
# For each model type that transformers lacks, the type whose config class has the same fields.
SUBSTITUTE_CONFIG_TYPES = {"mimo": "qwen2"}
# The RoPE parameters that are not part of the scaling.
UNSCALED_ROPE_FIELDS = frozenset({"rope_theta", "partial_rotary_factor", "mrope_section"})
ROPE_FIELDS = UNSCALED_ROPE_FIELDS | {"rope_scaling", "rope_parameters"}


def create_hf_config(values: dict[str, Any]) -> Any:
    """Return the transformers config for `values`. No code from a checkpoint runs."""
    if values["model_type"] == "mistral" and "layer_types" in values:
        # AutoConfig.from_pretrained does the same, since MistralConfig ignores layer_types.
        values = values | {"model_type": "ministral"}
    model_type = values["model_type"]
    config_type = SUBSTITUTE_CONFIG_TYPES.get(model_type, model_type)
    values = copy.deepcopy(values)  # transformers modifies the nested dicts.
    try:
        hf_config: Any = AutoConfig.for_model(
            **_decode_special_floats(values) | {"model_type": config_type}
        )
    except Exception as error:  # transformers' validators raise several unrelated classes
        raise ValueError(f"the model's config is not valid: {error}") from error
    if config_type != model_type:
        hf_config.model_type = model_type
    return hf_config


def apply_overrides(saved_config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the config values with `overrides` applied, including the values that they imply."""
    if overrides and ("text_config" in saved_config or "vision_config" in saved_config):
        return _apply_composite_overrides(saved_config, overrides)
    values = saved_config | overrides
    for list_name, source_fields in DERIVED_LIST_SOURCES.items():
        entries = values.pop(list_name, None)
        if entries is not None and list_name not in overrides:
            if overrides.keys() & source_fields:
                entries = None
            elif "num_hidden_layers" in overrides:
                entries = _truncate_layer_list(entries, overrides["num_hidden_layers"])
        if entries is not None:
            values[list_name] = entries
    if overrides.keys() & ROPE_FIELDS:
        values.pop("rope_scaling", None)
        values.pop("rope_theta", None)
        values["rope_parameters"] = _merge_rope_parameters(saved_config, overrides)
    return values


def _apply_composite_overrides(
    saved_config: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Override single fields of the nested configs. The decoder's may be given at the top level."""
    # This moves the decoder's fields into `text_config` if the checkpoint has them at the top.
    values: dict[str, Any] = create_hf_config(saved_config).to_dict()
    text_config = values["text_config"]
    text_names = overrides.keys() & ((text_config.keys() - values.keys()) | ROPE_FIELDS)
    text_overrides = {name: overrides[name] for name in text_names}
    text_overrides |= overrides.get("text_config", {})
    outer_overrides = {name: overrides[name] for name in overrides.keys() - text_names}
    nested_configs = {"text_config": apply_overrides(text_config, text_overrides)}
    if "vision_config" in overrides:
        nested_configs["vision_config"] = values["vision_config"] | overrides["vision_config"]
    return values | outer_overrides | nested_configs


def _decode_special_floats(value: Any) -> Any:
    """transformers saves infinity and NaN as objects such as `{"__float__": "Infinity"}`."""
    if isinstance(value, list):
        return [_decode_special_floats(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _decode_special_floats(entry) for key, entry in value.items()}


def _truncate_layer_list(entries: Any, layer_count: Any) -> list[Any] | None:
    """Return the first `layer_count` entries, or None if the list must be derived again."""
    if isinstance(entries, list) and isinstance(layer_count, int) and layer_count <= len(entries):
        return entries[:layer_count]
    return None


def _merge_rope_parameters(
    saved_config: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Combine the RoPE fields so that overriding the scaling keeps `rope_theta`, and vice versa."""
    model_type = overrides.get("model_type", saved_config.get("model_type"))
    saved_parameters = create_hf_config(saved_config | {"model_type": model_type}).rope_parameters
    if "full_attention" not in saved_parameters:
        return _override_rope_parameters(saved_parameters, overrides)
    # The parameters are by layer type. Flat overrides apply to full attention, as in transformers.
    new_parameters = overrides.get("rope_parameters") or {}
    if new_parameters.keys() & saved_parameters.keys():
        saved_parameters = saved_parameters | new_parameters
        overrides = {name: overrides[name] for name in overrides.keys() - {"rope_parameters"}}
    full_parameters = _override_rope_parameters(saved_parameters["full_attention"], overrides)
    return dict(saved_parameters, full_attention=full_parameters)


def _override_rope_parameters(
    saved_parameters: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    kept = {name: saved_parameters[name] for name in saved_parameters.keys() & UNSCALED_ROPE_FIELDS}
    kept |= {name: overrides[name] for name in overrides.keys() & UNSCALED_ROPE_FIELDS}
    scaling = overrides.get("rope_parameters", saved_parameters | kept)
    scaling = overrides.get("rope_scaling", scaling)
    return kept | (scaling or {})
