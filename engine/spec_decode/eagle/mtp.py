"""The target's own multi-token prediction (MTP) head, which SGLang calls NextN.

It is an EAGLE-1 model with RMS norms, whose layer has the target's architecture. Its weights have
the names of the target's checkpoint.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.region import Allocate
from rollout.engine.models.mtp import MtpWeights
from rollout.engine.spec_decode.eagle.model import EagleConfig, FinalStateModel
from rollout.engine.spec_decode.eagle.mtp_network import MtpNetwork, get_trainable_prefixes
from rollout.engine.spec_decode.eagle.sharding import DraftLMHead
from rollout.engine.spec_decode.training.network import TrainingSpec
from rollout.engine.spec_decode.weight_schema import D2T_NAME
from rollout.kernels.layer_options import DraftInputOptions


@dataclass(frozen=True, kw_only=True)
class MtpConfig(EagleConfig):
    """If `spec.vocab_size` is 0, the head uses the target's LM head, and else some of its rows."""

    @property
    def qkv_input_size(self) -> int:
        return self.spec.hidden_size

    def allocate_model(
        self, dtype: torch.dtype, max_token_count: int, allocate: Allocate
    ) -> "MtpModel":
        return MtpModel(self.spec, dtype, max_token_count, allocate)

    def build_training_spec(self) -> TrainingSpec:
        return self._build_training_spec(get_trainable_prefixes(self.spec), self.spec.hidden_size)


class MtpModel(FinalStateModel):
    """It reads hidden states after the final norm: the target's, and then its own."""

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, max_token_count: int, allocate: Allocate
    ) -> None:
        assert spec.mtp is not None
        self._weights = MtpWeights(spec, dtype, allocate)
        self._max_token_count = max_token_count
        self.tensors = dict(self._weights.table.tensors)
        if spec.vocab_size > 0:
            self.tensors[LM_HEAD_WEIGHT_NAME] = allocate(dtype, spec.vocab_size, spec.hidden_size)
            self.tensors[D2T_NAME] = allocate(torch.int64, spec.vocab_size)
        self.layers = [self._weights.layer]
        self.input_norm_weights = self._weights.input_norm_weights
        self.input_options = DraftInputOptions(
            norm_weight_offset=spec.norm_weight_offset,
            is_hidden_state_first=spec.mtp.is_hidden_state_first,
        )

    def create_network(self, context: LayerContext) -> MtpNetwork:
        return MtpNetwork(self._weights, context, self._max_token_count)

    def prepare_qkv_input(
        self, inputs: Tensor, activations: Activations, context: LayerContext
    ) -> Tensor:
        torch.mm(inputs, self._weights.projection.T, out=activations.residual)
        self.layers[0].input_norm.forward(None, activations.residual, activations.normed, context)
        return activations.normed

    def compute_logits(
        self,
        layer_output: LinearOutput,
        activations: Activations,
        lm_head: DraftLMHead,
        out: Tensor,
        context: LayerContext,
    ) -> None:
        final_norm = self._weights.final_norm
        final_norm.forward(layer_output, activations.residual, activations.normed, context)
        lm_head.compute_logits(activations.normed, out)
        activations.residual.copy_(activations.normed)
