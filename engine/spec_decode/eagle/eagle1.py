"""EAGLE-1 and EAGLE-2, which share one architecture. These can draft, but not be trained or saved.

The model reads the target's final hidden state and uses the target's embedding and LM head.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.decoder_layer import DecoderLayer
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.norm import RMSNorm
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.memory.region import Allocate
from rollout.engine.spec_decode.eagle.model import (
    LAYER_NAME,
    EagleConfig,
    FinalStateModel,
    build_layer_spec,
)
from rollout.engine.spec_decode.eagle.sharding import DraftLMHead
from rollout.engine.spec_decode.weight_schema import EMBEDDING_NAME


@dataclass(frozen=True, kw_only=True)
class Eagle1Config(EagleConfig):
    @property
    def qkv_input_size(self) -> int:
        return self.spec.hidden_size

    def allocate_model(
        self, dtype: torch.dtype, max_token_count: int, allocate: Allocate
    ) -> "Eagle1Model":
        return Eagle1Model(self, dtype, allocate)


class Eagle1Model(FinalStateModel):
    """`fc` maps [embedding, hidden state] to the layer's input. It has no input or final norm."""

    def __init__(self, config: Eagle1Config, dtype: torch.dtype, allocate: Allocate) -> None:
        spec = config.spec
        hidden_size = spec.hidden_size
        table = WeightTable(dtype, allocate)
        self.layers = [DecoderLayer(table, LAYER_NAME, spec, spec.layers[0])]
        self.input_norm_weights = None
        self._unused_norm = RMSNorm(table, "norm.weight", hidden_size, spec.rms_norm_eps)
        self._fc_weight = table.allocate_replicated("fc.weight", hidden_size, 2 * hidden_size)
        self._fc_bias = None
        if config.has_fc_bias:
            self._fc_bias = table.allocate_replicated("fc.bias", hidden_size)
        self.tensors = dict(table.tensors)
        del self.tensors[f"{LAYER_NAME}.input_layernorm.weight"]
        del self.tensors["norm.weight"]

    def prepare_qkv_input(
        self, inputs: Tensor, activations: Activations, context: LayerContext
    ) -> Tensor:
        residual = activations.residual
        torch.mm(inputs, self._fc_weight.T, out=residual)
        if self._fc_bias is not None:
            residual += self._fc_bias
        return residual

    def compute_logits(
        self,
        layer_output: LinearOutput,
        activations: Activations,
        lm_head: DraftLMHead,
        out: Tensor,
        context: LayerContext,
    ) -> None:
        # The fused add-norm kernel runs only for its residual addition.
        self._unused_norm.forward(layer_output, activations.residual, activations.normed, context)
        lm_head.compute_logits(activations.residual, out)


def parse_eagle1_checkpoint(
    saved_config: dict[str, Any], tensors: dict[str, Tensor], target_spec: ModelSpec
) -> tuple[Eagle1Config, dict[str, Tensor]]:
    """Return the config, and the tensors without any copy of the target's embedding or LM head."""
    spec = build_layer_spec(saved_config, target_spec)
    if spec.layer_count != 1:
        raise ValueError(f"num_hidden_layers is {spec.layer_count}, expected 1")
    (layer,) = spec.layers
    has_qkv_bias = saved_config.get("qkv_bias", layer.attention.has_qkv_bias)
    layer = replace(layer, attention=replace(layer.attention, has_qkv_bias=has_qkv_bias))
    config = Eagle1Config(
        spec=replace(spec, vocab_size=0, tie_word_embeddings=False, layers=(layer,)),
        target_vocab_size=target_spec.vocab_size,
        has_fc_bias="fc.bias" in tensors,
    )
    shared_names = (EMBEDDING_NAME, LM_HEAD_WEIGHT_NAME)
    return config, {name: tensor for name, tensor in tensors.items() if name not in shared_names}
