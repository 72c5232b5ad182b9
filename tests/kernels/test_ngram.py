"""The kernels that bias draft logits toward the continuations of earlier n-grams."""

import pytest
import torch

from rollout.kernels.tables import (
    MAX_CANDIDATE_COUNT,
    NGRAM_LOOKUP_COUNT,
    PADDING_INDEX,
    NgramState,
    PagedTokenIds,
)
from tests.utils.kernel_inputs import (
    make_int32_tensor,
    make_request_state,
    make_sampler_output,
    make_token_batch,
)
from tests.utils.kernels import assert_kernel_matches_reference

VOCAB_SIZE = 40
PROMPT = list(range(10, 30))
NO_MATCH = -1


@pytest.fixture
def state():
    """Rows 0 and 1 have inserted `PROMPT`. Row 2 has another prompt hash and inserted nothing."""
    requests = make_request_state(3, length=[20] * 3, last_token_id=[PROMPT[-1]] * 3)
    requests.prefix_hash[1] = requests.prefix_hash[0]
    history = PagedTokenIds(
        page_table=torch.arange(1, 10).int().view(3, 3),
        token_ids=torch.zeros(10, 16, dtype=torch.int32),
    )
    history.token_ids[1:].view(3, -1)[:, :19] = make_int32_tensor(PROMPT[:-1])
    ngrams = NgramState(
        table=torch.full((1 << 22,), -1, dtype=torch.int32),
        prompt_hashes=torch.zeros(3, dtype=torch.int64),
        biases=torch.ones(NGRAM_LOOKUP_COUNT),
        draft_columns=make_int32_tensor([-1, *range(VOCAB_SIZE - 1)]),
        matches=torch.zeros(4, NGRAM_LOOKUP_COUNT, dtype=torch.int32),
    )
    arguments = {"requests": requests, "history": history, "ngrams": ngrams}
    result = assert_kernel_matches_reference(
        "insert_prompt_ngrams", rows=make_int32_tensor([0, 1]), token_count=24, **arguments
    )
    return {name: result[name] for name in arguments}


def append_history(state, token_ids):
    rows = state["history"].token_ids[1:].view(3, -1)
    rows[:, 19 : 20 + len(token_ids)] = make_int32_tensor([PROMPT[-1], *token_ids])


def add_biases(state, tokens):
    logits = torch.zeros(len(tokens.row), VOCAB_SIZE - 1)
    result = assert_kernel_matches_reference(
        "add_ngram_biases", logits=logits, first_parent=0, tokens=tokens, **state
    )
    state["ngrams"] = result["ngrams"]
    return result["logits"], result["ngrams"].matches


@pytest.mark.parametrize(("length", "match_count"), [(1, 2), (5, 8), (8, 12), (15, 14), (16, 16)])
def test_lookups_up_to_the_repeated_length_find_the_next_prompt_token(state, length, match_count):
    append_history(state, [1, *PROMPT[-1 - length : -1]])
    tokens = make_token_batch(rows=[0, 2, PADDING_INDEX], positions=[20 + length] * 3)
    logits, matches = add_biases(state, tokens)
    assert matches[0].tolist() == [29] * match_count + [NO_MATCH] * (16 - match_count)
    assert logits[0, 28] == logits.sum() == match_count


def test_shard_of_the_logits_gets_only_its_own_biases_and_all_matches(state):
    append_history(state, [1, *PROMPT[-6:-1]])
    tokens = make_token_batch(rows=[0], positions=[25])
    expected_logits, expected_matches = add_biases(state, tokens)
    for columns in (range(13), range(15, 28), range(28, 39), range(29, 39)):
        result = assert_kernel_matches_reference(
            "add_ngram_biases",
            logits=torch.zeros(1, len(columns)),
            first_parent=0,
            tokens=tokens,
            shard_columns=columns,
            **state,
        )
        assert torch.equal(result["logits"], expected_logits[:, columns])
        assert torch.equal(result["ngrams"].matches, expected_matches)


def test_ngrams_of_a_draft_token_skip_other_branches(state):
    append_history(state, [14, 2, 15])
    tokens = make_token_batch(rows=[0], positions=[21], kv_indices=[22], ancestor_masks=[~0b10])
    assert add_biases(state, tokens)[1][0].tolist() == [16] * 4 + [NO_MATCH] * 12


def test_accepted_token_reaches_siblings_and_updates_the_biases(state):
    append_history(state, [14])
    tokens = make_token_batch(rows=[0], positions=[20])
    add_biases(state, tokens)
    candidates = torch.zeros(1, MAX_CANDIDATE_COUNT, 2)
    candidates[0, 0, 0] = 15
    sampled = make_sampler_output(1)._replace(
        token_id=make_int32_tensor([33]), accepted_slot=make_int32_tensor([0])
    )
    state["ngrams"] = assert_kernel_matches_reference(
        "insert_accepted_ngrams",
        tokens=tokens,
        sampled=sampled,
        candidates=candidates,
        parent_count=1,
        learning_rate=0.25,
        **state,
    )["ngrams"]
    assert state["ngrams"].biases.tolist() == [0.75] * 2 + [1] * 14

    _, matches = add_biases(state, make_token_batch(rows=[0, 1, 2], positions=[20] * 3))
    assert matches[0].tolist() == [33] * 16
    assert matches[1].tolist() == [15, 33] + [NO_MATCH, 33] * 7
    assert matches[2].tolist() == [NO_MATCH] * 16
