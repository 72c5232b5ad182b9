"""A memory region for paged tensors, which grows and shrinks at fixed addresses."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engine.array_utils import round_up
from rollout.engine.memory.region import Region, check_free_memory, make_meta_memory
from rollout.engine.memory.slab_layout import PagedArena, PagedShape, SlabLayout
from rollout.engine.memory.virtual_memory import VirtualMemory


class Mapping(NamedTuple):
    """The arguments of one call of `VirtualMemory.map_memory`."""

    address: int
    size_bytes: int


class PagedRegion(Region):
    """Reserves addresses for every slab of `layout`. Only the first `slab_count` are mapped.

    It starts with none, and a resume maps `min_slab_count`.
    """

    def __init__(
        self,
        *,
        shapes: Sequence[PagedShape],
        layout: SlabLayout,
        min_slab_count: int,
        virtual_memory: VirtualMemory,
    ) -> None:
        self.layout = layout
        self.min_slab_count = min_slab_count
        self.slab_count = 0
        self._virtual_memory = virtual_memory
        arena = PagedArena(make_meta_memory(), layout, virtual_memory.granularity)
        for shape in shapes:
            arena(shape.dtype, shape.plane_count, *shape.page_shape)
        self._address = virtual_memory.reserve_addresses(arena.used_bytes)
        self._mappings_by_slab = _plan_mappings(arena, self._address, virtual_memory.granularity)
        slab_sizes = [
            sum(mapping.size_bytes for mapping in mappings) for mappings in self._mappings_by_slab
        ]
        self._cumulative_bytes = list(accumulate(slab_sizes, initial=0))
        self._active_mappings: list[Mapping] = []  # A prefix of the planned ones.
        super().__init__(_view_addresses(self._address, arena.used_bytes, virtual_memory.device))

    @property
    def resume_bytes(self) -> int:
        return self.get_size_bytes(self.min_slab_count)

    def create_arena(self) -> PagedArena:
        """Return an allocator, which must be called for each of `shapes` in order."""
        return PagedArena(self.memory, self.layout, self._virtual_memory.granularity)

    def get_size_bytes(self, slab_count: int) -> int:
        """Return the physical memory of the first `slab_count` slabs."""
        return self._cumulative_bytes[slab_count]

    def count_fitting_slabs(self, size_bytes: int) -> int:
        """Return how many of the layout's slabs fit in `size_bytes` of physical memory."""
        return bisect_right(self._cumulative_bytes[1:], size_bytes)

    def map_slabs(self, slab_count: int) -> None:
        """Grow to `slab_count` slabs or, if that raises, not at all."""
        try:
            for mappings in self._mappings_by_slab[self.slab_count : slab_count]:
                for mapping in mappings:
                    self._virtual_memory.map_memory(*mapping)
                    self._active_mappings.append(mapping)
        except BaseException:
            self.unmap_slabs(self.slab_count)
            raise
        self.slab_count = max(self.slab_count, slab_count)

    def unmap_slabs(self, slab_count: int) -> None:
        """Shrink to at most `slab_count` slabs, once the device's queued work has finished."""
        self.slab_count = min(self.slab_count, slab_count)
        mapping_count = sum(map(len, self._mappings_by_slab[: self.slab_count]))
        while len(self._active_mappings) > mapping_count:
            self._virtual_memory.unmap_memory(*self._active_mappings[-1])
            self._active_mappings.pop()

    def close(self) -> None:
        self.release()
        self._virtual_memory.free_addresses(self._address, len(self.memory))

    def _unmap_memory(self) -> None:
        self.unmap_slabs(0)

    def _map_memory(self) -> None:
        check_free_memory(self.resume_bytes, self.memory.device)
        self.map_slabs(self.min_slab_count)


def _plan_mappings(arena: PagedArena, address: int, granularity: int) -> list[list[Mapping]]:
    """Return the ranges that each slab adds to those of the slabs before it."""
    layout = arena.layout
    mappings_by_slab: list[list[Mapping]] = [[] for _ in range(layout.max_slab_count)]
    for shape, offset in zip(arena.shapes, arena.offsets, strict=True):
        mapped_end = 0
        for slab, mappings in enumerate(mappings_by_slab):
            slab_range = layout.get_slab_range(shape, slab)
            start = max(slab_range.start // granularity * granularity, mapped_end)
            mapped_end = round_up(slab_range.stop, granularity)
            if start < mapped_end:
                size_bytes = mapped_end - start
                mappings.append(Mapping(address=address + offset + start, size_bytes=size_bytes))
    return mappings_by_slab


def _view_addresses(address: int, size_bytes: int, device: torch.device) -> Tensor:
    """Return a byte tensor that neither owns nor accesses its memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size_bytes,), (1,))
