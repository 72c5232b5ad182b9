"""A thread-safe LRU cache in which concurrent calls for one key share one computation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class CacheEntry(Generic[Value]):
    def __init__(self) -> None:
        self.lock = threading.Lock()  # Held during the computation.
        self.value: Value | None = None


class SingleFlightCache(Generic[Value]):
    def __init__(self, max_entry_count: int) -> None:
        self._max_entry_count = max_entry_count
        self._entries: OrderedDict[Hashable, CacheEntry[Value]] = OrderedDict()
        self._lock = threading.Lock()

    def get_or_compute(self, key: Hashable, compute_value: Callable[[], Value]) -> Value:
        """An exception of `compute_value` is not cached."""
        with self._lock:
            entry = self._entries.setdefault(key, CacheEntry())
            self._entries.move_to_end(key)
            if len(self._entries) > self._max_entry_count:
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.value is None:
                entry.value = compute_value()
            return entry.value
