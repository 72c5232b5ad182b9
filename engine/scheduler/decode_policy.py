"""Chooses the draft tree and the step count of a decode batch, and allocates its pages."""

from typing import Protocol

import numpy as np

from rollout.engine.array_utils import Int32Array
from rollout.engine.attention.planner import plan_decode_attention
from rollout.engine.kv_cache.manager import KVCacheManager
from rollout.engine.request import OutputOptions, Request
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.draft_tree import NO_DRAFT_TREE, DraftTreeShape
from rollout.engine.scheduler.grammar_policy import GrammarPolicy
from rollout.engine.scheduler.output import DecodeBatch, RequestStateSnapshot, StepOutput
from rollout.engine.scheduler.request_table import RequestTable
from rollout.engine.scheduler.shared_prefixes import SharedPrefixTracker
from rollout.kernels.logprob_details import (
    RETURNS_MASK_COLUMN,
    SELECTION_COLUMN_COUNT,
    TOP_COUNT_COLUMN,
)
from rollout.kernels.tables import RequestStatus


class DraftTreeSelector(Protocol):
    """Chooses the draft tree of each decode batch, and learns from the results."""

    def choose_tree(self, row_count: int, kv_token_count: int, /) -> DraftTreeShape: ...

    def record_step(
        self, batch: DecodeBatch, output: StepOutput, row_count: int, token_count: int, /
    ) -> None:
        """Record that `row_count` rows ran all steps of `batch`, adding `token_count` tokens."""


