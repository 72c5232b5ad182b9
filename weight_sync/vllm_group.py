"""This rank's membership of a broadcast group with vLLM's rendezvous."""

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.weight_sync.nccl import NcclCommunicator
from rollout.weight_sync.process_groups import create_process_group
from rollout.weight_sync.shared_buffers import synchronize_stream
from rollout.weight_sync.trainer_connection import TrainerConnection


class GlooCommunicator:
    """Takes NCCL's place on the CPU. The trainer calls `create_process_group` on its store."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._process_group = process_group

    def broadcast_bytes(self, buffer: Tensor, source_rank: int) -> None:
        self._process_group.broadcast(buffer, source_rank).wait()

    def abort(self) -> None:
        self._process_group.abort()


class VllmGroup:
    """A call that fails or times out raises RuntimeError, and destroys the group."""

    def __init__(
        self,
        *,
        address: str,
        port: int,
        rank: int,
        world_size: int,
        device: torch.device,
        timeout_seconds: float,
    ) -> None:
        self._device = device

        def join_group(
            store: dist.Store, listen_address: str | None
        ) -> NcclCommunicator | GlooCommunicator:
            if device.type == "cuda":
                return NcclCommunicator(store, rank, world_size, device)
            process_group = create_process_group(
                store, "gloo", rank, world_size, timeout_seconds, listen_address=listen_address
            )
            return GlooCommunicator(process_group)

        self._connection = TrainerConnection(
            join_group,
            address=address,
            port=port,
            world_size=world_size,
            timeout_seconds=timeout_seconds,
            description="weight transfer",
        )

    def receive_bytes(self, byte_count: int, source_rank: int) -> Tensor:
        if self._connection.is_destroyed:
            raise RuntimeError("the weight transfer has failed: call init_weight_transfer_engine")
        buffer = torch.empty(byte_count, dtype=torch.uint8, device=self._device)
        synchronize_stream(self._device)
        self._connection.run_receive(
            lambda communicator: communicator.broadcast_bytes(buffer, source_rank)
        )
        return buffer

    def destroy(self) -> None:
        self._connection.destroy()
