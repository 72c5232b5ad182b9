"""The QK norm, RoPE and the KV cache write."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import tuning
from rollout.kernels.gpu.fp8 import scale_to_fp8_range
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.norm import load_norm_weight
from rollout.kernels.gpu.partial_sums import add_partial_sums, get_split_k_arguments, load_bias
from rollout.kernels.layer_options import (
    DEFAULT_QK_OPTIONS,
    QKOptions,
)
from rollout.kernels.tables import LayerKV


def compute_qk_mean_squares(
    partial_sums: Tensor,
    bias: Tensor | None,
    query_size: int,
    scale: float,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    block_size = triton.next_power_of_2(query_size)
    runtime_split_k, max_split_k = get_split_k_arguments(partial_sums, batch_invariant)
    launch_kernel(
        _qk_mean_squares_kernel,
        (len(out), 2),
        partial_sums,
        bias,
        out,
        scale,
        runtime_split_k,
        MAX_SPLIT_K=max_split_k,
        QUERY_SIZE=query_size,
        KEY_SIZE=(partial_sums.shape[2] - query_size) // 2,
        BLOCK_SIZE=block_size,
        num_warps=min(max(block_size // 256, 1), 16),
    )


def compute_rope_cos_sin(positions: Tensor, inv_freq: Tensor, scale: float, out: Tensor) -> None:
    launch_kernel(
        _rope_cos_sin_kernel,
        (len(out),),
        positions,
        inv_freq,
        out,
        scale,
        PAIR_COUNT=len(inv_freq),
        BLOCK_PAIRS=triton.next_power_of_2(len(inv_freq)),
    )


def apply_rope_and_store_kv(
    partial_sums: Tensor,
    bias: Tensor | None,
    qk_norm_weights: Tensor | None,
    eps: float,
    cos_sin: Tensor | None,
    slots: Tensor,
    kv: LayerKV,
    queries: Tensor,
    options: QKOptions = DEFAULT_QK_OPTIONS,
    batch_invariant: bool = False,
) -> None:
    token_count, head_count, head_size = queries.shape
    _, kv_head_count, page_size, _ = kv.k.shape
    qkv_head_count = head_count + 2 * kv_head_count
    block_heads = tuning.select_rope_block_heads(
        token_count, qkv_head_count, head_size, batch_invariant
    )
    runtime_split_k, max_split_k = get_split_k_arguments(partial_sums, batch_invariant)
    launch_kernel(
        _rope_and_store_kv_kernel,
        (token_count, triton.cdiv(qkv_head_count, block_heads)),
        partial_sums,
        bias,
        qk_norm_weights,
        options.mean_squares,
        cos_sin,
        slots,
        kv,
        queries,
        options.output_gates,
        eps,
        runtime_split_k,
        MAX_SPLIT_K=max_split_k,
        HEAD_COUNT=head_count,
        KV_HEAD_COUNT=kv_head_count,
        PAGE_SIZE=page_size,
        PAIR_COUNT=head_size // 2,
        ROTARY_PAIR_COUNT=(head_size if cos_sin is None else cos_sin.shape[1]) // 2,
        IS_INTERLEAVED=options.is_rope_interleaved,
        NORM_WEIGHT_OFFSET=options.norm_weight_offset,
        QUERY_SCALE=options.query_scale,
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=triton.next_power_of_2(head_size // 2),
        num_warps=2,
    )


@triton.jit(do_not_specialize=["split_k"])
def _qk_mean_squares_kernel(
    partial_sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: float,
    split_k: int | None,
    MAX_SPLIT_K: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Program (token, 0) reduces the token's queries, and program (token, 1) its keys."""
    N: tl.constexpr = QUERY_SIZE + 2 * KEY_SIZE
    size = tl.where(tl.program_id(1) == 0, QUERY_SIZE, KEY_SIZE)
    indices = tl.arange(0, BLOCK_SIZE)
    mask = indices < size
    columns = tl.program_id(1) * QUERY_SIZE + indices
    bias = load_bias(bias_ptr, columns, mask)
    wait_for_inputs()
    x = add_partial_sums(partial_sums_ptr, columns, mask, split_k, MAX_SPLIT_K, N) + bias
    tl.store(out_ptr + tl.program_id(0) * 2 + tl.program_id(1), tl.sum(x * x) / size * scale)


