"""Times one decode step at long contexts by tokens per row, on random weights."""

import random
from collections.abc import Iterator

from benchmarks.engines import UNTRAINED_DRAFT_OPTIONS, EngineFactory
from benchmarks.results import Result
from benchmarks.workloads import TokenIds
from rollout import Engine

CONTEXT_LENGTHS = (4096, 8192, 16384)
ROW_COUNTS = (1, 8, 16, 32, 64, 128)
TOKEN_COUNTS_PER_ROW = (1, 4, 8)  # plain decoding first
STEP_COUNT = 32
MAX_KV_FRACTION = 0.9  # a batch that needs more is skipped, since it might not run all at once
RUN_COUNT = 3


def measure_long_step_costs(name: str, make_engine: EngineFactory) -> Iterator[Result]:
    """Yield one result for each context length and token count. Rows share no KV.

    A step with more than one token per row includes the draft passes of a chain.
    """
    plain_milliseconds: dict[int, dict[int, float]] = {}
    for token_count in TOKEN_COUNTS_PER_ROW:
        options = {"max_running_requests": max(ROW_COUNTS)}
        if token_count > 1:
            options |= UNTRAINED_DRAFT_OPTIONS | {"speculative_num_steps": token_count - 1}
        with make_engine(options) as engine:
            for context_length in CONTEXT_LENGTHS:
                milliseconds = _time_row_counts(engine, context_length)
                if not milliseconds:
                    print(
                        f"Skipping {context_length} tokens of context: the KV cache is too small."
                    )
                    continue
                plain = plain_milliseconds.setdefault(context_length, milliseconds)
                details = {f"{rows}_rows": value for rows, value in milliseconds.items()}
                if token_count > 1:
                    details |= {
                        f"{rows}_rows_over_plain": value / plain[rows]
                        for rows, value in milliseconds.items()
                        if rows in plain
                    }
                yield Result(
                    name=f"{name}-{context_length}x{token_count}",
                    value=milliseconds[max(milliseconds)],
                    unit="ms",
                    details=details,
                    note=f"at {max(milliseconds)} rows, with {token_count} tokens per row",
                )


def _time_row_counts(engine: Engine, context_length: int) -> dict[int, float]:
    """Return the milliseconds per step for each row count that fits in the KV cache."""
    max_row_count = get_max_row_count(engine, context_length)
    row_counts = [row_count for row_count in ROW_COUNTS if row_count <= max_row_count]
    prompts = make_prompts(engine, max(row_counts, default=0), context_length)
    return {row_count: 1000 * time_step(engine, prompts[:row_count]) for row_count in row_counts}


def get_max_row_count(engine: Engine, context_length: int) -> int:
    return int(MAX_KV_FRACTION * engine.load().kv_capacity / (context_length + STEP_COUNT))


def make_prompts(engine: Engine, row_count: int, context_length: int) -> list[TokenIds]:
    """A row's prompt extends its shorter ones, so the prefix cache saves most of the prefills."""
    return [
        random.Random(row).choices(range(engine.vocab_limit), k=context_length)
        for row in range(row_count)
    ]


def time_step(engine: Engine, prompts: list[TokenIds]) -> float:
    """Return the seconds per step of the fastest run, leaving out the first.

    The first run fills the prefix cache, so that the rows of the others start together. The second
    may still capture a graph.
    """
    step_seconds = []
    for _ in range(RUN_COUNT):
        batch = engine.rollout(prompts, max_new_tokens=STEP_COUNT, temperature=0, ignore_eos=True)
        report = batch.report
        # Greedy drafts of an untrained model are rarely accepted, but each one saves a step.
        step_count = STEP_COUNT - report.accepted_drafts // len(prompts)
        step_seconds.append(report.decode_seconds / step_count)
    return min(step_seconds[1:])
