"""The Triton and reference paged attention kernels match torch's attention."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.engine.attention.planner import plan_decode_attention, plan_prefill_attention
from rollout.kernels.tables import NO_SPLIT, PADDING_INDEX, AttentionMetadata
from tests.utils.kernel_inputs import TREE_ANCESTOR_MASKS, TREE_DEPTHS, make_token_batch
from tests.utils.kernels import HALF_DTYPE, TRITON_OPS, assert_close, run_kernel_and_reference
from tests.utils.paged_attention import (
    compute_expected_attention,
    get_causal_key_indices,
    make_paged_kv,
    make_prefill_inputs,
    make_split_kv_metadata,
)
from tests.utils.scheduling import CPU_LIKE_CONFIG

parametrize_shapes = pytest.mark.parametrize(
    ("dtype", "head_count", "kv_head_count", "head_size", "sliding_window"),
    [(HALF_DTYPE, 12, 2, 128, 0), (HALF_DTYPE, 15, 5, 64, 40), (torch.float32, 7, 1, 24, 0)],
)


def assert_attention_matches_torch(
    queries, kv, page_table, tokens, metadata, key_indices, sliding_window=0
):
    """Check both implementations on the tokens that are not padding."""
    expected = compute_expected_attention(queries, kv, page_table, tokens.row.tolist(), key_indices)
    is_active = tokens.kv_index != PADDING_INDEX
    for result in run_kernel_and_reference(
        "run_paged_attention",
        queries=queries,
        kv=kv,
        page_table=page_table,
        tokens=tokens,
        metadata=metadata,
        sliding_window=sliding_window,
        out=torch.full_like(queries, torch.nan),
    ):
        assert_close(result["out"][is_active], expected[is_active])


@pytest.mark.parametrize(("row_count", "max_split_count"), [(2, 20), (33, 10)])
def test_merge_of_more_splits_than_one_block_matches_torch(row_count, max_split_count):
    head_count = 7
    head_size = 80
    split_length = 16
    lengths = [split_length * max_split_count] + [20] * (row_count - 1)
    kv, page_table = make_paged_kv(lengths, 1, head_size, HALF_DTYPE)
    row_items = [
        (row, 1, row, start, start + split_length, start // split_length)
        for row, length in enumerate(lengths)
        for start in range(0, length, split_length)
    ]
    metadata = make_split_kv_metadata(
        tile_items=[],
        row_items=row_items,
        split_counts=[math.ceil(length / split_length) for length in lengths],
        head_count=head_count,
        head_size=head_size,
    )
    positions = [length - 1 for length in lengths]
    tokens = make_token_batch(range(row_count), positions)
    queries = torch.randn(row_count, head_count, head_size).to(HALF_DTYPE)
    assert_attention_matches_torch(
        queries, kv, page_table, tokens, metadata, get_causal_key_indices(positions)
    )


@parametrize_shapes
@pytest.mark.parametrize("parallel_item_count", [1, 64])
def test_cascade_decode_with_a_finished_row_matches_torch(
    dtype, head_count, kv_head_count, head_size, sliding_window, parallel_item_count
):
    lengths = [161, 175, 176, 177, 400, 33]
    rows = np.arange(len(lengths))
    prefix_ids = np.array([1, 1, 1, 1, 1, 0])
    prefix_length = 160
    kv, page_table = make_paged_kv(lengths, kv_head_count, head_size, dtype, prefix_length)
    tile_tokens = TRITON_OPS.get_max_tile_tokens(head_count // kv_head_count, is_prefill=False)
    config = replace(
        CPU_LIKE_CONFIG,
        decode_tile_tokens=min(tile_tokens, 4),
        parallel_row_item_count=parallel_item_count,
        parallel_prefix_item_count=parallel_item_count,
    )
    items = plan_decode_attention(
        rows, np.array(lengths), prefix_ids, prefix_ids * prefix_length, config
    )
    metadata = make_split_kv_metadata(
        items.prefix_items, items.row_items, items.kv_split_counts, head_count, head_size
    )
    entry_counts = metadata.tile_items[:, 1]
    assert entry_counts.max() > 1

    positions = [length - 1 for length in lengths]
    tokens = make_token_batch(rows.tolist(), positions)
    tokens.kv_index[1] = PADDING_INDEX
    queries = torch.randn(len(rows), head_count, head_size).to(dtype)
    key_indices = get_causal_key_indices(positions, sliding_window)
    assert_attention_matches_torch(
        queries, kv, page_table, tokens, metadata, key_indices, sliding_window
    )


@parametrize_shapes
def test_chunked_prefill_matches_torch(dtype, head_count, kv_head_count, head_size, sliding_window):
    chunks = [range(70), range(130, 175), range(16, 17)]
    queries, kv, page_table, tokens = make_prefill_inputs(
        chunks, head_count, kv_head_count, head_size, dtype
    )
    items = plan_prefill_attention(
        rows=np.arange(len(chunks)),
        starts=[chunk.start for chunk in chunks],
        token_counts=[len(chunk) for chunk in chunks],
        tile_tokens=TRITON_OPS.get_max_tile_tokens(head_count // kv_head_count, is_prefill=True),
    )
    metadata = AttentionMetadata(tile_items=torch.from_numpy(items))
    key_indices = get_causal_key_indices(tokens.position.tolist(), sliding_window)
    assert_attention_matches_torch(
        queries, kv, page_table, tokens, metadata, key_indices, sliding_window
    )


@pytest.mark.parametrize(("is_split", "max_block_m"), [(False, 64), (True, 64), (True, 16)])
def test_draft_tree_nodes_attend_only_to_their_ancestors(monkeypatch, is_split, max_block_m):
    monkeypatch.setattr(
        "rollout.kernels.gpu.attention.select_max_attention_block_m", lambda *_: max_block_m
    )
    # The first row's tree crosses the boundary of a block of keys.
    root_indices = [126, 90]
    node_paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
    node_count = len(node_paths)
    lengths = [root_index + node_count for root_index in root_indices]
    kv, page_table = make_paged_kv([*lengths, 1], 2, 128, HALF_DTYPE, prefix_length=64)
    nodes_and_rows = [(node, row) for node in range(node_count) for row in range(2)]
    tokens = make_token_batch(
        rows=[row for _, row in nodes_and_rows],
        positions=[root_indices[row] + TREE_DEPTHS[node] for node, row in nodes_and_rows],
        kv_indices=[root_indices[row] + node for node, row in nodes_and_rows],
        ancestor_masks=[TREE_ANCESTOR_MASKS[node] for node, _ in nodes_and_rows],
    )
    if is_split:
        tile_items = [(0, 2, 0, 0, 64, 0)]
        row_items = [(0, 1, 0, 64, 128, 1), (0, 1, 0, 128, 999, 2), (1, 1, 1, 64, 999, 1)]
        split_counts = [3, 2]
        first_kv_index = 1
    else:
        tile_items = []
        row_items = [(row, 1, row, 0, 999, NO_SPLIT) for row in range(2)]
        split_counts = [1, 1]
        first_kv_index = 0
    metadata = make_split_kv_metadata(
        tile_items, row_items, split_counts, 12, 128, node_count, first_kv_index
    )
    key_indices = [
        [*range(first_kv_index, root_indices[row])]
        + [root_indices[row] + ancestor for ancestor in node_paths[node]]
        for node, row in nodes_and_rows
    ]

    # Make two keys dominate the softmax of node 2 of row 0 if they are not masked: the key of its
    # sibling, at index 127, and the key at index 0.
    queries = torch.randn(len(nodes_and_rows), 12, 128).to(HALF_DTYPE)
    dominant_key = queries[nodes_and_rows.index((2, 0)), ::6]
    kv.k[page_table[0, 7], :, 15] = dominant_key
    kv.k[page_table[0, 0], :, 0] = dominant_key
    assert_attention_matches_torch(queries, kv, page_table, tokens, metadata, key_indices)
