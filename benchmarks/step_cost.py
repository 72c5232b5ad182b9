"""Times one decode step by batch size and draft depth, on random weights."""

import random
from collections.abc import Iterator

from benchmarks.engines import UNTRAINED_DRAFT_OPTIONS, EngineFactory
from benchmarks.results import Result
from rollout import Engine

ROW_COUNTS = (1, 8, 32, 64, 128, 256)
HEADLINE_ROW_COUNT = 32
DRAFT_DEPTHS = (1, 3)
GROUP_SIZE = 8
PROMPT_LENGTH = 256
STEP_COUNT = 24


def measure_step_costs(name: str, make_engine: EngineFactory) -> Iterator[Result]:
    with make_engine({}) as engine:
        plain_seconds = {row_count: time_decode_step(engine, row_count) for row_count in ROW_COUNTS}
    yield Result(
        name=f"{name}-0",
        value=plain_seconds[HEADLINE_ROW_COUNT] * 1000,
        unit="ms",
        details={
            f"{row_count}_rows": seconds * 1000 for row_count, seconds in plain_seconds.items()
        },
        note=f"at {HEADLINE_ROW_COUNT} rows",
    )
    for depth in DRAFT_DEPTHS:
        with make_engine(UNTRAINED_DRAFT_OPTIONS | {"speculative_num_steps": depth}) as engine:
            ratios = {
                row_count: time_decode_step(engine, row_count) / plain_seconds[row_count]
                for row_count in ROW_COUNTS
            }
        yield Result(
            name=f"{name}-{depth}",
            value=max(
                ratio for row_count, ratio in ratios.items() if row_count <= HEADLINE_ROW_COUNT
            ),
            unit="x",
            details={f"{row_count}_rows": ratio for row_count, ratio in ratios.items()},
            note=f"of a step without drafts, the largest up to {HEADLINE_ROW_COUNT} rows",
        )


def time_decode_step(engine: Engine, row_count: int) -> float:
    """Greedy drafts of an untrained model are rejected, so each step gives each row one token."""
    rng = random.Random(row_count)
    group_size = min(row_count, GROUP_SIZE)
    prompts = [
        rng.choices(range(engine.vocab_limit), k=PROMPT_LENGTH)
        for _ in range(row_count // group_size)
    ]
    for _ in range(2):  # the first run captures the graphs
        batch = engine.rollout(
            prompts, n=group_size, max_new_tokens=STEP_COUNT, temperature=0, ignore_eos=True
        )
    return batch.report.decode_seconds / STEP_COUNT
