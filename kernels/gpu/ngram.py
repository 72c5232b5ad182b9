"""Remembers which token followed each recent n-gram, and biases draft logits toward it."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import tables
from rollout.kernels.gpu.constants import CAUSAL_ANCESTOR_MASK, MAX_CANDIDATE_COUNT, PADDING_INDEX
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.request_state import compute_token_hash, load_history_ids
from rollout.kernels.tables import (
    NgramState,
    PagedTokenIds,
    RequestState,
    SamplerOutput,
    TokenBatch,
)

NGRAM_LENGTHS = tl.constexpr(tables.NGRAM_LENGTHS)
LOOKUP_COUNT = tl.constexpr(tables.NGRAM_LOOKUP_COUNT)
TOKEN_ID_BITS = tl.constexpr(tables.NGRAM_TOKEN_ID_BITS)
TOKEN_ID_MASK = tl.constexpr((1 << tables.NGRAM_TOKEN_ID_BITS) - 1)
TAG_MASK = tl.constexpr((1 << tables.NGRAM_TAG_BITS) - 1)


def insert_prompt_ngrams(
    rows: Tensor,
    token_count: int,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
) -> None:
    launch_kernel(
        _insert_prompt_ngrams_kernel,
        (len(rows), token_count),
        rows,
        requests,
        history,
        ngrams,
        history.page_table.stride(0),
        PAGE_SIZE=history.token_ids.shape[1],
        TABLE_SIZE=len(ngrams.table),
        num_warps=1,
    )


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
    launch_kernel(
        _insert_accepted_ngrams_kernel,
        (len(tokens.row),),
        tokens,
        sampled,
        requests,
        history,
        ngrams,
        candidates,
        parent_count,
        learning_rate,
        history.page_table.stride(0),
        PAGE_SIZE=history.token_ids.shape[1],
        TABLE_SIZE=len(ngrams.table),
        num_warps=1,
    )


def add_ngram_biases(
    logits: Tensor,
    first_parent: int,
    tokens: TokenBatch,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
    shard_columns: range | None = None,
) -> None:
    launch_kernel(
        _add_biases_kernel,
        (len(logits),),
        logits,
        first_parent,
        tokens,
        requests,
        history,
        ngrams,
        history.page_table.stride(0),
        PAGE_SIZE=history.token_ids.shape[1],
        TABLE_SIZE=len(ngrams.table),
        VOCAB_SIZE=len(ngrams.draft_columns),
        LOGITS_STRIDE=logits.stride(0),
        SHARD_START=None if shard_columns is None else shard_columns.start,
        COLUMN_COUNT=logits.shape[1],
        num_warps=1,
    )


@triton.jit
def _hash_ngrams(
    token_ids_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    kv_index: tl.tensor,
    ancestor_mask: tl.tensor,
    prompt_hash: tl.tensor,
    seed: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    TABLE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the table index and the tag of each lookup for the n-grams that end at `kv_index`."""
    distances = tl.arange(0, 32)
    is_ancestor = ((ancestor_mask >> distances) & 1 != 0) & (distances <= kv_index)
    token_ids = load_history_ids(
        token_ids_ptr, pages_ptr, kv_index - distances, is_ancestor, PAGE_SIZE
    )
    ranks = tl.cumsum(is_ancestor.to(tl.int32), 0)
    token_hashes = tl.where(is_ancestor, compute_token_hash(token_ids, ranks), 0)

    lookups = tl.arange(0, LOOKUP_COUNT)
    lengths = tl.zeros_like(lookups)
    for index in tl.static_range(LOOKUP_COUNT // 2):
        lengths = tl.where(lookups // 2 == index, NGRAM_LENGTHS[index], lengths)
    hashes = tl.sum(tl.where(ranks[None, :] <= lengths[:, None], token_hashes[None, :], 0), 1)
    hashes += prompt_hash + tl.where(lookups % 2 == 0, seed ^ -1, 0)
    return hashes & (TABLE_SIZE - 1), ((hashes >> 32) & TAG_MASK).to(tl.int32)


@triton.jit(do_not_specialize=["page_table_stride"])
def _insert_prompt_ngrams_kernel(
    rows_ptr: tl.tensor,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
    page_table_stride: int,
    PAGE_SIZE: tl.constexpr,
    TABLE_SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.load(rows_ptr + tl.program_id(0))
    prompt_hash = tl.load(requests.prefix_hash + row)
    tl.store(ngrams.prompt_hashes + row, prompt_hash, mask=tl.program_id(1) == 0)
    length = tl.load(requests.length + row)
    next_index = length - tl.num_programs(1) + tl.program_id(1)
    if next_index < 1:
        return
    pages_ptr = history.page_table + row * page_table_stride
    is_last = next_index == length - 1  # The last token is not in the history yet.
    next_id = load_history_ids(history.token_ids, pages_ptr, next_index, ~is_last, PAGE_SIZE)
    next_id += tl.load(requests.last_token_id + row, mask=is_last, other=0)
    indices, tags = _hash_ngrams(
        history.token_ids,
        pages_ptr,
        next_index - 1,
        tl.full((), CAUSAL_ANCESTOR_MASK, tl.int32),
        prompt_hash,
        tl.load(requests.seed + row),
        PAGE_SIZE,
        TABLE_SIZE,
    )
    tl.store(ngrams.table + indices, (tags << TOKEN_ID_BITS) | next_id)


@triton.jit(do_not_specialize=["parent_count", "page_table_stride"])
def _insert_accepted_ngrams_kernel(
    tokens: TokenBatch,
    sampled: SamplerOutput,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
    candidates_ptr: tl.tensor,
    parent_count: int,
    learning_rate: float,
    page_table_stride: int,
    PAGE_SIZE: tl.constexpr,
    TABLE_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    wait_for_inputs()
    if tl.load(sampled.accepted_slot + token) < 0:
        return
    row = tl.load(tokens.row + token)
    next_id = tl.load(sampled.token_id + token)
    # The history of an accepted token is contiguous.
    indices, tags = _hash_ngrams(
        history.token_ids,
        history.page_table + row * page_table_stride,
        tl.load(tokens.position + token),
        tl.full((), CAUSAL_ANCESTOR_MASK, tl.int32),
        tl.load(ngrams.prompt_hashes + row),
        tl.load(requests.seed + row),
        PAGE_SIZE,
        TABLE_SIZE,
    )
    tl.store(ngrams.table + indices, (tags << TOKEN_ID_BITS) | next_id)
    if token < parent_count:
        lookups = tl.arange(0, LOOKUP_COUNT)
        matches = tl.load(ngrams.matches + token * LOOKUP_COUNT + lookups)
        best_id = tl.load(candidates_ptr + 2 * token * MAX_CANDIDATE_COUNT).to(tl.int32)
        errors = (matches == next_id).to(tl.float32) - (matches == best_id).to(tl.float32)
        tl.atomic_add(
            ngrams.biases + lookups, learning_rate * errors, mask=errors != 0, sem="relaxed"
        )


@triton.jit(do_not_specialize=["first_parent", "page_table_stride"])
def _add_biases_kernel(
    all_logits_ptr: tl.tensor,
    first_parent: int,
    tokens: TokenBatch,
    requests: RequestState,
    history: PagedTokenIds,
    ngrams: NgramState,
    page_table_stride: int,
    PAGE_SIZE: tl.constexpr,
    TABLE_SIZE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    SHARD_START: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> None:
    token = first_parent + tl.program_id(0)
    wait_for_inputs()
    row = tl.load(tokens.row + token)
    if row == PADDING_INDEX:
        return
    indices, tags = _hash_ngrams(
        history.token_ids,
        history.page_table + row * page_table_stride,
        tl.load(tokens.kv_index + token),
        tl.load(tokens.ancestor_mask + token),
        tl.load(ngrams.prompt_hashes + row),
        tl.load(requests.seed + row),
        PAGE_SIZE,
        TABLE_SIZE,
    )
    entries = tl.load(ngrams.table + indices)
    matches = entries & TOKEN_ID_MASK
    is_match = (entries >> TOKEN_ID_BITS == tags) & (matches < VOCAB_SIZE)
    columns = tl.load(ngrams.draft_columns + matches, mask=is_match, other=-1)
    lookups = tl.arange(0, LOOKUP_COUNT)
    tl.store(ngrams.matches + token * LOOKUP_COUNT + lookups, tl.where(columns >= 0, matches, -1))
    if SHARD_START is not None:
        columns = tl.where(columns < SHARD_START + COLUMN_COUNT, columns - SHARD_START, -1)
    logit_ptrs = all_logits_ptr + tl.program_id(0).to(tl.int64) * LOGITS_STRIDE + columns
    tl.atomic_add(logit_ptrs, tl.load(ngrams.biases + lookups), mask=columns >= 0, sem="relaxed")
