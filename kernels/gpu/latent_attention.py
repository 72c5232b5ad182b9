"""The projections around multi-head latent attention.

No sum is split or shared between tokens, and block sizes along K are fixed, so the per-head GEMMs
are batch-invariant.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.norm import normalize_rms
from rollout.kernels.gpu.partial_sums import add_partial_sums, get_split_k_arguments
from rollout.kernels.gpu.rope import get_pair_channels
from rollout.kernels.layer_options import LatentWeights
from rollout.kernels.tables import LayerKV

_BLOCK_K = 64
_ABSORB_BLOCK_N = 128
_EXPAND_BLOCK_N = 64


def store_latent_kv(
    partial_sums: Tensor,
    weights: LatentWeights,
    cos_sin: Tensor,
    slots: Tensor,
    kv: LayerKV,
    query_latents: Tensor,
    batch_invariant: bool = False,
) -> None:
    _, token_count, column_count = partial_sums.shape
    latent_size = len(weights.kv_norm)
    pair_count = cos_sin.shape[1] // 2
    query_latent_size = query_latents.shape[1]
    runtime_split_k, max_split_k = get_split_k_arguments(partial_sums, batch_invariant)
    launch_kernel(
        _store_latent_kv_kernel,
        (token_count,),
        partial_sums,
        weights.kv_norm,
        weights.query_norm,
        cos_sin,
        slots,
        kv.k,
        None if weights.query_norm is None else query_latents,
        weights.eps,
        runtime_split_k,
        MAX_SPLIT_K=max_split_k,
        N=column_count,
        LATENT_SIZE=latent_size,
        QUERY_LATENT_SIZE=query_latent_size,
        PAIR_COUNT=pair_count,
        IS_INTERLEAVED=weights.is_rope_interleaved,
        BLOCK_LATENT=triton.next_power_of_2(latent_size),
        BLOCK_QUERY_LATENT=triton.next_power_of_2(max(query_latent_size, 1)),
        BLOCK_PAIRS=triton.next_power_of_2(pair_count),
    )


def absorb_queries(
    partial_sums: Tensor,
    weights: LatentWeights,
    cos_sin: Tensor,
    queries: Tensor,
    batch_invariant: bool = False,
) -> None:
    _, token_count, column_count = partial_sums.shape
    head_count, nope_size, latent_size = weights.key_up.shape
    pair_count = cos_sin.shape[1] // 2
    block_m = _select_block_m(token_count, batch_invariant)
    runtime_split_k, max_split_k = get_split_k_arguments(partial_sums, batch_invariant)
    launch_kernel(
        _absorb_queries_kernel,
        (triton.cdiv(token_count, block_m), triton.cdiv(latent_size, _ABSORB_BLOCK_N), head_count),
        partial_sums,
        weights.key_up,
        cos_sin,
        queries,
        token_count,
        runtime_split_k,
        MAX_SPLIT_K=max_split_k,
        COLUMN_COUNT=column_count,
        HEAD_COUNT=head_count,
        WEIGHT_HEAD_STRIDE=weights.key_up.stride(0),
        N=latent_size,
        K=nope_size,
        PAIR_COUNT=pair_count,
        IS_INTERLEAVED=weights.is_rope_interleaved,
        QUERY_SCALE=weights.query_scale,
        BLOCK_M=block_m,
        BLOCK_N=_ABSORB_BLOCK_N,
        BLOCK_K=_BLOCK_K,
        BLOCK_PAIRS=triton.next_power_of_2(pair_count),
        num_stages=1,
    )


def expand_values(
    latent_outputs: Tensor, weights: LatentWeights, out: Tensor, batch_invariant: bool = False
) -> None:
    token_count = len(out)
    head_count, value_size, latent_size = weights.value_up.shape
    block_m = _select_block_m(token_count, batch_invariant)
    launch_kernel(
        _expand_values_kernel,
        (triton.cdiv(token_count, block_m), triton.cdiv(value_size, _EXPAND_BLOCK_N), head_count),
        latent_outputs,
        weights.value_up,
        out,
        token_count,
        HEAD_COUNT=head_count,
        WEIGHT_HEAD_STRIDE=weights.value_up.stride(0),
        N=value_size,
        K=latent_size,
        BLOCK_M=block_m,
        BLOCK_N=_EXPAND_BLOCK_N,
        BLOCK_K=_BLOCK_K,
        num_stages=4,
    )


def _select_block_m(token_count: int, batch_invariant: bool) -> int:
    return 16 if token_count <= 128 or batch_invariant else 64


@triton.jit(do_not_specialize=["split_k"])
def _store_latent_kv_kernel(
    partial_sums_ptr: tl.tensor,
    kv_norm_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    query_latents_ptr: tl.tensor,
    eps: float,
    split_k: int | None,
    MAX_SPLIT_K: tl.constexpr,
    N: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    QUERY_LATENT_SIZE: tl.constexpr,
    PAIR_COUNT: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_QUERY_LATENT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    HEAD_SIZE: tl.constexpr = LATENT_SIZE + 2 * PAIR_COUNT
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK_LATENT)
    mask = channels < LATENT_SIZE
    kv_norm = tl.load(kv_norm_ptr + channels, mask=mask)
    wait_for_inputs()
    # With one KV head, a slot is the index of its key.
    key_ptr = keys_ptr + tl.load(slots_ptr + token).to(tl.int64) * HEAD_SIZE
    columns = N - HEAD_SIZE + channels
    latent = add_partial_sums(partial_sums_ptr, columns, mask, split_k, MAX_SPLIT_K, N)
    tl.store(key_ptr + channels, normalize_rms(latent, eps, LATENT_SIZE) * kv_norm, mask=mask)

    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    pair_mask = pairs < PAIR_COUNT
    pair_channels, stride = get_pair_channels(pairs, PAIR_COUNT, PAIR_COUNT, IS_INTERLEAVED)
    pair_columns = N - 2 * PAIR_COUNT + pair_channels
    x1 = add_partial_sums(partial_sums_ptr, pair_columns, pair_mask, split_k, MAX_SPLIT_K, N)
    pair_columns += stride
    x2 = add_partial_sums(partial_sums_ptr, pair_columns, pair_mask, split_k, MAX_SPLIT_K, N)
    cos_ptrs = cos_sin_ptr + token * 2 * PAIR_COUNT + pairs
    rotary_ptrs = key_ptr + LATENT_SIZE + pair_channels
    _store_rotated(rotary_ptrs, stride, x1, x2, cos_ptrs, pair_mask, PAIR_COUNT)

    if query_norm_ptr is not None:
        query_columns = tl.arange(0, BLOCK_QUERY_LATENT)
        query_mask = query_columns < QUERY_LATENT_SIZE
        query_norm = tl.load(query_norm_ptr + query_columns, mask=query_mask)
        query = add_partial_sums(
            partial_sums_ptr, query_columns, query_mask, split_k, MAX_SPLIT_K, N
        )
        query = normalize_rms(query, eps, QUERY_LATENT_SIZE) * query_norm
        query_ptrs = query_latents_ptr + token * QUERY_LATENT_SIZE + query_columns
        tl.store(query_ptrs, query, mask=query_mask)


@triton.jit(do_not_specialize=["M", "split_k"])
def _absorb_queries_kernel(
    partial_sums_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    M: int,
    split_k: int | None,
    MAX_SPLIT_K: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    WEIGHT_HEAD_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIR_COUNT: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Compute a tile of one head. The programs of the first N tile also rotate its RoPE part."""
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    head = tl.program_id(2)
    x_ptrs = partial_sums_ptr + m * COLUMN_COUNT + head * (K + 2 * PAIR_COUNT)
    out_ptrs = queries_ptr + (m * HEAD_COUNT + head) * (N + 2 * PAIR_COUNT)
    split_stride = M * COLUMN_COUNT
    wait_for_inputs()
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k_start in tl.static_range(0, K, BLOCK_K):
        k = k_start + tl.arange(0, BLOCK_K)
        weight_ptrs = weight_ptr + head * WEIGHT_HEAD_STRIDE + k[:, None] * N + n
        weight = tl.load(weight_ptrs, mask=(k[:, None] < K) & (n < N), other=0.0)
        x_mask = (m < M) & (k[None, :] < K)
        x = _add_splits(x_ptrs + k[None, :], x_mask, split_stride, split_k, MAX_SPLIT_K)
        accumulator = tl.dot(x.to(weight.dtype), weight, accumulator, input_precision="ieee")
    tl.store(out_ptrs + n, accumulator * QUERY_SCALE, mask=(m < M) & (n < N))

    if tl.program_id(1) == 0:
        pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
        mask = (m < M) & (pairs < PAIR_COUNT)
        channels, stride = get_pair_channels(pairs, PAIR_COUNT, PAIR_COUNT, IS_INTERLEAVED)
        pair_ptrs = x_ptrs + K + channels
        x1 = _add_splits(pair_ptrs, mask, split_stride, split_k, MAX_SPLIT_K) * QUERY_SCALE
        x2 = _add_splits(pair_ptrs + stride, mask, split_stride, split_k, MAX_SPLIT_K) * QUERY_SCALE
        cos_ptrs = cos_sin_ptr + m * 2 * PAIR_COUNT + pairs
        _store_rotated(out_ptrs + N + channels, stride, x1, x2, cos_ptrs, mask, PAIR_COUNT)


