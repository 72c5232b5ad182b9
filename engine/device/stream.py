"""An engine's CUDA stream, with asynchronous copies and events. The CPU version is synchronous."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

StreamEvent = torch.cuda.Event | float  # On the CPU, the value of `time.perf_counter`.

# All engines on a device share its workspace pool, which only one thread may use at a time.
_WORKSPACE_POOL_LOCK = threading.Lock()


@contextmanager
def isolate_torch_modes(device: torch.device) -> Iterator[None]:
    """Disable the caller's inference mode, autograd and autocast, and select `device`."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        ExitStack() as stack,
    ):
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield


@cache
def get_blas_workspace_pool(device: torch.device) -> torch.cuda.MemPool:
    """Return the memory pool for cuBLAS workspaces. `device` must be the current device."""
    return torch.cuda.MemPool()


class _ThreadState(threading.local):
    has_blas_workspace = False


class DeviceStream:
    """The stream on which an engine runs its steps. Call the copy methods inside `activate`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread_state = _ThreadState()
        self._readback_stream: torch.cuda.Stream | None = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current stream, inside `isolate_torch_modes`."""
        with isolate_torch_modes(self.device), ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.stream(self._stream))
                if not self._thread_state.has_blas_workspace:
                    self.reserve_blas_workspace()
            yield

    def reserve_blas_workspace(self) -> None:
        """Allocate this thread's cuBLAS workspace in a private pool, unless it already exists.

        CUDA graphs store the workspace's address, and `torch.compile` frees all cuBLAS workspaces.
        Memory from the private pool stays mapped when that happens.
        """
        self._thread_state.has_blas_workspace = True
        if self._stream is None:
            return
        with (
            self.activate(),
            _WORKSPACE_POOL_LOCK,
            torch.cuda.use_mem_pool(get_blas_workspace_pool(self.device)),
        ):
            self._stream.query()  # Binds the CUDA context to a new thread.
            torch.cuda.current_blas_handle()

    def restore_blas_workspaces(self) -> None:
        """Reserve this thread's freed workspace now, and each thread's at its next `activate`."""
        self.reserve_blas_workspace()
        self._thread_state = _ThreadState()

    def copy_to_device(self, values: ArrayLike, dtype: torch.dtype) -> Tensor:
        """Start copying `values` into a new device tensor."""
        return self._stage_values(values, dtype).to(self.device, non_blocking=True)

    def copy_into(self, target: Tensor, values: np.ndarray, padding: int = 0) -> None:
        """Start copying `values` into the beginning of `target`, and `padding` into the rest."""
        padded_values = np.full(target.shape, padding, values.dtype)
        padded_values[: len(values)] = values
        target.copy_(self._stage_values(padded_values, target.dtype), non_blocking=True)

    def copy_to_host(self, source: Tensor) -> np.ndarray:
        """Start copying `source` into a new array, which is valid once a later event completes."""
        return source.to("cpu", non_blocking=True, copy=True).numpy()

    def read_finished_words(self, source: Tensor) -> np.ndarray:
        """Return a copy of the int32 result of finished work, without waiting for queued work."""
        if self._stream is not None and self._readback_stream is None:
            self._readback_stream = torch.cuda.Stream(self.device)
        words = np.empty(source.shape, np.int32)  # Unlike torch, NumPy requests huge pages.
        with isolate_torch_modes(self.device), ExitStack() as stack:
            if self._readback_stream is not None:
                stack.enter_context(torch.cuda.stream(self._readback_stream))
            torch.from_numpy(words).copy_(source)
        return words

    def record_event(self) -> StreamEvent:
        if self._stream is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        self._stream.record_event(event)
        return event

    def wait_for_event(self, event: StreamEvent) -> None:
        if not isinstance(event, float):
            event.synchronize()

    def get_elapsed_seconds(self, start: StreamEvent, end: StreamEvent) -> float:
        """Wait for `end`, and return the device time between the two events."""
        self.wait_for_event(end)
        if isinstance(start, float):
            assert isinstance(end, float)
            return end - start
        assert not isinstance(end, float)
        return float(start.elapsed_time(end)) / 1000

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _stage_values(self, values: ArrayLike, dtype: torch.dtype) -> Tensor:
        # Torch does not reuse a pinned block until the copy from it has completed.
        staged = torch.from_numpy(np.asarray(values)).to(dtype)
        return staged if self._stream is None else staged.pin_memory()
