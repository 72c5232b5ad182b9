"""Trains a draft model on GSM8K's training questions, and times it on the test questions."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.engines import UNTRAINED_DRAFT_OPTIONS, EngineFactory
from benchmarks.results import THROUGHPUT_UNIT, Result
from benchmarks.throughput import EngineClient, measure_workload
from benchmarks.workloads import NATURAL_WORKLOADS, TokenIds, load_prompts
from rollout import Engine

MAX_TRAINING_RESPONSE_LENGTH = 1024
# After this fraction of the training time, the draft model speeds up a second round of responses.
FIRST_TRAINING_FRACTION = 0.1
FIXED_TREES = {
    "taught-acceptance": ("a chain of depth 3", {"speculative_num_steps": 3}),
    "taught-tree": (
        "a tree of depth 3 with 8 nodes",
        {"speculative_num_steps": 3, "speculative_num_draft_tokens": 8},
    ),
}


def measure_trained_draft(
    make_engine: EngineFactory,
    *,
    tokenizer: Any,
    train_path: Path,
    test_path: Path,
    training_seconds: float,
    repeats: int | None,
    draft_directory: Path,
) -> Iterator[Result]:
    """Training resumes from `draft_directory` and saves there. It never sees a test question."""
    draft_options = {"speculative_draft_model_path": str(draft_directory)}
    has_saved_draft = (draft_directory / "config.json").exists()
    with make_engine(
        UNTRAINED_DRAFT_OPTIONS | (draft_options if has_saved_draft else {})
    ) as engine:
        note = "a saved draft model"
        if training_seconds or not has_saved_draft:
            note = _train_draft(engine, load_prompts(tokenizer, train_path), training_seconds)
            if has_saved_draft:
                note += ", from a saved one"
            engine.save_draft(draft_directory)
        client = EngineClient(engine=engine, interface="generate", sampling={})
        for name, workload in NATURAL_WORKLOADS.items():
            warm_up_workload = replace(workload, step_count=-(-workload.step_count // 2))
            warm_up_workload.run(client, tokenizer, train_path)  # captures the graphs
            run_workload = partial(workload.run, tokenizer=tokenizer, questions_path=test_path)
            result = measure_workload(
                f"taught-{name}", run_workload, client, THROUGHPUT_UNIT, repeats
            )
            yield replace(result, note=note)

    test_prompts = load_prompts(tokenizer, test_path)
    max_new_tokens = NATURAL_WORKLOADS["gsm8k-wide"].max_length
    for name, (description, tree_options) in FIXED_TREES.items():
        options = {"speculative_algorithm": "EAGLE3", **draft_options, **tree_options}
        with make_engine(options) as engine:
            report = engine.rollout(test_prompts, max_new_tokens=max_new_tokens).report
        yield Result(
            name=name,
            value=report.tokens_per_check,
            unit="tokens",
            details={"verification_steps": report.draft_checks},
            note=f"per verification of {description}; {note}",
        )


def _train_draft(engine: Engine, prompts: list[TokenIds], seconds: float) -> str:
    """Train for `seconds` in total on two responses to each prompt, and return a description."""
    first_report = engine.rollout(prompts, max_new_tokens=MAX_TRAINING_RESPONSE_LENGTH).report
    start_time = time.perf_counter()
    engine.train_draft(seconds * FIRST_TRAINING_FRACTION)
    second_report = engine.rollout(prompts, max_new_tokens=MAX_TRAINING_RESPONSE_LENGTH).report
    start_time += second_report.seconds  # generation does not count
    engine.train_draft(max(start_time + seconds - time.perf_counter(), 0))
    engine.flush_cache()
    token_count = first_report.generated_tokens + second_report.generated_tokens
    elapsed_seconds = time.perf_counter() - start_time
    return f"a draft model trained for {elapsed_seconds:.0f} s on {token_count:,} tokens"
