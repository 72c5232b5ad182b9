"""Reference-counted KV pages, with a prefix cache over the full ones."""

import hashlib
from itertools import repeat, takewhile

import numpy as np

from rollout.engine.array_utils import Int32Array, Int64Array
from rollout.engine.request import Request, TokenIds
from rollout.kernels.hashing import compute_prefix_hashes
from rollout.kernels.tables import NULL_PAGE

PageIds = Int32Array
NO_PAGES = np.zeros(0, np.int32)

# Finding the pages to evict scans the whole pool, so at least this fraction is evicted at a time.
MIN_EVICTION_FRACTION = 1 / 64


def compute_prefix_keys(token_ids: TokenIds, cache_salt: str | None) -> Int64Array:
    """Return an array whose element i is the prefix cache key of `token_ids[: i + 1]`."""
    return apply_cache_salt(compute_prefix_hashes(token_ids), cache_salt)


def compute_cache_keys(prefix_hashes: Int64Array, request: Request) -> Int64Array:
    """Return the cache key of each prefix. It covers all that determines the KV beside the ids."""
    if request.media is not None:
        prefix_hashes = request.media.add_item_hashes(prefix_hashes)
    return apply_cache_salt(prefix_hashes, request.cache_salt)


def apply_cache_salt(prefix_hashes: Int64Array, cache_salt: str | None) -> Int64Array:
    """Convert token hashes, which also key the sampling noise, into prefix cache keys."""
    if cache_salt is None:
        return prefix_hashes
    # Not `hash()`, which differs between processes.
    digest = hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=8).digest()
    return prefix_hashes ^ np.int64(int.from_bytes(digest, "little", signed=True))


