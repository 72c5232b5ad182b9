"""In deterministic mode, a seeded request's tokens and logprobs are bitwise reproducible.

On a GPU, ROLLOUT_TEST_MODEL can name a real model to use instead of the tiny one.
"""

import os
from typing import NamedTuple

import numpy as np
import pytest

from rollout import Engine
from tests.utils.assertions import assert_matches
from tests.utils.draft_models import CHAIN_OPTIONS, cycle_draft_trees
from tests.utils.models import (
    MOE_CONFIGS,
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.stepping import get_model_info

DETERMINISTIC_OPTIONS = {"enable_deterministic_inference": True}
SPECULATION_OPTIONS = {"speculative_algorithm": "auto", "speculative_training_share": 0}
GPU_OPTIONS = {
    "device": "cuda",
    "dtype": "bfloat16",
    "max_total_tokens": 1 << 17,
    "max_running_requests": 512,
    "chunked_prefill_size": None,
}
# Large enough for the GEMM kernels to use split-K.
GPU_MODEL_CONFIG = {"hidden_size": 512, "intermediate_size": 768, "vocab_size": 2304}


class RequestCase(NamedTuple):
    prompt: list
    sampling_params: dict
    returns_details: bool = False  # Prompt logprobs and top logprobs.


def make_cases(device):
    """Return named requests that cross attention segment boundaries in prefill and in decode."""
    short, crossing, scored, shared, long = make_random_prompts(5, 240, 30, 520, 4600)
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "presence_penalty": 0.3}
    truncation = {"top_p": 0.9, "top_k": 50}
    cases = {
        # At this temperature the noise decides, so even an untrained draft model is accepted.
        "short": RequestCase(
            prompt=short, sampling_params={"max_new_tokens": 100, "temperature": 30}
        ),
        "crossing": RequestCase(
            prompt=crossing, sampling_params={"max_new_tokens": 100} | truncation | penalties
        ),
        "scored": RequestCase(
            prompt=scored,
            sampling_params={"max_new_tokens": 3, "temperature": 0.7},
            returns_details=True,
        ),
        "shared": RequestCase(prompt=shared, sampling_params={"max_new_tokens": 12, "top_p": 0.8}),
        "greedy": RequestCase(
            prompt=[*shared, *short], sampling_params={"max_new_tokens": 12, "temperature": 0}
        ),
    }
    if device == "cuda":
        cases["long"] = RequestCase(prompt=long, sampling_params={"max_new_tokens": 40})
    return cases


def run_cases(engine, cases):
    """Run all `cases` in one call, and return the results by name."""
    default_params = {"ignore_eos": True, "sampling_seed": 7}
    results = engine.generate(
        input_ids=[case.prompt for case in cases.values()],
        sampling_params=[default_params | case.sampling_params for case in cases.values()],
        return_logprob=True,
        return_entropy=True,
        logprob_start_len=[0 if case.returns_details else -1 for case in cases.values()],
        top_logprobs_num=[5 if case.returns_details else 0 for case in cases.values()],
    )
    return dict(zip(cases, results, strict=True))


def describe_differences(name, result, expected_result):
    """Return a message for the first difference in each list of logprobs or entropies."""
    messages = []
    for key, expected_values in expected_result["meta_info"].items():
        if not key.endswith(("logprobs", "entropies")):
            continue
        pairs = list(zip(result["meta_info"][key], expected_values, strict=True))
        for index, (actual, expected) in enumerate(pairs):
            if actual != expected:
                messages.append(f"{key}[{index}] of case {name!r} is {actual}, expected {expected}")
                break
    return messages


class Baseline:
    """An engine, and the result of each case when it runs alone with an empty prefix cache."""

    def __init__(self, model_path, device):
        self._model_path = model_path
        self.device = device
        self.cases = make_cases(device)
        self.engine = self.start_engine()
        self.results = {}
        for name, case in self.cases.items():
            self.engine.flush_cache()
            self.results |= run_cases(self.engine, {name: case})

    def start_engine(self, **overrides):
        options = SMALL_ENGINE_OPTIONS | DETERMINISTIC_OPTIONS
        if self.device == "cuda":
            options |= GPU_OPTIONS
        return Engine(self._model_path, **options | overrides)

    def assert_reproduced(self, results):
        """Compare the `results` that have a baseline. On a GPU, also name the faulty kernels."""
        messages = []
        for name in results.keys() & self.results.keys():
            messages += describe_differences(name, results[name], self.results[name])
        if messages and self.device == "cuda":
            from tests.utils.batch_invariance import find_model_differences  # Imports Triton.

            kernel_messages = find_model_differences(get_model_info(self.engine).spec)
            messages += kernel_messages or ["each kernel is batch-invariant on its own"]
        assert not messages, "\n".join(messages)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def baseline(request, tmp_path_factory):
    device = request.param
    model_path = os.environ.get("ROLLOUT_TEST_MODEL") if device == "cuda" else None
    if not model_path:
        model_config = GPU_MODEL_CONFIG if device == "cuda" else {}
        model = make_tiny_model("qwen2", max_position_embeddings=8192, **model_config)
        directory = tmp_path_factory.mktemp("deterministic")
        model_path = save_checkpoint(model, directory, make_tiny_tokenizer())
    baseline = Baseline(model_path, device)
    with baseline.engine:
        yield baseline


