"""Which replica receives a prompt's samples, and when."""

import itertools

import numpy as np
import pytest

from rollout.engine.request import OutputOptions, Request, Sample, SamplingParams
from rollout.engine.status import EngineStatus
from rollout.executor.dispatcher import Dispatcher
from tests.utils.models import make_random_prompts


class FakeReplicas:
    """A dispatcher, with replicas that only record the requests assigned to them."""

    def __init__(self, replica_count=2, max_running_requests=8, kv_token_capacity=1 << 20):
        self.dispatcher = Dispatcher(replica_count)
        # For each replica, the prompt of each unfinished request, by request id.
        self.assigned_prompts = [{} for _ in range(replica_count)]
        self._max_running_requests = max_running_requests
        self._kv_token_capacity = kv_token_capacity
        self._request_ids = itertools.count()

    def submit_prompt(self, prompt, sample_count=1, max_length=10, cache_salt=None):
        """Return the ids of the new requests."""
        token_ids = np.array(prompt, np.int32)
        requests = [
            Request(
                request_id=next(self._request_ids),
                prompt_token_ids=token_ids,
                sampling_params=SamplingParams(),
                output_options=OutputOptions(),
                seed=0,
                max_length=max_length,
                stop_token_ids=(),
                cache_salt=cache_salt,
            )
            for _ in range(sample_count)
        ]
        samples = [Sample(request=request, token_ids=token_ids) for request in requests]
        self.dispatcher.add_samples(samples)
        self.dispatch_requests()
        return [request.request_id for request in requests]

    def dispatch_requests(self):
        statuses = [self._make_status(prompts) for prompts in self.assigned_prompts]
        for replica, samples in self.dispatcher.assign_samples(statuses).items():
            for sample in samples:
                request_id = sample.request.request_id
                assert self._find_replica(request_id) is None
                self.assigned_prompts[replica][request_id] = tuple(sample.token_ids.tolist())

    def finish_requests(self, request_ids):
        for request_id in request_ids:
            del self.assigned_prompts[self._find_replica(request_id)][request_id]
            self.dispatcher.finish_request(request_id)
        self.dispatch_requests()

    def get_replica(self, request_ids):
        """Return the one replica that has all of `request_ids`, or None if all are queued."""
        [replica] = {self._find_replica(request_id) for request_id in request_ids}
        return replica

    def get_request_counts(self):
        return [len(prompts) for prompts in self.assigned_prompts]

    def get_assigned_ids(self):
        return list(itertools.chain(*self.assigned_prompts))

    def _find_replica(self, request_id):
        for replica, prompts in enumerate(self.assigned_prompts):
            if request_id in prompts:
                return replica
        return None

    def _make_status(self, prompts):
        return EngineStatus(
            context_length=1 << 20,
            max_running_requests=self._max_running_requests,
            running_count=min(len(prompts), self._max_running_requests),
            kv_token_count=sum(len(prompt) for prompt in set(prompts.values())),
            kv_token_capacity=self._kv_token_capacity,
            device_seconds={},
            weight_version="0",
            has_default_version=True,
            repeated_update_count=0,
            update_call_count=0,
            is_update_open=False,
            blocked_reason=None,
            is_runnable=bool(prompts),
            is_ready=True,
        )


def test_prompts_are_spread_and_later_samples_join_their_prompt_on_a_full_replica():
    replicas = FakeReplicas(max_running_requests=4)
    first_prompt, second_prompt = make_random_prompts(30, 30)
    first_ids = replicas.submit_prompt(first_prompt, sample_count=4)
    second_ids = replicas.submit_prompt(second_prompt)
    first_ids += replicas.submit_prompt(first_prompt)
    second_ids += replicas.submit_prompt(second_prompt)
    assert replicas.get_replica(first_ids) != replicas.get_replica(second_ids)


def test_prompt_has_affinity_only_to_the_replica_with_the_same_cache_salt():
    replicas = FakeReplicas()
    [prompt] = make_random_prompts(30)
    first_ids = replicas.submit_prompt(prompt, cache_salt="a")
    second_ids = replicas.submit_prompt(prompt, cache_salt="b")
    assert [replicas.get_replica(first_ids), replicas.get_replica(second_ids)] == [0, 1]
    replicas.finish_requests(first_ids + second_ids)
    assert replicas.get_replica(replicas.submit_prompt([*prompt, 1], cache_salt="b")) == 1
    assert replicas.get_replica(replicas.submit_prompt([*prompt, 1], cache_salt="a")) == 0


