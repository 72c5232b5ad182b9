"""How worker processes start, fail and exit."""

import asyncio
import json
import os
import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import zmq

from rollout import Engine, RankError
from rollout.executor import local_workers, worker_pool
from rollout.executor.weight_commands import WriteBucket
from tests.utils.assertions import assert_matches
from tests.utils.models import EMBEDDING, SMALL_ENGINE_OPTIONS
from tests.utils.processes import (
    LOOPBACK_ADDRESS,
    get_listening_addresses,
    is_running,
    read_line,
    start_python,
    wait_until,
)
from tests.utils.stepping import get_executor

WATCHDOG_TIMEOUT_SECONDS = 4
LONG_ROLLOUT = {"n": 4096, "max_new_tokens": 400, "ignore_eos": True}
TORCHRUN_VARIABLES = {"RANK": "5", "LOCAL_RANK": "5", "WORLD_SIZE": "8"}


def get_socket_directory(engine):
    return get_executor(engine).worker_pool.socket_directory


def are_resources_freed(worker_pids, socket_directory):
    return not any(map(is_running, worker_pids)) and not os.path.exists(socket_directory)


@pytest.fixture(scope="module")
def unused_engines(checkpoint):
    """Engines for the tests that kill a worker.

    They start concurrently, with torchrun's variables set, in event loops whose threads then exit.
    """

    async def start_engine():
        return Engine(
            checkpoint,
            **SMALL_ENGINE_OPTIONS,
            tp_size=2,
            weight_bucket_bytes=100_000,
            watchdog_timeout=WATCHDOG_TIMEOUT_SECONDS,
        )

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(3) as pool:
        for name, value in TORCHRUN_VARIABLES.items():
            patch.setenv(name, value)
        engines = list(pool.map(asyncio.run, [start_engine() for _ in range(3)]))
    yield list(engines)
    for engine in engines:
        engine.shutdown()


@pytest.fixture
def failing_engine(unused_engines, policy):
    """An engine that the test must make fail, which must free its processes and socket."""
    engine = unused_engines.pop()
    assert_matches(engine, policy)
    socket_directory = get_socket_directory(engine)
    yield engine
    assert are_resources_freed(engine.worker_pids, socket_directory)


@pytest.mark.parametrize(
    ("signal_number", "timeout_seconds"),
    [(signal.SIGKILL, 5), (signal.SIGSTOP, WATCHDOG_TIMEOUT_SECONDS + 5)],
    ids=["killed", "stopped"],
)
@pytest.mark.slow
def test_worker_failure_during_decode_fails_every_call_and_names_the_rank(
    failing_engine, signal_number, timeout_seconds
):
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(failing_engine.rollout, [1], **LONG_ROLLOUT) for _ in range(2)]
        time.sleep(0.5)
        os.kill(failing_engine.worker_pids[1], signal_number)
        for future in futures:
            with pytest.raises(RankError, match=r"^rank 1 died"):
                future.result(timeout_seconds)


def test_worker_exit_during_an_update_names_the_rank(failing_engine, policy):
    def iter_weights_then_kill_worker():
        yield from policy.named_parameters()
        os.kill(failing_engine.worker_pids[1], signal.SIGKILL)

    start_time = time.monotonic()
    with (
        pytest.raises(RankError, match=r"^rank 1 died"),
        failing_engine.awake(iter_weights_then_kill_worker()),
    ):
        pass
    assert time.monotonic() - start_time < 5


def test_worker_exit_during_startup_names_the_rank(make_engine, monkeypatch):
    original_popen = subprocess.Popen
    processes = []

    def start_process_and_kill_second(*arguments, **options):
        processes.append(original_popen(*arguments, **options))
        if len(processes) == 2:
            threading.Timer(0.5, processes[1].kill).start()
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", start_process_and_kill_second)
    start_time = time.monotonic()
    with pytest.raises(RankError, match=r"^rank 1 died"):
        make_engine(tp_size=2)
    assert time.monotonic() - start_time < 5
    assert not is_running(processes[0].pid)


def test_worker_startup_error_reaches_the_caller(make_engine):
    with pytest.raises(ValueError, match="context_length 9999 exceeds"):
        make_engine(placement="workers", context_length=9999)


