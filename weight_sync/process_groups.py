"""Process groups that neither need torch's default group nor appear in its global registry."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

BACKEND_DEVICE_TYPES = {"gloo": "cpu", "nccl": "cuda"}
BLOCKING_WAIT_VARIABLE = "TORCH_NCCL_BLOCKING_WAIT"
LOOPBACK_ADDRESS = "127.0.0.1"


def get_backend_device_type(backend: str) -> str:
    if backend not in BACKEND_DEVICE_TYPES:
        raise ValueError(f"backend must be 'nccl' or 'gloo', not {backend!r}")
    return BACKEND_DEVICE_TYPES[backend]


def create_process_group(
    store: dist.Store,
    backend: str,
    rank: int,
    world_size: int,
    timeout_seconds: float,
    *,
    listen_address: str | None = LOOPBACK_ADDRESS,
    is_blocking: bool = False,
) -> dist.ProcessGroup:
    """Create a group for calls such as `dist.all_reduce(tensor, group=group)`.

    gloo connects immediately, and NCCL at its first collective. To destroy the group, call its
    `abort()` and drop all references to it.

    Args:
        listen_address: The IP address that gloo listens on. None selects torch's default, which
            is that of `GLOO_SOCKET_IFNAME` or of the host name.
        is_blocking: Create an NCCL group without torch's watchdog, which kills the process if a
            collective fails or exceeds `timeout_seconds`. `wait()` then blocks the host and raises
            instead, so it must not be called during CUDA graph capture.
    """
    device_type = get_backend_device_type(backend)
    # torch's own groups use this prefix, and the other ranks may be such groups.
    backend_store = dist.PrefixStore(f"{device_type}/", store)
    timeout = timedelta(seconds=timeout_seconds)
    implementation: Any
    options: Any
    if backend == "nccl":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        with _enable_blocking_wait() if is_blocking else nullcontext():
            implementation = dist.ProcessGroupNCCL(backend_store, rank, world_size, options)
    elif listen_address is not None:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=listen_address)]
        options._timeout = timeout
        implementation = dist.ProcessGroupGloo(backend_store, rank, world_size, options)
    else:
        implementation = dist.ProcessGroupGloo(backend_store, rank, world_size, timeout)
    process_group = dist.ProcessGroup(store, rank, world_size)
    backend_type = dist.Backend.backend_type_map[backend]
    process_group._set_default_backend(backend_type)
    process_group._register_backend(torch.device(device_type), backend_type, implementation)
    return process_group


@contextmanager
def _enable_blocking_wait() -> Iterator[None]:
    """torch reads this setting only from the environment, when it constructs an NCCL group."""
    previous_value = os.environ.get(BLOCKING_WAIT_VARIABLE)
    os.environ[BLOCKING_WAIT_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[BLOCKING_WAIT_VARIABLE]
        else:
            os.environ[BLOCKING_WAIT_VARIABLE] = previous_value