@pytest.mark.parametrize("limits", [{"max_running_requests": 2}, {"kv_token_capacity": 1500}])
def test_queued_groups_go_in_order_to_the_first_replica_with_capacity(limits):
    replicas = FakeReplicas(**limits)
    groups = [
        replicas.submit_prompt(prompt, sample_count=2, max_length=index)
        for index, prompt in enumerate(make_random_prompts(*[1000] * 6))
    ]
    assert [replicas.get_replica(group) for group in groups] == [0, 1, None, None, None, None]
    for running_group, next_group in itertools.pairwise(groups[1:]):
        assert replicas.get_replica(next_group) is None
        replicas.finish_requests(running_group)
        assert replicas.get_replica(next_group) == 1


@pytest.mark.parametrize("rewritten_token_count", [0, 4])
def test_later_turns_return_to_their_replica_despite_a_common_system_prompt(rewritten_token_count):
    replicas = FakeReplicas(replica_count=4, max_running_requests=64)
    system_prompt, *questions = make_random_prompts(500, *[20] * 12)
    chats = [system_prompt + question for question in questions]
    replicas_by_turn = []
    for turn in range(4):
        chat_order = np.random.default_rng(turn).permutation(len(chats)).tolist()
        request_ids = {index: replicas.submit_prompt(chats[index]) for index in chat_order}
        replicas_by_turn.append(
            [replicas.get_replica(request_ids[index]) for index in range(len(chats))]
        )
        assert replicas_by_turn[turn] == replicas_by_turn[0]
        assert replicas.get_request_counts() == [3] * 4
        replicas.finish_requests(itertools.chain(*request_ids.values()))
        [new_tokens] = make_random_prompts(30, seed=turn + 1)
        chats = [chat[: len(chat) - rewritten_token_count] + new_tokens for chat in chats]


def test_system_prompt_sent_alone_does_not_send_all_later_prompts_to_its_replica():
    replicas = FakeReplicas(max_running_requests=64)
    [system_prompt] = make_random_prompts(500)
    replicas.finish_requests(replicas.submit_prompt(system_prompt))
    for token_id in range(20):
        replicas.submit_prompt([*system_prompt, token_id])
    assert replicas.get_request_counts() == [10, 10]


def test_turn_whose_replica_is_full_moves_only_to_a_replica_without_other_work():
    replicas = FakeReplicas(max_running_requests=1)
    chat, *other_prompts = make_random_prompts(*[40] * 5)
    first_turn_ids = replicas.submit_prompt(chat)
    replicas.finish_requests(first_turn_ids + replicas.submit_prompt(other_prompts[0]))
    long_ids = replicas.submit_prompt(other_prompts[1])
    short_ids = replicas.submit_prompt(other_prompts[2])
    second_turn_ids = replicas.submit_prompt([*chat, 1])
    new_prompt_ids = replicas.submit_prompt(other_prompts[3])
    replicas.finish_requests(short_ids)
    assert replicas.get_replica(long_ids) == 0
    assert replicas.get_replica(second_turn_ids) is None
    assert replicas.get_replica(new_prompt_ids) == 1
    replicas.finish_requests(new_prompt_ids)
    assert replicas.get_replica(second_turn_ids) == 1


@pytest.mark.parametrize("seed", range(10))
def test_random_operations_assign_or_remove_each_sample_once_and_leave_no_replica_idle(seed):
    rng = np.random.default_rng(seed)
    replicas = FakeReplicas(replica_count=3, max_running_requests=32, kv_token_capacity=2000)
    texts = make_random_prompts(*[900] * 6)
    unfinished_ids = set()
    for _ in range(300):
        assigned_ids = replicas.get_assigned_ids()
        operation = rng.random()
        if operation < 0.5:
            prompt = texts[rng.integers(6)][: 100 * rng.integers(1, 10)]
            unfinished_ids.update(replicas.submit_prompt(prompt, rng.choice([1, 4, 40])))
        elif operation < 0.9:
            finished_ids = [request_id for request_id in assigned_ids if rng.random() < 0.6]
            replicas.finish_requests(finished_ids)
            unfinished_ids.difference_update(finished_ids)
        else:
            aborted_ids = [request_id for request_id in unfinished_ids if rng.random() < 0.5]
            removed_samples = replicas.dispatcher.remove_queued_samples(aborted_ids)
            removed_ids = [sample.request.request_id for sample in removed_samples]
            assert sorted(removed_ids) == sorted(set(aborted_ids).difference(assigned_ids))
            unfinished_ids.difference_update(removed_ids)
            replicas.dispatch_requests()

        prompt_sets = [set(prompts.values()) for prompts in replicas.assigned_prompts]
        assert sum(map(len, prompt_sets)) == len(set().union(*prompt_sets)), "a group was split"
        request_counts = replicas.get_request_counts()
        assert all(request_counts) or sum(request_counts) == len(unfinished_ids)

    while assigned_ids := replicas.get_assigned_ids():
        replicas.finish_requests(assigned_ids)
        unfinished_ids.difference_update(assigned_ids)
    assert not unfinished_ids
    assert not replicas.dispatcher.remove_queued_samples(None)
