"""A sample's sampling masks, as callers see them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np

from rollout.engine.request import TokenIds


class SamplingMasks(Sequence[TokenIds]):
    """For each output token, an int32 array of the ids that it was sampled from, ascending.

    A large mask is stored as a bitmap, up to 32 times smaller, and is expanded on each access.
    """

    def __init__(self, stored_masks: list[np.ndarray]) -> None:
        self._stored_masks = stored_masks

    def __len__(self) -> int:
        return len(self._stored_masks)

    def __iter__(self) -> Iterator[TokenIds]:
        return map(_expand_mask, self._stored_masks)

    @overload
    def __getitem__(self, index: int) -> TokenIds: ...

    @overload
    def __getitem__(self, index: slice) -> list[TokenIds]: ...

    def __getitem__(self, index: int | slice) -> TokenIds | list[TokenIds]:
        if isinstance(index, slice):
            return [_expand_mask(mask) for mask in self._stored_masks[index]]
        return _expand_mask(self._stored_masks[index])

    def __eq__(self, other: object) -> bool:
        """Compare the ids with those of any sequence of arrays or lists."""
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(map(np.array_equal, self, other))

    def __add__(self, other: Iterable[TokenIds]) -> list[TokenIds]:
        return [*self, *other]

    def __radd__(self, other: Iterable[TokenIds]) -> list[TokenIds]:
        return [*other, *self]

    def tolist(self) -> list[list[int]]:
        """Return nested lists, like an array's method of this name, for example for JSON."""
        return [mask.tolist() for mask in self]

    def __repr__(self) -> str:
        return f"SamplingMasks(<{len(self)} tokens>)"


def get_max_id_count(stored_mask: np.ndarray) -> int:
    """Return an upper bound on the length of a `TokenLogprobs.sampling_mask`, once expanded."""
    return 8 * len(stored_mask) if _is_bitmap(stored_mask) else len(stored_mask)


def _is_bitmap(stored_mask: np.ndarray) -> bool:
    return stored_mask.itemsize == 1


def _expand_mask(stored_mask: np.ndarray) -> TokenIds:
    if not _is_bitmap(stored_mask):
        return stored_mask
    is_kept = np.unpackbits(stored_mask, bitorder="little").view(bool)
    return np.flatnonzero(is_kept).astype(np.int32)
