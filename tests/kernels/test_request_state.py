"""The kernels that build a decode step's tokens and append its samples."""

import numpy as np
import torch

from rollout.kernels.hashing import compute_prefix_hashes
from rollout.kernels.tables import INVALID_TOKEN_ID, PADDING_INDEX, RequestStatus
from tests.utils.kernel_inputs import (
    PAGE_SIZE,
    TREE_DEPTHS,
    TREE_PARENTS,
    make_decode_batch,
    make_int32_tensor,
    make_request_state,
    make_sampler_output,
)
from tests.utils.kernels import HALF_DTYPE, assert_kernel_matches_reference

NO_STOP_IDS = [-1] * 4


def append_tokens(sampled_ids, tokens, requests, history, node_count):
    """Run and check `accept_and_append_tokens`, and return its arguments after the call."""
    token_ids = make_int32_tensor(sampled_ids).flatten()
    sampled = make_sampler_output(len(token_ids))
    return assert_kernel_matches_reference(
        "accept_and_append_tokens",
        tokens=tokens,
        sampled=sampled._replace(token_id=token_ids, logprob=torch.randn(len(token_ids))),
        requests=requests,
        history=history,
        node_count=node_count,
    )


def test_step_without_drafts_advances_only_running_rows():
    prefix_hashes = compute_prefix_hashes(np.array([5, 9, 150_000, 77], np.int32))
    requests = make_request_state(
        row_count=5,
        status=[RequestStatus.RUNNING] * 4 + [RequestStatus.STOP],
        last_token_id=[150_000, 2, 3, 4, 5],
        length=[3, 16, 17, 1, 9],
        max_length=[9, 17, 18, 99, 99],
        stop_ids=[NO_STOP_IDS, NO_STOP_IDS, [1, 6, -1, -1], NO_STOP_IDS, NO_STOP_IDS],
    )
    requests.prefix_hash[0] = int(prefix_hashes[2])
    batch_rows = [0, 1, 2, 3, 4, PADDING_INDEX]
    tokens, history = make_decode_batch(requests, node_count=1, batch_rows=batch_rows)
    assert tokens.slot.tolist() == [18, 63, 96, 112, 0, 0]
    parent_pages = ~tokens.parent
    assert parent_pages.tolist() == [1, 3, 5, 0, 0, 0]

    sampled_ids = [77, 6, 6, INVALID_TOKEN_ID, 1, 1]
    requests = append_tokens(sampled_ids, tokens, requests, history, node_count=1)["requests"]
    assert requests.status.tolist() == [
        RequestStatus.RUNNING,
        RequestStatus.LENGTH,
        RequestStatus.STOP,
        RequestStatus.FAILED,
        RequestStatus.STOP,
    ]
    assert requests.prefix_hash[0] == prefix_hashes[3]


def test_step_with_a_draft_tree_accepts_the_matching_path_and_moves_its_kv():
    # Row 0 accepts the second branch, across a page boundary. Row 1 samples a stop id that is also
    # a draft token. Row 2 rejects all draft tokens. Row 3 reaches its max_length.
    requests = make_request_state(
        row_count=4,
        length=[15, 5, 5, 5],
        max_length=[99, 99, 99, 7],
        stop_ids=[NO_STOP_IDS, [21, -1, -1, -1], NO_STOP_IDS, NO_STOP_IDS],
    )
    tokens, history = make_decode_batch(requests, node_count=5, batch_rows=[0, 1, 2, 3])
    for node in range(1, 5):
        tokens.parent.view(5, 4)[node] = 4 * TREE_PARENTS[node] + torch.arange(4)
        tokens.position.view(5, 4)[node] = tokens.position[:4] + TREE_DEPTHS[node]
    tokens.token_id.view(5, 4)[1:] = make_int32_tensor([[21], [22], [23], [24]])
    sampled_ids_by_node = [
        [22, 21, 30, 21],
        [23, 23, 23, 23],
        [24, 0, 0, 0],
        [0, 0, 0, 0],
        [31, 0, 0, 0],
    ]
    result = append_tokens(sampled_ids_by_node, tokens, requests, history, node_count=5)
    requests = result["requests"]
    assert requests.length.tolist() == [18, 6, 6, 7]
    assert requests.last_token_id.tolist() == [31, 21, 30, 23]
    assert requests.status.tolist() == [
        RequestStatus.RUNNING,
        RequestStatus.STOP,
        RequestStatus.RUNNING,
        RequestStatus.LENGTH,
    ]
    sampled = result["sampled"]
    first_row_tokens = slice(0, None, 4)
    assert sampled.accepted_slot[first_row_tokens].tolist() == [30, -1, 31, -1, 32]
    assert sampled.last_in_page[first_row_tokens].tolist() == [0, 0, 1, 0, 2]
    assert result["history"].token_ids.view(-1)[31:33].tolist() == [22, 24]

    kv = torch.randn(4, 9, 3, PAGE_SIZE, 24).to(HALF_DTYPE)
    moved_kv = assert_kernel_matches_reference(
        "move_accepted_kv", kv=kv, tokens=tokens, sampled=sampled, node_count=5
    )["kv"]
    assert torch.equal(moved_kv[:, 1, :, 15], kv[:, 2, :, 0])
    assert torch.equal(moved_kv[:, 2, :, 0], kv[:, 2, :, 2])