class PagePool:
    """Allocates page ids, and finds a cached page by the key of the prefix that ends with it.

    A page is free, referenced by rows, or cached without references. Pages of the last kind are
    evicted when needed, least recently used first. The null page is never allocated.
    """

    def __init__(self, page_count: int) -> None:
        self.ref_counts = np.zeros(page_count + 1, np.int32)
        self.available_page_count = page_count  # Free or evictable.
        self._free_stack = np.arange(page_count, NULL_PAGE, -1, dtype=np.int32)
        self._free_count = page_count
        self._page_by_key: dict[int, int] = {}
        self._keys = np.zeros(page_count + 1, np.int64)
        self._is_cached = np.zeros(page_count + 1, bool)
        self._last_used_times = np.zeros(page_count + 1, np.int64)
        self._logical_time = 0

    @property
    def page_count(self) -> int:
        return len(self._free_stack)

    @property
    def free_page_count(self) -> int:
        return self._free_count

    def find_last_referenced_page(self) -> int:
        """Return the highest page id with a reference, or the null page."""
        return int(np.flatnonzero(self.ref_counts).max(initial=NULL_PAGE))

    def set_page_count(self, page_count: int) -> None:
        """Add or remove the highest page ids. Removed pages must have no references.

        Added pages are allocated last, in the same order as in a pool that always had them.
        """
        assert not self.ref_counts[page_count + 1 :].any()
        cached_pages = np.flatnonzero(self._is_cached[page_count + 1 :]) + page_count + 1
        self._remove_keys(cached_pages.astype(np.int32))
        added_pages = np.arange(page_count, self.page_count, -1, dtype=np.int32)
        free_pages = self._free_stack[: self._free_count]
        free_pages = np.concatenate([added_pages, free_pages[free_pages <= page_count]])
        self.available_page_count += page_count - self.page_count
        self._free_count = len(free_pages)
        self._free_stack = _resize_array(free_pages, page_count)
        self.ref_counts = _resize_array(self.ref_counts, page_count + 1)
        self._keys = _resize_array(self._keys, page_count + 1)
        self._is_cached = _resize_array(self._is_cached, page_count + 1)
        self._last_used_times = _resize_array(self._last_used_times, page_count + 1)

    def allocate_pages(self, count: int) -> PageIds:
        """Return `count` unused pages, each with one reference."""
        assert count <= self.available_page_count
        self.evict_pages(count)
        self._free_count -= count
        pages = self._free_stack[self._free_count : self._free_count + count][::-1].copy()
        self.increment_refs(pages)
        return pages

    def evict_pages(self, min_free_count: int) -> PageIds:
        """Evict until `min_free_count` pages are free. Return them, least recently used first."""
        if min_free_count <= self._free_count:
            return NO_PAGES
        evictable = self._find_evictable_pages()
        min_count = min_free_count - self._free_count
        count = max(min_count, int(len(self.ref_counts) * MIN_EVICTION_FRACTION))
        count = min(count, len(evictable))
        oldest = evictable[np.argpartition(self._last_used_times[evictable], count - 1)[:count]]
        self._remove_keys(oldest)
        self._push_free_pages(oldest)
        return oldest[np.argsort(self._last_used_times[oldest])]

    def get_keys(self, pages: PageIds) -> Int64Array:
        """Return the key under which each of `pages` was last cached."""
        return self._keys[pages]

    def increment_refs(self, pages: PageIds, increment: int = 1) -> None:
        self.available_page_count -= self.count_unreferenced(pages)
        self.ref_counts[pages] += increment

    def decrement_refs(self, pages: PageIds, decrements: Int64Array | int = 1) -> None:
        """Remove references from distinct `pages`. Those of a sequence must be in token order."""
        self.ref_counts[pages] -= decrements
        self._logical_time += len(pages)
        # Earlier pages count as more recently used, so that a prefix is evicted from its end.
        self._last_used_times[pages] = self._logical_time - np.arange(len(pages))
        unreferenced = pages[self.ref_counts[pages] == 0]
        self.available_page_count += len(unreferenced)
        self._push_free_pages(unreferenced[~self._is_cached[unreferenced]])

    def count_unreferenced(self, pages: PageIds) -> int:
        return int(np.count_nonzero(self.ref_counts[pages] == 0))

    def match_prefix(self, page_keys: Int64Array) -> PageIds:
        """Return the cached pages of the longest prefix of `page_keys`."""
        # A miss is None, and no cached page has id 0 (the null page).
        matches = map(self._page_by_key.get, page_keys.tolist())
        return np.fromiter(takewhile(bool, matches), np.int32)

    def find_pages(self, page_keys: Int64Array) -> PageIds:
        """Return the cached page of each of `page_keys`, or the null page, in the same shape."""
        pages = map(self._page_by_key.get, page_keys.ravel().tolist(), repeat(NULL_PAGE))
        return np.fromiter(pages, np.int32).reshape(page_keys.shape)

    def insert_prefix(self, pages: PageIds, page_keys: Int64Array) -> None:
        """Add full pages to the prefix cache. A key that is already cached keeps its page."""
        is_new = ~self._is_cached[pages]
        for page, key in zip(pages[is_new].tolist(), page_keys[is_new].tolist(), strict=True):
            if self._page_by_key.setdefault(key, page) == page:
                self._is_cached[page] = True
                self._keys[page] = key

    def remove_from_cache(self, pages: PageIds) -> Int64Array:
        """Remove those of the referenced `pages` that are cached, and return their keys."""
        cached_pages = pages[self._is_cached[pages]]
        self._remove_keys(cached_pages)
        return self.get_keys(cached_pages)

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Referenced pages stay allocated."""
        self._push_free_pages(self._find_evictable_pages()[::-1])
        self._is_cached[:] = False
        self._page_by_key.clear()

    def check_invariants(self, page_lists: list[PageIds]) -> None:
        """Assert that the pool is consistent, and that `page_lists` holds all references."""
        references = np.concatenate([np.zeros(0, np.int32), *page_lists])
        expected_counts = np.bincount(references, minlength=len(self.ref_counts))
        assert np.array_equal(expected_counts, self.ref_counts)
        assert expected_counts[NULL_PAGE] == 0
        expected_free = np.flatnonzero((expected_counts == 0) & ~self._is_cached)[1:]
        assert np.array_equal(np.sort(self._free_stack[: self._free_count]), expected_free)
        assert self.available_page_count == np.count_nonzero(expected_counts[1:] == 0)
        cached_pages = np.flatnonzero(self._is_cached)
        assert self._page_by_key == {int(self._keys[page]): page for page in cached_pages}

    def _find_evictable_pages(self) -> PageIds:
        return np.flatnonzero(self._is_cached & (self.ref_counts == 0)).astype(np.int32)

    def _remove_keys(self, cached_pages: PageIds) -> None:
        for key in self._keys[cached_pages].tolist():
            del self._page_by_key[key]
        self._is_cached[cached_pages] = False

    def _push_free_pages(self, pages: PageIds) -> None:
        self._free_stack[self._free_count : self._free_count + len(pages)] = pages
        self._free_count += len(pages)


def _resize_array(array: np.ndarray, length: int) -> np.ndarray:
    """Return a copy of `array`, truncated or padded with zeros."""
    return np.pad(array[:length], (0, max(length - len(array), 0)))
