"""Samples under tensor parallelism without gathering all logits on every rank."""

from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor

from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.context import view_buffer
from rollout.kernels.ops import KernelOps
from rollout.kernels.tables import (
    SHARD_SUMMARY_FIELD_COUNT,
    RequestState,
    SamplerOutput,
    TokenBatch,
)
from rollout.kernels.workspace import slice_workspace_after, view_workspace

# Samples from whole rows of logits. Its arguments are the logits, the index of their first token in
# the step, the output for these tokens, and a workspace.
RowSampler = Callable[[Tensor, int, SamplerOutput, Tensor], None]


class LogitsLayout(Enum):
    """Which of a step's logits a rank samples from."""

    REPLICATED = auto()  # all of them
    VOCAB_SHARDED = auto()  # those of its shard of the LM head
    TOKEN_SHARDED = auto()  # whole rows, for its share of the step's tokens


class ParallelSampler:
    """Turns each rank's shard of the logits into the same sampled tokens on all ranks.

    Of `SamplerOutput`, it fills `token_id`, `logprob` and `entropy`. It overwrites `logits_buffer`,
    [max_decode_tokens, padded vocabulary], and never allocates or synchronizes.
    """

    def __init__(
        self,
        *,
        ops: KernelOps,
        communicator: Communicator,
        request_state: RequestState,
        logits_buffer: Tensor,
        workspace: Tensor,
        vocab_limit: int,
    ) -> None:
        self._ops = ops
        self._communicator = communicator
        self._request_state = request_state
        self._logits_buffer = logits_buffer
        self._workspace = workspace
        self._vocab_limit = vocab_limit
        self._shard_size = logits_buffer.shape[1] // communicator.size
        first_token_id = communicator.rank * self._shard_size
        # The ids in this rank's shard that can be sampled. A shard of padding has none.
        self.token_ids = range(first_token_id, min(first_token_id + self._shard_size, vocab_limit))

    def get_logits_shard(self, token_count: int) -> Tensor:
        """Return the tensor into which this rank's shard of the LM head must write."""
        return view_buffer(self._logits_buffer, token_count, self._shard_size)

    def sample_vocab_shards(self, tokens: TokenBatch, output: SamplerOutput) -> None:
        """Sample without truncation. The ranks exchange only a few numbers for each token."""
        token_count = len(tokens.row)
        communicator = self._communicator
        summaries = view_workspace(
            self._workspace,
            torch.float32,
            communicator.size,
            token_count,
            SHARD_SUMMARY_FIELD_COUNT,
        )
        output.logit_threshold.fill_(-torch.inf)
        self._ops.summarize_logits_shard(
            self.get_logits_shard(token_count),
            self.token_ids,
            tokens,
            self._request_state,
            slice_workspace_after(self._workspace, summaries.nbytes),
            output,
            summaries[communicator.rank],
        )
        communicator.all_gather(summaries, summaries[communicator.rank])
        self._ops.sample_from_summaries(summaries, tokens, self._request_state, output)

    def sample_token_shards(self, sample_rows: RowSampler, output: SamplerOutput) -> None:
        """Call `sample_rows` for this rank's share of the tokens, and exchange the results.

        Top-p can depend on every logit of a row, so no shortlist of bounded size would be exact.
        """
        token_count = len(output.token_id)
        tokens_per_rank = -(-token_count // self._communicator.size)
        logits = self._exchange_logits(tokens_per_rank)
        start = self._communicator.rank * tokens_per_rank
        end = min(start + tokens_per_rank, token_count)

        # Only one rank writes each element, so an integer all-reduce copies its bits exactly.
        results = view_workspace(self._workspace, torch.int32, 3, token_count).zero_()
        token_ids = results[0]
        logprobs, entropies = results[1:].view(torch.float32)
        if start < end:
            staged = output._replace(token_id=token_ids, logprob=logprobs, entropy=entropies)
            sample_rows(
                logits[: end - start],
                start,
                SamplerOutput(*(column[start:end] for column in staged)),
                slice_workspace_after(self._workspace, results.nbytes),
            )
        self._communicator.all_reduce(results)
        output.token_id.copy_(token_ids)
        output.logprob.copy_(logprobs)
        output.entropy.copy_(entropies)

    def _exchange_logits(self, tokens_per_rank: int) -> Tensor:
        """Return whole rows for this rank's tokens. Rows past the step's end are uninitialized."""
        rank_count = self._communicator.size
        shape = (rank_count, tokens_per_rank, self._shard_size)
        received = view_workspace(self._workspace, torch.float32, *shape)
        self._communicator.all_to_all(received, view_buffer(self._logits_buffer, *shape))
        logits = self._logits_buffer[:tokens_per_rank]
        logits.view(tokens_per_rank, rank_count, -1).copy_(received.transpose(0, 1))
        return logits[:, : self._vocab_limit]
