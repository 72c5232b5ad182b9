"""Describes a transformers model by running it on the meta device, which takes no memory.

That pass also fails for a model that reads tensor values on the host, which a CUDA graph cannot do.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from rollout.engine.array_utils import round_up
from rollout.engine.layers.spec import AttentionSpec, LayerSpec, MLPSpec, ModelSpec, RopeSpec
from rollout.engine.memory.region import make_meta_arena
from rollout.engine.models.common import SUPPORTED_LAYER_TYPES
from rollout.engine.models.generic.builder import (
    create_meta_model,
    dispatch_attention,
    get_decoder_layers,
    set_attention_handler,
)
from rollout.engine.models.generic.weights import TransformersWeights

INSPECTED_ATTENTION = "rollout_engine_inspection"
INSPECTED_TOKEN_COUNT = 3
MAX_HEAD_SIZE = 256  # A tile of larger heads does not fit in a GPU's shared memory.
# Config fields that change the result in a way that no short sequence reveals, or that would give
# a less specific error later.
UNSUPPORTED_FIELDS = (
    "attn_logit_softcapping",
    "attn_temperature_tuning",
    "is_encoder_decoder",
    "use_bidirectional_attention",
)
# The arguments of an attention call that need no handling. The mask defines the sliding window.
HARMLESS_ARGUMENTS = frozenset(
    {
        "cache_position",
        "dropout",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "scaling",
        "sliding_window",
        "use_cache",
    }
)
LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")
DRAFT_RMS_NORM_EPS = 1e-6
INTERMEDIATE_SIZE_ALIGNMENT = 64  # Divisible by every usual tp_size.


class InspectedMask(NamedTuple):
    """Takes the place of an attention mask during the inspection."""

    is_visible: Callable[..., Tensor]  # of (batch index, head index, query index, key index)


class AttentionCall(NamedTuple):
    head_count: int
    kv_head_count: int
    head_size: int  # The larger of the key's and the value's.
    mask: InspectedMask


def _create_inspected_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> InspectedMask:
    return InspectedMask(is_visible=mask_function)


AttentionInterface.register(INSPECTED_ATTENTION, dispatch_attention)
AttentionMaskInterface.register(INSPECTED_ATTENTION, _create_inspected_mask)


def build_generic_spec(hf_config: Any) -> ModelSpec:
    """Return the spec that runs `hf_config` on the generic backend, or raise ValueError."""
    try:
        return _inspect_model(hf_config)
    except Exception as error:  # A model's code can raise any exception.
        raise ValueError(
            f"model_type={hf_config.model_type!r} is not supported by the generic backend: {error}"
        ) from error


def _inspect_model(hf_config: Any) -> ModelSpec:
    config_values = hf_config.to_dict()
    _check_config_fields(config_values)
    config_json = json.dumps(config_values, default=str)
    model = create_meta_model(config_json, torch.float32, INSPECTED_ATTENTION, "batched_mm")
    calls = _record_attention_calls(model)
    layer_count = len(get_decoder_layers(model))
    if len(calls) != layer_count:
        raise ValueError(
            f"its {layer_count} layers make {len(calls)} attention calls: expected one each, "
            "and no recurrent layers"
        )
    head_counts = {(call.head_count, call.kv_head_count) for call in calls}
    if len(head_counts) > 1:
        raise ValueError(
            f"num_attention_heads and num_key_value_heads differ by layer: {sorted(head_counts)}"
        )
    head_size = max(call.head_size for call in calls)
    if head_size > MAX_HEAD_SIZE or head_size % 2:
        raise ValueError(f"head_dim={head_size} must be even and at most {MAX_HEAD_SIZE}")

    vocab_size, hidden_size = model.get_input_embeddings().weight.shape
    context_length = hf_config.max_position_embeddings
    # Only a draft model's size and cost estimate depend on the intermediate size.
    intermediate_size = config_values.get("intermediate_size")
    if not isinstance(intermediate_size, int):
        intermediate_size = 4 * hidden_size
    mlp = MLPSpec(intermediate_size=round_up(intermediate_size, INTERMEDIATE_SIZE_ALIGNMENT))
    windows = {
        mask: _find_sliding_window(mask, context_length) for mask in {call.mask for call in calls}
    }
    spec = ModelSpec(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=mlp.intermediate_size,
        head_count=calls[0].head_count,
        kv_head_count=calls[0].kv_head_count,
        head_size=head_size,
        rms_norm_eps=DRAFT_RMS_NORM_EPS,
        tie_word_embeddings=(
            model.get_output_embeddings().weight is model.get_input_embeddings().weight
        ),
        max_context_length=context_length,
        rope=RopeSpec(frequencies=(), scale=1.0),
        layers=tuple(
            LayerSpec(
                attention=AttentionSpec(sliding_window=windows[call.mask], use_rope=False), ffn=mlp
            )
            for call in calls
        ),
        transformers_config=config_json,
    )
    TransformersWeights(spec, torch.float32, 0, 1, make_meta_arena())  # Rejects unknown layouts.
    return spec


def _check_config_fields(config_values: dict[str, Any]) -> None:
    if config_values.get("text_config"):
        raise ValueError("text_config is set, but only models without other towers are supported")
    for name in UNSUPPORTED_FIELDS:
        if config_values.get(name):
            raise ValueError(f"{name}={config_values[name]!r} is not implemented")
    for layer_type in config_values.get("layer_types") or ():
        if layer_type not in SUPPORTED_LAYER_TYPES:
            raise ValueError(
                f"layer_types has {layer_type!r}: expected one of {SUPPORTED_LAYER_TYPES}"
            )
    rope_parameters = config_values.get("rope_parameters") or {}
    # Some models have one set of parameters for each layer type.
    for parameters in (rope_parameters, *rope_parameters.values()):
        rope_type = parameters.get("rope_type") if isinstance(parameters, dict) else None
        if rope_type in LENGTH_DEPENDENT_ROPE_TYPES:
            raise ValueError(f"rope_type={rope_type!r} changes cached keys as a sequence grows")


def _record_attention_calls(model: Any) -> list[AttentionCall]:
    calls = []

    def record_call(
        query: Tensor, key: Tensor, value: Tensor, mask: Any, arguments: dict[str, Any]
    ) -> Tensor:
        for name, argument in arguments.items():
            if name not in HARMLESS_ARGUMENTS and argument is not None:
                raise ValueError(f"the attention argument {name!r} is not implemented")
        if not isinstance(mask, InspectedMask):
            raise ValueError("it builds its own attention mask")
        _, head_count, token_count, _ = query.shape
        if token_count != INSPECTED_TOKEN_COUNT or key.shape[2] != INSPECTED_TOKEN_COUNT:
            raise ValueError("its attention does not have one query and one key for each token")
        call = AttentionCall(
            head_count=head_count,
            kv_head_count=key.shape[1],
            head_size=max(key.shape[-1], value.shape[-1]),
            mask=mask,
        )
        calls.append(call)
        return value.new_empty(1, token_count, head_count, value.shape[-1])

    token_ids = torch.zeros(1, INSPECTED_TOKEN_COUNT, dtype=torch.int64, device="meta")
    set_attention_handler(model, record_call)
    try:
        model.get_decoder()(
            input_ids=token_ids,
            position_ids=token_ids,
            # Without a padding mask, transformers reads the positions to detect packed sequences.
            attention_mask=torch.ones_like(token_ids),
            use_cache=False,
        )
    except (AttributeError, RuntimeError, TypeError) as error:
        raise ValueError(
            "it bypasses transformers' attention interface, or reads tensor values on the host "
            f"({error})"
        ) from error
    return calls


def _find_sliding_window(mask: InspectedMask, context_length: int) -> int:
    """Return the window of a causal mask, or 0 if it has none. Raise for any other mask."""
    key_indices = torch.arange(context_length, device="cpu")
    first_index = key_indices[0]
    last_index = key_indices[-1]
    window = int(mask.is_visible(first_index, first_index, last_index, key_indices).sum())
    for query_index in (first_index, key_indices[context_length // 2], last_index):
        expected = (key_indices <= query_index) & (key_indices > query_index - window)
        is_visible = mask.is_visible(first_index, first_index, query_index, key_indices)
        if not torch.equal(is_visible, expected):
            raise ValueError("its attention mask is neither causal nor a causal sliding window")
    return window if window < context_length else 0
