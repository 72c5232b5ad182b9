"""Token masks of constrained decoding.

A row's automaton catches up with its paged history at the start of sampling. Acceptance and
preemption therefore need no code for grammars.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import grammar
from rollout.kernels.gpu.attention_common import is_self_or_ancestor
from rollout.kernels.gpu.constants import PADDING_INDEX
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.request_state import load_history_ids
from rollout.kernels.grammar import GrammarState
from rollout.kernels.tables import PagedTokenIds, RequestState, TokenBatch

DEAD_GRAMMAR_STATE = tl.constexpr(grammar.DEAD_GRAMMAR_STATE)
NO_GRAMMAR_TABLE = tl.constexpr(grammar.NO_GRAMMAR_TABLE)
_CHUNK_SIZE = 4096


def advance_grammar_states(
    tokens: TokenBatch,
    root_count: int,
    requests: RequestState,
    history: PagedTokenIds,
    grammars: GrammarState,
    vocab_size: int,
) -> None:
    # The draft tokens start from the states that the roots store, so they need a second launch.
    for first_token, end_token in ((0, root_count), (root_count, len(tokens.row))):
        if end_token > first_token:
            launch_kernel(
                _advance_states_kernel,
                (end_token - first_token,),
                tokens,
                requests,
                history,
                grammars,
                first_token,
                history.page_table.stride(0),
                VOCAB_SIZE=vocab_size,
                PAGE_SIZE=history.token_ids.shape[1],
                num_warps=1,
            )


def apply_grammar_masks(logits: Tensor, tokens: TokenBatch, grammars: GrammarState) -> None:
    token_count, vocab_size = logits.shape
    launch_kernel(
        _grammar_mask_kernel,
        (triton.cdiv(vocab_size, _CHUNK_SIZE), token_count),
        logits,
        tokens,
        grammars,
        LOGITS_STRIDE=logits.stride(0),
        VOCAB_SIZE=vocab_size,
        CHUNK_SIZE=_CHUNK_SIZE,
    )


def apply_token_bitmasks(logits: Tensor, token_indices: Tensor, bitmasks: Tensor) -> None:
    vocab_size = logits.shape[1]
    launch_kernel(
        _bitmask_kernel,
        (triton.cdiv(vocab_size, _CHUNK_SIZE), len(token_indices)),
        logits,
        token_indices,
        bitmasks,
        LOGITS_STRIDE=logits.stride(0),
        BITMASK_STRIDE=bitmasks.stride(0),
        VOCAB_SIZE=vocab_size,
        CHUNK_SIZE=_CHUNK_SIZE,
    )


@triton.jit(do_not_specialize=["first_token", "page_table_stride"])
def _advance_states_kernel(
    tokens: TokenBatch,
    requests: RequestState,
    history: PagedTokenIds,
    grammars: GrammarState,
    first_token: int,
    page_table_stride: int,
    VOCAB_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    token = first_token + tl.program_id(0)
    wait_for_inputs()
    row = tl.load(tokens.row + token)
    offset = tl.load(grammars.table_offset + row, mask=row != PADDING_INDEX, other=NO_GRAMMAR_TABLE)
    state = tl.full((), DEAD_GRAMMAR_STATE, tl.int32)
    if offset != NO_GRAMMAR_TABLE:
        table_ptr = grammars.tables + offset
        pages_ptr = history.page_table + row * page_table_stride
        class_count = tl.load(grammars.class_count + row)
        kv_index = tl.load(tokens.kv_index + token)
        ancestor_mask = tl.load(tokens.ancestor_mask + token)
        consumed_length = tl.load(grammars.consumed_length + row)
        start = tl.maximum(consumed_length, tl.load(requests.prompt_length + row))
        state = tl.load(grammars.row_state + row)
        for index in range(start, kv_index + 1):
            if (state != DEAD_GRAMMAR_STATE) & is_self_or_ancestor(kv_index, ancestor_mask, index):
                token_id = load_history_ids(history.token_ids, pages_ptr, index, True, PAGE_SIZE)
                token_class = tl.load(table_ptr + token_id).to(tl.int32)
                transition_ptr = table_ptr + VOCAB_SIZE + state * class_count + token_class
                state = tl.load(transition_ptr).to(tl.int32)
        if first_token == 0:
            tl.store(grammars.row_state + row, state)
            tl.store(grammars.consumed_length + row, kv_index + 1)
    tl.store(grammars.token_state + token, state)


@triton.jit
def _grammar_mask_kernel(
    logits_ptr: tl.tensor,
    tokens: TokenBatch,
    grammars: GrammarState,
    LOGITS_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(1)
    wait_for_inputs()
    state = tl.load(grammars.token_state + token)
    if state == DEAD_GRAMMAR_STATE:
        return
    row = tl.load(tokens.row + token)
    table_ptr = grammars.tables + tl.load(grammars.table_offset + row)
    transitions_ptr = table_ptr + VOCAB_SIZE + state * tl.load(grammars.class_count + row)
    ids = tl.program_id(0) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    id_mask = ids < VOCAB_SIZE
    token_classes = tl.load(table_ptr + ids, mask=id_mask, other=0).to(tl.int32)
    is_masked = tl.load(transitions_ptr + token_classes) == DEAD_GRAMMAR_STATE
    logit_ptrs = logits_ptr + token.to(tl.int64) * LOGITS_STRIDE + ids
    tl.store(logit_ptrs, -float("inf"), mask=id_mask & is_masked)


@triton.jit
def _bitmask_kernel(
    logits_ptr: tl.tensor,
    token_indices_ptr: tl.tensor,
    bitmasks_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    BITMASK_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(1)
    wait_for_inputs()
    token = tl.load(token_indices_ptr + index)
    ids = tl.program_id(0) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    words = tl.load(bitmasks_ptr + index * BITMASK_STRIDE + ids // 32, ids < VOCAB_SIZE, other=-1)
    is_masked = (words >> (ids % 32)) & 1 == 0
    logit_ptrs = logits_ptr + token.to(tl.int64) * LOGITS_STRIDE + ids
    tl.store(logit_ptrs, -float("inf"), mask=is_masked)
