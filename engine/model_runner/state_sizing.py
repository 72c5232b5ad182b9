"""The options and the memory of a model with recurrent layers."""

from dataclasses import replace
from functools import partial

import torch
from msgspec import structs

from rollout.engine.array_utils import round_up
from rollout.engine.attention.gated_delta_backend import allocate_recurrent_state
from rollout.engine.config import EngineConfig
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.region import measure_bytes
from rollout.engine.model_runner.input_buffers import get_gated_delta_shape
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.spec_decode.candidate_trees import build_candidate_trees
from rollout.kernels.gated_delta import FOLD_INTERVAL, MAX_CHAIN_LENGTH

# State slots take at most this fraction of the cache's memory, and KV pages the rest.
MAX_STATE_MEMORY_FRACTION = 0.5
# Rows take at most this fraction of the slots, so that the others can hold cached prefixes.
MAX_ROW_SLOT_FRACTION = 0.8
MAX_SLOTS_PER_ROW = 2
# The fields of `ResolvedConfig` that depend on the free memory through the slot count.
SLOT_DEPENDENT_FIELDS = ("state_slot_count", "max_running_requests", "max_decode_tokens")


def restrict_options(config: EngineConfig, spec: ModelSpec) -> EngineConfig:
    """Return `config` with drafts limited to chains if `spec` has recurrent layers.

    Raises ValueError for an option that such layers do not support.
    """
    if spec.gated_delta is None:
        return config
    unsupported = "is not supported for a model with Gated DeltaNet layers"
    if config.enable_deterministic_inference:
        raise ValueError(f"enable_deterministic_inference {unsupported}")
    if config.host_kv_cache_bytes:
        raise ValueError(f"host_kv_cache_bytes={config.host_kv_cache_bytes} {unsupported}")
    if config.page_size > FOLD_INTERVAL:
        raise ValueError(
            f"page_size={config.page_size} {unsupported}: expected at most {FOLD_INTERVAL}"
        )
    if config.speculative_eagle_topk not in (None, 1):
        raise ValueError(
            f"speculative_eagle_topk={config.speculative_eagle_topk} {unsupported}: expected 1"
        )
    return structs.replace(config, speculative_eagle_topk=1)


def measure_state_bytes(
    spec: ModelSpec, dtype: torch.dtype, slot_count: int, chain_length: int
) -> int:
    shape = get_gated_delta_shape(spec)
    return measure_bytes(partial(allocate_recurrent_state, shape, dtype, slot_count, chain_length))


def add_state_slots(
    config: EngineConfig,
    resolved: ResolvedConfig,
    spec: ModelSpec,
    dtype: torch.dtype,
    cache_bytes: int,
) -> ResolvedConfig:
    """Take state slots from `cache_bytes`, and lower the row count if there are too few."""
    chain_length = max(tree.node_count for tree in build_candidate_trees(config))
    assert chain_length <= MAX_CHAIN_LENGTH
    slot_bytes = measure_state_bytes(spec, dtype, 1, chain_length)
    # One slot is the scratch slot.
    max_slot_count = int(cache_bytes * MAX_STATE_MEMORY_FRACTION) // slot_bytes - 1
    max_row_count = max(int(max_slot_count * MAX_ROW_SLOT_FRACTION), 1)
    row_count = min(resolved.max_running_requests, max_row_count)
    return replace(
        resolved,
        max_running_requests=row_count,
        max_decode_tokens=min(resolved.max_decode_tokens, row_count * chain_length),
        max_prefill_tokens=round_up(resolved.max_prefill_tokens, FOLD_INTERVAL),
        state_slot_count=max(min(max_slot_count, MAX_SLOTS_PER_ROW * row_count), row_count + 1),
        prefill_alignment=FOLD_INTERVAL,
        max_chain_length=chain_length,
    )
