"""Remembers which replica has the KV of a finished prompt, so that its next turn can reuse it."""

from collections import OrderedDict
from typing import NamedTuple

# A chat template may end a prompt with up to this many tokens that the next turn does not repeat.
MAX_REWRITTEN_TOKENS = 8
MAX_PREFIX_COUNT = 1 << 16
MAX_SAMPLES_PER_PREFIX = 1024


class PrefixKey(NamedTuple):
    """A prefix that later prompts of at least `min_prompt_length` tokens can match."""

    cache_key: int
    min_prompt_length: int


class _AffinityEntry(NamedTuple):
    min_prompt_length: int
    replicas: list[int]  # One for each finished sample that no later sample has matched yet.


def select_prefix_keys(cache_keys: list[int]) -> list[PrefixKey]:
    """Return the keys to record for a prompt, given the cache key of each of its prefixes."""
    prompt_length = len(cache_keys)
    prefix_keys = [PrefixKey(cache_key=cache_keys[-1], min_prompt_length=prompt_length)]
    if prompt_length > 2 * MAX_REWRITTEN_TOKENS:
        # Only a longer prompt can be the next turn. One of equal length merely starts alike.
        shortened_key = PrefixKey(
            cache_key=cache_keys[-1 - MAX_REWRITTEN_TOKENS], min_prompt_length=prompt_length + 1
        )
        prefix_keys.append(shortened_key)
    return prefix_keys


class PrefixAffinityCache:
    """An LRU map from prefixes to the replicas on which samples with that prefix finished.

    Each finished sample directs only one later sample to its replica, so that a common system
    prompt does not send all requests to one replica.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[int, _AffinityEntry] = OrderedDict()  # By cache key.

    def record_sample(self, prefix_keys: list[PrefixKey], replica: int) -> None:
        """Record that a sample with these prefixes finished on `replica`."""
        for cache_key, min_prompt_length in prefix_keys:
            previous_entry = self._entries.pop(cache_key, None)
            replicas = [] if previous_entry is None else previous_entry.replicas
            replicas.append(replica)
            del replicas[:-MAX_SAMPLES_PER_PREFIX]
            self._entries[cache_key] = _AffinityEntry(
                min_prompt_length=min_prompt_length, replicas=replicas
            )
        while len(self._entries) > MAX_PREFIX_COUNT:
            self._entries.popitem(last=False)

    def pop_replica(self, cache_keys: list[int], sample_count: int) -> int | None:
        """Return the replica of the longest recorded prompt that this one repeats or extends.

        `cache_keys` has one key for each prefix of the prompt. Uses up `sample_count` records.
        """
        for cache_key in filter(self._entries.__contains__, reversed(cache_keys)):
            min_prompt_length, replicas = self._entries[cache_key]
            if replicas and len(cache_keys) >= min_prompt_length:
                replica = replicas[-1]
                del replicas[-sample_count:]
                return replica
        return None
