"""Inputs and expected outputs for tests of attention kernels."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

from rollout.kernels.tables import WORK_ITEM_FIELD_COUNT, AttentionMetadata, LayerKV, SplitKVOutputs
from tests.utils.kernel_inputs import PAGE_SIZE, make_nan_tensor, make_token_batch

MAX_SPLIT_COUNT = 32


def make_paged_kv(lengths, kv_head_count, head_size, dtype, prefix_length=0):
    """Return random KV in shuffled pages, and the page table. Unwritten slots are NaN.

    All rows except the last share their first `prefix_length` tokens.
    """
    pages_per_row = math.ceil(max(lengths) / PAGE_SIZE)
    page_count = len(lengths) * pages_per_row
    page_table = (torch.randperm(page_count) + 1).int().view(len(lengths), pages_per_row)
    prefix_page_count = prefix_length // PAGE_SIZE
    page_table[:-1, :prefix_page_count] = page_table[0, :prefix_page_count].clone()
    k, v = make_nan_tensor(2, page_count + 1, kv_head_count, PAGE_SIZE, head_size, dtype=dtype)
    for row, length in enumerate(lengths):
        indices = torch.arange(length)
        pages = page_table[row, indices // PAGE_SIZE]
        for cache in (k, v):
            values = torch.randn(length, kv_head_count, head_size)
            cache[pages, :, indices % PAGE_SIZE] = values.to(dtype)
    return LayerKV(k=k, v=v), page_table


def make_prefill_inputs(chunks, head_count, kv_head_count, head_size, dtype):
    """Return queries, KV, page table and tokens. Row i prefills the positions `chunks[i]`."""
    lengths = [chunk.stop for chunk in chunks]
    kv, page_table = make_paged_kv(lengths, kv_head_count, head_size, dtype)
    tokens = make_token_batch(
        rows=[row for row, chunk in enumerate(chunks) for _ in chunk],
        positions=[position for chunk in chunks for position in chunk],
    )
    queries = torch.randn(len(tokens.row), head_count, head_size).to(dtype)
    return queries, kv, page_table, tokens


def make_split_kv_metadata(
    tile_items, row_items, split_counts, head_count, head_size, node_count=1, first_kv_index=0
):
    """Return metadata with buffers for a merge. Each list of items gets an unused item."""
    token_count = len(split_counts) * node_count
    return AttentionMetadata(
        tile_items=_append_unused_item(tile_items),
        row_items=_append_unused_item(row_items),
        split_outputs=SplitKVOutputs(
            split_counts=torch.as_tensor(split_counts).int(),
            outputs=make_nan_tensor(token_count, MAX_SPLIT_COUNT, head_count, head_size),
            lse=make_nan_tensor(token_count, MAX_SPLIT_COUNT, head_count),
        ),
        node_count=node_count,
        first_kv_index=first_kv_index,
    )


def get_causal_key_indices(positions, sliding_window=0):
    """Return the range of keys that a token at each of `positions` attends to."""
    return [
        range(max(position + 1 - sliding_window, 0) if sliding_window else 0, position + 1)
        for position in positions
    ]


def compute_expected_attention(queries, kv, page_table, rows, key_indices):
    """Run torch's attention for each token, over its `key_indices` in its row."""
    outputs = []
    for query, row, indices in zip(queries, rows, map(torch.tensor, key_indices), strict=True):
        pages = page_table[row, indices // PAGE_SIZE]
        k = kv.k[pages, :, indices % PAGE_SIZE].float().transpose(0, 1)
        v = kv.v[pages, :, indices % PAGE_SIZE].float().transpose(0, 1)
        outputs.append(scaled_dot_product_attention(query[:, None].float(), k, v, enable_gqa=True))
    return torch.stack(outputs)[:, :, 0].to(queries.dtype)


def _append_unused_item(items):
    items = torch.as_tensor(items, dtype=torch.int32).view(-1, WORK_ITEM_FIELD_COUNT)
    return torch.cat([items, items.new_zeros(1, WORK_ITEM_FIELD_COUNT)])
