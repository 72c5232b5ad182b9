"""Unmerged LoRA adapters: the shrink kernel computes `x @ a.T`, and an expand kernel applies `b`.

Both follow the base GEMM. A program handles one tile, whose tokens have the same adapter.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import lora
from rollout.kernels.gpu.constants import PADDING_INDEX
from rollout.kernels.gpu.fast_math import apply_activation
from rollout.kernels.gpu.launch import (
    get_current_profile,
    launch_dependents,
    launch_kernel,
    wait_for_inputs,
    wait_for_previous_kernel,
)
from rollout.kernels.layer_options import Activation
from rollout.kernels.lora import LoraBatch, LoraWeights

NO_ADAPTER = tl.constexpr(lora.NO_ADAPTER)
_MAX_SPLIT_K = 8
_MAX_FACTOR_TILE_BYTES = 16 << 10
# Each expand program loads all splits of its tile of `x @ a.T`. More elements spill registers.
_MAX_SHRUNK_ELEMENT_COUNT = 16 << 10


def add_lora_delta(x: Tensor, weights: LoraWeights, batch: LoraBatch, partial_sums: Tensor) -> None:
    tile_count, tile_size = batch.tile_tokens.shape
    _, projection_count, rank, _ = weights.a.shape
    split_k = _run_shrink(x, weights, batch, partial_sums)
    block_n = _select_block_size(weights)
    first_block_count = triton.cdiv(weights.first_output_size, block_n)
    other_block_count = triton.cdiv(weights.other_output_size, block_n)
    launch_kernel(
        _expand_add_kernel,
        (tile_count, first_block_count + (projection_count - 1) * other_block_count),
        weights.b,
        batch,
        partial_sums,
        N=weights.b.shape[1],
        FIRST_SIZE=weights.first_output_size,
        OTHER_SIZE=weights.other_output_size,
        RANK=rank,
        SPLIT_K=split_k,
        BLOCK_M=tile_size,
        BLOCK_N=block_n,
    )


def apply_lora_swiglu(
    x: Tensor,
    weights: LoraWeights,
    batch: LoraBatch,
    partial_sums: Tensor,
    bias: Tensor | None,
    out: Tensor,
    activation: Activation,
) -> None:
    tile_count, tile_size = batch.tile_tokens.shape
    M, N = out.shape
    split_k = _run_shrink(x, weights, batch, partial_sums)
    block_n = _select_block_size(weights)
    launch_kernel(
        _expand_swiglu_kernel,
        (tile_count, triton.cdiv(N, block_n)),
        weights.b,
        batch,
        partial_sums,
        bias,
        out,
        M,
        N=N,
        RANK=weights.b.shape[2],
        SPLIT_K=split_k,
        GEMM_SPLIT_K=len(partial_sums),
        ACTIVATION=activation,
        BLOCK_M=tile_size,
        BLOCK_N=block_n,
        num_warps=4 if tile_size == lora.SMALL_TILE_SIZE else 8,
    )


def _select_block_size(weights: LoraWeights) -> int:
    """Return the extent of a factor's tile in the dimension that is not the rank."""
    return min(_MAX_FACTOR_TILE_BYTES // (weights.b.shape[2] * weights.b.element_size()), 128)


def _run_shrink(x: Tensor, weights: LoraWeights, batch: LoraBatch, partial_sums: Tensor) -> int:
    """Write [projection, split, tile, token, rank] to the workspace, and return the split count."""
    tile_count, tile_size = batch.tile_tokens.shape
    _, projection_count, rank, K = weights.a.shape
    block_k = _select_block_size(weights)
    block_count = triton.cdiv(K, block_k)
    # Split K until every SM has a program. A power of two limits the number of compilations.
    max_split_k = get_current_profile().sm_count // (tile_count * projection_count)
    max_split_k = min(max_split_k, _MAX_SHRUNK_ELEMENT_COUNT // (tile_size * rank))
    max_split_k = max(min(max_split_k, block_count, _MAX_SPLIT_K), 1)
    split_k = 1 << (max_split_k.bit_length() - 1)
    launch_kernel(
        _shrink_kernel,
        (tile_count, split_k, projection_count),
        x,
        weights.a,
        batch,
        K=K,
        X_STRIDE=x.stride(0),
        K_PER_SPLIT=triton.cdiv(block_count, split_k) * block_k,
        RANK=rank,
        # Only a Triton GEMM has fp32 results of 16-bit inputs. It starts the next kernel after `x`
        # is complete, which cuBLAS does not promise.
        OVERLAPS_GEMM=partial_sums.dtype != x.dtype,
        BLOCK_M=tile_size,
        BLOCK_K=block_k,
        num_stages=3,
    )
    return split_k


@triton.jit
def _load_tile(batch: LoraBatch, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the slot, and a column of token indices with its mask. No kernel writes these."""
    tile = tl.program_id(0)
    tokens = tl.load(batch.tile_tokens + tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    slot = tl.load(batch.tile_slots + tile)
    return slot.to(tl.int64), tokens.to(tl.int64), tokens != PADDING_INDEX


@triton.jit
def _get_shrunk_ptrs(
    batch: LoraBatch, part: tl.tensor, RANK: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """`part` numbers the pairs of a projection and a split."""
    rows = (part * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    return batch.workspace + rows[:, None] * RANK + tl.arange(0, RANK)[None, :]


@triton.jit
def _shrink_kernel(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    batch: LoraBatch,
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    RANK: tl.constexpr,
    OVERLAPS_GEMM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    split = tl.program_id(1)
    projection = tl.program_id(2)
    part = projection * tl.num_programs(1) + split
    slot, tokens, token_mask = _load_tile(batch, BLOCK_M)
    if OVERLAPS_GEMM:
        launch_dependents()
    else:
        wait_for_inputs()
    if slot != NO_ADAPTER:
        a_rows = (slot * tl.num_programs(2) + projection) * RANK + tl.arange(0, RANK)
        accumulator = tl.zeros((BLOCK_M, RANK), tl.float32)
        for k_start in range(0, K_PER_SPLIT, BLOCK_K):
            k = split * K_PER_SPLIT + k_start + tl.arange(0, BLOCK_K)[None, :]
            # Without a wait, L1 could still hold an earlier layer's `x`, so bypass it.
            x_ptrs = x_ptr + tokens * X_STRIDE + k
            x = tl.load(x_ptrs, mask=token_mask & (k < K), other=0.0, cache_modifier=".cg")
            a = tl.load(a_ptr + a_rows[:, None] * K + k, mask=k < K, other=0.0)
            accumulator = tl.dot(x, a.T, accumulator, input_precision="ieee")
        tl.store(_get_shrunk_ptrs(batch, part, RANK, BLOCK_M), accumulator, mask=token_mask)
    if OVERLAPS_GEMM:  # noqa: SIM102 - the outer condition is resolved at compile time
        # The expand kernel waits only for this kernel, which must therefore outlast the GEMM.
        if tl.program_id(0) + part == 0:
            wait_for_previous_kernel()


@triton.jit
def _load_factor_b(
    b_ptr: tl.tensor,
    slot: tl.tensor,
    n: tl.tensor,
    n_mask: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Return [RANK, BLOCK_N] for the row `n` of output indices. Without an adapter, it is zero."""
    offsets = (slot * N + n) * RANK + tl.arange(0, RANK)[:, None]
    return tl.load(b_ptr + offsets, mask=n_mask & (slot != NO_ADAPTER), other=0.0)


@triton.jit
def _compute_delta(
    b: tl.tensor,
    batch: LoraBatch,
    projection: tl.tensor,
    token_mask: tl.tensor,
    SPLIT_K: tl.constexpr,
) -> tl.tensor:
    BLOCK_M: tl.constexpr = token_mask.shape[0]
    RANK: tl.constexpr = b.shape[0]
    shrunk = tl.zeros((BLOCK_M, RANK), tl.float32)
    for split in tl.static_range(SPLIT_K):
        shrunk_ptrs = _get_shrunk_ptrs(batch, projection * SPLIT_K + split, RANK, BLOCK_M)
        shrunk += tl.load(shrunk_ptrs, mask=token_mask, other=0.0)
    return tl.dot(shrunk.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _expand_add_kernel(
    b_ptr: tl.tensor,
    batch: LoraBatch,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    FIRST_SIZE: tl.constexpr,
    OTHER_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    # No block spans two projections.
    block = tl.program_id(1)
    projection = tl.zeros((), tl.int32)
    start = block * BLOCK_N
    end = tl.full((), FIRST_SIZE, tl.int32)
    if OTHER_SIZE > 0:  # noqa: SIM102 - the outer condition is resolved at compile time
        if start >= FIRST_SIZE:
            other_block = block - tl.cdiv(FIRST_SIZE, BLOCK_N)
            projection = 1 + other_block // tl.cdiv(OTHER_SIZE, BLOCK_N)
            end = FIRST_SIZE + projection * OTHER_SIZE
            start = end - OTHER_SIZE + other_block % tl.cdiv(OTHER_SIZE, BLOCK_N) * BLOCK_N
    n = start + tl.arange(0, BLOCK_N)[None, :]
    slot, tokens, token_mask = _load_tile(batch, BLOCK_M)
    b = _load_factor_b(b_ptr, slot, n, n < end, N, RANK)
    wait_for_inputs()
    if slot != NO_ADAPTER:
        out_ptrs = out_ptr + tokens * N + n
        mask = token_mask & (n < end)
        base = tl.load(out_ptrs, mask=mask).to(tl.float32)
        delta = _compute_delta(b, batch, projection, token_mask, SPLIT_K)
        tl.store(out_ptrs, base + delta, mask=mask)


@triton.jit(do_not_specialize=["M"])
def _expand_swiglu_kernel(
    b_ptr: tl.tensor,
    batch: LoraBatch,
    partial_sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: int,
    N: tl.constexpr,
    RANK: tl.constexpr,
    SPLIT_K: tl.constexpr,
    GEMM_SPLIT_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    slot, tokens, token_mask = _load_tile(batch, BLOCK_M)
    gate_b = _load_factor_b(b_ptr, slot, n, n < N, 2 * N, RANK)
    up_b = _load_factor_b(b_ptr, slot, N + n, n < N, 2 * N, RANK)
    is_unused = tl.load(batch.tile_tokens + tl.program_id(0) * BLOCK_M) == PADDING_INDEX
    wait_for_inputs()
    if is_unused:
        return
    # The shrink kernel writes nothing for the base model's tokens, whose delta is zero.
    adapter_mask = token_mask & (slot != NO_ADAPTER)
    gate = _compute_delta(gate_b, batch, 0, adapter_mask, SPLIT_K)
    up = _compute_delta(up_b, batch, 1, adapter_mask, SPLIT_K)
    mask = token_mask & (n < N)
    for split in tl.static_range(GEMM_SPLIT_K):
        gate_ptrs = partial_sums_ptr + (split * M + tokens) * (2 * N) + n
        gate += tl.load(gate_ptrs, mask=mask, other=0.0)
        up += tl.load(gate_ptrs + N, mask=mask, other=0.0)
    if bias_ptr is not None:
        gate += tl.load(bias_ptr + n, mask=n < N, other=0.0)
        up += tl.load(bias_ptr + N + n, mask=n < N, other=0.0)
    tl.store(out_ptr + tokens * N + n, apply_activation(gate, ACTIVATION) * up, mask=mask)
