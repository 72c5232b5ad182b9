"""Decides how many KV pages have device memory.

The pool starts at its default size, `ResolvedConfig.page_count`. A resume maps only enough for one
request of the full context length, so that every request can finish whatever later mappings do.
The scheduler grows the pool as it assigns pages, while the device still runs earlier batches.
"""

import logging

import torch

from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.memory.paged_region import PagedRegion
from rollout.engine.memory.virtual_memory import VirtualMemory

logger = logging.getLogger("rollout")

# Of the device's free memory, once a trainer has handed the device over.
MAX_FREE_MEMORY_FRACTION = 0.9
# Growth leaves this much free, for the CUDA graphs and kernels that are not loaded yet.
MIN_FREE_BYTES = 256 << 20
# After a failure, this many calls of `grow_pool` are skipped. A timer would differ between ranks.
RETRY_INTERVAL_CALLS = 256


class PagePoolSizer:
    """Maps and unmaps the slabs of `region`. All ranks of `tp_group` must make the same calls.

    Beyond `default_page_count`, growth leaves `reserved_bytes` of the device's memory free.
    """

    def __init__(
        self,
        *,
        region: PagedRegion,
        virtual_memory: VirtualMemory,
        default_page_count: int,
        reserved_bytes: int,
        tp_group: RankGroup,
    ) -> None:
        self.default_page_count = default_page_count
        self._region = region
        self._virtual_memory = virtual_memory
        self._reserved_bytes = reserved_bytes
        self._tp_group = tp_group
        self._default_slab_count = region.layout.count_slabs(default_page_count)
        self._slab_limit = self._default_slab_count
        self._is_capped = False  # The latest attempt to grow failed.
        self._remaining_skip_count = 0

    @property
    def page_count(self) -> int:
        """The number of usable pages. After a release, those that a resume will map."""
        return self._count_pages(self._slab_count)

    @property
    def is_above_default(self) -> bool:
        return self._region.slab_count > self._default_slab_count

    @property
    def page_limit(self) -> int:
        """The size that the pool is expected to be able to reach."""
        if self._is_capped:
            return self.page_count
        return self._count_pages(max(self._slab_limit, self._slab_count))

    def raise_limit(self) -> None:
        """Allow growth into most of the memory that is free now, if the layout has addresses."""
        region = self._region
        memory = self._virtual_memory
        free_bytes = memory.get_free_bytes() + memory.get_cached_bytes() - self._reserved_bytes
        free_bytes += region.get_size_bytes(region.slab_count)
        slab_count = region.count_fitting_slabs(int(MAX_FREE_MEMORY_FRACTION * free_bytes))
        self._slab_limit = max(self._get_group_minimum(slab_count), self._default_slab_count)

    def restore_default_limit(self) -> None:
        self._slab_limit = self._default_slab_count

    def grow_pool(self, page_count: int) -> None:
        """Try to reach `page_count` pages. The limit and the free memory of any rank cap them."""
        slab_count = min(self._count_slabs(page_count), self._slab_limit)
        if slab_count <= self._slab_count:
            return
        if self._remaining_skip_count > 0:
            self._remaining_skip_count -= 1
            return
        self._map_slabs(slab_count)
        self._region.unmap_slabs(self._get_group_minimum(self._region.slab_count))
        was_capped = self._is_capped
        self._is_capped = self._slab_count < slab_count
        if self._is_capped:
            self._remaining_skip_count = RETRY_INTERVAL_CALLS
        if self._is_capped and not was_capped:
            logger.info("Free memory caps the KV cache at %d pages.", self.page_count)

    def shrink_pool(self, page_count: int) -> None:
        """Unmap the slabs that the first `page_count` pages do not need, after queued work."""
        self._region.unmap_slabs(max(self._count_slabs(page_count), self._region.min_slab_count))

    def reset_backoff(self) -> None:
        """Let the next call of `grow_pool` try again after a failure."""
        self._is_capped = False
        self._remaining_skip_count = 0

    @property
    def _slab_count(self) -> int:
        return max(self._region.slab_count, self._region.min_slab_count)

    def _count_slabs(self, page_count: int) -> int:
        """The inverse of `_count_pages`, rounded up."""
        slab_count = self._region.layout.count_slabs(page_count)
        return slab_count if page_count <= self._count_pages(slab_count) else slab_count + 1

    def _count_pages(self, slab_count: int) -> int:
        if slab_count == self._default_slab_count:
            return self.default_page_count
        return slab_count * self._region.layout.pages_per_slab - 1  # without the null page

    def _map_slabs(self, slab_count: int) -> None:
        """Map as many of the first `slab_count` slabs as fit on this rank."""
        while self._region.slab_count < slab_count:
            if self._try_map_slab():
                continue
            if self._is_capped:  # Emptying the cache at every retry would stall the device.
                return
            self._virtual_memory.free_cached_memory()  # A trainer may share this process.
            if not self._try_map_slab():
                return

    def _try_map_slab(self) -> bool:
        region = self._region
        slab_count = region.slab_count + 1
        slab_bytes = region.get_size_bytes(slab_count) - region.get_size_bytes(region.slab_count)
        free_bytes = self._virtual_memory.get_free_bytes()
        min_free_bytes = MIN_FREE_BYTES
        if slab_count > self._default_slab_count:  # Less may be free than at `raise_limit`.
            usable_bytes = free_bytes + region.get_size_bytes(region.slab_count)
            spare_bytes = int((1 - MAX_FREE_MEMORY_FRACTION) * usable_bytes)
            min_free_bytes = max(min_free_bytes, self._reserved_bytes, spare_bytes)
        if free_bytes < slab_bytes + min_free_bytes:
            return False
        try:
            region.map_slabs(slab_count)
        except torch.OutOfMemoryError:  # Another process was faster.
            return False
        return True

    def _get_group_minimum(self, slab_count: int) -> int:
        slab_counts: list[int] = self._tp_group.all_gather_object(
            "KV slab count", slab_count, int, reset_timeout=True
        )
        return min(slab_counts)
