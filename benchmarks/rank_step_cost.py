"""Times one tensor-parallel rank's share of a decode step, without collectives, on one GPU.

The model has the rank's heads, MLP columns and vocabulary, and the whole hidden size.
"""

from collections.abc import Iterator

from benchmarks import long_step_cost
from benchmarks.engines import EngineFactory
from benchmarks.results import Result
from benchmarks.roofline import compute_step_roofline_seconds

CONTEXT_LENGTH = 2000
ROW_COUNTS = (32, 128)
MAX_RUNNING_REQUESTS = max(ROW_COUNTS)


def measure_rank_step_costs(name: str, make_engine: EngineFactory) -> Iterator[Result]:
    """Yield one result for each row count. Rows share no KV."""
    mean_context_length = CONTEXT_LENGTH + (long_step_cost.STEP_COUNT - 1) / 2
    with make_engine({"max_running_requests": MAX_RUNNING_REQUESTS}) as engine:
        for row_count in ROW_COUNTS:
            if row_count > long_step_cost.get_max_row_count(engine, CONTEXT_LENGTH):
                print(f"Skipping {row_count} rows: the KV cache is too small.")
                continue
            prompts = long_step_cost.make_prompts(engine, row_count, CONTEXT_LENGTH)
            seconds = long_step_cost.time_step(engine, prompts)
            roofline_seconds = compute_step_roofline_seconds(
                engine.weight_shapes, row_count, mean_context_length
            )
            yield Result(
                name=f"{name}-{row_count}",
                value=seconds / roofline_seconds,
                unit="x",
                details={"step_ms": 1000 * seconds, "roofline_ms": 1000 * roofline_seconds},
                note=f"of an H100's roofline, at {row_count} rows of {CONTEXT_LENGTH} tokens",
            )
