"""The engine shares a process with a trainer, and leaves that process's global state alone."""

import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.utils.assertions import GREEDY, assert_close, assert_matches, get_responses
from tests.utils.models import make_random_prompts
from tests.utils.processes import start_python
from tests.utils.stepping import get_core

FIRST_TOKEN_PROGRAM = """
import sys, torch
import rollout.executor.worker
from rollout import Engine
assert not torch.cuda.is_initialized()
with Engine(sys.argv[1], device="cpu", max_total_tokens=512) as engine:
    engine.rollout("a", max_new_tokens=1)
print(*sys.modules)
"""
UNNEEDED_MODULES = {
    "av",
    "flashinfer",
    "peft",
    "rollout.engine.models.vision_tower",
    "rollout.kernels.gpu",
    "rollout.media",
    "torch_memory_saver",
    "transformers.modeling_utils",
    "transformers.processing_utils",
    "xgrammar",
}


def test_first_token_on_the_cpu_imports_no_gpu_code_and_no_transformers_model(checkpoint):
    with start_python("-c", FIRST_TOKEN_PROGRAM, checkpoint) as process:
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    assert not UNNEEDED_MODULES.intersection(output.split())


def test_two_engines_keep_separate_weights_and_memory(make_engine, device, policy, other_policy):
    first_engine = make_engine(device=device)
    second_engine = make_engine(device=device)
    with second_engine.awake(other_policy):
        assert_matches(first_engine, policy)
        assert_matches(second_engine, other_policy)
    assert_matches(first_engine, policy)
    with second_engine.awake(other_policy):
        first_engine.shutdown()
        assert_matches(second_engine, other_policy)


def test_two_engines_generate_concurrently(make_engine, device, policy):
    def run_rollouts(engine):
        for _ in range(5):
            assert_matches(engine, policy, max_new_tokens=2)

    engines = [make_engine(device=device), make_engine(device=device)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_rollouts, engines))


def test_calls_from_several_threads_receive_their_own_results(device_engine, policy):
    def run_rollout(prompts):
        return assert_matches(device_engine, policy, prompts)

    prompt_lists = [make_random_prompts(3, 30, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(run_rollout, prompt_lists))
    for batch, prompts in zip(batches, prompt_lists, strict=True):
        assert batch.prompt_ids[1].tolist() == prompts[1]


def get_random_states(device):
    return {
        "python": random.getstate(),
        "numpy": pickle.dumps(np.random.get_state()),
        "torch": torch.get_rng_state().tolist(),
        "cuda": torch.cuda.get_rng_state().tolist() if device == "cuda" else None,
    }


def test_global_random_state_is_unchanged(make_engine, device, policy):
    expected = get_random_states(device)
    engine = make_engine(device=device, load_format="dummy", random_seed=None)
    with engine.awake(policy):
        engine.rollout([1, 2], n=2, max_new_tokens=4)
    assert get_random_states(device) == expected


@contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


TORCH_MODES = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "inference": lambda _: torch.inference_mode(),
    "grad": lambda _: torch.enable_grad(),
    "default-dtype": lambda _: use_default_dtype(torch.bfloat16),
    "default-device": lambda device: torch.device("meta" if device == "cpu" else device),
}


def get_torch_modes(device):
    return {
        "autocast": torch.is_autocast_enabled(device),
        "inference": torch.is_inference_mode_enabled(),
        "grad": torch.is_grad_enabled(),
    }


@pytest.mark.parametrize("mode", TORCH_MODES)
def test_torch_modes_are_unchanged_and_do_not_affect_results(
    make_engine, device, other_policy, mode
):
    prompts = make_random_prompts(5, 40)
    with TORCH_MODES[mode](device):
        expected_modes = get_torch_modes(device)
        engine = make_engine(device=device, speculative_algorithm="auto")
        with engine.awake(other_policy):
            batch = engine.rollout(prompts, n=2, max_new_tokens=8, **GREEDY)
            engine.train_draft(0)
        assert get_torch_modes(device) == expected_modes
    with engine.awake(other_policy):
        expected = assert_matches(engine, other_policy, prompts, n=2)
    assert get_responses(batch) == get_responses(expected)
    assert_close(batch.logprobs, expected.logprobs, 1e-5)


def interrupt_after_call(function, call_index):
    """Wrap `function` to raise KeyboardInterrupt at the end of its call number `call_index`."""
    call_indices = itertools.count()

    def call_and_interrupt(*arguments):
        result = function(*arguments)
        if next(call_indices) == call_index:
            raise KeyboardInterrupt
        return result

    return call_and_interrupt


@pytest.mark.parametrize(
    ("component_name", "method_name"),
    [
        ("scheduler", "schedule"),
        ("model_runner", "execute_batch"),
        ("scheduler", "update_from_output"),
    ],
)
def test_engine_works_after_keyboard_interrupt(
    make_engine, device, policy, monkeypatch, component_name, method_name
):
    engine = make_engine(device=device, chunked_prefill_size=64)
    prompts = make_random_prompts(150, 20)
    for call_index in (0, 1, 4):
        component = getattr(get_core(engine), component_name)  # A reset replaces the scheduler.
        interrupted_method = interrupt_after_call(getattr(component, method_name), call_index)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(component, method_name, interrupted_method)
            engine.rollout(prompts, n=2, max_new_tokens=50, ignore_eos=True)
        assert_matches(engine, policy, prompts)
