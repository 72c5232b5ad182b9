"""The string ids by which results are identified and `abort_request` selects samples."""

import secrets
from collections import Counter
from collections.abc import Sequence
from functools import cached_property


class SampleNames:
    """The names of one call's samples.

    A sample's id is its prompt's `rid` if that identifies one sample, and otherwise
    `{prefix}_{prompt index}_{sample index}`. The prefix is the `rid`, or random if there is none.
    """

    def __init__(self, rids: Sequence[str | None], sample_counts: Sequence[int]) -> None:
        default_prefix = secrets.token_hex(16)
        rid_counts = Counter(rids)
        self.sample_ids: list[str] = []
        self.prefixes: set[str] = set()
        self._sample_rids: list[str | None] = []
        for prompt_index, (rid, sample_count) in enumerate(zip(rids, sample_counts, strict=True)):
            prefix = default_prefix if rid is None else str(rid)
            self.prefixes.add(prefix)
            self._sample_rids += [rid] * sample_count
            if rid is not None and sample_count == 1 and rid_counts[rid] == 1:
                self.sample_ids.append(rid)
            else:
                self.sample_ids += [
                    f"{prefix}_{prompt_index}_{index}" for index in range(sample_count)
                ]

    def find_indices(self, name: str) -> list[int]:
        """Return the indices of the samples whose id or `rid` is `name`."""
        return self._indices_by_name.get(name, [])

    @cached_property
    def _indices_by_name(self) -> dict[str | None, list[int]]:
        indices_by_name: dict[str | None, list[int]] = {}
        for index, names in enumerate(zip(self.sample_ids, self._sample_rids, strict=True)):
            for name in set(names):
                indices_by_name.setdefault(name, []).append(index)
        return indices_by_name


def get_possible_prefixes(name: str) -> set[str]:
    """Return the `SampleNames.prefixes` entries under which a sample can have this id or `rid`."""
    return {name, name.rsplit("_", 2)[0]}
