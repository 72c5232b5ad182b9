"""Kernel configurations that were measured on one GPU, which override the rules in `tuning`."""

from dataclasses import dataclass
from typing import Literal

import torch

from rollout.kernels.tuning import AttentionConfig, GemmConfig

MIN_QUERY_COUNT = 16  # The smallest tile of the attention kernel.


@dataclass(frozen=True, kw_only=True)
class GemmShape:
    """A GEMM with a weight of [N, K], or of [2 * N, K] with `is_swiglu`."""

    dtype: str
    N: int
    K: int
    is_swiglu: bool


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """Decode attention over each row's own KV."""

    dtype: str
    kv_head_count: int
    head_size: int
    query_count: int  # For each KV head and row, padded by `pad_query_count`.


@dataclass(frozen=True, kw_only=True)
class GemmChoice:
    kernel: Literal["cublas", "small_m", "large_m"]
    config: GemmConfig | None = None  # None for cuBLAS.


@dataclass(frozen=True, kw_only=True)
class GemmEntry:
    """The choice for a GEMM of `min_row_count` to `max_row_count` tokens, inclusive."""

    shape: GemmShape
    min_row_count: int
    max_row_count: int
    choice: GemmChoice


@dataclass(frozen=True, kw_only=True)
class AttentionEntry:
    """The choice for a batch of `min_row_count` to `max_row_count` requests, inclusive."""

    shape: AttentionShape
    min_row_count: int
    max_row_count: int
    choice: AttentionConfig


TunedEntry = GemmEntry | AttentionEntry


@dataclass(frozen=True, kw_only=True)
class TunedConfigs:
    """It has entries only where a candidate was faster than the rules' choice."""

    gemms: tuple[GemmEntry, ...] = ()
    attention: tuple[AttentionEntry, ...] = ()

    @property
    def entries(self) -> list[TunedEntry]:
        return [*self.gemms, *self.attention]


NO_TUNED_CONFIGS = TunedConfigs()


def collect_entries(entries: list[TunedEntry]) -> TunedConfigs:
    return TunedConfigs(
        gemms=tuple(entry for entry in entries if isinstance(entry, GemmEntry)),
        attention=tuple(entry for entry in entries if isinstance(entry, AttentionEntry)),
    )


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pad_query_count(query_count: int) -> int:
    """Round up to a power of two, like the attention kernel's tile."""
    return max(1 << (query_count - 1).bit_length(), MIN_QUERY_COUNT)
