"""Byte buffers that any process of the same user on this machine can map.

A buffer is freed when the process that created it exits.
"""

import ctypes
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
from torch import Tensor

CUDA_HANDLE_BYTES = 64
CUDA_BLOCK_BYTES = 2 << 20  # The driver exports whole blocks, which smaller allocations share.


# The class and field names of both handles are the public wire format of `Sender.handle`.
class HostHandle(msgspec.Struct, frozen=True, tag=True):
    """Identifies a buffer in host memory by a file descriptor of the process that created it."""

    size: int
    process: int
    descriptor: int
    token: str  # Unique to the buffer, because process ids and descriptors are reused.


class CudaHandle(msgspec.Struct, frozen=True, tag=True):
    """Identifies a buffer in GPU memory."""

    size: int
    device_uuid: str
    memory: bytes  # The CUDA IPC memory handle.


BufferHandle = HostHandle | CudaHandle


def get_device_uuid(device: torch.device | int) -> str:
    """Return a GPU's UUID, which unlike its index is the same in every process."""
    return str(torch.cuda.get_device_properties(device).uuid)


def synchronize_stream(device: torch.device) -> None:
    """Wait for the work queued on the current stream, if `device` is a GPU."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def create_host_buffer(size_bytes: int) -> Iterator[tuple[Tensor, BufferHandle]]:
    """Allocate a memfd, which cannot leak after a crash and is not limited by /dev/shm."""
    token = uuid.uuid4().hex
    descriptor = os.memfd_create(f"rollout-{token}")
    try:
        os.ftruncate(descriptor, size_bytes)
        handle = HostHandle(
            size=size_bytes, process=os.getpid(), descriptor=descriptor, token=token
        )
        yield _map_host_buffer(handle), handle
    finally:
        os.close(descriptor)


@contextmanager
def create_cuda_buffer(
    size_bytes: int, device: torch.device
) -> Iterator[tuple[Tensor, BufferHandle]]:
    """Allocate from the CUDA driver.

    torch's allocator may use expandable segments, and does not free the blocks that it exports.
    """
    from cuda.bindings import driver

    free_bytes, _ = torch.cuda.mem_get_info(device)
    if free_bytes < 2 * size_bytes:
        torch.cuda.empty_cache()  # The driver cannot allocate from torch's cache.
    pointer = _call_driver(device, driver.cuMemAlloc, max(size_bytes, CUDA_BLOCK_BYTES))
    try:
        ipc_handle = _call_driver(device, driver.cuIpcGetMemHandle, pointer)
        handle = CudaHandle(
            size=size_bytes,
            device_uuid=get_device_uuid(device),
            memory=ctypes.string_at(ipc_handle.getPtr(), CUDA_HANDLE_BYTES),
        )
        yield _wrap_device_pointer(int(pointer), size_bytes, device), handle
    finally:
        _call_driver(device, driver.cuMemFree, pointer)


@contextmanager
def open_buffer(handle: BufferHandle, device: torch.device) -> Iterator[Tensor]:
    """Map another process's buffer.

    A GPU buffer is mapped into `device` by peer access, so that this process creates no CUDA
    context on the sender's GPU.
    """
    if handle.size <= 0:
        raise ValueError(f"handle: size must be positive, not {handle.size}")
    if isinstance(handle, HostHandle):
        yield _map_host_buffer(handle)
        return
    if len(handle.memory) != CUDA_HANDLE_BYTES:
        raise ValueError(
            f"handle: memory must be {CUDA_HANDLE_BYTES} bytes long, not {len(handle.memory)}"
        )
    if device.type != "cuda":
        raise RuntimeError(f"a buffer on GPU {handle.device_uuid} cannot be opened on {device}")
    from cuda.bindings import driver

    ipc_handle = driver.CUipcMemHandle()
    ctypes.memmove(ipc_handle.getPtr(), handle.memory, CUDA_HANDLE_BYTES)
    flags = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    pointer = _call_driver(device, driver.cuIpcOpenMemHandle, ipc_handle, flags)
    try:
        yield _wrap_device_pointer(int(pointer), handle.size, device)
    finally:
        _call_driver(device, driver.cuIpcCloseMemHandle, pointer)


def _map_host_buffer(handle: HostHandle) -> Tensor:
    path = f"/proc/{handle.process}/fd/{handle.descriptor}"
    if not os.path.exists(path) or f"memfd:rollout-{handle.token}" not in os.readlink(path):
        raise ValueError(
            f"handle: process {handle.process} has no such buffer, or belongs to another user"
        )
    size_bytes = os.stat(path).st_size
    if handle.size != size_bytes:
        raise ValueError(f"handle: size is {handle.size}, but the buffer has {size_bytes} bytes")
    return torch.from_file(path, shared=True, size=size_bytes, dtype=torch.uint8, device="cpu")


def _call_driver(device: torch.device, function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.cuda.device(device):
        # Wait for kernels that use the memory, and make the CUDA context current in this thread.
        torch.cuda.synchronize()
        status, *results = function(*arguments)
    if int(status) != 0:
        raise RuntimeError(
            f"{function.__name__} failed on GPU {get_device_uuid(device)}: {status.name}"
        )
    return results[0] if results else None


def _wrap_device_pointer(pointer: int, size_bytes: int, device: torch.device) -> Tensor:
    tensor = torch.empty(0, dtype=torch.uint8, device=device)
    # `tensor.device` always has an index, which `device` may lack.
    storage = torch._C._construct_storage_from_data_pointer(pointer, tensor.device, size_bytes)
    return tensor.set_(storage)
