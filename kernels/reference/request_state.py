"""The first and last ops of a decode step: they read and update `RequestState`."""

import torch
from torch import Tensor

from rollout.kernels.hashing import compute_token_hashes
from rollout.kernels.tables import (
    CAUSAL_ANCESTOR_MASK,
    INVALID_TOKEN_ID,
    NULL_PAGE,
    PADDING_INDEX,
    PagedTokenIds,
    RequestState,
    RequestStatus,
    SamplerOutput,
    TokenBatch,
)


def find_active_tokens(tokens: TokenBatch) -> list[int]:
    """Return the indices of the tokens that are not padding."""
    return (tokens.row != PADDING_INDEX).nonzero()[:, 0].tolist()


def prepare_decode_tokens(
    batch_rows: Tensor,
    requests: RequestState,
    history: PagedTokenIds,
    node_count: int,
    tokens: TokenBatch,
) -> None:
    # The tensors below broadcast to [node_count, batch_size].
    page_size = history.token_ids.shape[1]
    batch_size = len(batch_rows)
    node = torch.arange(node_count, device="cpu")[:, None]
    row = batch_rows.expand(node_count, -1)
    root_index = requests.length[row] - 1
    kv_index = root_index + node
    is_active = (
        (row != PADDING_INDEX)
        & (requests.status[row] == RequestStatus.RUNNING)
        & (kv_index + 1 < requests.max_length[row])
    )

    def look_up_page(index: Tensor, mask: Tensor) -> Tensor:
        return history.page_table[row, index.where(mask, 0) // page_size].where(mask, NULL_PAGE)

    page = look_up_page(kv_index, is_active)
    parent_page = look_up_page(root_index - 1, is_active & (root_index > 0))
    parent_index = (node - 1) * batch_size + torch.arange(batch_size, device="cpu")
    new_tokens = TokenBatch(
        token_id=requests.last_token_id[row].where(is_active, 0),
        row=row.where(is_active, PADDING_INDEX),
        position=kv_index.where(is_active, 0),
        kv_index=kv_index.where(is_active, PADDING_INDEX),
        ancestor_mask=torch.full_like(row, CAUSAL_ANCESTOR_MASK),
        slot=page * page_size + kv_index.where(is_active, 0) % page_size,
        prefix_hash=requests.prefix_hash[row].where(is_active, 0),
        parent=parent_index.where(node > 0, ~parent_page),
    )
    for column, values in zip(tokens, new_tokens, strict=True):
        column.copy_(values.flatten())
    history.token_ids.view(-1)[tokens.slot] = tokens.token_id


def accept_and_append_tokens(
    tokens: TokenBatch,
    sampled: SamplerOutput,
    requests: RequestState,
    history: PagedTokenIds,
    node_count: int,
) -> None:
    batch_size = len(tokens.row) // node_count
    page_size = history.token_ids.shape[1]
    node_offsets = torch.arange(node_count, device="cpu") * batch_size
    sampled.accepted_slot.fill_(-1)
    sampled.last_in_page.fill_(NULL_PAGE)
    # The index of each row's most recently accepted token. Each iteration descends one level.
    accepted = (tokens.row[:batch_size] != PADDING_INDEX).nonzero()[:, 0]
    requests.step_count[tokens.row[accepted]] += 1
    while len(accepted):
        has_failed = sampled.token_id[accepted] == INVALID_TOKEN_ID
        requests.status[tokens.row[accepted[has_failed]]] = RequestStatus.FAILED
        accepted = accepted[~has_failed]
        _append_sampled_tokens(accepted, tokens, sampled, requests)

        batch_index = accepted % batch_size
        tree_tokens = batch_index[:, None] + node_offsets
        is_match = (
            (tokens.parent[tree_tokens] == accepted[:, None])
            & (tokens.token_id[tree_tokens] == sampled.token_id[accepted, None])
            & (tokens.row[tree_tokens] != PADDING_INDEX)
            & (requests.status[tokens.row[accepted], None] == RequestStatus.RUNNING)
        )
        has_match = is_match.any(1)
        # The accepted token at depth d takes the slot of node d.
        depth = tokens.position[accepted] - tokens.position[batch_index]
        slot = tokens.slot[depth * batch_size + batch_index]
        sampled.accepted_slot[accepted] = slot
        history.token_ids.view(-1)[slot] = tokens.token_id[accepted]
        is_last_in_page = ~has_match | (slot % page_size == page_size - 1)
        sampled.last_in_page[accepted[is_last_in_page]] = slot[is_last_in_page].long() // page_size
        first_match = is_match.int().argmax(1, keepdim=True)
        accepted = tree_tokens.gather(1, first_match)[has_match, 0]


def _append_sampled_tokens(
    token_indices: Tensor, tokens: TokenBatch, sampled: SamplerOutput, requests: RequestState
) -> None:
    """Append the samples at `token_indices`, at most one for each row, and update the status."""
    row = tokens.row[token_indices]
    token_id = sampled.token_id[token_indices]
    position = tokens.position[token_indices] + 1
    ring_index = position % requests.recent_token_ids.shape[1]
    requests.recent_token_ids[row, ring_index] = token_id
    requests.recent_logprobs[row, ring_index] = sampled.logprob[token_indices]
    requests.recent_entropies[row, ring_index] = sampled.entropy[token_indices]
    requests.last_token_id[row] = token_id
    requests.length[row] = position + 1
    token_hashes = torch.from_numpy(compute_token_hashes(token_id.numpy(), position.numpy()))
    requests.prefix_hash[row] = tokens.prefix_hash[token_indices] + token_hashes
    has_max_length = position + 1 >= requests.max_length[row]
    requests.status[row[has_max_length]] = RequestStatus.LENGTH
    is_stop_id = (requests.stop_ids[row] == token_id[:, None]).any(1)
    requests.status[row[is_stop_id]] = RequestStatus.STOP
