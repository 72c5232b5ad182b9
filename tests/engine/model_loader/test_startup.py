"""Option validation at startup, and the timing of startup and of the sleep and wake cycle."""

import time

import pytest
import torch
from transformers import AutoTokenizer

from rollout.engine.memory.region import HostRegion
from rollout.engine.model_loader import loader
from tests.utils.assertions import assert_matches

DELAY_SECONDS = 0.1


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("tp_size", 3),
        ("tp_size", 0),
        ("dtype", "int8"),
        ("device", "abacus"),
        ("device", "cuda:99"),
        ("load_format", "gguf"),
        ("page_size", 3),
        ("context_length", 0),
        ("context_length", 513),
        ("max_total_tokens", -1),
        ("max_running_requests", 0),
        ("chunked_prefill_size", 0),
        ("mem_fraction_static", 1.5),
        ("kv_cache_bytes", 1),
        ("random_seed", "seven"),
        ("json_model_override_args", "{"),
        ("json_model_override_args", "[]"),
        ("quantization", "awq"),
        ("max_totl_tokens", 64),
    ],
)
def test_invalid_option_is_rejected_before_weights_are_read(
    make_engine, checkpoint_without_weights, option, value
):
    with pytest.raises(ValueError, match=rf"\b{option}\b"):
        make_engine(checkpoint_without_weights, **{option: value})


def test_sglang_tuning_options_are_accepted(make_engine, policy):
    engine = make_engine(
        enable_memory_saver=True,
        attention_backend="fa3",
        tp_size=1,
        quantization=None,
        dtype="auto",
    )
    assert engine.dtype == torch.float32
    assert_matches(engine, policy)


def delay_calls(monkeypatch, target, function_name):
    function = getattr(target, function_name)

    def call_after_delay(*args, **kwargs):
        time.sleep(DELAY_SECONDS)
        return function(*args, **kwargs)

    monkeypatch.setattr(target, function_name, call_after_delay)


def test_startup_timings_cover_their_phases_without_overlap(make_engine, monkeypatch):
    delay_calls(monkeypatch, AutoTokenizer, "from_pretrained")
    delay_calls(monkeypatch, HostRegion, "__init__")
    delay_calls(monkeypatch, loader, "read_weights")
    start = time.perf_counter()
    timings = make_engine().timings
    elapsed_seconds = time.perf_counter() - start
    phase_seconds = [timings[phase] for phase in ("start_config", "start_memory", "start_weights")]
    assert min(phase_seconds) >= DELAY_SECONDS
    assert sum(phase_seconds) <= elapsed_seconds


def test_sleep_and_wake_timings_measure_the_latest_call(engine, policy, monkeypatch):
    def iter_weights_after_delay():
        time.sleep(DELAY_SECONDS)
        yield from policy.state_dict().items()

    delay_calls(monkeypatch, HostRegion, "release")
    delay_calls(monkeypatch, HostRegion, "resume")
    calls = {
        "release": engine.release_memory_occupation,
        "resume_weights": lambda: engine.resume_memory_occupation(["weights"]),
        "update_weights": lambda: engine.update_weights_from_tensor(iter_weights_after_delay()),
        "resume_kv_cache": lambda: engine.resume_memory_occupation(["kv_cache"]),
    }
    for _ in range(2):
        for phase, call in calls.items():
            start = time.perf_counter()
            call()
            elapsed_seconds = time.perf_counter() - start
            assert DELAY_SECONDS <= engine.timings[phase] <= elapsed_seconds