@triton.jit(do_not_specialize=["M"])
def _expand_values_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: int,
    HEAD_COUNT: tl.constexpr,
    WEIGHT_HEAD_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    head = tl.program_id(2)
    vectors = m.to(tl.int64) * HEAD_COUNT + head
    weight_ptrs = weight_ptr + head * WEIGHT_HEAD_STRIDE + n * K
    wait_for_inputs()
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k_start in range(0, K, BLOCK_K):
        k = k_start + tl.arange(0, BLOCK_K)
        weight = tl.load(weight_ptrs + k[:, None], mask=(k[:, None] < K) & (n < N), other=0.0)
        x = tl.load(x_ptr + vectors * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        accumulator = tl.dot(x, weight, accumulator, input_precision="ieee")
    tl.store(out_ptr + vectors * N + n, accumulator, mask=(m < M) & (n < N))


@triton.jit
def _add_splits(
    ptrs: tl.tensor,
    mask: tl.tensor,
    split_stride: int,
    split_k: int | None,
    MAX_SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """Return the GEMM result for a block of several tokens. `ptrs` point into the first split."""
    result = tl.zeros(ptrs.shape, tl.float32)
    for split in tl.static_range(MAX_SPLIT_K):
        split_mask = mask if split_k is None else mask & (split < split_k)
        result += tl.load(ptrs + split * split_stride, mask=split_mask, other=0.0)
    return result


@triton.jit
def _store_rotated(
    ptrs: tl.tensor,
    stride: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    cos_ptrs: tl.tensor,
    mask: tl.tensor,
    PAIR_COUNT: tl.constexpr,
) -> None:
    cos = tl.load(cos_ptrs, mask=mask)
    sin = tl.load(cos_ptrs + PAIR_COUNT, mask=mask)
    tl.store(ptrs, x1 * cos - x2 * sin, mask=mask)
    tl.store(ptrs + stride, x2 * cos + x1 * sin, mask=mask)
