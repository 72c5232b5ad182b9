"""`Engine.score` with padded inputs, and `Engine.async_score`."""

import asyncio

import pytest

from rollout.calls import size_estimate
from tests.utils.assertions import assert_close, compute_response_logprobs, get_samples
from tests.utils.models import VOCAB_LIMIT, make_random_prompts
from tests.utils.processes import wait_until


@pytest.fixture
def batch(engine):
    """Both its prompts and its responses are padded."""
    token_limits = [{"max_new_tokens": 9}, {"max_new_tokens": 2}]
    prompts = make_random_prompts(3, 20)
    return engine.rollout(prompts, token_limits, labels="ab", n=2, ignore_eos=True)


def test_scored_batch_keeps_its_layout_and_has_the_current_logprobs(engine, batch, other_policy):
    engine.update_weights_from_tensor(other_policy)
    scored = engine.score(batch)
    for field in ("prompt_ids", "prompt_mask", "response_ids", "response_mask"):
        assert getattr(scored, field).equal(getattr(batch, field))
    assert scored.labels == batch.labels
    assert scored.texts == batch.texts
    for prompt, response, logprobs in get_samples(scored):
        expected = compute_response_logprobs(other_policy, prompt, response, VOCAB_LIMIT)
        assert_close(logprobs, expected)


def test_padded_tensors_with_masks_give_the_sampled_logprobs(engine, batch):
    scored = engine.score(
        batch.prompt_ids,
        batch.response_ids.numpy(),
        prompt_mask=batch.prompt_mask.long(),
        response_mask=batch.response_mask.numpy(),
    )
    assert_close(scored.logprobs, batch.logprobs)


def test_padded_tensors_without_masks_are_rejected(engine, batch):
    with pytest.raises(ValueError, match=r"prompts is a two-dimensional.*prompt_mask="):
        engine.score(batch.prompt_ids, batch.response_ids)
    with pytest.raises(ValueError, match=r"responses is a two-dimensional.*response_mask="):
        engine.score(batch.prompt_ids, batch.response_ids, prompt_mask=batch.prompt_mask)


def test_responses_are_given_exactly_when_there_is_no_batch(engine, batch):
    with pytest.raises(ValueError, match="takes no responses"):
        engine.score(batch, batch.response_ids)
    with pytest.raises(ValueError, match="needs prompts and responses"):
        engine.score([[1]])


def test_empty_batch_gives_empty_scores(engine):
    assert engine.score(engine.rollout([])).logprobs.shape == (0, 0)


def test_scored_selection_keeps_its_extra_padding(engine, batch):
    for selection in (batch[:2], batch[2:]):
        scored = engine.score(selection, return_entropy=True, top_logprobs_num=2)
        assert scored.input_ids.equal(selection.input_ids)
        assert scored.entropies.shape == scored.top_logprobs.shape[:2] == selection.logprobs.shape
        assert_close(scored.logprobs, selection.logprobs)


@pytest.mark.parametrize("is_large", [False, True])
def test_async_score_equals_score(engine, batch, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(size_estimate, "MAX_BLOCKING_NANOSECONDS", 0)
    expected = engine.score(batch, temperature=0.5, top_logprobs_num=3)
    scored = asyncio.run(engine.async_score(batch, temperature=0.5, top_logprobs_num=3))
    assert_close(scored.logprobs, expected.logprobs)
    assert scored.top_token_ids.equal(expected.top_token_ids)
    assert scored.labels == batch.labels
    assert scored.report.prompt_tokens == expected.report.prompt_tokens
    assert len(asyncio.run(engine.async_score([], []))) == 0
    with pytest.raises(ValueError, match=r"responses\[0\].*-1"):
        asyncio.run(engine.async_score([1], [-1]))


def test_async_score_waits_during_a_pause_and_can_be_cancelled(engine, batch, other_policy):
    async def score_across_update():
        engine.pause_generation()
        scoring_task = asyncio.create_task(engine.async_score(batch))
        cancelled_task = asyncio.create_task(engine.async_score([1, 2], [3]))
        await asyncio.sleep(0)
        cancelled_task.cancel()
        await asyncio.wait([cancelled_task])
        wait_until(lambda: engine.load().aborted == 1, timeout_seconds=30)
        assert not scoring_task.done()
        engine.update_weights_from_tensor(other_policy, weight_version="new")
        engine.continue_generation()
        return await scoring_task

    scored = asyncio.run(score_across_update())
    assert scored.weight_version == "new"
    assert_close(scored.logprobs, engine.score(batch).logprobs)
