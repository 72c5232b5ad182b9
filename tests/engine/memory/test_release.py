"""Releasing and resuming memory, without relying on its previous contents."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from tests.utils.assertions import GREEDY, assert_matches, get_responses
from tests.utils.models import LM_HEAD, NORM, make_random_prompts
from tests.utils.stepping import TIMEOUT_SECONDS, get_core


class Transition(NamedTuple):
    """An engine call, and the resources that it requires, provides and removes."""

    call: Callable[[], object]
    requires: tuple[str, ...] = ()
    provides: tuple[str, ...] = ()
    removes: tuple[str, ...] = ()


def get_kv_tensors(engine):
    layers = get_core(engine).model_runner.buffers.kv_cache.layers
    return [tensor for layer in layers for tensor in (layer.k, layer.v)]


def test_resumed_engine_requires_new_weights_and_then_matches_them(
    device_engine, policy, other_policy
):
    engine = device_engine
    assert_matches(engine, policy)
    for model in [other_policy, policy] * 10:
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        with pytest.raises(RuntimeError, match=f"missing.*{LM_HEAD}"):
            engine.rollout([1, 2])
        engine.update_weights_from_tensor(model.state_dict())
        assert assert_matches(engine, model, max_new_tokens=3).report.cached_tokens == 0


def test_kv_release_keeps_weights_and_empties_prefix_cache(device_engine, policy):
    assert_matches(device_engine, policy)
    device_engine.release_memory_occupation(["kv_cache"])
    assert device_engine.get_weights_by_name(NORM, 128) == policy.state_dict()[NORM].tolist()
    device_engine.resume_memory_occupation(["kv_cache"])
    assert assert_matches(device_engine, policy).report.cached_tokens == 0


def test_cpu_backup_restores_latest_weights(make_engine, device, policy, other_policy):
    engine = make_engine(device=device, enable_weights_cpu_backup=True)
    for model in (other_policy, policy):
        engine.update_weights_from_tensor(model.state_dict())
        for _ in range(2):
            engine.release_memory_occupation()
        for _ in range(2):
            engine.resume_memory_occupation()
        assert_matches(engine, model)


@pytest.mark.slow
def test_calls_in_any_order_succeed_or_name_missing_resource(device_engine, device, policy):
    engine = device_engine
    weights = policy.state_dict()
    expected = get_responses(assert_matches(engine, policy, [[1, 2]], max_new_tokens=1))

    def check_generation():
        assert get_responses(engine.rollout([1, 2], max_new_tokens=1, **GREEDY)) == expected

    all_resources = ("weights", "kv_cache", "weight_values")
    transitions = [
        Transition(call=engine.release_memory_occupation, removes=all_resources),
        Transition(
            call=lambda: engine.resume_memory_occupation(["weights"]), provides=("weights",)
        ),
        Transition(
            call=lambda: engine.resume_memory_occupation(["kv_cache"]), provides=("kv_cache",)
        ),
        Transition(
            call=lambda: engine.update_weights_from_tensor(weights),
            requires=("weights",),
            provides=("weight_values",),
        ),
        Transition(call=check_generation, requires=all_resources),
    ]
    sequences = itertools.product(transitions, repeat=4 if device == "cpu" else 3)
    available = set(all_resources)
    for transition in itertools.chain.from_iterable(sequences):
        missing = set(transition.requires) - available
        if missing:
            expected_message = "missing" if missing == {"weight_values"} else "released"
            with pytest.raises(RuntimeError, match=expected_message):
                transition.call()
        else:
            transition.call()
            available.update(transition.provides)
            available.difference_update(transition.removes)
    with engine.awake(policy):
        assert_matches(engine, policy)


@pytest.mark.parametrize("operation", ["release", "update"])
def test_call_from_another_thread_waits_for_running_rollout(
    device_engine, policy, other_policy, monkeypatch, operation
):
    engine = device_engine
    core = get_core(engine)
    original_step = core.step
    has_started = threading.Event()

    def signal_and_step():
        has_started.set()
        original_step()

    monkeypatch.setattr(core, "step", signal_and_step)
    with ThreadPoolExecutor(1) as executor:
        rollout_future = executor.submit(assert_matches, engine, policy, max_new_tokens=100)
        assert has_started.wait(TIMEOUT_SECONDS)
        if operation == "release":
            engine.release_memory_occupation()
        else:
            engine.update_weights_from_tensor(other_policy.state_dict())
        rollout_future.result()
    with engine.awake(other_policy):
        assert_matches(engine, other_policy)


def test_awake_loads_policy_and_releases_memory_after_error(engine, other_policy):
    with pytest.raises(ZeroDivisionError), engine.awake(other_policy):
        assert_matches(engine, other_policy)
        raise ZeroDivisionError
    with pytest.raises(RuntimeError, match="resume_memory_occupation"):
        engine.rollout([1])
    with pytest.raises(RuntimeError, match="resume_memory_occupation"):
        engine.get_weights_by_name(NORM)
    with engine.awake(), pytest.raises(RuntimeError, match="missing"):
        engine.get_weights_by_name(NORM)


def test_release_frees_host_memory_by_tag(engine):
    runner = get_core(engine).model_runner
    tensors = {"weights": runner.weights.norm.weight, "kv_cache": runner.buffers.logits}

    def get_allocated_tags():
        return {tag for tag, tensor in tensors.items() if tensor.untyped_storage().nbytes() > 0}

    engine.release_memory_occupation(["cuda_graph"])
    assert get_allocated_tags() == {"weights", "kv_cache"}
    engine.release_memory_occupation(["weights"])
    assert get_allocated_tags() == {"kv_cache"}
    engine.release_memory_occupation()
    assert get_allocated_tags() == set()
    engine.resume_memory_occupation(["kv_cache"])
    assert get_allocated_tags() == {"kv_cache"}


def test_kv_cache_bytes_determines_cache_size(make_engine):
    engine = make_engine(kv_cache_bytes=200_000, max_total_tokens=None)
    size_without_null_page = sum(pages[1:].nbytes for pages in get_kv_tensors(engine))
    assert 180_000 < size_without_null_page <= 200_000


def test_flush_cache_empties_prefix_cache(engine, policy):
    assert [assert_matches(engine, policy).report.cached_tokens for _ in range(2)] == [0, 32]
    assert engine.flush_cache().success
    assert assert_matches(engine, policy).report.cached_tokens == 0


def test_results_do_not_depend_on_unwritten_kv(device_engine, device, policy):
    for pages in get_kv_tensors(device_engine):
        pages.fill_(torch.nan)
    if device == "cuda":
        torch.cuda.synchronize()
    prompts = make_random_prompts(1, 15, 16, 17, 129)
    assert_matches(device_engine, policy, prompts, n=2, temperature=1, max_new_tokens=18)


def test_shutdown_is_idempotent_and_later_calls_raise(device_engine):
    device_engine.release_memory_occupation(["kv_cache"])
    device_engine.shutdown()
    device_engine.shutdown()
    for call in (
        device_engine.resume_memory_occupation,
        device_engine.flush_cache,
        lambda: device_engine.rollout([1]),
    ):
        with pytest.raises(RuntimeError, match="shut down"):
            call()
