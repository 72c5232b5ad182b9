"""Data-parallel replicas behind one engine.

Workers take seconds to start, so most tests share one engine. The last of them makes it fail.
"""

import os
import resource
import signal
import socket
from concurrent.futures import wait
from contextlib import contextmanager
from pathlib import Path

import pytest

from rollout import Engine, RankError
from tests.utils import weight_transports
from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import assert_matches, get_responses
from tests.utils.models import NORM, SMALL_ENGINE_OPTIONS, make_random_prompts
from tests.utils.parity import assert_same_seeded_samples
from tests.utils.processes import LOOPBACK_ADDRESS, get_listening_addresses, is_running, wait_until
from tests.utils.stepping import TIMEOUT_SECONDS, get_executor
from tests.utils.weight_updates import assert_generation_raises

MAX_RUNNING_REQUESTS = 16
KV_TOKENS_PER_REPLICA = 8192
LONG_GROUP = {"n": MAX_RUNNING_REQUESTS, "max_new_tokens": 400}  # Fills one replica.


@pytest.fixture(scope="module")
def shared_dp_engine(checkpoint):
    options = SMALL_ENGINE_OPTIONS | {
        "dp_size": 2,
        "max_running_requests": MAX_RUNNING_REQUESTS,
        "max_total_tokens": KV_TOKENS_PER_REPLICA,
        "weight_bucket_bytes": 100_000,
        "speculative_algorithm": "auto",
        "speculative_training_share": 0,
    }
    with pytest.MonkeyPatch.context() as patch:
        # With this, a release returns the workers' address space to the operating system.
        patch.setenv("MALLOC_MMAP_THRESHOLD_", str(1 << 20))
        engine = Engine(checkpoint, **options)
    with engine:
        yield engine


@pytest.fixture
def dp_engine(shared_dp_engine, policy):
    shared_dp_engine.abort_request(abort_all=True)
    shared_dp_engine.resume_memory_occupation()
    shared_dp_engine.update_weights_from_tensor(policy)
    shared_dp_engine.continue_generation()
    return shared_dp_engine


@contextmanager
def count_generated_tokens(engine):
    """Yield a list that, on exit, holds the number of tokens that each replica generated."""
    total_counts = get_executor(engine).generated_token_counts
    initial_counts = total_counts.copy()
    token_counts = []
    yield token_counts
    for total_count, initial_count in zip(total_counts, initial_counts, strict=True):
        token_counts.append(total_count - initial_count)


@contextmanager
def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def limit_memory_growth(pid, max_growth_bytes):
    data_page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[5])
    max_bytes = data_page_count * resource.getpagesize() + max_growth_bytes
    soft_limit, hard_limit = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_DATA, (soft_limit, hard_limit))


def collect_results(futures):
    """Return the results of all samples of calls with `n` above 1."""
    return [result for future in futures for result in future.result(TIMEOUT_SECONDS)]


def assert_both_replicas_match(engine, model):
    """Check one prompt on each replica against `model`, and return their common weight version."""
    with count_generated_tokens(engine) as token_counts:
        batch = assert_matches(engine, model)
    assert token_counts == [8, 8]
    versions = {status.weight_version for status in get_executor(engine).replica_statuses}
    assert versions == {batch.weight_version}
    return batch.weight_version


@pytest.mark.slow
def test_train_draft_skips_a_replica_without_rollouts_and_one_draft_model_is_saved(
    dp_engine, tmp_path
):
    dp_engine.rollout([1, 2, 3], n=4, max_new_tokens=40, ignore_eos=True)  # Uses one replica.
    dp_engine.train_draft(0.1)
    statuses = get_executor(dp_engine).replica_statuses
    assert any(status.device_seconds["draft_training"] > 0 for status in statuses)
    dp_engine.save_draft(tmp_path / "draft")
    assert (tmp_path / "draft" / "config.json").exists()


def test_request_that_waited_for_an_update_commits_it_on_every_replica(
    dp_engine, other_policy, submit_request
):
    named_tensors = list(other_policy.named_parameters())
    dp_engine.update_weights_from_tensor(named_tensors[:10], weight_version="awaited")
    future = submit_request(dp_engine, [1, 2, 3])
    dp_engine.update_weights_from_tensor(named_tensors[10:], weight_version="awaited")
    assert future.result(TIMEOUT_SECONDS)["meta_info"]["weight_version"] == "awaited"
    statuses = get_executor(dp_engine).replica_statuses
    assert [status.weight_version for status in statuses] == ["awaited", "awaited"]


