"""The forward pass of a transformers model against the paged KV cache."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.layers.context import Activations, LayerContext
from rollout.engine.models.decoder import HiddenStateHook
from rollout.engine.models.generic.builder import (
    PAGED_ATTENTION,
    get_decoder_layers,
    set_attention_handler,
)
from rollout.engine.models.generic.experts import select_experts_implementation
from rollout.engine.models.generic.modules import (
    LMHead,
    create_model,
    fuse_rms_norms,
    gather_last_dim,
)
from rollout.engine.models.generic.weights import TransformersWeights
from rollout.kernels.tables import LayerKV, TokenBatch


@dataclass(kw_only=True)
class ForwardState:
    """What the layers of one forward pass share."""

    slots: Tensor
    kv_caches: list[LayerKV]
    activations: Activations
    attention_function: AttentionFunction
    hidden_state_hook: HiddenStateHook | None
    layer_indices: Iterator[int] = field(default_factory=itertools.count)


class TransformersModel:
    """Runs all tokens of a step through transformers' modules as one packed sequence.

    The modules allocate their intermediate tensors, so a CUDA graph of them holds memory.
    """

    _state: ForwardState

    def __init__(self, weights: TransformersWeights, context: LayerContext) -> None:
        self._spec = weights.spec
        self._tp_rank = weights.table.tp_rank
        self._context = context
        experts_implementation = select_experts_implementation(
            weights.table.device, weights.table.dtype
        )
        self._model = create_model(weights, context, PAGED_ATTENTION, experts_implementation)
        fuse_rms_norms(self._model)
        set_attention_handler(self._model, self._run_attention)
        layers = get_decoder_layers(self._model)
        for layer_index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._report_layer_input, layer_index))
        layers[-1].register_forward_hook(self._report_last_output)

        # A model may scale or cap its logits anywhere in its `forward`. To apply that to given
        # hidden states, `forward` runs with a decoder that returns its input.
        decoder = self._model.get_decoder()
        self._run_decoder = decoder.forward
        self._output_class: Any = None
        decoder.forward = self._return_hidden_states
        self._lm_head = LMHead(self._model.get_output_embeddings(), weights.lm_head, context)
        self._model.set_submodule(weights.lm_head_name, self._lm_head)

    def forward(
        self,
        tokens: TokenBatch,
        kv_caches: list[LayerKV],
        activations: Activations,
        attention_function: AttentionFunction,
        hidden_state_hook: HiddenStateHook | None = None,
    ) -> None:
        """Write the KV of `tokens`, and their final hidden states to `activations.normed`."""
        self._state = ForwardState(
            slots=tokens.slot,
            kv_caches=kv_caches,
            activations=activations,
            attention_function=attention_function,
            hidden_state_hook=hidden_state_hook,
        )
        # A padding token's position can be outside a learned position embedding.
        positions = tokens.position.clamp(0, self._spec.max_context_length - 1)
        output = self._run_decoder(
            input_ids=tokens.token_id.long()[None],
            position_ids=positions.long()[None],
            use_cache=False,
        )
        self._output_class = type(output)
        activations.normed.copy_(output.last_hidden_state[0])

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        """Write fp32 logits to `out`. A `forward` call must have come before."""
        self._lm_head.out = out
        logits = self._model(inputs_embeds=hidden_states[None]).logits[0]
        out[:, : logits.shape[1]].copy_(logits)  # No kernel runs if the model returned `out`.

    def _run_attention(
        self, query: Tensor, key: Tensor, value: Tensor, _mask: None, arguments: dict[str, Any]
    ) -> Tensor:
        state = self._state
        spec = self._spec
        context = self._context
        layer_index = next(state.layer_indices)
        kv = state.kv_caches[layer_index]
        queries = state.activations.queries
        output = state.activations.attention_output

        # The attention kernel scales the scores by the size of the padded head.
        scale = arguments.get("scaling") or query.shape[-1] ** -0.5
        if scale != spec.head_size**-0.5:
            query = query * (scale * spec.head_size**0.5)
        local_heads = [
            self._select_local_heads(query, spec.head_count),
            self._select_local_heads(key, spec.kv_head_count),
            self._select_local_heads(value, spec.kv_head_count),
        ]
        qkv = torch.cat(local_heads, dim=2).flatten(2)
        slots = kv.select_slots(state.slots)
        context.ops.apply_rope_and_store_kv(qkv, None, None, 0.0, None, slots, kv, queries)
        sliding_window = spec.layers[layer_index].attention.sliding_window
        state.attention_function(queries, kv, sliding_window, output)

        if context.communicator is not None:
            output = gather_last_dim(
                output.flatten(1), context.communicator, self._tp_rank, spec.tp_size
            ).unflatten(1, (-1, spec.head_size))
        return output[None, :, :, : value.shape[-1]].contiguous()

    def _select_local_heads(self, heads: Tensor, local_head_count: int) -> Tensor:
        """Return this rank's heads as [1, tokens, heads, head size], padded with zeros."""
        first_head = self._tp_rank * heads.shape[1] // self._spec.tp_size
        local_heads = heads.narrow(1, first_head, local_head_count).transpose(1, 2)
        padding = self._spec.head_size - heads.shape[-1]
        return functional.pad(local_heads, (0, padding)) if padding else local_heads

    def _report_layer_input(self, layer_index: int, _layer: nn.Module, inputs: Any) -> None:
        hidden_state_hook = self._state.hidden_state_hook
        if hidden_state_hook is None:
            return
        hidden_states = inputs[0].flatten(0, -2)
        # A draft model has the embedding's size, which a projection may change before the layers.
        padding = self._spec.hidden_size - hidden_states.shape[1]
        if padding:
            hidden_states = functional.pad(hidden_states, (0, padding))  # A negative one truncates.
        hidden_state_hook(layer_index, hidden_states)

    def _report_last_output(self, layer: nn.Module, _inputs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        self._report_layer_input(self._spec.layer_count, layer, outputs)

    def _return_hidden_states(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output_class(last_hidden_state=inputs_embeds)
