"""Asynchronous calls, streams, and calls that are too large for the event loop."""

import asyncio
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from rollout import sglang_format
from rollout.engine.detokenizer import IncrementalDetokenizer
from rollout.input_processor import InputProcessor
from tests.utils.draft_models import assert_same_samples
from tests.utils.models import force_token_sequence, get_token_ids, make_random_prompts
from tests.utils.processes import wait_until
from tests.utils.results import LONG_SAMPLING, SEEDED_SAMPLING, get_finish_types
from tests.utils.stepping import TIMEOUT_SECONDS, StepLimiter

LARGE_SAMPLE_COUNT = 2500


def test_calls_from_two_event_loops_match_one_batch(engine_per_placement):
    engine = engine_per_placement
    prompts = make_random_prompts(*range(3, 90, 11))
    arguments = {"sampling_params": SEEDED_SAMPLING, "return_logprob": True}

    async def generate_each(prompts):
        calls = [engine.async_generate(input_ids=prompt, **arguments) for prompt in prompts]
        return await asyncio.gather(*calls)

    with ThreadPoolExecutor(2) as pool:
        coroutines = [generate_each(prompts[:4]), generate_each(prompts[4:])]
        first_results, second_results = pool.map(asyncio.run, coroutines)
    expected = engine.generate(input_ids=prompts, **arguments)
    assert_same_samples(first_results + second_results, expected)


def test_short_request_returns_while_long_request_runs(engine_per_placement, submit_request):
    engine = engine_per_placement
    long_call = submit_request(engine, [1], "long", n=32, **LONG_SAMPLING)
    short_result = submit_request(engine, [2], max_new_tokens=3).result(TIMEOUT_SECONDS)
    assert len(short_result["output_ids"]) == 3
    engine.abort_request("long")
    assert set(get_finish_types(long_call.result(TIMEOUT_SECONDS))) == {"abort"}
    load = engine.load()
    assert (load.running, load.waiting, load.kv_tokens) == (0, 0, 0)


def test_next_turn_reuses_kv_of_generated_tokens(engine, submit_request):
    (prompt,) = make_random_prompts(20)
    history = prompt + submit_request(engine, prompt, max_new_tokens=45).result()["output_ids"]
    assert submit_request(engine, [*history, 1, 2]).result()["meta_info"]["cached_tokens"] == 64


def test_stream_chunks_are_prefixes_of_the_final_result(engine_per_placement):
    engine = engine_per_placement
    arguments = {
        "input_ids": [1, 2],
        "sampling_params": SEEDED_SAMPLING | {"n": 2},
        "return_logprob": True,
    }

    async def collect_chunks():
        return [chunk async for chunk in await engine.async_generate(**arguments, stream=True)]

    expected_results = engine.generate(**arguments)
    for chunks in (asyncio.run(collect_chunks()), list(engine.generate(**arguments, stream=True))):
        for index, expected in enumerate(expected_results):
            *partial_chunks, last_chunk = (chunk for chunk in chunks if chunk["index"] == index)
            assert_same_samples([last_chunk], [expected])
            assert last_chunk["text"] == expected["text"]
            for chunk in partial_chunks:
                token_count = len(chunk["meta_info"]["output_token_logprobs"])
                assert chunk["meta_info"]["finish_reason"] is None
                assert expected["text"].startswith(chunk["text"])
                assert chunk["output_ids"] == expected["output_ids"][:token_count]


def test_stream_withholds_incomplete_character_and_stop_string_prefix(engine):
    force_token_sequence(engine, get_token_ids("s", "x", "<0xC3>", "<0xA9>", "y", "z", "w"))
    limiter = StepLimiter(engine)
    stream = engine.generate(
        input_ids=get_token_ids("s"), sampling_params={"stop": "yz"}, stream=True
    )
    limiter.allow(1)
    texts = []
    for _ in range(5):
        limiter.allow(1)
        texts.append(next(stream)["text"])
    assert texts == ["x", "x", "xé", "xé", "xé"]
    limiter.release()
    assert next(stream, None) is None


def test_stream_decodes_each_token_once(engine, monkeypatch):
    decoded_ids = []
    decode_tokens = IncrementalDetokenizer.decode_tokens

    def record_and_decode(detokenizer, token_ids, is_final):
        decoded_ids.extend(token_ids)
        return decode_tokens(detokenizer, token_ids, is_final)

    monkeypatch.setattr(IncrementalDetokenizer, "decode_tokens", record_and_decode)
    limiter = StepLimiter(engine)
    stream = engine.generate(input_ids=[1], sampling_params=SEEDED_SAMPLING, stream=True)
    limiter.allow(4)
    assert next(stream)["meta_info"]["finish_reason"] is None
    limiter.release()
    *_, last_chunk = stream
    assert decoded_ids == last_chunk["output_ids"]


def test_cancelling_task_or_closing_stream_aborts_samples(engine_per_placement, submit_request):
    engine = engine_per_placement
    arguments = {"input_ids": [1], "sampling_params": LONG_SAMPLING | {"n": 8}, "stream": True}

    async def close_unread_stream():
        stream = await engine.async_generate(**arguments)
        await stream.aclose()

    initial_load = engine.load()
    call = submit_request(engine, [1], n=8, **LONG_SAMPLING)
    call.cancel()
    with pytest.raises(CancelledError):
        call.result()
    asyncio.run(close_unread_stream())
    engine.generate(**arguments).close()
    assert wait_until(lambda: engine.load().aborted == initial_load.aborted + 24, TIMEOUT_SECONDS)
    assert engine.load().finished == initial_load.finished


