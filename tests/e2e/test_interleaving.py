"""Seeded random interleavings of generate, abort, pause, release, resume and update."""

import random
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest

from tests.utils.assertions import assert_close
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    DRAFT_NOISE_SCALES,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.models import make_random_prompts
from tests.utils.stepping import TIMEOUT_SECONDS, StepLimiter, assert_no_page_is_lost

PROMPT_PREFIXES = make_random_prompts(3, 40, 70)


@dataclass(kw_only=True)
class RecordedCall:
    prompt: list[int]
    sampling: dict
    future: Future
    has_stale_kv: bool = False  # It was paused in place during an update.


@dataclass(kw_only=True)
class VersionSpan:
    """Output tokens of one weight version, with the request that must reproduce them."""

    prompt: list[int]
    sampling: dict
    logprob_entries: list


class RandomClient:
    """Performs random actions on an engine, and records its calls and weight versions."""

    def __init__(self, engine, submit_request, models, seed):
        self._engine = engine
        self._submit_request = submit_request
        self._models = models
        self._rng = random.Random(seed)
        self._pause_mode = None
        self.limiter = StepLimiter(engine)
        self.calls = []
        self.models_by_version = {}
        self.update_weights()

    def run_random_action(self):
        weights_by_action = {
            self._submit_call: 6,
            self._run_steps: 6,
            self._abort_call: 1,
            self._pause_generation: 2,
            self._continue_generation: 3,
            self._release_memory: 0.5,
            self.update_weights: 3 if self._pause_mode else 0.5,
        }
        (action,) = self._rng.choices(list(weights_by_action), list(weights_by_action.values()))
        action()

    def update_weights(self):
        version = f"v{len(self.models_by_version)}"
        model = self._rng.choice(self._models)
        if self._pause_mode == "in_place":
            for call in self.calls:
                if not call.future.done():
                    call.has_stale_kv = True
        self.models_by_version[version] = model
        self._engine.resume_memory_occupation()
        with self._allow_all_steps():
            self._engine.update_weights_from_tensor(model, weight_version=version)

    def _submit_call(self):
        rng = self._rng
        call_index = len(self.calls)
        prompt = rng.choice(PROMPT_PREFIXES) + [rng.randrange(90)] * rng.randrange(2)
        sampling = {
            "n": rng.choice([1, 3]),
            "max_new_tokens": rng.choice([0, 4, 30, 90]),
            "sampling_seed": call_index,
        }
        future = self._submit_request(self._engine, prompt, str(call_index), **sampling)
        self.calls.append(RecordedCall(prompt=prompt, sampling=sampling, future=future))

    def _run_steps(self):
        self.limiter.allow(self._rng.randrange(1, 25))

    def _abort_call(self):
        if not self.calls:
            return
        call_index = self._rng.randrange(max(len(self.calls) - 4, 0), len(self.calls))
        if self._rng.choice(["abort", "cancel"]) == "abort":
            self._engine.abort_request(str(call_index))
        else:
            self.calls[call_index].future.cancel()

    def _pause_generation(self):
        self._pause_mode = self._rng.choice(["abort", "retract", "retract", "in_place"])
        self._engine.pause_generation(self._pause_mode)

    def _continue_generation(self):
        with suppress(RuntimeError):  # Memory is released, or weights are missing.
            self._engine.continue_generation()
            self._pause_mode = None

    def _release_memory(self):
        tags = self._rng.choice([None, ["kv_cache"], ["weights"]])
        with self._allow_all_steps():
            self._engine.release_memory_occupation(tags)

    @contextmanager
    def _allow_all_steps(self):
        """For commands that wait until the running requests have finished."""
        self.limiter.release()
        yield
        self.limiter.allow(0)


def iter_version_spans(call):
    """Check a call's results, and yield (weight version, VersionSpan) for their tokens."""
    error = call.future.exception(TIMEOUT_SECONDS)
    if error is not None:
        assert "released" in str(error) or "missing" in str(error)
        return
    results = call.future.result() if call.sampling["n"] > 1 else [call.future.result()]
    assert len(results) == call.sampling["n"]
    for sample_index, result in enumerate(results):
        output_ids = result["output_ids"]
        meta_info = result["meta_info"]
        if meta_info["finish_reason"]["type"] != "abort":
            assert len(output_ids) == call.sampling["max_new_tokens"]
        spans = meta_info["weight_versions"]
        assert sum(span["end"] - span["start"] for span in spans) == len(output_ids)
        for span in spans:
            # A sample's seed depends on its index, so it is reproduced as the last of its group.
            overrides = {
                "n": sample_index + 1,
                "max_new_tokens": span["end"] - span["start"],
                "ignore_eos": True,
            }
            version_span = VersionSpan(
                prompt=call.prompt + output_ids[: span["start"]],
                sampling=call.sampling | overrides,
                logprob_entries=meta_info["output_token_logprobs"][span["start"] : span["end"]],
            )
            yield span["version"], version_span


def assert_spans_are_reproduced(engine, spans):
    results = engine.generate(
        input_ids=[span.prompt for span in spans],
        sampling_params=[span.sampling for span in spans],
        return_logprob=True,
    )
    group_end = 0
    for span in spans:
        group_end += span.sampling["n"]
        entries = results[group_end - 1]["meta_info"]["output_token_logprobs"]
        assert_close(
            [entry[:2] for entry in entries], [entry[:2] for entry in span.logprob_entries]
        )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_every_token_matches_the_weights_of_its_version(
    make_engine, submit_request, device, tmp_path, seed
):
    models = [make_predictable_model(), make_predictable_model()]
    models[1].get_parameter("model.layers.0.self_attn.v_proj.weight").neg_()
    draft_options = {}
    if seed % 2 == 1:
        draft_path = write_draft_checkpoint(tmp_path, models[0], DRAFT_NOISE_SCALES["good"])
        draft_options = CHAIN_OPTIONS | make_draft_options(draft_path)
    engine = make_engine(
        device=device,
        max_total_tokens=448,
        max_running_requests=8,
        chunked_prefill_size=32,
        **draft_options,
    )
    client = RandomClient(engine, submit_request, models, seed)
    for _ in range(90):
        client.run_random_action()
        assert_no_page_is_lost(engine)
    client.update_weights()
    engine.continue_generation()
    client.limiter.release()
    engine.flush_cache()
    load = engine.load()
    assert (load.kv_tokens, load.running, load.waiting) == (0, 0, 0)

    spans_by_model = {model: [] for model in models}
    for call in client.calls:
        if call.future.cancelled() or call.has_stale_kv:
            continue
        for version, span in iter_version_spans(call):
            spans_by_model[client.models_by_version[version]].append(span)
    assert sum(map(len, spans_by_model.values())) > 10
    for model, spans in spans_by_model.items():
        with make_engine(device=device).awake(model) as reference_engine:
            assert_spans_are_reproduced(reference_engine, spans)
