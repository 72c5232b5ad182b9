"""Everything in the KV cache's memory region. None of it needs restoring after a release."""

from typing import NamedTuple

import torch

from rollout.engine.attention.backend import HeadShape
from rollout.engine.attention.gated_delta_backend import GatedDeltaBuffers, GatedDeltaShape
from rollout.engine.attention.triton_backend import AttentionBuffers
from rollout.engine.kv_cache.storage import KVCacheStorage
from rollout.engine.layers.context import Activations
from rollout.engine.layers.rotary import get_key_centering_starts
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.region import Allocate, make_meta_arena
from rollout.engine.memory.slab_layout import PagedArena, PagedShape, make_meta_paged_arena
from rollout.engine.model_runner.lora_buffers import LoraBuffers
from rollout.engine.model_runner.request_columns import allocate_request_state
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.sampling.grammar import allocate_grammar_state
from rollout.engine.sampling.logprobs import LOGPROB_BATCH_SIZE
from rollout.engine.spec_decode.drafter import DraftBuffers, DraftModel
from rollout.kernels.gated_delta import get_prefill_workspace_bytes
from rollout.kernels.logprob_details import SELECTION_COLUMN_COUNT, get_detail_workspace_bytes
from rollout.kernels.moe import get_moe_workspace_bytes
from rollout.kernels.tables import SamplerOutput, TokenBatch
from rollout.kernels.workspace import (
    ALIGNMENT,
    SPLIT_K_WORKSPACE_BYTES,
    get_sampling_workspace_bytes,
)

FP32_BYTES = 4


def get_head_shape(spec: ModelSpec) -> HeadShape:
    return HeadShape(
        head_count=spec.head_count, kv_head_count=spec.kv_head_count, head_size=spec.head_size
    )


def get_gated_delta_shape(spec: ModelSpec) -> GatedDeltaShape:
    delta_spec = spec.gated_delta
    assert delta_spec is not None
    return GatedDeltaShape(
        layer_count=spec.layer_count - len(spec.attention_layers),
        key_head_count=delta_spec.key_head_count,
        value_head_count=delta_spec.value_head_count,
        head_size=delta_spec.head_size,
        conv_tap_count=delta_spec.conv_tap_count,
    )


class InputBuffers:
    """The KV cache, the request table, and the inputs, activations and outputs of one step.

    Their addresses never change, so CUDA graphs can hold them. `spec` is this rank's shard.
    """

    def __init__(
        self,
        spec: ModelSpec,
        draft_model: DraftModel | None,
        dtype: torch.dtype,
        config: ResolvedConfig,
        allocate: Allocate,
        allocate_paged: PagedArena,
    ) -> None:
        self.kv_cache = KVCacheStorage(
            sliding_windows=spec.sliding_windows,
            kv_head_count=spec.kv_head_count,
            head_size=spec.head_size,
            dtype=spec.kv_dtype or dtype,
            first_centered_pairs=get_key_centering_starts(spec),
            config=config,
            allocate=allocate,
            allocate_paged=allocate_paged,
            latent_size=None if spec.latent is None else spec.latent.kv_rank,
        )
        self.gated_delta: GatedDeltaBuffers | None = None
        if spec.gated_delta is not None:
            self.gated_delta = GatedDeltaBuffers(
                get_gated_delta_shape(spec), dtype, config, allocate
            )
        specs = [spec]
        self.draft: DraftBuffers | None = None
        if draft_model is not None:
            specs.append(draft_model.spec)
            self.draft = draft_model.allocate_buffers(dtype, config, allocate, allocate_paged)
            self.kv_cache.add_planes(self.draft.kv_planes, self.draft.page_planes)
        if spec.moe is not None and config.stores_routed_experts:
            self.kv_cache.allocate_routed_experts(
                spec.moe.expert_id_dtype, spec.layer_count, spec.moe.top_k, allocate_paged
            )

        token_count = config.max_batch_tokens
        self.request_state = allocate_request_state(config.max_running_requests, allocate)
        self.grammar_state = allocate_grammar_state(config, allocate)
        self.lora = LoraBuffers(config, allocate)
        self.batch_rows = allocate(torch.int32, config.max_running_requests)
        self.detail_selection = allocate(
            torch.int32, config.max_running_requests, SELECTION_COLUMN_COUNT
        )
        self.tokens = _allocate_token_batch(token_count, allocate)
        self.sampler_output = _allocate_sampler_output(token_count, allocate)
        self.attention = AttentionBuffers(list(map(get_head_shape, specs)), config, allocate)
        self.activations = Activations.allocate(spec, dtype, token_count, allocate)
        self.logits = allocate(torch.float32, config.max_decode_tokens, spec.vocab_size)
        workspace_bytes = max(
            _get_kernel_workspace_bytes(specs, dtype, config),
            self.kv_cache.record_bytes,  # page copies and swaps are staged there
        )
        self.workspace = allocate(torch.uint8, workspace_bytes)


