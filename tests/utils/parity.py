"""Compares the seeded samples of two engines."""

from tests.utils.assertions import assert_close, get_responses


def assert_same_seeded_samples(engine, reference_engine, prompts, **sampling):
    sampling = {"n": 2, "sampling_seed": 7} | sampling
    batch = engine.rollout(prompts, **sampling)
    expected = reference_engine.rollout(prompts, **sampling)
    assert get_responses(batch) == get_responses(expected)
    assert_close(batch.logprobs, expected.logprobs)
