"""Groups decoding rows by shared prefix, so that cascade attention reads each prefix once."""

import numpy as np

from rollout.engine.array_utils import Int32Array
from rollout.engine.attention.planner import choose_cascade_page_counts
from rollout.engine.kv_cache.manager import KVCacheManager
from rollout.engine.resolved_config import ResolvedConfig


class SharedPrefixTracker:
    """Records how many leading pages each row reads together with other rows."""

    def __init__(self, config: ResolvedConfig, kv_cache: KVCacheManager) -> None:
        self._config = config
        self._kv_cache = kv_cache
        self._page_counts = np.zeros(config.max_running_requests, np.int32)
        self._new_rows: list[int] = []

    def add_row(self, row: int) -> None:
        self._new_rows.append(row)

    def get_prefixes(self, rows: Int32Array) -> tuple[Int32Array, Int32Array]:
        """Return the id and the token count of each row's shared prefix, or zeros if it has none.

        The id of a prefix is its last page.
        """
        if self._new_rows:
            self._assign_new_rows()
        page_counts = self._page_counts[rows]
        last_pages = self._kv_cache.get_pages_at(rows, page_counts - 1)
        prefix_ids = np.where(page_counts > 0, last_pages, 0)
        return prefix_ids, page_counts * self._config.page_size

    def _assign_new_rows(self) -> None:
        """Choose a prefix for each new row, and assign it to older rows with a shorter one."""
        kv_cache = self._kv_cache
        new_rows = np.array(self._new_rows)
        self._new_rows = []
        page_counts = choose_cascade_page_counts(kv_cache.get_ref_counts(new_rows), self._config)
        self._page_counts[new_rows] = page_counts
        last_pages = kv_cache.get_pages_at(new_rows, page_counts - 1)
        prefixes = set(zip(page_counts.tolist(), last_pages.tolist(), strict=True))
        for page_count, last_page in prefixes:
            if page_count > 0:
                has_prefix = kv_cache.find_rows_with_page(last_page, column=page_count - 1)
                self._page_counts[has_prefix & (self._page_counts < page_count)] = page_count
