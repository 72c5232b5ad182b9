"""KV memory that is mapped on demand, as the CUDA driver reports it.

These tests need exclusive use of the GPU.
"""

import subprocess
import sys

import pytest
import torch

from rollout.engine.memory import slab_layout
from tests.utils.assertions import GREEDY, assert_matches
from tests.utils.models import (
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.paged_memory import call_before_step, get_pool_sizer
from tests.utils.stepping import assert_no_page_is_lost, get_core

pytestmark = pytest.mark.gpu

MIB = 1 << 20
SLAB_BYTES = 64 * MIB
TOKEN_BYTES = 32 << 10  # In fp32.
WIDE_CONFIG = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "max_position_embeddings": 4096,
}
OPTIONS = {
    "device": "cuda",
    "max_total_tokens": None,
    "max_running_requests": 1024,
    "speculative_algorithm": None,
}
# It starts its CUDA context at once, and allocates when it receives a line.
COMPETING_PROGRAM = """
import sys, torch
torch.cuda.synchronize()
print("ready", flush=True)
sys.stdin.readline()
size_bytes = torch.cuda.mem_get_info()[0] - (300 << 20)
tensor = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
print("allocated", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def wide_policy():
    return make_tiny_model(**WIDE_CONFIG)


@pytest.fixture(scope="module")
def wide_checkpoint(wide_policy, tmp_path_factory):
    return save_checkpoint(wide_policy, tmp_path_factory.mktemp("wide"), make_tiny_tokenizer())


@pytest.fixture
def small_slab_engine(make_engine, wide_checkpoint, monkeypatch):
    """An engine with the default KV size, on a GPU that has 2.5 GiB free."""
    monkeypatch.setattr(slab_layout, "SLAB_BYTES", SLAB_BYTES)
    torch.cuda.empty_cache()
    ballast = torch.empty(get_free_bytes() - 2560 * MIB, dtype=torch.uint8, device="cuda")
    yield make_engine(
        wide_checkpoint, **OPTIONS, context_length=512, enable_weights_cpu_backup=True
    )
    del ballast
    torch.cuda.empty_cache()


def get_free_bytes():
    torch.cuda.synchronize()
    free_bytes, _ = torch.cuda.mem_get_info()
    return free_bytes


def make_prompts(kv_bytes):
    return make_random_prompts(*[400] * (kv_bytes // (400 * TOKEN_BYTES)))


def test_pool_grows_after_resume_and_shrinks_to_default(
    small_slab_engine, wide_policy, monkeypatch
):
    engine = small_slab_engine
    sizer = get_pool_sizer(engine)
    default_bytes = engine.load().kv_capacity * TOKEN_BYTES
    prompts = make_prompts(2 * default_bytes)
    engine.rollout(prompts, max_new_tokens=100, **GREEDY)  # loads the kernels
    default_free_bytes = get_free_bytes()
    page_counts = []
    original_shrink = sizer.shrink_pool

    def record_and_shrink(page_count):
        page_counts.append(sizer.page_count)
        original_shrink(page_count)

    engine.release_memory_occupation()
    monkeypatch.setattr(sizer, "shrink_pool", record_and_shrink)
    with engine.awake():
        assert get_free_bytes() > default_free_bytes + default_bytes - 2 * SLAB_BYTES
        assert_matches(engine, wide_policy, prompts, max_new_tokens=100, temperature=1)
        assert page_counts[0] > 1.2 * sizer.default_page_count
        assert get_free_bytes() == pytest.approx(default_free_bytes, abs=SLAB_BYTES // 2)


def test_second_process_that_takes_memory_only_slows_a_rollout(
    small_slab_engine, wide_policy, monkeypatch
):
    engine = small_slab_engine
    prompts = make_random_prompts(*[5] * 32)  # They grow to 400 MiB.
    sampling = {"max_new_tokens": 400, "temperature": 1}
    assert assert_matches(engine, wide_policy, prompts, **sampling).report.preemptions == 0
    engine.release_memory_occupation()
    command = [sys.executable, "-c", COMPETING_PROGRAM]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "ready\n"

        def take_free_memory():
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "allocated\n"

        call_before_step(monkeypatch, engine, 2, take_free_memory)
        with engine.awake():
            assert assert_matches(engine, wide_policy, prompts, **sampling).report.preemptions > 0
            assert_no_page_is_lost(engine)
    with engine.awake():
        assert assert_matches(engine, wide_policy, prompts, **sampling).report.preemptions == 0


def test_200_cycles_leak_nothing(small_slab_engine, wide_policy):
    engine = small_slab_engine
    prompts = make_prompts(3 * SLAB_BYTES)

    def run_cycles(count):
        for _ in range(count):
            with engine.awake():
                engine.rollout(prompts, max_new_tokens=2, **GREEDY)

    run_cycles(3)
    initial_free_bytes = get_free_bytes()
    initial_allocated_bytes = torch.cuda.memory_allocated()
    run_cycles(200)
    assert get_free_bytes() >= initial_free_bytes - 4 * MIB
    assert torch.cuda.memory_allocated() == initial_allocated_bytes
    with engine.awake():
        assert_matches(engine, wide_policy, prompts)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8_e4m3"])
def test_last_pages_give_the_same_results_as_the_first(
    make_engine, wide_checkpoint, kv_cache_dtype
):
    """Their offsets exceed 32 bits in the Triton kernels, in FlashInfer and in page copies."""
    engine = make_engine(
        wide_checkpoint,
        **OPTIONS,
        dtype="bfloat16",
        kv_cache_dtype=kv_cache_dtype,
        chunked_prefill_size=4096,
    )
    prompts = make_random_prompts(3001)
    sampling = {"n": 2, "max_new_tokens": 20, **GREEDY}
    engine.rollout(prompts, **sampling)
    engine.wait_for_kernels()
    engine.flush_cache()
    expected = engine.rollout(prompts, **sampling)

    engine.flush_cache()
    with get_core(engine).scheduler.lease_pages() as lease:  # The last freed are reused first.
        lease.allocate_pages(lease.available_page_count)
    actual = engine.rollout(prompts, **sampling)
    assert torch.equal(actual.response_ids, expected.response_ids)
    assert torch.equal(actual.logprobs, expected.logprobs)
