"""Starts the engine under the conditions in which the baselines were timed."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rollout import Engine

ENGINE_BYTES = 55e9
# On a smaller GPU, this leaves memory for the source tensors of a weight update.
MAX_MEMORY_FRACTION = 0.7
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Random weights accept almost any drafter that shares their sampling noise. This one is rarely
# accepted, because its vocabulary is one ninth of the target model's.
UNTRAINED_DRAFT_OPTIONS: dict[str, Any] = {
    "speculative_algorithm": "auto",
    "speculative_training_share": 0,
}

# Starts an engine for one model, with these additional options.
EngineFactory = Callable[[dict[str, Any]], Engine]


@dataclass(frozen=True)
class BenchmarkModel:
    path: str
    random_weights: bool


def make_engine_options(model: BenchmarkModel) -> dict[str, Any]:
    options: dict[str, Any] = {
        "dtype": "bfloat16",
        "load_format": "dummy" if model.random_weights else "auto",
        "skip_tokenizer_init": True,
        # Random weights give near-uniform logits, on which speculation would look almost perfect.
        "speculative_algorithm": None,
    }
    if DEVICE == "cuda":
        total_bytes = torch.cuda.get_device_properties(DEVICE).total_memory
        options["mem_fraction_static"] = min(ENGINE_BYTES / total_bytes, MAX_MEMORY_FRACTION)
    return options


def start_engine(model: BenchmarkModel, overrides: dict[str, Any]) -> Engine:
    # The new engine sizes its KV cache by the free memory, so earlier engines must hold none.
    gc.collect()
    torch.cuda.empty_cache()
    return Engine(model.path, **make_engine_options(model) | overrides)
