"""Reserved address ranges, parts of which are backed by physical memory."""

import ctypes
import errno
import mmap
import os
import sys
from typing import Protocol

import torch

from rollout.engine.memory.region import NAN_BYTE

PROT_NONE = 0
MAP_FIXED = 0x10  # On Linux and macOS.
MAP_FAILED = -1


class VirtualMemory(Protocol):
    """The address space of one device. Addresses and sizes are multiples of `granularity`."""

    device: torch.device
    granularity: int
    total_bytes: int  # The device's memory, or 0 if the engine must not size itself by it.

    def reserve_addresses(self, size_bytes: int) -> int:
        """Return the start of a new range. An access to it faults until it is mapped."""

    def free_addresses(self, address: int, size_bytes: int) -> None:
        """The inverse of `reserve_addresses`. No part of the range may be mapped."""

    def map_memory(self, address: int, size_bytes: int) -> None:
        """Back a reserved range with uninitialized memory, or raise torch.OutOfMemoryError."""

    def unmap_memory(self, address: int, size_bytes: int) -> None:
        """Wait for the device's queued work, and undo one call of `map_memory`."""

    def get_free_bytes(self) -> int: ...

    def get_cached_bytes(self) -> int:
        """Return the size of the unused blocks in this process's caching allocator."""

    def free_cached_memory(self) -> None: ...


class HostVirtualMemory:
    """The CPU's `VirtualMemory`. Like `HostRegion`, it fills new memory with NaN."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.granularity = mmap.PAGESIZE
        self.total_bytes = 0
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._libc.mmap.restype = ctypes.c_ssize_t

    def reserve_addresses(self, size_bytes: int) -> int:
        return self._map_inaccessible_range(0, size_bytes, extra_flags=0)

    def free_addresses(self, address: int, size_bytes: int) -> None:
        result = self._libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes))
        _check_result(result, size_bytes)

    def map_memory(self, address: int, size_bytes: int) -> None:
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        size = ctypes.c_size_t(size_bytes)
        _check_result(self._libc.mprotect(ctypes.c_void_p(address), size, protection), size_bytes)
        ctypes.memset(address, NAN_BYTE, size_bytes)

    def unmap_memory(self, address: int, size_bytes: int) -> None:
        self._map_inaccessible_range(address, size_bytes, extra_flags=MAP_FIXED)

    def get_free_bytes(self) -> int:
        return sys.maxsize

    def get_cached_bytes(self) -> int:
        return 0

    def free_cached_memory(self) -> None:
        """Torch caches no CPU memory."""

    def _map_inaccessible_range(self, address: int, size_bytes: int, extra_flags: int) -> int:
        result: int = self._libc.mmap(
            ctypes.c_void_p(address),
            ctypes.c_size_t(size_bytes),
            PROT_NONE,
            mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | extra_flags,
            -1,  # file descriptor
            ctypes.c_int64(0),  # file offset
        )
        _check_result(result, size_bytes)
        return result


def create_virtual_memory(device: torch.device) -> VirtualMemory:
    if device.type != "cuda":
        return HostVirtualMemory()
    from rollout.engine.memory.cuda_virtual_memory import CudaVirtualMemory  # Only on Linux.

    return CudaVirtualMemory(device)


def _check_result(result: int, size_bytes: int) -> None:
    if result != MAP_FAILED:
        return
    error_code = ctypes.get_errno()
    if error_code == errno.ENOMEM:
        raise torch.OutOfMemoryError(f"cannot map {size_bytes:,} bytes of host memory")
    raise OSError(error_code, os.strerror(error_code))
