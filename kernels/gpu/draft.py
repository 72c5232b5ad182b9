"""Speculative decoding: draft inputs and KV compaction."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.constants import NULL_PAGE
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.norm import load_norm_weight, normalize_rms
from rollout.kernels.layer_options import DEFAULT_DRAFT_INPUT_OPTIONS, DraftInputOptions
from rollout.kernels.tables import SamplerOutput, TokenBatch


def prepare_draft_inputs(
    tokens: TokenBatch,
    embedding: Tensor,
    batch_hidden_states: Tensor,
    page_hidden_states: Tensor,
    norm_weights: Tensor | None,
    eps: float,
    residual: Tensor,
    out: Tensor,
    options: DraftInputOptions = DEFAULT_DRAFT_INPUT_OPTIONS,
) -> None:
    token_count, hidden_size = residual.shape
    launch_kernel(
        _draft_inputs_kernel,
        (token_count,),
        tokens,
        embedding,
        batch_hidden_states,
        page_hidden_states,
        norm_weights,
        residual,
        out,
        eps,
        HIDDEN_SIZE=hidden_size,
        WEIGHT_OFFSET=options.norm_weight_offset,
        EMBEDDING_HALF=1 if options.is_hidden_state_first else 0,
        BLOCK_SIZE=triton.next_power_of_2(hidden_size),
        num_warps=8,
    )


def move_accepted_kv(
    kv: Tensor, tokens: TokenBatch, sampled: SamplerOutput, node_count: int
) -> None:
    plane_count, _, kv_head_count, page_size, head_size = kv.shape
    launch_kernel(
        _move_accepted_kv_kernel,
        (len(tokens.slot) // node_count, plane_count),
        kv,
        tokens,
        sampled,
        node_count,
        kv.stride(0),
        KV_HEAD_COUNT=kv_head_count,
        PAGE_SIZE=page_size,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=triton.next_power_of_2(kv_head_count * head_size),
        num_warps=1,
    )


@triton.jit
def _draft_inputs_kernel(
    tokens: TokenBatch,
    embedding_ptr: tl.tensor,
    batch_hidden_states_ptr: tl.tensor,
    page_hidden_states_ptr: tl.tensor,
    norm_weights_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    HIDDEN_SIZE: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    EMBEDDING_HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_SIZE)
    mask = columns < HIDDEN_SIZE
    wait_for_inputs()
    parent = tl.load(tokens.parent + token).to(tl.int64)
    token_id = tl.load(tokens.token_id + token).to(tl.int64)
    embedding = tl.load(embedding_ptr + token_id * HIDDEN_SIZE + columns, mask=mask, other=0.0)
    # At most one of the next two loads is unmasked.
    state_from_batch = tl.load(
        batch_hidden_states_ptr + parent * HIDDEN_SIZE + columns,
        mask=mask & (parent >= 0),
        other=0.0,
    )
    parent_page = -1 - parent
    state_from_page = tl.load(
        page_hidden_states_ptr + parent_page * HIDDEN_SIZE + columns,
        mask=mask & (parent_page > NULL_PAGE),
        other=0.0,
    )
    parent_state = state_from_batch + state_from_page
    tl.store(residual_ptr + token * HIDDEN_SIZE + columns, parent_state, mask=mask)
    if norm_weights_ptr is not None:
        embedding = normalize_rms(embedding, eps, HIDDEN_SIZE)
        embedding *= load_norm_weight(norm_weights_ptr + columns, mask, WEIGHT_OFFSET)
        parent_state = normalize_rms(parent_state, eps, HIDDEN_SIZE)
        parent_state *= load_norm_weight(
            norm_weights_ptr + HIDDEN_SIZE + columns, mask, WEIGHT_OFFSET
        )
    out_ptrs = out_ptr + token * 2 * HIDDEN_SIZE + columns
    tl.store(out_ptrs + EMBEDDING_HALF * HIDDEN_SIZE, embedding, mask=mask)
    tl.store(out_ptrs + (1 - EMBEDDING_HALF) * HIDDEN_SIZE, parent_state, mask=mask)


@triton.jit(do_not_specialize=["node_count"])
def _move_accepted_kv_kernel(
    kv_ptr: tl.tensor,
    tokens: TokenBatch,
    sampled: SamplerOutput,
    node_count: int,
    plane_stride: int,
    KV_HEAD_COUNT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Move one row's accepted tokens in one plane."""
    lanes = tl.arange(0, BLOCK_SIZE)
    mask = lanes < KV_HEAD_COUNT * HEAD_SIZE
    plane_ptr = kv_ptr + tl.program_id(1).to(tl.int64) * plane_stride
    first_slot_ptrs = plane_ptr + lanes // HEAD_SIZE * PAGE_SIZE * HEAD_SIZE + lanes % HEAD_SIZE
    wait_for_inputs()
    # A node moves only to an earlier slot, so moving them in order overwrites no pending source.
    for node in range(1, node_count):
        token = node * tl.num_programs(0) + tl.program_id(0)
        source_slot = tl.load(tokens.slot + token).to(tl.int64)
        target_slot = tl.load(sampled.accepted_slot + token).to(tl.int64)
        if (target_slot >= 0) & (target_slot != source_slot):
            source_offset = _get_slot_offset(source_slot, KV_HEAD_COUNT, PAGE_SIZE, HEAD_SIZE)
            target_offset = _get_slot_offset(target_slot, KV_HEAD_COUNT, PAGE_SIZE, HEAD_SIZE)
            target_ptrs = first_slot_ptrs + target_offset
            tl.store(target_ptrs, tl.load(first_slot_ptrs + source_offset, mask=mask), mask=mask)
            tl.debug_barrier()


@triton.jit
def _get_slot_offset(
    slot: tl.tensor, KV_HEAD_COUNT: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    return (slot // PAGE_SIZE * KV_HEAD_COUNT * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_SIZE
