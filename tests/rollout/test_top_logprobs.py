"""The top logprobs of `rollout` and `score`, compared with transformers."""

import pickle

import pytest

from tests.utils.assertions import assert_close, compute_next_logits, get_samples
from tests.utils.models import PAD, VOCAB_LIMIT, make_random_prompts

TOP_COUNT = 4
OPTIONS = {"temperature": 0.7, "top_logprobs_num": TOP_COUNT}


def assert_top_logprobs_match(batch, model):
    assert batch.top_logprobs.shape == (*batch.response_ids.shape, TOP_COUNT)
    for row, (prompt, response, _) in enumerate(get_samples(batch)):
        logits = compute_next_logits(model, prompt, response, VOCAB_LIMIT)
        expected = (logits / OPTIONS["temperature"]).log_softmax(1).topk(TOP_COUNT)
        assert batch.top_token_ids[row, : len(response)].equal(expected.indices)
        assert_close(batch.top_logprobs[row, : len(response)], expected.values)
    assert (batch.top_logprobs[~batch.response_mask] == 0).all()
    assert (batch.top_token_ids[~batch.response_mask] == PAD).all()


def test_rollout_and_score_match_transformers(engine_per_placement, policy, other_policy):
    engine = engine_per_placement
    token_limits = [{"max_new_tokens": 9}, {"max_new_tokens": 2}]
    batch = engine.rollout(make_random_prompts(3, 20), token_limits, ignore_eos=True, **OPTIONS)
    assert_top_logprobs_match(batch, policy)
    engine.update_weights_from_tensor(other_policy)
    assert_top_logprobs_match(engine.score(batch, **OPTIONS), other_policy)


def test_continued_group_has_top_logprobs_for_all_tokens(engine, policy):
    token_limits = [{"max_new_tokens": 2}, {"max_new_tokens": 60}]
    batch = engine.rollout([[1], [2]], token_limits, ignore_eos=True, enough=1, **OPTIONS)
    unfinished = pickle.loads(pickle.dumps(batch.unfinished))
    with pytest.raises(ValueError, match="top_logprobs_num"):
        engine.rollout([], unfinished=unfinished)
    continued = engine.rollout([], unfinished=unfinished, **OPTIONS)
    assert_top_logprobs_match(continued, policy)
    assert continued.report.mean_response_length == 60


def test_top_count_is_limited_by_the_vocabulary(engine):
    batch = engine.score([[1], [2]], [[3], []], top_logprobs_num=1024)
    assert batch.top_logprobs.shape == (2, 1, VOCAB_LIMIT)
    assert_close(batch.top_logprobs[0, 0].exp().sum(), 1)
    with pytest.raises(ValueError, match="top_logprobs_num"):
        engine.score([1], [2], top_logprobs_num=1025)