@triton.jit
def _rope_cos_sin_kernel(
    positions_ptr: tl.tensor,
    inv_freq_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: float,
    PAIR_COUNT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    pairs = tl.arange(0, BLOCK_PAIRS)
    mask = pairs < PAIR_COUNT
    wait_for_inputs()
    position = tl.load(positions_ptr + token).to(tl.float32)
    angles = position * tl.load(inv_freq_ptr + pairs, mask=mask)
    tl.store(out_ptr + token * 2 * PAIR_COUNT + pairs, tl.cos(angles) * scale, mask=mask)
    tl.store(out_ptr + (token * 2 + 1) * PAIR_COUNT + pairs, tl.sin(angles) * scale, mask=mask)


@triton.jit(do_not_specialize=["split_k"])
def _rope_and_store_kv_kernel(
    partial_sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    qk_norm_weights_ptr: tl.tensor,
    mean_squares_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    kv: LayerKV,
    queries_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    eps: float,
    split_k: int | None,
    MAX_SPLIT_K: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAIR_COUNT: tl.constexpr,
    ROTARY_PAIR_COUNT: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    NORM_WEIGHT_OFFSET: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Process BLOCK_HEADS of one token's query, key and value heads.

    Each head is held as x1 and x2: the first and the second channel of each of its RoPE pairs.
    """
    QKV_HEAD_COUNT: tl.constexpr = HEAD_COUNT + 2 * KV_HEAD_COUNT
    GATE_HEAD_COUNT: tl.constexpr = 0 if gates_ptr is None else HEAD_COUNT
    N: tl.constexpr = (QKV_HEAD_COUNT + GATE_HEAD_COUNT) * 2 * PAIR_COUNT
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    head_mask = heads < QKV_HEAD_COUNT
    mask = head_mask & (pairs < PAIR_COUNT)
    is_query = heads < HEAD_COUNT
    is_value = heads >= HEAD_COUNT + KV_HEAD_COUNT
    slot = tl.load(slots_ptr + token).to(tl.int64)
    channels, stride = get_pair_channels(pairs, PAIR_COUNT, ROTARY_PAIR_COUNT, IS_INTERLEAVED)
    columns = heads * 2 * PAIR_COUNT + channels
    if gates_ptr is not None:
        columns += tl.minimum(heads, HEAD_COUNT) * 2 * PAIR_COUNT
    bias1 = load_bias(bias_ptr, columns, mask)
    bias2 = load_bias(bias_ptr, columns + stride, mask)
    if qk_norm_weights_ptr is not None:
        if mean_squares_ptr is None:
            norm_ptrs = qk_norm_weights_ptr + tl.where(is_query, 0, 2 * PAIR_COUNT) + channels
            norm_mask = mask
        else:
            norm_ptrs = qk_norm_weights_ptr + columns
            norm_mask = mask & ~is_value
        norm_weight1 = load_norm_weight(norm_ptrs, norm_mask, NORM_WEIGHT_OFFSET)
        norm_weight2 = load_norm_weight(norm_ptrs + stride, norm_mask, NORM_WEIGHT_OFFSET)
    min_scale = None
    if kv.min_scales is not None:
        scale_ptrs = kv.min_scales + (heads - HEAD_COUNT) % KV_HEAD_COUNT * 2 + is_value
        min_scale = tl.load(scale_ptrs, mask=~is_query & head_mask, other=0.0)
    # The early launch lets the attention kernel start its page table lookups.
    wait_for_inputs(EARLY_LAUNCH=True)
    if cos_sin_ptr is not None:
        cos_ptrs = cos_sin_ptr + token * 2 * ROTARY_PAIR_COUNT + pairs
        cos = tl.load(cos_ptrs, mask=pairs < ROTARY_PAIR_COUNT, other=1.0)
        sin = tl.load(cos_ptrs + ROTARY_PAIR_COUNT, mask=pairs < ROTARY_PAIR_COUNT, other=0.0)
    x1 = add_partial_sums(partial_sums_ptr, columns, mask, split_k, MAX_SPLIT_K, N)
    x1 += bias1
    x2 = add_partial_sums(partial_sums_ptr, columns + stride, mask, split_k, MAX_SPLIT_K, N)
    x2 += bias2

    page_heads = slot // PAGE_SIZE * KV_HEAD_COUNT + (heads - HEAD_COUNT) % KV_HEAD_COUNT
    kv_offsets = (page_heads * PAGE_SIZE + slot % PAGE_SIZE) * 2 * PAIR_COUNT
    if kv.amax is None:
        _store_pairs(kv.v + kv_offsets + channels, x1, x2, mask & is_value, stride)
    value1 = x1
    value2 = x2
    if qk_norm_weights_ptr is not None:
        if mean_squares_ptr is None:
            mean_square = tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * PAIR_COUNT)
        else:
            mean_square = tl.load(mean_squares_ptr + token * 2 + tl.where(is_query, 0, 1))
        inverse_rms = tl.rsqrt(mean_square + eps)
        x1 *= inverse_rms * norm_weight1
        x2 *= inverse_rms * norm_weight2
    if cos_sin_ptr is not None:
        rotated1 = x1 * cos - x2 * sin
        x2 = x2 * cos + x1 * sin
        x1 = rotated1
    query_ptrs = queries_ptr + (token * HEAD_COUNT + heads) * 2 * PAIR_COUNT + channels
    _store_pairs(query_ptrs, x1 * QUERY_SCALE, x2 * QUERY_SCALE, mask & is_query, stride)
    if gates_ptr is not None:
        gate_channels = tl.arange(0, 2 * BLOCK_PAIRS)[None, :]
        gate_mask = is_query & (gate_channels < 2 * PAIR_COUNT)
        gate_columns = (2 * heads + 1) * 2 * PAIR_COUNT + gate_channels
        gates = add_partial_sums(partial_sums_ptr, gate_columns, gate_mask, split_k, MAX_SPLIT_K, N)
        gates += load_bias(bias_ptr, gate_columns, gate_mask)
        gate_ptrs = gates_ptr + (token * HEAD_COUNT + heads) * 2 * PAIR_COUNT + gate_channels
        tl.store(gate_ptrs, gates, mask=gate_mask)

    if kv.amax is not None:
        if kv.first_centered_pair is not None and bias_ptr is not None:
            # Subtract the key bias, as `_subtract_key_bias` in the reference explains.
            bias_scale = tl.where(
                pairs >= kv.first_centered_pair,
                1.0 if cos_sin_ptr is None else tl.sqrt(cos * cos + sin * sin),
                0.0,
            )
            x1 -= bias1 * bias_scale
            x2 -= bias2 * bias_scale
        x1 = tl.where(is_value, value1, x1)
        x2 = tl.where(is_value, value2, x2)
        KV_DTYPE: tl.constexpr = kv.k.dtype.element_ty  # type: ignore[attr-defined]
        x1, x2, amax = scale_to_fp8_range(x1, x2, mask, min_scale, KV_DTYPE)
        amax_ptrs = kv.amax + kv_offsets // PAIR_COUNT + is_value
        tl.store(amax_ptrs, amax, mask=~is_query & head_mask)
        _store_pairs(kv.v + kv_offsets + channels, x1, x2, mask & is_value, stride)
    _store_pairs(kv.k + kv_offsets + channels, x1, x2, mask & ~is_query & ~is_value, stride)


@triton.jit
def get_pair_channels(
    pairs: tl.tensor,
    PAIR_COUNT: tl.constexpr,
    ROTARY_PAIR_COUNT: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first channel of each pair, and the stride from it to the second channel.

    The channels that RoPE does not rotate form the pairs from ROTARY_PAIR_COUNT on.
    """
    if IS_INTERLEAVED:
        channels = 2 * pairs
        stride = tl.full((1, 1), 1, tl.int32)
    elif ROTARY_PAIR_COUNT == PAIR_COUNT:
        channels = pairs
        stride = tl.full((1, 1), PAIR_COUNT, tl.int32)
    else:
        is_rotated = pairs < ROTARY_PAIR_COUNT
        channels = pairs + tl.where(is_rotated, 0, ROTARY_PAIR_COUNT)
        stride = tl.where(is_rotated, ROTARY_PAIR_COUNT, PAIR_COUNT - ROTARY_PAIR_COUNT)
    return channels, stride


@triton.jit
def _store_pairs(
    ptrs: tl.tensor, x1: tl.tensor, x2: tl.tensor, mask: tl.tensor, stride: tl.tensor
) -> None:
    tl.store(ptrs, x1, mask=mask)
    tl.store(ptrs + stride, x2, mask=mask)
