"""The generic backend behind the interface of `Decoder`."""

from typing import Any

import torch
from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.layers.context import Activations
from rollout.engine.models.decoder import Decoder, HiddenStateHook
from rollout.engine.models.generic.model import TransformersModel
from rollout.engine.models.generic.verification import verify_against_eager
from rollout.engine.models.generic.weights import TransformersWeights
from rollout.kernels.tables import TokenBatch


class TransformersDecoder(Decoder):
    """Raises ValueError if it disagrees with transformers. That check overwrites `weights`."""

    def __init__(self, weights: TransformersWeights, *args: Any, **kwargs: Any) -> None:
        super().__init__(weights, *args, **kwargs)
        self._model = TransformersModel(weights, self.context)
        verify_against_eager(self._model, weights, self.context)
        if self.context.workspace.is_cuda:
            torch.cuda.current_stream().synchronize()  # Steps run on another stream.

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self._model.compute_logits(hidden_states, out)

    def forward(
        self,
        tokens: TokenBatch,
        activations: Activations,
        attention_function: AttentionFunction,
        kv_only: bool = False,
        hidden_state_hook: HiddenStateHook | None = None,
        *native_inputs: Any,
        **named_native_inputs: Any,
    ) -> None:
        """The model embeds `tokens` itself, and always computes the final hidden states.

        The other inputs of `Decoder.forward`, such as media, belong to options that it rejects.
        """
        assert all(value is None for value in (*native_inputs, *named_native_inputs.values()))
        self._model.forward(
            tokens, self._kv_caches, activations, attention_function, hidden_state_hook
        )
