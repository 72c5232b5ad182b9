"""Maps the engine loop's unfinished requests to the calls that made them."""

from rollout.request_handle import RequestHandle
from rollout.sample_names import get_possible_prefixes


class RequestRegistry:
    """Finds a call by request id or by sample name, in constant time. Not thread-safe."""

    def __init__(self) -> None:
        self._handles_by_request_id: dict[int, RequestHandle] = {}
        self._handles_by_prefix: dict[str, set[RequestHandle]] = {}
        self._request_counts: dict[RequestHandle, int] = {}

    def __len__(self) -> int:
        """Return the number of unfinished requests."""
        return len(self._handles_by_request_id)

    def get_handles(self) -> list[RequestHandle]:
        return list(self._request_counts)

    def add_call(self, handle: RequestHandle) -> None:
        if not handle.samples:
            return
        self._handles_by_request_id |= dict.fromkeys(handle.indices_by_request_id, handle)
        self._request_counts[handle] = len(handle.samples)
        for prefix in _get_prefixes(handle):
            self._handles_by_prefix.setdefault(prefix, set()).add(handle)

    def remove_call(self, handle: RequestHandle) -> None:
        """Remove all requests of a call, if it has any."""
        if self._request_counts.pop(handle, None) is None:
            return
        for request_id in handle.indices_by_request_id:
            self._handles_by_request_id.pop(request_id, None)
        self._remove_prefixes(handle)

    def get_handle(self, request_id: int) -> RequestHandle | None:
        return self._handles_by_request_id.get(request_id)

    def remove_request(self, request_id: int) -> None:
        handle = self._handles_by_request_id.pop(request_id)
        self._request_counts[handle] -= 1
        if self._request_counts[handle] == 0:
            del self._request_counts[handle]
            self._remove_prefixes(handle)

    def find_requests(self, name: str) -> dict[int, RequestHandle]:
        """Return the unfinished requests whose sample id or `rid` is `name`, by request id."""
        requests = {}
        for prefix in get_possible_prefixes(name):
            for handle in self._handles_by_prefix.get(prefix, ()):
                assert handle.names is not None
                for index in handle.names.find_indices(name):
                    request_id = handle.samples[index].request.request_id
                    if request_id in self._handles_by_request_id:
                        requests[request_id] = handle
        return requests

    def _remove_prefixes(self, handle: RequestHandle) -> None:
        for prefix in _get_prefixes(handle):
            handles = self._handles_by_prefix[prefix]
            handles.remove(handle)
            if not handles:
                del self._handles_by_prefix[prefix]


def _get_prefixes(handle: RequestHandle) -> set[str]:
    return set() if handle.names is None else handle.names.prefixes
