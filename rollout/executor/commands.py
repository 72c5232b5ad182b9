"""Control commands for an `EngineCore`. Each is a message that a worker process can execute."""

from typing import ClassVar, Generic, TypeVar

from msgspec import Struct

from rollout.engine.core import EngineCore
from rollout.engine.device.profiler import Profiler
from rollout.engine.status import PauseMode
from rollout.executor.fan_out import FanOut
from rollout.weight_sync import BroadcastGroup, Receiver
from rollout.weight_sync.vllm_transfer import BroadcastTransfer, IpcTransfer

Result = TypeVar("Result")


class WorkerContext:
    """An engine core, with the resources that commands open beside it."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.profiler: Profiler | None = None
        self.receiver: Receiver | None = None
        self.broadcast_groups: dict[str, BroadcastGroup] = {}
        self.transfer: BroadcastTransfer | IpcTransfer | None = None

    def get_broadcast_group(self, name: str) -> BroadcastGroup:
        if name not in self.broadcast_groups:
            raise ValueError(
                f"group_name {name!r} names no group: call init_weights_update_group first"
            )
        return self.broadcast_groups[name]

    def destroy_broadcast_group(self, name: str) -> None:
        if name in self.broadcast_groups:
            self.broadcast_groups.pop(name).destroy()

    def close_transfer(self) -> None:
        transfer = self.transfer
        self.transfer = None
        if transfer is not None:
            transfer.close()

    def close(self) -> None:
        if self.profiler is not None:
            self.profiler.stop_and_export()
        for name in list(self.broadcast_groups):
            self.destroy_broadcast_group(name)
        self.close_transfer()
        self.core.close()


class Command(Struct, Generic[Result], tag=True):
    fan_out: ClassVar[FanOut] = FanOut.ALL  # which replicas execute it

    def execute(self, context: WorkerContext) -> Result:
        raise NotImplementedError

    def get_aborted_request_ids(self) -> list[int] | None:
        """Return the ids of the requests that this command aborts, or None for all."""
        return []


class Abort(Command[None]):
    fan_out: ClassVar[FanOut] = FanOut.REQUEST_OWNERS
    request_ids: list[int] | None  # None for all

    def execute(self, context: WorkerContext) -> None:
        context.core.abort_requests(self.request_ids)

    def get_aborted_request_ids(self) -> list[int] | None:
        return self.request_ids


class Pause(Command[None]):
    mode: PauseMode

    def execute(self, context: WorkerContext) -> None:
        context.core.pause_generation(self.mode)

    def get_aborted_request_ids(self) -> list[int] | None:
        return None if self.mode == "abort" else []


class Continue(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        context.core.continue_generation()


class Reset(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        context.core.reset()


class CheckHealth(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        context.core.check_health()


class Release(Command[None]):
    tags: list[str]

    def execute(self, context: WorkerContext) -> None:
        context.core.release_memory(self.tags)


class Resume(Command[None]):
    tags: list[str]

    def execute(self, context: WorkerContext) -> None:
        context.core.resume_memory(self.tags)


class FlushCache(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        context.core.flush_cache()


class AbortUpdate(Command[None]):
    """Ends an open weight update without a commit. With a `reason`, health checks then fail."""

    reason: str | None = None

    def execute(self, context: WorkerContext) -> None:
        context.core.abort_weight_update(self.reason)


class WaitForKernels(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        context.core.wait_for_kernels()


class TrainDraft(Command[None]):
    fan_out: ClassVar[FanOut] = FanOut.ALL_IGNORING_UNUSED
    seconds: float

    def execute(self, context: WorkerContext) -> None:
        context.core.train_draft(self.seconds)


class TrainDraftWithinBudget(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        context.core.train_draft_within_budget()


class SaveDraft(Command[None]):
    fan_out: ClassVar[FanOut] = FanOut.MOST_TOKENS
    path: str

    def execute(self, context: WorkerContext) -> None:
        context.core.save_draft(self.path)


class StartProfile(Command[None]):
    output_dir: str

    def execute(self, context: WorkerContext) -> None:
        if context.profiler is not None:
            raise RuntimeError("a trace is already being recorded: call stop_profile first")
        context.profiler = Profiler(self.output_dir, context.core.device)


class StopProfile(Command[str]):
    def execute(self, context: WorkerContext) -> str:
        profiler = context.profiler
        if profiler is None:
            raise RuntimeError("no trace is being recorded: call start_profile first")
        context.profiler = None
        return profiler.stop_and_export()
