"""The samples that have no row: preempted ones first, and then the others in order of arrival."""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import count, islice, takewhile

from rollout.engine.request import Sample


class WaitingQueue:
    """Keeps samples that can share a prefill adjacent, and removes any sample in constant time."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, tuple[int, Sample]] = OrderedDict()  # (group id, sample)
        self._group_ids = count()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def has_unstarted_samples(self) -> bool:
        if not self._entries:
            return False
        _, last_sample = next(reversed(self._entries.values()))
        return not last_sample.is_prefilled

    def get_request_ids(self) -> list[int]:
        return list(self._entries)

    def get_samples(self) -> list[Sample]:
        return [sample for _, sample in self._entries.values()]

    def append_samples(self, samples: list[Sample]) -> None:
        """Add `samples` at the back. Those that can share a prefill join the first of them."""
        for group in _group_by_prefill(samples):
            group_id = next(self._group_ids)
            for sample in group:
                self._entries[sample.request.request_id] = (group_id, sample)

    def prepend_samples(self, samples: list[Sample]) -> None:
        """Add `samples` at the front, grouped as in `append_samples`."""
        self.append_samples(samples)
        for request_id in list(islice(reversed(self._entries), len(samples))):
            self._entries.move_to_end(request_id, last=False)

    def insert_by_output_length(self, sample: Sample) -> None:
        """Add `sample` behind the preempted samples at the front that have no more output."""

        def is_ahead(other: Sample) -> bool:
            return other.is_prefilled and len(other.logprobs) <= len(sample.logprobs)

        samples_ahead = list(takewhile(is_ahead, (other for _, other in self._entries.values())))
        self.prepend_samples([sample])
        for other in reversed(samples_ahead):
            self._entries.move_to_end(other.request.request_id, last=False)

    def peek_group(self, max_count: int) -> list[Sample]:
        """Return up to `max_count` samples of the first group. The queue must not be empty."""
        entries = self._entries.values()
        first_group_id, _ = next(iter(entries))
        samples = []
        for group_id, sample in islice(entries, max_count):
            if group_id != first_group_id:
                break
            samples.append(sample)
        return samples

    def remove_sample(self, request_id: int) -> Sample | None:
        """Remove and return the sample with `request_id`, or return None if it is not waiting."""
        entry = self._entries.pop(request_id, None)
        return None if entry is None else entry[1]


def _group_by_prefill(samples: list[Sample]) -> list[list[Sample]]:
    """Group the samples whose KV and prompt logprobs are identical."""
    groups: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        request = sample.request
        options = request.output_options
        scoring_options = None if options.logprob_start_len is None else options
        key = (
            sample.token_ids.tobytes(),
            None if request.media is None else request.media.content_hashes,
            request.cache_salt,
            request.sampling_params.lora_path,
            sample.is_prefilled,
            scoring_options,
        )
        groups.setdefault(key, []).append(sample)
    return list(groups.values())
