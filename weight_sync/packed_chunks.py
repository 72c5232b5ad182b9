"""The two ways in which vLLM's senders pack tensors into chunks of bytes."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.weight_sync.layout import TensorSpec, view_tensor

ALIGNMENT = 16


class PendingTensor(NamedTuple):
    spec: TensorSpec
    start: int  # Offsets in the concatenation of all chunks.
    end: int


def group_whole_tensors(specs: Iterable[TensorSpec], min_bytes: int) -> Iterator[list[TensorSpec]]:
    """Yield vLLM 0.26's chunks. Each ends with the tensor that takes it past `min_bytes`."""
    group: list[TensorSpec] = []
    byte_count = 0
    for spec in specs:
        group.append(spec)
        byte_count += spec.byte_count
        if byte_count > min_bytes:
            yield group
            group = []
            byte_count = 0
    if group:
        yield group


class ChunkUnpacker:
    """Reads vLLM 0.36's chunks: aligned tensors in one stream, which is cut at a fixed size."""

    def __init__(self, buffer_bytes: int) -> None:
        self._capacity = buffer_bytes // ALIGNMENT * ALIGNMENT
        self._chunk_start = 0
        self._stream_end = 0
        self._pending: deque[PendingTensor] = deque()
        self._earlier_parts: list[Tensor] = []  # Of the first pending tensor.

    @property
    def has_pending_tensors(self) -> bool:
        return bool(self._pending)

    def add_specs(self, specs: Iterable[TensorSpec]) -> None:
        for spec in specs:
            start = -(-self._stream_end // ALIGNMENT) * ALIGNMENT
            self._stream_end = start + spec.byte_count
            self._pending.append(PendingTensor(spec=spec, start=start, end=self._stream_end))

    def count_next_chunk_bytes(self) -> int:
        """A chunk is sent without the padding at its end."""
        limit = self._chunk_start + self._capacity
        ends = [tensor.end for tensor in self._pending if tensor.start < min(tensor.end, limit)]
        return min(max(ends, default=self._chunk_start), limit) - self._chunk_start

    def unpack_chunk(self, chunk: Tensor) -> list[tuple[str, Tensor]]:
        """Return the tensors that end in `chunk`. They may be views of it."""
        tensors = []
        limit = self._chunk_start + self._capacity
        while self._pending and self._pending[0].start < limit:
            spec, start, end = self._pending[0]
            part = chunk[max(start - self._chunk_start, 0) : min(end, limit) - self._chunk_start]
            if end > limit:
                self._earlier_parts.append(part.clone())  # The sender may reuse its buffer.
                break
            data = torch.cat([*self._earlier_parts, part]) if self._earlier_parts else part
            tensors.append((spec.name, view_tensor(data, 0, *spec)))
            self._earlier_parts = []
            self._pending.popleft()
        self._chunk_start = limit
        return tensors
