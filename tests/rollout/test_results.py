"""The accepted forms of a prompt, and the results of `rollout` and `generate`."""

import gzip
import io
import json
import pickle
import sys
import time

import numpy as np
import pytest
import torch

from rollout import SampleError
from tests.utils.assertions import GREEDY, get_responses
from tests.utils.models import (
    BOS,
    EOS,
    PAD,
    force_token_sequence,
    get_token_ids,
    make_random_prompts,
)
from tests.utils.stepping import get_core, get_engine_loop


def test_batch_is_padded_and_grouped_by_prompt(device_engine):
    x, y, z = get_token_ids(*"xyz")
    force_token_sequence(device_engine, [9, x, y, z, EOS])
    batch = device_engine.rollout([[1, 2, z], [9]], [{"n": 2}, {}], max_new_tokens=3)
    assert batch.prompt_ids.tolist() == [[1, 2, z], [1, 2, z], [PAD, PAD, 9]]
    assert batch.prompt_mask.tolist() == [[True] * 3, [True] * 3, [False, False, True]]
    assert batch.response_ids.tolist() == [[EOS, PAD, PAD], [EOS, PAD, PAD], [x, y, z]]
    assert batch.response_mask.tolist() == [[True, False, False], [True, False, False], [True] * 3]
    assert batch.finish_reasons == ["stop", "stop", "length"]
    assert batch.texts == ["", "", "xyz"]
    assert batch.response_ids.dtype == torch.int64
    assert batch.logprobs.dtype == torch.float32
    assert batch.logprobs.shape == (3, 3)
    assert not batch.logprobs[~batch.response_mask].any()


def test_every_prompt_form_gives_the_same_sample(engine):
    token_ids = [BOS, *get_token_ids("h", "i")]
    prompts = [
        "hi",
        token_ids,
        tuple(token_ids),
        np.array(token_ids),
        torch.tensor(token_ids),
        list(np.array(token_ids)),
    ]
    sampling = GREEDY | {"max_new_tokens": np.int64(4), "top_p": 1, "top_k": None}
    expected = get_responses(engine.rollout([token_ids], **sampling))
    for prompt in prompts:
        assert get_responses(engine.rollout(prompt, **sampling)) == expected
    assert get_responses(engine.rollout(prompts, **sampling)) == expected * len(prompts)
    batch = engine.rollout(torch.tensor([token_ids]), prompt_mask=torch.ones(1, 3), **sampling)
    assert get_responses(batch) == expected


@pytest.mark.parametrize("make_array", [torch.tensor, np.array])
def test_padded_prompts_need_their_mask(engine, make_array):
    padded_ids = make_array([[PAD, PAD, 5], [6, 7, PAD]])
    mask = make_array([[0, 0, 1], [1, 1, 0]])
    sampling = GREEDY | {"max_new_tokens": 4}
    expected = get_responses(engine.rollout([[5], [6, 7]], sampling))
    assert get_responses(engine.rollout(padded_ids, sampling, prompt_mask=mask)) == expected
    results = engine.generate(None, sampling, padded_ids, prompt_mask=mask)
    assert [result["output_ids"] for result in results] == expected

    with pytest.raises(ValueError, match=r"prompts is a two-dimensional.*prompt_mask="):
        engine.rollout(padded_ids)
    with pytest.raises(ValueError, match=r"input_ids is a two-dimensional.*prompt_mask="):
        engine.generate(input_ids=padded_ids)
    with pytest.raises(ValueError, match=r"prompt_mask has shape \(1, 3\).*\(2, 3\)"):
        engine.rollout(padded_ids, prompt_mask=mask[:1])
    with pytest.raises(ValueError, match="prompt_mask must be true or 1"):
        engine.rollout(padded_ids, prompt_mask=padded_ids)


def test_empty_prompt_list_gives_empty_result(engine):
    assert engine.rollout([]).response_ids.shape == (0, 0)
    assert engine.generate(input_ids=[]) == []


def test_generate_returns_sglang_format(engine):
    force_token_sequence(engine, [*get_token_ids(*"xyz"), EOS])
    result = engine.generate("x", rid="first", stream=False, image_data=None)
    meta_info = result.pop("meta_info")
    assert result == {"text": "yz", "output_ids": [*get_token_ids(*"yz"), EOS]}
    expected = {
        "id": "first",
        "prompt_tokens": 2,
        "completion_tokens": 3,
        "cached_tokens": 0,
        "num_retractions": 0,
    }
    assert meta_info.items() >= expected.items()
    assert meta_info["e2e_latency"] > 0
    assert "output_token_logprobs" not in meta_info

    assert [result["text"] for result in engine.generate(["x"])] == ["yz"]
    assert [result["text"] for result in engine.generate("x", {"n": 2})] == ["yz", "yz"]
    results = engine.generate(
        ["x", "y"], [{"n": 2}, {}], return_logprob=[False, True], top_logprobs_num=[0, 2]
    )
    assert [result["text"] for result in results] == ["yz", "yz", "z"]
    assert len({result["meta_info"]["id"] for result in results}) == 3
    has_top_logprobs = ["output_top_logprobs" in result["meta_info"] for result in results]
    assert has_top_logprobs == [False, False, True]
    assert results[2]["meta_info"]["input_token_logprobs"] == []


