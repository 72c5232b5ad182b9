"""The interface between the engine loop and the engine cores, wherever the cores run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TypeVar

import torch
from msgspec import Struct

from rollout.engine.model_loader.weight_schema import WeightChunk, WeightSchema
from rollout.engine.request import Sample
from rollout.engine.status import EngineStatus, UpdateOptions
from rollout.executor.commands import Command

Result = TypeVar("Result")

# The samples of one generation call, or the error that rejected the call.
Submission = list[Sample] | Exception


class PendingWork(Struct, array_like=True):
    """What an engine loop has to do before its next step."""

    call_count: int  # Generation calls that wait to be submitted.
    cancelled_request_ids: list[int]
    has_command: bool  # Whether a caller waits to execute a command.
    is_update_expired: bool = False  # Whether an open weight update has timed out.


class Executor(ABC):
    """Runs the engine cores. Not thread-safe, except for `interrupt`.

    Attributes:
        device: The device of the first rank.
        weight_schema: The names and shapes of the unsharded weights.
        timings: The seconds that the latest call of each kind took. Updated in place.
        first_request_id: The first id of this process's range of request ids.
        is_shared: Whether engine loops in other processes drive the same model replica.
        worker_pids: The process ids of the workers, if the executor started any.
    """

    device: torch.device
    weight_schema: WeightSchema
    timings: dict[str, float]
    first_request_id: int = 0
    is_shared: bool = False
    worker_pids: tuple[int, ...] = ()

    @abstractmethod
    def get_status(self) -> EngineStatus:
        """Return the status as of the previous call, without waiting for the cores."""

    @abstractmethod
    def execute_command(self, command: Command[Result]) -> Result:
        """Execute `command` between two steps and return its result."""

    @abstractmethod
    def submit_samples(self, samples: list[Sample]) -> None:
        """Queue `samples` for generation."""

    @abstractmethod
    def step(self) -> None:
        """Run at least one step, or wait briefly for one. Call only while `is_runnable`."""

    @abstractmethod
    def pop_outputs(self) -> list[Sample]:
        """Return the samples that finished since the previous call, and copies of streamed ones."""

    @abstractmethod
    def write_weights(self, chunks: Iterable[WeightChunk], options: UpdateOptions) -> None:
        """Copy unsharded weights from this process. An error from `chunks` fails the update."""

    @abstractmethod
    def close(self) -> None:
        """Shut down the cores and free their memory."""

    def interrupt(self) -> None:  # noqa: B027 - a step in this process cannot be interrupted
        """Make the call in progress return soon, before `close`. Any thread may call this."""

    def synchronize_pending_work(self, pending_work: PendingWork) -> PendingWork:
        """Return the work that all engine loops of a shared replica will do now."""
        return pending_work

    def gather_submissions(self, submissions: list[Submission]) -> list[Submission]:
        """For each call, return the samples of all engine loops, or the error of one of them."""
        return submissions
