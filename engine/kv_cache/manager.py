"""Host-side management of the KV cache: which pages each row has, and which prefixes are cached."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.array_utils import Int32Array, Int64Array, expand_counts
from rollout.engine.kv_cache.host_pool import HostPagePool, PageSwap
from rollout.engine.kv_cache.page_pool import PageIds, PagePool, compute_cache_keys
from rollout.engine.kv_cache.pool_sizer import PagePoolSizer
from rollout.engine.kv_cache.state_pool import NO_STATE_OPS, SCRATCH_STATE_SLOT, StateOps, StatePool
from rollout.engine.request import Request
from rollout.engine.resolved_config import ResolvedConfig


class PageWrites(NamedTuple):
    """Entries to write into the device's page tables."""

    indices: Int64Array  # Into the flattened [cache groups, rows, columns] tensor.
    pages: PageIds


class LeasedRows(NamedTuple):
    """The pages of a prefill that belongs to no request."""

    page_swaps: list[PageSwap]  # They must run once, before any page is written.
    page_writes: PageWrites
    pages_by_row: list[PageIds]  # In the first cache group.


class PageLease:
    """Temporary access to the pages that no request references."""

    def __init__(self, pool: PagePool, host_pool: HostPagePool, config: ResolvedConfig) -> None:
        self._pool = pool
        self._host_pool = host_pool
        self._config = config
        self._leased_pages: set[int] = set()

    @property
    def available_page_count(self) -> int:
        return self._pool.available_page_count

    def allocate_pages(self, count: int) -> PageIds:
        """Return `count` pages, evicting cached prefixes if necessary, without a swap-out."""
        pages = self._pool.allocate_pages(count)
        self._leased_pages.update(pages.tolist())
        return pages

    def allocate_rows(self, lengths: list[int]) -> LeasedRows:
        """Allocate the pages for a chunked prefill of `lengths[i]` tokens in row i."""
        config = self._config
        self._host_pool.evict_device_pages(
            self._pool, sum(map(config.count_request_pages, lengths))
        )
        table_indices = []
        page_lists = []
        for group_index in range(config.cache_group_count):
            for row, length in enumerate(lengths):
                column_count = config.count_pages(length)
                page_count = column_count
                if group_index > 0:  # A window group uses its pages as a ring buffer.
                    page_count = min(column_count, config.max_window_column_count)
                page_lists.append(np.resize(self.allocate_pages(page_count), column_count))
                table_row = group_index * config.max_running_requests + row
                table_indices.append(table_row * config.max_pages_per_row + np.arange(column_count))
        return LeasedRows(
            page_swaps=self._host_pool.pop_swaps(),
            page_writes=PageWrites(
                indices=np.concatenate(table_indices), pages=np.concatenate(page_lists)
            ),
            pages_by_row=page_lists[: len(lengths)],
        )

    def free_pages(self, pages: PageIds) -> None:
        """Return pages to the pool. Those that were already returned are ignored."""
        leased_pages = [page for page in pages.tolist() if page in self._leased_pages]
        self._leased_pages.difference_update(leased_pages)
        self._pool.decrement_refs(np.array(leased_pages, np.int32))

    def free_all_pages(self) -> None:
        self.free_pages(np.array(sorted(self._leased_pages), np.int32))


