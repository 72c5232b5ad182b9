"""The batches that the scheduler sends to the model runner, and the outputs that come back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.array_utils import Int32Array, Int64Array
from rollout.engine.attention.planner import DecodeWorkItems
from rollout.engine.grammar import TokenAutomaton
from rollout.engine.kv_cache.host_pool import PageSwap
from rollout.engine.kv_cache.manager import PageWrites
from rollout.engine.kv_cache.page_pool import PageIds
from rollout.engine.kv_cache.state_pool import SCRATCH_STATE_SLOT, StateOps
from rollout.engine.media import PromptMedia
from rollout.engine.request import OutputOptions, Request, TokenIds, TokenLogprobs
from rollout.engine.scheduler.draft_tree import DraftTreeShape
from rollout.kernels.lora import NO_ADAPTER


class NewRequest(NamedTuple):
    """The initial device state of a request whose prefill completes in this batch."""

    row: int
    request: Request
    last_token_id: int
    length: int  # The prompt, and any output from before a preemption.
    prefix_hash: int  # Of all `length` tokens. It keys the sampling noise, so it has no salt.


class PrefillChunk(NamedTuple):
    """Consecutive tokens of one row whose KV is to be computed."""

    row: int
    start: int  # The position of the first token.
    token_ids: TokenIds
    pages: PageIds  # The row's pages, from position 0 to the end of the chunk.
    scored_request: Request | None  # Set if the chunk's prompt logprobs are needed.
    media: PromptMedia | None = None
    state_slot: int = SCRATCH_STATE_SLOT  # Holds the recurrent state, if the model has any.
    adapter_slot: int = NO_ADAPTER


@dataclass(kw_only=True)
class PrefillBatch:
    """Computes the KV of prompt chunks, and initializes the rows whose prefill is complete.

    A prefill never samples: the first decode step processes the last token of the prompt.
    """

    page_swaps: list[PageSwap]
    page_writes: PageWrites
    new_requests: list[NewRequest]
    chunks: list[PrefillChunk]
    page_copies: list[tuple[int, int]]  # (source page, target page), copied after the chunks.
    state_ops: StateOps  # Empty for a model without recurrent layers.


class NewMatcher(NamedTuple):
    """A row whose grammar needs a matcher on the host."""

    row: int
    request: Request
    output_token_ids: TokenIds  # From before a preemption.


@dataclass(kw_only=True)
class GrammarBatch:
    """The grammars of a decode batch, and what is new since the last batch with a grammar."""

    new_tables: list[tuple[int, TokenAutomaton]]  # With their offsets on the device.
    new_automaton_rows: list[int]
    new_matchers: list[NewMatcher]
    table_offsets: Int32Array  # By row.
    class_counts: Int32Array  # By row.
    matcher_indices: Int64Array  # Indices into the batch's rows.


@dataclass(kw_only=True)
class DecodeBatch:
    """Runs `step_count` decode steps on the same rows."""

    page_swaps: list[PageSwap]
    page_writes: PageWrites
    rows: Int32Array
    # Output for a row is ignored if the row has been freed since, which changes its generation.
    row_generations: Int64Array
    padded_row_count: int
    step_count: int
    tree: DraftTreeShape
    allows_drafts: bool  # False if some row rules them out
    kv_token_count: int  # An estimate of the KV tokens that each step reads.
    work_items: DecodeWorkItems
    # Indices into `rows` of the requests whose logprob details the host computes, by their options.
    detail_indices: dict[OutputOptions, list[int]]
    returns_entropy: bool  # True if any row does.
    has_logits_processing: bool = False  # True if any row has truncation, a penalty or a bias.
    # For each of `rows`, the details that the graph records. None if it records none.
    detail_selection: Int32Array | None = None
    grammars: GrammarBatch | None = None  # None if no row has a grammar.
    adapter_slots: Int32Array | None = None  # Of `rows`. None if no row has an adapter.

    @property
    def has_grammar_matchers(self) -> bool:
        return self.grammars is not None and len(self.grammars.matcher_indices) > 0


ScheduledBatch = PrefillBatch | DecodeBatch


@dataclass(kw_only=True)
class RequestStateSnapshot:
    """A host copy of the device's request state after a decode batch, indexed by row."""

    status: Int32Array
    length: Int32Array
    step_count: Int32Array
    # Ring buffers: position p is in column p % TOKEN_RING_SIZE.
    recent_token_ids: Int32Array
    recent_logprobs: NDArray[np.float32]
    recent_entropies: NDArray[np.float32] | None = None


@dataclass(kw_only=True)
class StepOutput:
    """The result of one scheduled batch."""

    device_seconds: float
    request_state: RequestStateSnapshot | None = None  # None after a prefill.
    output_details: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # By row.
    prompt_details: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # By request id.
    pooled_outputs: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # By request id.
    # If set, `device_seconds` includes waiting for the host to capture a CUDA graph.
    has_graph_capture: bool = False
