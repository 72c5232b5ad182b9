"""Checks of the attention planner's work items."""

import numpy as np

from rollout.kernels.tables import NO_SPLIT


def get_verified_kv_ranges(items, split_counts, kv_lengths, max_entry_count):
    """Assert that `items` cover the KV of each batch entry exactly once.

    Returns the list of (row, KV start, KV end) ranges that each entry reads.
    """
    ranges_by_entry = [[] for _ in kv_lengths]
    splits_by_entry = [[] for _ in kv_lengths]
    for first_entry, entry_count, row, start, end, split_index in items.tolist():
        assert 0 < entry_count <= max_entry_count
        for entry in range(first_entry, first_entry + entry_count):
            splits_by_entry[entry].append(split_index)
            clipped_end = min(end, kv_lengths[entry])
            if start < clipped_end:
                ranges_by_entry[entry].append((row, start, clipped_end))

    for split_indices, split_count in zip(splits_by_entry, split_counts, strict=True):
        expected_indices = [NO_SPLIT] if split_count == 1 else list(range(split_count))
        assert sorted(split_indices) == expected_indices
    for kv_ranges, kv_length in zip(ranges_by_entry, kv_lengths, strict=True):
        intervals = sorted((start, end) for _, start, end in kv_ranges)
        starts = [start for start, _ in intervals]
        ends = [end for _, end in intervals]
        assert [0, *ends] == [*starts, kv_length]
    return ranges_by_entry


def assert_items_fit_buffers(work_items, config, node_count=1):
    row_count = len(work_items.kv_split_counts)
    padded_row_count = config.pad_row_count(row_count, node_count)
    token_count = padded_row_count * node_count
    assert row_count <= padded_row_count <= config.max_running_requests
    assert token_count <= config.max_decode_tokens
    assert work_items.kv_split_counts.max() <= config.get_max_kv_splits(token_count)
    assert len(work_items.prefix_items) <= config.get_max_prefix_items(padded_row_count)
    assert len(work_items.row_items) <= config.get_max_row_items(padded_row_count)
    assert (work_items.row_items[:, 1] == 1).all()


def concatenate_items(work_items):
    return np.concatenate([work_items.prefix_items, work_items.row_items])
