"""The commands of vLLM's weight transfer protocol."""

from collections import deque
from contextlib import suppress

from rollout.engine.status import UpdateOptions
from rollout.executor.commands import Command, WorkerContext
from rollout.weight_sync.vllm_transfer import (
    BroadcastTransfer,
    IpcTransfer,
    TransferInit,
    TransferUpdate,
)


class OpenTransfer(Command[None]):
    init: TransferInit
    timeout_seconds: float

    def execute(self, context: WorkerContext) -> None:
        core = context.core
        context.close_transfer()
        try:
            with core.world_group.propagate_errors("join"):
                if self.init.master_address is None:
                    context.transfer = IpcTransfer(self.init, core.device)
                else:
                    context.transfer = BroadcastTransfer(
                        self.init, core.world_group.rank_in_group, core.device, self.timeout_seconds
                    )
        except BaseException:
            context.close_transfer()
            raise


class WriteFromTransfer(Command[None]):
    """Copies each chunk as it arrives, so that the whole model is never buffered."""

    update: TransferUpdate

    def execute(self, context: WorkerContext) -> None:
        core = context.core
        if context.transfer is None:
            raise ValueError("`update_info` needs a call of init_weight_transfer_engine first")
        with core.world_group.propagate_errors("receive"):
            tensors = context.transfer.receive_tensors(self.update)
        try:
            core.write_weights(core.weight_schema.iter_chunks(tensors), UpdateOptions())
        except Exception:
            with suppress(RuntimeError, ValueError):
                deque(tensors, maxlen=0)  # Receive the rest, or the trainer would wait forever.
            raise


class CloseTransfer(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        context.close_transfer()
