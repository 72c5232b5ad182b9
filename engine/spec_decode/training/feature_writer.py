"""Copies the target's hidden states into the feature buffer, in the engine's steps or after."""

from typing import NamedTuple

from torch import Tensor

from rollout.engine.spec_decode.token_embeddings import TokenEmbeddings
from rollout.engine.spec_decode.training.network import TrainingSpec
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import DraftFeatures, SamplerOutput, TokenBatch


class TrainingBuffers(NamedTuple):
    """The device memory in which a draft model collects its training data."""

    spec: TrainingSpec
    features: DraftFeatures  # a ring buffer
    recorded_ranges: Tensor  # see `KernelOps.select_recorded_tokens`
    feature_copies: Tensor  # see `KernelOps.store_draft_features`


class FeatureWriter:
    """Its arguments other than `buffers` always hold the values of the target's latest batch."""

    def __init__(
        self,
        buffers: TrainingBuffers,
        *,
        tokens: TokenBatch,
        embeddings: TokenEmbeddings,
        aux_hidden_states: Tensor,
        final_hidden_states: Tensor,
    ) -> None:
        self.buffers = buffers
        self._ops = get_ops(aux_hidden_states.device)
        embedding_table, self._embedding_ids = embeddings.get_lookup(tokens.token_id)
        self._source = DraftFeatures(
            token_ids=tokens.token_id,
            embeddings=embedding_table,
            aux_hidden_states=aux_hidden_states,
            final_hidden_states=final_hidden_states,
        )

    def record_accepted_tokens(self, tokens: TokenBatch, sampled: SamplerOutput) -> None:
        """Store the accepted tokens that are in `recorded_ranges`. This runs in a CUDA graph."""
        buffers = self.buffers
        copies = buffers.feature_copies[: len(tokens.token_id)]
        capacity = len(buffers.features.embeddings)
        self._ops.select_recorded_tokens(tokens, sampled, buffers.recorded_ranges, capacity, copies)
        self.store_features(copies)

    def store_features(self, copies: Tensor) -> None:
        """Apply the `copies` of `KernelOps.store_draft_features`."""
        self._ops.store_draft_features(
            copies, self._embedding_ids, self._source, self.buffers.features
        )
