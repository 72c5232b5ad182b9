"""The executor for data-parallel replicas in worker processes, which step independently."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any, assert_never

from msgspec import structs

from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.request import Sample
from rollout.engine.status import EngineStatus
from rollout.executor.base import Result
from rollout.executor.commands import Command
from rollout.executor.dispatcher import Dispatcher
from rollout.executor.fan_out import FanOut
from rollout.executor.multiproc import MultiprocExecutor
from rollout.executor.rpc import RpcResponse, SubmitSamples

# Short, so that a request for an idle replica does not wait for a long step of another replica.
STEP_WAIT_SECONDS = 0.005


class DataParallelExecutor(MultiprocExecutor):
    """Dispatches requests to replicas.

    The cores agree among themselves, through their world group, on whether a resume or a weight
    update has succeeded on all replicas.

    Attributes:
        generated_token_counts: The output tokens of each replica's completed samples.
    """

    def __init__(self, config: EngineConfig, model_info: ModelInfo) -> None:
        self._dispatcher = Dispatcher(config.replica_count)
        self.generated_token_counts = [0] * config.replica_count
        # The first replicas have their first rank on node 0.
        self._local_replica_count = math.ceil(len(config.local_ranks) / config.tp_size)
        super().__init__(config, model_info)

    @property
    def replica_statuses(self) -> list[EngineStatus]:
        return [self._statuses[replica] for replica in self._replicas]

    def get_status(self) -> EngineStatus:
        """Combine the replicas' statuses. The state of the weights is the same on all of them."""
        statuses = self.replica_statuses
        blocked_reason = self._get_blocked_reason()
        has_work = bool(self._unfinished_requests) or any(status.is_runnable for status in statuses)
        has_failed = self.worker_pool.failure_reason is not None
        return structs.replace(
            statuses[0],
            context_length=min(status.context_length for status in statuses),
            max_running_requests=sum(status.max_running_requests for status in statuses),
            running_count=sum(status.running_count for status in statuses),
            kv_token_count=sum(status.kv_token_count for status in statuses),
            kv_token_capacity=sum(status.kv_token_capacity for status in statuses),
            device_seconds={
                phase: fmean([status.device_seconds[phase] for status in statuses])
                for phase in statuses[0].device_seconds
            },
            blocked_reason=blocked_reason,
            is_runnable=has_work and blocked_reason is None and not has_failed,
            is_ready=all(status.is_ready for status in statuses),
        )

    def execute_command(self, command: Command[Result]) -> Result:
        result = super().execute_command(command)
        if not any(status.is_ready for status in self.replica_statuses):
            self._dispatcher.reset_prefix_affinity()  # Every replica has flushed its prefix cache.
        return result

    def submit_samples(self, samples: list[Sample]) -> None:
        self._commit_pending_update()
        self._add_requests(samples)
        self._dispatcher.add_samples(samples)
        self._dispatch_requests()

    def step(self) -> None:
        self._commit_pending_update()  # Requests may have been queued while the update was open.
        self._dispatch_requests()
        self._receive_available_replies(STEP_WAIT_SECONDS)
        self._dispatch_requests()

    def _fan_out_command(self, command: Command[Any]) -> dict[int, RpcResponse]:
        aborted_ids = command.get_aborted_request_ids()
        self._abort_queued_requests(aborted_ids)
        token_counts = self.generated_token_counts
        match command.fan_out:
            case FanOut.ALL:
                return self._call_workers(command, self._replicas)
            case FanOut.REQUEST_OWNERS:
                return self._call_workers(command, self._dispatcher.find_replicas(aborted_ids))
            case FanOut.MOST_TOKENS:
                max_token_count = max(token_counts[: self._local_replica_count])
                return self._call_workers(command, [token_counts.index(max_token_count)])
            case FanOut.ALL_IGNORING_UNUSED:
                responses = self._call_workers(command, self._replicas)
                used_responses = {
                    rank: response
                    for rank, response in responses.items()
                    if token_counts[rank // self._tp_size] > 0
                }
                return used_responses or responses
            case _:
                assert_never(command.fan_out)

    def _commit_pending_update(self) -> None:
        """Commit on all replicas, including those that receive no samples, so versions agree."""
        if not all(status.is_ready or status.blocked_reason for status in self.replica_statuses):
            self.execute_command(SubmitSamples(groups=[]))

    def _get_blocked_reason(self) -> str | None:
        for status in self.replica_statuses:
            if status.blocked_reason is not None:
                return status.blocked_reason
        return None

    def _dispatch_requests(self) -> None:
        if self._get_blocked_reason() is not None:
            return
        for replica, samples in self._dispatcher.assign_samples(self.replica_statuses).items():
            command = SubmitSamples.from_samples(samples)
            self.worker_pool.send_command(command, [replica], is_awaited=False)

    def _abort_queued_requests(self, request_ids: list[int] | None) -> None:
        """Finish those of `request_ids` (None for all) that no replica has received yet."""
        weight_version = self._statuses[0].weight_version
        for sample in self._dispatcher.remove_queued_samples(request_ids):
            del self._unfinished_requests[sample.request.request_id]
            aborted_sample = replace(sample, finish_reason="abort", weight_version=weight_version)
            self._outputs.append(aborted_sample)

    def _finish_request(self, sample: Sample, replica: int) -> None:
        super()._finish_request(sample, replica)
        self._dispatcher.finish_request(sample.request.request_id)
        if sample.finish_reason != "abort":
            self.generated_token_counts[replica] += len(sample.logprobs)

    def _clear_requests(self) -> None:
        super()._clear_requests()
        self._dispatcher = Dispatcher(len(self._replicas))
