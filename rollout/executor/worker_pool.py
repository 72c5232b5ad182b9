"""Exchanges messages with the workers of all nodes, and detects their failure."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
import zmq

from rollout.engine.config import EngineConfig
from rollout.engine.distributed.errors import RankError
from rollout.executor.commands import Command
from rollout.executor.interrupts import defer_interrupts
from rollout.executor.local_workers import LocalWorkers, get_store_path
from rollout.executor.remote_nodes import RemoteNodes
from rollout.executor.rpc import RpcResponse, StepReport, WorkerReply
from rollout.executor.serialization import decode_message, encode_message
from rollout.weight_sync.process_groups import LOOPBACK_ADDRESS

HEALTH_CHECK_INTERVAL_SECONDS = 0.1
# A longer gap between two health checks means that the parent was not receiving, so the excess
# does not count toward the workers' timeout.
MAX_HEALTH_CHECK_GAP_SECONDS = 0.5


class WorkerPool:
    """One worker process for each rank. Each `tp_size` consecutive ranks are a replica.

    `devices` are those of this node's workers.
    If a worker dies, or a replica does not reply in time, the pool kills all workers.

    Attributes:
        timeout_seconds: How long a replica may take to send an expected reply.
        failure_reason: Why the pool has failed, or None.
    """

    def __init__(self, config: EngineConfig, devices: list[torch.device]) -> None:
        self._remote_nodes: RemoteNodes | None = None
        listen_address = LOOPBACK_ADDRESS
        if config.nnodes > 1:
            self._remote_nodes = RemoteNodes(config)
            listen_address = self._remote_nodes.listen_address
        self._local_workers = LocalWorkers(config, devices, listen_address)
        self.socket_directory = self._local_workers.socket_directory
        self.processes = self._local_workers.processes
        self._poller = zmq.Poller()
        self._poller.register(self._local_workers.socket, zmq.POLLIN)
        if self._remote_nodes is not None:
            self._poller.register(self._remote_nodes.socket, zmq.POLLIN)
            self._remote_nodes.start_workers(get_store_path(self.socket_directory))

        self.timeout_seconds = config.start_timeout_seconds
        self.failure_reason: str | None = None
        self._is_interrupted = False
        self._tp_size = config.tp_size
        # For each rank, whether a caller awaits each outstanding response, oldest first. A worker
        # sends its first response when it has started.
        self._pending_responses = [deque([True]) for _ in range(config.rank_count)]
        self._is_stepping = [False] * config.replica_count
        self._seconds_since_reply = [0.0] * config.replica_count
        self._last_check_time = time.monotonic()

    @property
    def has_awaited_responses(self) -> bool:
        return any(True in responses for responses in self._pending_responses)

    @defer_interrupts()
    def send_command(
        self, command: Command[Any], replicas: Iterable[int], is_awaited: bool = True
    ) -> None:
        """Send `command` to all ranks of `replicas`.

        If `is_awaited` is false, `receive_reply` returns each response as a `StepReport`.
        """
        if self.failure_reason is not None:
            raise RankError(self.failure_reason)
        data = encode_message(command)
        ranks = [rank for replica in sorted(replicas) for rank in self._get_ranks(replica)]
        for rank in ranks:
            self._pending_responses[rank].append(is_awaited)
        if self._remote_nodes is not None:
            self._remote_nodes.send_request(ranks, data)
        self._local_workers.send_request(ranks, data)

    def receive_reply(self, timeout_seconds: float) -> tuple[int, WorkerReply] | None:
        """Return the next reply and its rank, or None. Raise `RankError` if the pool has failed."""
        self._check_health()
        received = self._receive_data(timeout_seconds)
        if received is None:
            return None
        rank, data = received
        reply = self._record_reply(rank, decode_message(data, WorkerReply))
        if reply.error is not None and reply.error.is_rank_error:
            raise self._mark_failed(self._describe_dead_worker() or reply.error.message)
        return rank, reply

    def kill_workers(self) -> None:
        """Kill this node's workers, before `close`. Thread-safe."""
        self._is_interrupted = True
        self._local_workers.kill_workers()

    def close(self, failure_reason: str | None = None) -> None:
        """Stop all workers. The other nodes report `failure_reason`, if there is one."""
        if self._remote_nodes is not None:
            self._remote_nodes.close(None if self._is_interrupted else failure_reason)
        self._local_workers.close()

    def _receive_data(self, timeout_seconds: float) -> tuple[int, bytes] | None:
        readable_sockets = dict(self._poller.poll(round(1000 * timeout_seconds)))
        if self._remote_nodes is not None and self._remote_nodes.socket in readable_sockets:
            return self._remote_nodes.receive_reply()
        return self._local_workers.receive_reply() if readable_sockets else None

    def _record_reply(self, rank: int, reply: WorkerReply) -> WorkerReply:
        replica, tp_rank = divmod(rank, self._tp_size)
        self._seconds_since_reply[replica] = 0.0
        if tp_rank == 0 and reply.status is not None:
            self._is_stepping[replica] = reply.status.is_runnable
        if isinstance(reply, RpcResponse):
            is_awaited = self._pending_responses[rank].popleft()
            if not is_awaited:
                assert reply.status is not None
                return StepReport(outputs=[], status=reply.status, error=reply.error)
        return reply

    def _check_health(self) -> None:
        if self.failure_reason is not None:
            raise RankError(self.failure_reason)
        elapsed_seconds = time.monotonic() - self._last_check_time
        if elapsed_seconds < HEALTH_CHECK_INTERVAL_SECONDS:
            return
        self._last_check_time += elapsed_seconds
        if self._remote_nodes is not None:
            self._remote_nodes.probe_nodes()
        late_ranks = self._advance_timeouts(min(elapsed_seconds, MAX_HEALTH_CHECK_GAP_SECONDS))
        reason = self._describe_dead_worker()
        if reason is None and late_ranks:
            rank_names = " and ".join(f"rank {rank}" for rank in late_ranks)
            reason = f"{rank_names} did not respond in {self.timeout_seconds:g} s"
        if reason is not None:
            raise self._mark_failed(reason)

    def _advance_timeouts(self, elapsed_seconds: float) -> list[int]:
        """Return the ranks that have timed out.

        Each replica has its own timer, so that replies from the others cannot hide its failure.
        """
        late_ranks = []
        for replica, is_stepping in enumerate(self._is_stepping):
            ranks = self._get_ranks(replica)
            expected_ranks = [rank for rank in ranks if self._pending_responses[rank]]
            if not expected_ranks and is_stepping:
                expected_ranks = [ranks[0]]
            if expected_ranks:
                self._seconds_since_reply[replica] += elapsed_seconds
                if self._seconds_since_reply[replica] > self.timeout_seconds:
                    late_ranks += expected_ranks
        return late_ranks

    def _get_ranks(self, replica: int) -> range:
        return range(replica * self._tp_size, (replica + 1) * self._tp_size)

    def _describe_dead_worker(self) -> str | None:
        reason = self._local_workers.describe_dead_worker()
        if reason is None and self._remote_nodes is not None:
            return self._remote_nodes.describe_failure()
        return reason

    def _mark_failed(self, reason: str) -> RankError:
        self.failure_reason = reason
        self.close(reason)
        return RankError(reason)
