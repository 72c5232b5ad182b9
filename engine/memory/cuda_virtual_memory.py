"""The GPU's `VirtualMemory`: the engine's only calls of the CUDA driver's memory API."""

from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from rollout.engine.memory.region import get_free_bytes


class CudaVirtualMemory:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = device.index
        self._access = driver.CUmemAccessDesc()
        self._access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._access.location.id = device.index
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.total_bytes: int = torch.cuda.mem_get_info(device)[1]
        option = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        [granularity] = self._call(driver.cuMemGetAllocationGranularity, self._properties, option)
        self.granularity = int(granularity)

    def reserve_addresses(self, size_bytes: int) -> int:
        [address] = self._call(driver.cuMemAddressReserve, size_bytes, self.granularity, 0, 0)
        return int(address)

    def free_addresses(self, address: int, size_bytes: int) -> None:
        self._call(driver.cuMemAddressFree, address, size_bytes)

    def map_memory(self, address: int, size_bytes: int) -> None:
        [handle] = self._call(driver.cuMemCreate, size_bytes, self._properties, 0)
        try:
            self._call(driver.cuMemMap, address, size_bytes, 0, handle, 0)
            try:
                self._call(driver.cuMemSetAccess, address, size_bytes, [self._access], 1)
            except BaseException:
                self._call(driver.cuMemUnmap, address, size_bytes)
                raise
        finally:
            # The mapping holds its own reference, so `cuMemUnmap` frees the memory.
            self._call(driver.cuMemRelease, handle)

    def unmap_memory(self, address: int, size_bytes: int) -> None:
        torch.cuda.synchronize(self.device)  # `cuMemUnmap` does not wait for running kernels.
        self._call(driver.cuMemUnmap, address, size_bytes)

    def get_free_bytes(self) -> int:
        return get_free_bytes(self.device)

    def get_cached_bytes(self) -> int:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        # The inactive parts of a segment cannot be freed while another part is allocated.
        reserved, active, fragmented = (
            stats[name]["all"]["current"]
            for name in ("reserved_bytes", "active_bytes", "inactive_split_bytes")
        )
        return int(reserved - active - fragmented)

    def free_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    def _call(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> list[Any]:
        """Return the outputs of a driver function, or raise for its status."""
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().query()  # Binds the CUDA context to a new thread.
            status, *outputs = function(*arguments)
        if status == driver.CUresult.CUDA_SUCCESS:
            return outputs
        message = f"{function.__name__} failed on {self.device} with {status.name}"
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(message)
        raise RuntimeError(message)
