"""The token embedding and the LM head, sharded across ranks by token id."""

import torch
from torch import Tensor

from rollout.engine.layers.context import LayerContext
from rollout.engine.layers.spec import pad_vocab_size
from rollout.engine.layers.weight_table import ShardSpec, WeightTable
from rollout.kernels.workspace import view_workspace

EMBEDDING_WEIGHT_NAME = "model.embed_tokens.weight"
LM_HEAD_WEIGHT_NAME = "lm_head.weight"


class VocabParallelEmbedding:
    """A [vocabulary, hidden size] matrix that serves as an embedding, an LM head or both.

    It is never quantized, because the error of an LM head goes directly into every logprob.
    """

    def __init__(self, table: WeightTable, name: str, vocab_size: int, hidden_size: int) -> None:
        self._tp_rank = table.tp_rank
        self._tp_size = table.tp_size
        padded_row_count = pad_vocab_size(vocab_size, table.tp_size) // table.tp_size
        self.weight = table.allocate(table.dtype, padded_row_count, hidden_size)
        self.first_token_id = table.tp_rank * padded_row_count
        # Padding rows are not registered: they are never written, and their logits are ignored.
        valid_rows = self.weight[: max(vocab_size - self.first_token_id, 0)]
        shard = ShardSpec(
            full_shape=(vocab_size, hidden_size),
            dim=0,
            start=self.first_token_id,
            length=len(valid_rows),
        )
        table.register_weight(name, valid_rows, shard)

    def embed_tokens(self, token_ids: Tensor, out: Tensor, context: LayerContext) -> None:
        """Write the embedding of each token to `out` on every rank."""
        if context.communicator is None:
            torch.index_select(self.weight, 0, token_ids, out=out)
            return
        # The rank that holds a token's row contributes it, and the others contribute zeros.
        token_count = len(token_ids)
        offsets, row_indices, mask_buffer = view_workspace(
            context.workspace, token_ids.dtype, 3, token_count
        )
        is_outside_shard = mask_buffer.view(torch.bool)[:token_count]
        torch.sub(token_ids, self.first_token_id, out=offsets)
        torch.clamp(offsets, 0, len(self.weight) - 1, out=row_indices)
        torch.ne(offsets, row_indices, out=is_outside_shard)
        torch.index_select(self.weight, 0, row_indices, out=out)
        context.communicator.all_reduce(out.masked_fill_(is_outside_shard[:, None], 0))

    def compute_logits_shard(
        self, hidden_states: Tensor, out: Tensor, context: LayerContext
    ) -> None:
        """Write the fp32 logits of this rank's token ids to `out`."""
        context.ops.compute_logits(hidden_states, self.weight, out)

    def compute_logits(self, hidden_states: Tensor, out: Tensor, context: LayerContext) -> None:
        """Write the fp32 logits of all token ids to `out`, on every rank."""
        if context.communicator is None:
            self.compute_logits_shard(hidden_states, out, context)
            return
        token_count = len(hidden_states)
        gathered_logits = view_workspace(
            context.workspace, torch.float32, self._tp_size, token_count, len(self.weight)
        )
        local_logits = gathered_logits[self._tp_rank]
        self.compute_logits_shard(hidden_states, local_logits, context)
        context.communicator.all_gather(gathered_logits, local_logits)
        out.view(token_count, self._tp_size, -1).copy_(gathered_logits.transpose(0, 1))