@pytest.mark.slow
def test_single_worker_restores_backed_up_weights_and_is_killed_if_it_hangs(
    make_engine, other_policy
):
    engine = make_engine(placement="workers", enable_weights_cpu_backup=True, watchdog_timeout=1)
    for policy in (other_policy, None):
        with engine.awake(policy):
            assert_matches(engine, other_policy)
    assert engine.timings.keys() >= {"start_weights", "resume_weights", "update_weights", "release"}
    [worker_pid] = engine.worker_pids
    os.kill(worker_pid, signal.SIGSTOP)
    with pytest.raises(RankError, match="rank 0 did not respond in 6 s"):
        engine.flush_cache()
    assert not is_running(worker_pid)


@pytest.mark.slow
def test_workers_exit_and_remove_their_socket_when_the_parent_is_killed(checkpoint):
    with start_python("tests/programs/worker_parent.py", checkpoint) as parent:
        worker_pids, socket_directory = json.loads(read_line(parent))
        assert all(map(is_running, worker_pids))
        assert os.stat(socket_directory).st_mode & 0o077 == 0
        parent.kill()
        assert wait_until(lambda: are_resources_freed(worker_pids, socket_directory), 5)


def test_update_stays_open_between_buckets_and_closes_after_the_last(
    two_workers, policy, monkeypatch
):
    executor = get_executor(two_workers)
    execute_command = executor.execute_command
    is_open_after_bucket = []

    def execute_and_record(command):
        result = execute_command(command)
        if isinstance(command, WriteBucket):
            is_open_after_bucket.append(executor.get_status().is_update_open)
        return result

    monkeypatch.setattr(executor, "execute_command", execute_and_record)
    partial_weights = policy.state_dict()
    del partial_weights[EMBEDDING]
    two_workers.update_weights_from_tensor(partial_weights)
    assert len(is_open_after_bucket) > 1
    assert all(is_open_after_bucket[:-1])
    assert not is_open_after_bucket[-1]
    assert_matches(two_workers, policy)


def make_overflowing_weights(policy, token_id):
    """Return finite weights with which only `token_id` overflows in the first layer's norm."""
    norm_name = "model.layers.0.input_layernorm.weight"
    weights = {name: policy.state_dict()[name].clone() for name in (EMBEDDING, norm_name)}
    weights[EMBEDDING][:, 0] = 0
    weights[EMBEDDING][token_id, 0] = 1000
    weights[norm_name][0] = 1e38
    return weights


def test_workers_survive_a_failed_sample_invalid_requests_and_an_interrupt(
    two_workers, policy, monkeypatch
):
    def raise_interrupt(*_arguments, **_keywords):
        raise KeyboardInterrupt

    two_workers.update_weights_from_tensor(make_overflowing_weights(policy, token_id=120))
    with pytest.raises(RuntimeError, match=r"sample 1 .*NaN"):
        two_workers.rollout([[1], [120]])
    two_workers.update_weights_from_tensor(policy)
    for sampling in ({"stop_token_ids": [None]}, {"temperature": torch.nan}, {"top_k": 1 << 80}):
        with pytest.raises(ValueError):
            two_workers.rollout([1], **sampling)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rollout.sglang_format.format_result", raise_interrupt)
        two_workers.generate(
            input_ids=[[1], [2]], sampling_params=[{"max_new_tokens": 1}, {"max_new_tokens": 50}]
        )
    assert_matches(two_workers, policy)


def test_sigint_between_receiving_and_recording_a_reply_loses_no_reply(
    two_workers, policy, monkeypatch
):
    def interrupt_and_decode(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return worker_pool.decode_message(*arguments)

    monkeypatch.setattr(worker_pool, "decode_message", interrupt_and_decode)
    with pytest.raises(KeyboardInterrupt):
        two_workers.flush_cache()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_matches(two_workers, policy)


def test_workers_listen_on_loopback_and_a_pickle_from_an_unknown_client_is_ignored(
    two_workers, policy, tmp_path
):
    marker_path = tmp_path / "marker"

    class CreatesMarker:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    addresses = set().union(*map(get_listening_addresses, two_workers.worker_pids))
    assert addresses == {LOOPBACK_ADDRESS}
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 1000
        client.connect(local_workers.get_socket_address(get_socket_directory(two_workers)))
        client.send(pickle.dumps(CreatesMarker()))
    assert_matches(two_workers, policy)
    assert not marker_path.exists()
