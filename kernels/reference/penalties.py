"""Logit bias, repetition penalties and the minimum length."""

import torch
from torch import Tensor

from rollout.kernels.reference.attention import is_self_or_ancestor
from rollout.kernels.tables import PADDING_INDEX, PagedTokenIds, RequestState, TokenBatch


def apply_penalties_and_bias(
    logits: Tensor,
    tokens: TokenBatch,
    requests: RequestState,
    history: PagedTokenIds,
    workspace: Tensor,
) -> None:
    has_penalty_or_bias = (
        (requests.repetition_penalty != 1)
        | (requests.presence_penalty != 0)
        | (requests.frequency_penalty != 0)
        | (requests.bias_count > 0)
    )
    is_below_min_length = tokens.position + 1 < requests.min_length[tokens.row]
    needs_update = has_penalty_or_bias[tokens.row] | is_below_min_length
    needs_update &= tokens.row != PADDING_INDEX
    for token_index in needs_update.nonzero()[:, 0].tolist():
        token_logits = logits[token_index]
        row = int(tokens.row[token_index])
        bias_count = int(requests.bias_count[row])
        token_logits[requests.bias_ids[row, :bias_count]] += requests.bias_values[row, :bias_count]

        generated_ids = get_generated_ids(tokens, token_index, requests, history)
        ids, counts = generated_ids.unique(return_counts=True)
        values = token_logits[ids]
        repetition_penalty = requests.repetition_penalty[row]
        values = torch.where(values > 0, values / repetition_penalty, values * repetition_penalty)
        values = values - requests.presence_penalty[row]
        token_logits[ids] = values - counts * requests.frequency_penalty[row]

        if is_below_min_length[token_index]:
            stop_ids = requests.stop_ids[row]
            token_logits[stop_ids[stop_ids >= 0]] = -torch.inf


def get_generated_ids(
    tokens: TokenBatch, token_index: int, requests: RequestState, history: PagedTokenIds
) -> Tensor:
    """Return the ids of a token and its ancestors, without the prompt."""
    row = int(tokens.row[token_index])
    kv_index = tokens.kv_index[token_index]
    page_size = history.token_ids.shape[1]
    indices = torch.arange(int(kv_index) + 1, device="cpu")[int(requests.prompt_length[row]) :]
    indices = indices[is_self_or_ancestor(kv_index, tokens.ancestor_mask[token_index], indices)]
    pages = history.page_table[row, indices // page_size]
    return history.token_ids[pages, indices % page_size]
