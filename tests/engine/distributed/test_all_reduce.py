"""The fused all-reduce and its selection at start-up, and the ordered all-reduce."""

import signal
import threading
from functools import partial

import pytest
import torch

from rollout import Engine, RankError
from rollout.engine.distributed import communicator, symmetric_memory
from rollout.engine.model_runner import all_reduce_selection
from rollout.engine.model_runner.all_reduce_selection import AllReduceTrial
from rollout.kernels.reference import all_reduce as reference_all_reduce
from tests.utils.assertions import assert_matches
from tests.utils.models import (
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_moe_model,
    save_checkpoint,
)
from tests.utils.processes import start_python
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.stepping import get_core

OPTIONS = SMALL_ENGINE_OPTIONS | {"placement": "trainer", "tp_size": 2}


@pytest.fixture
def shared_buffers(monkeypatch):
    """Replace symmetric memory with tensors that the rank threads share."""
    buffers = {}

    def allocate_memory(group, byte_count, device):
        buffers[group.rank_in_group] = torch.zeros(byte_count, dtype=torch.uint8)
        group.all_gather_object("allocated", None, None)
        return symmetric_memory.SymmetricMemory(buffers=[buffers[0], buffers[1]], owners=None)

    monkeypatch.setattr(symmetric_memory, "can_share_memory", lambda group, device: True)
    monkeypatch.setattr(symmetric_memory, "allocate_symmetric_memory", allocate_memory)
    monkeypatch.setattr(all_reduce_selection, "CHECK_TOKEN_COUNTS", (5, 3, 5))
    monkeypatch.setattr(all_reduce_selection, "REDUCTIONS_PER_GRAPH", 1)
    monkeypatch.setattr(all_reduce_selection, "TIMED_REPLAY_COUNT", 1)
    return buffers


def set_timings(monkeypatch, faster_token_counts):
    """Run the measurements, but report the fused path as faster at `faster_token_counts` only."""
    measure_seconds = AllReduceTrial._measure_seconds

    def measure_and_replace(trial, run_reduction):
        assert measure_seconds(trial, run_reduction) > 0
        _, residual, peers = run_reduction.args
        if peers is None:
            return 2.0
        return 1.0 if len(residual) in faster_token_counts else 3.0

    monkeypatch.setattr(AllReduceTrial, "_measure_seconds", measure_and_replace)


def get_fused_all_reduce(engine):
    return get_core(engine).tp_group.communicator.fused_all_reduce


@pytest.mark.usefixtures("shared_buffers")
def test_fused_all_reduce_matches_transformers_across_a_release(monkeypatch, tmp_path):
    set_timings(monkeypatch, faster_token_counts=(16, 128))
    model = make_tiny_moe_model()  # It has a dense layer too.
    checkpoint = save_checkpoint(model, tmp_path)

    def check_rank():
        with Engine(checkpoint, **OPTIONS) as engine:
            fused = get_fused_all_reduce(engine)
            assert fused.max_token_count == 16
            for _ in range(2):
                previous_counters = fused.peers.local_counters.clone()
                with engine.awake(model):
                    assert_matches(engine, model, make_random_prompts(30), max_new_tokens=3)
                is_used = fused.peers.local_counters > previous_counters
                assert is_used[0].all()
                assert not is_used[16:].any()  # The prefill is above the limit.

    run_in_rank_threads(2, check_rank)


@pytest.mark.parametrize("reason", ["slower", "wrong", "unmapped", "disabled", "deterministic"])
def test_nccl_stays_unless_the_fused_path_is_allowed_correct_and_faster(
    reason, shared_buffers, monkeypatch, checkpoint, policy
):
    set_timings(monkeypatch, faster_token_counts=() if reason == "slower" else (16,))
    options = {
        "disable_custom_all_reduce": reason == "disabled",
        "enable_deterministic_inference": reason == "deterministic",
    }
    sum_published_rows = reference_all_reduce.sum_published_rows

    def corrupt_one_rank(peers, token_count):
        return sum_published_rows(peers, token_count) + peers.rank

    def fail_to_map(*_arguments):
        raise RuntimeError("no peer access")

    if reason == "wrong":
        monkeypatch.setattr(
            "rollout.kernels.reference.norm_rope.sum_published_rows", corrupt_one_rank
        )
    elif reason == "unmapped":
        monkeypatch.setattr(symmetric_memory, "allocate_symmetric_memory", fail_to_map)

    def check_rank():
        with Engine(checkpoint, **OPTIONS, **options) as engine:
            assert get_fused_all_reduce(engine) is None
            assert_matches(engine, policy, make_random_prompts(3), max_new_tokens=1)

    run_in_rank_threads(2, check_rank)
    assert bool(shared_buffers) == (reason in ("slower", "wrong"))


@pytest.mark.usefixtures("shared_buffers")
def test_wait_that_times_out_fails_the_engine_on_both_ranks(monkeypatch, checkpoint):
    set_timings(monkeypatch, faster_token_counts=(16,))
    barrier = threading.Barrier(2, timeout=60)

    def check_rank():
        with Engine(checkpoint, **OPTIONS) as engine:
            fused = get_fused_all_reduce(engine)
            fused.set_timeout(1e-4)
            if fused.peers.rank == 1:  # Its signals no longer reach rank 0.
                fused.peers = fused.peers._replace(counters=fused.peers.counters[1:])
            barrier.wait()
            with pytest.raises(RankError):
                engine.rollout([1], max_new_tokens=20, ignore_eos=True)

    run_in_rank_threads(2, check_rank)


def test_deterministic_results_of_four_ranks_do_not_depend_on_the_batch(
    monkeypatch, checkpoint, policy
):
    monkeypatch.setattr(communicator, "ORDERED_STAGING_BYTES", 40_000)  # Prefills need chunks.
    options = OPTIONS | {"tp_size": 4, "enable_deterministic_inference": True}
    prompt, other_prompt = make_random_prompts(6, 15)

    def check_rank():
        with Engine(checkpoint, **options) as engine:
            run_rollout = partial(assert_matches, engine, policy, max_new_tokens=2)
            expected = run_rollout([prompt]).logprobs[0]
            assert torch.equal(run_rollout([other_prompt, prompt]).logprobs[1], expected)

    run_in_rank_threads(4, check_rank)


@pytest.mark.gpu
def test_fused_all_reduce_is_accurate_survives_a_release_and_reports_a_killed_rank(
    checkpoint, tmp_path
):
    def start_rank(rank):
        return start_python(
            *("-m", "tests.programs.fused_all_reduce_rank", checkpoint, tmp_path / "store", rank),
            NCCL_HOSTID=f"rank {rank}",
            NCCL_SOCKET_IFNAME="lo",
            TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1",
        )

    with start_rank(0) as first_rank, start_rank(1) as second_rank:
        assert first_rank.wait(240) == 0
        assert second_rank.wait(10) == -signal.SIGKILL
