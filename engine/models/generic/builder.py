"""Builds transformers models that have no weights, and whose attention calls back to the engine."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from rollout.engine.models.overrides import create_hf_config

# transformers builds no attention mask for an implementation that has no mask function.
PAGED_ATTENTION = "rollout_engine"

# Called with the queries, keys and values as [1, heads, tokens, head size], the mask, and the
# layer's other keyword arguments. Returns [1, tokens, heads, value head size].
AttentionHandler = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]


def dispatch_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any
) -> tuple[Tensor, None]:
    return module.attention_handler(query, key, value, attention_mask, arguments), None


AttentionInterface.register(PAGED_ATTENTION, dispatch_attention)


def create_meta_model(
    config_json: str,
    dtype: torch.dtype,
    attention_implementation: str = PAGED_ATTENTION,
    experts_implementation: str = "eager",
) -> Any:
    """Return the causal language model of a config, on the meta device."""
    hf_config = create_hf_config(json.loads(config_json))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            hf_config,
            dtype=dtype,
            attn_implementation=attention_implementation,
            experts_implementation=experts_implementation,
            trust_remote_code=False,
        )
    return model.eval().requires_grad_(False)


def set_attention_handler(model: nn.Module, handler: AttentionHandler) -> None:
    """The handler is an attribute because some models drop the keyword arguments of `forward`."""
    for module in model.modules():
        vars(module)["attention_handler"] = handler


def get_decoder_layers(model: Any) -> nn.ModuleList:
    """Return the list of the model's decoder layers."""
    layer_count = model.config.num_hidden_layers
    for module in model.get_decoder().children():
        if isinstance(module, nn.ModuleList) and len(module) == layer_count:
            return module
    raise ValueError(f"it has no list of num_hidden_layers={layer_count} decoder layers")
