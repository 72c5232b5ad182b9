"""Host-side management of a KV cache with window groups, which `groups.py` describes."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from rollout.engine.array_utils import Int32Array, Int64Array, expand_counts
from rollout.engine.kv_cache.manager import KVCacheManager
from rollout.engine.kv_cache.page_pool import PageIds
from rollout.engine.kv_cache.pool_sizer import PagePoolSizer
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.tables import NULL_PAGE

# The cache key of a page in group g is that of group 0, XORed with g times this.
GROUP_KEY_MULTIPLIER = 0x0E3779B97F4A7C15


class SlidingWindowManager(KVCacheManager):
    """Adds the window groups, in which a row has pages only for one range of columns.

    Their pages are shared, cached, evicted and swapped like any others, under their own keys.
    Arrays of window pages or keys have the shape `[columns, window groups]`.
    """

    def __init__(self, config: ResolvedConfig, pool_sizer: PagePoolSizer | None = None) -> None:
        super().__init__(config, pool_sizer)
        self._window_group_count = config.cache_group_count - 1
        self._group_indices = np.arange(1, config.cache_group_count)
        # A view with the shape [rows, columns, window groups].
        self._window_table = self._page_tables[1:].transpose(1, 2, 0)
        self._start_columns = np.zeros(config.max_running_requests, np.int32)
        self._end_columns = np.zeros(config.max_running_requests, np.int32)
        self._prefix_keys_by_row: dict[int, Int64Array] = {}

    def count_resumable_pages(self, page_keys: Int64Array) -> int:
        """A prefix also needs the window pages that precede its end, on the device or the host."""
        end_column = len(self._pool.match_prefix(page_keys))
        end_column += len(self._host_pool.match_prefix(page_keys[end_column:]))
        window_keys = self._compute_window_keys(page_keys[:end_column])
        is_present = self._pool.find_pages(window_keys) != NULL_PAGE
        is_present[~is_present] = self._host_pool.find_keys(window_keys[~is_present])
        for missing_column in reversed(np.flatnonzero(~is_present.all(1)).tolist()):
            if missing_column < end_column - self._config.window_column_count:
                break
            end_column = missing_column
        return end_column

    def count_prefix_cost(self, cached_pages: PageIds, prefix_page_count: int) -> int:
        """Add an upper bound of the window pages that the prefill holds at the same time."""
        config = self._config
        chunk_column_count = min(
            prefix_page_count - len(cached_pages), config.count_pages(config.max_prefill_tokens)
        )
        column_count = min(prefix_page_count, config.window_column_count + chunk_column_count)
        window_page_count = self._window_group_count * column_count
        return super().count_prefix_cost(cached_pages, prefix_page_count) + window_page_count

    def allocate_prefix(
        self,
        rows: Int32Array,
        cached_pages: PageIds,
        page_keys: Int64Array,
        reusable_page_count: int,
    ) -> int:
        """Also give the first of `rows` the window pages that precede the reused prefix's end."""
        start_column = max(reusable_page_count - self._config.window_column_count, 0)
        keys = self._compute_window_keys(page_keys[start_column:reusable_page_count])
        pages = self._pool.find_pages(keys)
        is_swapped_out = pages == NULL_PAGE
        # Both kinds of pages are pinned before any allocation can evict them.
        self._pool.increment_refs(pages[~is_swapped_out])
        host_keys = self._host_pool.pin_prefix(keys[is_swapped_out])
        matched_count = super().allocate_prefix(rows, cached_pages, page_keys, reusable_page_count)
        assert matched_count == reusable_page_count
        new_pages = self._allocate_pages(len(host_keys))
        self._host_pool.swap_in(host_keys, new_pages)
        self._pool.insert_prefix(new_pages, keys[is_swapped_out])
        pages[is_swapped_out] = new_pages
        self._host_pool.record_reuse(page_keys[matched_count:])
        self._prefix_keys_by_row.update(dict.fromkeys(rows.tolist(), page_keys))
        self._start_columns[rows[0]] = start_column
        self._end_columns[rows[0]] = start_column
        self._append_window_pages(rows[:1], np.array([len(pages)]), pages)
        return matched_count

    def allocate_chunk(self, row: int, end_position: int) -> None:
        self._grow_rows(np.array([row], np.int32), self._config.count_pages(end_position))

    def fork_pages(self, rows: Int32Array, prefill_length: int) -> list[tuple[int, int]]:
        last_column, filled_slot_count = divmod(prefill_length, self._config.page_size)
        start_column = max(last_column - self._config.window_column_count, 0)
        other_rows = rows[1:]
        shared_pages = self._window_table[rows[0], start_column:last_column]
        self._pool.increment_refs(shared_pages.ravel(), len(other_rows))
        self._start_columns[other_rows] = start_column
        self._end_columns[other_rows] = start_column
        counts = np.full(len(other_rows), len(shared_pages))
        self._append_window_pages(other_rows, counts, np.tile(shared_pages, (len(other_rows), 1)))
        self._grow_rows(rows, last_column + 1)

        page_copies = super().fork_pages(rows, prefill_length)
        if filled_slot_count > 0:
            for source, *targets in self._window_table[rows, last_column].T.tolist():
                page_copies += [(source, target) for target in targets]
        return page_copies

    def try_allocate_slots(self, rows: Int32Array, kv_lengths: Int32Array) -> bool:
        end_columns = np.maximum(-(-kv_lengths // self._config.page_size), self._end_columns[rows])
        column_count = int((end_columns - self._end_columns[rows]).sum())
        required_count = column_count * self._config.cache_group_count
        self.grow_pool(required_count)
        if required_count > self.available_page_count:
            return False
        self._grow_rows(rows, end_columns)
        return super().try_allocate_slots(rows, kv_lengths)

    def free_expired_pages(self, rows: Int32Array, lengths: Int32Array) -> None:
        # The window of the page's first token is kept, since a prefix hit resumes from there.
        current_columns = (lengths - 1) // self._config.page_size
        self._free_columns(rows, current_columns - self._config.window_column_count)

    def can_swap_out(self, row: int) -> bool:
        column_count = int(self._page_counts[row])
        window_column_count = min(column_count, self._config.window_column_count)
        page_count = column_count + self._window_group_count * window_column_count
        return page_count <= self._host_pool.reservable_page_count and self.is_cacheable(row)

    def reserve_host_pages(self, request_id: int, page_keys: Int64Array) -> None:
        start_column = max(len(page_keys) - self._config.window_column_count, 0)
        window_keys = self._compute_window_keys(page_keys[start_column:])
        super().reserve_host_pages(request_id, np.concatenate([page_keys, window_keys.ravel()]))

    def insert_prefix(self, row: int, page_keys: Int64Array) -> None:
        super().insert_prefix(row, page_keys)
        if self.is_cacheable(row):
            columns = slice(self._start_columns[row], len(page_keys))
            keys = self._compute_window_keys(page_keys[columns])
            self._pool.insert_prefix(self._window_table[row, columns].ravel(), keys.ravel())

    def exclude_from_cache(self, row: int) -> None:
        """Window pages are found by key, since those that `row` has freed may still be cached."""
        super().exclude_from_cache(row)
        keys = self._compute_window_keys(self._prefix_keys_by_row[row]).ravel()
        pages = self._pool.find_pages(keys)
        pages = pages[pages != NULL_PAGE]
        self._pool.increment_refs(pages)
        self._pool.remove_from_cache(pages)
        self._pool.decrement_refs(pages)
        self._host_pool.remove_keys(keys)

    def free_pages(self, row: int) -> None:
        rows = np.array([row], np.int32)
        self._free_columns(rows, self._end_columns[rows])
        self._start_columns[row] = 0
        self._end_columns[row] = 0
        del self._prefix_keys_by_row[row]
        super().free_pages(row)

    def check_invariants(self, occupied_rows: Collection[int], waiting_ids: set[int]) -> None:
        super().check_invariants(occupied_rows, waiting_ids)
        column_counts = self._end_columns - self._start_columns
        assert np.count_nonzero(self._window_table) == (
            self._window_group_count * column_counts.sum()
        )
        assert column_counts.max() <= self._config.max_window_column_count

    def _get_live_indices(self) -> Int64Array:
        rows, offsets = expand_counts(self._end_columns - self._start_columns)
        window_indices = self._get_table_indices(rows, self._start_columns[rows] + offsets)
        return np.concatenate([super()._get_live_indices(), window_indices])

    def _compute_window_keys(self, page_keys: Int64Array) -> Int64Array:
        return page_keys[:, None] ^ (self._group_indices * GROUP_KEY_MULTIPLIER)

    def _get_table_indices(
        self, rows: NDArray[np.integer], columns: NDArray[np.integer]
    ) -> Int64Array:
        """Return the indices into the flattened page tables, for all window groups."""
        indices = rows.astype(np.int64) * self._config.max_pages_per_row + columns
        group_offsets = self._group_indices * self._page_table.size
        table_indices: Int64Array = (indices[:, None] + group_offsets).ravel()
        return table_indices

    def _grow_rows(self, rows: Int32Array, end_columns: Int32Array | int) -> None:
        counts = end_columns - self._end_columns[rows]
        pages = self._allocate_pages(self._window_group_count * int(counts.sum()))
        self._append_window_pages(rows, counts, pages)

    def _append_window_pages(
        self, rows: Int32Array, counts: NDArray[np.integer], pages: PageIds
    ) -> None:
        """Append `counts[i]` consecutive columns of `pages` to `rows[i]`."""
        row_indices, offsets = expand_counts(counts)
        columns = self._end_columns[rows][row_indices] + offsets
        indices = self._get_table_indices(rows[row_indices], columns)
        self._page_tables.ravel()[indices] = pages.ravel()
        self._end_columns[rows] += counts
        self._unsent_indices.append(indices)

    def _free_columns(self, rows: Int32Array, new_start_columns: Int32Array) -> None:
        """The device's page table keeps the stale entries, which attention never dereferences."""
        counts = np.maximum(new_start_columns - self._start_columns[rows], 0)
        row_indices, offsets = expand_counts(counts)
        columns = self._start_columns[rows][row_indices] + offsets
        indices = self._get_table_indices(rows[row_indices], columns)
        # Rows with the same prompt can free a shared page in the same call.
        pages, ref_counts = np.unique(self._page_tables.ravel()[indices], return_counts=True)
        self._pool.decrement_refs(pages, ref_counts)
        self._page_tables.ravel()[indices] = NULL_PAGE
        self._start_columns[rows] += counts
