"""Engines whose KV pool grows and shrinks. An access to an unmapped page is a segfault."""

import numpy as np
import pytest
import torch

from rollout import Engine
from rollout.engine.kv_cache import pool_sizer
from rollout.engine.memory import slab_layout
from rollout.engine.scheduler import prefill_policy
from tests.utils.assertions import assert_matches, get_responses
from tests.utils.draft_models import (
    TREE_OPTIONS,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.models import (
    MOE_CONFIGS,
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.paged_memory import (
    call_before_step,
    get_pool_sizer,
    get_virtual_memory,
    limit_cpu_memory,
)
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.stepping import StepLimiter, assert_no_page_is_lost, get_core

KIB = 1 << 10  # The size of one token's KV in the tiny model.
SLAB_BYTES = 100 * KIB
DEFAULT_BYTES = 4 * SLAB_BYTES
TOTAL_BYTES = 10 * SLAB_BYTES
OPTIONS = {
    "max_total_tokens": None,
    "context_length": 64,
    "page_size": 4,
    "enable_weights_cpu_backup": True,
}
# They need 1,200 KiB to run together.
PROMPTS = make_random_prompts(*[50] * 20)


@pytest.fixture(autouse=True)
def small_device(monkeypatch):
    monkeypatch.setattr(prefill_policy, "HEADROOM_TOKENS", 0)  # Short responses cause preemptions.
    limit_cpu_memory(
        monkeypatch, slab_bytes=SLAB_BYTES, default_bytes=DEFAULT_BYTES, total_bytes=TOTAL_BYTES
    )


@pytest.fixture
def engine(make_engine):
    return make_engine(**OPTIONS)


@pytest.fixture
def memory(engine):
    return get_virtual_memory(engine)


def resume_after_release(engine):
    engine.release_memory_occupation()
    engine.resume_memory_occupation()


def test_pool_exceeds_default_only_after_resume_and_while_requests_run(engine, memory, policy):
    default_bytes = memory.mapped_bytes
    default_capacity = engine.load().kv_capacity
    assert default_bytes == pytest.approx(DEFAULT_BYTES, rel=0.1)
    assert_matches(engine, policy, PROMPTS)
    assert memory.peak_bytes == default_bytes

    with engine.awake():  # Nothing was released before it.
        assert engine.load().kv_capacity > 1.9 * default_capacity
        assert_matches(engine, policy, PROMPTS)
        assert 0.9 * TOTAL_BYTES - SLAB_BYTES < memory.peak_bytes <= 0.9 * TOTAL_BYTES
        assert memory.mapped_bytes == default_bytes
        assert_no_page_is_lost(engine)
        assert_matches(engine, policy, PROMPTS, n=2)  # Some cached prefixes were unmapped.
    assert memory.mapped_bytes == 0
    assert engine.load().kv_capacity == default_capacity


@pytest.mark.parametrize("size_option", [{"max_total_tokens": 400}, {"kv_cache_bytes": 400 * KIB}])
def test_explicit_size_is_mapped_on_demand_and_never_exceeded(make_engine, policy, size_option):
    engine = make_engine(**OPTIONS | size_option)
    memory = get_virtual_memory(engine)
    full_bytes = memory.mapped_bytes
    resume_after_release(engine)
    assert memory.mapped_bytes < 1.1 * SLAB_BYTES
    assert len(memory.mappings) == 2  # KV and token ids
    assert_matches(engine, policy, PROMPTS)
    assert memory.mapped_bytes == memory.peak_bytes == full_bytes


def test_resume_maps_a_full_context(make_engine, policy):
    engine = make_engine(**OPTIONS | {"context_length": 250})
    memory = get_virtual_memory(engine)
    resume_after_release(engine)
    memory.foreign_bytes = memory.get_free_bytes()
    assert_matches(engine, policy, make_random_prompts(240, 240), max_new_tokens=10)


def test_cached_prefixes_fill_only_the_default_size(engine, memory, policy):
    default_bytes = memory.mapped_bytes
    resume_after_release(engine)
    for prompt in PROMPTS[:6]:
        engine.rollout([prompt], max_new_tokens=1)
    assert assert_matches(engine, policy, PROMPTS[:1]).report.cached_tokens == 48
    assert engine.load().kv_tokens == 0
    for prompt in PROMPTS[6:12]:
        engine.rollout([prompt], max_new_tokens=1)
    assert memory.peak_bytes == default_bytes


@pytest.mark.parametrize("attribute", ["foreign_bytes", "unreported_bytes"])
def test_lost_memory_caps_the_pool_until_it_returns(engine, memory, policy, monkeypatch, attribute):
    resume_after_release(engine)
    memory.peak_bytes = 0
    call_before_step(monkeypatch, engine, 0, lambda: setattr(memory, attribute, 8.5 * SLAB_BYTES))
    assert assert_matches(engine, policy, make_random_prompts(44, 44)).report.preemptions > 0
    assert memory.peak_bytes < 1.5 * SLAB_BYTES
    assert_no_page_is_lost(engine)

    monkeypatch.setattr(pool_sizer, "RETRY_INTERVAL_CALLS", 4)
    call_before_step(monkeypatch, engine, 3, lambda: setattr(memory, attribute, 0))
    assert_matches(engine, policy, PROMPTS)
    assert memory.peak_bytes > 3 * SLAB_BYTES


def test_growth_reclaims_cached_memory_and_spares_a_tenth_of_the_rest(engine, memory, policy):
    engine.release_memory_occupation()
    memory.cached_bytes = 8 * SLAB_BYTES
    engine.resume_memory_occupation()
    memory.foreign_bytes = 1.5 * SLAB_BYTES
    assert_matches(engine, policy, PROMPTS)
    usable_bytes = 0.9 * (TOTAL_BYTES - memory.foreign_bytes)
    assert usable_bytes - SLAB_BYTES < memory.peak_bytes <= usable_bytes


def test_resume_without_memory_for_one_slab_can_be_retried(engine, memory, policy):
    engine.release_memory_occupation()
    memory.foreign_bytes = TOTAL_BYTES - SLAB_BYTES // 2
    with pytest.raises(torch.OutOfMemoryError):
        engine.resume_memory_occupation()
    assert memory.mapped_bytes == 0
    memory.foreign_bytes = 0
    with engine.awake():
        assert_matches(engine, policy)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_pause_unmaps_only_unreferenced_pages(engine, memory, policy, submit_request, mode):
    default_bytes = memory.mapped_bytes
    prompts = PROMPTS[:10]
    expected_responses = get_responses(assert_matches(engine, policy, prompts, max_new_tokens=12))
    resume_after_release(engine)
    step_limiter = StepLimiter(engine)
    futures = [submit_request(engine, prompt, temperature=0) for prompt in prompts]
    step_limiter.allow(2)
    assert memory.mapped_bytes > default_bytes
    engine.pause_generation(mode)
    assert (memory.mapped_bytes == default_bytes) == (mode == "retract")
    assert_no_page_is_lost(engine)

    if mode == "retract":
        resume_after_release(engine)
    step_limiter.release()
    engine.continue_generation()
    assert [future.result()["output_ids"] for future in futures] == expected_responses
    assert memory.mapped_bytes == default_bytes


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8_e4m3"])
def test_slabs_do_not_change_any_paged_data(make_engine, tmp_path, monkeypatch, kv_cache_dtype):
    """Draft KV, FP8 scales, routed experts and token ids pass through forks and draft trees."""
    model = make_predictable_model("mixtral", **MOE_CONFIGS["mixtral"])
    path = save_checkpoint(model, tmp_path / "target", make_tiny_tokenizer())
    options = (
        OPTIONS
        | TREE_OPTIONS
        | make_draft_options(write_draft_checkpoint(tmp_path, model, noise_scale=0.3))
    )
    options |= {"kv_cache_dtype": kv_cache_dtype, "enable_return_routed_experts": True}
    prompts = make_random_prompts(30, 30)
    sampling = {"n": 2, "max_new_tokens": 16, "repetition_penalty": 1.1, "ignore_eos": True}
    batches = []
    for slab_bytes in (TOTAL_BYTES, 10 * KIB):
        monkeypatch.setattr(slab_layout, "SLAB_BYTES", slab_bytes)
        engine = make_engine(path, **options)
        resume_after_release(engine)
        batches.append(engine.rollout(prompts, return_routed_experts=True, **sampling))
    expected, actual = batches
    assert expected.report.accepted_drafts == actual.report.accepted_drafts > 0
    assert torch.equal(actual.response_ids, expected.response_ids)
    assert torch.equal(actual.logprobs, expected.logprobs)
    np.testing.assert_equal(actual.routed_experts, expected.routed_experts)


def test_shutdown_returns_memory_and_addresses(engine, memory):
    engine.shutdown()
    assert not memory.mappings
    assert not memory.reservations


@pytest.mark.parametrize("attribute", ["foreign_bytes", "unreported_bytes"])
def test_ranks_agree_on_the_smallest_pool(checkpoint, policy, attribute):
    page_counts_by_rank = []

    def run_rank():
        options = SMALL_ENGINE_OPTIONS | OPTIONS | {"placement": "trainer", "tp_size": 2}
        with Engine(checkpoint, **options) as engine:
            core = get_core(engine)
            sizer = get_pool_sizer(engine)
            engine.release_memory_occupation()
            if core.tp_group.rank_in_group == 1:
                setattr(get_virtual_memory(engine), attribute, 4.5 * SLAB_BYTES)
            engine.resume_memory_occupation()
            page_counts = []
            original_step = core.step

            def step_and_record():
                original_step()
                page_counts.append(sizer.page_count)

            core.step = step_and_record
            assert_matches(engine, policy, PROMPTS, max_new_tokens=3)
            assert max(page_counts) * 4 * KIB // 2 <= 5.5 * SLAB_BYTES
            page_counts_by_rank.append(page_counts)

    run_in_rank_threads(2, run_rank)
    assert page_counts_by_rank[0] == page_counts_by_rank[1]
