"""`Engine.submit_batch`, the call for trainer adapters."""

import asyncio

import numpy as np

from rollout import SampleError
from tests.utils.assertions import assert_close
from tests.utils.models import VOCAB_LIMIT, make_random_prompts
from tests.utils.processes import wait_until
from tests.utils.results import LONG_SAMPLING, SEEDED_SAMPLING
from tests.utils.stepping import TIMEOUT_SECONDS


def collect_results(result_iterator):
    async def read_all():
        return [result async for results in result_iterator for result in results]

    return sorted(asyncio.run(read_all()), key=lambda result: result.prompt_index)


def assert_same_top_logprobs(top_logprobs, expected_positions):
    expected = np.array([[entry[:2] for entry in position] for position in expected_positions])
    assert_close(top_logprobs.logprobs, expected[..., 0])
    assert top_logprobs.token_ids.tolist() == expected[..., 1].tolist()


def test_results_match_generate(engine_per_placement):
    engine = engine_per_placement
    prompts = [np.array(prompt, np.int32) for prompt in make_random_prompts(5, 30)]
    sampling = SEEDED_SAMPLING | {"top_k": 8, "presence_penalty": 1.0}
    result_iterator = engine.submit_batch(
        prompts,
        sampling,
        logprobs=["sampled", "raw"],
        top_logprobs_num=[0, 3],
        return_prompt_logprobs=[False, True],
        return_sampling_mask=[True, False],
    )
    plain_result, detailed_result = collect_results(result_iterator)

    options = {"return_logprob": True, "return_sampling_mask": True}
    expected = engine.generate(None, sampling, prompts[0], logprobs="sampled", **options)
    meta_info = expected["meta_info"]
    assert plain_result.finish_reason == "length"
    assert plain_result.token_ids.tolist() == expected["output_ids"]
    assert_close(plain_result.logprobs, [entry[0] for entry in meta_info["output_token_logprobs"]])
    sampling_masks = [mask.tolist() for mask in plain_result.sampling_masks]
    assert sampling_masks == meta_info["output_token_sampling_mask"]
    assert plain_result.top_logprobs is None
    assert plain_result.prompt_logprobs is None

    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 3}
    meta_info = engine.generate(None, sampling, prompts[1], logprobs="raw", **options)["meta_info"]
    assert detailed_result.logprobs.dtype == np.float32
    expected_logprobs = [entry[0] for entry in meta_info["output_token_logprobs"]]
    assert_close(detailed_result.logprobs, expected_logprobs)
    expected_logprobs = [entry[0] for entry in meta_info["input_token_logprobs"][1:]]
    assert_close(detailed_result.prompt_logprobs, expected_logprobs)
    assert_same_top_logprobs(detailed_result.top_logprobs, meta_info["output_top_logprobs"])
    assert_same_top_logprobs(
        detailed_result.prompt_top_logprobs, meta_info["input_top_logprobs"][1:]
    )


def test_invalid_or_failed_prompt_does_not_fail_the_others(engine):
    ban_all = {"logit_bias": dict.fromkeys(range(VOCAB_LIMIT), -np.inf)}
    sampling = [{}, {"top_p": 2}, ban_all, SEEDED_SAMPLING | {"n": 2}]
    results = collect_results(engine.submit_batch([[-1], [1], [1], [1]], sampling))
    assert [result.prompt_index for result in results] == [0, 1, 2, 3, 3]
    assert [result.finish_reason for result in results] == ["abort"] * 3 + ["length"] * 2
    assert [type(result.error) for result in results[:3]] == [ValueError, ValueError, SampleError]
    assert "top_p" in str(results[1].error)
    assert results[3].error is None


def test_samples_are_queued_without_an_event_loop_and_wait_during_a_pause(engine):
    assert collect_results(engine.submit_batch([])) == []
    engine.pause_generation()
    result_iterator = engine.submit_batch([[1], [2]], SEEDED_SAMPLING)
    assert engine.load().waiting == 2
    engine.continue_generation()
    assert [len(result.token_ids) for result in collect_results(result_iterator)] == [12, 12]


def test_closing_the_iterator_aborts_the_remaining_samples(engine):
    async def read_first_result():
        result_iterator = engine.submit_batch([[1], [2]], [{"max_new_tokens": 1}, LONG_SAMPLING])
        await anext(result_iterator)
        await result_iterator.aclose()

    asyncio.run(read_first_result())
    assert wait_until(lambda: engine.load().aborted == 1, TIMEOUT_SECONDS)
