"""Sends tensors to other processes through one staging buffer, one bucket at a time."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import msgspec
import torch
from torch import Tensor

from rollout.kernels.workspace import ALIGNMENT
from rollout.weight_sync.layout import count_bytes, parse_dtype, view_tensor
from rollout.weight_sync.shared_buffers import (
    BufferHandle,
    create_cuda_buffer,
    create_host_buffer,
    open_buffer,
    synchronize_stream,
)

MAX_STAGING_BYTES = 1 << 30
FP8_SCALE_SUFFIX = "_scale_inv"
# Of the weights that the engine stores in float32: MoE routers and Gated DeltaNet's decay and norm.
FP32_NAME_PARTS = (".gate.", ".router.", ".A_log", ".dt_bias", ".linear_attn.norm.")

logger = logging.getLogger(__name__)


class BucketEntry(msgspec.Struct, frozen=True, array_like=True):
    """A range of rows of the tensor `name`, stored in the staging buffer from byte `offset`.

    `shape` is that of the whole tensor. A scalar counts as one row, and a tensor with more than
    two dimensions is flattened to a matrix. The field order is the public wire format.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    first_row: int
    row_count: int
    offset: int
    has_more: bool = False  # Another bucket of the same update follows this entry's bucket.


def compute_staging_bytes(
    shapes: Iterable[Sequence[int]], dtype: torch.dtype, max_bytes: int = MAX_STAGING_BYTES
) -> int:
    """Return the buffer size that holds tensors of `shapes` in one bucket, up to `max_bytes`."""
    total_bytes = sum(_align_size(count_bytes("shapes", shape, dtype)) for shape in shapes)
    return min(max(total_bytes, ALIGNMENT), max_bytes)


class Sender(ExitStack):
    """Owns a staging buffer of `size` bytes on `device`, which receivers open by `handle`.

    Close it after all receivers have closed.
    """

    handle: BufferHandle
    _buffer: Tensor

    def __init__(self, device: torch.device | str, size: int = MAX_STAGING_BYTES) -> None:
        super().__init__()
        if size <= 0:
            raise ValueError(f"the staging buffer's size must be positive, not {size}")
        self._size_bytes = size
        device = torch.device(device)
        if device.type != "cuda":
            self._enter_buffer(create_host_buffer(size))
            return
        try:
            self._enter_buffer(create_cuda_buffer(size, device))
        except RuntimeError as error:
            self.use_host_memory(str(error))

    def use_host_memory(self, reason: str) -> None:
        """Replace the buffer and `handle` with ones that need no CUDA IPC, and log `reason`."""
        logger.warning(
            "CUDA IPC is not possible (%s): weights go through host memory, which is slower", reason
        )
        self.close()
        self._enter_buffer(create_host_buffer(self._size_bytes))

    def pack(
        self, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype | None = None
    ) -> Iterator[list[BucketEntry]]:
        """Copy `tensors` into the buffer, and yield the entries of each bucket once it is full.

        Advancing the iterator overwrites the buffer, so first wait until all receivers have read
        the bucket. The entries of every bucket but the last have `has_more` set. Only a tensor
        that is larger than the buffer is split.

        Args:
            tensors: (name, tensor) pairs. At most one pair beyond the current bucket is read.
            dtype: If given, floating-point tensors are converted to it, except for those that
                the engine stores in float32, such as MoE routers, and FP8 weights and their scales.
        """
        entries: list[BucketEntry] = []
        offset = 0
        for name, tensor in tensors:
            stored_dtype = _choose_stored_dtype(name, tensor, dtype)
            for first_row, rows in self._split_rows(name, tensor.detach(), stored_dtype):
                size_bytes = rows.numel() * stored_dtype.itemsize
                if offset + size_bytes > self._size_bytes:
                    synchronize_stream(self._buffer.device)
                    yield [msgspec.structs.replace(entry, has_more=True) for entry in entries]
                    entries = []
                    offset = 0
                self._copy_to_buffer(rows, offset, size_bytes, stored_dtype)
                entry = BucketEntry(
                    name=name,
                    shape=tuple(tensor.shape),
                    dtype=str(stored_dtype),
                    first_row=first_row,
                    row_count=rows.shape[0] if rows.ndim > 0 else 1,
                    offset=offset,
                )
                entries.append(entry)
                offset += _align_size(size_bytes)
        if entries:
            synchronize_stream(self._buffer.device)
            yield entries

    def _enter_buffer(self, context: AbstractContextManager[tuple[Tensor, BufferHandle]]) -> None:
        self._buffer, self.handle = self.enter_context(context)
        self.callback(delattr, self, "_buffer")  # The tensor must not outlive its memory.

    def _copy_to_buffer(
        self, rows: Tensor, offset: int, size_bytes: int, dtype: torch.dtype
    ) -> None:
        self._buffer[offset : offset + size_bytes].view(dtype).view(rows.shape).copy_(rows)

    def _split_rows(
        self, name: str, tensor: Tensor, dtype: torch.dtype
    ) -> list[tuple[int, Tensor]]:
        """Return (first row, rows) pairs that each fit in the buffer as `dtype`."""
        if tensor.ndim > 2:
            tensor = tensor.flatten(0, -2)
        if tensor.numel() * dtype.itemsize <= self._size_bytes:
            return [(0, tensor)]
        row_bytes = count_bytes(name, tensor.shape[1:], dtype)
        if row_bytes > self._size_bytes:
            raise ValueError(
                f"{name}: a row takes {row_bytes} bytes, "
                f"but the staging buffer has {self._size_bytes}"
            )
        max_row_count = self._size_bytes // row_bytes
        return [
            (first_row, tensor[first_row : first_row + max_row_count])
            for first_row in range(0, len(tensor), max_row_count)
        ]