def test_generate_returns_no_text_under_skip_tokenizer_init(make_engine):
    engine = make_engine(skip_tokenizer_init=True)
    assert engine.tokenizer is None
    result = engine.generate(input_ids=[1], sampling_params={"max_new_tokens": 1})
    assert result.keys() == {"output_ids", "meta_info"}


def test_report_counts_tokens_times_and_cache_hits(device_engine):
    prompts = make_random_prompts(40, 10)
    shared_token_count = 2 * (39 + 9)
    for expected_cached_count in (shared_token_count, shared_token_count + 32):
        report = device_engine.rollout(prompts, n=3, max_new_tokens=5, ignore_eos=True).report
        assert report.prompt_tokens == 150
        assert report.cached_tokens == expected_cached_count
        assert report.generated_tokens == 30
        assert report.preemptions == 0
        assert report.prefill_seconds > 0
        assert report.decode_seconds > 0
        assert report.prefill_seconds + report.decode_seconds <= report.seconds
        assert report.tokens_per_second == 30 / report.seconds
        assert device_engine.last_report is report


@pytest.mark.parametrize(("is_terminal", "delay_seconds"), [(True, 2.1), (False, 2.1), (True, 0)])
def test_progress_bar_appears_only_for_long_calls_on_a_terminal(
    engine, monkeypatch, is_terminal, delay_seconds
):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    core = get_core(engine)
    original_step = core.step
    pending_delays = [delay_seconds]

    def delay_first_step():
        if pending_delays:
            time.sleep(pending_delays.pop())
        original_step()

    monkeypatch.setattr(core, "step", delay_first_step)
    engine.rollout([1], n=3, max_new_tokens=2, ignore_eos=True)
    if is_terminal and delay_seconds > 0:
        assert "3/3" in stderr.getvalue()
        assert ", 6 tokens, " in stderr.getvalue()
    else:
        assert stderr.getvalue() == ""


def test_one_rid_for_several_prompts_gives_distinct_ids(engine):
    results = engine.generate(None, {"max_new_tokens": 1}, [[1], [2]], rid="call")
    assert [result["meta_info"]["id"] for result in results] == ["call_0_0", "call_1_0"]


def test_batch_reports_the_version_that_sampled_it(engine, policy, monkeypatch):
    def relabel_after_last_sample(handle):
        monkeypatch.undo()
        engine.update_weight_version("b")

    with engine.awake(policy, weight_version=2):
        monkeypatch.setattr(get_engine_loop(engine), "cancel_call", relabel_after_last_sample)
        assert engine.rollout([1], max_new_tokens=2).weight_version == "2"
        assert engine.weight_version == "b"
        engine.update_weight_version(4)
    with engine.awake(policy):
        assert engine.weight_version == "5"


def test_sample_error_contains_the_other_samples(engine):
    ban_all = {"logit_bias": dict.fromkeys(range(engine.vocab_limit), -torch.inf)}
    with pytest.raises(SampleError, match="sample 1 failed") as error_info:
        engine.rollout([[1], [2]], [{}, ban_all], max_new_tokens=3, ignore_eos=True)
    assert error_info.value.batch.finish_reasons == ["length", "abort"]
    assert error_info.value.batch.response_mask.sum(1).tolist() == [3, 0]


def test_batch_can_be_pickled(engine):
    batch = engine.rollout([1], n=2, max_new_tokens=4)
    assert pickle.loads(pickle.dumps(batch)).texts == batch.texts


def test_stop_token_id_beyond_vocab_limit_is_ignored(engine):
    batch = engine.rollout(
        [1, 2], stop_token_ids=[engine.vocab_limit + 5], min_new_tokens=2, max_new_tokens=2
    )
    assert batch.response_mask.sum() == 2


def test_context_length_beyond_kv_capacity_is_rejected(make_engine):
    with pytest.raises(ValueError, match=r"holds 64 tokens.*context_length\D+100"):
        make_engine(context_length=100, max_total_tokens=64)


def test_profile_records_the_steps(device_engine, device, tmp_path):
    device_engine.rollout([1], max_new_tokens=2)
    device_engine.start_profile(tmp_path / "traces")
    with pytest.raises(RuntimeError, match="already"):
        device_engine.start_profile(tmp_path)
    device_engine.rollout([1], max_new_tokens=2)
    with gzip.open(device_engine.stop_profile()) as trace_file:
        event_names = {event["name"] for event in json.load(trace_file)["traceEvents"]}
    assert ("_paged_attention_kernel" if device == "cuda" else "aten::index_select") in event_names
    with pytest.raises(RuntimeError, match="start_profile"):
        device_engine.stop_profile()
