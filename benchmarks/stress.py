"""Times the engine with too little KV cache, and on ten times the work."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.engines import EngineFactory
from benchmarks.results import Result
from benchmarks.roofline import compute_roofline_seconds, count_kv_tokens, record_turns
from benchmarks.sleep_wake import get_resident_bytes
from benchmarks.throughput import EngineClient, measure_workload, warm_up
from benchmarks.workloads import FORCED_WORKLOADS, ForcedWorkload, Timing

# Each workload is run as it is, and with the named field multiplied by ten.
SCALED_WORKLOADS = {
    "prompt_count": FORCED_WORKLOADS["short-1.5b"],
    "max_length": ForcedWorkload(
        prompt_count=1, group_size=4, prompt_length=150, median_length=10**6, max_length=3200
    ),
    "prompt_length": ForcedWorkload(
        prompt_count=1, group_size=8, prompt_length=3200, median_length=10**6, max_length=16
    ),
}
LONG_CONTEXT_OVERRIDES = {"max_position_embeddings": 65536}
MEMORY_POLL_SECONDS = 0.02


def measure_half_kv(make_engine: EngineFactory, seed: int) -> Iterator[Result]:
    workload = FORCED_WORKLOADS["reason-1.5b"]
    (turn,) = record_turns(workload, seed)
    kv_capacity = int(count_kv_tokens(workload, turn, turn).read.max()) // 2
    with make_engine({"max_total_tokens": kv_capacity}) as engine:
        client = EngineClient(engine=engine, interface="generate", sampling={})
        warm_up(client, [workload])
        result = measure_workload("half-kv", partial(workload.run, seed=seed), client, "s", 1)
    yield replace(result, note=f"reason-1.5b with KV for {kv_capacity:,} tokens, half of its peak")


def measure_scaling(
    make_engine: EngineFactory, seed: int, config_overrides: dict[str, Any]
) -> Iterator[Result]:
    """Each result is the growth of the measured time divided by that of the roofline time."""
    overrides = LONG_CONTEXT_OVERRIDES | config_overrides
    with make_engine({"json_model_override_args": overrides}) as engine:
        client = EngineClient(engine=engine, interface="rollout", sampling={})
        warm_up(client, list(SCALED_WORKLOADS.values()))
        for field, small_workload in SCALED_WORKLOADS.items():
            changes: dict[str, Any] = {field: 10 * getattr(small_workload, field)}
            workloads = {"small": small_workload, "large": replace(small_workload, **changes)}
            details: dict[str, float] = {}
            for size, workload in workloads.items():
                engine.flush_cache()
                timing, memory_growth = _track_peak_memory(partial(workload.run, client, seed))
                details[f"{size}_seconds"] = timing.seconds
                details[f"{size}_roofline"] = compute_roofline_seconds(
                    workload, engine.weight_shapes, seed
                )
                details[f"{size}_host_mib"] = memory_growth / 2**20
            time_growth = details["large_seconds"] / details["small_seconds"]
            roofline_growth = details["large_roofline"] / details["small_roofline"]
            value = time_growth / roofline_growth
            yield Result(name=f"tenfold-{field}", value=value, unit="", details=details)


def _track_peak_memory(run_workload: Callable[[], Timing]) -> tuple[Timing, int]:
    """Also return the peak growth of this process's resident memory, in bytes."""
    byte_counts = [get_resident_bytes()]
    is_finished = threading.Event()

    def poll_memory() -> None:
        while not is_finished.wait(MEMORY_POLL_SECONDS):
            byte_counts.append(get_resident_bytes())

    threading.Thread(target=poll_memory).start()
    try:
        return run_workload(), max(*byte_counts, get_resident_bytes()) - byte_counts[0]
    finally:
        is_finished.set()
