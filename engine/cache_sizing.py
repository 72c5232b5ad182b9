"""Divides memory between KV pages, recurrent state and the draft model."""

import logging
from dataclasses import dataclass, replace

import torch

from rollout.engine.config import EngineConfig
from rollout.engine.kv_cache.groups import choose_cache_groups
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.host_memory import get_host_memory_bytes
from rollout.engine.memory.region import get_free_bytes
from rollout.engine.memory.slab_layout import (
    PagedShape,
    count_fitting_pages,
    get_page_bytes,
    measure_pool_bytes,
)
from rollout.engine.model_runner.input_buffers import measure_input_buffers
from rollout.engine.model_runner.state_sizing import add_state_slots, measure_state_bytes
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.spec_decode.drafter import DraftModel
from rollout.engine.spec_decode.training.sizes import estimate_session_bytes

logger = logging.getLogger("rollout")

DEFAULT_CPU_KV_BYTES = 1 << 30
# For kernels, CUDA graphs and cuBLAS, which load after the KV cache is sized.
GPU_RESERVED_BYTES = 512 << 20
# Of the KV cache's memory. If draft training needs more and `speculative_allow_fallback` is false,
# it borrows free memory while the engine is busy, and halves its batch size if that runs out.
MAX_DRAFT_MEMORY_FRACTION = 0.5
# With `speculative_allow_fallback`, a draft model may not lower the default context length below
# this, which holds a long prompt and a response of 32,768 tokens.
MIN_CONTEXT_LENGTH_WITH_DRAFT = 40960
# The default host KV cache is the smallest of three limits. Each rank on a machine has its own.
DEFAULT_HOST_KV_BYTES = 8 << 30
DEFAULT_HOST_MEMORY_FRACTION = 1 / 16
DEFAULT_HOST_PAGES_PER_DEVICE_PAGE = 2


class CacheTooSmallError(ValueError):
    """Too little memory is left for the KV cache."""


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """The device memory that the options grant, and what is taken from it before the caches."""

    config: EngineConfig
    device: torch.device
    fixed_bytes: int  # The weights, the buffers and the reserve for draft training.
    draft_bytes: int = 0  # The draft model's part of `fixed_bytes`.

    def add_fixed_bytes(self, byte_count: int) -> "MemoryBudget":
        return replace(self, fixed_bytes=self.fixed_bytes + byte_count)

    def add_draft_bytes(self, byte_count: int) -> "MemoryBudget":
        return replace(self.add_fixed_bytes(byte_count), draft_bytes=self.draft_bytes + byte_count)

    def get_cache_bytes(self, context_bytes: int = 0) -> int:
        """Return the memory for KV pages and state slots: the options' limit, or the default.

        The default on a GPU is half of the free memory, or `context_bytes` if that is more and
        fits. `draft_bytes` is taken from that half.
        """
        config = self.config
        limits = [] if config.kv_cache_bytes is None else [config.kv_cache_bytes]
        if self.device.type != "cuda":
            return min(limits, default=DEFAULT_CPU_KV_BYTES)
        torch.cuda.empty_cache()
        free_bytes = get_free_bytes(self.device) - GPU_RESERVED_BYTES - self.fixed_bytes
        if config.mem_fraction_static is not None:
            _, total_bytes = torch.cuda.mem_get_info(self.device)
            granted_bytes = int(config.mem_fraction_static * total_bytes)
            limits.append(min(granted_bytes - self.fixed_bytes, free_bytes))
        default_bytes = (free_bytes + self.draft_bytes) // 2 - self.draft_bytes
        return min(limits, default=max(default_bytes, min(free_bytes, context_bytes)))


def size_caches(
    resolved: ResolvedConfig,
    spec: ModelSpec,
    draft_model: DraftModel | None,
    dtype: torch.dtype,
    budget: MemoryBudget,
) -> ResolvedConfig:
    """Return `resolved` with its cache groups, pages, state slots and context length.

    `spec` is this rank's shard, and `budget.fixed_bytes` counts only its weights.
    """

    def measure_page_bytes(limits: ResolvedConfig) -> int:
        return get_page_bytes(measure_input_buffers(spec, draft_model, dtype, limits).paged_shapes)

    config = budget.config
    if spec.has_sliding_window and spec.gated_delta is None and spec.latent is None:
        resolved = choose_cache_groups(resolved, spec.sliding_windows, measure_page_bytes)
    buffer_bytes, paged_shapes = measure_input_buffers(spec, draft_model, dtype, resolved)
    if draft_model is None:
        budget = budget.add_fixed_bytes(buffer_bytes)
    else:
        plain_bytes = measure_input_buffers(spec, None, dtype, resolved).unpaged_bytes
        budget = _reserve_draft_bytes(
            budget.add_fixed_bytes(plain_bytes),
            buffer_bytes=buffer_bytes - plain_bytes,
            training_bytes=estimate_session_bytes(draft_model.training_spec, dtype, resolved),
        )

    state_bytes = 0
    if spec.gated_delta is not None:
        resolved = add_state_slots(config, resolved, spec, dtype, budget.get_cache_bytes())
        state_bytes = measure_state_bytes(
            spec, dtype, resolved.state_slot_count + 1, resolved.max_chain_length
        )
        # The row count may have changed, and the buffers now include the state slots.
        resized_bytes = measure_input_buffers(spec, draft_model, dtype, resolved).unpaged_bytes
        budget = budget.add_fixed_bytes(resized_bytes - state_bytes - buffer_bytes)

    page_bytes = get_page_bytes(paged_shapes)
    budget = budget.add_fixed_bytes(page_bytes)  # the null page
    page_count = _choose_page_count(budget, resolved, paged_shapes, state_bytes)
    max_request_length = resolved.get_max_request_length(page_count)
    context_length = _fit_context_length(config, resolved, max_request_length)
    host_page_count = 0  # KV pages are useless without the recurrent state that follows them.
    if spec.gated_delta is None:
        host_page_count = _choose_host_page_count(config, page_count, page_bytes)
    return replace(
        resolved,
        page_count=page_count,
        host_page_count=host_page_count,
        context_length=context_length,
    )


