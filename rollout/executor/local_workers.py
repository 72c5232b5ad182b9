"""Starts and stops the worker processes of one node, and exchanges encoded messages with them."""

import ipaddress
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
import zmq

from rollout.engine.config import EngineConfig
from rollout.executor.rpc import WorkerArguments
from rollout.executor.serialization import encode_message

EXIT_TIMEOUT_SECONDS = 30  # The CUDA driver can take this long to free a killed process's memory.

Process = subprocess.Popen[bytes]


def get_socket_address(socket_directory: str) -> str:
    return f"ipc://{socket_directory}/socket"


def get_socket_identity(rank: int) -> bytes:
    return str(rank).encode()


def get_store_path(socket_directory: str) -> str:
    """Return the path of the `FileStore` through which the workers connect their groups."""
    return f"{socket_directory}/store"


class LocalWorkers:
    """One worker process for each of `config.local_ranks`, on the corresponding `devices`.

    The workers' process groups listen on `listen_address`.
    """

    def __init__(
        self, config: EngineConfig, devices: list[torch.device], listen_address: str
    ) -> None:
        self.socket_directory = tempfile.mkdtemp(prefix="rollout-")  # Accessible to this user only.
        self.processes: list[Process] = []
        self.socket = zmq.Context().socket(zmq.ROUTER)
        self.socket.hwm = 0  # With a limit, a ROUTER socket drops messages when its queue is full.
        self.close = weakref.finalize(
            self, _stop_workers, os.getpid(), self.processes, self.socket, self.socket_directory
        )
        self._ranks = config.local_ranks
        self._ranks_by_identity = {get_socket_identity(rank): rank for rank in self._ranks}
        try:
            self.socket.bind(get_socket_address(self.socket_directory))
            for rank, device in zip(self._ranks, devices, strict=True):
                arguments = WorkerArguments(
                    config=config,
                    rank=rank,
                    device=str(device),
                    listen_address=listen_address,
                    authentication_key=bytes(multiprocessing.current_process().authkey),
                )
                self._launch_worker(arguments, _make_environment(config, devices, listen_address))
        except BaseException:
            self.close()
            raise

    def send_request(self, ranks: Iterable[int], data: bytes) -> None:
        """Send `data` to those of `ranks` that are on this node."""
        for rank in ranks:
            if rank in self._ranks:
                self.socket.send_multipart([get_socket_identity(rank), data])

    def receive_reply(self) -> tuple[int, bytes] | None:
        """Read one message. Return its rank and data, or None if no worker sent it."""
        identity, *frames = self.socket.recv_multipart()
        rank = self._ranks_by_identity.get(identity)
        return None if rank is None else (rank, frames[0])

    def kill_workers(self) -> None:
        """Thread-safe."""
        _kill_processes(self.processes)

    def describe_dead_worker(self) -> str | None:
        for rank, process in zip(self._ranks, self.processes, strict=True):
            exit_code = process.poll()
            if exit_code is None:
                continue
            cause = f"exit code {exit_code}" if exit_code >= 0 else signal.strsignal(-exit_code)
            return f"rank {rank} died: {cause}"
        return None

    def _launch_worker(self, arguments: WorkerArguments, environment: dict[str, str]) -> None:
        entry_point = Path(__file__).with_name("worker_main.py")
        process = subprocess.Popen(
            [sys.executable, "-P", str(entry_point), str(os.getpid()), self.socket_directory],
            stdin=subprocess.PIPE,
            env=environment,
            process_group=0,  # The terminal's Ctrl-C does not reach a separate process group.
        )
        self.processes.append(process)
        assert process.stdin is not None
        # If the worker has already died, the next health check reports it.
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(encode_message(arguments))


def _make_environment(
    config: EngineConfig, devices: list[torch.device], listen_address: str
) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // len(devices), 1))}
    if config.tp_size > 1 and ipaddress.ip_address(listen_address).is_loopback:
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
    # The parent may have imported the package from a working directory that it has since left.
    package_root = str(Path(__file__).parents[2])
    import_paths = [os.path.abspath(path) for path in [*sys.path, package_root]]
    overrides = {"PYTHONPATH": os.pathsep.join(import_paths)}
    if len(set(devices)) < len(devices):
        # NCCL accepts two ranks on one GPU only if they appear to be on different hosts.
        overrides["NCCL_HOSTID"] = uuid.uuid4().hex
    return defaults | dict(os.environ) | overrides


def _kill_processes(processes: list[Process]) -> None:
    for process in processes:
        if process.poll() is None:
            with suppress(ProcessLookupError):  # Another thread has just reaped it.
                os.killpg(process.pid, signal.SIGKILL)


def _stop_workers(
    parent_pid: int, processes: list[Process], socket: zmq.Socket[bytes], socket_directory: str
) -> None:
    if os.getpid() != parent_pid:  # A fork of the parent is exiting.
        return
    _kill_processes(processes)
    socket.context.destroy(linger=0)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_TIMEOUT_SECONDS)
    shutil.rmtree(socket_directory, ignore_errors=True)
