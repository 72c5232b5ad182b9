"""Grows each row's draft tree, by adding the candidates that are most likely to be accepted."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.constants import (
    CANDIDATE_CONFIDENCE,
    MAX_CANDIDATE_COUNT,
    MAX_TREE_NODE_COUNT,
    PADDING_INDEX,
)
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.request_state import compute_token_hash
from rollout.kernels.gpu.sampling import compute_gumbel_noise, generate_random_bits
from rollout.kernels.tables import PagedTokenIds, RequestState, TokenBatch


def find_draft_candidates(
    logits: Tensor,
    vocab_ids: Tensor,
    vocab_limit: int,
    top_k: int,
    parents: TokenBatch,
    requests: RequestState,
    candidates: Tensor,
    is_shortlist: bool = False,
) -> None:
    launch_kernel(
        _find_candidates_kernel,
        (len(logits),),
        logits,
        vocab_ids,
        parents.row,
        parents.prefix_hash,
        requests,
        candidates,
        TOP_K=top_k,
        VOCAB_LIMIT=vocab_limit,
        DRAFT_VOCAB_SIZE=len(vocab_ids),
        LOGITS_STRIDE=logits.stride(0),
        IS_SHORTLIST=is_shortlist,
        BLOCK_SIZE=4096,
        num_warps=16,
    )


def merge_draft_shortlists(
    shortlists: Tensor, top_k: int, parents: TokenBatch, requests: RequestState, candidates: Tensor
) -> None:
    launch_kernel(
        _merge_shortlists_kernel,
        (len(candidates),),
        shortlists,
        parents.row,
        requests,
        candidates,
        TOP_K=top_k,
        SHARD_COUNT=len(shortlists),
        BLOCK_SHARDS=triton.next_power_of_2(len(shortlists)),
        num_warps=1,
    )


def add_draft_nodes(
    candidates: Tensor, nodes: range, batch_size: int, tokens: TokenBatch, history: PagedTokenIds
) -> None:
    launch_kernel(
        _add_nodes_kernel,
        (batch_size,),
        candidates,
        tokens,
        history.token_ids,
        nodes.start,
        nodes.stop,
        num_warps=1,
    )


@triton.jit(do_not_specialize_on_alignment=["rows_ptr", "prefix_hashes_ptr"])
def _find_candidates_kernel(
    all_logits_ptr: tl.tensor,
    vocab_ids_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    prefix_hashes_ptr: tl.tensor,
    requests: RequestState,
    candidates_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    VOCAB_LIMIT: tl.constexpr,
    DRAFT_VOCAB_SIZE: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    IS_SHORTLIST: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    parent = tl.program_id(0)
    wait_for_inputs()
    row = tl.load(rows_ptr + parent)
    if row == PADDING_INDEX:
        return
    temperature = tl.load(requests.temperature + row)
    seed = tl.load(requests.seed + row)
    prefix_hash = tl.load(prefix_hashes_ptr + parent)
    logits_ptr = all_logits_ptr + parent.to(tl.int64) * LOGITS_STRIDE
    # The best candidate of each lane. The ids start at 0, so NaN logits still give a valid id.
    best_scores = tl.full((BLOCK_SIZE,), -float("inf"), tl.float32)
    best_ids = tl.zeros((BLOCK_SIZE,), tl.int32)
    for start in range(0, DRAFT_VOCAB_SIZE, BLOCK_SIZE):
        columns = start + tl.arange(0, BLOCK_SIZE)
        mask = columns < DRAFT_VOCAB_SIZE
        ids = tl.load(vocab_ids_ptr + columns, mask=mask, other=0)
        bits0, bits1, bits2, bits3 = generate_random_bits(seed, prefix_hash, ids >> 2)
        bits = tl.where(
            ids & 2 == 0, tl.where(ids & 1 == 0, bits0, bits1), tl.where(ids & 1 == 0, bits2, bits3)
        )
        logits = tl.load(logits_ptr + columns, mask=mask, other=-float("inf"))
        scores = logits + temperature * compute_gumbel_noise(bits)
        is_better = (scores > best_scores) & (ids < VOCAB_LIMIT)
        best_scores = tl.where(is_better, scores, best_scores)
        best_ids = tl.where(is_better, ids, best_ids)

    # Rarely, a candidate shared a lane with a better one and is lost. That lowers the acceptance
    # rate, but never changes a sampled token.
    _store_best_candidates(best_scores, best_ids, temperature, candidates_ptr, TOP_K, IS_SHORTLIST)


@triton.jit(do_not_specialize_on_alignment=["rows_ptr"])
def _merge_shortlists_kernel(
    shortlists_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    requests: RequestState,
    candidates_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    SHARD_COUNT: tl.constexpr,
    BLOCK_SHARDS: tl.constexpr,
) -> None:
    parent = tl.program_id(0)
    wait_for_inputs()
    row = tl.load(rows_ptr + parent)
    if row == PADDING_INDEX:
        return
    lanes = tl.arange(0, BLOCK_SHARDS * MAX_CANDIDATE_COUNT)
    shards = lanes // MAX_CANDIDATE_COUNT
    list_indices = shards * tl.num_programs(0) + parent
    id_ptrs = shortlists_ptr + 2 * (
        list_indices * MAX_CANDIDATE_COUNT + lanes % MAX_CANDIDATE_COUNT
    )
    ids = tl.load(id_ptrs, mask=shards < SHARD_COUNT, other=0.0).to(tl.int32)
    scores = tl.load(id_ptrs + 1, mask=shards < SHARD_COUNT, other=-float("inf"))
    temperature = tl.load(requests.temperature + row)
    _store_best_candidates(scores, ids, temperature, candidates_ptr, TOP_K, False)


@triton.jit
def _store_best_candidates(
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    temperature: tl.tensor,
    candidates_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    IS_SHORTLIST: tl.constexpr,
) -> None:
    parent = tl.program_id(0)
    ranks = tl.arange(0, MAX_CANDIDATE_COUNT)
    top_scores = tl.full((MAX_CANDIDATE_COUNT,), -float("inf"), tl.float32)
    top_ids = tl.zeros((MAX_CANDIDATE_COUNT,), tl.int32)
    for rank in tl.static_range(TOP_K):
        top_score = tl.max(best_scores)
        is_top = best_scores == top_score
        top_scores = tl.where(ranks == rank, top_score, top_scores)
        top_ids = tl.where(ranks == rank, tl.max(tl.where(is_top, best_ids, 0)), top_ids)
        best_scores = tl.where(is_top, -float("inf"), best_scores)

    weights = tl.exp(
        (top_scores - tl.max(top_scores)) / tl.where(temperature > 0, temperature, 1.0)
    )
    probabilities = CANDIDATE_CONFIDENCE * weights / tl.sum(weights)
    probabilities = tl.where(probabilities > 0, probabilities, 0.0)  # removes NaN
    probabilities = tl.where(ranks < TOP_K, probabilities, -1.0)
    id_ptrs = candidates_ptr + 2 * (parent * MAX_CANDIDATE_COUNT + ranks)
    tl.store(id_ptrs, top_ids.to(tl.float32))
    tl.store(id_ptrs + 1, top_scores if IS_SHORTLIST else probabilities)


@triton.jit(do_not_specialize=["first_node", "end_node"])
def _add_nodes_kernel(
    candidates_ptr: tl.tensor,
    tokens: TokenBatch,
    history_ids_ptr: tl.tensor,
    first_node: int,
    end_node: int,
) -> None:
    """Extend one row's tree. A lane is one candidate of one node."""
    batch_index = tl.program_id(0)
    batch_size = tl.num_programs(0)
    lanes = tl.arange(0, MAX_TREE_NODE_COUNT * MAX_CANDIDATE_COUNT)
    lane_nodes = lanes // MAX_CANDIDATE_COUNT
    lane_tokens = lane_nodes * batch_size + batch_index
    id_ptrs = candidates_ptr + 2 * (lane_tokens * MAX_CANDIDATE_COUNT + lanes % MAX_CANDIDATE_COUNT)
    wait_for_inputs()
    # Only a row's last nodes can be padding, so every node before an active one has candidates.
    if tl.load(tokens.row + first_node * batch_size + batch_index) == PADDING_INDEX:
        return
    candidate_ids = tl.load(id_ptrs, mask=lane_nodes < first_node, other=0.0).to(tl.int32)
    probabilities = tl.load(id_ptrs + 1, mask=lane_nodes < first_node, other=-1.0)
    is_available = probabilities >= 0

    # Find the candidate that each existing node came from, and scale its own candidates by that.
    for node in range(1, first_node):
        token = node * batch_size + batch_index
        is_match = lane_tokens == tl.load(tokens.parent + token)
        is_match &= candidate_ids == tl.load(tokens.token_id + token)
        source_lane = tl.min(tl.where(is_match & is_available, lanes, lanes.numel))
        path_probability = tl.sum(tl.where(lanes == source_lane, probabilities, 0.0))
        probabilities *= tl.where(lane_nodes == node, path_probability, 1.0)
        is_available &= lanes != source_lane

    for node in range(first_node, end_node):
        token = node * batch_size + batch_index
        best_lane = tl.argmax(tl.where(is_available, probabilities, -1.0), 0)
        is_available &= lanes != best_lane
        token_id = tl.sum(tl.where(lanes == best_lane, candidate_ids, 0))
        parent_node = best_lane // MAX_CANDIDATE_COUNT
        parent = parent_node * batch_size + batch_index
        position = tl.load(tokens.position + parent) + 1
        ancestor_mask = (tl.load(tokens.ancestor_mask + parent) << (node - parent_node)) | 1
        prefix_hash = tl.load(tokens.prefix_hash + parent) + compute_token_hash(token_id, position)
        is_active = tl.load(tokens.row + token) != PADDING_INDEX
        tl.store(tokens.token_id + token, token_id, mask=is_active)
        tl.store(tokens.parent + token, parent, mask=is_active)
        tl.store(tokens.position + token, position, mask=is_active)
        tl.store(tokens.ancestor_mask + token, ancestor_mask, mask=is_active)
        tl.store(tokens.prefix_hash + token, prefix_hash, mask=is_active)
        tl.store(history_ids_ptr + tl.load(tokens.slot + token), token_id, mask=is_active)
