"""Runs the selected benchmarks, with one engine for all that share a model."""

import gc
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.conversations import run_conversations
from benchmarks.draft_training import measure_trained_draft
from benchmarks.engines import (
    DEVICE,
    UNTRAINED_DRAFT_OPTIONS,
    BenchmarkModel,
    EngineFactory,
    start_engine,
)
from benchmarks.logprob_gap import measure_logprob_gap
from benchmarks.long_step_cost import measure_long_step_costs
from benchmarks.mtp_step_cost import measure_mtp_step_cost
from benchmarks.options import (
    ASYNC_WORKLOAD_NAMES,
    LONG_STEP_COST_SHAPES,
    MTP_STEP_COST_SHAPES,
    RANK_STEP_COST_SHAPES,
    SLEEP_WAKE_SHAPES,
    STEP_COST_SHAPES,
    STRESS_NAMES,
    THINKING_NAMES,
)
from benchmarks.rank_step_cost import measure_rank_step_costs
from benchmarks.results import THROUGHPUT_UNIT, Result, ResultLog
from benchmarks.roofline import compute_roofline_seconds
from benchmarks.sleep_wake import measure_sleep_wake, measure_trainer_bytes
from benchmarks.startup import measure_startup
from benchmarks.step_cost import measure_step_costs
from benchmarks.stress import measure_half_kv, measure_scaling
from benchmarks.thinking import DRAFT_BENCHMARK_NAME, ThinkingBenchmarks, has_draft_model
from benchmarks.throughput import INTERFACES, EngineClient, measure_workload, warm_up
from benchmarks.workloads import (
    COLD_WORKLOAD_NAME,
    FORCED_WORKLOADS,
    LATENT_SHAPE,
    NATURAL_WORKLOADS,
    SHAPE_DIRECTORY,
    SMALL_SHAPE,
)
from rollout import Engine

STEP_SHAPES = (
    STEP_COST_SHAPES | LONG_STEP_COST_SHAPES | RANK_STEP_COST_SHAPES | MTP_STEP_COST_SHAPES
)


def run_suite(arguments: Namespace) -> None:
    names = _drop_benchmarks_without_data(arguments)
    device_name = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{device_name}, torch {torch.__version__}. The baselines ran on one H100.", flush=True)
    if arguments.sampling or arguments.engine:
        print("They ran without --sampling and --engine.")
    settings = {"device": device_name, "torch": torch.__version__, **vars(arguments)}
    log = ResultLog(settings, arguments.json)

    if "startup" in names:  # first, while this process holds no GPU memory
        shape_directory = Path(_get_random_model(SMALL_SHAPE, arguments).path)
        for result in measure_startup(shape_directory, _get_engine_overrides(arguments)):
            log.add_result(result, is_comparable=not arguments.shape)

    trainer_bytes = measure_trainer_bytes()
    separate_names = [name for name in names if name in (*STRESS_NAMES, *STEP_SHAPES, "taught")]
    shared_names = [
        name for name in names if name not in (*separate_names, *THINKING_NAMES, "startup")
    ]
    for model, model_names in _group_by_model(shared_names, arguments).items():
        for result in _run_on_model(model, model_names, arguments, trainer_bytes):
            log.add_result(result, is_comparable=not (arguments.shape and model.random_weights))
    for name in separate_names:
        for result in _run_on_separate_engines(name, arguments):
            log.add_result(result, is_comparable=name == "taught" or not arguments.shape)
    thinking_names = [name for name in names if name in THINKING_NAMES]
    if thinking_names:
        for result in _run_thinking_benchmarks(thinking_names, arguments):
            log.add_result(result, is_comparable=True)


