"""Control messages within a group of ranks.

All ranks execute the same commands, so they exchange only errors, step times and small metadata.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor

from rollout.engine.distributed.communicator import CollectiveError, Communicator
from rollout.engine.distributed.errors import RankError, SerializedError

# Ranks that timed out on the same collective reach their next all-gather within this interval.
MIN_WAIT_SECONDS = 2.0
STEP_TOPIC = "step"
MESSAGE_TAG = 0


class RankGroup:
    """The ranks of a tensor-parallel group, or all ranks of an engine. By default, a single rank.

    Args:
        ranks: The members' global ranks, which error messages use.
        rank_in_group: This process's index in `ranks`.
        control_group: A gloo process group of the members, for control messages.
        communicator: The collectives of a step, if the members run one model together.
        timeout_seconds: How long to wait for another member.
    """

    def __init__(
        self,
        ranks: Sequence[int] = (0,),
        rank_in_group: int = 0,
        control_group: Any = None,
        communicator: Communicator | None = None,
        timeout_seconds: float = 0.0,
    ) -> None:
        self.ranks = ranks
        self.rank_in_group = rank_in_group
        self.global_rank = ranks[rank_in_group]
        self.size = len(ranks)
        self.communicator = communicator
        self.timeout_seconds = timeout_seconds
        self._control_group = control_group
        self._deadline = time.monotonic() + timeout_seconds
        self._failure_reason: str | None = None

    def all_gather_object(
        self, topic: str, value: Any, value_type: Any, *, reset_timeout: bool = False
    ) -> list[Any]:
        """Return every member's `value` in rank order, decoded as `value_type`.

        All members must pass the same `topic`, or the group fails. The timeout runs from the
        group's previous activity, or from this call if `reset_timeout` is true.
        """
        if self.size == 1:
            return [value]
        if reset_timeout:
            self._reset_deadline()
        self.check_healthy()
        messages = self._all_gather_bytes(msgspec.msgpack.encode((topic, value)))
        values = []
        for rank, message in zip(self.ranks, messages, strict=True):
            peer_topic, payload = msgspec.msgpack.decode(message, type=tuple[str, msgspec.Raw])
            if peer_topic != topic:
                raise self.mark_failed(
                    f"rank {rank} is in operation {peer_topic!r}, "
                    f"but rank {self.global_rank} is in operation {topic!r}"
                )
            values.append(msgspec.msgpack.decode(payload, type=value_type))
        self._reset_deadline()
        return values

    def check_healthy(self) -> None:
        """Raise `RankError` if the group has failed."""
        if self._failure_reason is not None:
            raise RankError(self._failure_reason)

    @contextmanager
    def propagate_errors(self, topic: str) -> Iterator[None]:
        """If the block raises on one member, raise on all of them. The group stays usable."""
        self._reset_deadline()
        try:
            yield
        except Exception as error:
            local_error = SerializedError.from_exception(error, self.global_rank)
            self.all_gather_object(topic, local_error, SerializedError | None)
            raise
        for peer_error in self.all_gather_object(topic, None, SerializedError | None):
            if peer_error is not None:
                raise peer_error.to_exception()

    @contextmanager
    def guard_collectives(self) -> Iterator[None]:
        """Wrap a block that runs collectives, such as a step.

        A member that leaves the block early cannot rejoin the others, so any error fails the group.
        """
        if self.communicator is None:
            yield
            return
        self.check_healthy()
        try:
            self.record_progress()
            yield
            self.communicator.pause_watchdog()
        except RankError:
            raise
        except CollectiveError as error:
            self.communicator.abort()
            # If a member is unresponsive, this all-gather soon raises a RankError that names it.
            self._deadline = 0.0
            self.all_gather_object(STEP_TOPIC, 0.0, float)
            reason = f"a collective of ranks {list(self.ranks)} failed: {error}"
            raise self.mark_failed(reason) from None
        except BaseException as error:
            # Closing this rank's connections tells the other members which rank failed.
            self._control_group = None
            reason = SerializedError.from_exception(error, self.global_rank).message
            rank_error = self.mark_failed(reason)
            if isinstance(error, Exception):
                raise rank_error from error
            raise

    def finish_step(self, step_seconds: float) -> float:
        """Confirm that all members completed a step. Call this before using the step's results.

        Returns the first member's `step_seconds`, so that all members schedule by the same times.
        """
        self.record_progress()
        all_step_seconds: list[float] = self.all_gather_object(STEP_TOPIC, step_seconds, float)
        return all_step_seconds[0]

    def record_progress(self) -> None:
        """Restart the timeouts inside a long `guard_collectives` block."""
        if self.communicator is not None:
            self.communicator.restart_watchdog()
            self._reset_deadline()

    def mark_failed(self, reason: str) -> RankError:
        """Fail the group permanently, and return the error for the caller to raise."""
        self._failure_reason = reason
        if self.communicator is not None:
            self.communicator.abort()
        return RankError(reason)

    def close(self) -> None:
        self._control_group = None
        if self.communicator is not None:
            self.communicator.close()

    def _reset_deadline(self) -> None:
        self._deadline = time.monotonic() + self.timeout_seconds

    def _all_gather_bytes(self, message: bytes) -> list[memoryview]:
        local_buffer = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        lengths = torch.full((self.size, 1), len(local_buffer), device="cpu")
        self._all_gather_tensors(list(lengths))
        buffers = [local_buffer.new_empty(int(length)) for length in lengths]
        buffers[self.rank_in_group] = local_buffer
        self._all_gather_tensors(buffers)
        return [buffer.numpy().data for buffer in buffers]

    def _all_gather_tensors(self, tensors: list[Tensor]) -> None:
        """Use point-to-point transfers, because a failed collective does not identify the rank."""
        local_tensor = tensors[self.rank_in_group]
        transfers = []
        try:
            for peer in range(self.size):
                if peer == self.rank_in_group:
                    continue
                receive_work = self._control_group.recv([tensors[peer]], peer, MESSAGE_TAG)
                send_work = self._control_group.send([local_tensor], peer, MESSAGE_TAG)
                transfers += [(peer, receive_work), (peer, send_work)]
            for peer, work in transfers:  # noqa: B007 - the exception handler reads `peer`
                wait_seconds = max(self._deadline - time.monotonic(), MIN_WAIT_SECONDS)
                work.wait(timedelta(seconds=wait_seconds))
        except RuntimeError as error:
            raise self.mark_failed(
                f"rank {self.ranks[peer]} died, or did not respond in {self.timeout_seconds:g} s"
            ) from error
