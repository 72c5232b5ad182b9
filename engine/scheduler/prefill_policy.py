"""Admits waiting samples into rows, and divides their prefill into batches."""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from rollout.engine.array_utils import Int32Array, Int64Array, round_up
from rollout.engine.kv_cache.manager import KVCacheManager
from rollout.engine.kv_cache.page_pool import PageIds
from rollout.engine.request import Sample
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.output import NewRequest, PrefillBatch, PrefillChunk, StepOutput
from rollout.engine.scheduler.request_table import RequestTable
from rollout.engine.scheduler.waiting_queue import WaitingQueue
from rollout.kernels.hashing import compute_prefix_hashes

# KV capacity that admission leaves free for each row, so that it does not cause a preemption.
HEADROOM_TOKENS = 64
# The maximum number of decode steps for which a prefill is delayed to batch it with later ones.
MAX_DELAY_STEPS = 16


def get_min_admission_count(max_running_requests: int) -> int:
    """Return how many rows must be free before a long queue is admitted.

    A prefill stalls all running requests, so it should admit several requests at once.
    """
    return max(max_running_requests // 16, 1)


@dataclass(kw_only=True)
class PrefillGroup:
    """Rows with identical tokens, whose KV is computed once.

    The first row computes it. The others share the full pages and copy the last, partial one.
    """

    rows: Int32Array
    samples: list[Sample]
    prefix_hash: int  # Of all tokens, without the cache salt.
    page_keys: Int64Array
    computed_length: int  # Tokens whose KV is cached or already scheduled.
    is_scored: bool  # Whether the prefill computes prompt logprobs.

    @property
    def prefill_length(self) -> int:
        """All tokens but the last, which the first decode step processes."""
        return len(self.samples[0].token_ids) - 1


class PrefillPolicy:
    """Decides when to prefill, how many samples to admit, and how to chunk their prompts."""

    def __init__(
        self,
        config: ResolvedConfig,
        waiting_queue: WaitingQueue,
        request_table: RequestTable,
        kv_cache: KVCacheManager,
        isolated_request_ids: Container[int],
    ) -> None:
        self._config = config
        self._waiting_queue = waiting_queue
        self._request_table = request_table
        self._kv_cache = kv_cache
        self._isolated_request_ids = isolated_request_ids
        self._min_admission_count = get_min_admission_count(config.max_running_requests)
        self._partial_group: PrefillGroup | None = None  # Continues in the next prefill batch.
        self._delay_step_count = 0  # Decode steps since the queue was last empty.
        # The samples that receive the prompt logprobs computed under each request id.
        self._scored_samples: dict[int, list[Sample]] = {}

    @property
    def is_scoring(self) -> bool:
        """Whether any prompt logprobs have been scheduled, but have not arrived yet."""
        return bool(self._scored_samples)

    def schedule_prefill(self) -> PrefillBatch | None:
        """Return the next prefill batch, or None if decoding should continue."""
        if self._partial_group is None and not self._should_prefill():
            return None
        new_requests: list[NewRequest] = []
        chunks: list[PrefillChunk] = []
        page_copies: list[tuple[int, int]] = []
        token_budget = self._config.max_prefill_tokens
        while token_budget > 0:
            group = self._partial_group or self._admit_group()
            if group is None:
                break
            if group.computed_length < group.prefill_length:
                chunk = self._schedule_chunk(group, token_budget)
                chunks.append(chunk)
                token_budget -= round_up(len(chunk.token_ids), self._config.prefill_alignment)
            if group.computed_length < group.prefill_length:
                self._partial_group = group
            else:
                self._partial_group = None
                new_requests += _make_new_requests(group)
                page_copies += self._kv_cache.fork_pages(group.rows, group.prefill_length)
                self._kv_cache.fork_state(group.rows, group.page_keys)
        # Samples that did not fit in this batch are not delayed any further.
        self.record_decode_steps(MAX_DELAY_STEPS)
        if not new_requests and not chunks:
            return None
        batch = PrefillBatch(
            page_swaps=self._kv_cache.pop_page_swaps(),
            page_writes=self._kv_cache.pop_page_writes(),
            new_requests=new_requests,
            chunks=chunks,
            page_copies=page_copies,
            state_ops=self._kv_cache.pop_state_ops(),
        )
        if self._config.has_window_groups:
            self._free_expired_pages(chunks)
        return batch

    def record_decode_steps(self, step_count: int) -> None:
        """Count `step_count` scheduled steps toward the delay of the waiting samples."""
        if self._waiting_queue:
            self._delay_step_count += step_count
        else:
            self._delay_step_count = 0

    def record_prompt_details(self, batch: PrefillBatch, output: StepOutput) -> set[int]:
        """Give the prompt logprobs and pooled outputs to every sample that shares the prefill.

        Returns the ids of the requests whose results are now complete and contain NaN.
        """
        for request_id, details in output.prompt_details.items():
            for sample in self._scored_samples[request_id]:
                sample.prompt_details += details
        for request_id, pooled_output in output.pooled_outputs.items():
            for sample in self._scored_samples[request_id]:
                sample.pooled_output = pooled_output
        invalid_ids: set[int] = set()
        for new_request in batch.new_requests:
            samples = self._scored_samples.pop(new_request.request.request_id, None)
            if samples and _has_invalid_scores(samples[0]):
                invalid_ids.update(sample.request.request_id for sample in samples)
        return invalid_ids

    def requeue_partial_prefill(self) -> None:
        """Move a partially prefilled group back to the queue. No batch may be in flight."""
        group = self._partial_group
        if group is None:
            return
        self._partial_group = None
        for row in group.rows.tolist():
            self._request_table.remove_request(row, cache_pages=False)
        if group.is_scored:
            del self._scored_samples[group.samples[0].request.request_id]
            for sample in group.samples:
                sample.prompt_details = []
        self._waiting_queue.prepend_samples(group.samples)

    def _should_prefill(self) -> bool:
        waiting_count = len(self._waiting_queue)
        free_row_count = self._request_table.free_row_count
        if waiting_count > free_row_count:
            return free_row_count >= self._min_admission_count
        if self._delay_step_count >= MAX_DELAY_STEPS:
            return True
        # A prefill costs each running request about one step. Start it once the waiting requests
        # have lost as many steps in total.
        return waiting_count * (self._delay_step_count + 1) >= len(self._request_table.samples)

    def _admit_group(self) -> PrefillGroup | None:
        """Give rows and pages to as many samples of the first waiting group as fit."""
        kv_cache = self._kv_cache
        page_size = self._config.page_size
        free_row_count = self._request_table.free_row_count
        if not self._waiting_queue or free_row_count == 0:
            return None
        samples = self._waiting_queue.peek_group(max(free_row_count, self._min_admission_count))
        first_sample = samples[0]
        request = first_sample.request

        prefix_hashes = compute_prefix_hashes(first_sample.token_ids)
        page_keys = self._request_table.compute_page_keys(prefix_hashes[:-1], request)
        score_start = (
            None if first_sample.is_prefilled else request.output_options.logprob_start_len
        )
        is_isolated = request.request_id in self._isolated_request_ids
        reusable_page_count = len(page_keys)
        if is_isolated or self._has_unverified_routed_experts(samples):
            reusable_page_count = 0
        elif score_start is not None:
            # Scoring a token needs the hidden state of the previous one, which is not cached.
            reusable_page_count = max(score_start - 1, 0) // page_size
        reusable_page_count = kv_cache.count_resumable_pages(page_keys[:reusable_page_count])
        cached_pages = kv_cache.match_prefix(page_keys[:reusable_page_count])

        admitted_count = self._count_admissible(len(samples), cached_pages, len(page_keys))
        if admitted_count == 0:
            return None
        samples = samples[:admitted_count]
        rows = self._request_table.add_requests(samples)
        matched_count = kv_cache.allocate_prefix(rows, cached_pages, page_keys, reusable_page_count)
        for sample in samples:
            self._waiting_queue.remove_sample(sample.request.request_id)
            kv_cache.release_host_pages(sample.request.request_id)
        if is_isolated:
            for row in rows.tolist():
                kv_cache.exclude_from_cache(row)

        group = PrefillGroup(
            rows=rows,
            samples=samples,
            prefix_hash=int(prefix_hashes[-1]),
            page_keys=page_keys,
            computed_length=matched_count * page_size,
            is_scored=score_start is not None,
        )
        if not first_sample.is_prefilled:
            first_sample.cached_token_count = group.computed_length
            for sample in samples[1:]:
                sample.cached_token_count = group.prefill_length
        if group.is_scored:
            self._scored_samples[request.request_id] = samples
        return group

    def _has_unverified_routed_experts(self, samples: list[Sample]) -> bool:
        """Whether a sample returns routed experts without sampling any token.

        No logits would reveal that its cached pages hold NaN, so it must not use the cache.
        """
        return self._config.stores_routed_experts and any(
            sample.routed_experts is not None and len(sample.token_ids) == sample.request.max_length
            for sample in samples
        )

    def _count_admissible(
        self, sample_count: int, cached_pages: PageIds, prefix_page_count: int
    ) -> int:
        """Return how many of `sample_count` samples with the same prefix can be admitted now."""
        running_count = len(self._request_table.samples)
        group_count = self._config.cache_group_count
        headroom_page_count = group_count * self._config.count_pages(HEADROOM_TOKENS)
        fixed_page_count = self._kv_cache.count_prefix_cost(cached_pages, prefix_page_count)
        fixed_page_count += headroom_page_count * running_count
        pages_per_sample = group_count + headroom_page_count
        max_count = min(self._request_table.free_row_count, sample_count)
        self._kv_cache.grow_pool(fixed_page_count + max_count * pages_per_sample)
        remaining_page_count = self._kv_cache.available_page_count - fixed_page_count
        count = min(remaining_page_count // pages_per_sample, max_count)
        if running_count == 0:
            return max(count, 1)  # One sample always fits an empty cache, though without headroom.
        # A group waits until it can start as a whole, unless it is very large.
        return count if count >= min(sample_count, self._min_admission_count) else 0

    def _schedule_chunk(self, group: PrefillGroup, token_budget: int) -> PrefillChunk:
        row = int(group.rows[0])
        sample = group.samples[0]
        start = group.computed_length
        end = min(start + token_budget, group.prefill_length)
        group.computed_length = end
        self._kv_cache.allocate_chunk(row, end)
        # Batches run in order, so later chunks, even in this batch, can already use these pages.
        self._kv_cache.insert_prefix(row, group.page_keys[: end // self._config.page_size])
        return PrefillChunk(
            row=row,
            start=start,
            token_ids=sample.token_ids[start:end],
            pages=self._kv_cache.get_pages(row)[: self._config.count_pages(end)].copy(),
            scored_request=sample.request if group.is_scored else None,
            adapter_slot=int(self._request_table.adapter_slots[row]),
            media=sample.request.media,
            state_slot=self._kv_cache.get_state_slot(row),
        )

    def _free_expired_pages(self, chunks: list[PrefillChunk]) -> None:
        rows = np.array([chunk.row for chunk in chunks], np.int32)
        end_positions = np.array([chunk.start + len(chunk.token_ids) for chunk in chunks], np.int32)
        self._kv_cache.free_expired_pages(rows, lengths=end_positions + 1)


def _has_invalid_scores(sample: Sample) -> bool:
    if sample.pooled_output is not None:
        return not np.isfinite(sample.pooled_output).all()
    return any(math.isnan(entry.logprob) for entry in sample.prompt_details)


def _make_new_requests(group: PrefillGroup) -> list[NewRequest]:
    token_ids = group.samples[0].token_ids
    last_token_id = int(token_ids[-1])
    return [
        NewRequest(
            row=row,
            request=sample.request,
            last_token_id=last_token_id,
            length=len(token_ids),
            prefix_hash=group.prefix_hash,
        )
        for row, sample in zip(group.rows.tolist(), group.samples, strict=True)
    ]
