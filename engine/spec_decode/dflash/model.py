"""The weights of a DFlash or DSpark model, and its forward passes.

Each layer attends to the context and to the block. The context's keys and values are projections of
the target's hidden states, so writing them runs no attention and no MLP.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.decoder_layer import DecoderLayer
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.norm import RMSNorm
from rollout.engine.layers.spec import LayerSpec
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.memory.region import Allocate, make_meta_arena
from rollout.engine.spec_decode.dflash.config import DFlashConfig
from rollout.engine.spec_decode.weight_schema import D2T_NAME, EMBEDDING_NAME
from rollout.kernels.tables import LayerKV

FC_WEIGHT_NAME = "fc.weight"
MARKOV_EMBEDDING_NAME = "markov_head.markov_w1.weight"
MARKOV_PROJECTION_NAME = "markov_head.markov_w2.weight"


class DFlashModel:
    """Uninitialized device weights. `tensors` has them by their checkpoint names."""

    def __init__(self, config: DFlashConfig, dtype: torch.dtype, allocate: Allocate) -> None:
        spec = config.spec
        hidden_size = spec.hidden_size
        table = WeightTable(dtype, allocate)
        self._layers = [
            DecoderLayer(table, f"layers.{index}", spec, _adjust_window(layer_spec, config))
            for index, layer_spec in enumerate(spec.layers)
        ]
        self._fc_weight = table.allocate_replicated(
            FC_WEIGHT_NAME, hidden_size, len(config.aux_layer_ids) * hidden_size
        )
        self._context_norm = RMSNorm(table, "hidden_norm.weight", hidden_size, spec.rms_norm_eps)
        self._final_norm = RMSNorm(table, "norm.weight", hidden_size, spec.rms_norm_eps)
        if config.has_own_embedding:
            table.allocate_replicated(EMBEDDING_NAME, config.target_vocab_size, hidden_size)
        if config.has_own_lm_head:
            table.allocate_replicated(LM_HEAD_WEIGHT_NAME, spec.vocab_size, hidden_size)
        if spec.vocab_size < config.target_vocab_size:
            table.allocate_replicated(D2T_NAME, spec.vocab_size, dtype=torch.int64)
        rank = config.markov_rank
        if rank > 0:
            table.allocate_replicated(MARKOV_EMBEDDING_NAME, config.target_vocab_size, rank)
            table.allocate_replicated(MARKOV_PROJECTION_NAME, spec.vocab_size, rank)
        self.tensors = table.tensors

    def write_context_kv(
        self,
        aux_hidden_states: Tensor,
        slots: Tensor,
        kv_caches: Sequence[LayerKV],
        activations: Activations,
        context: LayerContext,
    ) -> None:
        """Project the target's concatenated hidden states to the KV of every layer."""
        torch.mm(aux_hidden_states, self._fc_weight.T, out=activations.residual)
        self._context_norm.forward(None, activations.residual, activations.normed, context)
        for layer, kv in zip(self._layers, kv_caches, strict=True):
            layer.attention.project_kv(activations.normed, slots, kv, activations, context)

    def forward_block(
        self,
        slots: Tensor,
        kv_caches: Sequence[LayerKV],
        attention_functions: Sequence[AttentionFunction],
        activations: Activations,
        context: LayerContext,
    ) -> None:
        """Read embeddings from `activations.residual`, and write `activations.normed`."""
        output: LinearOutput | None = None
        for layer, kv, attention_function in zip(
            self._layers, kv_caches, attention_functions, strict=True
        ):
            layer.input_norm.forward(output, activations.residual, activations.normed, context)
            layer.attention.project_qkv(activations.normed, slots, kv, activations, context)
            output = layer.forward_from_attention(
                slots, kv, attention_function, activations, context
            )
        self._final_norm.forward(output, activations.residual, activations.normed, context)

    def compute_markov_biases(
        self, token_ids: Tensor, embeddings: Tensor, out: Tensor, context: LayerContext
    ) -> None:
        """Write the logit biases that follow `token_ids`. `embeddings` is a temporary buffer."""
        torch.index_select(self.tensors[MARKOV_EMBEDDING_NAME], 0, token_ids, out=embeddings)
        context.ops.compute_logits(embeddings, self.tensors[MARKOV_PROJECTION_NAME], out)


def get_weight_shapes(config: DFlashConfig) -> dict[str, torch.Size]:
    model = DFlashModel(config, torch.float32, make_meta_arena())
    return {name: tensor.shape for name, tensor in model.tensors.items()}


def _adjust_window(layer_spec: LayerSpec, config: DFlashConfig) -> LayerSpec:
    """An anchored window counts the keys before the anchor, and the kernel's includes it."""
    window = layer_spec.attention.sliding_window
    if window == 0 or not config.is_window_anchored:
        return layer_spec
    return replace(layer_spec, attention=replace(layer_spec.attention, sliding_window=window + 1))
