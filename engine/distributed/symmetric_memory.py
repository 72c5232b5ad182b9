"""GPU memory that all tensor-parallel ranks of one machine can address."""

import os
import socket
import uuid
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from rollout.engine.distributed.rank_group import RankGroup


class SymmetricMemory(NamedTuple):
    buffers: list[Tensor]  # Each rank's bytes, initially zero.
    owners: Any  # `buffers` do not own their memory, which is freed with these objects.


def can_share_memory(group: RankGroup, device: torch.device) -> bool:
    """Whether the ranks use GPUs of one machine. Call it on all ranks."""
    if device.type != "cuda":
        return False
    # torch addresses the other ranks by process id.
    machine = f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return len(set(group.all_gather_object("machine", machine, str))) == 1


def allocate_symmetric_memory(
    group: RankGroup, byte_count: int, device: torch.device
) -> SymmetricMemory:
    """Call it on all ranks. If the GPUs cannot map each other's memory, it raises on all."""
    assert group.communicator is not None
    group_name: Any = group.all_gather_object("group name", f"rollout-{uuid.uuid4()}", str)[0]
    with group.propagate_errors("allocate symmetric memory"):
        # `torch.distributed._symmetric_memory.empty` uses a pool that never frees its memory.
        local_buffer = c10d._SymmetricMemory.empty_strided_p2p(
            [byte_count], [1], torch.uint8, device
        )
        local_buffer.zero_()
        torch.cuda.current_stream(device).synchronize()
    with group.propagate_errors("map symmetric memory"):
        # torch finds the group's store by name, in a registry that needs no default group.
        c10d._register_process_group(group_name, group.communicator.process_group)
        try:
            handle = c10d._SymmetricMemory.rendezvous(local_buffer, group_name)
        finally:
            c10d._unregister_process_group(group_name)
        buffers = [handle.get_buffer(rank, [byte_count], torch.uint8) for rank in range(group.size)]
    return SymmetricMemory(buffers=buffers, owners=(local_buffer, handle))