def test_seeded_samples_match_a_single_replica(dp_engine, engine):
    prompts = make_random_prompts(300, *range(1, 25))
    with count_generated_tokens(dp_engine) as token_counts:
        assert_same_seeded_samples(dp_engine, engine, prompts, max_new_tokens=10)
    assert all(token_counts)
    assert dp_engine.load().kv_capacity == 2 * KV_TOKENS_PER_REPLICA
    assert dp_engine.get_server_info()["dp_size"] == 2


def test_unseeded_samples_differ_between_replicas_and_calls(dp_engine):
    responses = set()
    with count_generated_tokens(dp_engine) as token_counts:
        for _ in range(4):
            dp_engine.flush_cache()  # Otherwise the prompt would return to the same replica.
            batch = dp_engine.rollout([1], n=8, max_new_tokens=32, ignore_eos=True)
            responses.update(map(tuple, get_responses(batch)))
    assert len(responses) == 32
    assert token_counts == [512, 512]


def test_repeated_prompts_and_later_turns_hit_the_prefix_cache(dp_engine, submit_request):
    chats = make_random_prompts(*[100] * 4)
    first_futures = [submit_request(dp_engine, chat) for chat in chats]
    repeated_futures = [submit_request(dp_engine, chat) for chat in chats]
    replies = [future.result(TIMEOUT_SECONDS)["output_ids"] for future in first_futures]
    for future in repeated_futures:
        assert future.result(TIMEOUT_SECONDS)["meta_info"]["cached_tokens"] >= 96
    for index in (0, 2, 3, 1):
        future = submit_request(dp_engine, [*chats[index], *replies[index], 5, 6])
        assert future.result(TIMEOUT_SECONDS)["meta_info"]["cached_tokens"] >= 96


def test_one_replica_runs_all_queued_requests_while_the_other_is_suspended(
    dp_engine, submit_request
):
    with suspend_process(dp_engine.worker_pids[0]):
        futures = [
            submit_request(dp_engine, prompt, n=MAX_RUNNING_REQUESTS, max_new_tokens=3)
            for prompt in make_random_prompts(*[9] * 6)
        ]
        assert wait_until(lambda: len(wait(futures, timeout=0).done) == 5, TIMEOUT_SECONDS)
    for future in futures:
        assert len(future.result(TIMEOUT_SECONDS)) == MAX_RUNNING_REQUESTS


@pytest.mark.parametrize("method", ["abort_request", "pause_generation"])
def test_abort_covers_running_and_queued_samples(dp_engine, submit_request, method):
    initial_aborted_count = dp_engine.load().aborted
    futures = [
        submit_request(dp_engine, [1, index], rid=str(index), **LONG_GROUP) for index in range(5)
    ]
    queued_index = 4
    running_index = 0
    for index in (queued_index, running_index):
        dp_engine.abort_request(str(index))
        assert len(futures[index].result(TIMEOUT_SECONDS)) == MAX_RUNNING_REQUESTS
    assert not any(result["output_ids"] for result in futures[queued_index].result())

    if method == "abort_request":
        dp_engine.abort_request(abort_all=True)
    else:
        dp_engine.pause_generation(mode="abort")
    reasons = [result["meta_info"]["finish_reason"]["type"] for result in collect_results(futures)]
    sample_count = len(futures) * MAX_RUNNING_REQUESTS
    assert reasons == ["abort"] * sample_count
    load = dp_engine.load()
    assert load.aborted - initial_aborted_count == sample_count
    assert (load.running, load.waiting, load.kv_tokens) == (0, 0, 0)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_queued_samples_survive_a_pause_and_a_release(
    dp_engine, submit_request, other_policy, mode
):
    futures = [
        submit_request(dp_engine, [1, index], n=MAX_RUNNING_REQUESTS, max_new_tokens=40)
        for index in range(3)
    ]
    dp_engine.pause_generation(mode)
    futures.append(submit_request(dp_engine, [2], n=2, max_new_tokens=40))
    dp_engine.release_memory_occupation()
    with pytest.raises(RuntimeError, match="released"):
        dp_engine.continue_generation()
    dp_engine.resume_memory_occupation()
    dp_engine.update_weights_from_tensor(other_policy, weight_version=mode)
    assert dp_engine.load().paused
    assert not futures[-1].done()
    dp_engine.continue_generation()
    results = collect_results(futures)
    output_lengths = [len(result["output_ids"]) for result in results]
    assert output_lengths == [40] * (3 * MAX_RUNNING_REQUESTS + 2)
    assert results[-1]["meta_info"]["weight_versions"] == [{"version": mode, "start": 0, "end": 40}]


@pytest.mark.parametrize("send_weights", weight_transports.WEIGHT_TRANSPORTS)
def test_each_transport_updates_both_replicas(dp_engine, send_weights, other_policy, tmp_path):
    dp_engine.release_memory_occupation()
    with dp_engine.awake():
        send_weights(dp_engine, other_policy, 2, tmp_path / "weights")
        assert_both_replicas_match(dp_engine, other_policy)