class DecodePolicy:
    """Builds decode batches, and tracks how far each row can grow while they are in flight."""

    def __init__(
        self,
        config: ResolvedConfig,
        request_table: RequestTable,
        kv_cache: KVCacheManager,
        tree_selector: DraftTreeSelector | None,
    ) -> None:
        row_count = config.max_running_requests
        self._config = config
        self._request_table = request_table
        self._kv_cache = kv_cache
        self._tree_selector = tree_selector
        self._shared_prefixes = SharedPrefixTracker(config, kv_cache)
        self._grammar_policy = GrammarPolicy(request_table, config.grammar_table_capacity)
        self._max_lengths = np.zeros(row_count, np.int32)
        self._details_end_lengths = np.zeros(row_count, np.int32)
        self._detail_selection = np.zeros((row_count, SELECTION_COLUMN_COUNT), np.int32)
        self._returns_entropy = np.zeros(row_count, bool)
        self._has_logits_processing = np.zeros(row_count, bool)
        self._allows_drafts = np.zeros(row_count, bool)
        # Each step in flight adds at least one token, and at most one per level of its draft tree.
        self._pending_step_counts = np.zeros(row_count, np.int32)
        self._max_pending_token_counts = np.zeros(row_count, np.int32)

    def add_row(self, row: int, request: Request, allows_drafts: bool) -> None:
        """Start decoding `row`. Unless `allows_drafts` is set, its batches have no drafts."""
        self._allows_drafts[row] = allows_drafts
        self._max_lengths[row] = request.max_length
        self._details_end_lengths[row] = request.logprob_details_end
        options = request.output_options
        self._detail_selection[row] = 0
        if request.records_details_in_graph:
            self._detail_selection[row, TOP_COUNT_COLUMN] = options.top_logprobs_num
            self._detail_selection[row, RETURNS_MASK_COLUMN] = options.return_kept_set
        self._returns_entropy[row] = options.return_entropy
        params = request.sampling_params
        self._has_logits_processing[row] = params.has_truncation or params.has_logit_adjustments
        self._pending_step_counts[row] = 0
        self._max_pending_token_counts[row] = 0
        self._shared_prefixes.add_row(row)
        self._grammar_policy.add_row(row, request)

    def find_growable_rows(self, is_decoding: np.ndarray) -> Int32Array:
        """Return the decoding rows that the steps in flight might not take to their limit."""
        min_lengths = self._request_table.lengths + self._pending_step_counts
        return np.flatnonzero(is_decoding & (min_lengths < self._max_lengths)).astype(np.int32)

    def schedule_decode(self, rows: Int32Array) -> DecodeBatch | None:
        """Return a decode batch of `rows`, or None if there are too few pages for it."""
        config = self._config
        lengths = self._request_table.lengths[rows]
        self._kv_cache.free_expired_pages(rows, lengths)
        min_lengths = lengths + self._pending_step_counts[rows]
        max_lengths = self._max_lengths[rows]
        needs_details = min_lengths < self._details_end_lengths[rows]
        has_detail_rows = needs_details.any()
        kv_token_count = self._kv_cache.used_token_count
        needs_matcher = self._grammar_policy.needs_matcher(rows)
        allows_drafts = not needs_matcher and bool(self._allows_drafts[rows].all())
        tree = NO_DRAFT_TREE
        if self._tree_selector is not None and allows_drafts:
            tree = self._tree_selector.choose_tree(len(rows), kv_token_count)
        # The host computes logprob details from the logits, which the next step overwrites.
        is_single_step = has_detail_rows or needs_matcher
        step_count = 1 if is_single_step else config.get_step_count(len(rows) * tree.node_count)
        step_count = min(step_count, int((max_lengths - min_lengths).max()))

        # Assume that every draft token is accepted. The last step writes the KV of its whole tree.
        max_step_tokens = tree.depth + 1
        max_growth = (step_count - 1) * max_step_tokens + tree.node_count - 1
        kv_lengths = lengths + self._max_pending_token_counts[rows] + max_growth
        kv_lengths = np.minimum(kv_lengths, max_lengths - 1)
        if not self._kv_cache.try_allocate_slots(rows, kv_lengths):
            return None
        self._pending_step_counts[rows] += step_count
        self._max_pending_token_counts[rows] += step_count * max_step_tokens

        # Cascade attention needs the rows that share a prefix to be adjacent.
        prefix_ids, prefix_lengths = self._shared_prefixes.get_prefixes(rows)
        if config.has_window_groups:
            # A tile reads through the page table of its first row. The shortest row has freed the
            # fewest window pages, so it has all that the others need.
            order = np.lexsort((lengths, prefix_ids))
        else:
            order = np.argsort(prefix_ids, kind="stable")
        rows = rows[order]
        work_items = plan_decode_attention(
            rows=rows,
            lengths=kv_lengths[order],
            prefix_ids=prefix_ids[order],
            prefix_lengths=prefix_lengths[order],
            config=config,
            node_count=tree.node_count,
        )
        detail_indices = {}
        if has_detail_rows:
            detail_indices = self._group_by_options(rows, np.flatnonzero(needs_details[order]))
        detail_selection = self._detail_selection[rows]
        return DecodeBatch(
            page_swaps=self._kv_cache.pop_page_swaps(),
            page_writes=self._kv_cache.pop_page_writes(),
            rows=rows,
            row_generations=self._request_table.generations[rows],
            padded_row_count=config.pad_row_count(len(rows), tree.node_count),
            step_count=step_count,
            tree=tree,
            allows_drafts=allows_drafts,
            kv_token_count=kv_token_count,
            work_items=work_items,
            detail_indices=detail_indices,
            detail_selection=detail_selection if detail_selection.any() else None,
            returns_entropy=bool(self._returns_entropy[rows].any()),
            has_logits_processing=bool(self._has_logits_processing[rows].any()),
            grammars=self._grammar_policy.schedule_grammars(rows),
            adapter_slots=self._request_table.get_adapter_slots(rows),
        )

    def complete_batch(
        self, batch: DecodeBatch, output: StepOutput, rows: Int32Array, state: RequestStateSnapshot
    ) -> None:
        """Account for a batch's output, before the request table records it.

        `rows` are the rows of `batch` that have not been freed since it was scheduled.
        """
        self._pending_step_counts[rows] -= batch.step_count
        self._max_pending_token_counts[rows] -= batch.step_count * (batch.tree.depth + 1)
        if self._tree_selector is not None and batch.allows_drafts:
            # A finished row would understate acceptance, since its last step was cut short.
            running_rows = rows[state.status[rows] == RequestStatus.RUNNING]
            token_counts = state.length[running_rows] - self._request_table.lengths[running_rows]
            self._tree_selector.record_step(
                batch, output, len(running_rows), int(token_counts.sum())
            )

    def _group_by_options(
        self, rows: Int32Array, indices: np.ndarray
    ) -> dict[OutputOptions, list[int]]:
        """Group `indices` into `rows` by the output options of their requests."""
        indices_by_options: dict[OutputOptions, list[int]] = {}
        for index in indices.tolist():
            request = self._request_table.samples[int(rows[index])].request
            indices_by_options.setdefault(request.output_options, []).append(index)
        return indices_by_options