class BufferSizes(NamedTuple):
    unpaged_bytes: int
    paged_shapes: list[PagedShape]


def measure_input_buffers(
    spec: ModelSpec, draft_model: DraftModel | None, dtype: torch.dtype, config: ResolvedConfig
) -> BufferSizes:
    """The result does not depend on `config.page_count`."""
    arena = make_meta_arena()
    paged_arena = make_meta_paged_arena()
    InputBuffers(spec, draft_model, dtype, config, arena, paged_arena)
    return BufferSizes(unpaged_bytes=arena.used_bytes, paged_shapes=paged_arena.shapes)


def _allocate_token_batch(token_count: int, allocate: Allocate) -> TokenBatch:
    return TokenBatch(
        token_id=allocate(torch.int32, token_count),
        row=allocate(torch.int32, token_count),
        position=allocate(torch.int32, token_count),
        kv_index=allocate(torch.int32, token_count),
        ancestor_mask=allocate(torch.int32, token_count),
        slot=allocate(torch.int32, token_count),
        prefix_hash=allocate(torch.int64, token_count),
        parent=allocate(torch.int32, token_count),
    )


def _allocate_sampler_output(token_count: int, allocate: Allocate) -> SamplerOutput:
    return SamplerOutput(
        token_id=allocate(torch.int32, token_count),
        logprob=allocate(torch.float32, token_count),
        entropy=allocate(torch.float32, token_count),
        logit_threshold=allocate(torch.float32, token_count),
        accepted_slot=allocate(torch.int32, token_count),
        last_in_page=allocate(torch.int64, token_count),
    )


def _get_kernel_workspace_bytes(
    specs: list[ModelSpec], dtype: torch.dtype, config: ResolvedConfig
) -> int:
    """Return the largest workspace that any kernel needs. `specs` starts with the target's."""
    target = specs[0]
    token_count = config.max_batch_tokens
    max_gemm_output_size = max(
        max(2 * spec.dense_intermediate_size, spec.qkv_size, spec.hidden_size) for spec in specs
    )
    gemm_bytes = max(
        token_count * max_gemm_output_size * dtype.itemsize,
        token_count * max(target.qkv_size, target.hidden_size) * FP32_BYTES,
        SPLIT_K_WORKSPACE_BYTES,
    )
    sizes = [
        gemm_bytes,
        get_sampling_workspace_bytes(config.max_decode_tokens, target.vocab_size),
        get_detail_workspace_bytes(config.max_decode_tokens, target.vocab_size),
    ]
    if target.gated_delta is not None:
        head_count = target.gated_delta.value_head_count
        sizes.append(token_count * target.gated_delta.projection_size * FP32_BYTES)
        sizes.append(get_prefill_workspace_bytes(token_count, head_count, dtype.itemsize))
    for spec in specs:
        if spec.moe is None:
            continue
        moe_bytes = get_moe_workspace_bytes(
            dtype,
            token_count,
            spec.hidden_size,
            spec.moe.intermediate_size,
            spec.moe.expert_count,
            spec.moe.top_k,
            spec.is_quantized,
        )
        sizes.append(moe_bytes)
        if spec.moe.shared_expert is not None:
            # Its GEMMs run while the start of the workspace holds the routed experts' outputs.
            output_bytes = spec.moe.top_k * token_count * spec.hidden_size * dtype.itemsize
            sizes.append(output_bytes + ALIGNMENT + gemm_bytes)
    if target.tp_size > 1:  # for the all-gather of logits
        logits_row_count = max(config.max_decode_tokens, LOGPROB_BATCH_SIZE)
        sizes.append(logits_row_count * target.vocab_size * FP32_BYTES)
    return max(sizes)
