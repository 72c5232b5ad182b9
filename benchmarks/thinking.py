"""Times long reasoning answers on real weights, and trains the draft model for them."""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.engines import UNTRAINED_DRAFT_OPTIONS, EngineFactory
from benchmarks.results import THROUGHPUT_UNIT, Result
from benchmarks.throughput import EngineClient, make_staggered_lengths, measure_workload
from benchmarks.workloads import (
    COLD_WORKLOAD_NAME,
    MATH_INSTRUCTION,
    THINKING_WORKLOADS,
    NaturalWorkload,
    Timing,
    TokenIds,
    load_prompts,
)
from rollout import Engine

DRAFT_BENCHMARK_NAME = "think-draft"
# One round of training data has one response to each prompt. It fits in the KV cache of an H100.
TRAINING_PROMPT_COUNT = 128
MAX_TRAINING_RESPONSE_LENGTH = 4096
# A round of generation and training starts only with this multiple of the last one's generation
# time left, since generation cannot be stopped at the deadline.
MIN_REMAINING_GENERATION_MULTIPLE = 2
BUDGET_MARGIN_FRACTION = 0.01  # `train_draft` returns slightly after its deadline
WARM_UP_CONTEXT_LENGTH = 1024


class RecordedStep(NamedTuple):
    prompts: list[TokenIds]
    responses: list[TokenIds]
    seconds: float

    @property
    def token_count(self) -> int:
        return sum(map(len, self.responses))


@dataclass
class StepRecorder:
    """A `GenerateFunction` that keeps the token ids and the duration of each call."""

    client: EngineClient
    steps: list[RecordedStep] = field(default_factory=list)

    def __call__(
        self, prompts: list[TokenIds], max_lengths: list[int], ignore_eos: bool
    ) -> list[TokenIds]:
        start_time = time.perf_counter()
        responses = self.client(prompts, max_lengths, ignore_eos)
        seconds = time.perf_counter() - start_time
        self.steps.append(RecordedStep(prompts=prompts, responses=responses, seconds=seconds))
        return responses


