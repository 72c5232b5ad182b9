"""The engine loop's unfinished calls: pending, admitted and cancelled."""

from collections import deque
from itertools import islice

from rollout.engine.request import Sample
from rollout.request_handle import QueueFullError, RequestHandle
from rollout.request_registry import RequestRegistry


class CallQueue:
    """Not thread-safe, except that reading `unfinished_count` or the capacity needs no lock.

    A call is pending from `add_call` until `mark_admitted`, which follows its submission to the
    executor.
    """

    def __init__(self, max_queued_requests: int) -> None:
        self._max_queued_requests = max_queued_requests
        self._registry = RequestRegistry()
        self._pending_calls: deque[RequestHandle] = deque()
        self._cancelled_calls: list[RequestHandle] = []

    @property
    def unfinished_count(self) -> int:
        return len(self._registry)

    @property
    def pending_call_count(self) -> int:
        return len(self._pending_calls)

    @property
    def has_admitted_cancellation(self) -> bool:
        return any(handle.is_admitted for handle in self._cancelled_calls)

    def check_capacity(self, sample_count: int) -> None:
        """Raise QueueFullError if `sample_count` more samples would exceed the limit."""
        if self.unfinished_count + sample_count > self._max_queued_requests:
            raise QueueFullError(
                f"max_queued_requests is {self._max_queued_requests:,}, and "
                f"{self.unfinished_count:,} samples are already waiting or running"
            )

    def add_call(self, handle: RequestHandle, queue_if_rejected: bool) -> None:
        """Queue a call. Unless `queue_if_rejected`, a rejected call raises its rejection."""
        try:
            self.check_capacity(len(handle.samples))
        except QueueFullError as error:
            handle.rejection = error
        if handle.rejection is None:
            self._registry.add_call(handle)
        elif not queue_if_rejected:
            raise handle.rejection
        self._pending_calls.append(handle)

    def get_pending_calls(self, call_count: int) -> list[RequestHandle]:
        return list(islice(self._pending_calls, call_count))

    def mark_admitted(self, call_count: int) -> None:
        """Admit the first `call_count` pending calls."""
        for _ in range(call_count):
            self._pending_calls.popleft().mark_admitted()

    def find_requests(self, name: str) -> dict[int, RequestHandle]:
        """Return the unfinished requests whose sample id or `rid` is `name`, by request id."""
        return self._registry.find_requests(name)

    def cancel_call(self, handle: RequestHandle) -> None:
        self._cancelled_calls.append(handle)

    def pop_cancelled_request_ids(self) -> list[int]:
        """Return the requests of admitted, cancelled calls. Pending calls stay cancelled."""
        request_ids: list[int] = []
        unadmitted_calls = []
        for handle in self._cancelled_calls:
            if handle.is_admitted:
                request_ids += handle.indices_by_request_id
            elif not handle.is_done:
                unadmitted_calls.append(handle)
        self._cancelled_calls = unadmitted_calls
        return request_ids

    def route_samples(self, samples: list[Sample]) -> dict[RequestHandle, list[Sample]]:
        """Return `samples` by their call, and remove the requests of the finished ones."""
        samples_by_handle: dict[RequestHandle, list[Sample]] = {}
        for sample in samples:
            request_id = sample.request.request_id
            handle = self._registry.get_handle(request_id)
            if handle is None:  # It belongs to another rank, or its call has failed.
                continue
            samples_by_handle.setdefault(handle, []).append(sample)
            if sample.finish_reason is not None:
                self._registry.remove_request(request_id)
        return samples_by_handle

    def fail_call(self, handle: RequestHandle, error: Exception) -> None:
        self._registry.remove_call(handle)
        handle.set_error(error)

    def fail_admitted_calls(self, reason: str) -> None:
        for handle in self._registry.get_handles():
            if handle.is_admitted:
                self.fail_call(handle, RuntimeError(reason))

    def fail_all_calls(self, error: Exception) -> None:
        for handle in {*self._registry.get_handles(), *self._pending_calls}:
            self.fail_call(handle, error)
        self._pending_calls.clear()
