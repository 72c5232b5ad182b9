"""The scheduler on seeded workloads. `FakeDevice` checks every KV read and write."""

import time
from dataclasses import replace

import numpy as np
import pytest

from rollout.engine.resolved_config import MAX_DRAFT_DEPTH
from rollout.engine.scheduler.draft_tree import NO_DRAFT_TREE, build_draft_tree
from tests.utils.fake_device import (
    FAKE_VOCAB_SIZE,
    NAN_TOKEN_ID,
    FakeDevice,
    generate_full_sequence,
)
from tests.utils.models import TOKEN_STRINGS, make_random_prompts
from tests.utils.scheduling import CPU_LIKE_CONFIG, GPU_LIKE_CONFIG, make_request, make_samples

TREES = [
    NO_DRAFT_TREE,
    build_draft_tree(depth=1, top_k=1, node_count=2),
    build_draft_tree(depth=3, top_k=3, node_count=8),
    build_draft_tree(depth=MAX_DRAFT_DEPTH, top_k=2, node_count=16),
]
STOP_CONDITIONS = [
    {},
    {},
    {"stop_token_ids": (3,)},
    {"stop": (TOKEN_STRINGS[1] + TOKEN_STRINGS[2], TOKEN_STRINGS[7])},
]


@pytest.fixture(params=[CPU_LIKE_CONFIG, GPU_LIKE_CONFIG], ids=["cpu-like", "gpu-like"])
def config(request):
    return request.param


def get_request_ids(samples):
    return [sample.request.request_id for sample in samples]


def get_expected_result(request):
    """Return the output token ids and the finish reason that `request` must have."""
    output = generate_full_sequence(request)[request.prompt_length :].tolist()
    if output and NAN_TOKEN_ID in request.prompt_token_ids:
        return [], "abort"
    text = ""
    for length, token_id in enumerate(output, 1):
        text += TOKEN_STRINGS[token_id]
        has_stop_string = text.endswith(request.sampling_params.stop_strings)
        if token_id in request.stop_token_ids or has_stop_string:
            return output[:length], "stop"
    return output, "length"


def assert_each_finished_once(requests, finished):
    assert sorted(get_request_ids(finished)) == [request.request_id for request in requests]
    for sample in finished:
        result = (sample.output_token_ids.tolist(), sample.finish_reason)
        assert result == get_expected_result(sample.request)
        assert np.array_equal(sample.logprobs, -sample.output_token_ids)


def run_requests(device, requests):
    """Run `requests` to completion, check their results, and return them in finishing order."""
    device.scheduler.add_samples(make_samples(requests))
    finished = device.run_until_idle()
    assert_each_finished_once(requests, finished)
    return finished


def make_random_group(rng, known_sequences, context_length):
    """Return requests for one prompt, which often extends one of `known_sequences`."""
    prefix = known_sequences[rng.integers(len(known_sequences))]
    if rng.random() < 0.5:
        prefix = prefix[: rng.integers(len(prefix) + 1)]
    suffix = rng.integers(FAKE_VOCAB_SIZE, size=rng.choice([0, 1, 30]))
    prompt = [*prefix, *suffix][:context_length] or [0]
    group = []
    for _ in range(rng.choice([1, 1, 3, 12])):
        max_new_tokens = min(int(rng.choice([0, 1, 5, 20, 90])), context_length - len(prompt))
        stop_condition = STOP_CONDITIONS[rng.integers(len(STOP_CONDITIONS))]
        seed = int(rng.integers(1 << 30))
        group.append(make_request(prompt, max_new_tokens, seed, **stop_condition))
    known_sequences.append(generate_full_sequence(group[0]).tolist())
    return group


def make_random_device(config, seed, rng):
    """Return a device whose page size, cache size, batch limits and trees depend on `seed`."""
    page_size = [1, 4, 16, 64][seed % 4]
    kv_token_capacity = [320, 640, 4096][seed % 3]
    row_count = int(rng.choice([1, 5, 32, 32, 48]))
    config = replace(
        config,
        page_size=page_size,
        page_count=kv_token_capacity // page_size,
        context_length=320,
        max_running_requests=row_count,
        max_prefill_tokens=int(rng.choice([7, 64, 512])),
        max_decode_tokens=row_count * (2 if seed % 5 == 0 else 16),
    )
    return FakeDevice(config, TREES if seed >= 24 else [NO_DRAFT_TREE])


