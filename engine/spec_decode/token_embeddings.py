"""The token embeddings that a draft model reads: its own, or the target's."""

import torch
from torch import Tensor

from rollout.engine.memory.region import Allocate
from rollout.engine.models.decoder import Decoder


class EmbeddingBuffers:
    """Replaces the target's embedding table under tensor parallelism, where no rank has all of it.

    The table is then the batch's all-reduced embeddings, and `indices` (0, 1, 2, ...) are the ids.
    """

    def __init__(
        self, dtype: torch.dtype, token_count: int, hidden_size: int, allocate: Allocate
    ) -> None:
        self.embeddings = allocate(dtype, token_count, hidden_size)
        self.indices = allocate(torch.int32, token_count)


class TokenEmbeddings:
    """Gives kernels a table and indices into it. `own_table` is None to use the target's."""

    def __init__(
        self,
        buffers: EmbeddingBuffers,
        own_table: Tensor | None,
        target: Decoder,
        *,
        is_target_sharded: bool,
    ) -> None:
        self._buffers = buffers
        self._target = target
        self._table = target.weights.embedding.weight if own_table is None else own_table
        self._is_sharded = own_table is None and is_target_sharded

    def capture_target_input(self, residual: Tensor) -> None:
        """Make `get_lookup` valid for the target's batch. `residual` is its first layer's input."""
        if not self._is_sharded:
            return
        embeddings = self._buffers.embeddings[: len(residual)]
        torch.div(residual, self._target.spec.embedding_scale, out=embeddings)

    def prepare_lookup(self, token_ids: Tensor) -> None:
        """Make `get_lookup` valid for tokens that the target has not embedded."""
        if self._is_sharded:
            self._target.embed_tokens(token_ids, self._buffers.embeddings[: len(token_ids)])

    def get_lookup(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return a table of embeddings, and the index of each of `token_ids` in it."""
        if self._is_sharded:
            return self._buffers.embeddings, self._buffers.indices[: len(token_ids)]
        return self._table, token_ids

    def embed_tokens(self, token_ids: Tensor, out: Tensor) -> None:
        """Write the embeddings to `out`. Every tensor-parallel rank must call this."""
        if self._is_sharded:
            self._target.embed_tokens(token_ids, out)
        else:
            torch.index_select(self._table, 0, token_ids, out=out)
