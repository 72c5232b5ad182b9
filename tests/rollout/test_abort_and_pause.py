"""`abort_request`, `pause_generation`, and weight updates under running requests."""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout import SampleError
from rollout.sample_names import SampleNames
from tests.utils.assertions import (
    assert_close,
    assert_matches,
    compute_next_logits,
    compute_response_logprobs,
)
from tests.utils.draft_models import get_meta_info
from tests.utils.models import VOCAB_LIMIT, make_random_prompts
from tests.utils.processes import wait_until
from tests.utils.results import LONG_SAMPLING, SEEDED_SAMPLING, get_finish_types
from tests.utils.stepping import (
    TIMEOUT_SECONDS,
    StepLimiter,
    assert_no_page_is_lost,
    get_engine_loop,
)

STEP_COUNTS_BY_STAGE = {
    "queued": 0,
    "prefilling": 2,
    "decoding": 12,
    "preempted": 88,
    "retract": 12,
    "in_place": 12,
    "finished": 10_000,
}


@pytest.mark.parametrize("stage", STEP_COUNTS_BY_STAGE)
def test_aborted_group_frees_its_pages_and_can_be_continued(make_engine, submit_request, stage):
    engine = make_engine(chunked_prefill_size=16, max_total_tokens=432)
    (prompt,) = make_random_prompts(100)
    greedy = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 90}
    expected = engine.generate(input_ids=prompt, sampling_params=greedy)["output_ids"]
    limiter = StepLimiter(engine)
    engine.flush_cache()
    call = submit_request(engine, prompt, "group", n=4, **greedy)
    limiter.allow(STEP_COUNTS_BY_STAGE[stage])
    if stage in ("retract", "in_place"):
        engine.pause_generation(stage)
    engine.abort_request("group")
    assert engine.load().kv_tokens == 0
    assert_no_page_is_lost(engine)
    engine.release_memory_occupation(["kv_cache"])

    results = call.result(TIMEOUT_SECONDS)
    assert set(get_finish_types(results)) == {"length" if stage == "finished" else "abort"}
    has_output = any(get_meta_info(results, "completion_tokens"))
    assert has_output == (stage not in ("queued", "prefilling"))
    was_retracted = any(get_meta_info(results, "num_retractions"))
    assert was_retracted == (stage in ("preempted", "retract", "finished"))

    engine.resume_memory_occupation()
    engine.continue_generation()
    limiter.release()
    for result in results:
        output_ids = result["output_ids"]
        assert len(result["meta_info"]["output_token_logprobs"]) == len(output_ids)
        sampling = greedy | {"max_new_tokens": 90 - len(output_ids)}
        continuation = engine.generate(input_ids=prompt + output_ids, sampling_params=sampling)
        assert output_ids + continuation["output_ids"] == expected


def test_abort_by_sample_id_leaves_other_samples_running(make_engine, submit_request):
    engine = make_engine(chunked_prefill_size=16)
    (prompt,) = make_random_prompts(60)
    limiter = StepLimiter(engine)
    output_options = {"logprob_start_len": 0}
    group_call = submit_request(engine, prompt, "a", output_options, n=2)
    single_call = submit_request(engine, prompt, "a1", output_options)
    limiter.allow(1)
    engine.abort_request("a_0_0")
    engine.abort_request("unknown")
    limiter.release()
    results = [*group_call.result(TIMEOUT_SECONDS), single_call.result(TIMEOUT_SECONDS)]
    assert get_finish_types(results) == ["abort", "length", "length"]
    input_logprobs = get_meta_info(results, "input_token_logprobs")
    assert [len(logprobs) for logprobs in input_logprobs] == [0, 60, 60]
    with pytest.raises(ValueError, match="abort_all"):
        engine.abort_request()


def test_abort_by_generated_id_ends_one_streamed_sample(engine):
    limiter = StepLimiter(engine)
    stream = engine.generate(None, SEEDED_SAMPLING | {"n": 2}, [1], stream=True)
    limiter.allow(3)
    first_chunk = next(stream)
    engine.abort_request(first_chunk["meta_info"]["id"])
    limiter.release()
    last_chunks = {chunk["index"]: chunk for chunk in stream}
    assert get_finish_types([last_chunks.pop(first_chunk["index"])]) == ["abort"]
    assert get_finish_types(last_chunks.values()) == ["length"]


def test_abort_by_rid_inspects_only_calls_with_that_rid(engine, submit_request, monkeypatch):
    engine.pause_generation()
    calls = [submit_request(engine, [1], rid=f"call_{index % 50}") for index in range(100)]
    inspected_names = set()
    find_indices = SampleNames.find_indices

    def record_and_find(names, name):
        inspected_names.add(names)
        return find_indices(names, name)

    monkeypatch.setattr(SampleNames, "find_indices", record_and_find)
    engine.abort_request("call_7")
    results = [calls[index].result(TIMEOUT_SECONDS) for index in (7, 57)]
    assert get_finish_types(results) == ["abort", "abort"]
    assert engine.load().waiting == 98
    assert len(inspected_names) == 2


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_tokens_report_the_weight_version_that_sampled_them(
    device_engine, submit_request, other_policy, mode
):
    engine = device_engine
    limiter = StepLimiter(engine)
    (prompt,) = make_random_prompts(40)
    call = submit_request(engine, prompt, max_new_tokens=40)
    limiter.allow(5)
    engine.pause_generation(mode)
    engine.update_weights_from_tensor(other_policy, weight_version="new")
    engine.continue_generation()
    limiter.release()

    result = call.result(TIMEOUT_SECONDS)
    old_span, new_span = result["meta_info"]["weight_versions"]
    boundary = 5 if engine.device.type == "cpu" else old_span["end"]
    assert old_span == {"version": "0", "start": 0, "end": boundary}
    assert new_span == {"version": "new", "start": boundary, "end": 40}

    # Only a retracted request recomputes its KV, and only that KV may be reused.
    logprobs = [logprob for logprob, _, _ in result["meta_info"]["output_token_logprobs"]]
    expected = compute_response_logprobs(other_policy, prompt, result["output_ids"], VOCAB_LIMIT)
    max_error = (expected.new_tensor(logprobs) - expected)[boundary:].abs().max().item()
    assert (max_error < 1e-4) == (mode == "retract")
    cached_tokens = assert_matches(engine, other_policy, [prompt]).report.cached_tokens
    assert (cached_tokens == 0) == (mode == "in_place")