def _reserve_draft_bytes(
    budget: MemoryBudget, *, buffer_bytes: int, training_bytes: int
) -> MemoryBudget:
    """Add the draft model's buffers to `budget`, and as much of `training_bytes` as it may take."""
    cache_bytes = budget.get_cache_bytes()
    draft_bytes = buffer_bytes + training_bytes
    is_too_large = draft_bytes > MAX_DRAFT_MEMORY_FRACTION * cache_bytes
    if is_too_large and budget.config.speculative_allow_fallback:
        raise CacheTooSmallError(
            f"the draft model needs {draft_bytes:,} of the KV cache's {cache_bytes:,} bytes: "
            "raise mem_fraction_static"
        )
    max_training_bytes = int(MAX_DRAFT_MEMORY_FRACTION * max(cache_bytes - buffer_bytes, 0))
    return budget.add_draft_bytes(buffer_bytes + min(training_bytes, max_training_bytes))


def _choose_page_count(
    budget: MemoryBudget, resolved: ResolvedConfig, paged_shapes: list[PagedShape], state_bytes: int
) -> int:
    """Return the smallest of the sizes that the options give, or the device's default."""
    config = budget.config
    group_count = resolved.cache_group_count
    request_page_count = resolved.count_request_pages(resolved.context_length)
    page_limits = [resolved.max_running_requests * request_page_count]
    if config.max_total_tokens is not None:
        page_limits.append(group_count * resolved.count_pages(config.max_total_tokens))
    has_memory_fraction = budget.device.type == "cuda" and config.mem_fraction_static is not None
    if config.max_total_tokens is None or config.kv_cache_bytes is not None or has_memory_fraction:
        context_bytes = state_bytes + measure_pool_bytes(paged_shapes, request_page_count)
        cache_bytes = budget.get_cache_bytes(context_bytes)
        page_limits.append(count_fitting_pages(paged_shapes, cache_bytes - state_bytes))
    page_count = min(page_limits)
    if page_count < group_count:
        raise CacheTooSmallError(
            f"no memory is left for the KV cache beside {budget.fixed_bytes + state_bytes:,} "
            "bytes of weights and workspace: free some memory, or raise mem_fraction_static or "
            "kv_cache_bytes"
        )
    return page_count


def _choose_host_page_count(config: EngineConfig, page_count: int, page_bytes: int) -> int:
    memory_bytes = get_host_memory_bytes()
    max_bytes = config.host_kv_cache_bytes
    if max_bytes is None:
        max_bytes = min(
            DEFAULT_HOST_KV_BYTES,
            int(DEFAULT_HOST_MEMORY_FRACTION * memory_bytes),
            DEFAULT_HOST_PAGES_PER_DEVICE_PAGE * page_count * page_bytes,
        )
    if max_bytes > memory_bytes:
        raise ValueError(
            f"host_kv_cache_bytes={max_bytes} exceeds the host's {memory_bytes:,} bytes of memory"
        )
    return max_bytes // page_bytes


def _fit_context_length(config: EngineConfig, resolved: ResolvedConfig, kv_capacity: int) -> int:
    if kv_capacity >= resolved.context_length:
        return resolved.context_length
    message = (
        f"the KV cache holds {kv_capacity:,} tokens, fewer than the context_length of "
        f"{resolved.context_length:,}"
    )
    if config.context_length is not None:
        raise CacheTooSmallError(
            f"{message}: raise mem_fraction_static, kv_cache_bytes or max_total_tokens"
        )
    if config.max_total_tokens is not None:
        return kv_capacity
    if config.speculative_allow_fallback and kv_capacity < MIN_CONTEXT_LENGTH_WITH_DRAFT:
        raise CacheTooSmallError(f"{message}: raise mem_fraction_static, or set context_length")
    logger.warning("%s, so samples end there. Set kv_cache_bytes or context_length.", message)
    return kv_capacity
