"""Parses config.json in the speculators format, and in the z-lab and DeepSpec formats."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.spec_decode.eagle.model import build_layer_spec
from rollout.engine.validation import parse_struct

SPECULATORS_MODEL_TYPES = ("dflash", "dspark")
DSPARK_ARCHITECTURES = (["DSparkDraftModel"], ["Qwen3DSparkModel"])
ARCHITECTURES = (["DFlashDraftModel"], *DSPARK_ARCHITECTURES)
# These sections override the top level of config.json.
NESTED_CONFIG_KEYS = ("dflash_config", "dspark_config")
# The settings of variants that are not implemented, with the value that disables each.
UNSUPPORTED_SETTINGS = {
    "add_swa_attention_sink_bias": False,
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "conv_kernel_size": 0,
    "final_logit_softcapping": 0,
    "is_neox_style": True,
    "logit_scale": 1,
    "markov_head_type": "vanilla",
    "output_multiplier": 1,
    "projector_type": "dspark",
    "quantization_config": None,
    "selector_rank": 0,
    "use_aux_hidden_state": True,
    "use_swa": False,
}

LayerIds = Annotated[list[int], Meta(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    """A DSpark model is a DFlash model with a Markov head.

    A block is the request's newest token (the anchor) followed by mask tokens.
    """

    spec: ModelSpec  # `vocab_size` is the size of the draft vocabulary
    target_vocab_size: int
    # The target layers whose inputs are read. The layer count stands for the last layer's output.
    aux_layer_ids: tuple[int, ...]
    block_size: int
    mask_token_id: int
    # If set, each block token predicts the next token. Otherwise each mask token predicts itself.
    sample_from_anchor: bool
    causal_layers: tuple[bool, ...]  # whether each layer's attention is causal within the block
    is_window_anchored: bool  # whether all tokens of a block use the anchor's sliding window
    markov_rank: int  # 0 without a Markov head
    # Without these, the model uses the target's.
    has_own_embedding: bool = False
    has_own_lm_head: bool = False

    @property
    def first_output_index(self) -> int:
        """The index of the block token that predicts the first draft token."""
        return 0 if self.sample_from_anchor else 1

    @property
    def max_depth(self) -> int:
        """The number of draft tokens that one block predicts."""
        return self.block_size - self.first_output_index


class _Settings(msgspec.Struct, kw_only=True):
    """The fields of config.json that do not describe the decoder layers."""

    block_size: Annotated[int, Meta(ge=2)]
    mask_token_id: Annotated[int, Meta(ge=0)]
    draft_vocab_size: Annotated[int, Meta(ge=1)] | None = None
    sample_from_anchor: bool | None = None
    markov_rank: Annotated[int, Meta(ge=0)] = 0
    # Only in the speculators format:
    transformer_layer_config: dict[str, Any] | None = None
    aux_hidden_state_layer_ids: LayerIds | None = None  # the layers whose inputs are read
    sliding_window_non_causal: bool = False
    # Only in the other formats:
    target_layer_ids: LayerIds | None = None  # the layers whose outputs are read
    is_causal: bool | None = None
    causal: bool | None = None


def is_dflash_config(saved_config: dict[str, Any]) -> bool:
    return (
        saved_config.get("speculators_model_type") in SPECULATORS_MODEL_TYPES
        or saved_config.get("architectures") in ARCHITECTURES
    )


def parse_dflash_config(saved_config: dict[str, Any], target_spec: ModelSpec) -> DFlashConfig:
    """Raise `ValueError` for an unsupported variant, or a model that does not fit the target."""
    values = _merge_sections(saved_config)
    _check_variant(values)
    settings = parse_struct(values, _Settings, "config.json")
    if settings.mask_token_id >= target_spec.vocab_size:
        raise ValueError(
            f"mask_token_id is {settings.mask_token_id}, but the target's vocab_size is "
            f"{target_spec.vocab_size}"
        )
    draft_vocab_size = settings.draft_vocab_size or target_spec.vocab_size
    if draft_vocab_size > target_spec.vocab_size:
        raise ValueError(
            f"draft_vocab_size is {draft_vocab_size}, expected at most {target_spec.vocab_size}"
        )
    is_speculators_format = settings.transformer_layer_config is not None
    if target_spec.embedding_scale != 1 and not is_speculators_format:
        raise ValueError("a target that scales its embeddings needs the speculators format")
    spec = _build_qwen3_spec(settings.transformer_layer_config or saved_config, target_spec)
    sample_from_anchor = settings.sample_from_anchor
    if sample_from_anchor is None:
        sample_from_anchor = (
            settings.markov_rank > 0
            or values.get("speculators_model_type") == "dspark"
            or values.get("architectures") in DSPARK_ARCHITECTURES
        )
    return DFlashConfig(
        spec=replace(spec, vocab_size=draft_vocab_size, tie_word_embeddings=False),
        target_vocab_size=target_spec.vocab_size,
        aux_layer_ids=_parse_aux_layer_ids(settings, target_spec.layer_count),
        block_size=settings.block_size,
        mask_token_id=settings.mask_token_id,
        sample_from_anchor=sample_from_anchor,
        causal_layers=tuple(
            _is_layer_causal(settings, layer.attention.sliding_window) for layer in spec.layers
        ),
        is_window_anchored=is_speculators_format,
        markov_rank=settings.markov_rank,
    )


def _merge_sections(saved_config: dict[str, Any]) -> dict[str, Any]:
    """Return the values that are not null, from the top level and from the nested sections."""
    sections = [saved_config]
    for key in NESTED_CONFIG_KEYS:
        section = saved_config.get(key) or {}
        if not isinstance(section, dict):
            raise ValueError(f"{key} is {section!r}, expected an object")
        sections.append(section)
    values = {}
    for section in sections:
        values.update({key: value for key, value in section.items() if value is not None})
    return values


def _check_variant(values: dict[str, Any]) -> None:
    if "speculators_model_type" in values:
        _check_value(values, "speculators_model_type", SPECULATORS_MODEL_TYPES)
    else:
        _check_value(values, "architectures", ARCHITECTURES)
        _check_value(values, "model_type", ("qwen3",))
    for key, disabled_value in UNSUPPORTED_SETTINGS.items():
        if values.get(key, disabled_value) != disabled_value:
            raise ValueError(f"{key}={values[key]!r} is not supported")


def _check_value(values: dict[str, Any], key: str, supported_values: tuple[Any, ...]) -> None:
    if values.get(key) not in supported_values:
        expected = " or ".join(map(repr, supported_values))
        raise ValueError(f"{key}={values.get(key)!r} is not supported: expected {expected}")


def _build_qwen3_spec(layer_config: dict[str, Any], target_spec: ModelSpec) -> ModelSpec:
    """speculators builds Qwen3 layers whatever the `model_type` of the layer config is."""
    qwen3_config = layer_config | {"model_type": "qwen3"}
    qwen3_config.pop("is_causal", None)
    return build_layer_spec(qwen3_config, target_spec)


def _parse_aux_layer_ids(settings: _Settings, target_layer_count: int) -> tuple[int, ...]:
    if settings.aux_hidden_state_layer_ids is not None:
        key = "aux_hidden_state_layer_ids"
        layer_ids = settings.aux_hidden_state_layer_ids
    elif settings.target_layer_ids is not None:
        key = "target_layer_ids"
        layer_ids = [layer_id + 1 for layer_id in settings.target_layer_ids]
    else:
        raise ValueError("config.json has neither aux_hidden_state_layer_ids nor target_layer_ids")
    if not all(0 <= layer_id <= target_layer_count for layer_id in layer_ids):
        raise ValueError(
            f"{key} selects the inputs of layers {layer_ids}, "
            f"but the target model has {target_layer_count} layers"
        )
    return tuple(layer_ids)


def _is_layer_causal(settings: _Settings, sliding_window: int) -> bool:
    for override in (settings.is_causal, settings.causal):
        if override is not None:
            return override
    return sliding_window > 0 and not settings.sliding_window_non_causal