@dataclass(frozen=True, kw_only=True)
class ThinkingBenchmarks:
    """Each benchmark starts its own engine. A path may be None if no selected one reads it."""

    make_engine: EngineFactory
    tokenizer: Any
    train_path: Path
    test_path: Path
    draft_directory: Path | None  # None runs every workload without speculation
    training_budget_seconds: float
    token_directory: Path | None  # receives the sampled token ids
    sampling: dict[str, Any]
    repeats: int | None

    def run_benchmark(self, name: str) -> Iterator[Result]:
        """Yield the result of `name`, after that of training if it needs a missing draft model."""
        draft_directory = self.draft_directory
        options: dict[str, Any] = {}
        if draft_directory is not None and name == COLD_WORKLOAD_NAME:
            options = {"speculative_algorithm": "auto"}
        elif draft_directory is not None:
            if not has_draft_model(draft_directory):
                yield self._train_draft_model(draft_directory)
            options = {
                "speculative_algorithm": "EAGLE3",
                "speculative_draft_model_path": str(draft_directory),
            }
        if name != DRAFT_BENCHMARK_NAME:
            yield self._measure_workload(name, options)

    def _measure_workload(self, name: str, options: dict[str, Any]) -> Result:
        workload = THINKING_WORKLOADS[name]
        questions_path = self.train_path if name == COLD_WORKLOAD_NAME else self.test_path
        prompts = load_prompts(self.tokenizer, questions_path, workload.instruction)
        workload.check_question_count(len(prompts), questions_path)
        is_training = options.get("speculative_algorithm") == "auto"
        if is_training:
            # The timed engine would learn from a warm-up, so another one compiles the kernels.
            with self.make_engine(options) as engine:
                _warm_up(self._make_client(engine), workload, prompts)
                engine.train_draft(0)

        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty_cache_directory,
            self.make_engine(
                options | {"speculative_draft_cache": empty_cache_directory}
            ) as engine,
        ):
            client = self._make_client(engine)
            if not is_training:
                _warm_up(client, workload, prompts)
            recorder = StepRecorder(client)

            def run_workload(_: EngineClient) -> Timing:
                return workload.run(recorder, self.tokenizer, questions_path)

            repeats = 1 if name == COLD_WORKLOAD_NAME else self.repeats
            result = measure_workload(name, run_workload, client, THROUGHPUT_UNIT, repeats)
        self._save_token_ids(name, recorder.steps)

        details = result.details
        acceptance_length = 1 + details["accepted_drafts"] / max(details["draft_checks"], 1)
        details = {"acceptance_length": acceptance_length} | details
        if workload.step_count > 1:
            for number, step in enumerate(recorder.steps, start=1):
                details[f"step_{number}_tokens_per_second"] = step.token_count / step.seconds
        note = "with a frozen draft model" if options else "without speculation"
        if is_training:
            note = "with a draft model trained from scratch, training and graph captures included"
        return replace(result, details=details, note=note)

    def _train_draft_model(self, output_directory: Path) -> Result:
        """Alternate generation and training for equal times, within the budget."""
        prompts = cycle(load_prompts(self.tokenizer, self.train_path, MATH_INSTRUCTION))
        max_lengths = [MAX_TRAINING_RESPONSE_LENGTH] * TRAINING_PROMPT_COUNT
        budget_seconds = self.training_budget_seconds
        with self.make_engine(UNTRAINED_DRAFT_OPTIONS) as engine:
            recorder = StepRecorder(EngineClient(engine=engine, interface="generate", sampling={}))
            start_time = time.perf_counter()
            deadline = start_time + budget_seconds * (1 - BUDGET_MARGIN_FRACTION)
            while True:
                recorder(list(islice(prompts, TRAINING_PROMPT_COUNT)), max_lengths, False)
                generation_seconds = recorder.steps[-1].seconds
                engine.train_draft(min(generation_seconds, _get_remaining_seconds(deadline)))
                min_remaining_seconds = MIN_REMAINING_GENERATION_MULTIPLE * generation_seconds
                if _get_remaining_seconds(deadline) < min_remaining_seconds:
                    break
            engine.train_draft(_get_remaining_seconds(deadline))
            elapsed_seconds = time.perf_counter() - start_time
            engine.save_draft(output_directory)
        self._save_token_ids(DRAFT_BENCHMARK_NAME, recorder.steps)
        comparison = "within" if elapsed_seconds <= budget_seconds else "OVER"
        return Result(
            name=DRAFT_BENCHMARK_NAME,
            value=elapsed_seconds,
            unit="s",
            details={
                "generation_seconds": sum(step.seconds for step in recorder.steps),
                "generated_tokens": sum(step.token_count for step in recorder.steps),
                "rounds": len(recorder.steps),
            },
            note=f"of generation and training, {comparison} the budget of {budget_seconds:g} s",
        )

    def _make_client(self, engine: Engine) -> EngineClient:
        return EngineClient(engine=engine, interface="generate", sampling=self.sampling)

    def _save_token_ids(self, name: str, steps: list[RecordedStep]) -> None:
        """Write one JSON line for each sample. `step` counts the calls of all runs from 1."""
        if self.token_directory is None:
            return
        self.token_directory.mkdir(parents=True, exist_ok=True)
        with (self.token_directory / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for number, step in enumerate(steps, start=1):
                for prompt, response in zip(step.prompts, step.responses, strict=True):
                    record = {"step": number, "input_ids": prompt, "output_ids": response}
                    file.write(json.dumps(record, separators=(",", ":")) + "\n")


def has_draft_model(directory: Path | None) -> bool:
    return directory is not None and (directory / "config.json").is_file()


def _get_remaining_seconds(deadline: float) -> float:
    return max(deadline - time.perf_counter(), 0.0)


def _warm_up(client: EngineClient, workload: NaturalWorkload, prompts: list[TokenIds]) -> None:
    """Compile the kernels and capture the graphs, on the last questions of the file.

    Random contexts select the kernels for split KV. The plain questions run last, so that the
    engine ends with a realistic estimate of the acceptance rate.
    """
    rng = random.Random(0)
    vocabulary = range(client.engine.vocab_limit)
    short_prompts = [
        prompt for prompt in prompts[-workload.prompt_count :] for _ in range(workload.group_size)
    ]
    long_prompts = [
        prompt + rng.choices(vocabulary, k=WARM_UP_CONTEXT_LENGTH) for prompt in short_prompts
    ]
    lengths = make_staggered_lengths(len(short_prompts))
    client(long_prompts, lengths, True)
    client(short_prompts, [4 * length for length in lengths], True)
