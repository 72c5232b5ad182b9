"""Sizes and allocates everything that one rank keeps on its device."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
from msgspec import structs

from rollout.engine.cache_sizing import GPU_RESERVED_BYTES, CacheTooSmallError
from rollout.engine.config import EngineConfig
from rollout.engine.config_resolver import merge_rank_configs, resolve_config
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream
from rollout.engine.device.tuning_cache import load_tuned_configs
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.kv_cache.pool_sizer import PagePoolSizer
from rollout.engine.memory.manager import KV_CACHE, WEIGHTS, MemoryManager
from rollout.engine.memory.paged_region import PagedRegion
from rollout.engine.memory.region import Allocate, check_free_memory, measure_bytes
from rollout.engine.memory.slab_layout import PagedShape, get_page_bytes, plan_slab_layout
from rollout.engine.memory.virtual_memory import VirtualMemory, create_virtual_memory
from rollout.engine.model_loader.adapter_store import allocate_adapter_slots
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_runner.all_reduce_selection import select_all_reduce
from rollout.engine.model_runner.input_buffers import InputBuffers, measure_input_buffers
from rollout.engine.model_runner.model_runner import ModelRunner
from rollout.engine.model_runner.state_sizing import restrict_options
from rollout.engine.models.backends import get_weights_class
from rollout.engine.models.decoder import DecoderWeights
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.sampling.grammar_matchers import GrammarMatchers
from rollout.engine.spec_decode.drafter import DraftModel
from rollout.engine.spec_decode.speculator import Speculator
from rollout.engine.spec_decode.training.sizes import estimate_session_bytes
from rollout.kernels.tuned_configs import NO_TUNED_CONFIGS, TunedConfigs

logger = logging.getLogger("rollout")


class DeviceComponents(NamedTuple):
    resolved_config: ResolvedConfig
    weights: DecoderWeights  # allocated, and not yet loaded
    model_runner: ModelRunner
    speculator: Speculator | None
    pool_sizer: PagePoolSizer


def create_device_components(
    *,
    config: EngineConfig,
    model_info: ModelInfo,
    draft_model: DraftModel | None,
    dtype: torch.dtype,
    tp_group: RankGroup,
    memory: MemoryManager,
    stream: DeviceStream,
    graph_cache: CudaGraphCache,
) -> DeviceComponents:
    """Call it on every rank of `tp_group`. An error on one rank is raised on all."""

    def build_weights(allocate: Allocate) -> DecoderWeights:
        spec = model_info.spec
        weights = get_weights_class(spec)(
            spec, dtype, tp_group.rank_in_group, tp_group.size, allocate
        )
        allocate_adapter_slots(weights.table, config)
        return weights

    with tp_group.propagate_errors("size"):
        config = restrict_options(config, model_info.spec)
        weight_bytes = measure_bytes(build_weights)
    select_all_reduce(config, model_info.spec, dtype, tp_group, stream)  # It takes free memory.
    config, draft_model, resolved_config = _resolve_group_config(
        config, model_info, draft_model, dtype, stream.device, tp_group, weight_bytes
    )
    tuned_configs = _load_group_tuned_configs(config, stream.device, tp_group)
    resolved_config = replace(resolved_config, tuned_configs=tuned_configs)

    with tp_group.propagate_errors("allocate"):
        weights = memory.allocate_region(WEIGHTS, build_weights)
        virtual_memory = create_virtual_memory(stream.device)
        sizes = measure_input_buffers(weights.spec, draft_model, dtype, resolved_config)
        paged_region = _reserve_pages(config, resolved_config, sizes.paged_shapes, virtual_memory)
        memory.add_region(KV_CACHE, paged_region)
        slab_count = paged_region.layout.count_slabs(resolved_config.page_count)
        check_free_memory(paged_region.get_size_bytes(slab_count), stream.device)
        paged_region.map_slabs(slab_count)

        def build_buffers(allocate: Allocate) -> InputBuffers:
            allocate_paged = paged_region.create_arena()
            return InputBuffers(
                weights.spec, draft_model, dtype, resolved_config, allocate, allocate_paged
            )

        buffers = memory.allocate_region(KV_CACHE, build_buffers)
        model_runner = ModelRunner(
            weights=weights,
            buffers=buffers,
            dtype=dtype,
            config=resolved_config,
            vocab_limit=model_info.vocab_limit,
            grammar_matchers=GrammarMatchers(model_info.tokenizer, model_info.vocab_limit),
            communicator=tp_group.communicator,
            stream=stream,
            graph_cache=graph_cache,
        )
        speculator = None
        if draft_model and buffers.draft and model_runner.drafter:
            speculator = Speculator(
                config=config,
                model_info=model_info,
                resolved_config=resolved_config,
                draft_model=draft_model,
                draft_buffers=buffers.draft,
                target_weights=weights,
                drafter=model_runner.drafter,
                prefill_runner=model_runner,
                stream=stream,
                graph_cache=graph_cache,
                tp_group=tp_group,
            )
    reserved_bytes = GPU_RESERVED_BYTES
    if draft_model is not None:
        reserved_bytes += estimate_session_bytes(draft_model.training_spec, dtype, resolved_config)
    pool_sizer = PagePoolSizer(
        region=paged_region,
        virtual_memory=virtual_memory,
        default_page_count=resolved_config.page_count,
        reserved_bytes=reserved_bytes,
        tp_group=tp_group,
    )
    return DeviceComponents(
        resolved_config=resolved_config,
        weights=weights,
        model_runner=model_runner,
        speculator=speculator,
        pool_sizer=pool_sizer,
    )


def _reserve_pages(
    config: EngineConfig,
    resolved_config: ResolvedConfig,
    shapes: list[PagedShape],
    virtual_memory: VirtualMemory,
) -> PagedRegion:
    """Reserve addresses for the whole device's memory, unless an option sizes the KV cache."""
    request_page_count = resolved_config.count_request_pages(resolved_config.context_length)
    max_page_count = resolved_config.page_count
    size_options = (config.mem_fraction_static, config.kv_cache_bytes, config.max_total_tokens)
    if all(option is None for option in size_options):
        max_page_count = min(
            virtual_memory.total_bytes // get_page_bytes(shapes),
            resolved_config.max_running_requests * request_page_count,
        )
    layout = plan_slab_layout(shapes, resolved_config.page_count, max_page_count)
    return PagedRegion(
        shapes=shapes,
        layout=layout,
        min_slab_count=layout.count_slabs(request_page_count),
        virtual_memory=virtual_memory,
    )


