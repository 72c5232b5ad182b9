"""The queue limit, shutdown, interrupts, health checks and the timeout of an open update."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout import QueueFullError, RankError
from rollout.groups import GroupCollector
from tests.utils.assertions import assert_matches
from tests.utils.processes import start_torchrun, wait_until
from tests.utils.results import LONG_SAMPLING
from tests.utils.stepping import TIMEOUT_SECONDS, get_core, get_engine_loop

EXPIRED_UPDATE_MESSAGE = "no call for watchdog_timeout"


def test_full_queue_rejects_call_and_shutdown_fails_the_rest(make_engine, submit_request):
    engine = make_engine(max_queued_requests=5)
    engine.pause_generation()
    waiting_call = submit_request(engine, [1], n=4)
    with pytest.raises(QueueFullError, match="max_queued_requests is 5"):
        submit_request(engine, [1], n=2).result(TIMEOUT_SECONDS)
    engine.shutdown()
    for call in (waiting_call, submit_request(engine, [1])):
        with pytest.raises(RuntimeError, match="shut down"):
            call.result(TIMEOUT_SECONDS)


def test_invalid_or_interrupted_call_does_not_affect_others(engine, submit_request, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    other_call = submit_request(engine, [1], max_new_tokens=150)
    with pytest.raises(ValueError, match="surrogate"):
        engine.generate(input_ids=[1], sampling_params={"stop": "\ud800"})
    monkeypatch.setattr(GroupCollector, "filter_complete_groups", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.rollout([1], **LONG_SAMPLING)
    assert len(other_call.result(TIMEOUT_SECONDS)["output_ids"]) == 150


def test_shutdown_inside_a_step_fails_the_call(engine, monkeypatch):
    core = get_core(engine)
    original_step = core.step

    def shut_down_and_step():
        engine.shutdown()  # As a signal handler would.
        original_step()

    monkeypatch.setattr(core, "step", shut_down_and_step)
    with pytest.raises(RuntimeError, match="shut down"):
        engine.rollout([1], **LONG_SAMPLING)


def test_signal_handler_can_shut_down_while_its_thread_waits_for_the_lock(
    engine, submit_request, monkeypatch
):
    entry_lock = get_engine_loop(engine)._executor_lock._entry_lock
    is_armed = threading.Event()

    def signal_waiting_main_thread():
        if not is_armed.is_set():
            return
        if entry_lock.acquire(blocking=False):  # No thread is waiting.
            entry_lock.release()
            return
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.05)

    monkeypatch.setattr(get_core(engine), "step", signal_waiting_main_thread)
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: engine.shutdown())
    submit_request(engine, [1])
    try:
        with pytest.raises(RuntimeError, match="shut down"):
            is_armed.set()
            while True:
                engine.check_health()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)


def test_stuck_step_fails_health_check(make_engine, monkeypatch):
    engine = make_engine(watchdog_timeout=1)
    monkeypatch.setattr("rollout.engine_monitor.HEALTH_CHECK_MARGIN_SECONDS", -0.9)
    with (
        get_engine_loop(engine).acquire_executor_locally(),
        ThreadPoolExecutor(1) as pool,
        pytest.raises(RankError, match="no step"),
    ):
        pool.submit(engine.check_health).result(TIMEOUT_SECONDS)


def test_worker_exit_fails_paused_requests(make_engine, submit_request):
    engine = make_engine(placement="workers")
    engine.pause_generation()
    call = submit_request(engine, [1])
    os.kill(engine.worker_pids[0], signal.SIGKILL)
    with pytest.raises(RankError, match="rank 0 died"):
        call.result(5)


def test_expired_update_fails_waiting_calls_until_weights_are_sent_again(
    make_engine, submit_request, other_policy
):
    engine = make_engine(watchdog_timeout=1)
    tensors = list(other_policy.state_dict().items())
    engine.update_weights_from_tensor(tensors[:5], weight_version="8")
    with pytest.raises(RuntimeError, match=EXPIRED_UPDATE_MESSAGE):
        submit_request(engine, [1]).result(TIMEOUT_SECONDS)
    with pytest.raises(RuntimeError, match=EXPIRED_UPDATE_MESSAGE):
        engine.check_health()
    with pytest.raises(RuntimeError, match="missing"):
        engine.rollout([1])
    assert engine.weight_version == "0"

    engine.update_weights_from_tensor(tensors, weight_version="9")
    engine.check_health()
    assert assert_matches(engine, other_policy).versions == ["9"]
    assert engine.load().waiting == 0


def test_expired_update_fails_health_check_without_waiting_calls(make_engine):
    engine = make_engine(watchdog_timeout=1)
    engine.begin_weight_update()
    engine.check_health()
    assert wait_until(lambda: not engine.load().paused, TIMEOUT_SECONDS)
    with pytest.raises(RuntimeError, match=EXPIRED_UPDATE_MESSAGE):
        engine.check_health()


def test_each_call_of_an_update_restarts_its_timeout(make_engine, submit_request, other_policy):
    engine = make_engine(watchdog_timeout=2)
    tensors = list(other_policy.state_dict().items())
    engine.update_weights_from_tensor(tensors[:1], weight_version="8")
    call = submit_request(engine, [1])
    for bucket in (tensors[1:2], tensors[2:3], tensors[3:]):
        time.sleep(0.8)
        engine.update_weights_from_tensor(bucket, weight_version="8")
    assert call.result(TIMEOUT_SECONDS)["meta_info"]["weight_version"] == "8"


@pytest.mark.slow
def test_trainer_ranks_abort_an_expired_update_together(checkpoint):
    with start_torchrun(2, "-m", "tests.programs.expired_update", checkpoint) as launcher:
        assert launcher.wait(4 * TIMEOUT_SECONDS) == 0
