"""A model's decode attention, over random KV and the engine's own work items."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.autotune.search import RowRange, Trial, TrialFactory, make_row_ranges
from rollout.engine.array_utils import Int32Array
from rollout.engine.attention.planner import DecodeWorkItems, plan_decode_attention
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import (
    CAUSAL_ANCESTOR_MASK,
    MAX_TREE_NODE_COUNT,
    AttentionMetadata,
    LayerKV,
    SplitKVOutputs,
    TokenBatch,
)
from rollout.kernels.tuned_configs import (
    AttentionEntry,
    AttentionShape,
    TunedEntry,
    collect_entries,
    get_dtype_name,
    pad_query_count,
)
from rollout.kernels.tuning import get_device_profile
from rollout.kernels.tuning_candidates import list_attention_candidates

ROW_COUNTS = (8, 32, 64, 128, 256, 512, 1024)
QUERY_COUNTS = (16, 32, 64)  # For each KV head and row: the GQA group size times the tree's nodes.
MAX_TOKEN_COUNT = 2048  # in a step
MAX_CONTEXT_LENGTH = 6144  # of the longest row. The shortest has a third of that.
KV_BYTES = 2 << 30


@dataclass(frozen=True, kw_only=True)
class AttentionWorkload:
    shape: AttentionShape
    gqa_group_size: int
    node_count: int
    page_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def row_ranges(self) -> list[RowRange]:
        max_row_count = MAX_TOKEN_COUNT // self.node_count
        return make_row_ranges([count for count in ROW_COUNTS if count <= max_row_count])

    def list_candidates(self, row_range: RowRange) -> list[AttentionEntry]:
        return [
            AttentionEntry(shape=self.shape, choice=choice, **row_range._asdict())
            for choice in list_attention_candidates(self.shape, get_device_profile(self.device))
        ]

    def allocate_inputs(self) -> TrialFactory:
        return _AttentionInputs(self).make_trial


class _AttentionInputs:
    def __init__(self, workload: AttentionWorkload) -> None:
        shape = workload.shape
        self._workload = workload
        self._device = workload.device
        page_shape = (shape.kv_head_count, workload.page_size, shape.head_size)
        page_count = KV_BYTES // (2 * int(np.prod(page_shape)) * workload.dtype.itemsize)
        page_count = max(page_count, ROW_COUNTS[-1])  # Each row needs a page.
        self._keys = torch.randn(page_count, *page_shape, dtype=workload.dtype, device=self._device)
        self._values = torch.randn_like(self._keys)
        self._queries = self._keys.new_empty(
            MAX_TOKEN_COUNT, shape.kv_head_count * workload.gqa_group_size, shape.head_size
        ).normal_()

    def make_trial(self, row_count: int, entry: TunedEntry | None) -> Trial:
        page_size = self._workload.page_size
        node_count = self._workload.node_count
        pages_per_row = min(len(self._keys) // row_count, -(-MAX_CONTEXT_LENGTH // page_size))
        max_length = pages_per_row * page_size
        lengths = np.linspace(max_length, max_length // 3 + node_count, row_count).astype(np.int32)
        # Like the layers of a model, the launches read different pages, so that L2 misses.
        table_count = len(self._keys) // (row_count * pages_per_row)
        pages = np.random.default_rng(0).permutation(table_count * row_count * pages_per_row)
        page_tables = self._copy_to_device(pages).view(table_count, row_count, pages_per_row)
        tokens = self._make_tokens(lengths)
        metadata = self._make_metadata(self._plan_work_items(lengths))
        kv = LayerKV(k=self._keys, v=self._values)
        queries = self._queries[: row_count * node_count]
        out = torch.full_like(queries, torch.nan)
        ops = get_ops(self._device, tuned_configs=collect_entries([] if entry is None else [entry]))

        def launch_kernels(index: int) -> None:
            page_table = page_tables[index % table_count]
            ops.run_paged_attention(queries, kv, page_table, tokens, metadata, 0, out)

        def compute_result() -> Tensor:
            launch_kernels(0)
            return out.to(torch.float32, copy=True)

        return Trial(
            row_count=row_count,
            entry=entry,
            compute_result=compute_result,
            launch_kernels=launch_kernels,
        )

    def _copy_to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self._device)

    def _make_tokens(self, lengths: Int32Array) -> TokenBatch:
        """Each row has a chain of draft tokens. Attention does not read the fields that are 0."""
        node_count = self._workload.node_count
        positions = self._copy_to_device((lengths + np.arange(-node_count, 0)[:, None]).ravel())
        zeros = torch.zeros_like(positions)
        return TokenBatch(
            token_id=zeros,
            row=self._copy_to_device(np.tile(np.arange(len(lengths)), node_count)),
            position=positions,
            kv_index=positions,
            ancestor_mask=torch.full_like(positions, CAUSAL_ANCESTOR_MASK),
            slot=zeros,
            prefix_hash=zeros.long(),
            parent=zeros,
        )

    def _plan_work_items(self, lengths: Int32Array) -> DecodeWorkItems:
        shape = self._workload.shape
        profile = get_device_profile(self._device)
        config = ResolvedConfig(
            max_running_requests=len(lengths),
            max_prefill_tokens=MAX_TOKEN_COUNT,
            max_decode_tokens=MAX_TOKEN_COUNT,
            context_length=int(lengths.max()),
            page_count=len(self._keys),
            page_size=self._workload.page_size,
            device_profile=profile,
            use_cuda_graphs=True,
            multi_step_token_budget=0,
            decode_tile_tokens=1,
            prefill_tile_tokens=1,
            parallel_row_item_count=profile.get_parallel_row_item_count(
                shape.kv_head_count, shape.head_size
            ),
            parallel_prefix_item_count=profile.get_parallel_tile_item_count(shape.kv_head_count),
        )
        return plan_decode_attention(
            rows=np.arange(len(lengths), dtype=np.int32),
            lengths=lengths,
            prefix_ids=np.zeros_like(lengths),
            prefix_lengths=np.zeros_like(lengths),
            config=config,
            node_count=self._workload.node_count,
        )

    def _make_metadata(self, work_items: DecodeWorkItems) -> AttentionMetadata:
        node_count = self._workload.node_count
        split_counts = work_items.kv_split_counts
        split_outputs = None
        if split_counts.max() > 1:
            _, head_count, head_size = self._queries.shape
            max_split_count = 1 << int(split_counts.max() - 1).bit_length()
            lse_shape = (len(split_counts) * node_count, max_split_count, head_count)
            split_outputs = SplitKVOutputs(
                split_counts=self._copy_to_device(split_counts),
                outputs=torch.full((*lse_shape, head_size), torch.nan, device=self._device),
                lse=torch.full(lse_shape, torch.nan, device=self._device),
            )
        row_items = self._copy_to_device(work_items.row_items)
        return AttentionMetadata(
            tile_items=row_items[:0],
            row_items=row_items,
            split_outputs=split_outputs,
            node_count=node_count,
        )


def list_attention_workloads(
    spec: ModelSpec, page_size: int, dtype: torch.dtype, device: torch.device
) -> list[AttentionWorkload]:
    """`spec` is one rank's shard. Latent attention and FP8 KV keep their rules."""
    if spec.latent is not None or spec.kv_dtype is not None:
        return []
    gqa_group_size = spec.head_count // spec.kv_head_count
    node_counts = {}  # By padded query count: plain decoding, or else the largest tree.
    for node_count in [*range(2, MAX_TREE_NODE_COUNT + 1), 1]:
        node_counts[pad_query_count(node_count * gqa_group_size)] = node_count
    return [
        AttentionWorkload(
            shape=AttentionShape(
                dtype=get_dtype_name(dtype),
                kv_head_count=spec.kv_head_count,
                head_size=spec.head_size,
                query_count=query_count,
            ),
            gqa_group_size=gqa_group_size,
            node_count=node_counts[query_count],
            page_size=page_size,
            dtype=dtype,
            device=device,
        )
        for query_count in QUERY_COUNTS
        if query_count in node_counts
    ]
