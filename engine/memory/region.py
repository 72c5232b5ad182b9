"""Memory regions: single allocations that can be released and resumed.

After a resume, the tensors in a region are valid again, but their contents are lost.
"""

import ctypes
import math
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout.kernels.workspace import ALIGNMENT

DRIVER_MARGIN_BYTES = 64 << 20  # For the CUDA driver's page tables and size rounding.
NAN_BYTE = 0xFF  # A floating-point number that consists of this byte is NaN.


class Allocate(Protocol):
    """Returns an uninitialized tensor."""

    def __call__(self, dtype: torch.dtype, /, *shape: int) -> Tensor: ...


class Arena:
    """A bump allocator over a byte tensor."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self.used_bytes = 0

    def __call__(self, dtype: torch.dtype, /, *shape: int) -> Tensor:
        start = self.used_bytes
        size_bytes = math.prod(shape) * dtype.itemsize
        self.used_bytes += -(-size_bytes // ALIGNMENT) * ALIGNMENT
        return self._memory[start : start + size_bytes].view(dtype).view(shape)


def make_meta_memory() -> Tensor:
    """Return a byte tensor that is large enough for any arena, and has no memory."""
    return torch.empty(1 << 60, dtype=torch.uint8, device="meta")


def make_meta_arena() -> Arena:
    """Return an arena whose tensors have shapes and dtypes, but no memory."""
    return Arena(make_meta_memory())


def measure_bytes(build: Callable[[Allocate], object]) -> int:
    """Return the arena size that `build` needs, without allocating memory."""
    arena = make_meta_arena()
    build(arena)
    return arena.used_bytes


class Region(ABC):
    """A byte tensor whose physical memory can be freed. `release` and `resume` are idempotent."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.is_resident = True

    @property
    def resume_bytes(self) -> int:
        """The physical memory that `resume` allocates."""
        return len(self.memory)

    def close(self) -> None:
        """Release the region for the last time."""
        self.release()

    def release(self) -> None:
        if self.is_resident:
            self._unmap_memory()
            self.is_resident = False

    def resume(self) -> None:
        if not self.is_resident:
            self._map_memory()
            self.is_resident = True

    @abstractmethod
    def _unmap_memory(self) -> None: ...

    @abstractmethod
    def _map_memory(self) -> None: ...


class HostRegion(Region):
    """A CPU region. It is filled with NaN, so that reading lost contents fails on the CPU too."""

    def __init__(self, size_bytes: int) -> None:
        super().__init__(torch.full((size_bytes,), NAN_BYTE, dtype=torch.uint8, device="cpu"))

    def _unmap_memory(self) -> None:
        self.memory.untyped_storage().resize_(0)

    def _map_memory(self) -> None:
        self.memory.untyped_storage().resize_(len(self.memory))
        self.memory.fill_(NAN_BYTE)


class CudaRegion(Region):
    """A GPU region that keeps its virtual addresses, so that CUDA graphs stay valid.

    torch-memory-saver exits the process if an allocation fails, so free memory is checked first.
    """

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        check_free_memory(size_bytes, device)
        self._tag = uuid.uuid4().hex  # The library's tags are global to the process.
        with torch.cuda.device(device), _get_memory_saver().region(self._tag):
            super().__init__(torch.empty(size_bytes, dtype=torch.uint8, device=device))

    def _unmap_memory(self) -> None:
        torch.cuda.synchronize(self.memory.device)  # `pause` does not wait for running kernels.
        _get_memory_saver().pause(self._tag)

    def _map_memory(self) -> None:
        check_free_memory(len(self.memory), self.memory.device)
        _get_memory_saver().resume(self._tag)


def allocate_region(size_bytes: int, device: torch.device) -> Region:
    return CudaRegion(size_bytes, device) if device.type == "cuda" else HostRegion(size_bytes)


def check_free_memory(size_bytes: int, device: torch.device) -> None:
    """Raise OutOfMemoryError if `device` is a GPU with fewer than `size_bytes` free."""
    if device.type != "cuda" or get_free_bytes(device) >= size_bytes:
        return
    torch.cuda.empty_cache()  # A trainer in this process may have cached blocks that are unused.
    free_bytes = get_free_bytes(device)
    if free_bytes < size_bytes:
        raise torch.OutOfMemoryError(
            f"the engine needs {size_bytes:,} bytes on {device}, and {free_bytes:,} are free"
        )


def get_free_bytes(device: torch.device) -> int:
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(free_bytes - DRIVER_MARGIN_BYTES, 0)


@cache
def _get_memory_saver() -> Any:
    from torch_memory_saver import TorchMemorySaver  # Only installed on Linux.

    saver = TorchMemorySaver()
    saver.hook_mode = "torch"
    # The library refuses to initialize if PYTORCH_CUDA_ALLOC_CONF enables expandable segments,
    # although its memory pools work beside them. Torch must read the variable before it is hidden.
    torch.cuda.init()
    with _hide_environment_variable("PYTORCH_CUDA_ALLOC_CONF"):
        saver.pause(uuid.uuid4().hex)  # An unknown tag only triggers the lazy initialization.
    # Freeing the saver's pools outside a region exits the process. Interpreter shutdown clears
    # every Python reference, including module globals, so only a leaked reference prevents that.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(saver))
    return saver


@contextmanager
def _hide_environment_variable(name: str) -> Iterator[None]:
    value = os.environ.pop(name, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[name] = value
