"""Schedules prefill and decode batches ahead of the device, and processes their outputs.

Batches run in the order in which they were scheduled. A row or a page can therefore be reused as
soon as it is freed here: any batch in flight for its previous request runs first, and writes only
past the tokens that have been reported.

A NaN can spread between requests. Attention kernels multiply masked values by zero, and zero times
NaN is NaN, so one bad token corrupts the KV of earlier tokens in its prefill chunk or draft tree.
Those tokens may be in cached pages, which other requests use before any error is visible. A
request whose logits are NaN is therefore recomputed in isolation, without the prefix cache and
without draft tokens, and fails only if that also gives NaN.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import numpy as np

from rollout.engine.array_utils import Int32Array
from rollout.engine.kv_cache.manager import KVCacheManager, PageLease
from rollout.engine.kv_cache.pool_sizer import PagePoolSizer
from rollout.engine.kv_cache.window_manager import SlidingWindowManager
from rollout.engine.request import FinishReason, LoadedAdapter, Sample
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.decode_policy import DecodePolicy, DraftTreeSelector
from rollout.engine.scheduler.output import (
    DecodeBatch,
    NewRequest,
    PrefillBatch,
    RequestStateSnapshot,
    ScheduledBatch,
    StepOutput,
)
from rollout.engine.scheduler.preemption_policy import PreemptionPolicy
from rollout.engine.scheduler.prefill_policy import PrefillPolicy
from rollout.engine.scheduler.request_table import RequestTable, RoutedExpertsSource
from rollout.engine.scheduler.stop_checker import StopChecker
from rollout.engine.scheduler.stop_filter import StopStringFilter
from rollout.engine.scheduler.waiting_queue import WaitingQueue
from rollout.kernels.tables import RequestStatus

UNREACHABLE_LENGTH = np.iinfo(np.int64).max
INVALID_LOGITS_ERROR = "the logits were NaN or infinite, or no id was allowed"


class Scheduler:
    """Continuous batching with chunked prefill, prefix caching and preemption.

    Call `schedule` for as many batches as should be in flight, and `update_from_output` for each
    of them, in the same order.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        stop_checker: StopChecker,
        tree_selector: DraftTreeSelector | None = None,
        routed_experts_source: RoutedExpertsSource | None = None,
        pool_sizer: PagePoolSizer | None = None,
    ) -> None:
        row_count = config.max_running_requests
        self._stop_checker = stop_checker
        manager_class = SlidingWindowManager if config.has_window_groups else KVCacheManager
        self._kv_cache = manager_class(config, pool_sizer)
        self._waiting_queue = WaitingQueue()
        self._request_table = RequestTable(config, self._kv_cache, routed_experts_source)
        self._isolated_request_ids: set[int] = set()
        self._prefill_policy = PrefillPolicy(
            config=config,
            waiting_queue=self._waiting_queue,
            request_table=self._request_table,
            kv_cache=self._kv_cache,
            isolated_request_ids=self._isolated_request_ids,
        )
        self._decode_policy = DecodePolicy(
            config, self._request_table, self._kv_cache, tree_selector
        )
        self._preemption_policy = PreemptionPolicy(
            self._waiting_queue, self._request_table, self._kv_cache
        )
        self._stop_filter = StopStringFilter(stop_checker, row_count)
        self._is_decoding = np.zeros(row_count, bool)
        self._next_stream_lengths = np.full(row_count, UNREACHABLE_LENGTH)

    @property
    def has_unfinished_samples(self) -> bool:
        return self.running_count > 0 or len(self._waiting_queue) > 0

    @property
    def running_count(self) -> int:
        return len(self._request_table.samples)

    @property
    def kv_token_count(self) -> int:
        """The token capacity of the pages that running requests reference."""
        return self._kv_cache.used_token_count

    def add_samples(self, samples: list[Sample]) -> None:
        self._waiting_queue.append_samples(samples)

    def schedule(self) -> ScheduledBatch | None:
        """Return the next batch, or None if nothing can run until another output arrives."""
        prefill_batch = self._prefill_policy.schedule_prefill()
        if prefill_batch is None and not self._prefill_policy.is_scoring:
            yielding_row = self._preemption_policy.find_yielding_row()
            if yielding_row is not None:
                self._preempt_request(yielding_row, allows_swap=True)
                prefill_batch = self._prefill_policy.schedule_prefill()
        if prefill_batch is None:
            return self._schedule_decode()
        self._stop_filter.clear_if_unused(self._is_decoding)
        for new_request in prefill_batch.new_requests:
            self._start_decoding(new_request)
        return prefill_batch

    def update_from_output(self, batch: ScheduledBatch, output: StepOutput) -> list[Sample]:
        """Process the output of the oldest batch in flight, and return the finished samples."""
        if isinstance(batch, PrefillBatch):
            return self._update_from_prefill(batch, output)
        return self._update_from_decode(batch, output)

    def collect_stream_updates(self) -> list[Sample]:
        """Return copies of the streaming samples that have grown by their `stream_interval`."""
        table = self._request_table
        is_due = self._is_decoding & (table.lengths >= self._next_stream_lengths)
        updates = []
        for row in np.flatnonzero(is_due).tolist():
            sample = table.copy_sample(row)
            params = sample.request.sampling_params
            self._next_stream_lengths[row] = len(sample.token_ids) + params.stream_interval
            updates.append(sample)
        return updates

    def get_running_samples(self) -> list[Sample]:
        """Return copies of the running samples with their output so far, oldest first."""
        return [self._request_table.copy_sample(row) for row in self._request_table.samples]

    def abort_requests(self, request_ids: Iterable[int] | None) -> list[Sample]:
        """Abort `request_ids`, or all requests for None, and return their samples.

        Unknown ids are ignored. No batch may be in flight.
        """
        table = self._request_table
        self._prefill_policy.requeue_partial_prefill()
        if request_ids is None:
            running_ids = [sample.request.request_id for sample in table.samples.values()]
            request_ids = running_ids + self._waiting_queue.get_request_ids()
        aborted = []
        for request_id in request_ids:
            row = table.get_row(request_id)
            if row is not None:
                aborted.append(self._finish_request(row, "abort"))
                continue
            sample = self._waiting_queue.remove_sample(request_id)
            if sample is not None:
                self._isolated_request_ids.discard(request_id)
                self._kv_cache.release_host_pages(request_id)
                sample.finish_reason = "abort"
                sample.weight_version = table.get_weight_version(sample.request)
                aborted.append(sample)
        return aborted

    def retract_requests(self) -> None:
        """Preempt all running requests. No batch may be in flight."""
        self._prefill_policy.requeue_partial_prefill()
        for row in reversed(list(self._request_table.samples)):
            self._preempt_request(row)

    def reset_prefix_cache(self) -> None:
        """Hide all existing KV from later requests. No batch may be in flight."""
        self._prefill_policy.requeue_partial_prefill()
        self._kv_cache.reset_prefix_cache()

    def shrink_kv_cache(self, page_count: int) -> None:
        """Unmap the unreferenced pages beyond `page_count`. No batch may be in flight."""
        self._prefill_policy.requeue_partial_prefill()
        self._kv_cache.shrink_pool(page_count)

    def set_weight_version(self, version: str) -> None:
        """Attribute all later output to `version`. No batch may be in flight."""
        self._request_table.set_weight_version(version)

    def set_adapters(self, adapters: dict[str, LoadedAdapter]) -> list[Sample]:
        """Preempt the requests whose adapter changes. Abort and return those that lose theirs.

        No batch may be in flight.
        """
        table = self._request_table
        self._prefill_policy.requeue_partial_prefill()
        for row, sample in reversed(list(table.samples.items())):
            name = sample.request.sampling_params.lora_path
            if name is not None and adapters.get(name) != table.adapters[name]:
                self._preempt_request(row)
        table.adapters = adapters
        return self.abort_requests(find_orphan_ids(self._waiting_queue.get_samples(), adapters))

    def lease_pages(self) -> AbstractContextManager[PageLease]:
        """Lend out the unreferenced pages and the device's page table. No batch may be in flight.

        On exit, all leased pages are freed, and the next batch rewrites the whole page table.
        """
        return self._kv_cache.lease_pages()

    def check_invariants(self) -> None:
        """Assert that no row or page is leaked or has a wrong reference count."""
        self._request_table.check_invariants()
        waiting_ids = set(self._waiting_queue.get_request_ids())
        self._kv_cache.check_invariants(self._request_table.samples.keys(), waiting_ids)
        assert self.has_unfinished_samples or not self._isolated_request_ids

    def _start_decoding(self, new_request: NewRequest) -> None:
        row = new_request.row
        request = new_request.request
        params = request.sampling_params
        options = request.output_options
        self._request_table.samples[row].is_prefilled = True
        self._is_decoding[row] = new_request.length < request.max_length
        stream_length = new_request.length + params.stream_interval
        self._next_stream_lengths[row] = stream_length if options.stream else UNREACHABLE_LENGTH
        self._stop_filter.add_row(row, params.stop_strings)
        allows_drafts = request.request_id not in self._isolated_request_ids
        self._decode_policy.add_row(row, request, allows_drafts)

    def _schedule_decode(self) -> DecodeBatch | None:
        """Schedule every row that can grow, preempting some until the pages suffice."""
        while True:
            rows = self._decode_policy.find_growable_rows(self._is_decoding)
            if len(rows) == 0:
                return None
            batch = self._decode_policy.schedule_decode(rows)
            if batch is not None:
                self._prefill_policy.record_decode_steps(batch.step_count)
                return batch
            if len(rows) < self.running_count:
                return None  # The other rows are about to finish and free their pages.
            if self._prefill_policy.is_scoring:
                return None  # A sample must keep its row until its prompt logprobs are checked.
            self._preempt_request(self._preemption_policy.choose_row(), allows_swap=True)

    def _update_from_prefill(self, batch: PrefillBatch, output: StepOutput) -> list[Sample]:
        invalid_ids = self._prefill_policy.record_prompt_details(batch, output)
        finished = []
        failed_rows = []
        for new_request in batch.new_requests:
            if new_request.request.request_id in invalid_ids:
                failed_rows.append(new_request.row)
            elif new_request.length == new_request.request.max_length:
                finished.append(self._finish_request(new_request.row, "length"))
        return finished + self._retry_or_fail(failed_rows, rescore_prompts=True)

    def _update_from_decode(self, batch: DecodeBatch, output: StepOutput) -> list[Sample]:
        table = self._request_table
        state = output.request_state
        assert state is not None
        rows = batch.rows[table.generations[batch.rows] == batch.row_generations]
        self._decode_policy.complete_batch(batch, output, rows, state)
        if output.output_details:
            for row in output.output_details.keys() & rows.tolist():
                table.samples[row].output_details += output.output_details[row]

        candidate_rows = self._stop_filter.select_rows(rows, table.lengths, state)
        checked_lengths = table.lengths[candidate_rows]
        table.record_output(rows, state, has_drafts=batch.tree.depth > 0)
        finished = self._finish_at_stop_strings(candidate_rows, checked_lengths)
        is_stopped = state.status[rows] != RequestStatus.RUNNING
        stopped_rows = rows[self._is_decoding[rows] & is_stopped]
        return finished + self._finish_stopped_rows(stopped_rows, state)

    def _finish_at_stop_strings(
        self, rows: Int32Array, checked_lengths: Int32Array
    ) -> list[Sample]:
        """Finish the `rows` in which a stop string ends after `checked_lengths` tokens."""
        table = self._request_table
        finished = []
        for row, checked_length in zip(rows.tolist(), checked_lengths.tolist(), strict=True):
            request = table.samples[row].request
            match = self._stop_checker.find_stop(
                request, table.get_output_token_ids(row), checked_length - request.prompt_length
            )
            if match is not None:
                table.truncate_output(row, match.output_length)
                finished.append(self._finish_request(row, "stop", matched_stop=match.stop_string))
        return finished

    def _finish_stopped_rows(self, rows: Int32Array, state: RequestStateSnapshot) -> list[Sample]:
        """Finish `rows`, which the device has stopped."""
        finished = []
        failed_rows = []
        for row in rows.tolist():
            status = state.status[row]
            if status == RequestStatus.FAILED:
                failed_rows.append(row)
            elif status == RequestStatus.STOP:
                stop_token_id = int(self._request_table.get_output_token_ids(row)[-1])
                finished.append(
                    self._finish_request(row, "stop", stop_token_id, is_stopped_on_device=True)
                )
            else:
                finished.append(self._finish_request(row, "length", is_stopped_on_device=True))
        return finished + self._retry_or_fail(failed_rows)

    def _retry_or_fail(self, rows: list[int], rescore_prompts: bool = False) -> list[Sample]:
        """Requeue `rows`, whose logits are invalid, in isolation.

        Rows that were already isolated fail instead, and their samples are returned.
        """
        table = self._request_table
        failed = []
        retried = []
        for row in rows:
            sample = table.samples[row]
            self._kv_cache.exclude_from_cache(row)
            if sample.request.request_id in self._isolated_request_ids:
                failed.append(self._finish_request(row, "abort", error=INVALID_LOGITS_ERROR))
                continue
            if rescore_prompts:
                sample.is_prefilled = False
                sample.prompt_details = []
            self._isolated_request_ids.add(sample.request.request_id)
            self._is_decoding[row] = False
            retried.append(table.remove_request(row))
        if retried:
            self._waiting_queue.prepend_samples(retried)
        return failed

    def _finish_request(
        self,
        row: int,
        reason: FinishReason,
        matched_stop: int | str | None = None,
        error: str | None = None,
        is_stopped_on_device: bool = False,
    ) -> Sample:
        self._is_decoding[row] = False
        sample = self._request_table.remove_request(row, is_stopped_on_device=is_stopped_on_device)
        self._isolated_request_ids.discard(sample.request.request_id)
        sample.finish_reason = reason
        sample.matched_stop = matched_stop
        sample.error = error
        return sample

    def _preempt_request(self, row: int, allows_swap: bool = False) -> None:
        self._is_decoding[row] = False
        self._preemption_policy.requeue_request(row, allows_swap)


def find_orphan_ids(samples: list[Sample], adapters: dict[str, LoadedAdapter]) -> list[int]:
    """Return the request ids of the samples whose adapter is not in `adapters`."""
    valid_names = {None, *adapters}
    return [
        sample.request.request_id
        for sample in samples
        if sample.request.sampling_params.lora_path not in valid_names
    ]
