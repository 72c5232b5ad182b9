"""The configurations that `rollout tune` times, most promising first.

Every candidate divides its shape and fits the workspace, at any row count up to the given one.
"""

from itertools import chain, zip_longest

import torch

from rollout.kernels import tuning
from rollout.kernels.tuned_configs import AttentionShape, GemmChoice, GemmShape
from rollout.kernels.tuning import AttentionConfig, DeviceProfile, GemmConfig
from rollout.kernels.workspace import SPLIT_K_WORKSPACE_BYTES

ELEMENT_BYTES = 2  # Only 16-bit dtypes are tuned.
_SMALL_M_BLOCK_SIZES = (16, 32, 64, 128)
# (weight rows of a tile, block_k, num_stages)
_SMALL_M_TILES = ((64, 128, 4), (128, 64, 4), (64, 64, 6), (32, 128, 4))
_MAX_LARGE_M_CANDIDATE_COUNT = 5
# (block_n, num_stages, num_warps)
_ATTENTION_TILES = (
    (64, 3, 4),
    (128, 2, 4),
    (32, 3, 2),
    (64, 2, 4),
    (64, 2, 2),
    (32, 4, 4),
    (32, 3, 1),
    (64, 4, 4),
)
# A program's accumulator has a row for each query. With fewer warps, it would spill registers.
_MAX_QUERIES_PER_WARP = 32


def list_gemm_candidates(shape: GemmShape, M: int, profile: DeviceProfile) -> list[GemmChoice]:
    candidates = [GemmChoice(kernel="cublas")]
    if shape.K % 64 or shape.N % 64:
        return candidates
    small_m_choices = [
        GemmChoice(kernel="small_m", config=config)
        for config in _list_small_m_configs(shape, M, profile)
    ]
    large_m_choices = [
        GemmChoice(kernel="large_m", config=config)
        for config in _list_large_m_configs(shape, M, profile)
    ]
    alternating_choices = chain.from_iterable(zip_longest(small_m_choices, large_m_choices))
    return candidates + [choice for choice in alternating_choices if choice is not None]


def list_attention_candidates(
    shape: AttentionShape, profile: DeviceProfile
) -> list[AttentionConfig]:
    candidates = []
    head_bytes = (1 << (shape.head_size - 1).bit_length()) * ELEMENT_BYTES
    for block_n, num_stages, num_warps in _ATTENTION_TILES:
        # An upper bound, since layers with a window or sinks compile to other kernels than the
        # one that is timed.
        shared_bytes = 2 * (num_stages * block_n + shape.query_count) * head_bytes
        if shared_bytes > profile.shared_memory_bytes:
            continue
        if shape.query_count >= num_warps * _MAX_QUERIES_PER_WARP:
            continue
        candidates.append(
            AttentionConfig(
                block_m=shape.query_count,
                block_n=block_n,
                num_stages=num_stages,
                num_warps=num_warps,
            )
        )
    return candidates


def _list_small_m_configs(shape: GemmShape, M: int, profile: DeviceProfile) -> list[GemmConfig]:
    block_m = next((size for size in _SMALL_M_BLOCK_SIZES if size >= M), None)
    if block_m is None:
        return []
    configs = []
    for weight_row_count, block_k, num_stages in _SMALL_M_TILES:
        block_n = weight_row_count // 2 if shape.is_swiglu else weight_row_count
        if shape.N % block_n or shape.K % block_k:
            continue
        config = GemmConfig(
            block_m=block_m, block_n=block_n, block_k=block_k, num_stages=num_stages
        )
        # Split K until every SM has about two programs.
        max_split_k = 2 * profile.sm_count // (shape.N // block_n)
        split_k = max(
            (size for size in _list_split_sizes(shape, M, config) if size <= max_split_k), default=1
        )
        config = config._replace(
            split_k=split_k, prefetch_k=min(tuning.SWIGLU_PREFETCH_K, shape.K // split_k)
        )
        configs.append(tuning.fit_stages(config, profile, shape.is_swiglu))
    return configs


def _list_large_m_configs(shape: GemmShape, M: int, profile: DeviceProfile) -> list[GemmConfig]:
    if not profile.has_tma or M <= 32:
        return []
    tiles = tuning.SWIGLU_TILE_COSTS if shape.is_swiglu else tuning.LARGE_M_BLOCK_CYCLES
    configs = [
        tile._replace(split_k=split_k)
        for tile in tiles
        for split_k in _list_split_sizes(shape, M, tile)
    ]
    if not shape.is_swiglu:
        configs.sort(key=lambda config: _estimate_cycles(shape, M, config, profile))
    best_configs = configs[:_MAX_LARGE_M_CANDIDATE_COUNT]
    return [tuning.fit_stages(config, profile, shape.is_swiglu) for config in best_configs]


def _estimate_cycles(shape: GemmShape, M: int, config: GemmConfig, profile: DeviceProfile) -> float:
    return tuning.estimate_large_m_cycles(M, shape.N, shape.K, config, profile.sm_count)


def _list_split_sizes(shape: GemmShape, M: int, config: GemmConfig) -> list[int]:
    if shape.is_swiglu:
        return [1]
    partial_sum_bytes = M * shape.N * torch.float32.itemsize
    max_split_k = min(SPLIT_K_WORKSPACE_BYTES // partial_sum_bytes, tuning.MAX_SPLIT_K)
    block_count = shape.K // config.block_k
    return [size for size in range(1, max_split_k + 1) if block_count % size == 0]
