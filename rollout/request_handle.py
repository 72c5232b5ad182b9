"""The channel through which one generation call receives its samples from the engine loop."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress

from rollout.engine.request import Sample
from rollout.sample_names import SampleNames

# The latest state of some of a call's samples, by their index in the call.
SampleUpdate = dict[int, Sample]


class QueueFullError(RuntimeError):
    """More than `max_queued_requests` samples would be waiting or running."""


class RequestHandle:
    """The state of one generation call. The engine loop writes it, and one caller reads it.

    Attributes:
        waits_while_blocked: Whether the call waits during a pause or an open weight update.
            Otherwise it is rejected.
        rejection: Why the call cannot start. Trainer ranks that share a model replica make each
            call together, so a rejected call is still submitted, to inform the other ranks.
        error: Why the call failed. Reading its updates raises this.
        weight_version: The weight version at the time of the latest update.
    """

    def __init__(self, waits_while_blocked: bool) -> None:
        self.waits_while_blocked = waits_while_blocked
        self.start_time = time.perf_counter()
        self.samples: list[Sample] = []
        self.indices_by_request_id: dict[int, int] = {}
        self.names: SampleNames | None = None
        self.rejection: Exception | None = None
        self.error: Exception | None = None
        self.is_admitted = False
        self.unfinished_count = 0
        self.weight_version: str | None = None
        self._unread_samples: SampleUpdate = {}
        self._reports_admission = False
        self._notify_reader: Callable[[], object] = lambda: None

    @property
    def is_done(self) -> bool:
        return self.error is not None or (self.is_admitted and self.unfinished_count == 0)

    @contextmanager
    def capture_rejection(self) -> Iterator[None]:
        """Store an exception from the block as `rejection`. Running the call raises it."""
        try:
            yield
        except Exception as error:
            self.rejection = error

    def set_samples(self, samples: list[Sample], names: SampleNames | None = None) -> None:
        self.samples = samples
        self.names = names
        self.unfinished_count = len(samples)
        self.indices_by_request_id = {
            sample.request.request_id: index for index, sample in enumerate(samples)
        }

    def mark_admitted(self) -> None:
        self.is_admitted = True
        if self.is_done or self._reports_admission:
            self._notify_reader()

    def put_samples(self, samples: list[Sample]) -> None:
        """Deliver finished samples and stream snapshots. An unread snapshot is replaced."""
        indices = self.indices_by_request_id
        # There is no lock: the samples must be readable before `is_done` becomes true.
        self._unread_samples.update(
            {indices[sample.request.request_id]: sample for sample in samples}
        )
        self.weight_version = samples[-1].weight_version
        self.unfinished_count -= sum(1 for sample in samples if sample.finish_reason is not None)
        self._notify_reader()

    def set_error(self, error: Exception) -> None:
        """Fail the call. The first error is kept."""
        if self.error is None:
            self.error = error
        self._notify_reader()

    def iter_updates(self, try_step: Callable[[], bool]) -> Iterator[SampleUpdate]:
        """Yield an empty update on admission, and then updates until the call is done.

        When nothing is readable, `try_step` is called. The thread waits only if it returns False.
        """
        event = threading.Event()
        self._notify_reader = event.set
        for update in self._poll_updates(report_admission=True):
            if update is not None:
                yield update
            elif not try_step():
                event.wait()
                event.clear()

    async def iter_updates_async(self, report_admission: bool) -> AsyncGenerator[SampleUpdate]:
        """Yield updates until the call is done, after an empty one if `report_admission`."""
        event = asyncio.Event()
        event_loop = asyncio.get_running_loop()

        def notify_reader() -> None:
            with suppress(RuntimeError):  # The event loop has been closed.
                event_loop.call_soon_threadsafe(event.set)

        self._notify_reader = notify_reader
        for update in self._poll_updates(report_admission):
            if update is None:
                await event.wait()
                event.clear()
            else:
                yield update

    def _poll_updates(self, report_admission: bool) -> Iterator[SampleUpdate | None]:
        """Yield updates, and None whenever the reader must wait for a notification."""
        self._reports_admission = report_admission
        if report_admission:
            while not self.is_admitted and self.error is None:
                yield None
            if self.error is None:
                yield {}
        is_done = False
        while not is_done:
            is_done = self.is_done  # Read before the samples, or the last ones could be missed.
            if self.error is not None:
                raise self.error
            update = self._pop_unread_samples()
            if update:
                yield update
            elif not is_done:
                yield None

    def _pop_unread_samples(self) -> SampleUpdate:
        # `popitem` is atomic, so the engine loop can add samples meanwhile. It pops the newest.
        update: SampleUpdate = {}
        while self._unread_samples:
            index, sample = self._unread_samples.popitem()
            update[index] = sample
        return dict(reversed(update.items()))