def test_results_are_identical_in_shrinking_batch(baseline):
    count = 400 if baseline.device == "cuda" else 63
    rng = np.random.default_rng(0)
    prompts = make_random_prompts(*rng.integers(1, count // 8, count).tolist())
    output_lengths = rng.integers(1, count // 4, count).tolist()
    other_cases = {}
    for index, (prompt, output_length) in enumerate(zip(prompts, output_lengths, strict=True)):
        if index % 20 == 0:
            other_cases[index] = baseline.cases["shared"]
        else:
            other_cases[index] = RequestCase(
                prompt=prompt, sampling_params={"max_new_tokens": output_length}
            )
    baseline.engine.flush_cache()
    baseline.assert_reproduced(run_cases(baseline.engine, other_cases | baseline.cases))


def test_results_are_identical_with_prefix_cached_from_earlier_turn(baseline):
    """The second turn first reads KV that decode steps wrote, then KV that a prefill wrote."""
    engine = baseline.engine
    first_turn = baseline.cases["crossing"]
    conversation = first_turn.prompt + baseline.results["crossing"]["output_ids"]
    second_turn = {
        "second_turn": RequestCase(prompt=conversation, sampling_params={"max_new_tokens": 5})
    }
    run_cases(engine, {"crossing": first_turn})
    results = run_cases(engine, baseline.cases | second_turn)
    cached_info = results["second_turn"]["meta_info"]
    assert cached_info["cached_tokens"] > len(first_turn.prompt)
    baseline.assert_reproduced(results)

    engine.flush_cache()
    uncached_info = run_cases(engine, second_turn)["second_turn"]["meta_info"]
    assert uncached_info["output_token_logprobs"] == cached_info["output_token_logprobs"]


def test_results_are_identical_with_chunked_prefill(baseline):
    with baseline.start_engine(chunked_prefill_size=23) as engine:
        baseline.assert_reproduced(run_cases(engine, baseline.cases))


def test_results_are_identical_after_preemption(baseline):
    cases = {name: baseline.cases[name] for name in ("short", "crossing")}
    with baseline.start_engine(max_total_tokens=400) as engine:
        results = run_cases(engine, cases)
    assert results["crossing"]["meta_info"]["num_retractions"] > 0
    baseline.assert_reproduced(results)


def test_results_are_identical_at_every_draft_depth(baseline, monkeypatch):
    cycle_draft_trees(monkeypatch)
    with baseline.start_engine(**SPECULATION_OPTIONS) as engine:
        results = run_cases(engine, baseline.cases)
        assert engine.last_report.accepted_drafts > 0
    baseline.assert_reproduced(results)


def test_tensor_parallel_results_are_identical_alone_and_in_batch(make_engine):
    engine = make_engine(**DETERMINISTIC_OPTIONS, tp_size=2)
    cases = {"scored": make_cases("cpu")["scored"]}
    [other_prompt] = make_random_prompts(9)
    other_cases = {"other": RequestCase(prompt=other_prompt, sampling_params={"max_new_tokens": 2})}
    expected = run_cases(engine, cases)["scored"]["meta_info"]
    actual = run_cases(engine, other_cases | cases)["scored"]["meta_info"]
    for key in ("input_token_logprobs", "output_token_logprobs", "output_top_logprobs"):
        assert actual[key] == expected[key]


def test_moe_results_are_identical_alone_and_in_batch(make_engine, device, tmp_path):
    model = make_tiny_model("qwen3_moe", **MOE_CONFIGS["qwen3_moe"])
    dtype = "bfloat16" if device == "cuda" else "float32"
    engine = make_engine(
        save_checkpoint(model, tmp_path), device=device, dtype=dtype, **DETERMINISTIC_OPTIONS
    )
    prompts = make_random_prompts(9, 30, 4)
    params = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 1}
    expected = engine.rollout(prompts[0], **params).logprobs[0].tolist()
    assert engine.rollout(prompts, n=2, **params).logprobs[0].tolist() == expected


@pytest.mark.parametrize(
    "model_config", [{"model_type": "qwen3"}, {"model_type": "mistral", "sliding_window": 100}]
)
def test_deterministic_mode_matches_transformers(make_engine, tmp_path, model_config):
    model = make_tiny_model(**model_config)
    model_path = save_checkpoint(model, tmp_path, make_tiny_tokenizer())
    engine = make_engine(model_path, **DETERMINISTIC_OPTIONS)
    assert_matches(engine, model, make_random_prompts(5, 252))


def test_deterministic_mode_rejects_draft_trees(make_engine):
    options = SPECULATION_OPTIONS | CHAIN_OPTIONS | {"speculative_eagle_topk": 2}
    with pytest.raises(ValueError, match="enable_deterministic_inference"):
        make_engine(**DETERMINISTIC_OPTIONS, **options)
