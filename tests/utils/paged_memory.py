"""Small slabs and a device with a memory limit, for CPU engines that map KV on demand."""

import itertools

import torch

from rollout.engine import cache_sizing, components
from rollout.engine.kv_cache import pool_sizer
from rollout.engine.memory import slab_layout
from rollout.engine.memory.virtual_memory import HostVirtualMemory
from tests.utils.stepping import get_core


class LimitedVirtualMemory(HostVirtualMemory):
    """Counts mappings against `total_bytes`, and enforces the CUDA driver's rules for them."""

    def __init__(self, total_bytes):
        super().__init__()
        self.total_bytes = total_bytes
        self.foreign_bytes = 0  # Another process holds them.
        self.cached_bytes = 0  # A trainer's caching allocator holds them.
        self.unreported_bytes = 0  # Another process takes them after `get_free_bytes`.
        self.peak_bytes = 0
        self.mappings = {}
        self.reservations = {}

    @property
    def mapped_bytes(self):
        return sum(self.mappings.values())

    def reserve_addresses(self, size_bytes):
        address = super().reserve_addresses(size_bytes)
        self.reservations[address] = size_bytes
        return address

    def free_addresses(self, address, size_bytes):
        assert not self.mappings
        assert self.reservations.pop(address) == size_bytes
        super().free_addresses(address, size_bytes)

    def map_memory(self, address, size_bytes):
        [(reserved_start, reserved_bytes)] = self.reservations.items()
        assert reserved_start <= address < address + size_bytes <= reserved_start + reserved_bytes
        assert address % self.granularity == size_bytes % self.granularity == 0
        for start, size in self.mappings.items():
            assert address + size_bytes <= start or start + size <= address
        if size_bytes > self.get_free_bytes() - self.unreported_bytes:
            raise torch.OutOfMemoryError(f"cannot map {size_bytes} bytes")
        super().map_memory(address, size_bytes)
        self.mappings[address] = size_bytes
        self.peak_bytes = max(self.peak_bytes, self.mapped_bytes)

    def unmap_memory(self, address, size_bytes):
        assert self.mappings.pop(address) == size_bytes
        super().unmap_memory(address, size_bytes)

    def get_free_bytes(self):
        return self.total_bytes - self.mapped_bytes - self.foreign_bytes - self.cached_bytes

    def get_cached_bytes(self):
        return self.cached_bytes

    def free_cached_memory(self):
        self.cached_bytes = 0


def limit_cpu_memory(monkeypatch, *, slab_bytes, default_bytes, total_bytes):
    """Give each later engine a `LimitedVirtualMemory`. `default_bytes` sizes its default pool."""
    monkeypatch.setattr(slab_layout, "SLAB_BYTES", slab_bytes)
    monkeypatch.setattr(slab_layout, "TENSOR_PADDING_BYTES", 0)
    monkeypatch.setattr(cache_sizing, "DEFAULT_CPU_KV_BYTES", default_bytes)
    monkeypatch.setattr(components, "GPU_RESERVED_BYTES", 0)
    monkeypatch.setattr(pool_sizer, "MIN_FREE_BYTES", 0)
    monkeypatch.setattr(
        components, "create_virtual_memory", lambda device: LimitedVirtualMemory(total_bytes)
    )


def get_pool_sizer(engine):
    return get_core(engine)._pool_sizer


def get_virtual_memory(engine):
    return get_pool_sizer(engine)._virtual_memory


def call_before_step(monkeypatch, engine, step_index, function):
    """Call `function` once, after the engine has run `step_index` more steps."""
    core = get_core(engine)
    original_step = core.step
    step_indices = itertools.count()

    def step():
        if next(step_indices) == step_index:
            function()
        original_step()

    monkeypatch.setattr(core, "step", step)
