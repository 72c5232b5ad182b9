"""The trainer's side of vLLM's weight broadcasts, written from its wire format."""

import ctypes
import pickle
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from rollout.weight_sync import create_process_group
from rollout.weight_sync.nccl import UNIQUE_ID_KEY, NcclCommunicator, UniqueId

TIMEOUT_SECONDS = 60


class BroadcastSender:
    """Rank 0 of a group of `world_size` ranks, whose store listens on loopback."""

    def __init__(self, world_size=2):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            timeout=timedelta(seconds=TIMEOUT_SECONDS),
            master_listen_fd=listener.detach(),
        )
        self.init_info = {
            "master_address": "127.0.0.1",
            "master_port": port,
            "rank_offset": 1,
            "world_size": world_size,
        }

    def connect_gloo(self):
        world_size = self.init_info["world_size"]
        group = create_process_group(self._store, "gloo", 0, world_size, TIMEOUT_SECONDS)
        self.broadcast = lambda tensor: group.broadcast(tensor.contiguous(), 0).wait()

    def connect_nccl(self):
        unique_id = UniqueId()
        assert ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.byref(unique_id)) == 0
        self._store.set(UNIQUE_ID_KEY, pickle.dumps(unique_id))
        device = torch.device("cuda", 0)
        communicator = NcclCommunicator(self._store, 0, self.init_info["world_size"], device)

        def broadcast(tensor):
            buffer = view_bytes(tensor).to(device)
            torch.cuda.synchronize()
            communicator.broadcast_bytes(buffer, 0)

        self.broadcast = broadcast


def describe_tensors(tensors):
    """Return the `update_info` of a dict of tensors."""
    return {
        "names": list(tensors),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def view_bytes(tensor):
    return tensor.detach().flatten().view(torch.uint8)


def pack_chunks(tensors, buffer_bytes):
    """vLLM 0.36's chunks, for tensors that need no padding."""
    return torch.cat([view_bytes(tensor) for tensor in tensors]).split(buffer_bytes)


def pack_whole_tensors(tensors, buffer_bytes):
    """vLLM 0.26's chunks."""
    groups = [[]]
    for tensor in tensors:
        if sum(map(len, groups[-1])) > buffer_bytes:
            groups.append([])
        groups[-1].append(view_bytes(tensor))
    return [torch.cat(group) for group in groups]


def pack_state_dicts(tensors):
    """prime-rl's broadcasts, with one state dict for each of the named fp32 `tensors`."""
    broadcasts = [torch.tensor([len(tensors)])]
    for name, tensor in tensors.items():
        metadata = pickle.dumps({tensor.dtype: [(name, tensor.shape, tensor.numel())]})
        broadcasts += [torch.tensor([len(metadata)]), torch.ByteTensor(list(metadata)), tensor]
    return broadcasts
