"""How the engine seed, the request seed and the prefix determine the sampling noise."""

import torch

from tests.utils.assertions import get_responses
from tests.utils.models import VOCAB_SIZE, make_random_prompts, set_logits

DEFAULT_PARAMS = {"n": 8, "max_new_tokens": 32, "temperature": 5, "ignore_eos": True}


def sample_responses(engine, prompts=(9,), per_prompt_params=None, **params):
    batch = engine.rollout(prompts, per_prompt_params, **DEFAULT_PARAMS | params)
    return [tuple(response) for response in get_responses(batch)]


def test_unseeded_samples_differ_within_group_and_across_calls_and_engines(make_engine):
    responses = set()
    for seed in (None, None, 0, 1):
        engine = make_engine(random_seed=seed)
        for _ in range(2):
            responses.update(sample_responses(engine))
    assert len(responses) == 64


def test_engine_seed_reproduces_sequence_of_calls(make_engine):
    def run_calls():
        engine = make_engine()
        return [sample_responses(engine), sample_responses(engine, [[9], [9]])]

    first_run = run_calls()
    assert run_calls() == first_run
    assert len(set(first_run[1])) == 16


def test_seeded_request_is_independent_of_other_requests_in_batch(device_engine):
    expected = sample_responses(device_engine, sampling_seed=1)
    distinct_responses = set(expected)
    for other_seed in (2, 0):
        distinct_responses.update(sample_responses(device_engine, sampling_seed=other_seed))
    assert len(distinct_responses) == 24
    assert sample_responses(device_engine, sampling_seed=1, n=2) == expected[:2]

    params = [{"top_k": 3}, {"sampling_seed": 1}, {"temperature": 0}, {"sampling_seed": 1}]
    responses = sample_responses(device_engine, [[4, 5], [9], [9], [9]], params)
    assert responses[8:16] == expected
    assert responses[24:] == expected


def test_seeded_request_is_unchanged_by_chunking_caching_and_preemption(make_engine):
    prompts = make_random_prompts(40)
    params = {
        "sampling_seed": 7,
        "n": 3,
        "max_new_tokens": 150,
        "temperature": 1,
        "frequency_penalty": 0.3,
    }
    expected = sample_responses(make_engine(), prompts, **params)
    engine = make_engine(random_seed=3, max_total_tokens=320, chunked_prefill_size=9, page_size=4)
    for _ in range(2):
        assert sample_responses(engine, prompts, **params) == expected
        assert engine.last_report.preemptions > 0


def test_equal_seeds_give_different_noise_after_different_prefixes(engine):
    set_logits(engine, torch.zeros(VOCAB_SIZE))
    responses = sample_responses(engine, [[1, 2, 9], [2, 1, 9], [9]], sampling_seed=1, n=1)
    assert len(set(responses)) == 3


def test_cache_salt_separates_cached_prefixes_without_changing_noise(engine):
    [prompt] = make_random_prompts(40)
    params = DEFAULT_PARAMS | {"n": 1, "sampling_seed": 1}
    results = [
        engine.generate(input_ids=prompt, sampling_params=params, cache_salt=salt)
        for salt in (None, "a", "b", "a")
    ]
    assert [result["meta_info"]["cached_tokens"] for result in results] == [0, 0, 0, 32]
    assert len({tuple(result["output_ids"]) for result in results}) == 1
