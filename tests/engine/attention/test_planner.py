"""The work items that the attention planner produces for decode steps."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from rollout.engine.attention.planner import plan_decode_attention
from rollout.kernels.segments import SEGMENT_BOUNDARIES
from tests.utils.scheduling import CPU_LIKE_CONFIG, GPU_LIKE_CONFIG
from tests.utils.work_items import (
    assert_items_fit_buffers,
    concatenate_items,
    get_verified_kv_ranges,
)


@pytest.fixture(params=[CPU_LIKE_CONFIG, GPU_LIKE_CONFIG], ids=["cpu-like", "gpu-like"])
def config(request):
    return request.param


def get_verified_decode_ranges(work_items, lengths, config, node_count):
    assert_items_fit_buffers(work_items, config, node_count)
    return get_verified_kv_ranges(
        concatenate_items(work_items),
        work_items.kv_split_counts,
        lengths.tolist(),
        config.decode_tile_tokens,
    )


@pytest.mark.parametrize("seed", range(12))
def test_items_of_large_batches_fit_buffers_and_cover_kv_once(config, seed):
    rng = np.random.default_rng(seed)
    tile_tokens = [2, 3, config.decode_tile_tokens][seed % 3]
    config = replace(config, max_running_requests=1024, decode_tile_tokens=tile_tokens)
    node_counts = itertools.cycle([[1], [1], [4, 16], [2, 7]][seed % 4])
    for row_count in (1, 2, 16, 17, 64, 256, 257, 1024):
        node_count = next(node_counts)
        group_sizes = rng.choice(rng.choice([1, 2, 3, 11, 64], 2), row_count)
        group_ids = np.repeat(np.arange(row_count), group_sizes)[:row_count]
        prefix_length_choices = rng.choice([0, 80, 128, 1040, 30_000], 2)
        prefix_lengths = rng.choice(prefix_length_choices, row_count)[group_ids]
        lengths = prefix_lengths + rng.integers(1, rng.choice([2, 200, 30_000]), row_count)
        rows = rng.permutation(row_count)
        work_items = plan_decode_attention(
            rows=rows.astype(np.int32),
            lengths=lengths.astype(np.int32),
            prefix_ids=np.where(prefix_lengths > 0, group_ids + 1, 0).astype(np.int32),
            prefix_lengths=prefix_lengths.astype(np.int32),
            config=config,
            node_count=node_count,
        )

        index_by_row = np.argsort(rows)
        ranges_by_index = get_verified_decode_ranges(work_items, lengths, config, node_count)
        for index, kv_ranges in enumerate(ranges_by_index):
            for source_row, _, end in kv_ranges:
                if source_row != rows[index]:
                    assert group_ids[index_by_row[source_row]] == group_ids[index]
                    assert end <= prefix_lengths[index]


@pytest.mark.parametrize(
    ("lengths", "expects_split"),
    [([600] * 128, False), ([600] * 127 + [3000], True), ([600] * 16, True)],
    ids=["many-equal-rows", "one-long-row", "few-rows"],
)
def test_kv_is_split_only_if_rows_are_few_or_unbalanced(config, lengths, expects_split):
    config = replace(
        config,
        max_running_requests=128,
        max_decode_tokens=128,
        use_cuda_graphs=True,
        parallel_row_item_count=198,
    )
    rows = np.arange(len(lengths), dtype=np.int32)
    no_prefixes = np.zeros_like(rows)
    work_items = plan_decode_attention(rows, np.array(lengths), no_prefixes, no_prefixes, config)
    assert (work_items.kv_split_counts.max() > 1) == expects_split


def assert_splits_follow_segments(items, lengths):
    """Assert that each split but a row's first is one segment, and that they are in order."""
    index_offsets = {}
    items = items[np.argsort(items[:, 3])]
    for first_entry, entry_count, _, start, end, split_index in items.tolist():
        segment = np.searchsorted(SEGMENT_BOUNDARIES, start)
        assert SEGMENT_BOUNDARIES[segment] == start
        assert (start == 0) == (split_index <= 0)
        if start == 0:
            continue
        for entry in range(first_entry, first_entry + entry_count):
            assert min(end, lengths[entry]) <= SEGMENT_BOUNDARIES[segment + 1]
            assert index_offsets.setdefault(entry, segment - split_index) == segment - split_index


@pytest.mark.parametrize(
    "config",
    [CPU_LIKE_CONFIG, GPU_LIKE_CONFIG, replace(GPU_LIKE_CONFIG, parallel_row_item_count=30)],
    ids=["cpu", "gpu", "small-gpu"],
)
def test_deterministic_items_fit_buffers_and_split_at_segment_boundaries(config):
    config = replace(config, is_deterministic=True, max_running_requests=1024)
    rng = np.random.default_rng(0)
    prefix_item_count = 0
    for _ in range(60):
        row_count = int(rng.choice([1, 7, 60, 400]))
        node_count = int(rng.choice([1, 4]))
        max_length = int(rng.choice([200, 3000, 100_000]))
        prefix_ids = np.sort(rng.integers(row_count // 8 + 2, size=row_count))
        length_by_prefix_id = rng.integers(max_length // 16, size=prefix_ids.max() + 1) * 16
        prefix_lengths = np.where(prefix_ids > 0, length_by_prefix_id[prefix_ids], 0)
        lengths = prefix_lengths + rng.integers(1, rng.choice([50, max_length]), size=row_count)
        work_items = plan_decode_attention(
            np.arange(row_count), lengths, prefix_ids, prefix_lengths, config, node_count
        )
        get_verified_decode_ranges(work_items, lengths, config, node_count)
        assert_splits_follow_segments(concatenate_items(work_items), lengths)
        prefix_item_count += len(work_items.prefix_items)
    assert prefix_item_count > 0
