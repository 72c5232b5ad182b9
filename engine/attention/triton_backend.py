"""Runs paged attention with the Triton kernel, or with its torch reference on the CPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engine.array_utils import Int32Array
from rollout.engine.attention.backend import AttentionFunction, HeadShape
from rollout.engine.attention.planner import DecodeWorkItems
from rollout.engine.device.stream import DeviceStream
from rollout.engine.memory.region import Allocate
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import (
    WORK_ITEM_FIELD_COUNT,
    AttentionMetadata,
    LayerKV,
    SplitKVOutputs,
    TokenBatch,
)


class DecodeLayout(NamedTuple):
    """The properties of a decode step that decide its attention kernels and their grids."""

    padded_row_count: int
    node_count: int  # tokens per row, draft tokens included
    has_prefix_items: bool  # some rows read a shared prefix together (cascade attention)
    has_kv_splits: bool  # some token is in several work items, whose outputs must be merged


class AttentionBuffers:
    """Device storage for work items and split-KV outputs, sized for each of `head_shapes`."""

    def __init__(
        self, head_shapes: Sequence[HeadShape], config: ResolvedConfig, allocate: Allocate
    ) -> None:
        row_count = config.max_running_requests
        max_tile_items = max(
            config.get_max_prefix_items(row_count), config.max_batch_tokens + row_count
        )
        self.tile_items = allocate(torch.int32, max_tile_items, WORK_ITEM_FIELD_COUNT)
        self.row_items = allocate(
            torch.int32, config.get_max_row_items(row_count), WORK_ITEM_FIELD_COUNT
        )
        self.split_counts = allocate(torch.int32, row_count)

        max_split_count = max(
            token_count * config.get_max_kv_splits(token_count)
            for token_count in range(1, config.max_decode_tokens + 1)
        )
        max_query_size = max(shape.head_count * shape.head_size for shape in head_shapes)
        max_head_count = max(shape.head_count for shape in head_shapes)
        self.split_outputs = allocate(torch.float32, max_split_count * max_query_size)
        self.split_lse = allocate(torch.float32, 2 * max_split_count * max_head_count)


class TritonBackend:
    """Copies planned work items to the device, and binds them to the attention kernel."""

    def __init__(
        self,
        buffers: AttentionBuffers,
        page_table: Tensor,
        config: ResolvedConfig,
        stream: DeviceStream,
    ) -> None:
        self._buffers = buffers
        self._page_table = page_table
        self._config = config
        self._stream = stream
        self._ops = get_ops(
            stream.device,
            batch_invariant=config.is_deterministic,
            tuned_configs=config.tuned_configs,
        )

    def prepare_prefill(
        self,
        tokens: TokenBatch,
        work_items: Int32Array,
        padded_item_count: int,
        first_kv_index: int = 0,
    ) -> AttentionFunction:
        tile_items = self._buffers.tile_items[:padded_item_count]
        self._stream.copy_into(tile_items, work_items)
        metadata = AttentionMetadata(tile_items=tile_items, first_kv_index=first_kv_index)
        return self._bind_metadata(tokens, metadata)

    def prepare_decode(
        self, work_items: DecodeWorkItems, padded_row_count: int, node_count: int
    ) -> DecodeLayout:
        """Copy `work_items` to the device. Call it outside the graph, once for a run of steps."""
        layout = DecodeLayout(
            padded_row_count=padded_row_count,
            node_count=node_count,
            has_prefix_items=len(work_items.prefix_items) > 0,
            has_kv_splits=bool(work_items.kv_split_counts.max() > 1),
        )
        self._stream.copy_into(self._get_row_items(layout), work_items.row_items)
        if layout.has_prefix_items:
            self._stream.copy_into(self._get_prefix_items(layout), work_items.prefix_items)
        if layout.has_kv_splits:
            split_counts = self._buffers.split_counts[:padded_row_count]
            self._stream.copy_into(split_counts, work_items.kv_split_counts)
        return layout

    def make_decode_attention(
        self,
        layout: DecodeLayout,
        head_shape: HeadShape,
        tokens: TokenBatch,
        node_count: int,
        first_kv_index: int = 0,
    ) -> AttentionFunction:
        """Bind the prepared work items to `tokens`, of which each row has `node_count`.

        The same items serve the target model's pass over all nodes of the draft tree, and a draft
        model's pass over the nodes of one depth.
        """
        split_outputs = None
        if layout.has_kv_splits:
            split_outputs = self._view_split_outputs(layout, head_shape, node_count)
        metadata = AttentionMetadata(
            tile_items=self._get_prefix_items(layout),
            row_items=self._get_row_items(layout),
            split_outputs=split_outputs,
            node_count=node_count,
            first_kv_index=first_kv_index,
        )
        return self._bind_metadata(tokens, metadata)

    def _get_prefix_items(self, layout: DecodeLayout) -> Tensor:
        if not layout.has_prefix_items:
            return self._buffers.tile_items[:0]
        item_count = self._config.get_max_prefix_items(layout.padded_row_count)
        return self._buffers.tile_items[:item_count]

    def _get_row_items(self, layout: DecodeLayout) -> Tensor:
        if self._config.is_deterministic and not layout.has_kv_splits:
            return self._buffers.row_items[: layout.padded_row_count]
        return self._buffers.row_items[: self._config.get_max_row_items(layout.padded_row_count)]

    def _view_split_outputs(
        self, layout: DecodeLayout, head_shape: HeadShape, node_count: int
    ) -> SplitKVOutputs:
        token_count = layout.padded_row_count * node_count
        max_splits = self._config.get_max_kv_splits(layout.padded_row_count * layout.node_count)
        output_shape = (token_count, max_splits, head_shape.head_count, head_shape.head_size)
        # Deterministic mode stores a row maximum and a sum in place of each log-sum-exp.
        values_per_head = 2 if self._config.is_deterministic else 1
        lse_shape = (token_count, max_splits, values_per_head * head_shape.head_count)
        return SplitKVOutputs(
            split_counts=self._buffers.split_counts[: layout.padded_row_count],
            outputs=self._buffers.split_outputs[: math.prod(output_shape)].view(output_shape),
            lse=self._buffers.split_lse[: math.prod(lse_shape)].view(lse_shape),
        )

    def _bind_metadata(self, tokens: TokenBatch, metadata: AttentionMetadata) -> AttentionFunction:
        def run_attention(queries: Tensor, kv: LayerKV, sliding_window: int, out: Tensor) -> None:
            page_table = self._page_table if kv.page_table is None else kv.page_table
            self._ops.run_paged_attention(
                queries, kv, page_table, tokens, metadata, sliding_window, out
            )

        return run_attention
