"""Sets the logits of the tokens that a request's grammar does not allow to -inf."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.engine.array_utils import Int32Array
from rollout.engine.device.stream import DeviceStream
from rollout.engine.memory.region import Allocate
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.sampling.grammar_matchers import GrammarMatchers
from rollout.engine.scheduler.output import GrammarBatch
from rollout.kernels.grammar import GrammarState
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import PagedTokenIds, RequestState, RequestStatus, TokenBatch


def allocate_grammar_state(config: ResolvedConfig, allocate: Allocate) -> GrammarState:
    row_count = config.max_running_requests
    return GrammarState(
        tables=allocate(torch.int16, config.grammar_table_capacity),
        table_offset=allocate(torch.int32, row_count),
        class_count=allocate(torch.int32, row_count),
        row_state=allocate(torch.int32, row_count),
        consumed_length=allocate(torch.int32, row_count),
        token_state=allocate(torch.int32, config.max_decode_tokens),
    )


class GrammarProcessor:
    """Applies the device's automata inside the decode graph, and the host's matchers outside it."""

    def __init__(
        self,
        *,
        grammar_state: GrammarState,
        request_state: RequestState,
        paged_token_ids: PagedTokenIds,
        matchers: GrammarMatchers,
        stream: DeviceStream,
    ) -> None:
        self._grammar_state = grammar_state
        self._request_state = request_state
        self._paged_token_ids = paged_token_ids
        self._matchers = matchers
        self._stream = stream
        self._ops = get_ops(stream.device)

    def prepare_batch(self, batch: GrammarBatch) -> None:
        """Queue the copies that must precede the batch's steps."""
        state = self._grammar_state
        stream = self._stream
        for offset, automaton in batch.new_tables:
            table = state.tables[offset : offset + automaton.entry_count]
            stream.copy_into(table, automaton.decompress_table())
        if batch.new_automaton_rows:
            rows = stream.copy_to_device(batch.new_automaton_rows, torch.int64)
            state.row_state.index_fill_(0, rows, 0)
            state.consumed_length.index_fill_(0, rows, 0)
        stream.copy_into(state.table_offset, batch.table_offsets)
        stream.copy_into(state.class_count, batch.class_counts)
        for new_matcher in batch.new_matchers:
            self._matchers.add_matcher(new_matcher)

    def advance_automata(self, tokens: TokenBatch, padded_row_count: int, vocab_limit: int) -> None:
        """Compute the state of each tree node. This neither allocates nor synchronizes."""
        self._ops.advance_grammar_states(
            tokens,
            padded_row_count,
            self._request_state,
            self._paged_token_ids,
            self._grammar_state,
            vocab_limit,
        )

    def apply_automata(self, logits: Tensor, tokens: TokenBatch, first_token: int) -> None:
        """Mask the logits of `tokens`, which start at index `first_token` of the step."""
        token_state = self._grammar_state.token_state[first_token:]
        grammar_state = self._grammar_state._replace(token_state=token_state)
        self._ops.apply_grammar_masks(logits, tokens, grammar_state)

    def start_matching(
        self, batch: GrammarBatch, batch_rows: Int32Array
    ) -> Callable[[Tensor], None]:
        """Start reading the previous step's tokens. Return a function that masks the logits.

        Queue the forward pass before calling that function, so that it overlaps the matchers.
        """
        stream = self._stream
        statuses = stream.copy_to_host(self._request_state.status)
        lengths = stream.copy_to_host(self._request_state.length)
        last_token_ids = stream.copy_to_host(self._request_state.last_token_id)
        copy_event = stream.record_event()

        def apply_matchers(logits: Tensor) -> None:
            stream.wait_for_event(copy_event)
            is_running = statuses[batch_rows[batch.matcher_indices]] == RequestStatus.RUNNING
            indices = batch.matcher_indices[is_running]
            if len(indices) == 0:
                return
            rows = batch_rows[indices]
            bitmasks = self._matchers.compute_bitmasks(
                rows.tolist(), lengths[rows].tolist(), last_token_ids[rows].tolist()
            )
            self._ops.apply_token_bitmasks(
                logits,
                stream.copy_to_device(indices, torch.int32),
                stream.copy_to_device(bitmasks, torch.int32),
            )

        return apply_matchers
