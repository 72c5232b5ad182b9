"""Computes the output of a reward or embedding request from its last token's hidden state."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.device.stream import DeviceStream
from rollout.engine.layers.pooling import CLASSIFIER_WEIGHT_NAME
from rollout.engine.models.decoder import DecoderWeights
from rollout.engine.scheduler.output import PrefillChunk


class Pooler:
    """Reads the final hidden states that the latest prefill left in `hidden_states`."""

    def __init__(
        self, weights: DecoderWeights, hidden_states: Tensor, stream: DeviceStream
    ) -> None:
        self._classifier_weight = weights.table.tensors.get(CLASSIFIER_WEIGHT_NAME)
        self._logit_scale = weights.spec.logit_scale  # The final hidden states include it.
        self._hidden_states = hidden_states
        self._stream = stream

    def compute_outputs(self, chunks: list[PrefillChunk]) -> dict[int, NDArray[np.float32]]:
        """Return the outputs by request id. They are valid once the stream has run."""
        token_indices = self._find_pooled_tokens(chunks)
        if not token_indices:
            return {}
        indices = self._stream.copy_to_device(list(token_indices.values()), torch.int64)
        outputs = self._hidden_states[indices].float() / self._logit_scale
        if self._classifier_weight is not None:
            # Unlike a GEMM, this sums in the same order for any number of requests.
            weight = self._classifier_weight.float()
            outputs = torch.stack([torch.mv(weight, output) for output in outputs])
        return dict(zip(token_indices, self._stream.copy_to_host(outputs), strict=True))

    def _find_pooled_tokens(self, chunks: list[PrefillChunk]) -> dict[int, int]:
        """Return each pooled token's index in the batch, by request id."""
        token_indices = {}
        offset = 0
        for chunk in chunks:
            token_count = len(chunk.token_ids)
            request = chunk.scored_request
            if (
                request is not None
                and request.output_options.return_pooled_output
                and chunk.start + token_count == request.prompt_length - 1
            ):
                token_indices[request.request_id] = offset + token_count - 1
            offset += token_count
        return token_indices
