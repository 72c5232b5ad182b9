"""Times a mixture of experts on random weights: decode steps against the roofline, and updates."""

import argparse
import random
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.engines import BenchmarkModel, start_engine
from benchmarks.results import Result, format_result
from benchmarks.roofline import BYTES_PER_SECOND
from benchmarks.workloads import SHAPE_DIRECTORY
from rollout import Engine
from rollout.cli.flags import parse_json_object

MOE_SHAPE_DIRECTORY = SHAPE_DIRECTORY / "qwen3-30b-a3b-12"
ROW_COUNTS = (8, 64, 256)
PROMPT_LENGTH = 256
STEP_COUNT = 24
UPDATE_REPEAT_COUNT = 3


def measure_moe(shape_directory: Path, overrides: dict[str, object]) -> Iterator[Result]:
    options = {
        "enable_return_routed_experts": True,
        "max_total_tokens": 2 * max(ROW_COUNTS) * (PROMPT_LENGTH + STEP_COUNT),
    }
    model = BenchmarkModel(path=str(shape_directory), random_weights=True)
    with start_engine(model, options | overrides) as engine:
        for row_count in ROW_COUNTS:
            yield _measure_step(engine, row_count)
        yield _measure_update(engine)


def _measure_step(engine: Engine, row_count: int) -> Result:
    rng = random.Random(row_count)
    prompts = [rng.choices(range(engine.vocab_limit), k=PROMPT_LENGTH) for _ in range(row_count)]
    for _ in range(2):  # the first run captures the graphs
        engine.flush_cache()
        batch = engine.rollout(
            prompts, max_new_tokens=STEP_COUNT, ignore_eos=True, return_routed_experts=True
        )
    assert batch.routed_experts is not None

    def count_parameters(name_part: str) -> int:
        shapes = engine.weight_shapes.items()
        return sum(shape.numel() for name, shape in shapes if name_part in name)

    # All rows advance together, so one position of all rows is one step.
    routed_experts = np.stack(batch.routed_experts)[:, -STEP_COUNT:].transpose(1, 2, 0, 3)
    active_expert_count = float(
        np.mean([[len(np.unique(layer)) for layer in step] for step in routed_experts])
    )
    expert_parameters = count_parameters(".experts.0.")  # of one expert in every layer
    dense_parameters = (
        count_parameters("") - count_parameters(".experts.") - count_parameters("embed_tokens")
    )
    kv_size = 2 * count_parameters("k_proj.weight") // count_parameters("model.norm.")
    kv_elements = kv_size * row_count * (PROMPT_LENGTH + STEP_COUNT / 2)
    elements_read = active_expert_count * expert_parameters + dense_parameters + kv_elements
    roofline_seconds = elements_read * engine.dtype.itemsize / BYTES_PER_SECOND
    step_seconds = batch.report.decode_seconds / STEP_COUNT
    top_k = routed_experts.shape[-1]
    active_parameters = top_k * expert_parameters + count_parameters("self_attn")
    prefill_flops = 2 * row_count * PROMPT_LENGTH * active_parameters
    return Result(
        name=f"experts-{row_count}-rows",
        value=step_seconds / roofline_seconds,
        unit="x",
        details={
            "step_ms": step_seconds * 1000,
            "roofline_ms": roofline_seconds * 1000,
            "experts_touched": active_expert_count,
            "prefill_tflops": prefill_flops / batch.report.prefill_seconds / 1e12,
        },
        note="of the time to read weights and KV",
    )


def _measure_update(engine: Engine) -> Result:
    weights = {
        name: torch.empty(shape, dtype=engine.dtype, device=engine.device).normal_()
        for name, shape in engine.weight_shapes.items()
    }

    def time_update(calls: list[Iterator[tuple[str, torch.Tensor]]]) -> float:
        weights["model.norm.weight"].normal_()  # the engine warns of an update that changes nothing
        torch.get_device_module(engine.device).synchronize()
        start_time = time.perf_counter()
        engine.begin_weight_update()
        for named_tensors in calls:
            engine.update_weights_from_tensor(named_tensors)
        engine.end_weight_update()
        return time.perf_counter() - start_time

    best_seconds = min(time_update([iter(weights.items())]) for _ in range(UPDATE_REPEAT_COUNT))
    details = {
        "tensors": len(weights),
        "gigabytes": sum(weight.nbytes for weight in weights.values()) / 1e9,
    }
    if not engine.worker_pids:
        single_tensor_calls = [iter([named_tensor]) for named_tensor in weights.items()]
        details["seconds_with_one_call_per_tensor"] = time_update(single_tensor_calls)
    note = "from an iterator with one tensor for each expert"
    return Result(name="experts-update", value=best_seconds, unit="s", details=details, note=note)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument(
        "--engine", type=parse_json_object, default={}, metavar="JSON", help="more Engine options"
    )
    for result in measure_moe(MOE_SHAPE_DIRECTORY, parser.parse_args().engine):
        print(format_result(result), flush=True)


if __name__ == "__main__":
    main()
