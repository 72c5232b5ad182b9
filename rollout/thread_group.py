"""Daemon threads that can be joined together."""

import threading
from collections.abc import Callable


class ThreadGroup:
    """All methods are thread-safe."""

    def __init__(self, thread_name: str) -> None:
        self._thread_name = thread_name
        self._lock = threading.RLock()  # A signal handler may interrupt its owner.
        self._threads: set[threading.Thread] = set()

    def start_thread(self, function: Callable[[], None]) -> None:
        def run_function() -> None:
            try:
                function()
            finally:
                with self._lock:
                    self._threads.remove(thread)

        thread = threading.Thread(target=run_function, name=self._thread_name, daemon=True)
        with self._lock:
            thread.start()
            self._threads.add(thread)

    def join_threads(self) -> None:
        """Wait for the threads that were started before this call."""
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join()