def _drop_benchmarks_without_data(arguments: Namespace) -> list[str]:
    names = list(arguments.names)
    skipped_names = [name for name in names if name in NATURAL_WORKLOADS and not arguments.gsm8k]
    if skipped_names:
        print(f"Skipping {' and '.join(skipped_names)}: give GSM8K's test.jsonl with --gsm8k.")
    if "taught" in names and not (arguments.gsm8k and arguments.gsm8k_train):
        print("Skipping taught: give GSM8K's files with --gsm8k and --gsm8k-train.")
        skipped_names.append("taught")
    for name in names:
        reason = _get_thinking_skip_reason(name, arguments) if name in THINKING_NAMES else None
        if reason is not None:
            print(f"Skipping {name}: {reason}.")
            skipped_names.append(name)
    return [name for name in names if name not in skipped_names]


def _get_thinking_skip_reason(name: str, arguments: Namespace) -> str | None:
    needs_training = not (arguments.think_plain or has_draft_model(arguments.think_draft))
    if name == DRAFT_BENCHMARK_NAME and not needs_training:
        return "--think-plain is set, or --think-draft already holds a draft model"
    if name in (DRAFT_BENCHMARK_NAME, COLD_WORKLOAD_NAME):
        return None if arguments.math_train else "give the training questions with --math-train"
    if not arguments.math:
        return "give the test questions with --math"
    if needs_training and not arguments.math_train:
        return "give a draft model with --think-draft, or training questions with --math-train"
    return None


def _get_engine_overrides(arguments: Namespace) -> dict[str, Any]:
    return {"random_seed": arguments.seed, **arguments.engine}


def _get_random_model(shape: str, arguments: Namespace) -> BenchmarkModel:
    return BenchmarkModel(path=str(arguments.shape or SHAPE_DIRECTORY / shape), random_weights=True)


def _make_engine_factory(model: BenchmarkModel, arguments: Namespace) -> EngineFactory:
    return lambda options: start_engine(model, _get_engine_overrides(arguments) | options)


def _group_by_model(names: list[str], arguments: Namespace) -> dict[BenchmarkModel, list[str]]:
    shapes = {name: workload.shape for name, workload in FORCED_WORKLOADS.items()}
    shapes |= SLEEP_WAKE_SHAPES | dict.fromkeys(ASYNC_WORKLOAD_NAMES, SMALL_SHAPE)
    real_model = BenchmarkModel(path=arguments.model, random_weights=False)
    names_by_model: dict[BenchmarkModel, list[str]] = {}
    for name in names:
        model = _get_random_model(shapes[name], arguments) if name in shapes else real_model
        names_by_model.setdefault(model, []).append(name)
    return names_by_model


def _run_on_model(
    model: BenchmarkModel, names: list[str], arguments: Namespace, trainer_bytes: int
) -> Iterator[Result]:
    make_engine = _make_engine_factory(model, arguments)

    def run_with_options(options: dict[str, Any]) -> Iterator[Result]:
        start_worker_engine = partial(make_engine, options | {"placement": "workers"})
        with make_engine(options) as engine:
            yield from _run_on_engine(engine, start_worker_engine, names, arguments, trainer_bytes)
        gc.collect()
        torch.cuda.empty_cache()

    plain_results = []
    for result in run_with_options({}):
        plain_results.append(result)
        yield result
    if arguments.repeat_with_draft:
        draft_results = run_with_options(UNTRAINED_DRAFT_OPTIONS)
        for result, plain_result in zip(draft_results, plain_results, strict=True):
            ratio = (
                {"over_no_draft": result.value / plain_result.value} if plain_result.value else {}
            )
            yield replace(result, name=f"{result.name}+draft", details=ratio | result.details)


