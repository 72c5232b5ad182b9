"""The pages of window groups, on `FakeDevice`."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.scheduler.test_scheduler import (
    TREES,
    assert_each_finished_once,
    run_random_workload,
    run_requests,
)
from tests.engine.scheduler.test_swapping import get_cached_count
from tests.utils.fake_device import NAN_TOKEN_ID, FakeDevice, generate_full_sequence
from tests.utils.models import make_random_prompts
from tests.utils.scheduling import GPU_LIKE_CONFIG, make_request, make_samples

WINDOW_CONFIG = replace(
    GPU_LIKE_CONFIG, cache_group_count=4, sliding_window=33, max_prefill_tokens=64
)


def insert_nan_token(request):
    prompt = request.prompt_token_ids.copy()
    if request.seed % 7 == 0:
        prompt[max(len(prompt) - 2, 0)] = NAN_TOKEN_ID
    return replace(request, prompt_token_ids=prompt)


@pytest.mark.parametrize(
    ("seed", "page_size", "sliding_window", "request_capacity", "host_page_count"),
    [(0, 16, 33, 1, 0), (1, 4, 6, 1, 200), (2, 16, 100, 2, 400), (3, 1, 20, 8, 0)],
)
def test_random_workload_leaks_no_page_and_reads_correct_kv(
    seed, page_size, sliding_window, request_capacity, host_page_count
):
    config = replace(
        WINDOW_CONFIG,
        page_size=page_size,
        sliding_window=sliding_window,
        host_page_count=host_page_count,
        context_length=320,
    )
    page_count = request_capacity * config.count_request_pages(config.context_length)
    device = FakeDevice(replace(config, page_count=page_count), TREES)
    rng = np.random.default_rng(seed)
    assert_each_finished_once(*run_random_workload(device, seed, rng, insert_nan_token))
    assert (device.swapped_in_page_count > 0) == (host_page_count > 0)


@pytest.mark.parametrize("prompt_length", [1, 999])
def test_request_of_the_maximum_length_runs_without_preemption(prompt_length):
    page_count = WINDOW_CONFIG.count_request_pages(1000)
    assert WINDOW_CONFIG.get_max_request_length(page_count) == 1008
    config = replace(WINDOW_CONFIG, page_count=page_count, context_length=1000)
    assert config.get_token_capacity(config.page_count) < 400
    request = make_request(make_random_prompts(prompt_length)[0], 1000 - prompt_length)
    [sample] = run_requests(FakeDevice(config, TREES), [request])
    assert sample.preemption_count == 0


def test_cascade_tile_reads_window_pages_that_its_longer_rows_lack():
    device = FakeDevice(replace(WINDOW_CONFIG, context_length=1200), TREES)
    [prompt] = make_random_prompts(1024)
    prompts = [prompt + [1] * 60, *[[*prompt, 2]] * 11]
    # After a prefix hit, the longer row has no entry for the end of the shared prefix.
    get_cached_count(device, prompts[0])
    device.clear_page_table()
    run_requests(device, [make_request(prompt, 40, seed) for seed, prompt in enumerate(prompts)])
    assert device.prefix_item_count > 0


def test_prefix_hit_ends_where_the_window_pages_are_cached():
    device = FakeDevice(WINDOW_CONFIG)
    request = make_request(make_random_prompts(100)[0], 200)
    run_requests(device, [request])
    token_ids = generate_full_sequence(request).tolist()
    assert get_cached_count(device, [*token_ids, 1, 2]) == 288
    # The window pages of the prompt stay cached. Those that expire during decoding do not.
    assert get_cached_count(device, token_ids[:70]) == 64
    assert get_cached_count(device, token_ids[:200]) == 96


def test_preempted_requests_swap_their_window_pages():
    config = replace(WINDOW_CONFIG, page_count=80, host_page_count=160)
    device = FakeDevice(config)
    requests = [make_request(prompt, 390) for prompt in make_random_prompts(1, 1, 1)]
    preemption_count = sum(sample.preemption_count for sample in run_requests(device, requests))
    assert device.swapped_in_page_count > 0
    assert device.prefilled_token_count < preemption_count * config.page_size


def test_page_lease_restores_the_page_tables_of_all_groups():
    device = FakeDevice(WINDOW_CONFIG)
    requests = [make_request(prompt, 60) for prompt in make_random_prompts(3, 300)]
    device.scheduler.add_samples(make_samples(requests))
    device.run_step()
    device.wait_for_pending_steps()
    with device.scheduler.lease_pages() as lease:
        lease.allocate_pages(lease.available_page_count)
        device.clear_page_table()
    assert_each_finished_once(requests, device.run_until_idle())
