"""Paged attention over a list of work items."""

import torch
from torch import Tensor

from rollout.kernels.tables import (
    NO_SPLIT,
    NULL_PAGE,
    AttentionMetadata,
    LayerKV,
    SplitKVOutputs,
    TokenBatch,
)


def get_max_tile_tokens(gqa_group_size: int, is_prefill: bool) -> int:
    return 128 if is_prefill else 16


def is_self_or_ancestor(kv_index: Tensor, ancestor_mask: Tensor, key_index: Tensor) -> Tensor:
    """Return whether `key_index` is the token at `kv_index` or one of its ancestors."""
    distance = kv_index - key_index
    return (distance >= 0) & ((ancestor_mask >> distance.clamp(0, 31)) & 1).bool()


def get_work_items(metadata: AttentionMetadata) -> Tensor:
    if metadata.row_items is None:
        return metadata.tile_items
    return torch.cat([metadata.tile_items, metadata.row_items])


def run_paged_attention(
    queries: Tensor,
    kv: LayerKV,
    page_table: Tensor,
    tokens: TokenBatch,
    metadata: AttentionMetadata,
    sliding_window: int,
    out: Tensor,
) -> None:
    work_items = get_work_items(metadata)
    entry_counts = work_items[:, 1]
    split_outputs = metadata.split_outputs
    if split_outputs is not None:
        split_outputs = split_outputs._replace(outputs=split_outputs.outputs[..., : out.shape[2]])
    tokens_by_node = torch.arange(len(queries), device=work_items.device)
    tokens_by_node = tokens_by_node.view(metadata.node_count, -1)
    # Items with the same entry count are computed as one batch.
    for entry_count in set(entry_counts.tolist()) - {0}:
        items = work_items[entry_counts == entry_count]
        first_entry, _, row, kv_start, kv_end, split = items.unbind(1)
        token_indices = first_entry[:, None] + tokens_by_node[:, :entry_count].flatten()
        outputs, lse = _compute_item_attention(
            queries=queries,
            kv=kv,
            pages=page_table[row],
            tokens=tokens,
            token_indices=token_indices,
            kv_start=kv_start.clamp(min=metadata.first_kv_index),
            kv_end=kv_end,
            sliding_window=sliding_window,
        )
        is_split = split != NO_SPLIT
        if kv.sinks is not None:
            # Only a token's first item counts the sink.
            is_first = ~is_split | (split == 0)
            sinks = torch.where(is_first[:, None, None], kv.sinks.float(), -torch.inf)
            outputs = outputs * torch.sigmoid(lse - sinks).nan_to_num()[..., None]
            lse = torch.logaddexp(lse, sinks)
        out[token_indices[~is_split]] = outputs[~is_split].to(out.dtype)
        if split_outputs is not None:
            indices = (token_indices[is_split], split[is_split, None])
            split_outputs.outputs[indices] = outputs[is_split]
            split_outputs.lse[indices] = lse[is_split]
    if split_outputs is not None:
        _merge_splits(split_outputs, out)


def _compute_item_attention(
    queries: Tensor,
    kv: LayerKV,
    pages: Tensor,
    tokens: TokenBatch,
    token_indices: Tensor,
    kv_start: Tensor,
    kv_end: Tensor,
    sliding_window: int,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp for `token_indices`, [item_count, tokens_per_item]."""
    _, kv_head_count, page_size, head_size = kv.k.shape
    kv_index = tokens.kv_index[token_indices]
    kv_end = torch.minimum(kv_end, kv_index.amax(1) + 1)
    if sliding_window:  # The pages of earlier keys may have been freed.
        window_starts = tokens.position[token_indices] - sliding_window + 1
        first_keys = window_starts.where(kv_index >= 0, kv_end[:, None]).amin(1)
        kv_start = torch.maximum(kv_start, first_keys)
    max_key_count = max(int((kv_end - kv_start).max()), 1)
    key_index = kv_start[:, None] + torch.arange(max_key_count, device=kv_start.device)
    key_mask = key_index < kv_end[:, None]
    load_index = torch.where(key_mask, key_index, 0)
    page = pages.gather(1, load_index // page_size).where(key_mask, NULL_PAGE)
    offset = load_index % page_size
    keys = kv.k[page, :, offset].float()
    values = kv.v[page, :, offset].float()
    if kv.amax is not None:
        scales = kv.amax[page, :, offset] / torch.finfo(kv.k.dtype).max
        keys = keys * scales[..., :1]
        values = values * scales[..., 1:]
    # The null page may hold NaN, which a zero weight would not remove.
    values[~key_mask] = 0

    ancestor_mask = tokens.ancestor_mask[token_indices]
    attention_mask = key_mask[:, None] & is_self_or_ancestor(
        kv_index[..., None], ancestor_mask[..., None], key_index[:, None]
    )
    if sliding_window:
        attention_mask &= key_index[:, None] >= window_starts[..., None]
    # Subscripts: item, token, KV head, query head in the group, key (s), channel (d).
    grouped_queries = queries[token_indices].float().unflatten(2, (kv_head_count, -1))
    scores = torch.einsum("ithgd,ishd->ithgs", grouped_queries * head_size**-0.5, keys)
    scores.masked_fill_(~attention_mask[:, :, None, None], -torch.inf)
    lse = scores.logsumexp(-1)
    probs = (scores - lse.nan_to_num(nan=torch.nan, neginf=0)[..., None]).exp_()
    outputs = torch.einsum("ithgs,ishd->ithgd", probs, values)
    return outputs.flatten(2, 3), lse.flatten(2, 3)


def _merge_splits(split_outputs: SplitKVOutputs, out: Tensor) -> None:
    split_counts = split_outputs.split_counts
    node_count = len(out) // len(split_counts)
    for split_count in set(split_counts.tolist()) - {0, 1}:
        token_mask = split_counts.repeat(node_count) == split_count
        weights = split_outputs.lse[token_mask, :split_count].softmax(1)
        outputs = split_outputs.outputs[token_mask, :split_count]
        out[token_mask] = (outputs * weights[..., None]).sum(1).to(out.dtype)
