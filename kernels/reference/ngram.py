"""Remembers which token followed each recent n-gram, and biases draft logits toward it."""

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.hashing import compute_token_hashes
from rollout.kernels.reference.request_state import find_active_tokens
from rollout.kernels.tables import (
    CAUSAL_ANCESTOR_MASK,
    NGRAM_LENGTHS,
    NGRAM_TAG_BITS,
    NGRAM_TOKEN_ID_BITS,
    NgramState,
    PagedTokenIds,
    RequestState,
    SamplerOutput,
    TokenBatch,
)


def insert_prompt_ngrams(
    rows: Tensor,
    token_count: int,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
) -> None:
    for row in rows.tolist():
        ngrams.prompt_hashes[row] = requests.prefix_hash[row]
        length = int(requests.length[row])
        token_ids = _read_history(history, row, np.arange(length - 1)).tolist()
        token_ids.append(int(requests.last_token_id[row]))
        for next_index in range(max(length - token_count, 1), length):
            _insert_ngrams(row, next_index - 1, token_ids[next_index], requests, history, ngrams)


def insert_accepted_ngrams(
    tokens: TokenBatch,
    sampled: SamplerOutput,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
    candidates: Tensor,
    parent_count: int,
    learning_rate: float,
) -> None:
    for token in (sampled.accepted_slot >= 0).nonzero()[:, 0].tolist():
        next_id = int(sampled.token_id[token])
        row = int(tokens.row[token])
        _insert_ngrams(row, int(tokens.position[token]), next_id, requests, history, ngrams)
        if token < parent_count:
            matches = ngrams.matches[token]
            errors = (matches == next_id).float() - (matches == candidates[token, 0, 0]).float()
            ngrams.biases.add_(errors, alpha=learning_rate)


def add_ngram_biases(
    logits: Tensor,
    first_parent: int,
    tokens: TokenBatch,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
    shard_columns: range | None = None,
) -> None:
    parents = tokens.slice_range(first_parent, first_parent + len(logits))
    for parent in find_active_tokens(parents):
        indices, tags = _hash_ngrams(
            int(parents.row[parent]),
            int(parents.kv_index[parent]),
            int(parents.ancestor_mask[parent]),
            requests,
            history,
            ngrams,
        )
        entries = ngrams.table[indices]
        matches = entries % (1 << NGRAM_TOKEN_ID_BITS)
        is_match = (entries >> NGRAM_TOKEN_ID_BITS == tags) & (matches < len(ngrams.draft_columns))
        columns = ngrams.draft_columns[matches.where(is_match, 0)]
        is_match &= columns >= 0
        ngrams.matches[first_parent + parent] = matches.where(is_match, -1)
        if shard_columns is not None:
            is_match &= (columns >= shard_columns.start) & (columns < shard_columns.stop)
            columns -= shard_columns.start
        logits[parent].index_add_(0, columns[is_match], ngrams.biases[is_match])


def _insert_ngrams(
    row: int,
    position: int,
    next_id: int,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
) -> None:
    indices, tags = _hash_ngrams(row, position, CAUSAL_ANCESTOR_MASK, requests, history, ngrams)
    ngrams.table[indices] = tags << NGRAM_TOKEN_ID_BITS | next_id


def _hash_ngrams(
    row: int,
    kv_index: int,
    ancestor_mask: int,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
) -> tuple[Tensor, Tensor]:
    """Return the table index and the tag of each lookup for the n-grams that end at `kv_index`."""
    distances = np.arange(min(kv_index + 1, 32))
    token_ids = _read_history(
        history, row, kv_index - distances[ancestor_mask >> distances & 1 == 1]
    )
    suffix_hashes = compute_token_hashes(token_ids, np.arange(1, len(token_ids) + 1)).cumsum()
    ngram_hashes = suffix_hashes[np.minimum(NGRAM_LENGTHS, len(token_ids)) - 1]
    scope_hashes = np.array([~int(requests.seed[row]), 0]) + int(ngrams.prompt_hashes[row])
    hashes = torch.from_numpy((ngram_hashes[:, None] + scope_hashes).ravel())
    return hashes % len(ngrams.table), ((hashes >> 32) % (1 << NGRAM_TAG_BITS)).int()


def _read_history(history: PagedTokenIds, row: int, indices: np.ndarray) -> np.ndarray:
    page_size = history.token_ids.shape[1]
    kv_indices = torch.from_numpy(indices)
    pages = history.page_table[row, kv_indices // page_size]
    return history.token_ids[pages, kv_indices % page_size].numpy()
