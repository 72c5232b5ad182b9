"""The second level of the prefix cache: slots in host memory for pages that the device evicts.

A swap-out costs time even if the page is never read again. The pages of preempted requests will be
read, so they are reserved and take priority. All others are swapped out within a budget, which is
replenished when a request needs such a page again, as the next turn of an agent does.
"""

from collections import Counter, OrderedDict
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.array_utils import Int32Array, Int64Array
from rollout.engine.kv_cache.page_pool import PageIds, PagePool

# Recomputing a page takes about as long as swapping out this many.
BUDGET_PER_REUSED_PAGE = 8


class PageSwap(NamedTuple):
    """Copies between device pages and host slots. Swaps must run in the order of their creation."""

    is_swap_out: bool
    pages: PageIds
    host_slots: Int32Array  # In ascending order.


class HostPagePool:
    """Assigns host slots to prefix cache keys, and records the swaps that the device must run."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        # Slots from this index on have never been used, so they need no memory yet.
        self._first_unused_slot = 0
        self._free_slots: list[int] = []
        self._slot_by_key: dict[int, int] = {}
        self._evictable_keys: OrderedDict[int, None] = OrderedDict()  # In eviction order.
        self._reserved_keys_by_request: dict[int, list[int]] = {}
        self._reservation_counts: Counter[int] = Counter()  # By key, with or without a slot.
        self._unreserved_page_budget = slot_count
        # A direct-mapped table of the unreserved keys that the device evicted, swapped out or not.
        self._evicted_keys = np.zeros(slot_count, np.int64)
        self._swaps: list[PageSwap] = []

    @property
    def reservable_page_count(self) -> int:
        return self._slot_count - len(self._reservation_counts)

    def reserve_prefix(self, request_id: int, page_keys: Int64Array) -> None:
        """Guarantee slots to `page_keys`, until `release_prefix`."""
        assert len(page_keys) <= self.reservable_page_count
        keys = page_keys.tolist()
        self._reserved_keys_by_request[request_id] = keys
        self._pin_keys(keys)

    def has_reservation(self, request_id: int) -> bool:
        return request_id in self._reserved_keys_by_request

    def release_prefix(self, request_id: int) -> None:
        """End the reservation of `request_id`, if it has one."""
        self._unpin_keys(self._reserved_keys_by_request.pop(request_id, []))

    def evict_device_pages(self, pool: PagePool, min_free_count: int) -> None:
        """Evict from `pool` until `min_free_count` pages are free, and swap those pages out."""
        pages = pool.evict_pages(min_free_count)
        if len(pages) and self._slot_count:
            self.swap_out(pages, pool.get_keys(pages))

    def swap_out(self, pages: PageIds, page_keys: Int64Array) -> None:
        """Copy `pages`, which the device has just evicted, least recently used first."""
        copied_pages = []
        slots = []
        for page, key in zip(pages.tolist(), page_keys.tolist(), strict=True):
            is_reserved = key in self._reservation_counts
            if not is_reserved:
                self._evicted_keys[key % self._slot_count] = key
            if key in self._slot_by_key:
                if not is_reserved:
                    self._evictable_keys.move_to_end(key)
                continue
            if not is_reserved and self._unreserved_page_budget == 0:
                continue
            slot = self._pop_slot()
            if slot is None:
                continue
            self._slot_by_key[key] = slot
            if not is_reserved:
                self._evictable_keys[key] = None
                self._unreserved_page_budget -= 1
            copied_pages.append(page)
            slots.append(slot)
        # A slot can be evicted again within this call. Only its last page is copied.
        self._add_swap(dict(zip(slots, copied_pages, strict=True)), is_swap_out=True)

    def find_keys(self, page_keys: Int64Array) -> NDArray[np.bool_]:
        """Return a mask of the `page_keys` that have slots."""
        return np.fromiter(map(self._slot_by_key.__contains__, page_keys.tolist()), bool)

    def match_prefix(self, page_keys: Int64Array) -> list[int]:
        """Return the first `page_keys` that have slots."""
        return list(takewhile(self._slot_by_key.__contains__, page_keys.tolist()))

    def record_reuse(self, page_keys: Int64Array) -> None:
        """Replenish the budget for the evicted pages among `page_keys`, which a request needs."""
        if self._first_unused_slot == 0:
            return
        is_reused = self._evicted_keys[page_keys % self._slot_count] == page_keys
        added_budget = BUDGET_PER_REUSED_PAGE * int(np.count_nonzero(is_reused))
        budget = self._unreserved_page_budget + added_budget
        self._unreserved_page_budget = min(budget, self._slot_count)

    def pin_prefix(self, page_keys: Int64Array) -> list[int]:
        """Return the result of `match_prefix`. These keys keep their slots until `swap_in`."""
        self.record_reuse(page_keys)
        keys = self.match_prefix(page_keys)
        self._pin_keys(keys)
        return keys

    def swap_in(self, pinned_keys: list[int], pages: PageIds) -> None:
        """Copy the result of `pin_prefix` into `pages`. The slots stay valid until evicted."""
        slots = [self._slot_by_key[key] for key in pinned_keys]
        self._add_swap(dict(zip(slots, pages.tolist(), strict=True)), is_swap_out=False)
        self._unpin_keys(pinned_keys)

    def remove_keys(self, page_keys: Int64Array) -> None:
        for key in page_keys.tolist():
            if key in self._slot_by_key:
                self._free_slots.append(self._slot_by_key.pop(key))
                self._evictable_keys.pop(key, None)

    def pop_swaps(self) -> list[PageSwap]:
        swaps = self._swaps
        self._swaps = []
        return swaps

    def check_invariants(self, waiting_request_ids: set[int]) -> None:
        """Assert that no slot is leaked, and that only waiting requests have reservations."""
        slots = [*self._free_slots, *self._slot_by_key.values()]
        assert sorted(slots) == list(range(self._first_unused_slot))
        assert self._reserved_keys_by_request.keys() <= waiting_request_ids
        key_lists = self._reserved_keys_by_request.values()
        assert self._reservation_counts == Counter(key for keys in key_lists for key in keys)
        assert self.reservable_page_count >= 0
        expected_keys = self._slot_by_key.keys() - self._reservation_counts.keys()
        assert self._evictable_keys.keys() == expected_keys

    def _pin_keys(self, keys: list[int]) -> None:
        for key in keys:
            self._reservation_counts[key] += 1
            self._evictable_keys.pop(key, None)

    def _unpin_keys(self, keys: list[int]) -> None:
        """The device has these pages again, or no request needs them: they are evicted first."""
        for key in keys:
            self._reservation_counts[key] -= 1
            if self._reservation_counts[key] > 0:
                continue
            del self._reservation_counts[key]
            if key in self._slot_by_key:
                self._evictable_keys[key] = None
                self._evictable_keys.move_to_end(key, last=False)

    def _pop_slot(self) -> int | None:
        """Return None if every slot holds a reserved page."""
        if self._free_slots:
            return self._free_slots.pop()
        if self._first_unused_slot < self._slot_count:
            self._first_unused_slot += 1
            return self._first_unused_slot - 1
        if not self._evictable_keys:
            return None
        key, _ = self._evictable_keys.popitem(last=False)
        return self._slot_by_key.pop(key)

    def _add_swap(self, page_by_slot: dict[int, int], is_swap_out: bool) -> None:
        if not page_by_slot:
            return
        slots = sorted(page_by_slot)
        swap = PageSwap(
            is_swap_out=is_swap_out,
            pages=np.array([page_by_slot[slot] for slot in slots], np.int32),
            host_slots=np.array(slots, np.int32),
        )
        self._swaps.append(swap)
