"""Measures the sleep and wake cycle: its time, the memory left after a release, and leaks."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.engines import DEVICE
from benchmarks.results import Result
from rollout import Engine

PHASES = ("resume_weights", "update_weights", "resume_kv_cache", "release")
# Replaces a training step, since the CUDA driver is slower to map memory that was just released.
TRAINING_SECONDS = 1.0
DEFAULT_REPEAT_COUNT = 3
LEAK_BENCHMARK_NAME = "leaks-1.5b"
LEAK_CYCLE_COUNT = 200
WARM_UP_CYCLE_COUNT = 5
FAILED_UPDATE_INTERVAL = 10

Weights = dict[str, torch.Tensor]


def measure_trainer_bytes() -> int:
    """Return the GPU memory of a CUDA context with cuBLAS, which any trainer holds anyway."""
    if DEVICE == "cuda":
        matrix = torch.ones(64, 64, dtype=torch.bfloat16, device=DEVICE)
        torch.mm(matrix, matrix)
    return _get_used_gpu_bytes()


def get_resident_bytes(pid: int | str = "self") -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure_sleep_wake(
    name: str,
    engine: Engine,
    start_worker_engine: Callable[[], Engine],
    trainer_bytes: int,
    repeats: int | None,
) -> Iterator[Result]:
    """Measure `engine`, which is left released, and then an engine in a worker process."""
    yield from _measure_engine(name, engine, trainer_bytes, repeats)
    torch.cuda.empty_cache()
    bytes_without_worker = _get_used_gpu_bytes()
    with start_worker_engine() as worker_engine:
        _generate_tokens(worker_engine)  # loads the kernels, which stay after a release
        yield from _measure_engine(name, worker_engine, bytes_without_worker, repeats)
    torch.cuda.empty_cache()


def _measure_engine(
    name: str, engine: Engine, baseline_bytes: int, repeats: int | None
) -> Iterator[Result]:
    placement = "in a worker process" if engine.worker_pids else "in the trainer's process"
    engine.release_memory_occupation()
    if DEVICE == "cuda" and name != LEAK_BENCHMARK_NAME:
        yield Result(
            name="released-worker" if engine.worker_pids else "released-memory",
            value=(_get_used_gpu_bytes() - baseline_bytes) / 2**30,
            unit="GiB",
            details={},
            note=f"{name} {placement}, beyond the trainer's memory",
        )

    weights = {
        weight_name: torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=0.02)
        for weight_name, shape in engine.weight_shapes.items()
    }
    if name == LEAK_BENCHMARK_NAME:
        growth = _measure_resource_growth(engine, weights)
        note = f"growth of GPU memory in {LEAK_CYCLE_COUNT} cycles {placement}"
        yield Result(name=name, value=growth.pop("gpu_mib"), unit="MiB", details=growth, note=note)
        return
    cycles = [_time_cycle(engine, weights) for _ in range(repeats or DEFAULT_REPEAT_COUNT)]
    seconds, phase_seconds = min(cycles, key=lambda cycle: cycle[0])
    note = f"from bf16 tensors, {placement}"
    yield Result(name=name, value=seconds, unit="s", details=phase_seconds, note=note)


def _time_cycle(engine: Engine, weights: Weights) -> tuple[float, dict[str, float]]:
    _change_weights(weights)
    _synchronize_device()
    time.sleep(TRAINING_SECONDS)
    start_time = time.perf_counter()
    engine.resume_memory_occupation(["weights"])
    engine.update_weights_from_tensor(weights.items())
    engine.resume_memory_occupation(["kv_cache"])
    engine.continue_generation()  # restores any draft model, as the first request would
    engine.release_memory_occupation()
    _synchronize_device()
    return time.perf_counter() - start_time, {phase: engine.timings[phase] for phase in PHASES}


def _measure_resource_growth(engine: Engine, weights: Weights) -> dict[str, float]:
    def run_cycles(cycle_count: int) -> dict[str, float]:
        for cycle in range(cycle_count):
            _change_weights(weights)
            with engine.awake(weights):
                _generate_tokens(engine)
                if cycle % FAILED_UPDATE_INTERVAL == 0:
                    _send_invalid_update(engine, weights)
        return _get_resource_usage([os.getpid(), *engine.worker_pids])

    initial_usage = run_cycles(WARM_UP_CYCLE_COUNT)
    final_usage = run_cycles(LEAK_CYCLE_COUNT)
    return {resource: final_usage[resource] - initial_usage[resource] for resource in final_usage}


def _change_weights(weights: Weights) -> None:
    """Avoid the engine's warning about an update that changes nothing."""
    weights["model.norm.weight"].normal_(std=0.02)


def _generate_tokens(engine: Engine) -> None:
    engine.rollout([1, 2, 3], n=2, max_new_tokens=2, ignore_eos=True)


def _send_invalid_update(engine: Engine, weights: Weights) -> None:
    try:
        engine.update_weights_from_tensor(iter([*weights.items(), ("unknown", torch.ones(1))]))
    except ValueError:
        return
    raise RuntimeError("the engine accepted a weight that the model does not have")


def _get_resource_usage(pids: list[int]) -> dict[str, float]:
    return {
        "gpu_mib": _get_used_gpu_bytes() / 2**20,
        "host_mib": sum(map(get_resident_bytes, pids)) / 2**20,
        "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
    }


def _synchronize_device() -> None:
    torch.get_device_module(DEVICE).synchronize()


def _get_used_gpu_bytes() -> int:
    if DEVICE != "cuda":
        return 0
    _synchronize_device()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return total_bytes - free_bytes
