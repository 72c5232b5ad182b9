"""NCCL in CUDA graphs, and CUDA IPC. The ranks share one GPU, which is slow but correct."""

import json
import os
import signal

import pytest

from rollout import Engine, RankError
from tests.utils import weight_transports
from tests.utils.assertions import assert_close, assert_matches, get_responses
from tests.utils.models import (
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_model,
    save_checkpoint,
)
from tests.utils.parity import assert_same_seeded_samples
from tests.utils.processes import read_line, start_python

pytestmark = pytest.mark.gpu

TWO_RANK_OPTIONS = SMALL_ENGINE_OPTIONS | {"device": "cuda", "tp_size": 2, "gpu_ids": [0, 0]}
BROADCAST_WORLD_SIZE = 3


@pytest.fixture(scope="module")
def updated_model():
    return make_tiny_model(seed=5)


@pytest.fixture(scope="module")
def updated_checkpoint(updated_model, tmp_path_factory):
    return save_checkpoint(updated_model, tmp_path_factory.mktemp("updated"))


@pytest.fixture(scope="module")
def ipc_sender(updated_checkpoint):
    program = ("-m", "tests.programs.sender", updated_checkpoint, "cuda:0")
    with start_python(*program, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") as process:
        yield process


@pytest.fixture(scope="module")
def broadcaster(updated_checkpoint):
    program = ("-m", "tests.programs.broadcaster", updated_checkpoint, BROADCAST_WORLD_SIZE)
    with start_python(*program, NCCL_HOSTID="trainer", NCCL_SOCKET_IFNAME="lo") as process:
        yield process


@pytest.fixture(scope="module")
def two_ranks(checkpoint, ipc_sender, broadcaster):
    """Depends on both senders so that they start alongside the workers, as each takes seconds."""
    with Engine(checkpoint, **TWO_RANK_OPTIONS, watchdog_timeout=90) as engine:
        yield engine


def test_nccl_broadcast_updates_both_ranks(two_ranks, broadcaster, updated_model):
    two_ranks.init_weights_update_group(
        "127.0.0.1",
        int(read_line(broadcaster)),
        rank_offset=1,
        world_size=BROADCAST_WORLD_SIZE,
        group_name=weight_transports.GROUP_NAME,
    )
    two_ranks.release_memory_occupation()
    with two_ranks.awake():
        weights = dict(sorted(updated_model.state_dict().items()))
        weight_transports.receive_weights(two_ranks, weights)
        two_ranks.destroy_weights_update_group(weight_transports.GROUP_NAME)
        assert_matches(two_ranks, updated_model)


def test_two_ranks_match_one_rank_after_a_release(two_ranks, make_engine, policy, caplog):
    prompts = make_random_prompts(5, 40)
    sampling = {"n": 2, "max_new_tokens": 12, "sampling_seed": 1}
    expected = make_engine(device="cuda").rollout(prompts, **sampling)
    for _ in range(2):  # The second rollout only replays graphs.
        with two_ranks.awake({name: weight.cuda() for name, weight in policy.state_dict().items()}):
            batch = two_ranks.rollout(prompts, **sampling)
        assert get_responses(batch) == get_responses(expected)
        assert_close(batch.logprobs, expected.logprobs)
    assert "CUDA IPC is not possible" not in caplog.text


def test_all_to_all_of_logits_replays_in_a_graph(two_ranks, make_engine, policy):
    sampling = {"max_new_tokens": 12, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2}
    two_ranks.release_memory_occupation()
    with two_ranks.awake(policy):
        reference_engine = make_engine(device="cuda")
        assert_same_seeded_samples(
            two_ranks, reference_engine, make_random_prompts(5, 40), **sampling
        )


def test_unrelated_process_updates_workers_and_a_local_engine_by_cuda_ipc(
    two_ranks, make_engine, ipc_sender, updated_model
):
    engines = (two_ranks, make_engine(device="cuda"))
    two_ranks.release_memory_occupation()
    with two_ranks.awake():
        while line := read_line(ipc_sender):
            handle, entries = json.loads(line)
            assert handle["type"] == "CudaHandle"
            for engine in engines:
                engine.update_weights_from_buffer(handle, entries)
            print(file=ipc_sender.stdin, flush=True)
        for engine in engines:
            assert_matches(engine, updated_model)


def test_trainer_ranks_capture_collectives_and_shut_down(checkpoint, tmp_path):
    def start_rank(rank):
        arguments = (checkpoint, tmp_path / "store", "cuda", rank)
        variables = {"NCCL_HOSTID": f"rank {rank}", "NCCL_SOCKET_IFNAME": "lo"}
        return start_python("-m", "tests.programs.trainer_rank", *arguments, **variables)

    with start_rank(0) as first_rank, start_rank(1) as second_rank:
        assert first_rank.wait(80) == 0
        assert second_rank.wait(10) == 0


def test_rank_that_hangs_inside_a_graph_is_named_after_the_timeout(
    checkpoint, policy, submit_request
):
    with Engine(checkpoint, **TWO_RANK_OPTIONS, watchdog_timeout=20) as engine:
        assert_matches(engine, policy)
        future = submit_request(engine, [1], n=256, max_new_tokens=500)
        os.kill(engine.worker_pids[1], signal.SIGSTOP)
        with pytest.raises(RankError, match=r"^rank 1 "):
            future.result(30)
