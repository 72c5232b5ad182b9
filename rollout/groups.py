"""The samples of one prompt, and their selection in a partial rollout.

Pickles of version 0.2.0 name `rollout.groups.PartialGroup`, so that name must remain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollout.engine.request import Sample
from rollout.request_handle import SampleUpdate
from rollout.stored_group import decode_group, encode_group


@dataclass(frozen=True)
class PartialGroup:
    """A prompt's samples so far. Pass it to `rollout` in `unfinished` to continue them.

    It can be pickled, and later versions of this package can open the result.
    """

    label: Any
    samples: list[Sample]
    # Identifies the engine's weights when the group stopped, if they had a default version.
    weights_id: str | None = None

    @property
    def complete(self) -> bool:
        return all(is_sample_complete(sample) for sample in self.samples)

    def __getstate__(self) -> dict[str, Any]:
        return encode_group(self.label, self.samples, self.weights_id)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(decode_group(state))


PartialGroup.__module__ = "rollout"  # New pickles contain only the public name.


def is_sample_complete(sample: Sample) -> bool:
    """Whether a sample has stopped or failed. An aborted sample can be continued."""
    return sample.finish_reason in ("stop", "length") or sample.error is not None


class GroupCollector:
    """Writes a call's updates into its groups, and filters each group when it completes.

    Attributes:
        incomplete_samples: The samples to submit. Updates are keyed by indices into this list.
        filter_error: The exception that `should_keep` raised, which ends the filtering.
    """

    def __init__(
        self,
        groups: list[PartialGroup],
        max_kept_count: int | None,
        should_keep: Callable[[PartialGroup], bool],
    ) -> None:
        self._groups = groups
        self._max_kept_count = max_kept_count
        self._should_keep = should_keep
        self.filter_error: Exception | None = None
        self.incomplete_samples: list[Sample] = []
        self._sample_locations: list[tuple[int, int]] = []  # (group index, index in the group).
        self._incomplete_counts = [0] * len(groups)
        for group_index, group in enumerate(groups):
            for sample_index, sample in enumerate(group.samples):
                if not is_sample_complete(sample):
                    self.incomplete_samples.append(sample)
                    self._sample_locations.append((group_index, sample_index))
                    self._incomplete_counts[group_index] += 1
        self._is_kept_by_index: dict[int, bool] = {}
        self._kept_count = 0

    @property
    def should_stop(self) -> bool:
        has_enough = self._max_kept_count is not None and self._kept_count >= self._max_kept_count
        return has_enough or self.filter_error is not None

    def filter_complete_groups(self) -> None:
        """Filter the groups that were complete before the call."""
        for group_index, incomplete_count in enumerate(self._incomplete_counts):
            if incomplete_count == 0:
                self._filter_group(group_index)

    def apply_update(self, update: SampleUpdate) -> None:
        for index, sample in update.items():
            group_index, sample_index = self._sample_locations[index]
            self._groups[group_index].samples[sample_index] = sample
            if is_sample_complete(sample):
                self._incomplete_counts[group_index] -= 1
                if self._incomplete_counts[group_index] == 0:
                    self._filter_group(group_index)

    def get_kept_groups(self) -> list[PartialGroup]:
        is_kept = self._is_kept_by_index
        return [group for index, group in enumerate(self._groups) if is_kept.get(index)]

    def get_unfinished_groups(self) -> list[PartialGroup]:
        """Return the groups that were neither kept nor dropped. Some may be complete."""
        is_kept = self._is_kept_by_index
        return [group for index, group in enumerate(self._groups) if index not in is_kept]

    def _filter_group(self, group_index: int) -> None:
        if self.should_stop:
            return
        try:
            is_kept = self._should_keep(self._groups[group_index])
        except Exception as error:
            self.filter_error = error
            return
        self._is_kept_by_index[group_index] = is_kept
        if is_kept:
            self._kept_count += 1
