"""Swapping to host memory, and the order of preemption, on `FakeDevice`."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.scheduler.test_scheduler import (
    TREES,
    assert_each_finished_once,
    run_random_workload,
    run_requests,
)
from tests.utils.fake_device import NAN_TOKEN_ID, FakeDevice
from tests.utils.models import make_random_prompts
from tests.utils.scheduling import GPU_LIKE_CONFIG, make_request, make_samples

SMALL_CONFIG = replace(GPU_LIKE_CONFIG, page_count=10, host_page_count=20, context_length=160)


def get_cached_count(device, prompt):
    [sample] = run_requests(device, [make_request(prompt, 1)])
    return sample.cached_token_count


def evict_device_pages(device, seed):
    """Fill the device's pages of `SMALL_CONFIG` with a new prompt."""
    get_cached_count(device, make_random_prompts(159, seed=seed)[0])


def run_until_preempted(device, requests):
    device.scheduler.add_samples(make_samples(requests))
    while not device.swapped_out_page_count:
        assert device.run_step() == []
    assert device.wait_for_pending_steps() == []


@pytest.mark.parametrize(
    ("seed", "page_size", "host_tokens"), [(3, 16, 128), (1, 4, 300), (2, 16, 4096)]
)
def test_random_workload_reads_correct_kv_after_swaps(seed, page_size, host_tokens):
    config = replace(
        GPU_LIKE_CONFIG,
        page_size=page_size,
        page_count=400 // page_size,
        host_page_count=host_tokens // page_size,
        context_length=320,
    )
    device = FakeDevice(config, TREES)

    def vary_request(request):
        prompt = request.prompt_token_ids.copy()
        if request.seed % 7 == 0:
            prompt[max(len(prompt) - 2, 0)] = NAN_TOKEN_ID
        return replace(request, prompt_token_ids=prompt, cache_salt=[None, "a"][request.seed % 2])

    rng = np.random.default_rng(seed)
    assert_each_finished_once(*run_random_workload(device, seed, rng, vary_request))
    assert device.swapped_in_page_count > 0


def test_nothing_is_swapped_while_pages_are_free():
    device = FakeDevice(SMALL_CONFIG)
    run_requests(device, [make_request(prompt, 20) for prompt in make_random_prompts(40, 40)])
    assert device.swapped_out_page_count == 0


def test_preempted_requests_recompute_only_partial_pages_and_advance_evenly():
    config = replace(GPU_LIKE_CONFIG, page_count=64, host_page_count=128, context_length=1024)
    device = FakeDevice(config)
    requests = [make_request([seed + 1], 640, seed) for seed in range(3)]
    device.scheduler.add_samples(make_samples(requests))
    finished = []
    while not finished:
        finished = device.run_step()
    # In order of arrival, the last request would wait with a third of the cache: 341 tokens.
    finished += device.wait_for_pending_steps()
    unfinished = device.scheduler.abort_requests(None)
    assert min(len(sample.logprobs) for sample in unfinished) > 380
    preemption_count = sum(sample.preemption_count for sample in finished + unfinished)
    assert device.prefilled_token_count < preemption_count * config.page_size
    device.scheduler.check_invariants()


def test_oldest_request_is_not_preempted_while_others_wait_to_start():
    device = FakeDevice(replace(SMALL_CONFIG, page_count=16, context_length=256))
    device.scheduler.add_samples(
        make_samples(make_request([seed + 1], 200, seed) for seed in range(8))
    )
    finished = []
    while not finished:
        finished = device.run_step()
    assert device.swapped_out_page_count > 0
    assert (finished[0].request.seed, finished[0].preemption_count) == (0, 0)


def test_next_turn_finds_evicted_history_until_cache_is_reset():
    device = FakeDevice(SMALL_CONFIG)
    [first_turn] = run_requests(device, [make_request(make_random_prompts(40)[0], 60)])
    history = [*first_turn.token_ids, 1, 2, 3]
    evict_device_pages(device, seed=1)
    assert get_cached_count(device, history) == 96
    evict_device_pages(device, seed=2)
    device.scheduler.reset_prefix_cache()
    assert get_cached_count(device, history) == 0


def test_swap_outs_stop_without_reuse_and_resume_after_miss():
    device = FakeDevice(SMALL_CONFIG)
    for seed in range(6):
        evict_device_pages(device, seed)
    assert device.swapped_out_page_count == SMALL_CONFIG.host_page_count
    [dropped_prompt] = make_random_prompts(159, seed=4)
    assert get_cached_count(device, dropped_prompt) == 0
    evict_device_pages(device, seed=6)
    assert get_cached_count(device, dropped_prompt) == 144


def test_requests_finish_after_cache_reset_while_swapped_out():
    device = FakeDevice(replace(SMALL_CONFIG, page_count=16, context_length=256))
    requests = [make_request([seed + 1], 150, seed) for seed in range(2)]
    run_until_preempted(device, requests)
    device.scheduler.reset_prefix_cache()
    assert_each_finished_once(requests, device.run_until_idle())
    assert device.swapped_in_page_count == 0
