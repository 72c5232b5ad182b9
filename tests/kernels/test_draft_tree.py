"""The kernels that grow draft trees."""

import numpy as np
import torch

from rollout.kernels.hashing import compute_token_hashes
from rollout.kernels.tables import MAX_CANDIDATE_COUNT, PADDING_INDEX
from tests.utils.kernel_inputs import (
    make_decode_batch,
    make_nan_tensor,
    make_request_state,
    make_sampler_output,
)
from tests.utils.kernels import (
    REFERENCE_OPS,
    assert_kernel_matches_reference,
    run_kernel_and_reference,
)


def find_candidates(logits, vocab_ids, vocab_limit, tokens, requests):
    """Return the three best candidates from the kernel and from its reference."""
    results = run_kernel_and_reference(
        "find_draft_candidates",
        logits=logits,
        vocab_ids=vocab_ids,
        vocab_limit=vocab_limit,
        top_k=3,
        parents=tokens,
        requests=requests,
        candidates=make_nan_tensor(len(logits), MAX_CANDIDATE_COUNT, 2),
    )
    return [result["candidates"] for result in results]


def test_best_candidate_for_the_target_logits_is_the_target_sample():
    requests = make_request_state(
        row_count=3, length=[9] * 3, max_length=[99] * 3, temperature=[1.0, 0.0, 0.6]
    )
    tokens, _ = make_decode_batch(requests, node_count=1, batch_rows=[0, 1, 2, PADDING_INDEX])
    vocab_size = 9000
    vocab_limit = 6000
    vocab_ids = torch.randperm(vocab_size)[:5000].int()
    logits = torch.randn(4, len(vocab_ids))
    actual, expected = find_candidates(logits, vocab_ids, vocab_limit, tokens, requests)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, equal_nan=True)

    target_logits = torch.full((4, vocab_size), -torch.inf).index_copy_(1, vocab_ids.long(), logits)
    sampled = make_sampler_output(4)
    REFERENCE_OPS.sample_tokens(target_logits[:, :vocab_limit], tokens, requests, None, sampled)
    token_ids, probabilities = actual[:3].unbind(2)
    assert token_ids[:, 0].tolist() == sampled.token_id[:3].tolist()
    assert (probabilities[:, :4].diff() < 0).all()


def test_nan_logits_give_valid_candidates():
    requests = make_request_state(row_count=1, length=[9], max_length=[99])
    tokens, _ = make_decode_batch(requests, node_count=1, batch_rows=[0])
    vocab_ids = torch.arange(100).int()
    for candidates in find_candidates(make_nan_tensor(1, 100), vocab_ids, 50, tokens, requests):
        token_ids, probabilities = candidates[0, :3].unbind(1)
        assert ((token_ids >= 0) & (token_ids < 50)).all()
        assert probabilities.tolist() == [0, 0, 0]


def test_tree_is_deep_for_a_confident_row_and_wide_for_an_uncertain_one():
    # Row 2 has room for only two draft tokens.
    requests = make_request_state(row_count=3, length=[14] * 3, max_length=[99, 99, 17])
    tokens, history = make_decode_batch(requests, node_count=6, batch_rows=[0, 1, 2, PADDING_INDEX])
    # Candidate r of node n has the id 10 * n + r.
    candidates = torch.full((6, 4, MAX_CANDIDATE_COUNT, 2), -1.0)
    candidates[:, :, :3, 0] = 10 * torch.arange(6)[:, None, None] + torch.arange(3)
    candidates[:, :, :3, 1] = torch.tensor([0.9, 0.06, 0.01])
    candidates[:, 1, :3, 1] = torch.tensor([0.45, 0.3, 0.19])
    for nodes in (range(1, 2), range(2, 3), range(3, 4), range(4, 6)):
        result = assert_kernel_matches_reference(
            "add_draft_nodes",
            candidates=candidates.flatten(0, 1),
            nodes=nodes,
            batch_size=4,
            tokens=tokens,
            history=history,
        )
        tokens = result["tokens"]
        history = result["history"]

    def get_nodes(column, row):
        return column.view(6, 4)[1:, row].tolist()

    assert get_nodes(tokens.token_id, 0) == [0, 10, 20, 30, 1]
    assert get_nodes(tokens.position, 0) == [14, 15, 16, 17, 14]
    assert get_nodes(tokens.token_id, 1) == [0, 1, 10, 2, 11]
    assert get_nodes(tokens.parent // 4, 1) == [0, 0, 1, 0, 1]
    assert get_nodes(~tokens.ancestor_mask, 1) == [0b0, 0b10, 0b10, 0b1110, 0b1110]
    assert get_nodes(history.token_ids.view(-1)[tokens.slot], 1) == [0, 1, 10, 2, 11]
    assert get_nodes(tokens.row, 2) == [2, 2] + [PADDING_INDEX] * 3
    path_hashes = np.append(compute_token_hashes([0, 11], [14, 15]), requests.prefix_hash[1].item())
    assert get_nodes(tokens.prefix_hash, 1)[-1] == path_hashes.sum()


def test_merged_shortlists_of_shards_equal_the_candidates_of_whole_rows():
    requests = make_request_state(
        row_count=2, length=[9] * 2, max_length=[99] * 2, temperature=[0.0, 0.6]
    )
    tokens, _ = make_decode_batch(requests, node_count=1, batch_rows=[0, 1, PADDING_INDEX])
    vocab_ids = torch.arange(120, dtype=torch.int32)
    logits = torch.randn(3, len(vocab_ids))
    vocab_limit = 70  # The last shard has no valid id.
    inputs = {"top_k": 3, "parents": tokens, "requests": requests}
    shortlists = [
        assert_kernel_matches_reference(
            "find_draft_candidates",
            logits=shard_logits.contiguous(),
            vocab_ids=shard_ids,
            vocab_limit=vocab_limit,
            candidates=make_nan_tensor(3, MAX_CANDIDATE_COUNT, 2),
            is_shortlist=True,
            **inputs,
        )["candidates"]
        for shard_logits, shard_ids in zip(logits.chunk(3, 1), vocab_ids.chunk(3), strict=True)
    ]
    merged = assert_kernel_matches_reference(
        "merge_draft_shortlists",
        shortlists=torch.stack(shortlists),
        candidates=make_nan_tensor(3, MAX_CANDIDATE_COUNT, 2),
        **inputs,
    )["candidates"]
    _, expected = find_candidates(logits, vocab_ids, vocab_limit, tokens, requests)
    torch.testing.assert_close(merged, expected, equal_nan=True)
