"""Receives weights that a trainer broadcasts over a process group, by SGLang's protocol."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.weight_sync.layout import parse_tensor_specs, split_whole_tensors
from rollout.weight_sync.process_groups import create_process_group, get_backend_device_type
from rollout.weight_sync.shared_buffers import synchronize_stream
from rollout.weight_sync.trainer_connection import TrainerConnection

TRAINER_RANK = 0
MAX_PORT = 65535


class BroadcastGroup:
    """This rank's membership of a process group in which the trainer is rank 0.

    The constructor and `receive_tensors` raise `RuntimeError` after about `timeout_seconds`. A
    group that fails is destroyed, and a new group may then reuse `group_name`.
    """

    def __init__(
        self,
        master_address: str,
        master_port: int,
        rank: int,
        world_size: int,
        group_name: str,
        backend: str,
        device: torch.device | str,
        timeout_seconds: float = 300.0,
    ) -> None:
        device_type = get_backend_device_type(backend)
        self._device = torch.device(device if device_type == "cuda" else "cpu")
        if self._device.type != device_type:
            raise ValueError(f"backend {backend!r} needs a GPU, not {device}: use 'gloo'")
        if not TRAINER_RANK < rank < world_size:
            raise ValueError(
                f"rank {rank} must be greater than the trainer's rank {TRAINER_RANK} "
                f"and less than world_size {world_size}"
            )
        if not 0 < master_port <= MAX_PORT:
            raise ValueError(f"master_port must be from 1 to {MAX_PORT}, not {master_port}")
        self._group_name = group_name

        def join_group(tcp_store: dist.Store, listen_address: str | None) -> dist.ProcessGroup:
            # On the trainer's side, the caller adds the inner prefix and torch the outer one.
            store = dist.PrefixStore(f"{group_name}/", dist.PrefixStore(group_name, tcp_store))
            return create_process_group(
                store,
                backend,
                rank,
                world_size,
                timeout_seconds,
                listen_address=listen_address,
                is_blocking=True,
            )

        self._connection = TrainerConnection(
            join_group,
            address=master_address,
            port=master_port,
            world_size=world_size,
            timeout_seconds=timeout_seconds,
            description=f"group {group_name!r}",
        )

    def receive_tensors(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        is_flattened: bool = False,
    ) -> list[tuple[str, Tensor]]:
        """Receive one broadcast per name, or one of all their bytes if `is_flattened`.

        All broadcasts complete before this returns, so a caller that rejects a tensor does not
        leave the trainer blocked. With gloo, the tensors are on the CPU.
        """
        if self._connection.is_destroyed:
            raise RuntimeError(
                f"group {self._group_name!r} has failed or been destroyed: create a new one"
            )
        specs = parse_tensor_specs(names, dtypes, shapes)
        byte_count = sum(spec.byte_count for spec in specs)  # Also validates the shapes.
        if is_flattened:
            buffer = torch.empty(byte_count, dtype=torch.uint8, device=self._device)
            self._receive_into([buffer])
            return list(split_whole_tensors(buffer, specs))
        tensors = [torch.empty(spec.shape, dtype=spec.dtype, device=self._device) for spec in specs]
        self._receive_into(tensors)
        return list(zip(names, tensors, strict=True))

    def destroy(self) -> None:
        """Leave the group without waiting for the trainer. Repeated calls do nothing."""
        self._connection.destroy()

    def _receive_into(self, tensors: list[Tensor]) -> None:
        def receive_broadcasts(process_group: dist.ProcessGroup) -> None:
            pending = [process_group.broadcast(tensor, TRAINER_RANK) for tensor in tensors]
            for work in pending:
                work.wait()

        synchronize_stream(self._device)
        self._connection.run_receive(receive_broadcasts)
