"""Token masks of constrained decoding."""

import torch
from torch import Tensor

from rollout.kernels.grammar import DEAD_GRAMMAR_STATE, NO_GRAMMAR_TABLE, GrammarState
from rollout.kernels.reference.penalties import get_generated_ids
from rollout.kernels.reference.request_state import find_active_tokens
from rollout.kernels.tables import PagedTokenIds, RequestState, TokenBatch


def advance_grammar_states(
    tokens: TokenBatch,
    root_count: int,
    requests: RequestState,
    history: PagedTokenIds,
    grammars: GrammarState,
    vocab_size: int,
) -> None:
    grammars.token_state[: len(tokens.row)] = DEAD_GRAMMAR_STATE
    for token_index in find_active_tokens(tokens):
        row = int(tokens.row[token_index])
        if grammars.table_offset[row] == NO_GRAMMAR_TABLE:
            continue
        consumed_count = max(int(grammars.consumed_length[row] - requests.prompt_length[row]), 0)
        new_ids = get_generated_ids(tokens, token_index, requests, history)[consumed_count:]
        state = int(grammars.row_state[row])
        for token_id in new_ids.tolist():
            if state != DEAD_GRAMMAR_STATE:
                state = int(_get_next_states(grammars, row, state, vocab_size)[token_id])
        grammars.token_state[token_index] = state
        if token_index < root_count:
            grammars.row_state[row] = state
            grammars.consumed_length[row] = tokens.kv_index[token_index] + 1


def apply_grammar_masks(logits: Tensor, tokens: TokenBatch, grammars: GrammarState) -> None:
    token_count, vocab_size = logits.shape
    for token_index, state in enumerate(grammars.token_state[:token_count].tolist()):
        if state != DEAD_GRAMMAR_STATE:
            next_states = _get_next_states(
                grammars, int(tokens.row[token_index]), state, vocab_size
            )
            logits[token_index].masked_fill_(next_states == DEAD_GRAMMAR_STATE, -torch.inf)


def apply_token_bitmasks(logits: Tensor, token_indices: Tensor, bitmasks: Tensor) -> None:
    ids = torch.arange(logits.shape[1], device="cpu")
    is_masked = (bitmasks[:, ids // 32] >> (ids % 32)) & 1 == 0
    logits[token_indices] = logits[token_indices].masked_fill(is_masked, -torch.inf)


def _get_next_states(grammars: GrammarState, row: int, state: int, vocab_size: int) -> Tensor:
    """Return the state that follows `state` for each token id."""
    table = grammars.tables[int(grammars.table_offset[row]) :]
    transitions = table[vocab_size + state * int(grammars.class_count[row]) :]
    return transitions[table[:vocab_size].long()]
