"""Biases a draft model toward text that a request or its siblings have already produced.

Reasoning repeats names, numbers and formulas from far outside a draft model's attention window, and
the samples of one prompt repeat each other. Each lookup has one bias, which is learned from the
verification results.
"""

import torch
from torch import Tensor

from rollout.engine.memory.region import Allocate
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.draft_tree import DraftTreeShape
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import (
    NGRAM_LOOKUP_COUNT,
    NgramState,
    PagedTokenIds,
    RequestState,
    SamplerOutput,
    TokenBatch,
)

GPU_TABLE_SIZE = 1 << 24  # an entry lasts for about a million generated tokens
CPU_TABLE_SIZE = 1 << 18
MAX_PROMPT_TOKEN_COUNT = 1024  # from the end of each prompt
INITIAL_BIAS = 0.5
# A step sums the updates of its rows, so their learning rate is limited in a large batch.
MAX_ROW_LEARNING_RATE = 0.01
MAX_STEP_LEARNING_RATE = 0.3


def allocate_ngram_state(vocab_size: int, config: ResolvedConfig, allocate: Allocate) -> NgramState:
    return NgramState(
        table=allocate(torch.int32, GPU_TABLE_SIZE if config.use_cuda_graphs else CPU_TABLE_SIZE),
        prompt_hashes=allocate(torch.int64, config.max_running_requests),
        biases=allocate(torch.float32, NGRAM_LOOKUP_COUNT),
        draft_columns=allocate(torch.int32, vocab_size),
        matches=allocate(torch.int32, config.max_decode_tokens, NGRAM_LOOKUP_COUNT),
    )


class NgramBias:
    """Runs the n-gram kernels. `state` is in the KV cache region, so a release loses it."""

    def __init__(self, state: NgramState, requests: RequestState, history: PagedTokenIds) -> None:
        self._state = state
        self._requests = requests
        self._history = history
        self._ops = get_ops(state.table.device)
        self._host_biases: Tensor | None = torch.full(
            state.biases.shape, INITIAL_BIAS, dtype=torch.float32, device="cpu"
        )

    def reset_table(self) -> None:
        """Forget all text, but not the learned biases. Call it after a resume."""
        self._state.table.fill_(-1)
        if self._host_biases is not None:
            self._state.biases.copy_(self._host_biases)
            self._host_biases = None

    def set_draft_vocabulary(self, vocab_ids: Tensor) -> None:
        columns = torch.arange(len(vocab_ids), dtype=torch.int32, device=vocab_ids.device)
        self._state.draft_columns.fill_(-1).index_copy_(0, vocab_ids.long(), columns)

    def offload_to_host(self) -> None:
        """Call it before a release."""
        if self._host_biases is None:
            self._host_biases = self._state.biases.to("cpu", copy=True)

    def insert_prompts(self, rows: Tensor, max_prompt_length: int) -> None:
        token_count = min(max_prompt_length, MAX_PROMPT_TOKEN_COUNT)
        self._ops.insert_prompt_ngrams(
            rows, token_count, self._requests, self._history, self._state
        )

    def add_biases(
        self, logits: Tensor, first_parent: int, tokens: TokenBatch, columns: range | None
    ) -> None:
        self._ops.add_ngram_biases(
            logits, first_parent, tokens, self._requests, self._history, self._state, columns
        )

    def insert_accepted_tokens(
        self, tree: DraftTreeShape, tokens: TokenBatch, sampled: SamplerOutput, candidates: Tensor
    ) -> None:
        row_count = len(tokens.row) // tree.node_count
        # The nodes of the last pass have no candidates.
        parent_count = tree.nodes_by_pass[-1].start * row_count
        learning_rate = min(MAX_ROW_LEARNING_RATE, MAX_STEP_LEARNING_RATE / row_count)
        self._ops.insert_accepted_ngrams(
            tokens,
            sampled,
            self._requests,
            self._history,
            self._state,
            candidates,
            parent_count,
            learning_rate,
        )
