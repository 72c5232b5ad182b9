"""Resolves the options that were left open: the dtype, the batch limits and the KV cache's size."""

from dataclasses import asdict, replace

import torch

from rollout.engine.cache_sizing import MemoryBudget, size_caches
from rollout.engine.config import EngineConfig
from rollout.engine.config_checks import check_options_are_supported
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_runner.state_sizing import SLOT_DEPENDENT_FIELDS
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.spec_decode.candidate_trees import build_candidate_trees
from rollout.engine.spec_decode.drafter import DraftModel
from rollout.kernels.ops import get_ops
from rollout.kernels.tuning import get_device_profile

# A larger decode step is compute-bound, so verifying more draft tokens in it gains nothing.
MAX_VERIFY_TOKEN_COUNT = 2048
# A typical automaton has a few entries for each token id of a full-size vocabulary.
GRAMMAR_ENTRIES_PER_TOKEN_ID = 2048
MAX_GRAMMAR_TABLE_CAPACITY = 1 << 24


def resolve_dtype(config: EngineConfig, model_info: ModelInfo, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        dtype: torch.dtype = getattr(torch, config.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if model_info.saved_dtype == torch.float16 else torch.bfloat16


def resolve_config(
    *,
    config: EngineConfig,
    model_info: ModelInfo,
    draft_model: DraftModel | None,
    dtype: torch.dtype,
    device: torch.device,
    weight_bytes: int,
) -> ResolvedConfig:
    """Return this rank's limits. Call it before the `weight_bytes` of weights are allocated."""
    spec = model_info.spec.shard_for_tp(config.tp_size)
    check_options_are_supported(config, spec, dtype, device)
    resolved = _resolve_batch_limits(config, spec, draft_model, dtype, device, weight_bytes)
    budget = MemoryBudget(config=config, device=device, fixed_bytes=weight_bytes)
    return size_caches(resolved, spec, draft_model, dtype, budget)


def merge_rank_configs(rank_configs: list[ResolvedConfig]) -> ResolvedConfig:
    """Return the config with the smallest sizes, since the ranks' schedulers must be identical."""
    size_fields = ["page_count", "host_page_count", "context_length"]
    if rank_configs[0].state_slot_count:
        size_fields += SLOT_DEPENDENT_FIELDS
    expected_values = asdict(rank_configs[0])
    for rank, config in enumerate(rank_configs):
        for field, value in asdict(config).items():
            if field not in size_fields and value != expected_values[field]:
                raise ValueError(
                    "tensor-parallel ranks need the same options and the same kind of device, but "
                    f"{field}={value!r} on rank {rank} and {expected_values[field]!r} on rank 0"
                )
    sizes = {field: min(asdict(config)[field] for config in rank_configs) for field in size_fields}
    return replace(rank_configs[0], **sizes)


def _resolve_batch_limits(
    config: EngineConfig,
    spec: ModelSpec,
    draft_model: DraftModel | None,
    dtype: torch.dtype,
    device: torch.device,
    weight_bytes: int,
) -> ResolvedConfig:
    """Return a config with no pages yet."""
    is_gpu = device.type == "cuda"
    ops = get_ops(device)
    profile = get_device_profile(device)
    max_running_requests = config.max_running_requests or (1024 if is_gpu else 128)
    trees = build_candidate_trees(config)
    max_decode_tokens = max_running_requests * trees[-1].node_count
    if len(trees) > 1:  # the controller picks a tree that fits
        max_decode_tokens = max(
            max_running_requests, min(max_decode_tokens, MAX_VERIFY_TOKEN_COUNT)
        )
    specs = [spec] if draft_model is None else [spec, draft_model.spec]
    gqa_group_size = max(model.head_count // model.kv_head_count for model in specs)
    return ResolvedConfig(
        max_running_requests=max_running_requests,
        max_decode_tokens=max_decode_tokens,
        max_prefill_tokens=config.chunked_prefill_size or (8192 if is_gpu else 512),
        context_length=config.context_length or spec.max_context_length,
        page_count=0,
        device_profile=profile,
        page_size=config.page_size,
        use_cuda_graphs=is_gpu,
        is_deterministic=config.enable_deterministic_inference,
        multi_step_token_budget=int(
            profile.multi_step_multiply_adds * dtype.itemsize / weight_bytes
        ),
        decode_tile_tokens=ops.get_max_tile_tokens(gqa_group_size, is_prefill=False),
        prefill_tile_tokens=ops.get_max_tile_tokens(gqa_group_size, is_prefill=True),
        parallel_row_item_count=profile.get_parallel_row_item_count(
            spec.kv_head_count, spec.head_size
        ),
        parallel_prefix_item_count=profile.get_parallel_tile_item_count(spec.kv_head_count),
        stores_routed_experts=config.enable_return_routed_experts,
        lora_slot_count=config.max_loaded_loras if config.enable_lora else 0,
        lora_rank=config.padded_lora_rank if config.enable_lora else 0,
        grammar_table_capacity=min(
            GRAMMAR_ENTRIES_PER_TOKEN_ID * spec.vocab_size, MAX_GRAMMAR_TABLE_CAPACITY
        ),
    )