def test_idle_replica_commits_the_same_weight_versions(dp_engine, policy, other_policy):
    for model in (other_policy, policy):
        dp_engine.update_weights_from_tensor(model)
        dp_engine.rollout([1], max_new_tokens=1)
    _, adapter, merged_model = make_lora_adapter(policy, 1, ["q_proj"])
    dp_engine.update_weights_from_adapter(*adapter)
    assert_both_replicas_match(dp_engine, merged_model)


@pytest.mark.parametrize("message", ["shape", "different weights"])
def test_update_that_fails_on_one_replica_is_served_by_neither(dp_engine, policy, message):
    initial_version = dp_engine.weight_version
    norm_weight = policy.state_dict()[NORM]
    first_weight = norm_weight + 1
    second_weight = norm_weight[:1].clone() if message == "shape" else norm_weight + 2
    payloads = [
        weight_transports.serialize_tensors([(NORM, weight)])
        for weight in (first_weight, second_weight)
    ]
    with pytest.raises(ValueError, match=message):
        dp_engine.update_weights_from_tensor(payloads)
    for _ in range(2):
        assert_generation_raises(dp_engine)
    assert dp_engine.weight_version == initial_version
    dp_engine.update_weights_from_tensor(policy)
    assert_both_replicas_match(dp_engine, policy)


def test_resume_that_fails_on_one_replica_is_undone_on_the_other(dp_engine, policy):
    dp_engine.release_memory_occupation(["kv_cache"])
    dp_engine.update_weights_from_tensor(policy)
    initial_version = dp_engine.weight_version
    with (
        limit_memory_growth(dp_engine.worker_pids[1], max_growth_bytes=1 << 20),
        pytest.raises(RuntimeError, match=r"^rank 1: .*memory"),
    ):
        dp_engine.resume_memory_occupation()
    with pytest.raises(RuntimeError, match=r"^rank 0: .*released"):
        dp_engine.rollout([1])
    assert dp_engine.weight_version == initial_version
    dp_engine.resume_memory_occupation()
    assert assert_both_replicas_match(dp_engine, policy) != initial_version


def test_workers_listen_only_on_loopback(dp_engine):
    addresses = set().union(*map(get_listening_addresses, dp_engine.worker_pids))
    assert addresses == {LOOPBACK_ADDRESS}


def test_hung_replica_times_out_while_the_other_keeps_replying(dp_engine, submit_request):
    futures = [submit_request(dp_engine, [1, index], **LONG_GROUP) for index in range(100)]
    os.kill(dp_engine.worker_pids[1], signal.SIGSTOP)
    get_executor(dp_engine).worker_pool.timeout_seconds = 3
    for future in futures[-2:]:
        with pytest.raises(RankError, match=r"^rank 1 did not respond"):
            future.result(15)


@pytest.mark.slow
def test_tensor_parallel_replicas_use_global_ranks(
    make_engine, engine, other_policy, submit_request, tmp_path
):
    dp_engine = make_engine(dp_size=2, tp_size=2)
    assert_same_seeded_samples(dp_engine, engine, make_random_prompts(3, 40, 17), max_new_tokens=6)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(ValueError, match="world_size 4"),
    ):
        dp_engine.init_weights_update_group(*listener.getsockname(), rank_offset=1, world_size=4)
    weight_transports.send_by_broadcast(dp_engine, other_policy, 4, tmp_path)
    assert_both_replicas_match(dp_engine, other_policy)

    futures = [
        submit_request(dp_engine, [1, index], n=64, max_new_tokens=400) for index in range(3)
    ]
    os.kill(dp_engine.worker_pids[3], signal.SIGKILL)
    for future in futures:
        with pytest.raises(RankError, match=r"^rank 3 died"):
            future.result(10)
    assert not any(map(is_running, dp_engine.worker_pids))


@pytest.mark.gpu
def test_two_replicas_on_one_gpu_share_a_staging_buffer_and_match_a_single_replica(
    make_engine, policy, other_policy, caplog
):
    dp_engine = make_engine(device="cuda", dp_size=2, gpu_ids=[0, 0], weight_bucket_bytes=100_000)
    assert_same_seeded_samples(
        dp_engine, make_engine(device="cuda"), make_random_prompts(5, 40), max_new_tokens=12
    )
    dp_engine.release_memory_occupation()
    for model in (other_policy, policy):
        with dp_engine.awake({name: weight.cuda() for name, weight in model.state_dict().items()}):
            assert_both_replicas_match(dp_engine, model)
    assert "CUDA IPC is not possible" not in caplog.text
