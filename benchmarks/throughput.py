"""Times the workloads through `Engine.generate` or `Engine.rollout`."""

import gc
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.results import THROUGHPUT_UNIT, Result
from benchmarks.workloads import ForcedWorkload, GenerateFunction, NaturalWorkload, Timing, TokenIds
from rollout import Engine, RolloutBatch

INTERFACES = ("generate", "rollout")
MAX_REPEATED_SECONDS = 9.0  # by default, a shorter run is made twice
NATURAL_PROMPT_LENGTH = 128  # roughly, for the warm-up
MIN_CASCADE_PROMPT_LENGTH = 256
REPORT_FIELDS = (
    "prefill_seconds",
    "decode_seconds",
    "prompt_tokens",
    "cached_tokens",
    "preemptions",
    "draft_checks",
    "accepted_drafts",
    "draft_training_seconds",
)


@dataclass
class EngineClient:
    """The `GenerateFunction` that a workload calls. It sums the engine's reports."""

    engine: Engine
    interface: str
    sampling: dict[str, Any]
    totals: Counter[str] = field(default_factory=Counter)

    def __call__(
        self, prompts: list[TokenIds], max_lengths: list[int], ignore_eos: bool
    ) -> list[TokenIds]:
        params = self.make_batch_params(max_lengths, ignore_eos)
        if self.interface == "generate":
            outputs = self.engine.generate(
                input_ids=prompts, sampling_params=params, return_logprob=True
            )
            responses = [output["output_ids"] for output in outputs]
        else:
            batch = self.call_rollout(prompts, params)
            rows = zip(batch.response_ids.numpy(), batch.response_mask.numpy(), strict=True)
            responses = [token_ids[mask].tolist() for token_ids, mask in rows]
        self.totals.update({name: getattr(self.engine.last_report, name) for name in REPORT_FIELDS})
        return responses

    def call_rollout(self, prompts: list[TokenIds], params: list[dict[str, Any]]) -> RolloutBatch:
        return self.engine.rollout(prompts, params)

    def make_batch_params(self, max_lengths: list[int], ignore_eos: bool) -> list[dict[str, Any]]:
        return [self.make_sampling_params(length, ignore_eos) for length in max_lengths]

    def make_sampling_params(self, max_new_tokens: int, ignore_eos: bool) -> dict[str, Any]:
        limits = {"max_new_tokens": max_new_tokens, "ignore_eos": ignore_eos}
        return {"temperature": 1.0} | self.sampling | limits


def warm_up(client: EngineClient, workloads: list[ForcedWorkload | NaturalWorkload]) -> None:
    """Compile the kernels and capture the CUDA graphs that the workloads will use."""
    rng = random.Random(0)

    def make_prompts(count: int, length: int) -> list[TokenIds]:
        return [rng.choices(range(client.engine.vocab_limit), k=length) for _ in range(count)]

    row_count = max(map(_count_samples, workloads))
    client(make_prompts(row_count, 16), make_staggered_lengths(row_count), True)
    for token_count in (64, 128, 192, *range(256, 2049, 256)):  # each has a prefill graph
        client(make_prompts(token_count // 64, 64), [1] * (token_count // 64), True)
    max_prompt_length = max(map(_get_prompt_length, workloads))
    client(make_prompts(4, max_prompt_length), [1] * 4, True)
    client.engine.wait_for_kernels()

    # Cascade attention has separate decode graphs.
    cascade_row_counts = [
        _count_samples(workload)
        for workload in workloads
        if _get_prompt_length(workload) > MIN_CASCADE_PROMPT_LENGTH
    ]
    if cascade_row_counts:
        row_count = max(cascade_row_counts)
        prompts = make_prompts(1, max_prompt_length) * row_count
        client(prompts, make_staggered_lengths(row_count), True)


def measure_workload(
    name: str,
    run_workload: Callable[[EngineClient], Timing],
    client: EngineClient,
    unit: str,
    repeats: int | None,
) -> Result:
    """Return the best of `repeats` runs. Without a count, only a short run is made twice."""

    def run_once() -> tuple[Timing, Counter[str]]:
        client.engine.flush_cache()
        gc.collect()  # or a full collection that earlier work caused could fall into this run
        client.totals = Counter()
        return run_workload(client), client.totals

    runs = [run_once()]
    run_count = repeats or (2 if runs[0][0].seconds < MAX_REPEATED_SECONDS else 1)
    runs += [run_once() for _ in range(run_count - 1)]

    timing, totals = max(runs, key=lambda run: run[0].token_count / run[0].seconds)
    details: dict[str, float] = {}
    device_seconds = totals["prefill_seconds"] + totals["decode_seconds"]
    if device_seconds:
        details["device_utilization"] = device_seconds / timing.seconds
    details |= totals
    details["generated_tokens"] = timing.token_count
    for run_number, (run_timing, _) in enumerate(runs, start=1):
        details[f"run_{run_number}_seconds"] = run_timing.seconds
    value = timing.token_count / timing.seconds if unit == THROUGHPUT_UNIT else timing.seconds
    note = f"through {client.interface}()"
    return Result(name=name, value=value, unit=unit, details=details, note=note)


def measure_best_seconds(
    name: str, workload: ForcedWorkload, generate: GenerateFunction, engine: Any, repeats: int
) -> float:
    """Print and return the best of `repeats` runs, after a warm-up. `engine` has `flush_cache`."""
    run_seconds = []
    for _ in range(repeats + 1):
        engine.flush_cache()
        run_seconds.append(workload.run(generate).seconds)
    best_seconds = min(run_seconds[1:])
    all_runs = ", ".join(f"{seconds:.3f}" for seconds in run_seconds)
    print(f"{name:<8}{best_seconds:.3f} s | runs of {all_runs} s", flush=True)
    return best_seconds


def _count_samples(workload: ForcedWorkload | NaturalWorkload) -> int:
    return workload.prompt_count * workload.group_size


def _get_prompt_length(workload: ForcedWorkload | NaturalWorkload) -> int:
    return workload.prompt_length if isinstance(workload, ForcedWorkload) else NATURAL_PROMPT_LENGTH


def make_staggered_lengths(row_count: int) -> list[int]:
    """Return response lengths that take a batch through every padded size as it drains.

    The linear term covers the large sizes, and the logarithm the small ones.
    """
    return [
        4 + (row_count - index) // 16 + round(8 * math.log2(row_count / index))
        for index in range(1, row_count + 1)
    ]
