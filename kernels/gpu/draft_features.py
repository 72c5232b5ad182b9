"""Saves the target model's hidden states as training data for the draft model."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.tables import DraftFeatures, SamplerOutput, TokenBatch


def select_recorded_tokens(
    tokens: TokenBatch, sampled: SamplerOutput, ranges: Tensor, capacity: int, copies: Tensor
) -> None:
    launch_kernel(
        _select_recorded_tokens_kernel,
        (len(copies),),
        tokens,
        sampled.accepted_slot,
        ranges,
        copies,
        CAPACITY=capacity,
        num_warps=1,
    )


def store_draft_features(
    copies: Tensor, embedding_ids: Tensor, source: DraftFeatures, target: DraftFeatures
) -> None:
    launch_kernel(
        _store_features_kernel,
        (len(copies),),
        copies,
        embedding_ids,
        source,
        target,
        HIDDEN_SIZE=target.embeddings.shape[1],
        AUX_HIDDEN_SIZE=target.aux_hidden_states.shape[1],
        num_warps=4,
    )


@triton.jit
def _select_recorded_tokens_kernel(
    tokens: TokenBatch,
    accepted_slots_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    copies_ptr: tl.tensor,
    CAPACITY: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    wait_for_inputs()
    is_accepted = tl.load(accepted_slots_ptr + token) >= 0
    range_ptr = ranges_ptr + 3 * tl.load(tokens.row + token)
    offset = tl.load(tokens.position + token) - tl.load(range_ptr, mask=is_accepted, other=0)
    length = tl.load(range_ptr + 1, mask=is_accepted, other=0)
    slot = tl.load(range_ptr + 2, mask=is_accepted, other=0) + offset
    has_slot = (offset >= 0) & (offset < length)
    has_next_slot = (offset + 1 >= 0) & (offset + 1 < length)
    tl.store(copies_ptr + 3 * token, token)
    tl.store(copies_ptr + 3 * token + 1, tl.where(has_slot, slot % CAPACITY, -1))
    tl.store(copies_ptr + 3 * token + 2, tl.where(has_next_slot, (slot + 1) % CAPACITY, -1))


@triton.jit
def _store_features_kernel(
    copies_ptr: tl.tensor,
    embedding_ids_ptr: tl.tensor,
    source: DraftFeatures,
    target: DraftFeatures,
    HIDDEN_SIZE: tl.constexpr,
    AUX_HIDDEN_SIZE: tl.constexpr,
) -> None:
    copy_ptr = copies_ptr + 3 * tl.program_id(0)
    wait_for_inputs()
    token = tl.load(copy_ptr)
    slot = tl.load(copy_ptr + 1)
    next_slot = tl.load(copy_ptr + 2)
    if slot >= 0:
        tl.store(target.token_ids + slot, tl.load(source.token_ids + token))
        embedding_id = tl.load(embedding_ids_ptr + token)
        _copy_row(source.embeddings, embedding_id, target.embeddings, slot, HIDDEN_SIZE)
        _copy_row(source.final_hidden_states, token, target.final_hidden_states, slot, HIDDEN_SIZE)
    if next_slot >= 0:
        _copy_row(
            source.aux_hidden_states, token, target.aux_hidden_states, next_slot, AUX_HIDDEN_SIZE
        )


@triton.jit
def _copy_row(
    source_ptr: tl.tensor,
    source_row: tl.tensor,
    target_ptr: tl.tensor,
    target_row: tl.tensor,
    ROW_SIZE: tl.constexpr,
) -> None:
    for start in range(0, ROW_SIZE, 2048):
        columns = start + tl.arange(0, 2048)
        mask = columns < ROW_SIZE
        values = tl.load(source_ptr + source_row.to(tl.int64) * ROW_SIZE + columns, mask=mask)
        tl.store(target_ptr + target_row.to(tl.int64) * ROW_SIZE + columns, values, mask=mask)
