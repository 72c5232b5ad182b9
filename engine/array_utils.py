"""NumPy types and helpers for the host-side bookkeeping."""

import numpy as np
from numpy.typing import NDArray

Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]


def expand_counts(counts: NDArray[np.integer]) -> tuple[Int64Array, Int64Array]:
    """Enumerate the elements of consecutive segments whose lengths are `counts`.

    Returns each element's segment id and its offset within that segment. For `counts=[2, 3]`,
    these are `[0, 0, 1, 1, 1]` and `[0, 1, 0, 1, 2]`.
    """
    segment_ids = np.repeat(np.arange(len(counts)), counts)
    segment_starts = np.cumsum(counts) - counts
    return segment_ids, np.arange(len(segment_ids)) - segment_starts[segment_ids]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