def _run_on_engine(
    engine: Engine,
    start_worker_engine: Callable[[], Engine],
    names: list[str],
    arguments: Namespace,
    trainer_bytes: int,
) -> Iterator[Result]:
    interfaces = INTERFACES if arguments.interface == "both" else [arguments.interface]
    clients = [
        EngineClient(engine=engine, interface=interface, sampling=arguments.sampling)
        for interface in interfaces
    ]
    workload_names = {ASYNC_WORKLOAD_NAMES.get(name, name) for name in names}
    all_workloads = FORCED_WORKLOADS | NATURAL_WORKLOADS
    workloads = [workload for name, workload in all_workloads.items() if name in workload_names]
    if workloads:
        warm_up(clients[0], workloads)

    seed = arguments.seed
    repeats = arguments.repeats
    for name in names:
        if name in FORCED_WORKLOADS:
            workload = FORCED_WORKLOADS[name]
            roofline_seconds = compute_roofline_seconds(workload, engine.weight_shapes, seed)
            for client in clients:
                result = measure_workload(
                    name, partial(workload.run, seed=seed), client, "s", repeats
                )
                # The roofline assumes that each token reads all weights, unlike one with experts.
                if workload.shape != LATENT_SHAPE:
                    ratio = {"over_roofline": result.value / roofline_seconds}
                    result = replace(result, details=ratio | result.details)
                yield result
        elif name in ASYNC_WORKLOAD_NAMES:
            workload_name = ASYNC_WORKLOAD_NAMES[name]
            run_workload = partial(run_conversations, FORCED_WORKLOADS[workload_name], seed=seed)
            result = measure_workload(name, run_workload, clients[0], "s", repeats)
            yield replace(result, note=f"{workload_name} with one async_generate() for each turn")
        elif name in NATURAL_WORKLOADS:
            run_workload = partial(
                NATURAL_WORKLOADS[name].run,
                tokenizer=AutoTokenizer.from_pretrained(arguments.model),
                questions_path=arguments.gsm8k,
            )
            for client in clients:
                yield measure_workload(name, run_workload, client, THROUGHPUT_UNIT, repeats)
        elif name in SLEEP_WAKE_SHAPES:
            yield from measure_sleep_wake(name, engine, start_worker_engine, trainer_bytes, repeats)
        else:
            yield measure_logprob_gap(engine, arguments.model)


def _run_on_separate_engines(name: str, arguments: Namespace) -> Iterator[Result]:
    """Run a benchmark that starts engines with its own options."""
    if name == "taught":
        real_model = BenchmarkModel(path=arguments.model, random_weights=False)
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield from measure_trained_draft(
                _make_engine_factory(real_model, arguments),
                tokenizer=AutoTokenizer.from_pretrained(arguments.model),
                train_path=arguments.gsm8k_train,
                test_path=arguments.gsm8k,
                training_seconds=arguments.training_seconds,
                repeats=arguments.repeats,
                draft_directory=arguments.draft_directory or Path(temporary_directory),
            )
        return
    model = _get_random_model(STEP_SHAPES.get(name, SMALL_SHAPE), arguments)
    make_engine = _make_engine_factory(model, arguments)
    if name == "half-kv":
        yield from measure_half_kv(make_engine, arguments.seed)
    elif name == "tenfold":
        config_overrides = arguments.engine.get("json_model_override_args", {})
        yield from measure_scaling(make_engine, arguments.seed, config_overrides)
    elif name in MTP_STEP_COST_SHAPES:
        yield from measure_mtp_step_cost(name, make_engine)
    elif name in RANK_STEP_COST_SHAPES:
        yield from measure_rank_step_costs(name, make_engine)
    elif name in LONG_STEP_COST_SHAPES:
        yield from measure_long_step_costs(name, make_engine)
    else:
        yield from measure_step_costs(name, make_engine)


def _run_thinking_benchmarks(names: list[str], arguments: Namespace) -> Iterator[Result]:
    model = BenchmarkModel(path=arguments.think_model, random_weights=False)
    with tempfile.TemporaryDirectory() as temporary_directory:
        draft_directory = arguments.think_draft or Path(temporary_directory)
        benchmarks = ThinkingBenchmarks(
            make_engine=_make_engine_factory(model, arguments),
            tokenizer=AutoTokenizer.from_pretrained(arguments.think_model),
            train_path=arguments.math_train,
            test_path=arguments.math,
            draft_directory=None if arguments.think_plain else draft_directory,
            training_budget_seconds=arguments.think_budget,
            token_directory=arguments.save_tokens,
            sampling=arguments.sampling,
            repeats=arguments.repeats,
        )
        for name in names:
            yield from benchmarks.run_benchmark(name)
