"""The engine's side of OpenRLHF's weight updates, by CUDA IPC or by broadcast.

OpenRLHF makes one call per parameter, and flags the last call of an update.
"""

from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from rollout import Engine
from rollout.trainers.openrlhf.broadcast import GROUP_NAME
from rollout.trainers.weight_update import AtomicWeightUpdate
from rollout.weight_sync import count_bytes, get_device_uuid

# The trainer keeps its copy of a parameter until the engine has opened the IPC handle. Beyond
# 1,000 such copies, torch slows down.
MAX_PENDING_BYTES = 256 << 20
MAX_PENDING_HANDLE_COUNT = 512
DEVICE_ARGUMENT_INDEX = 6  # in `rebuild_cuda_tensor`

ReducedTensor = tuple[Callable[..., Tensor], tuple[Any, ...]]  # the result of `reduce_tensor`


class WeightReceiver:
    """Implements the methods that OpenRLHF's worker extension adds to vLLM's workers."""

    def __init__(self, engine: Engine, gpu_ids: list[int]) -> None:
        self._engine = engine
        self._gpu_uuids = [get_device_uuid(gpu_id) for gpu_id in gpu_ids]
        self._weight_update = AtomicWeightUpdate(engine)
        self._pending_handles: list[tuple[str, dict[str, ReducedTensor]]] = []
        self._pending_bytes = 0

    def init_process_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        _group_name: str,
        backend: str,
        _use_ray: bool,
    ) -> None:
        self._engine.init_weights_update_group(
            master_address, master_port, rank_offset, world_size, GROUP_NAME, backend
        )

    def update_weight(
        self, name: str, dtype: torch.dtype, shape: Sequence[int], is_last: bool
    ) -> None:
        """Receive one parameter by broadcast."""
        with self._weight_update.wrap_call(is_last):
            self._engine.update_weights_from_distributed([name], [dtype], [shape], GROUP_NAME)

    def update_weight_cuda_ipc(
        self,
        name: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        handles_by_gpu_uuid: dict[str, ReducedTensor],
        is_last: bool,
    ) -> None:
        """Queue one parameter's IPC handles, and copy the queued parameters in batches.

        A batch maps each of the trainer's allocations once, and synchronizes the GPU once.
        """
        self._pending_handles.append((name, handles_by_gpu_uuid))
        self._pending_bytes += count_bytes(name, shape, dtype)
        is_batch_full = (
            self._pending_bytes >= MAX_PENDING_BYTES
            or len(self._pending_handles) >= MAX_PENDING_HANDLE_COUNT
        )
        if is_last or is_batch_full:
            batch = self._pop_pending_handles()
            with self._weight_update.wrap_call(is_last):
                payloads = [_serialize_handles(batch, gpu_uuid) for gpu_uuid in self._gpu_uuids]
                self._engine.update_weights_from_tensor(payloads)

    def abort_unfinished_update(self) -> None:
        """Discard an update whose last call never came, so that no part of it is served."""
        self._pop_pending_handles()
        self._weight_update.abort_if_open()

    def _pop_pending_handles(self) -> list[tuple[str, dict[str, ReducedTensor]]]:
        pending_handles = self._pending_handles
        self._pending_handles = []
        self._pending_bytes = 0
        return pending_handles


def _serialize_handles(batch: list[tuple[str, dict[str, ReducedTensor]]], gpu_uuid: str) -> bytes:
    """Return the payload, in SGLang's format, for the rank on one GPU."""
    named_handles = [
        (name, _IpcHandle(reduced_tensor=handles[gpu_uuid], gpu_uuid=gpu_uuid))
        for name, handles in batch
    ]
    return bytes(ForkingPickler.dumps(named_handles))


class _IpcHandle(NamedTuple):
    """Pickles like the tensor that it refers to, so that only the rank on its GPU opens it."""

    reduced_tensor: ReducedTensor
    gpu_uuid: str

    def __reduce__(self) -> ReducedTensor:
        rebuild_tensor, original_arguments = self.reduced_tensor
        arguments = list(original_arguments)
        if rebuild_tensor is rebuild_cuda_tensor:
            # The trainer's device indices differ from the engine's.
            arguments[DEVICE_ARGUMENT_INDEX] = self.gpu_uuid
        return rebuild_tensor, tuple(arguments)
