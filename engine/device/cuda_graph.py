"""Captures and replays CUDA graphs."""

import gc
from collections.abc import Callable, Hashable
from typing import Any

import torch

from rollout.engine.device.stream import DeviceStream


class CudaGraphCache:
    """Captures one graph for each key, on first use. On the CPU, every step runs eagerly."""

    def __init__(self, stream: DeviceStream) -> None:
        self._stream = stream
        self._is_enabled = stream.device.type == "cuda"
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._shared_pool: Any = None

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    @property
    def graph_keys(self) -> list[Hashable]:
        return list(self._graphs)

    def share_memory_pool(self) -> None:
        """Let later graphs reuse each other's memory, for a model that allocates temporary tensors.

        Those must not outlive their step. A graph with `allocates_memory` keeps its own pool.
        """
        if self._is_enabled:
            self._shared_pool = torch.cuda.graph_pool_handle()

    def run_step(
        self, key: Hashable, step: Callable[[], object], allocates_memory: bool = False
    ) -> None:
        """Execute `step` once, by replaying the graph of `key` if there is one.

        Call this inside `DeviceStream.activate`. `step` must launch the same kernels on the same
        addresses for equal keys. If it allocates tensors, set `allocates_memory`: the graph keeps
        that memory until it is discarded.
        """
        graph = self._graphs.get(key)
        if graph is not None:
            graph.replay()
            return
        step()  # Compiles the kernels, and keeps the GPU busy during the capture.
        if self._is_enabled:
            if allocates_memory:
                # During a capture, torch cannot reclaim the blocks that it has cached.
                torch.cuda.empty_cache()
            self._graphs[key] = _capture_graph(
                step, None if allocates_memory else self._shared_pool
            )

    def discard_graph(self, key: Hashable) -> None:
        self._graphs.pop(key, None)
        # Destroying a graph frees the cuBLAS workspaces of the stream that it was captured on.
        self._stream.restore_blas_workspaces()

    def clear(self) -> None:
        self._graphs.clear()


def _capture_graph(step: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` is avoided because it synchronizes the device and empties the allocator
    # caches that a trainer in this process relies on.
    graph = torch.cuda.CUDAGraph()
    was_gc_enabled = gc.isenabled()
    gc.disable()  # Destroying another graph during a capture is a CUDA error.
    try:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    finally:
        if was_gc_enabled:
            gc.enable()
    return graph
