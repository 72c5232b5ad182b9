"""Chooses the running request to preempt when the KV cache is full, and its position in the queue.

A rollout ends with its longest response, and no length is known in advance. Running the requests
with the shortest output first keeps the long ones from finishing late. That needs cheap preemption,
so it applies only while host memory has capacity for the preempted pages.

While a request waits to start, the newest one is preempted instead. New arrivals therefore never
starve a long request.
"""

from rollout.engine.kv_cache.manager import KVCacheManager
from rollout.engine.scheduler.request_table import RequestTable
from rollout.engine.scheduler.waiting_queue import WaitingQueue
from rollout.kernels.hashing import compute_prefix_hashes

# A running request yields to a preempted one once its output is longer by this many tokens, for
# each waiting request. A long queue keeps the cache full in any order, so it needs few swaps.
OUTPUT_LEAD_PER_WAITING_REQUEST = 64
MIN_OUTPUT_LEAD = 128


class PreemptionPolicy:
    def __init__(
        self, waiting_queue: WaitingQueue, request_table: RequestTable, kv_cache: KVCacheManager
    ) -> None:
        self._waiting_queue = waiting_queue
        self._request_table = request_table
        self._kv_cache = kv_cache

    def choose_row(self) -> int:
        """Return the row to preempt when a decode batch has too few pages."""
        row = self._find_most_advanced_row()
        return next(reversed(self._request_table.samples)) if row is None else row

    def find_yielding_row(self) -> int | None:
        """Return a row to preempt in favor of the first waiting request, if one is far ahead."""
        if not self._waiting_queue:
            return None
        [sample] = self._waiting_queue.peek_group(1)
        if not self._kv_cache.has_host_pages(sample.request.request_id):
            return None
        row = self._find_most_advanced_row()
        if row is None:
            return None
        lead = self._request_table.get_output_length(row) - len(sample.output_token_ids)
        max_lead = MIN_OUTPUT_LEAD + OUTPUT_LEAD_PER_WAITING_REQUEST * len(self._waiting_queue)
        return row if lead >= max_lead else None

    def requeue_request(self, row: int, allows_swap: bool) -> None:
        """Free `row`. With `allows_swap`, reserve host memory for its pages if they fit."""
        table = self._request_table
        is_swapped = allows_swap and self._kv_cache.can_swap_out(row)
        sample = table.remove_request(row)
        sample.preemption_count += 1
        if not is_swapped:
            self._waiting_queue.prepend_samples([sample])
            return
        prefix_hashes = compute_prefix_hashes(sample.token_ids[:-1])
        page_keys = table.compute_page_keys(prefix_hashes, sample.request)
        self._kv_cache.reserve_host_pages(sample.request.request_id, page_keys)
        self._waiting_queue.insert_by_output_length(sample)

    def _find_most_advanced_row(self) -> int | None:
        """Return the newest row with the longest output, or None if that order does not apply."""
        table = self._request_table
        if self._waiting_queue.has_unstarted_samples or not table.samples:
            return None
        row = max(reversed(table.samples), key=table.get_output_length)
        return row if self._kv_cache.can_swap_out(row) else None