class Receiver(ExitStack):
    """Maps a `Sender`'s buffer for reading on `device`, until it is closed."""

    def __init__(self, handle: BufferHandle, device: torch.device | str) -> None:
        super().__init__()
        self._buffer = self.enter_context(open_buffer(handle, torch.device(device)))
        self.callback(delattr, self, "_buffer")  # The tensor must not outlive its memory.

    @contextmanager
    def read_bucket(
        self, entries: Iterable[BucketEntry]
    ) -> Iterator[list[tuple[BucketEntry, Tensor]]]:
        """Validate `entries` and pair each with a view of its rows, valid inside the block.

        On exit, waits for the copies that the block has queued.
        """
        try:
            yield [(entry, self._view_rows(entry)) for entry in entries]
        finally:
            synchronize_stream(self._buffer.device)

    def _view_rows(self, entry: BucketEntry) -> Tensor:
        if len(entry.shape) > 2:
            total_row_count = math.prod(entry.shape[:-1])
            row_shape = entry.shape[-1:]
        else:
            total_row_count = entry.shape[0] if entry.shape else 1
            row_shape = entry.shape[1:]
        end_row = entry.first_row + entry.row_count
        if not 0 <= entry.first_row <= end_row <= total_row_count:
            raise ValueError(
                f"{entry.name}: rows {entry.first_row} to {end_row} "
                f"are outside its shape {entry.shape}"
            )
        is_whole_tensor = not entry.shape or entry.row_count == total_row_count
        shape = entry.shape if is_whole_tensor else (entry.row_count, *row_shape)
        dtype = parse_dtype(entry.name, entry.dtype)
        return view_tensor(self._buffer, entry.offset, entry.name, shape, dtype)


def _choose_stored_dtype(name: str, tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    is_stored_in_fp32 = any(part in name for part in FP32_NAME_PARTS)
    if dtype is None or not tensor.is_floating_point() or is_stored_in_fp32:
        return tensor.dtype
    is_block_fp8 = tensor.itemsize == 1 or name.endswith(FP8_SCALE_SUFFIX)
    return tensor.dtype if is_block_fp8 else dtype


def _align_size(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT
