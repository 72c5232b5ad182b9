"""Releases and resumes an engine's memory regions by tag."""

import weakref
from collections.abc import Callable, Collection
from typing import TypeVar

import torch
from torch import Tensor

from rollout.engine.memory.region import (
    Allocate,
    Arena,
    Region,
    allocate_region,
    check_free_memory,
    measure_bytes,
)

WEIGHTS = "weights"
KV_CACHE = "kv_cache"

T = TypeVar("T")


class MemoryManager:
    """Owns the regions of each tag. They are released on `close` or on garbage collection.

    If `backup_weights` is set, the weights are copied to the host on release and back on resume.
    """

    def __init__(self, device: torch.device, backup_weights: bool) -> None:
        self.has_weight_backup = backup_weights
        self._device = device
        self._regions: dict[str, list[Region]] = {}
        self._weight_backup: Tensor | None = None
        self._finalizer = weakref.finalize(self, _close_regions, self._regions)
        self._finalizer.atexit = False

    def allocate_region(self, tag: str, build: Callable[[Allocate], T]) -> T:
        """Create a region for the tensors that `build` allocates, and return its result.

        `build` is called twice: first on the meta device, to measure the size.
        """
        region = allocate_region(measure_bytes(build), self._device)
        self.add_region(tag, region)
        return build(Arena(region.memory))

    def add_region(self, tag: str, region: Region) -> None:
        """Take ownership of `region`, and release and resume it with the others of `tag`."""
        self._regions.setdefault(tag, []).append(region)

    def get_released_tags(self, tags: Collection[str]) -> list[str]:
        """Return those of `tags` whose regions are released, in allocation order."""
        return [
            tag
            for tag, regions in self._regions.items()
            if tag in tags and not all(region.is_resident for region in regions)
        ]

    def check_resident(self, *tags: str) -> None:
        """Raise RuntimeError if the region of any of `tags` is released."""
        released_tags = self.get_released_tags(tags)
        if released_tags:
            raise RuntimeError(f"{released_tags} released: call resume_memory_occupation first")

    def check_free_memory(self, tags: Collection[str]) -> None:
        """Raise OutOfMemoryError unless the regions of `tags` fit in the free device memory."""
        size_bytes = sum(region.resume_bytes for tag in tags for region in self._regions[tag])
        check_free_memory(size_bytes, self._device)

    def release_region(self, tag: str) -> None:
        for region in self._regions[tag]:
            if tag == WEIGHTS and self.has_weight_backup and region.is_resident:
                if self._weight_backup is None:
                    self._weight_backup = _allocate_host_buffer(region.memory)
                self._weight_backup.copy_(region.memory)
            region.release()

    def resume_region(self, tag: str) -> None:
        for region in self._regions[tag]:
            region.resume()
            if tag == WEIGHTS and self._weight_backup is not None:
                region.memory.copy_(self._weight_backup)

    def close(self) -> None:
        self._finalizer()


def _allocate_host_buffer(memory: Tensor) -> Tensor:
    """Return an uninitialized host tensor like `memory`, pinned if `memory` is on a GPU.

    It is pinned with cudaHostRegister, because torch's pinned allocator rounds sizes up to a power
    of two and keeps freed blocks.
    """
    buffer = torch.empty_like(memory, device="cpu")
    if memory.is_cuda:
        cudart = torch.cuda.cudart()
        torch.cuda.check_error(cudart.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
        # The finalizer's reference to the storage keeps it allocated until it is unpinned.
        finalizer = weakref.finalize(
            buffer,
            lambda storage: cudart.cudaHostUnregister(storage.data_ptr()),
            buffer.untyped_storage(),
        )
        finalizer.atexit = False
    return buffer


def _close_regions(regions_by_tag: dict[str, list[Region]]) -> None:
    for regions in regions_by_tag.values():
        for region in regions:
            region.close()
