"""The device profile and the kernel configurations, with the rules that select among them.

The constants were fitted on an H100, and other GPUs use them with their own SM count and shared
memory. They affect speed only, except where a comment mentions batch invariance. The entries in
`tuned_configs` override them. This module does not import Triton.

A GEMM computes `x @ weight.T`, where `x` is [M, K] and `weight` is [N, K]. The weight of a SwiGLU
GEMM is [2 * N, K], and a tile reads `2 * block_n` of its rows.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.workspace import SPLIT_K_WORKSPACE_BYTES

HOPPER_SHARED_MEMORY_BYTES = 227 << 10


@dataclass(frozen=True)
class DeviceProfile:
    """The properties of a device, and the constants of the engine's cost models."""

    sm_count: int
    capability: tuple[int, int]
    memory_bytes: int
    # Sustained rates and per-layer overheads. They give the speculation controller its initial
    # cost model, which it rescales from measured step times, so mainly their ratios matter.
    bytes_per_second: float
    flops_per_second: float
    layer_seconds: float
    layer_token_seconds: float
    # Up to about this many tokens, the time to read the weights hides a step's arithmetic.
    memory_bound_token_count: int
    # The work to queue in one multi-step decode: a few milliseconds, which hides the host's time.
    multi_step_multiply_adds: float
    # Cascade attention must save this many KV reads for each row. L2 serves a shorter prefix.
    min_cascade_saved_tokens: int
    # The time of the split-KV merge, as the number of keys that one row reads in that time.
    merge_cost_keys: int
    merge_cost_keys_per_token: float
    # While attention is bound by memory bandwidth, the number of keys that one row reads during
    # the kernel is this factor * (the step's key count) / `get_parallel_row_item_count()`.
    bandwidth_bound_item_factor: float

    @property
    def shared_memory_bytes(self) -> int:
        """The limit for one thread block, from the CUDA C++ Programming Guide."""
        if self.capability[0] in (9, 10, 11):
            return HOPPER_SHARED_MEMORY_BYTES
        return (163 if self.capability in ((8, 0), (8, 7)) else 99) << 10

    @property
    def has_tma(self) -> bool:
        """Whether the GPU has the Tensor Memory Accelerator, which the large-M GEMMs load with."""
        return self.capability[0] >= 9

    def get_parallel_row_item_count(self, kv_head_count: int, head_size: int) -> int:
        """Return how many single-row attention work items fill the device."""
        programs_per_sm = 3 if head_size > 64 else 4
        if head_size > 512:  # latent attention
            programs_per_sm = 2
        return max(programs_per_sm * self.sm_count // kv_head_count, 1)

    def get_parallel_tile_item_count(self, kv_head_count: int) -> int:
        """Return how many shared-prefix attention work items fill the device."""
        return max(2 * self.sm_count // kv_head_count, 1)


H100_PROFILE = DeviceProfile(
    sm_count=132,
    capability=(9, 0),
    memory_bytes=80 << 30,
    bytes_per_second=2.8e12,
    flops_per_second=550e12,
    layer_seconds=20e-6,
    layer_token_seconds=40e-9,
    memory_bound_token_count=256,
    multi_step_multiply_adds=1.6e12,
    min_cascade_saved_tokens=256,
    merge_cost_keys=96,
    merge_cost_keys_per_token=0.5,
    bandwidth_bound_item_factor=1.75,
)
CPU_PROFILE = replace(
    H100_PROFILE,
    sm_count=1,
    capability=(0, 0),
    memory_bytes=0,
    multi_step_multiply_adds=0,
    min_cascade_saved_tokens=64,
)


def get_device_profile(device: torch.device) -> DeviceProfile:
    if device.type != "cuda":
        return CPU_PROFILE
    return get_gpu_profile(torch.cuda.current_device() if device.index is None else device.index)


@cache
def get_gpu_profile(device_index: int) -> DeviceProfile:
    properties = torch.cuda.get_device_properties(device_index)
    return replace(
        H100_PROFILE,
        sm_count=properties.multi_processor_count,
        capability=(properties.major, properties.minor),
        # Rounded, so that the ranks of a tensor-parallel group agree on it.
        memory_bytes=round(properties.total_memory / 2**33) << 33,
    )


class AttentionConfig(NamedTuple):
    block_m: int  # query rows: tokens times the GQA group size
    block_n: int  # keys
    num_stages: int
    num_warps: int


TILE_ATTENTION_CONFIG = AttentionConfig(block_m=64, block_n=64, num_stages=3, num_warps=4)
_LARGE_ROW_CONFIG = AttentionConfig(block_m=16, block_n=64, num_stages=2, num_warps=4)
_SMALL_ROW_CONFIG = AttentionConfig(block_m=16, block_n=32, num_stages=3, num_warps=1)
# `block_n` determines the rounding, so all batch-invariant configurations must agree on it.
_BATCH_INVARIANT_SMALL_ROW_CONFIG = _LARGE_ROW_CONFIG._replace(num_warps=2)


def select_row_attention_config(
    batch_size: int, queries_per_row: int, head_size: int, is_fp8: bool, batch_invariant: bool
) -> AttentionConfig:
    """Use large programs for a few rows, and small ones once programs queue for the SMs."""
    # With a larger `head_size`, the accumulator would not fit in a small program's registers.
    fits_small_config = queries_per_row <= _SMALL_ROW_CONFIG.block_m and head_size <= 128
    is_small = fits_small_config and (batch_size > 256 or head_size <= 64)
    if batch_invariant:
        return _BATCH_INVARIANT_SMALL_ROW_CONFIG if is_small else _LARGE_ROW_CONFIG
    config = _SMALL_ROW_CONFIG if is_small else _LARGE_ROW_CONFIG
    # An FP8 key has half the bytes, so more loads must be in flight.
    return config._replace(num_stages=config.num_stages + 1) if is_fp8 else config


def select_max_attention_block_m(head_bytes: int, profile: DeviceProfile) -> int:
    """Return the most query rows of `head_bytes` each that one program may process."""
    if profile.capability[0] == 9:
        # At 256 channels, the accumulator of 128 rows alone would exceed the registers of 4 warps.
        return 256 if head_bytes <= 256 else 64
    return 64 if head_bytes <= 512 else 16  # Ada and consumer Blackwell GPUs have 99 KB.


def select_max_latent_block_m(itemsize: int) -> int:
    """With a latent of 512 channels, more query rows would not fit in registers."""
    return 64 if itemsize == 2 else 16


def select_latent_attention_config(block_m: int, itemsize: int) -> AttentionConfig:
    """`block_n` determines the rounding, so it is fixed for batch invariance."""
    return AttentionConfig(
        block_m=block_m,
        block_n=32,
        num_stages=3 if itemsize == 2 else 2,
        # Triton divides 32 rows among only 2 warps, and further warps repeat their score matmul.
        num_warps=4 if block_m <= 32 else 8,
    )


# Beyond this many programs, the RoPE kernel takes longer to launch than to run.
MAX_ROPE_PROGRAM_COUNT = 1280


def select_rope_block_heads(
    token_count: int, qkv_head_count: int, head_size: int, batch_invariant: bool
) -> int:
    """Return how many heads of one token each program of the RoPE kernel processes."""
    block_heads = 8
    if batch_invariant:
        return block_heads
    while (
        block_heads < min(2048 // head_size, qkv_head_count)
        and token_count * math.ceil(qkv_head_count / block_heads) > MAX_ROPE_PROGRAM_COUNT
    ):
        block_heads *= 2
    return block_heads


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    num_warps: int = 4
    split_k: int = 1  # the number of partial sums that the kernel writes
    prefetch_k: int = 0  # elements of each weight row to prefetch while the previous kernel runs


MAX_SPLIT_K = 5
# A weight up to this size loads quickly, so a prefetch before the input is ready saves time.
_SMALL_WEIGHT_BYTES = 8 << 20
_SMALL_WEIGHT_PREFETCH_K = 256
# A longer prefetch slows down the kernels that are still running.
SWIGLU_PREFETCH_K = 128


def supports_triton_gemms(x: Tensor, profile: DeviceProfile) -> bool:
    """Return whether the GEMMs without TMA apply to `x`. They need Ampere's asynchronous loads."""
    return x.element_size() == 2 and profile.capability[0] >= 8


def prefers_large_m_gemms(x: Tensor, profile: DeviceProfile) -> bool:
    """Return whether the large-M GEMMs may replace cuBLAS without a measurement.

    They gain a few percent at most, by a cost model of Hopper's tensor cores.
    """
    return x.element_size() == 2 and profile.capability[0] == 9


def fit_stages(config: GemmConfig, profile: DeviceProfile, is_swiglu: bool) -> GemmConfig:
    """Reduce `num_stages` until the 16-bit operand tiles fit in shared memory."""
    weight_row_count = 2 * config.block_n if is_swiglu else config.block_n
    stage_bytes = (config.block_m + weight_row_count) * config.block_k * 2
    max_stages = profile.shared_memory_bytes // stage_bytes
    return config._replace(num_stages=min(config.num_stages, max_stages))


def select_split_k(weight: Tensor, profile: DeviceProfile) -> int:
    """Split K until every SM has a tile. For batch invariance, this must not depend on M."""
    N, K = weight.shape
    if N % 64 or K % 64:
        return 1
    max_split_k = min(profile.sm_count // (N // 64), K // 256, MAX_SPLIT_K)
    return find_largest_divisor(K // 64, max_split_k)


def should_use_split_k_gemm(x: Tensor, weight: Tensor, profile: DeviceProfile) -> bool:
    """For a small N, cuBLAS also splits K, but needs another kernel to add the partial sums."""
    if not prefers_large_m_gemms(x, profile):
        return False
    return len(x) <= 128 and select_split_k(weight, profile) >= 3


def select_small_m_config(
    x: Tensor, weight: Tensor, profile: DeviceProfile, is_swiglu: bool
) -> GemmConfig | None:
    """Return None if another kernel is faster, or if the shape does not divide into tiles."""
    M, K = x.shape
    is_small_weight = weight.nbytes <= _SMALL_WEIGHT_BYTES
    max_m = 64 if is_swiglu or is_small_weight else 32
    if not supports_triton_gemms(x, profile) or max_m < M or len(weight) % 64 or K % 64:
        return None

    split_k = 1 if is_swiglu else select_split_k(weight, profile)
    block_m = next(size for size in (16, 32, 64) if size >= M)
    shared_memory_fraction = profile.shared_memory_bytes / HOPPER_SHARED_MEMORY_BYTES
    has_long_blocks = block_m <= 32 and K % (split_k * 128) == 0 and shared_memory_fraction == 1
    block_k = 128 if has_long_blocks else 64
    programs_per_sm = math.ceil(len(weight) // 64 * split_k / profile.sm_count)
    shared_bytes_per_program = int(200_000 * shared_memory_fraction) // min(
        max(programs_per_sm, 2), 3
    )
    stage_bytes = (64 + block_m) * block_k * 2
    min_stages = 2 if has_long_blocks else 3
    num_stages = min(max(shared_bytes_per_program // stage_bytes, min_stages), 8)
    if programs_per_sm == 1 and not (is_small_weight or is_swiglu):
        # Use over half of the shared memory, or two programs can share an SM while another idles.
        num_stages = max(num_stages, 6)

    if is_swiglu:
        prefetch_k = K if weight.nbytes <= 2 * _SMALL_WEIGHT_BYTES else SWIGLU_PREFETCH_K
    else:
        prefetch_k = _SMALL_WEIGHT_PREFETCH_K if is_small_weight else 0
    return GemmConfig(
        block_m=block_m,
        block_n=32 if is_swiglu else 64,
        block_k=block_k,
        num_stages=num_stages,
        split_k=split_k,
        prefetch_k=min(prefetch_k, K // split_k),
    )


# Each configuration, with the cycles that it takes for one block of K.
LARGE_M_BLOCK_CYCLES = {
    GemmConfig(block_m=128, block_n=256, block_k=64, num_stages=4, num_warps=8): 1140,
    GemmConfig(block_m=128, block_n=128, block_k=64, num_stages=6, num_warps=8): 630,
    GemmConfig(block_m=128, block_n=64, block_k=64, num_stages=7, num_warps=8): 470,
    GemmConfig(block_m=64, block_n=128, block_k=64, num_stages=7, num_warps=4): 465,
    GemmConfig(block_m=64, block_n=64, block_k=64, num_stages=8, num_warps=4): 315,
}
# Adding the splits in registers takes a second accumulator, which limits the tile size.
_MAX_IN_REGISTER_TILE_SIZE = 128 * 128


def list_large_m_configs(M: int, N: int, split_k: int) -> list[GemmConfig]:
    """Return the configurations that fit. They add the splits in registers, or write them all."""
    configs = [
        config
        for config in LARGE_M_BLOCK_CYCLES
        if split_k == 1 or config.block_m * config.block_n <= _MAX_IN_REGISTER_TILE_SIZE
    ]
    if split_k > 1 and split_k * M * N * torch.float32.itemsize <= SPLIT_K_WORKSPACE_BYTES:
        configs += [config._replace(split_k=split_k) for config in LARGE_M_BLOCK_CYCLES]
    return configs


@cache
def select_large_m_config(M: int, N: int, K: int, split_k: int, sm_count: int) -> GemmConfig:
    configs = list_large_m_configs(M, N, split_k)
    return min(configs, key=lambda config: estimate_large_m_cycles(M, N, K, config, sm_count))


def estimate_large_m_cycles(M: int, N: int, K: int, config: GemmConfig, sm_count: int) -> float:
    wave_count = math.ceil(count_tiles(M, N, config) * config.split_k / sm_count)
    block_cycles = LARGE_M_BLOCK_CYCLES[config._replace(split_k=1)]
    main_loop_cycles = K / config.split_k / config.block_k * block_cycles
    tile_cycles = main_loop_cycles + config.block_m * config.block_n / 8 + 300
    next_kernel_read_cycles = config.split_k * M * N / (6 * sm_count)
    return wave_count * tile_cycles + next_kernel_read_cycles


# Each configuration, with the time of one tile relative to that of the largest tile.
SWIGLU_TILE_COSTS = {
    GemmConfig(block_m=128, block_n=128, block_k=64, num_stages=4, num_warps=8): 1.0,
    GemmConfig(block_m=128, block_n=64, block_k=64, num_stages=6, num_warps=8): 0.57,
    GemmConfig(block_m=64, block_n=128, block_k=64, num_stages=5, num_warps=4): 0.57,
}


def select_swiglu_config(M: int, N: int, profile: DeviceProfile) -> GemmConfig:
    return min(SWIGLU_TILE_COSTS, key=lambda config: _estimate_swiglu_cost(M, N, config, profile))


def select_swiglu_config_if_faster(x: Tensor, N: int, profile: DeviceProfile) -> GemmConfig | None:
    """Return None if the last wave is so empty that cuBLAS and an activation kernel are faster."""
    M, K = x.shape
    # TMA needs rows that are a multiple of 16 bytes.
    if not prefers_large_m_gemms(x, profile) or K % 8 or N % 8:
        return None
    # The relative cost of the activation kernel and its launch falls as K grows.
    wave_count = max(M, 192) * N / (128 * 128 * profile.sm_count)
    cublas_cost = wave_count * (1.03 + 260 / K) + 700 / K
    config = select_swiglu_config(M, N, profile)
    return config if _estimate_swiglu_cost(M, N, config, profile) < cublas_cost else None


def _estimate_swiglu_cost(M: int, N: int, config: GemmConfig, profile: DeviceProfile) -> float:
    wave_count = math.ceil(count_tiles(M, N, config) / profile.sm_count)
    # Over many waves, L2 bandwidth makes a small tile as slow as the largest.
    return wave_count * (SWIGLU_TILE_COSTS[config] if wave_count <= 4 else 1)


def count_tiles(M: int, N: int, config: GemmConfig) -> int:
    return math.ceil(M / config.block_m) * math.ceil(N / config.block_n)


def look_up_config(configs: dict[float, GemmConfig], M: float) -> GemmConfig:
    """The keys of `configs` are upper bounds on M."""
    return next(config for max_m, config in configs.items() if max_m >= M)


def find_largest_divisor(value: int, max_divisor: int) -> int:
    divisors = (divisor for divisor in range(2, max_divisor + 1) if value % divisor == 0)
    return max(divisors, default=1)