def test_requests_share_kv_only_if_cache_salts_are_equal(engine_per_placement):
    (prompt,) = make_random_prompts(40, seed=7)

    def get_cached_counts(cache_salts):
        call = engine_per_placement.async_generate(
            input_ids=[prompt] * len(cache_salts),
            sampling_params={"max_new_tokens": 1},
            cache_salt=cache_salts,
        )
        return [result["meta_info"]["cached_tokens"] for result in asyncio.run(call)]

    assert get_cached_counts(["a", "b"]) == [0, 0]
    assert get_cached_counts(["a", "c", None]) == [32, 0, 0]
    result = engine_per_placement.generate(None, {"max_new_tokens": 1}, prompt, cache_salt="b")
    assert result["meta_info"]["cached_tokens"] == 32


def record_threads(monkeypatch, owner, name):
    """Return a set that collects the threads in which `owner.name` is called."""
    threads = set()
    function = getattr(owner, name)

    def record_and_call(*arguments, **keywords):
        threads.add(threading.current_thread())
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, record_and_call)
    return threads


@pytest.mark.parametrize(
    ("arguments", "is_large"),
    [
        ({"input_ids": [1], "sampling_params": {"n": 64}}, False),
        ({"input_ids": [1], "sampling_params": {"n": LARGE_SAMPLE_COUNT}}, True),
        ({"input_ids": [[1]] * LARGE_SAMPLE_COUNT}, True),
        ({"input_ids": [1], "sampling_params": {"stop_token_ids": [5] * 1_000_000}}, True),
        ({"prompt": ["x" * 400] * 200}, True),
        ({"prompt": [[{"role": "user", "content": "x" * 400}]] * 200}, True),
    ],
    ids=["small", "n", "prompts", "stop_token_ids", "texts", "chats"],
)
def test_only_large_calls_are_built_outside_the_event_loop(
    engine, monkeypatch, arguments, is_large
):
    async def generate_and_abort():
        task = asyncio.create_task(engine.async_generate(**arguments, rid="call"))
        await asyncio.sleep(0)
        engine.abort_request("call")  # Must find the call even if it is still being built.
        return await asyncio.wait_for(task, TIMEOUT_SECONDS)

    engine.pause_generation()
    threads = record_threads(monkeypatch, InputProcessor, "build_groups")
    results = asyncio.run(generate_and_abort())
    assert (threading.current_thread() not in threads) == is_large
    assert set(get_finish_types(results if isinstance(results, list) else [results])) == {"abort"}


@pytest.mark.parametrize("stream", [False, True])
def test_large_results_are_formatted_outside_the_event_loop(engine, monkeypatch, stream):
    async def generate_results():
        output = await engine.async_generate(None, {"n": LARGE_SAMPLE_COUNT}, [1], stream=stream)
        return [chunk async for chunk in output] if stream else output

    async def generate_and_abort():
        task = asyncio.create_task(generate_results())
        await asyncio.sleep(0)
        engine.abort_request(abort_all=True)
        return await task

    engine.pause_generation()
    threads = record_threads(monkeypatch, sglang_format, "format_result")
    assert len(asyncio.run(generate_and_abort())) == LARGE_SAMPLE_COUNT
    assert threading.current_thread() not in threads


def test_large_call_keeps_the_seeds_of_its_position_among_calls(make_engine, monkeypatch):
    sampling = {"n": 2, "max_new_tokens": 8, "ignore_eos": True}
    calls = [sampling | {"stop_token_ids": [5] * 500_000}, sampling]
    reference_engine = make_engine()
    expected = [reference_engine.generate(None, params, [1]) for params in calls]
    engine = make_engine()
    build_groups = InputProcessor.build_groups

    def build_slowly_in_background(*arguments):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)
        return build_groups(*arguments)

    async def generate_all():
        return await asyncio.gather(*(engine.async_generate(None, params, [1]) for params in calls))

    monkeypatch.setattr(InputProcessor, "build_groups", build_slowly_in_background)
    for results, expected_results in zip(asyncio.run(generate_all()), expected, strict=True):
        for result, expected_result in zip(results, expected_results, strict=True):
            assert result["output_ids"] == expected_result["output_ids"]


@pytest.mark.parametrize("stream", [False, True])
def test_invalid_large_call_raises(engine, stream):
    call = engine.async_generate(None, {"n": LARGE_SAMPLE_COUNT}, [-1], stream=stream)
    with pytest.raises(ValueError, match=r"input_ids\[0\].*-1"):
        asyncio.run(call)


def test_cancelling_large_call_while_it_is_built_aborts_it(engine):
    async def start_and_cancel():
        task = asyncio.create_task(engine.async_generate(None, {"n": LARGE_SAMPLE_COUNT}, [1]))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    engine.pause_generation()
    asyncio.run(start_and_cancel())
    assert wait_until(lambda: engine.load().aborted == LARGE_SAMPLE_COUNT, TIMEOUT_SECONDS)
    assert engine.load().waiting == 0
