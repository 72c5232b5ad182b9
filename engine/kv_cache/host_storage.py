"""The host memory that holds swapped-out pages, and the copies to and from it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rollout.engine.array_utils import Int32Array
from rollout.engine.device.stream import DeviceStream
from rollout.engine.kv_cache.host_pool import PageSwap
from rollout.engine.kv_cache.storage import KVCacheStorage
from rollout.kernels.workspace import view_workspace

# Pinning blocks the host, so slabs are small. Torch rounds pinned sizes up to a power of two.
SLAB_BYTES = 32 << 20


class HostKVStorage:
    """Stores one record for each slot, across slabs that are allocated at their first use.

    Copies run on the engine's stream, and the host never reads a record. So a page or a slot can be
    reused as soon as its swap is queued.
    """

    def __init__(
        self,
        device_storage: KVCacheStorage,
        slot_count: int,
        workspace: Tensor,
        stream: DeviceStream,
    ) -> None:
        """Records are staged in `workspace`, which must hold at least one."""
        self._device_storage = device_storage
        self._workspace = workspace
        self._stream = stream
        self._record_bytes = device_storage.record_bytes
        self._max_bytes = slot_count * self._record_bytes
        self._slabs: list[Tensor] = []

    @property
    def allocated_bytes(self) -> int:
        return sum(slab.nbytes for slab in self._slabs)

    def execute_swaps(self, swaps: Sequence[PageSwap]) -> None:
        """Queue `swaps` in order. The stream must be active."""
        for swap in swaps:
            self._allocate_slabs(int(swap.host_slots[-1]) + 1)
            page_indices = self._device_storage.slab_layout.get_page_indices(swap.pages)
            pages = self._stream.copy_to_device(page_indices, torch.int64)
            max_page_count = len(self._workspace) // self._record_bytes
            for start in range(0, len(pages), max_page_count):
                chunk = slice(start, start + max_page_count)
                self._copy_pages(pages[chunk], swap.host_slots[chunk], swap.is_swap_out)

    def close(self) -> None:
        """Free the host memory. No swap may be in flight."""
        self._slabs.clear()

    def _allocate_slabs(self, min_slot_count: int) -> None:
        min_bytes = min_slot_count * self._record_bytes
        for address in range(len(self._slabs) * SLAB_BYTES, min_bytes, SLAB_BYTES):
            slab = torch.empty(
                min(SLAB_BYTES, self._max_bytes - address),
                dtype=torch.uint8,
                device="cpu",
                pin_memory=self._workspace.is_cuda,
            )
            self._slabs.append(slab)

    def _copy_pages(self, pages: Tensor, slots: Int32Array, is_swap_out: bool) -> None:
        records = view_workspace(self._workspace, torch.uint8, len(pages), self._record_bytes)
        if is_swap_out:
            self._device_storage.read_records(pages, records)
            for staged, stored in self._pair_ranges(records, slots):
                stored.copy_(staged, non_blocking=True)
        else:
            for staged, stored in self._pair_ranges(records, slots):
                staged.copy_(stored, non_blocking=True)
            self._device_storage.write_records(pages, records)

    def _pair_ranges(self, records: Tensor, slots: Int32Array) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each contiguous byte range of `slots`: its view of `records`, and of its slab."""
        range_starts = np.flatnonzero(np.diff(slots) != 1) + 1
        for start, end in pairwise([0, *range_starts.tolist(), len(slots)]):
            staged = records[start:end].view(-1)
            address = int(slots[start]) * self._record_bytes
            while len(staged):
                slab_index, offset = divmod(address, SLAB_BYTES)
                stored = self._slabs[slab_index][offset : offset + len(staged)]
                yield staged[: len(stored)], stored
                staged = staged[len(stored) :]
                address += len(stored)
