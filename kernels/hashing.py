"""The rolling hash of a token sequence, used by the sampling noise and the prefix cache.

The hash is the sum, modulo 2**64, of the hashes of the (position, token id) pairs, so appending a
token takes constant time.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_MULTIPLIER_1 = 0xBF58476D1CE4E5B9
SPLITMIX_MULTIPLIER_2 = 0x94D049BB133111EB


def compute_token_hashes(token_ids: ArrayLike, positions: ArrayLike) -> NDArray[np.int64]:
    """Return the hash of each (position, token id) pair."""
    position_bits = np.asarray(positions, np.uint64) << np.uint64(32)
    bits = position_bits + np.asarray(token_ids).astype(np.uint64)
    bits += np.uint64(SPLITMIX_INCREMENT)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(SPLITMIX_MULTIPLIER_1)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(SPLITMIX_MULTIPLIER_2)
    return (bits ^ (bits >> np.uint64(31))).view(np.int64)


def compute_prefix_hashes(token_ids: NDArray[np.int32]) -> NDArray[np.int64]:
    """Return an array whose element i is the hash of `token_ids[: i + 1]`."""
    return np.cumsum(compute_token_hashes(token_ids, np.arange(len(token_ids))))