def _load_group_tuned_configs(
    config: EngineConfig, device: torch.device, tp_group: RankGroup
) -> TunedConfigs:
    """All ranks use the first one's, since a GEMM's kernel decides the dtype of its all-reduce."""
    local_configs = NO_TUNED_CONFIGS
    if tp_group.rank_in_group == 0:
        local_configs = load_tuned_configs(config, device)
    rank_configs: list[TunedConfigs] = tp_group.all_gather_object(
        "tuning", local_configs, TunedConfigs
    )
    return rank_configs[0]


def _resolve_group_config(
    config: EngineConfig,
    model_info: ModelInfo,
    draft_model: DraftModel | None,
    dtype: torch.dtype,
    device: torch.device,
    tp_group: RankGroup,
    weight_bytes: int,
) -> tuple[EngineConfig, DraftModel | None, ResolvedConfig]:
    """Return the options, draft model and sizes that all ranks of `tp_group` use.

    With `speculative_allow_fallback`, they use no draft model unless it fits on all of them.
    """
    plain_config = structs.replace(
        config,
        speculative_algorithm=None,
        speculative_draft_model_path=None,
        speculative_allow_fallback=False,
    )
    if config.speculative_allow_fallback and model_info.spec.pooling is not None:
        config = plain_config  # A pooling model never decodes.
        draft_model = None
    local_config = None
    with tp_group.propagate_errors("size"):
        try:
            local_config = resolve_config(
                config=config,
                model_info=model_info,
                draft_model=draft_model,
                dtype=dtype,
                device=device,
                weight_bytes=weight_bytes,
            )
        except CacheTooSmallError as error:
            if not config.speculative_allow_fallback:
                raise
            logger.warning("Speculative decoding is off. With it, %s.", error)
    rank_configs = tp_group.all_gather_object("config", local_config, ResolvedConfig | None)
    if None in rank_configs:
        return _resolve_group_config(
            plain_config, model_info, None, dtype, device, tp_group, weight_bytes
        )
    return config, draft_model, merge_rank_configs(rank_configs)
