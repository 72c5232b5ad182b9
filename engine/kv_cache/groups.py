"""Divides the layers of a model with sliding windows into cache groups.

Each group has its own page table, and a page holds the KV of one group's layers. All groups
allocate from the same pool, so no memory is reserved for either kind of layer. Group 0 keeps the
whole context. The others, the window groups, free the pages that precede their sliding window.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from rollout.engine.resolved_config import ResolvedConfig

MAX_GROUP_COUNT = 8  # The host's work for each page of tokens grows with the group count.
# A page of a window group also has the planes that only group 0 uses, such as the draft model's,
# and the last group may have too few layers. This limits the resulting cost for a short request.
MAX_SHORT_REQUEST_BYTES_RATIO = 1.25


class LayerLocation(NamedTuple):
    group_index: int
    index_in_group: int  # Layers with the same index share their tensors, at different pages.


def locate_layers(sliding_windows: Sequence[int], group_count: int) -> list[LayerLocation]:
    """Assign each layer to one of at most `group_count` groups, in descending order of window.

    A window of 0 is full attention. All such layers are in group 0.
    """
    layer_count = len(sliding_windows)
    group_size = max(sliding_windows.count(0), math.ceil(layer_count / group_count))
    order = sorted(range(layer_count), key=lambda index: -(sliding_windows[index] or math.inf))
    locations = []
    for layer_index in range(layer_count):
        group_index, index_in_group = divmod(order.index(layer_index), group_size)
        locations.append(LayerLocation(group_index=group_index, index_in_group=index_in_group))
    return locations


def choose_cache_groups(
    config: ResolvedConfig,
    sliding_windows: Sequence[int],
    measure_page_bytes: Callable[[ResolvedConfig], int],
) -> ResolvedConfig:
    """Return `config` with the groups that minimize the KV bytes of a request of full length."""
    ungrouped_page_bytes = measure_page_bytes(config)
    best_config = config
    min_request_bytes = config.max_pages_per_row * ungrouped_page_bytes
    for group_count in range(2, MAX_GROUP_COUNT + 1):
        locations = locate_layers(sliding_windows, group_count)
        if max(locations).group_index + 1 < group_count:
            continue
        sliding_window = max(
            window
            for window, location in zip(sliding_windows, locations, strict=True)
            if location.group_index > 0
        )
        candidate = replace(config, cache_group_count=group_count, sliding_window=sliding_window)
        page_bytes = measure_page_bytes(candidate)
        if group_count * page_bytes > MAX_SHORT_REQUEST_BYTES_RATIO * ungrouped_page_bytes:
            continue
        window_page_count = (group_count - 1) * (candidate.window_column_count + 1)
        request_bytes = (config.max_pages_per_row + window_page_count) * page_bytes
        if request_bytes < min_request_bytes:
            best_config = candidate
            min_request_bytes = request_bytes
    return best_config
