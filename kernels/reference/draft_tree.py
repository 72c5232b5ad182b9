"""Grows each row's draft tree, by adding the candidates that are most likely to be accepted."""

import torch
from torch import Tensor

from rollout.kernels.hashing import compute_token_hashes
from rollout.kernels.reference.request_state import find_active_tokens
from rollout.kernels.reference.sampling import compute_gumbel_noise, generate_random_bits
from rollout.kernels.tables import (
    CANDIDATE_CONFIDENCE,
    MAX_CANDIDATE_COUNT,
    PADDING_INDEX,
    PagedTokenIds,
    RequestState,
    TokenBatch,
)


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
    for parent in find_active_tokens(parents):
        row = int(parents.row[parent])
        scores = logits[parent].where(vocab_ids < vocab_limit, -torch.inf)
        temperature = float(requests.temperature[row])
        if temperature:
            bits = generate_random_bits(
                seed=int(requests.seed[row]),
                prefix_hash=int(parents.prefix_hash[parent]),
                count=int(vocab_ids.max()) + 1,
            )
            scores = scores / temperature + compute_gumbel_noise(bits)[vocab_ids]
        top_scores, columns = scores.topk(min(top_k, len(scores)))
        token_ids = vocab_ids[columns].where(vocab_ids[columns] < vocab_limit, 0)
        if is_shortlist:
            top_scores = top_scores.where(~top_scores.isnan(), -torch.inf) * (temperature or 1)
            candidates[parent, :, 0] = 0
            candidates[parent, :, 1] = -torch.inf
            candidates[parent, : len(columns)] = torch.stack([token_ids.float(), top_scores], 1)
        else:
            _store_candidates(top_scores, token_ids, top_k, candidates[parent])


def merge_draft_shortlists(
    shortlists: Tensor, top_k: int, parents: TokenBatch, requests: RequestState, candidates: Tensor
) -> None:
    for parent in find_active_tokens(parents):
        temperature = float(requests.temperature[parents.row[parent]])
        token_ids, scores = shortlists[:, parent].flatten(0, 1).unbind(1)
        top_scores, indices = (scores / (temperature or 1)).topk(top_k)
        _store_candidates(top_scores, token_ids[indices], top_k, candidates[parent])


def _store_candidates(scores: Tensor, token_ids: Tensor, top_k: int, out: Tensor) -> None:
    out.zero_()
    out[: len(scores), 0] = token_ids
    out[: len(scores), 1] = (CANDIDATE_CONFIDENCE * scores.softmax(0)).nan_to_num()
    out[top_k:, 1] = -1


def add_draft_nodes(
    candidates: Tensor, nodes: range, batch_size: int, tokens: TokenBatch, history: PagedTokenIds
) -> None:
    for batch_index in range(batch_size):
        tree = TokenBatch(*(column[batch_index::batch_size] for column in tokens))
        active_nodes = [node for node in nodes if tree.row[node] != PADDING_INDEX]
        if not active_nodes:
            continue
        candidate_ids, probabilities = candidates[batch_index::batch_size][: nodes.start].unbind(2)
        path_probabilities = _compute_path_probabilities(
            candidate_ids, probabilities, tree.parent // batch_size, tree.token_id
        )
        order = path_probabilities.flatten().argsort(descending=True, stable=True).tolist()
        for node, index in zip(active_nodes, order, strict=False):
            parent_node, rank = divmod(index, MAX_CANDIDATE_COUNT)
            token_id = int(candidate_ids[parent_node, rank])
            position = int(tree.position[parent_node]) + 1
            token_hash = torch.from_numpy(compute_token_hashes([token_id], [position]))[0]
            tree.token_id[node] = token_id
            tree.parent[node] = parent_node * batch_size + batch_index
            tree.position[node] = position
            tree.ancestor_mask[node] = tree.ancestor_mask[parent_node] << node - parent_node | 1
            tree.prefix_hash[node] = tree.prefix_hash[parent_node] + token_hash
            history.token_ids.view(-1)[tree.slot[node]] = token_id


def _compute_path_probabilities(
    candidate_ids: Tensor, probabilities: Tensor, parent_nodes: Tensor, token_ids: Tensor
) -> Tensor:
    """Return [nodes, candidates], with -1 for a candidate that is absent or already a node."""
    is_available = probabilities >= 0
    probabilities = probabilities.clone()
    for node in range(1, len(probabilities)):
        parent_node = int(parent_nodes[node])
        is_match = (candidate_ids[parent_node] == token_ids[node]) & is_available[parent_node]
        rank = int(is_match.int().argmax())
        probabilities[node] *= probabilities[parent_node, rank]
        is_available[parent_node, rank] = False
    return probabilities.where(is_available, -1)
