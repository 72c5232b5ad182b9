"""A lock that a thread cannot monopolize by acquiring it again right after releasing it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rollout.engine.distributed.errors import RankError


class FairLock:
    """A lock that passes to a waiting thread before its owner can acquire it again."""

    def __init__(self) -> None:
        # The next owner holds `_entry_lock` while it waits for `_lock`. Both are reentrant,
        # because a signal handler may interrupt that wait and acquire them again.
        self._lock = threading.RLock()
        self._entry_lock = threading.RLock()
        self._owner_thread_id: int | None = None
        self._deferred_callbacks: list[Callable[[], None]] = []

    @property
    def is_held_by_current_thread(self) -> bool:
        return self._owner_thread_id == threading.get_ident()

    @contextmanager
    def acquire(self, timeout_seconds: float = -1) -> Iterator[None]:
        """Hold the lock for a `with` block, or raise RankError. A timeout of -1 never expires."""
        has_entered = False
        try:
            has_entered = self._entry_lock.acquire(timeout=timeout_seconds)
            is_acquired = has_entered and self._lock.acquire(timeout=timeout_seconds)
        finally:
            if has_entered:
                self._entry_lock.release()
        if not is_acquired:
            raise RankError(f"no step or command finished in {timeout_seconds:g} s")
        try:
            self._owner_thread_id = threading.get_ident()
            yield
        finally:
            try:
                while self._deferred_callbacks:
                    callback = self._deferred_callbacks.pop()
                    callback()
            finally:
                self._owner_thread_id = None
                self._lock.release()

    def run_exclusively(self, callback: Callable[[], None]) -> None:
        """Run `callback` with the lock held.

        A signal handler that interrupted the lock's owner cannot wait for it. In that case
        `callback` is deferred until the owner leaves its `with` block.
        """
        if self.is_held_by_current_thread:
            self._deferred_callbacks.append(callback)
            return
        with self.acquire():
            callback()
