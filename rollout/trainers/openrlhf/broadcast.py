"""The trainer's side of weight broadcasts. These classes replace two that vLLM provides."""

import socket
from datetime import timedelta
from typing import NamedTuple, Self

import torch.distributed as dist
from torch import Tensor

from rollout.trainers.openrlhf.settings import LaunchSettings
from rollout.weight_sync.process_groups import LOOPBACK_ADDRESS, create_process_group

GROUP_NAME = "openrlhf"
TIMEOUT_SECONDS = 1800.0  # the engines may still be loading when the trainer creates its group


class Rendezvous(NamedTuple):
    """Replaces `StatelessProcessGroup`: the store through which the engines find the trainer."""

    store: dist.Store
    world_size: int
    is_loopback: bool

    @classmethod
    def create(cls, host: str, port: int, rank: int, world_size: int) -> Self:
        # Without this socket, the store would listen on all interfaces.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
        tcp_store = dist.TCPStore(
            host,
            port,
            world_size,
            is_master=True,
            timeout=timedelta(seconds=TIMEOUT_SECONDS),
            master_listen_fd=listener.detach(),
        )
        # The engines use SGLang's key prefixes.
        store = dist.PrefixStore(f"{GROUP_NAME}/", dist.PrefixStore(GROUP_NAME, tcp_store))
        return cls(store=store, world_size=world_size, is_loopback=host.startswith("127."))


class Broadcaster:
    """Replaces `PyNcclCommunicator`: rank 0 of the group that the engines join."""

    def __init__(self, rendezvous: Rendezvous, device: int) -> None:
        self._backend = LaunchSettings.from_environment().sync_backend
        self._process_group = create_process_group(
            rendezvous.store,
            self._backend,
            rank=0,
            world_size=rendezvous.world_size,
            timeout_seconds=TIMEOUT_SECONDS,
            listen_address=LOOPBACK_ADDRESS if rendezvous.is_loopback else None,
            is_blocking=True,
        )

    def broadcast(self, tensor: Tensor, src: int, stream: object = None) -> None:
        """Broadcast on the current stream, which is also the `stream` that OpenRLHF passes."""
        if self._backend == "gloo":
            tensor = tensor.cpu()
        self._process_group.broadcast(tensor, src).wait()
