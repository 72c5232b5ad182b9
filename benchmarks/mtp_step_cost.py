"""Times one decode step with a chain of MTP drafts against a plain step, on random weights."""

import tempfile
from collections.abc import Iterator

from benchmarks.engines import UNTRAINED_DRAFT_OPTIONS, EngineFactory
from benchmarks.long_step_cost import make_prompts, time_step
from benchmarks.results import Result
from rollout import Engine

ROW_COUNT = 32
DRAFT_DEPTH = 3
CONTEXT_LENGTH = 256


def measure_mtp_step_cost(name: str, make_engine: EngineFactory) -> Iterator[Result]:
    """The result is for "auto", whose head has a reduced vocabulary. "NEXTN" has the whole one."""
    options = {"max_running_requests": ROW_COUNT}
    chain_options = options | {"speculative_num_steps": DRAFT_DEPTH}
    with make_engine(options) as engine:
        plain_milliseconds = _measure_step_milliseconds(engine)
    with tempfile.TemporaryDirectory() as draft_directory:
        with make_engine(chain_options | {"speculative_algorithm": "NEXTN"}) as engine:
            full_vocabulary_milliseconds = _measure_step_milliseconds(engine)
            engine.save_draft(draft_directory)  # The shape has no checkpoint with a head.
        draft_options = UNTRAINED_DRAFT_OPTIONS | {"speculative_draft_model_path": draft_directory}
        with make_engine(chain_options | draft_options) as engine:
            milliseconds = _measure_step_milliseconds(engine)
    yield Result(
        name=name,
        value=milliseconds / plain_milliseconds,
        unit="x",
        details={
            "plain_ms": plain_milliseconds,
            "mtp_ms": milliseconds,
            "full_vocabulary_over_plain": full_vocabulary_milliseconds / plain_milliseconds,
        },
        note=f"of a step without drafts, at {ROW_COUNT} rows and depth {DRAFT_DEPTH}",
    )


def _measure_step_milliseconds(engine: Engine) -> float:
    return 1000 * time_step(engine, make_prompts(engine, ROW_COUNT, CONTEXT_LENGTH))