def test_async_call_waits_through_pause_and_release(
    engine_per_placement, submit_request, other_policy
):
    engine = engine_per_placement
    running_call = submit_request(engine, [1], n=16, **LONG_SAMPLING)
    engine.pause_generation()
    assert set(get_finish_types(running_call.result(TIMEOUT_SECONDS))) == {"abort"}
    engine.release_memory_occupation()
    waiting_call = submit_request(engine, [3, 4], temperature=0)
    with pytest.raises(RuntimeError, match="paused"):
        engine.rollout([1])
    with pytest.raises(RuntimeError, match="released"):
        engine.continue_generation()
    assert engine.load().paused
    assert engine.load().waiting == 1
    assert not waiting_call.done()

    with engine.awake(other_policy):
        engine.continue_generation()
        output_ids = waiting_call.result(TIMEOUT_SECONDS)["output_ids"]
    logits = compute_next_logits(other_policy, [3, 4], output_ids, VOCAB_LIMIT)
    assert output_ids == logits.argmax(1).tolist()
    with pytest.raises(RuntimeError, match="released"):
        submit_request(engine, [1]).result(TIMEOUT_SECONDS)


def test_update_waits_for_running_requests_until_they_are_aborted(
    engine, submit_request, other_policy
):
    limiter = StepLimiter(engine)
    call = submit_request(engine, [1], **LONG_SAMPLING)
    limiter.allow(4)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(engine.update_weights_from_tensor, other_policy)
        time.sleep(0.1)
        engine.check_health()
        assert not update.done()
        engine.abort_request(abort_all=True)
        update.result(TIMEOUT_SECONDS)
    assert [span["version"] for span in call.result()["meta_info"]["weight_versions"]] == ["0"]


def test_failed_update_fails_the_calls_that_waited_for_it(engine, submit_request, policy):
    engine.begin_weight_update()
    call = submit_request(engine, [1])
    tensors = itertools.chain(policy.named_parameters(), [("unknown", policy.lm_head.weight)])
    with pytest.raises(ValueError):
        engine.update_weights_from_tensor(tensors)
    with pytest.raises(RuntimeError, match="missing"):
        engine.end_weight_update()
    with pytest.raises(RuntimeError, match="missing"):
        call.result(TIMEOUT_SECONDS)


def test_rollout_aborted_by_another_thread_raises_and_can_be_continued(engine):
    expected = engine.rollout([1], n=2, **SEEDED_SAMPLING)
    limiter = StepLimiter(engine)
    engine_loop = get_engine_loop(engine)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(engine.rollout, [1], n=2, **SEEDED_SAMPLING)
        assert wait_until(lambda: engine_loop.status.is_runnable, TIMEOUT_SECONDS)
        limiter.allow(4)
        engine.abort_request(abort_all=True)
        with pytest.raises(SampleError, match="aborted") as error_info:
            call.result(TIMEOUT_SECONDS)
    limiter.release()
    batch = engine.rollout([], unfinished=error_info.value.batch.unfinished)
    assert_close(batch.logprobs, expected.logprobs)


def test_update_completes_under_steady_traffic(engine, other_policy):
    async def run_client(index):
        sampling = SEEDED_SAMPLING | {"max_new_tokens": 3 + index}
        weight_version = None
        while weight_version != "new":
            result = await engine.async_generate(None, sampling, [1])
            weight_version = result["meta_info"]["weight_version"]

    async def update_weights():
        await asyncio.sleep(0.05)
        await asyncio.to_thread(
            engine.update_weights_from_tensor, other_policy, weight_version="new"
        )

    async def run_all():
        tasks = asyncio.gather(update_weights(), *map(run_client, range(6)))
        await asyncio.wait_for(tasks, TIMEOUT_SECONDS)

    asyncio.run(run_all())
    assert engine.weight_version == "new"


def test_abort_admits_no_other_call_before_a_waiting_update(engine, other_policy, submit_request):
    limiter = StepLimiter(engine)
    submit_request(engine, [1], rid="first")

    async def generate_behind_update():
        update = asyncio.create_task(
            asyncio.to_thread(engine.update_weights_from_tensor, other_policy, None, True, 9)
        )
        while get_engine_loop(engine)._idle_waiter_count == 0:
            await asyncio.sleep(0.001)
        later_call = asyncio.create_task(engine.async_generate(None, SEEDED_SAMPLING, [2]))
        await asyncio.sleep(0)
        engine.abort_request("first")
        limiter.release()
        await update
        return await later_call

    assert asyncio.run(generate_behind_update())["meta_info"]["weight_version"] == "9"


def test_call_aborted_during_pause_reports_newest_version(engine, other_policy, submit_request):
    engine.pause_generation("retract")
    call = submit_request(engine, [1])
    engine.begin_weight_update()
    engine.update_weights_from_tensor(other_policy, weight_version="new")
    engine.end_weight_update()
    engine.abort_request(abort_all=True)
    assert call.result(TIMEOUT_SECONDS)["meta_info"]["weight_version"] == "new"