def run_random_workload(device, seed, rng, transform_request=lambda request: request):
    """Submit random groups while the device runs. Return all requests and finished samples."""
    known_sequences = make_random_prompts(150, 70, 0, seed=seed)
    requests = []
    finished = []
    for _ in range(5):
        new_requests = []
        for _ in range(3):
            group = make_random_group(rng, known_sequences, context_length=320)
            new_requests += map(transform_request, group)
        device.scheduler.add_samples(make_samples(new_requests))
        requests += new_requests
        for _ in range(rng.choice([1, 10, 100])):
            if device.is_busy:
                finished += device.run_step()
    return requests, finished + device.run_until_idle()


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.slow
def test_random_workload_leaks_no_page_and_reads_correct_kv(config, seed):
    rng = np.random.default_rng(seed)
    device = make_random_device(config, seed, rng)
    assert_each_finished_once(*run_random_workload(device, seed, rng))


@pytest.mark.parametrize("trees", [[NO_DRAFT_TREE], TREES], ids=["no-drafts", "drafts"])
@pytest.mark.parametrize("page_size", [1, 16])
def test_full_cache_preempts_newer_requests_which_still_finish(config, page_size, trees):
    device = FakeDevice(replace(config, page_size=page_size, page_count=640 // page_size), trees)
    first, second, third = make_random_prompts(140, 10, 33)
    prompts = [first, second, first, third, first, first]
    requests = [make_request(prompt, 200, seed) for seed, prompt in enumerate(prompts)]
    finished = run_requests(device, requests)
    assert any(sample.preemption_count > 0 for sample in finished)
    oldest_sample = min(finished, key=lambda sample: sample.request.request_id)
    assert oldest_sample.preemption_count == 0


@pytest.mark.parametrize("tree", TREES, ids=lambda tree: f"depth-{tree.depth}")
def test_verify_steps_and_accepted_drafts_sum_to_output_length(config, tree):
    requests = [make_request(prompt, 100) for prompt in make_random_prompts(1, 20, 70)]
    has_drafts = tree.depth > 0
    for sample in run_requests(FakeDevice(config, [tree]), requests):
        assert sample.verify_step_count + sample.accepted_draft_count == (100 if has_drafts else 0)
        assert (sample.accepted_draft_count > 0) == has_drafts


@pytest.mark.parametrize("tree", [NO_DRAFT_TREE, TREES[-1]], ids=["no-drafts", "drafts"])
def test_request_can_fill_entire_cache(config, tree):
    device = FakeDevice(replace(config, page_count=4, context_length=64), [tree])
    prompts = make_random_prompts(1, 63, 64, 32)
    finished = run_requests(device, [make_request(prompt, 64 - len(prompt)) for prompt in prompts])
    assert [len(sample.token_ids) for sample in finished] == [64] * 4


@pytest.mark.parametrize("prompt_length", [1, 16, 17, 150])
def test_equal_prompts_are_prefilled_once_even_if_not_adjacent(config, prompt_length):
    device = FakeDevice(config)
    prompts = make_random_prompts(prompt_length, prompt_length)
    run_requests(device, [make_request(prompt, 5, seed) for seed in range(8) for prompt in prompts])
    assert device.prefilled_token_count == 2 * (prompt_length - 1)
    assert device.max_batch_row_count == 16


def test_common_prefix_is_prefilled_once_and_uses_cascade_attention(config):
    device = FakeDevice(config)
    system_prompt, *questions = make_random_prompts(320, *[9] * 12)
    run_requests(device, [make_request(system_prompt + question, 5) for question in questions])
    assert device.prefilled_token_count == 320 + 12 * 8
    assert device.prefix_item_count > 0


def test_least_recently_used_prefix_is_evicted_first(config):
    device = FakeDevice(replace(config, page_count=10, context_length=160))
    first, second, third = make_random_prompts(65, 65, 65)
    cached_counts = []
    for prompt in [first, second, first, third, first, second]:
        [sample] = run_requests(device, [make_request(prompt, 1)])
        cached_counts.append(sample.cached_token_count)
    assert cached_counts == [0, 0, 64, 0, 64, 16]


def test_freed_rows_are_refilled_while_long_request_runs(config):
    long_prompt, *short_prompts = make_random_prompts(*[5] * 13)
    long_request = make_request(long_prompt, 200)
    short_requests = [make_request(prompt, 3) for prompt in short_prompts]
    device = FakeDevice(replace(config, max_running_requests=2))
    finished = run_requests(device, [long_request, *short_requests])
    expected_ids = [request.request_id for request in [*short_requests, long_request]]
    assert get_request_ids(finished) == expected_ids


def test_prefill_delay_is_bounded_and_shorter_for_more_waiting_requests():
    device = FakeDevice(GPU_LIKE_CONFIG)
    scheduler = device.scheduler
    scheduler.add_samples(make_samples(make_request([1, 2], 300, seed) for seed in range(24)))
    device.run_step()

    def get_max_length():
        return max(len(sample.token_ids) for sample in scheduler.get_running_samples())

    def count_steps_until_admitted(request_count):
        initial_length = get_max_length()
        expected_running_count = scheduler.running_count + request_count
        scheduler.add_samples(make_samples(make_request([3, 4], 300) for _ in range(request_count)))
        while scheduler.running_count < expected_running_count:
            device.run_step()
        return get_max_length() - initial_length

    delay_of_one = count_steps_until_admitted(1)
    delay_of_six = count_steps_until_admitted(6)
    assert 0 < delay_of_six < delay_of_one <= 24


def test_prefill_is_shared_only_among_equal_cache_salts(config):
    device = FakeDevice(config)
    [prompt] = make_random_prompts(40)
    salts = [None, "a", "b", ""] * 2
    run_requests(device, [make_request(prompt, 5, cache_salt=salt) for salt in salts])
    assert device.prefilled_token_count == 4 * 39


def test_cached_prompt_and_output_match_only_with_equal_cache_salt(config):
    device = FakeDevice(config)
    [prompt] = make_random_prompts(40)
    [first_turn] = run_requests(device, [make_request(prompt, 30, cache_salt="a")])
    cached_counts = {}
    for salt in [None, "b", "a"]:
        [sample] = run_requests(device, [make_request(first_turn.token_ids, 1, cache_salt=salt)])
        cached_counts[salt] = sample.cached_token_count
    assert cached_counts == {None: 0, "b": 0, "a": 64}


@pytest.mark.parametrize("seed", range(22, 26))
def test_random_workload_never_reads_kv_of_another_cache_salt(config, seed):
    rng = np.random.default_rng(seed)
    device = make_random_device(config, seed, rng)

    def add_salt(request):
        return replace(request, cache_salt=[None, "a", "b"][request.seed % 3])

    assert_each_finished_once(*run_random_workload(device, seed, rng, add_salt))


@pytest.mark.parametrize("seed", range(20, 28))
def test_random_workload_fails_only_requests_with_nan_tokens(config, seed):
    rng = np.random.default_rng(seed)
    device = make_random_device(config, seed, rng)

    def insert_nan_token(request):
        if request.seed % 3 > 0:
            return request
        prompt = request.prompt_token_ids.copy()
        prompt[max(len(prompt) - 2, 0)] = NAN_TOKEN_ID
        return replace(request, prompt_token_ids=prompt)

    assert_each_finished_once(*run_random_workload(device, seed, rng, insert_nan_token))


def test_abort_removes_only_given_running_prefilling_and_waiting_requests(config):
    device = FakeDevice(replace(config, max_running_requests=4, max_prefill_tokens=8))
    short_prompt, long_prompt = make_random_prompts(5, 200)
    requests = [make_request(short_prompt, 50, seed) for seed in range(2)]
    requests += [make_request(long_prompt, 5, seed) for seed in range(5)]
    device.scheduler.add_samples(make_samples(requests))
    device.run_step()
    device.wait_for_pending_steps()
    assert device.scheduler.running_count == 4

    aborted_ids = [request.request_id for request in requests[::2]]
    aborted = device.scheduler.abort_requests([*aborted_ids, aborted_ids[0], -1])
    assert get_request_ids(aborted) == aborted_ids
    assert {sample.finish_reason for sample in aborted} == {"abort"}
    assert_each_finished_once(requests[1::2], device.run_until_idle())


def test_abort_time_does_not_grow_with_queue_length():
    def measure_abort_seconds(waiting_count):
        scheduler = FakeDevice(CPU_LIKE_CONFIG).scheduler
        requests = [make_request([1, 2], 5) for _ in range(waiting_count)]
        scheduler.add_samples(make_samples(requests))
        durations = []
        for request in requests[-200:]:
            start = time.perf_counter()
            scheduler.abort_requests([request.request_id])
            durations.append(time.perf_counter() - start)
        return np.median(durations)

    # A scan of the queue would make this ratio about 200.
    assert measure_abort_seconds(20_000) < 10 * measure_abort_seconds(200)


def test_failed_page_lease_returns_pages_and_restores_page_table(config):
    device = FakeDevice(config)
    requests = [make_request(prompt, 60) for prompt in make_random_prompts(40, 3)]
    device.scheduler.add_samples(make_samples(requests))
    device.run_step()
    device.wait_for_pending_steps()
    with pytest.raises(ZeroDivisionError), device.scheduler.lease_pages() as lease:
        lease.free_pages(lease.allocate_pages(3))
        lease.allocate_pages(lease.available_page_count)
        device.clear_page_table()
        raise ZeroDivisionError
    device.scheduler.check_invariants()
    assert_each_finished_once(requests, device.run_until_idle())
