"""The configurations of the FP8 GEMMs, fitted on an H100."""

import math

from torch import Tensor

from rollout.kernels.fp8 import SCALE_BLOCK_SIZE
from rollout.kernels.tuning import (
    MAX_SPLIT_K,
    DeviceProfile,
    GemmConfig,
    count_tiles,
    find_largest_divisor,
    look_up_config,
)

# The tables below map an upper bound on M to a configuration.
_FP8_CONFIGS = {
    16: GemmConfig(block_m=16, block_n=64, block_k=256, num_stages=6),
    32: GemmConfig(block_m=32, block_n=64, block_k=256, num_stages=6),
    64: GemmConfig(block_m=64, block_n=64, block_k=256, num_stages=6),
    512: GemmConfig(block_m=128, block_n=128, block_k=128, num_stages=6, num_warps=8),
    math.inf: GemmConfig(block_m=128, block_n=256, block_k=128, num_stages=4, num_warps=8),
}
_FP8_SWIGLU_CONFIGS = {
    16: GemmConfig(block_m=16, block_n=32, block_k=256, num_stages=3),
    32: GemmConfig(block_m=32, block_n=32, block_k=128, num_stages=5),
    64: GemmConfig(block_m=64, block_n=64, block_k=128, num_stages=4),
    math.inf: GemmConfig(block_m=128, block_n=128, block_k=128, num_stages=4, num_warps=8),
}
# About the number of weight bytes that can be loaded while the preceding small kernel runs.
_FP8_PREFETCH_BYTES = 4 << 20
# Above this M, writing the result takes long enough that bf16 is noticeably faster than fp32.
FP8_MAX_FP32_OUTPUT_M = 512


def select_fp8_config(
    M: int, weight: Tensor, profile: DeviceProfile, is_swiglu: bool, has_block_scales: bool = False
) -> GemmConfig:
    weight_row_count, K = weight.shape
    config = look_up_config(_FP8_SWIGLU_CONFIGS if is_swiglu else _FP8_CONFIGS, M)
    if has_block_scales:
        config = adapt_config_to_block_scales(config, is_swiglu)
    split_k = 1
    if not is_swiglu and K % config.block_k == 0:
        # Split K, in whole blocks, until every SM has a tile.
        max_split_k = min(profile.sm_count // count_tiles(M, weight_row_count, config), MAX_SPLIT_K)
        split_k = find_largest_divisor(K // config.block_k, max_split_k)
    prefetch_k = 0
    if config.block_m >= M and K % 16 == 0:
        cache_line_count = math.ceil(_FP8_PREFETCH_BYTES / (weight_row_count * split_k * 128))
        prefetch_k = min(cache_line_count * 128, K // split_k)
    return config._replace(split_k=split_k, prefetch_k=prefetch_k)


def adapt_config_to_block_scales(config: GemmConfig, is_swiglu: bool) -> GemmConfig:
    """Each iteration covers one scale block, and its product needs a second accumulator."""
    block_n = min(config.block_n, 64 if is_swiglu else 128)
    return config._replace(
        block_n=block_n,
        block_k=SCALE_BLOCK_SIZE,
        num_warps=8 if config.block_m >= 128 else config.num_warps,
    )
