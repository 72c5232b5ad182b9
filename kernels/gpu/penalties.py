"""Logit bias, repetition penalties and the minimum length.

The kernel touches only the affected logits. It reads the generated tokens from the paged history
in every step, so it keeps no token counts between steps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.attention_common import is_self_or_ancestor
from rollout.kernels.gpu.constants import PADDING_INDEX
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.request_state import load_history_ids
from rollout.kernels.tables import PagedTokenIds, RequestState, TokenBatch
from rollout.kernels.workspace import view_workspace


def apply_penalties_and_bias(
    logits: Tensor,
    tokens: TokenBatch,
    requests: RequestState,
    history: PagedTokenIds,
    workspace: Tensor,
) -> None:
    token_count, vocab_size = logits.shape
    bitmap_word_count = triton.cdiv(vocab_size, 32)
    launch_kernel(
        _penalties_kernel,
        (token_count,),
        logits,
        tokens,
        requests,
        history,
        view_workspace(workspace, torch.int32, token_count, bitmap_word_count),
        history.page_table.stride(0),
        LOGITS_STRIDE=logits.stride(0),
        BITMAP_WORD_COUNT=bitmap_word_count,
        PAGE_SIZE=history.token_ids.shape[1],
        MAX_BIAS_COUNT=requests.bias_ids.shape[1],
        MAX_STOP_ID_COUNT=requests.stop_ids.shape[1],
        BLOCK_SIZE=512,
    )


@triton.jit(do_not_specialize=["page_table_stride"])
def _penalties_kernel(
    all_logits_ptr: tl.tensor,
    tokens: TokenBatch,
    requests: RequestState,
    history: PagedTokenIds,
    all_bitmaps_ptr: tl.tensor,
    page_table_stride: int,
    LOGITS_STRIDE: tl.constexpr,
    BITMAP_WORD_COUNT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    MAX_BIAS_COUNT: tl.constexpr,
    MAX_STOP_ID_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    wait_for_inputs()
    row = tl.load(tokens.row + token)
    if row == PADDING_INDEX:
        return
    logits_ptr = all_logits_ptr + token.to(tl.int64) * LOGITS_STRIDE
    lanes = tl.arange(0, BLOCK_SIZE)
    bias_count = tl.load(requests.bias_count + row)
    repetition_penalty = tl.load(requests.repetition_penalty + row)
    presence_penalty = tl.load(requests.presence_penalty + row)
    frequency_penalty = tl.load(requests.frequency_penalty + row)
    is_below_min_length = tl.load(tokens.position + token) + 1 < tl.load(requests.min_length + row)

    for start in range(0, bias_count, BLOCK_SIZE):
        bias_offsets = row * MAX_BIAS_COUNT + start + lanes
        bias_mask = start + lanes < bias_count
        logit_ptrs = logits_ptr + tl.load(requests.bias_ids + bias_offsets, mask=bias_mask, other=0)
        biased_logits = tl.load(logit_ptrs, mask=bias_mask)
        biased_logits += tl.load(requests.bias_values + bias_offsets, mask=bias_mask)
        tl.store(logit_ptrs, biased_logits, mask=bias_mask)

    if (repetition_penalty != 1) | (presence_penalty != 0) | (frequency_penalty != 0):
        bitmap_ptr = all_bitmaps_ptr + token * BITMAP_WORD_COUNT
        for start in range(0, BITMAP_WORD_COUNT, BLOCK_SIZE):
            tl.store(bitmap_ptr + start + lanes, 0, mask=start + lanes < BITMAP_WORD_COUNT)
        pages_ptr = history.page_table + row * page_table_stride
        kv_index = tl.load(tokens.kv_index + token)
        ancestor_mask = tl.load(tokens.ancestor_mask + token)
        prompt_length = tl.load(requests.prompt_length + row)
        tl.debug_barrier()
        for start in range(prompt_length, kv_index + 1, BLOCK_SIZE):
            ids, mask = _load_ancestor_ids(
                history.token_ids, pages_ptr, kv_index, ancestor_mask, start + lanes, PAGE_SIZE
            )
            # The repetition and presence penalties apply once for each id: at the occurrence
            # that sets the id's bit.
            bits = 1 << (ids % 32)
            old_words = tl.atomic_or(bitmap_ptr + ids // 32, bits, mask=mask, sem="relaxed")
            is_first = mask & (old_words & bits == 0)
            logits = tl.load(logits_ptr + ids, mask=is_first, other=0.0)
            logits = tl.where(logits > 0, logits / repetition_penalty, logits * repetition_penalty)
            tl.store(logits_ptr + ids, logits - presence_penalty, mask=is_first)
        tl.debug_barrier()
        if frequency_penalty != 0:
            for start in range(prompt_length, kv_index + 1, BLOCK_SIZE):
                ids, mask = _load_ancestor_ids(
                    history.token_ids, pages_ptr, kv_index, ancestor_mask, start + lanes, PAGE_SIZE
                )
                tl.atomic_add(logits_ptr + ids, -frequency_penalty, mask=mask, sem="relaxed")

    if is_below_min_length:
        tl.debug_barrier()
        stop_id_ptrs = requests.stop_ids + row * MAX_STOP_ID_COUNT + tl.arange(0, MAX_STOP_ID_COUNT)
        stop_ids = tl.load(stop_id_ptrs)
        tl.store(logits_ptr + stop_ids, -float("inf"), mask=stop_ids >= 0)


@triton.jit
def _load_ancestor_ids(
    token_ids_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    kv_index: tl.tensor,
    ancestor_mask: tl.tensor,
    indices: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the ids at `indices`, and a mask of the token at `kv_index` and its ancestors."""
    mask = is_self_or_ancestor(kv_index, ancestor_mask, indices)
    return load_history_ids(token_ids_ptr, pages_ptr, indices, mask, PAGE_SIZE), mask
