"""Computes the KV of prompt chunks."""

import numpy as np

from rollout.engine.array_utils import Int32Array, Int64Array, round_up
from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.attention.flashinfer_backend import FlashInferBackend
from rollout.engine.attention.gated_delta_backend import (
    GatedDeltaBackend,
    GatedDeltaBatch,
    plan_prefill_tiles,
)
from rollout.engine.attention.planner import plan_prefill_attention
from rollout.engine.attention.triton_backend import TritonBackend
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream
from rollout.engine.model_runner.forward import ForwardPass
from rollout.engine.model_runner.input_buffers import InputBuffers
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.output import PrefillChunk
from rollout.engine.spec_decode.drafter import Drafter
from rollout.kernels.lora import NO_ADAPTER, LoraBatch
from rollout.kernels.tables import CAUSAL_ANCESTOR_MASK, NULL_PAGE, PADDING_INDEX, TokenBatch

# A prefill within these limits takes the host longer to launch than the GPU to run, so it is
# padded and replayed from a CUDA graph.
MAX_GRAPH_TOKEN_COUNT = 2048
MAX_GRAPH_CHUNK_COUNT = 32


class PrefillStep:
    def __init__(
        self,
        *,
        forward_pass: ForwardPass,
        drafter: Drafter | None,
        buffers: InputBuffers,
        triton_backend: TritonBackend,
        flashinfer_backend: FlashInferBackend,
        gated_delta_backend: GatedDeltaBackend | None,
        config: ResolvedConfig,
        stream: DeviceStream,
        graph_cache: CudaGraphCache,
    ) -> None:
        self._forward_pass = forward_pass
        self._drafter = drafter
        self._media_runner = forward_pass.media_runner
        self._buffers = buffers
        self._triton_backend = triton_backend
        self._flashinfer_backend = flashinfer_backend
        self._gated_delta_backend = gated_delta_backend
        self._config = config
        self._stream = stream
        self._graph_cache = graph_cache

    def execute_chunks(self, chunks: list[PrefillChunk], keep_hidden_states: bool = False) -> None:
        """Queue the forward pass. It samples nothing, so it can stop at the last layer's KV."""
        get_page_indices = self._buffers.kv_cache.slab_layout.get_page_indices
        chunks = [chunk._replace(pages=get_page_indices(chunk.pages)) for chunk in chunks]
        kv_only = not (
            keep_hidden_states
            or (self._drafter is not None and self._drafter.needs_final_hidden_states)
            or any(chunk.scored_request is not None for chunk in chunks)
        )
        token_count = sum(len(chunk.token_ids) for chunk in chunks)
        media = None if self._media_runner is None else self._media_runner.prepare_prefill(chunks)
        uses_graph = (
            self._config.use_cuda_graphs
            and media is None
            and token_count <= MAX_GRAPH_TOKEN_COUNT
            and len(chunks) <= MAX_GRAPH_CHUNK_COUNT
        )
        if uses_graph:
            padded_count = round_up(token_count, 64 if token_count <= 256 else 256)
            token_count = min(padded_count, self._config.max_prefill_tokens)
        tokens = self._write_tokens(chunks, token_count)
        attention_function = self._prepare_attention(chunks, tokens, uses_graph)
        gated_delta_batch = self._prepare_gated_delta(chunks, token_count, uses_graph)
        lora_batch = self._prepare_adapters(chunks, token_count)
        draft_attention = None
        if self._drafter is not None and self._drafter.needs_update_attention:
            assert self._buffers.draft is not None
            draft_attention = self._prepare_triton_attention(
                chunks, tokens, uses_graph, self._buffers.draft.first_kv_index
            )

        def run_step() -> None:
            hidden_states = self._forward_pass.compute_hidden_states(
                tokens, attention_function, gated_delta_batch, kv_only, lora_batch, media
            )
            self._forward_pass.update_draft_kv_cache(tokens, hidden_states, draft_attention)

        if uses_graph:
            key = ("prefill", token_count, kv_only, lora_batch is not None)
            self._graph_cache.run_step(key, run_step)
        else:
            run_step()

    def _prepare_attention(
        self, chunks: list[PrefillChunk], tokens: TokenBatch, uses_graph: bool
    ) -> AttentionFunction:
        if not uses_graph:
            starts, token_counts = _get_chunk_ranges(chunks)
            pages = [chunk.pages for chunk in chunks]
            function = self._flashinfer_backend.prepare_prefill(starts, token_counts, pages)
            if function is not None:
                return function
        return self._prepare_triton_attention(chunks, tokens, uses_graph, first_kv_index=0)

    def _prepare_triton_attention(
        self, chunks: list[PrefillChunk], tokens: TokenBatch, uses_graph: bool, first_kv_index: int
    ) -> AttentionFunction:
        """Calls for one batch write the same work items, so all their functions stay valid."""
        starts, token_counts = _get_chunk_ranges(chunks)
        rows = np.array([chunk.row for chunk in chunks])
        tile_tokens = self._config.prefill_tile_tokens
        work_items = plan_prefill_attention(rows, starts, token_counts, tile_tokens)
        item_count = len(work_items)
        if uses_graph:  # the grid must fit every batch with this token count
            item_count = len(tokens.token_id) // tile_tokens + MAX_GRAPH_CHUNK_COUNT
        return self._triton_backend.prepare_prefill(tokens, work_items, item_count, first_kv_index)

    def _prepare_gated_delta(
        self, chunks: list[PrefillChunk], padded_token_count: int, uses_graph: bool
    ) -> GatedDeltaBatch | None:
        if self._gated_delta_backend is None:
            return None
        starts, token_counts = _get_chunk_ranges(chunks)
        slots = np.array([chunk.state_slot for chunk in chunks])
        return self._gated_delta_backend.prepare_prefill(
            plan_prefill_tiles(starts, token_counts, slots),
            padded_token_count,
            sequence_capacity=MAX_GRAPH_CHUNK_COUNT if uses_graph else len(chunks),
        )

    def _prepare_adapters(
        self, chunks: list[PrefillChunk], padded_token_count: int
    ) -> LoraBatch | None:
        if all(chunk.adapter_slot == NO_ADAPTER for chunk in chunks):
            return None
        _, token_counts = _get_chunk_ranges(chunks)
        slots = np.repeat([chunk.adapter_slot for chunk in chunks], token_counts).astype(np.int32)
        return self._buffers.lora.write_batch(slots, padded_token_count, 1, self._stream)

    def _write_tokens(self, chunks: list[PrefillChunk], padded_token_count: int) -> TokenBatch:
        page_size = self._config.page_size
        positions = []
        chunk_slots = []
        for chunk in chunks:
            position = np.arange(chunk.start, chunk.start + len(chunk.token_ids), dtype=np.int32)
            positions.append(position)
            chunk_slots.append(
                chunk.pages[position // page_size] * page_size + position % page_size
            )
        slots = np.concatenate(chunk_slots)

        tokens = self._buffers.tokens.slice_first(padded_token_count)
        token_ids = np.concatenate([chunk.token_ids for chunk in chunks])
        self._stream.copy_into(tokens.token_id, token_ids)
        self._stream.copy_into(tokens.position, np.concatenate(positions))
        self._stream.copy_into(tokens.slot, slots, padding=NULL_PAGE * page_size)
        if self._config.has_window_groups:
            rows = np.array([chunk.row for chunk in chunks], np.int32)
            _, token_counts = _get_chunk_ranges(chunks)
            self._stream.copy_into(tokens.row, rows.repeat(token_counts), padding=PADDING_INDEX)
        tokens.kv_index.copy_(tokens.position)
        tokens.ancestor_mask.fill_(CAUSAL_ANCESTOR_MASK)
        paged_token_ids = self._buffers.kv_cache.paged_token_ids
        paged_token_ids.token_ids.view(-1).index_copy_(0, tokens.slot.long(), tokens.token_id)
        if self._drafter is not None:
            parents, last_in_page = _link_tokens(chunks, slots, page_size)
            self._stream.copy_into(tokens.parent, parents, padding=~NULL_PAGE)
            last_in_page_buffer = self._buffers.sampler_output.last_in_page[:padded_token_count]
            self._stream.copy_into(last_in_page_buffer, last_in_page, padding=NULL_PAGE)
        return tokens


def _get_chunk_ranges(chunks: list[PrefillChunk]) -> tuple[Int64Array, Int64Array]:
    """Return the first position and the token count of each chunk."""
    starts = np.array([chunk.start for chunk in chunks])
    return starts, np.array([len(chunk.token_ids) for chunk in chunks])


def _link_tokens(
    chunks: list[PrefillChunk], slots: Int32Array, page_size: int
) -> tuple[Int32Array, Int32Array]:
    """Return `TokenBatch.parent` and `SamplerOutput.last_in_page` for the tokens of `chunks`."""
    parents = np.arange(-1, len(slots) - 1, dtype=np.int32)
    pages = slots // page_size
    is_last_in_page = slots % page_size == page_size - 1
    # A chunk may follow a cached page that an earlier chunk of the same batch fills.
    last_index_by_page = dict(
        zip(pages[is_last_in_page].tolist(), np.flatnonzero(is_last_in_page).tolist(), strict=True)
    )
    offset = 0
    for chunk in chunks:
        previous_page = NULL_PAGE
        if chunk.start > 0:
            previous_page = int(chunk.pages[(chunk.start - 1) // page_size])
        if chunk.start % page_size == 0:
            parents[offset] = last_index_by_page.get(previous_page, ~previous_page)
        else:
            parents[offset] = ~previous_page
        offset += len(chunk.token_ids)
        is_last_in_page[offset - 1] = True
    return parents, np.where(is_last_in_page, pages, NULL_PAGE)
