"""Divides the attention of one step into work items of similar cost.

A work item is a run of adjacent batch entries that attend to one KV range of one row. An entry is
a token in a prefill, and all tokens of a row in a decode step. An item has six integer fields:
first entry, entry count, row, KV start, KV end, and split index.

An entry that is in several items has several KV splits, whose results are merged afterwards. In
cascade attention, a tile of adjacent rows reads a shared prefix once, in prefix items, and each
row reads its remaining KV in row items.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollout.engine.array_utils import Int32Array, Int64Array, expand_counts
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.segments import SEGMENT_BOUNDARIES
from rollout.kernels.tables import NO_SPLIT

KV_BLOCK_SIZE = 64  # KV is split at multiples of the attention kernel's block size.
UNBOUNDED_KV_END = 1 << 30  # The kernel reads up to the row's current length.
SPLIT_LENGTH_CANDIDATE_COUNT = 48


class DecodeWorkItems(NamedTuple):
    """The attention plan of a decode batch. Items are sorted by KV length, longest first."""

    prefix_items: Int32Array
    row_items: Int32Array
    kv_split_counts: Int64Array  # For each row of the batch, the number of items that include it.


class _Tiles(NamedTuple):
    """Runs of adjacent rows that read their shared prefix together."""

    first_indices: Int64Array  # Into the batch.
    row_counts: Int64Array

    def expand_rows(self) -> tuple[Int64Array, Int64Array]:
        """Return the tile index and the batch index of each row that is in a tile."""
        tile_indices, offsets = expand_counts(self.row_counts)
        return tile_indices, self.first_indices[tile_indices] + offsets


class _KVSplits(NamedTuple):
    """The splits of several KV ranges, with one element for each split."""

    range_indices: Int64Array
    split_indices: Int64Array
    starts: Int64Array
    ends: Int64Array


def choose_cascade_page_counts(ref_counts: Int32Array, config: ResolvedConfig) -> Int32Array:
    """Return how many leading pages each row should read together with other rows.

    `ref_counts[i, j]` is the number of rows that reference page j of row i.
    """
    page_counts = np.arange(1, ref_counts.shape[1] + 1)
    saved_pages = page_counts * (1 - 1 / np.clip(ref_counts, 1, config.decode_tile_tokens))
    min_saved_tokens = config.device_profile.min_cascade_saved_tokens
    is_beneficial = saved_pages.max(1) * config.page_size >= min_saved_tokens
    return np.where(is_beneficial, saved_pages.argmax(1) + 1, 0).astype(np.int32)


def plan_prefill_attention(
    rows: ArrayLike, starts: ArrayLike, token_counts: ArrayLike, tile_tokens: int
) -> Int32Array:
    """Return the work items of consecutive prefill chunks, given one array element per chunk."""
    chunk_lengths = np.asarray(token_counts)
    chunk_indices, tile_indices = expand_counts(-(-chunk_lengths // tile_tokens))
    offsets = tile_indices * tile_tokens
    entry_counts = np.minimum(chunk_lengths[chunk_indices] - offsets, tile_tokens)
    chunk_first_entries = np.cumsum(chunk_lengths) - chunk_lengths
    kv_ends = np.asarray(starts)[chunk_indices] + offsets + entry_counts
    return _build_items(
        first_entries=chunk_first_entries[chunk_indices] + offsets,
        entry_counts=entry_counts,
        rows=np.asarray(rows)[chunk_indices],
        kv_starts=np.zeros_like(kv_ends),
        kv_ends=kv_ends,
        split_indices=np.full_like(kv_ends, NO_SPLIT),
        kv_lengths=kv_ends,
    )


def plan_decode_attention(
    rows: Int32Array,
    lengths: Int32Array,
    prefix_ids: Int32Array,
    prefix_lengths: Int32Array,
    config: ResolvedConfig,
    node_count: int = 1,
) -> DecodeWorkItems:
    """Plan a decode step in which each of `rows` has `node_count` query tokens.

    `lengths` are upper bounds of the KV lengths. Adjacent rows with the same nonzero `prefix_ids`
    share their first `prefix_lengths` tokens.
    """
    if config.is_deterministic:
        return _plan_by_segments(rows, lengths, prefix_ids, prefix_lengths, config, node_count)
    padded_row_count = config.pad_row_count(len(rows), node_count)
    token_count = padded_row_count * node_count
    max_prefix_items = config.get_max_prefix_items(padded_row_count)
    max_splits = config.get_max_kv_splits(token_count)

    # Prefix items are expensive, so they are sized to fill exactly one wave of thread blocks.
    tiles = _choose_tiles(prefix_ids, prefix_lengths, config, node_count, max_prefix_items)
    tile_lengths = prefix_lengths[tiles.first_indices]
    wave_size = max(min(config.parallel_prefix_item_count, max_prefix_items), len(tile_lengths))
    target_counts = np.minimum(_balance_split_counts(tile_lengths, wave_size), max_splits // 2)
    tile_split_counts, tile_splits = _split_at_blocks(tile_lengths, target_counts)

    tile_indices, tiled_indices = tiles.expand_rows()
    suffix_starts = np.zeros(len(rows), np.int64)
    suffix_starts[tiled_indices] = tile_lengths[tile_indices]
    prefix_split_counts = np.zeros(len(rows), np.int64)
    prefix_split_counts[tiled_indices] = tile_split_counts[tile_indices]

    suffix_lengths = lengths - suffix_starts
    items_per_token = config.parallel_row_item_count / suffix_lengths.sum()
    target_counts = np.maximum(np.rint(suffix_lengths * items_per_token).astype(np.int64), 1)
    if _is_faster_unsplit(suffix_lengths, token_count, config):
        target_counts[:] = 1
    target_counts = np.minimum(target_counts, max_splits - prefix_split_counts)
    suffix_split_counts, splits = _split_at_blocks(suffix_lengths, target_counts)

    batch_indices = splits.range_indices
    kv_split_counts = prefix_split_counts + suffix_split_counts
    split_indices = prefix_split_counts[batch_indices] + splits.split_indices
    is_last_split = splits.split_indices == suffix_split_counts[batch_indices] - 1
    kv_offsets = suffix_starts[batch_indices]
    row_items = _build_items(
        first_entries=batch_indices,
        entry_counts=np.ones_like(batch_indices),
        rows=rows[batch_indices],
        kv_starts=kv_offsets + splits.starts,
        kv_ends=np.where(is_last_split, UNBOUNDED_KV_END, kv_offsets + splits.ends),
        split_indices=np.where(kv_split_counts[batch_indices] == 1, NO_SPLIT, split_indices),
        kv_lengths=splits.ends - splits.starts,
    )
    return DecodeWorkItems(
        prefix_items=_build_prefix_items(rows, tiles, tile_splits),
        row_items=row_items,
        kv_split_counts=kv_split_counts,
    )


def _is_faster_unsplit(
    lengths: NDArray[np.integer], token_count: int, config: ResolvedConfig
) -> bool:
    """Whether the longest row outlasts the others by less time than a merge kernel takes."""
    if not config.use_cuda_graphs:
        return False
    profile = config.device_profile
    # The keys that a row reads while enough others are running to saturate the memory bandwidth.
    saturated_keys = min(
        lengths.mean(),
        profile.bandwidth_bound_item_factor * lengths.sum() / config.parallel_row_item_count,
    )
    merge_cost_keys = profile.merge_cost_keys + profile.merge_cost_keys_per_token * token_count
    return bool(lengths.max() - saturated_keys <= merge_cost_keys)


def _balance_split_counts(lengths: NDArray[np.integer], max_total: int) -> Int64Array:
    """Return split counts that sum to at most `max_total` and minimize the longest split."""
    max_block_count = lengths.max(initial=KV_BLOCK_SIZE) / KV_BLOCK_SIZE + 1
    block_counts = np.ceil(np.geomspace(1, max_block_count, SPLIT_LENGTH_CANDIDATE_COUNT))
    split_lengths = block_counts.astype(np.int64) * KV_BLOCK_SIZE
    candidates = -(-lengths // split_lengths[:, None])
    split_counts: Int64Array = candidates[np.argmax(candidates.sum(1) <= max_total)]
    return split_counts


def _split_at_blocks(
    lengths: NDArray[np.integer], max_split_counts: Int64Array
) -> tuple[Int64Array, _KVSplits]:
    """Split each range evenly at block boundaries. Return the split counts and the splits."""
    split_lengths = -(-lengths // (max_split_counts * KV_BLOCK_SIZE)) * KV_BLOCK_SIZE
    split_counts = -(-lengths // split_lengths)
    range_indices, split_indices = expand_counts(split_counts)
    strides = split_lengths[range_indices]
    starts = split_indices * strides
    return split_counts, _KVSplits(
        range_indices=range_indices,
        split_indices=split_indices,
        starts=starts,
        ends=np.minimum(starts + strides, lengths[range_indices]),
    )


def _plan_by_segments(
    rows: Int32Array,
    lengths: Int32Array,
    prefix_ids: Int32Array,
    prefix_lengths: Int32Array,
    config: ResolvedConfig,
    node_count: int,
) -> DecodeWorkItems:
    """Plan a batch-invariant decode step, which splits KV only at `SEGMENT_BOUNDARIES`.

    Segment results must be reduced from left to right. So only a row's first split may contain
    several segments (the leading segments), and every later split is exactly one segment.
    """
    padded_row_count = config.pad_row_count(len(rows), node_count)
    max_prefix_items = config.get_max_prefix_items(padded_row_count)
    max_extra_items = config.get_max_row_items(padded_row_count) - len(rows)
    max_splits = config.get_max_kv_splits(padded_row_count * node_count)
    segment_counts = np.searchsorted(SEGMENT_BOUNDARIES, lengths)
    prefix_segment_counts = np.searchsorted(SEGMENT_BOUNDARIES, prefix_lengths, "right") - 1
    min_leading_counts = np.maximum(segment_counts - max_splits + 1, 1)

    # A row joins no tile if the segments after its prefix would need too many splits or items.
    prefix_ids = np.where(min_leading_counts <= prefix_segment_counts, prefix_ids, 0)
    aligned_lengths = SEGMENT_BOUNDARIES[prefix_segment_counts]
    tiles = _choose_tiles(prefix_ids, aligned_lengths, config, node_count, max_prefix_items)
    tile_indices, tiled_indices = tiles.expand_rows()
    extra_item_counts = segment_counts - prefix_segment_counts - 1
    fits = np.bincount(tile_indices, extra_item_counts[tiled_indices]).cumsum() <= max_extra_items
    tiles = _Tiles(first_indices=tiles.first_indices[fits], row_counts=tiles.row_counts[fits])
    tiled_indices = tiled_indices[fits[tile_indices]]
    tile_indices = tile_indices[fits[tile_indices]]  # The tiles that fit are the first ones.

    tile_segment_counts = prefix_segment_counts[tiles.first_indices]
    min_tile_leading_counts = np.ones_like(tile_segment_counts)
    np.maximum.at(min_tile_leading_counts, tile_indices, min_leading_counts[tiled_indices])
    tile_leading_counts = _choose_leading_segment_counts(
        lengths=SEGMENT_BOUNDARIES[tile_segment_counts],
        min_counts=min_tile_leading_counts,
        parallel_item_count=config.parallel_prefix_item_count,
        max_extra_items=max_prefix_items - len(tile_segment_counts),
    )
    tile_splits = _split_at_segments(
        np.zeros_like(tile_segment_counts), tile_segment_counts, tile_leading_counts
    )

    first_segments = np.zeros(len(rows), np.int64)
    first_segments[tiled_indices] = tile_segment_counts[tile_indices]
    leading_counts = np.zeros(len(rows), np.int64)
    leading_counts[tiled_indices] = tile_leading_counts[tile_indices]
    is_untiled = first_segments == 0
    leading_counts[is_untiled] = _choose_leading_segment_counts(
        lengths=lengths[is_untiled],
        min_counts=min_leading_counts[is_untiled],
        parallel_item_count=config.parallel_row_item_count,
        max_extra_items=max_extra_items - extra_item_counts[tiled_indices].sum(),
    )
    splits = _split_at_segments(first_segments, segment_counts, leading_counts)

    batch_indices = splits.range_indices
    kv_split_counts = segment_counts - leading_counts + 1
    row_lengths = lengths[batch_indices]
    row_items = _build_items(
        first_entries=batch_indices,
        entry_counts=np.ones_like(batch_indices),
        rows=rows[batch_indices],
        kv_starts=splits.starts,
        kv_ends=np.where(splits.ends < row_lengths, splits.ends, UNBOUNDED_KV_END),
        split_indices=np.where(kv_split_counts[batch_indices] == 1, NO_SPLIT, splits.split_indices),
        kv_lengths=np.minimum(splits.ends, row_lengths) - splits.starts,
    )
    return DecodeWorkItems(
        prefix_items=_build_prefix_items(rows, tiles, tile_splits),
        row_items=row_items,
        kv_split_counts=kv_split_counts,
    )


def _choose_leading_segment_counts(
    lengths: NDArray[np.integer],
    min_counts: Int64Array,
    parallel_item_count: int,
    max_extra_items: int,
) -> Int64Array:
    """Return the number of segments in the first split of each range.

    The first splits are as close to an even division of the work among `parallel_item_count`
    items as possible, while all later splits total at most `max_extra_items`.
    """
    segment_counts = np.searchsorted(SEGMENT_BOUNDARIES, lengths)
    target_length = lengths.sum() / parallel_item_count
    # A range that is not much longer than the target is not split.
    min_counts = np.where(lengths < 1.5 * target_length, segment_counts, min_counts)
    target_count = np.searchsorted(SEGMENT_BOUNDARIES, target_length, "right") - 1
    counts = np.arange(target_count, segment_counts.max(initial=target_count) + 1)
    candidates = np.clip(counts[:, None], min_counts, segment_counts)
    fits = (segment_counts - candidates).sum(1) <= max_extra_items
    leading_counts: Int64Array = candidates[np.argmax(fits)]
    return leading_counts


def _split_at_segments(
    first_segments: Int64Array, segment_counts: Int64Array, leading_counts: Int64Array
) -> _KVSplits:
    """Return the splits of each range from `first_segments` on.

    `first_segments` is either zero or at least `leading_counts`.
    """
    first_splits = np.maximum(first_segments - leading_counts + 1, 0)
    range_indices, offsets = expand_counts(segment_counts - leading_counts + 1 - first_splits)
    split_indices = first_splits[range_indices] + offsets
    end_segments = leading_counts[range_indices] + split_indices
    return _KVSplits(
        range_indices=range_indices,
        split_indices=split_indices,
        starts=np.where(split_indices == 0, 0, SEGMENT_BOUNDARIES[end_segments - 1]),
        ends=SEGMENT_BOUNDARIES[end_segments],
    )


def _choose_tiles(
    prefix_ids: Int32Array,
    prefix_lengths: NDArray[np.integer],
    config: ResolvedConfig,
    node_count: int,
    max_tile_count: int,
) -> _Tiles:
    """Divide the rows of each prefix evenly into tiles, and keep those that save the most reads."""
    max_tile_rows = max(config.decode_tile_tokens // node_count, 1)
    starts_run = (prefix_ids[1:] != prefix_ids[:-1]) | (prefix_ids[1:] == 0)
    run_starts = np.flatnonzero(np.r_[True, starts_run])
    run_lengths = np.diff(np.r_[run_starts, len(prefix_ids)])
    tile_counts = -(-run_lengths // max_tile_rows)

    run_indices, tile_offsets = expand_counts(tile_counts)
    run_starts = run_starts[run_indices]
    run_lengths = run_lengths[run_indices]
    tile_counts = tile_counts[run_indices]
    first_indices = run_starts + tile_offsets * run_lengths // tile_counts
    end_indices = run_starts + (tile_offsets + 1) * run_lengths // tile_counts
    row_counts = end_indices - first_indices

    saved_tokens = (row_counts - 1) * prefix_lengths[first_indices]
    tile_count = min(max_tile_count, np.count_nonzero(saved_tokens))
    best = np.argsort(-saved_tokens, kind="stable")[:tile_count]
    return _Tiles(first_indices=first_indices[best], row_counts=row_counts[best])


def _build_prefix_items(rows: Int32Array, tiles: _Tiles, splits: _KVSplits) -> Int32Array:
    first_indices = tiles.first_indices[splits.range_indices]
    return _build_items(
        first_entries=first_indices,
        entry_counts=tiles.row_counts[splits.range_indices],
        rows=rows[first_indices],
        kv_starts=splits.starts,
        kv_ends=splits.ends,
        split_indices=splits.split_indices,
        kv_lengths=splits.ends - splits.starts,
    )


def _build_items(
    *,
    first_entries: NDArray[np.integer],
    entry_counts: NDArray[np.integer],
    rows: NDArray[np.integer],
    kv_starts: NDArray[np.integer],
    kv_ends: NDArray[np.integer],
    split_indices: NDArray[np.integer],
    kv_lengths: NDArray[np.integer],
) -> Int32Array:
    """Stack the fields into items, sorted so that those with the largest `kv_lengths` run first."""
    fields = [first_entries, entry_counts, rows, kv_starts, kv_ends, split_indices]
    items: Int32Array = np.stack(fields, axis=1)[np.argsort(-kv_lengths, kind="stable")]
    return items.astype(np.int32)
