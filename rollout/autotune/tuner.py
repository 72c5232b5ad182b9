"""Tunes one model's kernels, and updates the GPU's file."""

from typing import TextIO

import torch

from rollout.autotune.attention_workload import list_attention_workloads
from rollout.autotune.gemm_workload import list_gemm_workloads
from rollout.autotune.report import format_results
from rollout.autotune.search import Timer, TuningResult, Workload, tune_workloads
from rollout.engine.config import EngineConfig
from rollout.engine.config_resolver import resolve_dtype
from rollout.engine.device.tuning_cache import TuningCache
from rollout.engine.model_loader.model_info import read_model_info
from rollout.kernels.tuned_configs import collect_entries
from rollout.kernels.tuning_candidates import ELEMENT_BYTES


def list_workloads(config: EngineConfig, device: torch.device) -> list[Workload]:
    """This reads the model's config, and no weights."""
    model_info = read_model_info(config)
    spec = model_info.spec.shard_for_tp(config.tp_size)
    dtype = resolve_dtype(config, model_info, device)
    if dtype.itemsize != ELEMENT_BYTES:
        raise ValueError(f"only bfloat16 and float16 kernels can be tuned, not {dtype}")
    workloads: list[Workload] = [
        *list_gemm_workloads(spec, dtype, device),
        *list_attention_workloads(spec, config.page_size, dtype, device),
    ]
    if not workloads:
        raise ValueError("this model has no kernel to tune: FP8 and latent attention are fixed")
    return workloads


def tune_and_save(
    workloads: list[Workload],
    timer: Timer,
    budget_seconds: float,
    cache: TuningCache,
    output: TextIO,
) -> None:
    """Replace the cache's entries for the shapes of `workloads`, and print the results."""
    cache.path.parent.mkdir(parents=True, exist_ok=True)  # If this fails, it does so early.
    results: list[TuningResult] = []
    for workload_results in tune_workloads(workloads, timer, budget_seconds):
        print(format_results(workload_results), end="\n\n", file=output, flush=True)
        results += workload_results

    shapes = {workload.shape for workload in workloads}
    other_entries = [entry for entry in cache.read_configs().entries if entry.shape not in shapes]
    new_entries = [result.best_entry for result in results if result.best_entry is not None]
    cache.write_configs(collect_entries(other_entries + new_entries))
    print(f"Saved {len(new_entries)} faster configurations to {cache.path}.", file=output)
    skipped_count = sum(result.skipped_count for result in results)
    if skipped_count > 0:
        print(
            f"The time ran out before {skipped_count} of the timings. A second run reuses the "
            "compiled kernels, and a larger --seconds also helps.",
            file=output,
        )
