"""Paged attention over a list of work items.

One kernel serves prefill tiles, shared prefixes (cascade attention) and single rows. It reads the
sequence lengths from the device, so the same work items serve several decode steps.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.attention_common import (
    is_self_or_ancestor,
    look_up_kv_vectors,
    wait_for_queries,
)
from rollout.kernels.gpu.attention_merge import merge_splits, merge_splits_in_order
from rollout.kernels.gpu.constants import CAUSAL_ANCESTOR_MASK, NO_SPLIT, WORK_ITEM_FIELD_COUNT
from rollout.kernels.gpu.fast_math import LOG2_E
from rollout.kernels.gpu.fp8 import MAX_KV_AMAX, get_fp8_max, unpack_fp8_to_fp16
from rollout.kernels.gpu.launch import get_current_profile, launch_kernel
from rollout.kernels.gpu.softmax_state import (
    EMPTY_ROW_MAX,
    is_segment_boundary,
    merge_states,
    normalize_accumulator,
    sum_in_fixed_point,
)
from rollout.kernels.tables import AttentionMetadata, LayerKV, SplitKVOutputs, TokenBatch
from rollout.kernels.tuning import (
    TILE_ATTENTION_CONFIG,
    AttentionConfig,
    select_latent_attention_config,
    select_max_attention_block_m,
    select_max_latent_block_m,
    select_row_attention_config,
)


def get_max_tile_tokens(gqa_group_size: int, is_prefill: bool) -> int:
    return max(TILE_ATTENTION_CONFIG.block_m // gqa_group_size, 1)


def run_paged_attention(
    queries: Tensor,
    kv: LayerKV,
    page_table: Tensor,
    tokens: TokenBatch,
    metadata: AttentionMetadata,
    sliding_window: int,
    out: Tensor,
    batch_invariant: bool = False,
    tuned_row_config: AttentionConfig | None = None,
) -> None:
    token_count, head_count, head_size = queries.shape
    _, kv_head_count, page_size, value_size = kv.v.shape
    is_fp8 = kv.amax is not None
    is_latent = value_size < head_size
    batch_size = token_count // metadata.node_count
    queries_per_row = metadata.node_count * head_count // kv_head_count
    split_outputs = metadata.split_outputs
    score_scale = head_size**-0.5 * math.log2(math.e)
    if is_fp8:
        score_scale /= torch.finfo(kv.k.dtype).max

    def launch_items(work_items: Tensor, config: AttentionConfig, overlaps_previous: bool) -> None:
        block_d = max(triton.next_power_of_2(value_size), 32 if is_fp8 else 16)
        head_bytes = block_d * queries.element_size()
        query_row_count = max(config.block_m, queries_per_row)
        max_block_m = select_max_attention_block_m(head_bytes, get_current_profile())
        if is_latent:
            max_block_m = min(max_block_m, select_max_latent_block_m(queries.element_size()))
        block_m = min(triton.next_power_of_2(query_row_count), max_block_m)
        query_block_count = triton.cdiv(query_row_count, block_m)
        if is_latent:
            config = select_latent_attention_config(block_m, queries.element_size())
        elif head_bytes > 256 and config is not tuned_row_config:
            # Larger tiles would not fit in shared memory.
            config = config._replace(block_n=32, num_stages=2)
        if is_fp8 and block_m >= 64:
            # ptxas 12.8 leaves a descriptor uninitialized if the two FP8 value matmuls span four
            # warps and have fewer than 64 columns.
            block_d = max(block_d, 128)
        launch_kernel(
            _paged_attention_kernel,
            (len(work_items) * kv_head_count, query_block_count),
            queries,
            # The kernel does not read these fields, so it must not specialize on them.
            kv._replace(first_centered_pair=None, min_scales=None, page_table=None, slots=None),
            page_table,
            tokens,
            work_items,
            split_outputs,
            out,
            page_table.stride(0),
            0 if split_outputs is None else split_outputs.lse.shape[1],
            metadata.node_count,
            batch_size,
            metadata.first_kv_index,
            BATCH_INVARIANT=batch_invariant,
            OVERLAPS_PREVIOUS=overlaps_previous,
            HAS_QUERY_BLOCKS=query_block_count > 1,
            SCORE_SCALE=score_scale,
            SLIDING_WINDOW=sliding_window,
            GQA_GROUP_SIZE=head_count // kv_head_count,
            KV_HEAD_COUNT=kv_head_count,
            HEAD_SIZE=value_size,
            ROTARY_SIZE=head_size - value_size,
            PAGE_SIZE=page_size,
            BLOCK_M=block_m,
            BLOCK_N=config.block_n,
            BLOCK_D=block_d,
            BLOCK_ROTARY=max(triton.next_power_of_2(head_size - value_size), 16),
            num_stages=config.num_stages,
            num_warps=config.num_warps,
            enable_fp_fusion=not batch_invariant,
        )

    has_tile_items = len(metadata.tile_items) > 0
    if has_tile_items:
        launch_items(metadata.tile_items, TILE_ATTENTION_CONFIG, overlaps_previous=False)
    if metadata.row_items is not None:
        row_config = tuned_row_config or select_row_attention_config(
            batch_size, queries_per_row, head_size, is_fp8, batch_invariant
        )
        launch_items(metadata.row_items, row_config, overlaps_previous=has_tile_items)
    if split_outputs is None:
        return
    if batch_invariant:
        merge_splits_in_order(split_outputs, out)
    else:
        merge_splits(split_outputs, out)


@triton.jit(
    do_not_specialize=[
        "page_table_stride",
        "max_split_count",
        "node_count",
        "batch_size",
        "first_kv_index",
    ]
)
def _paged_attention_kernel(
    queries_ptr: tl.tensor,
    kv: LayerKV,
    page_table_ptr: tl.tensor,
    tokens: TokenBatch,
    work_items_ptr: tl.tensor,
    split_outputs: SplitKVOutputs,
    out_ptr: tl.tensor,
    page_table_stride: int,
    max_split_count: int,
    node_count: int,
    batch_size: int,
    first_kv_index: int,
    BATCH_INVARIANT: tl.constexpr,
    OVERLAPS_PREVIOUS: tl.constexpr,
    HAS_QUERY_BLOCKS: tl.constexpr,
    SCORE_SCALE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    GQA_GROUP_SIZE: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
) -> None:
    """Compute one work item for one KV head. A query row is one query head of one token.

    In latent attention, queries and keys have ROTARY_SIZE channels after the first HEAD_SIZE, which
    are also the value.
    """
    KEY_SIZE: tl.constexpr = HEAD_SIZE + ROTARY_SIZE
    # The two preceding kernels write only the queries and the new KV, so everything else is read
    # before the wait.
    item_ptr = work_items_ptr + tl.program_id(0) // KV_HEAD_COUNT * WORK_ITEM_FIELD_COUNT
    kv_head = tl.program_id(0) % KV_HEAD_COUNT
    first_entry = tl.load(item_ptr)
    entry_count = tl.load(item_ptr + 1)
    row = tl.load(item_ptr + 2)
    kv_start = tl.maximum(tl.load(item_ptr + 3), first_kv_index)
    kv_end = tl.load(item_ptr + 4)
    split = tl.load(item_ptr + 5)
    if entry_count == 0:
        wait_for_queries(OVERLAPS_PREVIOUS)
        return

    pages_ptr = page_table_ptr + row * page_table_stride
    m = tl.arange(0, BLOCK_M)
    if HAS_QUERY_BLOCKS:
        m += tl.program_id(1) * BLOCK_M
    token_in_item = m // GQA_GROUP_SIZE
    token = token_in_item % node_count * batch_size + first_entry + token_in_item // node_count
    head = kv_head * GQA_GROUP_SIZE + m % GQA_GROUP_SIZE
    m_mask = m < entry_count * node_count * GQA_GROUP_SIZE
    channels = tl.arange(0, BLOCK_D)[None, :]
    channel_mask = channels < HEAD_SIZE
    kv_index = tl.load(tokens.kv_index + token, mask=m_mask, other=-1)
    ancestor_mask = tl.load(tokens.ancestor_mask + token, mask=m_mask, other=0)
    kv_end = tl.minimum(kv_end, tl.max(kv_index) + 1)
    # Every token that is not padding attends to all keys before `mask_start`.
    is_padding = kv_index < 0
    visible_end = tl.where(ancestor_mask == CAUSAL_ANCESTOR_MASK, kv_index + 1, kv_index - 30)
    mask_start = tl.min(tl.where(is_padding, kv_end, tl.minimum(kv_end, visible_end)))
    if SLIDING_WINDOW:
        window_start = tl.load(tokens.position + token, mask=m_mask, other=0) - SLIDING_WINDOW + 1
        kv_start = tl.maximum(kv_start, tl.min(tl.where(is_padding, kv_end, window_start)))
        first_kv_index = kv_start  # The pages of earlier keys may have been freed.
        mask_start = 0
    if BATCH_INVARIANT:
        kv_start = kv_start // BLOCK_N * BLOCK_N

    # Pages are looked up one block ahead. A lookup in the same iteration as its loads would take
    # one of the pipeline stages from K and V.
    kv_vectors = look_up_kv_vectors(
        pages_ptr, kv_start, kv_end, kv_head, KV_HEAD_COUNT, PAGE_SIZE, BLOCK_N
    )
    wait_for_queries(OVERLAPS_PREVIOUS)

    query_vectors = token.to(tl.int64) * KV_HEAD_COUNT * GQA_GROUP_SIZE + head
    query_ptrs = queries_ptr + query_vectors[:, None] * KEY_SIZE
    query_mask = m_mask[:, None] & channel_mask
    q = tl.load(query_ptrs + channels, mask=query_mask, other=0.0, cache_modifier=".cg")
    if ROTARY_SIZE:
        rotary_channels = HEAD_SIZE + tl.arange(0, BLOCK_ROTARY)[None, :]
        rotary_mask = m_mask[:, None] & (rotary_channels < KEY_SIZE)
        rotary_q = tl.load(query_ptrs + rotary_channels, rotary_mask, 0.0, cache_modifier=".cg")
    row_max = tl.full((BLOCK_M,), EMPTY_ROW_MAX, tl.float32)
    sum_exp = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    IS_FP8: tl.constexpr = kv.amax is not None
    # FP8 scales the scores before the exponent. With the scale fused into it, the largest weight
    # could exceed 1, and its product with the value's amax could overflow fp16.
    EXPONENT_SCALE: tl.constexpr = 1.0 if IS_FP8 else SCORE_SCALE
    if IS_FP8:
        # The matmuls use fp16, the only type that FP8 converts to in one instruction. Values are
        # loaded as pairs of channels, so even and odd channels have separate accumulators.
        KV_DTYPE: tl.constexpr = kv.k.dtype.element_ty  # type: ignore[attr-defined]
        q = tl.clamp(q.to(tl.float32), -MAX_KV_AMAX, MAX_KV_AMAX, tl.PropagateNan.ALL)
        q = q.to(tl.float16)
        pairs = tl.arange(0, BLOCK_D // 2)[None, :]
        even_accumulator = tl.zeros((BLOCK_M, BLOCK_D // 2), tl.float32)
        odd_accumulator = tl.zeros_like(even_accumulator)
    # Batch-invariant only: the merged state of the completed segments.
    merged_max = row_max
    merged_sum_exp = sum_exp
    merged_accumulator = accumulator
    if kv.sinks is not None:
        # The sink is the initial state of a token's first item, so the merge counts it once.
        has_sink = (split == NO_SPLIT) | (split == 0)
        sink_max = tl.where(has_sink, tl.load(kv.sinks + head).to(tl.float32) * LOG2_E, row_max)
        sink_sum_exp = tl.where(has_sink, 1.0, sum_exp)
        if BATCH_INVARIANT:
            merged_max = sink_max
            merged_sum_exp = sink_sum_exp
        else:
            row_max = sink_max
            sum_exp = sink_sum_exp

    for block_start in range(kv_start, kv_end, BLOCK_N):
        key_indices = block_start + tl.arange(0, BLOCK_N)
        key_mask = key_indices < kv_end
        if BATCH_INVARIANT:
            key_mask &= key_indices >= first_kv_index
        vectors = kv_vectors.to(tl.int64)[:, None]
        kv_offsets = vectors * KEY_SIZE + channels
        k = tl.load(kv.k + kv_offsets, mask=key_mask[:, None] & channel_mask, other=0.0)
        if IS_FP8:
            v_ptrs = kv.v.to(tl.pointer_type(tl.uint16)) + vectors * (HEAD_SIZE // 2) + pairs
            v = tl.load(v_ptrs, mask=key_mask[:, None] & (pairs < HEAD_SIZE // 2), other=0)
            amax_ptrs = kv.amax + vectors * 2 + tl.arange(0, 2)[None, :]
            k_amax, v_amax = tl.load(amax_ptrs, mask=key_mask[:, None], other=0.0).split()
        elif ROTARY_SIZE:
            v = k
            rotary_key_mask = key_mask[:, None] & (rotary_channels < KEY_SIZE)
            rotary_k = tl.load(kv.k + vectors * KEY_SIZE + rotary_channels, rotary_key_mask, 0.0)
        else:
            v = tl.load(kv.v + kv_offsets, mask=key_mask[:, None] & channel_mask, other=0.0)
        kv_vectors = look_up_kv_vectors(
            pages_ptr, block_start + BLOCK_N, kv_end, kv_head, KV_HEAD_COUNT, PAGE_SIZE, BLOCK_N
        )
        scores = None
        if ROTARY_SIZE:
            # With 8 warps, both warp groups compute all of the first matmul, so keep it small.
            scores = tl.dot(rotary_q, rotary_k.T, input_precision="ieee")
        scores = tl.dot(q, k.to(q.dtype).T, scores, input_precision="ieee")
        if IS_FP8:
            scores *= (k_amax * SCORE_SCALE)[None, :]

        # Do not move this branch to the end of the loop. There, Triton lets it read the
        # accumulator while the tensor cores are still writing it.
        if BATCH_INVARIANT and (block_start > kv_start) & is_segment_boundary(block_start):
            merged_max, merged_sum_exp, merged_accumulator = merge_states(
                merged_max, merged_sum_exp, merged_accumulator, row_max, sum_exp, accumulator
            )
            row_max = tl.full(row_max.shape, EMPTY_ROW_MAX, tl.float32)
            sum_exp = tl.zeros_like(sum_exp)
            accumulator = tl.zeros_like(accumulator)

        needs_mask = block_start + BLOCK_N > mask_start
        if BATCH_INVARIANT:
            needs_mask |= block_start < first_kv_index
        if needs_mask:
            attention_mask = key_mask[None, :] & is_self_or_ancestor(
                kv_index[:, None], ancestor_mask[:, None], key_indices[None, :]
            )
            if SLIDING_WINDOW:
                attention_mask &= key_indices[None, :] >= window_start[:, None]
            scores = tl.where(attention_mask, scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1) * EXPONENT_SCALE)
        if BATCH_INVARIANT:
            weights = tl.exp2(tl.fma(scores, SCORE_SCALE, -new_max[:, None]))
            rescale = tl.exp2(row_max - new_max)
            sum_exp = tl.fma(sum_exp, rescale, sum_in_fixed_point(weights))
        else:
            weights = tl.exp2(scores * EXPONENT_SCALE - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            sum_exp = sum_exp * rescale + tl.sum(weights, 1)
        if IS_FP8:
            scaled_weights = (weights * v_amax[None, :]).to(tl.float16)
            even_v = unpack_fp8_to_fp16(v, 0, KV_DTYPE)
            even_accumulator = tl.dot(scaled_weights, even_v, even_accumulator * rescale[:, None])
            odd_v = unpack_fp8_to_fp16(v, 1, KV_DTYPE)
            odd_accumulator = tl.dot(scaled_weights, odd_v, odd_accumulator * rescale[:, None])
        else:
            accumulator = tl.dot(
                weights.to(v.dtype), v, accumulator * rescale[:, None], input_precision="ieee"
            )
        row_max = new_max

    if IS_FP8:
        accumulator = tl.interleave(even_accumulator, odd_accumulator) * (1 / get_fp8_max(KV_DTYPE))
    if BATCH_INVARIANT:
        # A split stores its state unnormalized, so that the merge repeats this exact arithmetic.
        row_max, sum_exp, accumulator = merge_states(
            merged_max, merged_sum_exp, merged_accumulator, row_max, sum_exp, accumulator
        )
    else:
        accumulator = normalize_accumulator(sum_exp, accumulator)
    if split == NO_SPLIT:
        tl.store(
            out_ptr + query_vectors[:, None] * HEAD_SIZE + channels,
            normalize_accumulator(sum_exp, accumulator) if BATCH_INVARIANT else accumulator,
            mask=query_mask,
        )
    elif split_outputs is not None:
        index = (token * max_split_count + split) * KV_HEAD_COUNT * GQA_GROUP_SIZE + head
        output_ptrs = split_outputs.outputs + index[:, None] * HEAD_SIZE + channels
        tl.store(output_ptrs, accumulator, mask=query_mask)
        if BATCH_INVARIANT:
            tl.store(split_outputs.lse + 2 * index, row_max, mask=m_mask)
            tl.store(split_outputs.lse + 2 * index + 1, sum_exp, mask=m_mask)
        else:
            tl.store(split_outputs.lse + index, row_max + tl.log2(sum_exp), mask=m_mask)
