"""Assigns each prompt's samples to a data-parallel replica, as late as possible.

No decision depends on `max_new_tokens`.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, islice

from rollout.engine.kv_cache.page_pool import compute_cache_keys
from rollout.engine.request import Request, Sample
from rollout.engine.scheduler.prefill_policy import HEADROOM_TOKENS, get_min_admission_count
from rollout.engine.status import EngineStatus
from rollout.executor.prefix_affinity import PrefixAffinityCache, PrefixKey, select_prefix_keys
from rollout.kernels.hashing import compute_prefix_hashes

Assignments = dict[int, list[Sample]]  # By replica.


@dataclass(slots=True, kw_only=True)
class PromptGroup:
    """The unfinished samples of one prompt and cache salt, which all run on one replica."""

    cache_key: int
    prefix_keys: list[PrefixKey]
    arrival_index: int
    # The replica that runs the group or, before it starts, the preferred replica that has its KV.
    replica: int | None
    is_started: bool = False
    queued_samples: list[Sample] = field(default_factory=list)
    unfinished_count: int = 0

    def estimate_kv_tokens(self) -> list[int]:
        """Return the KV that each queued sample needs to start. The first includes the prompt."""
        token_counts = [len(sample.logprobs) + HEADROOM_TOKENS for sample in self.queued_samples]
        if not self.is_started:
            token_counts[0] += self.queued_samples[0].request.prompt_length
        return token_counts


class Dispatcher:
    """Queues samples until a replica has the free rows and KV to start them."""

    def __init__(self, replica_count: int) -> None:
        self._groups_by_key: dict[int, PromptGroup] = {}
        self._groups_by_request: dict[int, PromptGroup] = {}
        # Groups that have not started, by preferred replica. None is the queue for any replica.
        self._queues: dict[int | None, deque[PromptGroup]] = {
            replica: deque() for replica in (None, *range(replica_count))
        }
        # Started groups that have new queued samples.
        self._extended_groups: list[PromptGroup] = []
        self._queued_count = 0
        # For each replica, the estimated KV tokens of its unfinished requests, oldest first.
        self._assigned_requests: list[dict[int, int]] = [{} for _ in range(replica_count)]
        self._last_assignment_index = [-1] * replica_count
        self._sequence_numbers = count()
        self._affinity_cache = PrefixAffinityCache()

    def add_samples(self, samples: list[Sample]) -> None:
        for _, prompt_samples in groupby(samples, _get_prompt_identity):
            new_samples = list(prompt_samples)
            group = self._get_or_create_group(new_samples[0].request, len(new_samples))
            if group.is_started and not group.queued_samples:
                self._extended_groups.append(group)
            group.queued_samples += new_samples
            group.unfinished_count += len(new_samples)
            for sample in new_samples:
                self._groups_by_request[sample.request.request_id] = group
        self._queued_count += len(samples)

    def assign_samples(self, statuses: Sequence[EngineStatus]) -> Assignments:
        """Remove and return the samples that each replica can start now."""
        assignments: Assignments = defaultdict(list)
        while self._extended_groups:
            self._assign_group(self._extended_groups.pop(0), assignments)
        if self._queued_count == 0:
            return assignments
        free_tokens = {
            replica: self._count_free_tokens(replica, status)
            for replica, status in enumerate(statuses)
            if self._count_free_rows(replica, status)
            >= _get_start_count(self._queued_count, status)
        }
        self._fill_replicas(free_tokens, statuses, assignments, allow_stealing=False)
        if not self._queues[None]:
            # A replica with nothing else to start may take groups that prefer a full replica.
            unclaimed_tokens = {
                replica: token_count
                for replica, token_count in free_tokens.items()
                if not self._queues[replica]
            }
            self._fill_replicas(unclaimed_tokens, statuses, assignments, allow_stealing=True)
        return assignments

    def finish_request(self, request_id: int) -> None:
        """Record that a replica has finished or aborted an assigned request."""
        group = self._groups_by_request[request_id]
        assert group.replica is not None
        del self._assigned_requests[group.replica][request_id]
        self._affinity_cache.record_sample(group.prefix_keys, group.replica)
        self._remove_request(request_id)

    def remove_queued_samples(self, request_ids: Collection[int] | None) -> list[Sample]:
        """Remove and return the samples of `request_ids` (None for all) that are still queued."""
        known_ids = self._groups_by_request.keys()
        target_ids = known_ids if request_ids is None else known_ids & request_ids
        groups = [self._groups_by_request[request_id] for request_id in target_ids]
        removed_samples = []
        for group in {group.cache_key: group for group in groups}.values():
            remaining_samples = []
            for sample in group.queued_samples:
                if sample.request.request_id in target_ids:
                    removed_samples.append(sample)
                else:
                    remaining_samples.append(sample)
            group.queued_samples = remaining_samples
        for sample in removed_samples:
            self._remove_request(sample.request.request_id)
        if removed_samples:
            self._queued_count -= len(removed_samples)
            self._extended_groups = _filter_nonempty(self._extended_groups)
            for replica, queue in self._queues.items():
                self._queues[replica] = deque(_filter_nonempty(queue))
        return removed_samples

    def find_replicas(self, request_ids: Collection[int] | None) -> list[int]:
        """Return the replicas that run any of `request_ids`, or any request at all for None."""
        replicas = []
        for replica, requests in enumerate(self._assigned_requests):
            if requests and (request_ids is None or not requests.keys().isdisjoint(request_ids)):
                replicas.append(replica)
        return replicas

    def reset_prefix_affinity(self) -> None:
        self._affinity_cache = PrefixAffinityCache()

    def _get_or_create_group(self, request: Request, sample_count: int) -> PromptGroup:
        key_array = compute_cache_keys(compute_prefix_hashes(request.prompt_token_ids), request)
        cache_key = int(key_array[-1])
        if cache_key not in self._groups_by_key:
            cache_keys = key_array.tolist()
            group = PromptGroup(
                cache_key=cache_key,
                prefix_keys=select_prefix_keys(cache_keys),
                arrival_index=next(self._sequence_numbers),
                replica=self._affinity_cache.pop_replica(cache_keys, sample_count),
            )
            self._groups_by_key[cache_key] = group
            self._queues[group.replica].append(group)
        return self._groups_by_key[cache_key]

    def _remove_request(self, request_id: int) -> None:
        group = self._groups_by_request.pop(request_id)
        group.unfinished_count -= 1
        if group.unfinished_count == 0:
            del self._groups_by_key[group.cache_key]

    def _fill_replicas(
        self,
        free_tokens: dict[int, int],
        statuses: Sequence[EngineStatus],
        assignments: Assignments,
        allow_stealing: bool,
    ) -> None:
        """Repeatedly assign the oldest eligible group to the least loaded of the replicas.

        `free_tokens` holds the candidate replicas and their free KV, and is updated in place.
        """
        candidates = set(free_tokens)
        while candidates:
            replica = min(candidates, key=self._get_load)
            queue = self._find_oldest_queue(replica, allow_stealing)
            status = statuses[replica]
            if queue and self._can_start(queue[0], replica, status, free_tokens[replica]):
                group = queue.popleft()
                group.replica = replica
                free_tokens[replica] -= self._assign_group(group, assignments)
            else:
                candidates.remove(replica)

    def _get_load(self, replica: int) -> tuple[int, int]:
        """Order replicas by request count, and break ties in round-robin order."""
        return len(self._assigned_requests[replica]), self._last_assignment_index[replica]

    def _find_oldest_queue(self, replica: int, allow_stealing: bool) -> deque[PromptGroup] | None:
        """Return the queue that starts with the oldest group that `replica` may take."""
        queue_keys = self._queues.keys() if allow_stealing else (replica, None)
        queues = [self._queues[key] for key in queue_keys if self._queues[key]]
        return min(queues, key=lambda queue: queue[0].arrival_index, default=None)

    def _can_start(
        self, group: PromptGroup, replica: int, status: EngineStatus, free_token_count: int
    ) -> bool:
        start_count = _get_start_count(len(group.queued_samples), status)
        if self._count_free_rows(replica, status) < start_count:
            return False
        is_idle = not self._assigned_requests[replica]
        return is_idle or sum(group.estimate_kv_tokens()[:start_count]) <= free_token_count

    def _assign_group(self, group: PromptGroup, assignments: Assignments) -> int:
        """Assign the group's queued samples to its replica, and return their estimated KV."""
        assert group.replica is not None
        token_counts = group.estimate_kv_tokens()
        samples = group.queued_samples
        group.queued_samples = []
        group.is_started = True
        assigned_requests = self._assigned_requests[group.replica]
        for sample, token_count in zip(samples, token_counts, strict=True):
            assigned_requests[sample.request.request_id] = token_count
        self._last_assignment_index[group.replica] = next(self._sequence_numbers)
        self._queued_count -= len(samples)
        assignments[group.replica] += samples
        return sum(token_counts)

    def _count_free_rows(self, replica: int, status: EngineStatus) -> int:
        return status.max_running_requests - len(self._assigned_requests[replica])

    def _count_free_tokens(self, replica: int, status: EngineStatus) -> int:
        """Return the replica's free KV tokens, minus those reserved for its assigned requests."""
        assigned_requests = self._assigned_requests[replica]
        # A replica starts its requests in order, so those that are not running yet are the newest.
        waiting_count = max(len(assigned_requests) - status.running_count, 0)
        reserved_tokens = sum(islice(reversed(assigned_requests.values()), waiting_count))
        reserved_tokens += HEADROOM_TOKENS * status.running_count
        return status.kv_token_capacity - status.kv_token_count - reserved_tokens


def _get_prompt_identity(sample: Sample) -> tuple[int, str | None]:
    """Return a key that is equal for samples with one prompt array, so it is hashed only once."""
    return id(sample.request.prompt_token_ids), sample.request.cache_salt


def _get_start_count(sample_count: int, status: EngineStatus) -> int:
    """Return how many of `sample_count` samples must fit before the scheduler admits any."""
    return min(sample_count, get_min_admission_count(status.max_running_requests))


def _filter_nonempty(groups: Iterable[PromptGroup]) -> list[PromptGroup]:
    return [group for group in groups if group.queued_samples]
