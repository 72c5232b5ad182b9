"""Finds the fastest correct candidate of each workload, within a time budget."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple, Protocol

from torch import Tensor

from rollout.kernels.tuned_configs import AttentionShape, GemmShape, TunedEntry

# A candidate must save this fraction of the default's time, which exceeds the noise of a timing.
MIN_GAIN = 0.03
# The largest difference from the default's result, relative to that result's largest magnitude.
# A few roundings to bf16 stay below it.
MAX_RELATIVE_ERROR = 0.03


class RowRange(NamedTuple):
    """Row counts that share an entry, inclusive. They are timed at `max_row_count`."""

    min_row_count: int
    max_row_count: int


class Trial(NamedTuple):
    """One configuration of a kernel, bound to its inputs."""

    row_count: int
    entry: TunedEntry | None  # None for the default
    compute_result: Callable[[], Tensor]  # Elements that the kernel does not write are NaN.
    launch_kernels: Callable[[int], None]  # Consecutive arguments read different weights or KV.


# Returns the seconds of one call of a trial's `launch_kernels`.
Timer = Callable[[Trial], float]
TrialFactory = Callable[[int, TunedEntry | None], Trial]  # from the row count and the entry


class Workload(Protocol):
    """One kernel at one shape."""

    @property
    def shape(self) -> GemmShape | AttentionShape: ...

    @property
    def row_ranges(self) -> list[RowRange]: ...

    def list_candidates(self, row_range: RowRange) -> Sequence[TunedEntry]:
        """Return the most promising first."""

    def allocate_inputs(self) -> TrialFactory:
        """The result holds the inputs' memory."""


@dataclass(kw_only=True)
class TuningResult:
    """The search for one shape and row range."""

    shape: GemmShape | AttentionShape
    row_range: RowRange
    default_seconds: float
    best_seconds: float
    best_entry: TunedEntry | None = None  # None if the default is best
    skipped_count: int = 0  # Candidates for which no time was left.
    # The candidates that failed or gave a wrong result, with the reasons.
    rejections: list[tuple[TunedEntry, str]] = field(default_factory=list)


def tune_workloads(
    workloads: Sequence[Workload], timer: Timer, budget_seconds: float
) -> Iterator[list[TuningResult]]:
    """Yield the results of each workload, which gets an equal share of the remaining time."""
    end_time = time.monotonic() + budget_seconds
    for index, workload in enumerate(workloads):
        start_time = time.monotonic()
        deadline = start_time + (end_time - start_time) / (len(workloads) - index)
        yield _tune_workload(workload, timer, deadline)


def _tune_workload(workload: Workload, timer: Timer, deadline: float) -> list[TuningResult]:
    make_trial = workload.allocate_inputs()
    results = []
    expected_outputs = []
    for row_range in workload.row_ranges:
        default_trial = make_trial(row_range.max_row_count, None)
        expected_outputs.append(default_trial.compute_result())
        seconds = timer(default_trial)
        results.append(
            TuningResult(
                shape=workload.shape,
                row_range=row_range,
                default_seconds=seconds,
                best_seconds=seconds,
            )
        )

    # All row ranges get their first candidate before any gets its second.
    for entries in zip_longest(*map(workload.list_candidates, workload.row_ranges)):
        for entry, result, expected in zip(entries, results, expected_outputs, strict=True):
            if entry is None:
                continue
            if time.monotonic() > deadline:
                result.skipped_count += 1
                continue
            trial = make_trial(entry.max_row_count, entry)
            rejection = _check_trial(trial, expected)
            if rejection is not None:
                result.rejections.append((entry, rejection))
                continue
            seconds = timer(trial)
            if seconds < result.best_seconds:
                result.best_seconds = seconds
                result.best_entry = entry

    for result in results:
        _confirm_best_entry(result, make_trial, timer)
    return results


def _check_trial(trial: Trial, expected: Tensor) -> str | None:
    """Return why the trial's configuration is unusable, or None."""
    try:
        actual = trial.compute_result()
    except Exception as error:  # Triton's compiler stages have no common exception type.
        first_line, _, _ = str(error).strip().partition("\n")
        return f"{type(error).__name__}: {first_line}"
    relative_error = float((actual - expected).abs().max() / expected.abs().max())
    if not relative_error <= MAX_RELATIVE_ERROR:  # Also rejects NaN.
        return f"its result differs from the default's by a relative error of {relative_error:.2g}"
    return None


def _confirm_best_entry(result: TuningResult, make_trial: TrialFactory, timer: Timer) -> None:
    """Time both again, since clocks drift and the minimum of many timings is biased."""
    if result.best_entry is None:
        return
    row_count = result.row_range.max_row_count
    result.default_seconds = timer(make_trial(row_count, None))
    result.best_seconds = timer(make_trial(row_count, result.best_entry))
    if result.best_seconds > (1 - MIN_GAIN) * result.default_seconds:
        result.best_seconds = result.default_seconds
        result.best_entry = None


def make_row_ranges(max_row_counts: Sequence[int]) -> list[RowRange]:
    """Return adjacent ranges that start at 1 and end at the ascending `max_row_counts`."""
    previous_counts = [0, *max_row_counts[:-1]]
    return [
        RowRange(min_row_count=previous_count + 1, max_row_count=row_count)
        for previous_count, row_count in zip(previous_counts, max_row_counts, strict=True)
    ]