class KVCacheManager:
    """Owns the page pool, the host copy of the page table, and any slots of recurrent state.

    The device learns of new page table entries through `pop_page_writes`, and of copies to and
    from host memory through `pop_page_swaps`. Without `pool_sizer`, the pool has a fixed size.
    """

    def __init__(self, config: ResolvedConfig, pool_sizer: PagePoolSizer | None = None) -> None:
        row_count = config.max_running_requests
        self._config = config
        self._pool_sizer = pool_sizer
        self._pool = PagePool(config.page_count if pool_sizer is None else pool_sizer.page_count)
        self._host_pool = HostPagePool(config.host_page_count)
        self._state_pool = StatePool(config) if config.state_slot_count else None
        table_shape = (config.cache_group_count, row_count, config.max_pages_per_row)
        self._page_tables = np.zeros(table_shape, np.int32)
        self._page_table: Int32Array = self._page_tables[0]
        self._page_counts = np.zeros(row_count, np.int32)
        self._is_cacheable = np.zeros(row_count, bool)
        self._unsent_indices: list[Int64Array] = []

    @property
    def available_page_count(self) -> int:
        """The number of pages that are free or evictable."""
        return self._pool.available_page_count

    @property
    def used_token_count(self) -> int:
        """The token capacity of the pages that rows reference, averaged over the cache groups."""
        config = self._config
        used_page_count = self._pool.page_count - self._pool.available_page_count
        return used_page_count * config.page_size // config.cache_group_count

    def grow_pool(self, required_count: int) -> None:
        """Try to make `required_count` pages available. Call it before the check for that many.

        Cached prefixes are evicted only at the default size, and before the pool exceeds it.
        """
        pool = self._pool
        sizer = self._pool_sizer
        if sizer is None or required_count <= pool.free_page_count:
            return
        size_without_eviction = pool.page_count - pool.free_page_count + required_count
        size_with_eviction = pool.page_count - pool.available_page_count + required_count
        sizer.grow_pool(
            max(min(size_without_eviction, sizer.default_page_count), size_with_eviction)
        )
        if sizer.page_count > pool.page_count:
            pool.set_page_count(sizer.page_count)

    def shrink_pool(self, page_count: int) -> None:
        """Shrink toward `page_count` pages, as far as no row references the others."""
        if self._pool_sizer is not None:
            self._pool_sizer.shrink_pool(max(page_count, self._pool.find_last_referenced_page()))
            self._pool.set_page_count(self._pool_sizer.page_count)

    def compute_page_keys(self, prefix_hashes: Int64Array, request: Request) -> Int64Array:
        """Return the cache key of each full page, given the prefix hash at each position."""
        page_size = self._config.page_size
        return compute_cache_keys(prefix_hashes, request)[page_size - 1 :: page_size]

    def count_resumable_pages(self, page_keys: Int64Array) -> int:
        """Return how many of `page_keys` a request may look up in the prefix cache."""
        return len(page_keys)

    def match_prefix(self, page_keys: Int64Array) -> PageIds:
        """Return the cached pages of the longest prefix of `page_keys`, without pinning them."""
        pages = self._pool.match_prefix(page_keys)
        if self._state_pool is None:
            return pages
        return pages[: self._state_pool.match_prefix(page_keys[: len(pages)])]

    def count_prefix_cost(self, cached_pages: PageIds, prefix_page_count: int) -> int:
        """Return how many available pages a prefix that starts with `cached_pages` would take."""
        uncached_count = prefix_page_count - len(cached_pages)
        return self._pool.count_unreferenced(cached_pages) + uncached_count

    def allocate_prefix(
        self,
        rows: Int32Array,
        cached_pages: PageIds,
        page_keys: Int64Array,
        reusable_page_count: int,
    ) -> int:
        """Give each of the empty `rows` the same prefix pages, followed by one private page.

        The prefix consists of `cached_pages` and as many new pages as `page_keys` needs. New
        pages among the first `reusable_page_count` are swapped in, if host memory has them.
        Returns the number of pages whose KV needs no computation.
        """
        prefix_page_count = len(page_keys)
        pool = self._pool
        pool.increment_refs(cached_pages)  # Prevents the allocations below from evicting them.
        host_keys = self._host_pool.pin_prefix(page_keys[len(cached_pages) : reusable_page_count])
        new_pages = self._allocate_pages(prefix_page_count - len(cached_pages))
        prefix_pages = np.concatenate([cached_pages, new_pages])
        matched_count = len(cached_pages) + len(host_keys)
        if host_keys:
            self._host_pool.swap_in(host_keys, new_pages[: len(host_keys)])
            pool.insert_prefix(prefix_pages[:matched_count], page_keys[:matched_count])
        pool.increment_refs(prefix_pages, len(rows))
        pool.decrement_refs(prefix_pages)
        counts = np.full(len(rows), prefix_page_count)
        self._append_pages(rows, counts, np.tile(prefix_pages, len(rows)))
        self._append_pages(rows, np.ones_like(rows), self._allocate_pages(len(rows)))
        self._is_cacheable[rows] = True
        if self._state_pool is not None:
            self._state_pool.allocate_slots(rows, page_keys[: len(cached_pages)])
        return matched_count

    def allocate_chunk(self, row: int, end_position: int) -> None:
        """Allocate the window pages of a prefill chunk. Without window groups, there are none."""

    def fork_pages(self, rows: Int32Array, prefill_length: int) -> list[tuple[int, int]]:
        """End the prefill of the first of `rows`. Return the copies of its partial page."""
        column, filled_slot_count = divmod(prefill_length, self._config.page_size)
        if filled_slot_count == 0:
            return []
        source, *targets = self.get_pages_at(rows, column).tolist()
        return [(source, target) for target in targets]

    def free_expired_pages(self, rows: Int32Array, lengths: Int32Array) -> None:
        """Free the window pages that `rows` cannot read once they have `lengths` tokens.

        Call it only between batches, since a batch must not reuse a page that it reads.
        """

    def can_swap_out(self, row: int) -> bool:
        """Whether host memory could keep all pages of `row` after a preemption."""
        has_capacity = self._page_counts[row] <= self._host_pool.reservable_page_count
        return bool(has_capacity and self._is_cacheable[row])

    def reserve_host_pages(self, request_id: int, page_keys: Int64Array) -> None:
        """Keep the prefix of a preempted request in host memory if the device evicts it."""
        self._host_pool.reserve_prefix(request_id, page_keys)

    def has_host_pages(self, request_id: int) -> bool:
        """Whether `request_id` has a reservation from `reserve_host_pages`."""
        return self._host_pool.has_reservation(request_id)

    def release_host_pages(self, request_id: int) -> None:
        """Call it when a request leaves the waiting queue."""
        self._host_pool.release_prefix(request_id)

    def pop_page_swaps(self) -> list[PageSwap]:
        """Return the swaps that must run before the batch that was just scheduled."""
        return self._host_pool.pop_swaps()

    def get_state_slot(self, row: int) -> int:
        return SCRATCH_STATE_SLOT if self._state_pool is None else self._state_pool.get_slot(row)

    def fork_state(self, rows: Int32Array, page_keys: Int64Array) -> None:
        """Share the recurrent state of the first of `rows`, whose prefill is fully scheduled."""
        if self._state_pool is not None:
            cacheable_keys = page_keys if self._is_cacheable[rows[0]] else page_keys[:0]
            self._state_pool.finish_prefill(rows, cacheable_keys)

    def cache_final_state(self, row: int, page_keys: Int64Array) -> None:
        """Cache the recurrent state of a cacheable row that the device has stopped."""
        if self._state_pool is not None:
            self._state_pool.cache_final_state(row, page_keys)

    def pop_state_ops(self) -> StateOps:
        """Return the work on recurrent state for the prefill batch that was just scheduled."""
        return NO_STATE_OPS if self._state_pool is None else self._state_pool.pop_ops()

    def try_allocate_slots(self, rows: Int32Array, kv_lengths: Int32Array) -> bool:
        """Grow all rows to hold `kv_lengths` tokens, or grow none and return False."""
        required_counts = -(-kv_lengths // self._config.page_size)
        missing_counts = np.maximum(required_counts - self._page_counts[rows], 0)
        total_count = int(missing_counts.sum())
        self.grow_pool(total_count)
        if total_count > self._pool.available_page_count:
            return False
        self._append_pages(rows, missing_counts, self._allocate_pages(total_count))
        return True

    def is_cacheable(self, row: int) -> bool:
        """Whether the pages of `row` may enter the prefix cache."""
        return bool(self._is_cacheable[row])

    def insert_prefix(self, row: int, page_keys: Int64Array) -> None:
        """Add the first `len(page_keys)` pages of `row` to the prefix cache, if it is cacheable.

        The computation of their KV must already be scheduled.
        """
        if self._is_cacheable[row]:
            self._pool.insert_prefix(self._page_table[row, : len(page_keys)], page_keys)

    def exclude_from_cache(self, row: int) -> None:
        """Remove the pages of `row` from the prefix cache, and insert none for it later."""
        self._is_cacheable[row] = False
        self._host_pool.remove_keys(self._pool.remove_from_cache(self.get_pages(row)))
        if self._state_pool is not None:
            self._state_pool.remove_snapshots(row)

    def free_pages(self, row: int) -> None:
        pages = self.get_pages(row)
        self._pool.decrement_refs(pages)
        pages[:] = 0
        self._page_counts[row] = 0
        if self._state_pool is not None:
            self._state_pool.free_slot(row)

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Existing rows keep their pages, which will never be cached."""
        self._is_cacheable[:] = False
        self._pool.reset_prefix_cache()
        self._host_pool = HostPagePool(self._config.host_page_count)
        if self._state_pool is not None:
            self._state_pool.reset_prefix_cache()

    def get_pages(self, row: int) -> PageIds:
        """Return a view of the pages of `row`, valid until the row is freed."""
        return self._page_table[row, : self._page_counts[row]]

    def get_pages_at(self, rows: NDArray[np.integer], columns: Int32Array | int) -> PageIds:
        return self._page_table[rows, columns]

    def get_ref_counts(self, rows: NDArray[np.integer]) -> Int32Array:
        """Return the reference count of each page of each row, padded with zeros."""
        column_count = max(self._page_counts[rows].max(), 1)
        return self._pool.ref_counts[self._page_table[rows, :column_count]]

    def find_rows_with_page(self, page: int, column: int) -> NDArray[np.bool_]:
        """Return a mask of the rows that have `page` in `column` of their page table."""
        mask: NDArray[np.bool_] = self._page_table[:, column] == page
        return mask

    def pop_page_writes(self) -> PageWrites:
        """Return the page table entries that have not been sent to the device yet."""
        indices = np.concatenate([np.zeros(0, np.int64), *self._unsent_indices])
        self._unsent_indices.clear()
        return PageWrites(indices=indices, pages=self._page_tables.ravel()[indices])

    @contextmanager
    def lease_pages(self) -> Iterator[PageLease]:
        """Lend out the available pages. The borrower may overwrite the device's page table."""
        config = self._config
        # Enough for one request of any length, and for a prefill batch of shorter ones.
        token_count = config.context_length + config.max_prefill_tokens
        self.grow_pool(config.count_request_pages(token_count))
        lease = PageLease(self._pool, self._host_pool, config)
        try:
            yield lease
        except BaseException:
            # The borrower may not have run its swaps, so some host slots may have no contents.
            self._host_pool = HostPagePool(config.host_page_count)
            raise
        finally:
            lease.free_all_pages()
            self._unsent_indices = [self._get_live_indices()]

    def check_invariants(self, occupied_rows: Collection[int], waiting_ids: set[int]) -> None:
        """Assert that exactly `occupied_rows` have pages, and that the pool agrees with them."""
        assert np.flatnonzero(self._page_counts).tolist() == sorted(occupied_rows)
        self._pool.check_invariants([self._page_tables.ravel()[self._get_live_indices()]])
        self._host_pool.check_invariants(waiting_ids)
        if self._state_pool is not None:
            self._state_pool.check_invariants(occupied_rows)

    def _get_live_indices(self) -> Int64Array:
        """Return the index of each page table entry that holds a reference."""
        rows, columns = expand_counts(self._page_counts)
        return rows * self._config.max_pages_per_row + columns

    def _allocate_pages(self, count: int) -> PageIds:
        self._host_pool.evict_device_pages(self._pool, count)
        return self._pool.allocate_pages(count)

    def _append_pages(self, rows: Int32Array, counts: NDArray[np.integer], pages: PageIds) -> None:
        """Append `counts[i]` consecutive elements of `pages` to the page table of `rows[i]`."""
        row_indices, offsets = expand_counts(counts)
        row_ends = rows.astype(np.int64) * self._page_table.shape[1] + self._page_counts[rows]
        indices = row_ends[row_indices] + offsets
        self._page_table.ravel()[indices] = pages
        self._page_counts[rows] += counts
        self._unsent_indices.append(indices)
