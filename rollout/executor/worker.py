"""A worker process: one engine core that steps by itself and executes its parent's commands."""

import gc
import multiprocessing
import traceback
from typing import NoReturn

import torch
import torch.distributed as dist
import zmq

from rollout.engine.core import EngineCore
from rollout.engine.distributed.errors import SerializedError
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.model_loader.model_info import read_model_info
from rollout.engine.request import Sample
from rollout.engine.status import EngineStatus
from rollout.executor.commands import Release, WorkerContext
from rollout.executor.local_workers import get_socket_address, get_socket_identity, get_store_path
from rollout.executor.process_groups import create_tp_group, create_world_group
from rollout.executor.rpc import (
    RpcRequest,
    RpcResponse,
    SampleOutput,
    StepReport,
    WorkerArguments,
)
from rollout.executor.serialization import decode_message, encode_message


class Worker:
    """Alternates between stepping `core` and executing the commands that arrive on `socket`."""

    def __init__(self, core: EngineCore, socket: zmq.Socket[bytes], rank: int) -> None:
        self._core = core
        self._tp_group = core.tp_group
        self._timings = core.timings
        self._context = WorkerContext(core)
        self._socket = socket
        self._rank = rank
        # The ranks of a replica have equal outputs and results, so only the first sends them.
        self._is_first_rank = self._tp_group.rank_in_group == 0

    def serve_forever(self) -> NoReturn:
        response = RpcResponse()  # The first response tells the parent that the core has started.
        while True:
            status = self._send_response(response)
            self._step_until_command(status)
            response = self._execute_command(self._socket.recv())

    def _send_response(self, response: RpcResponse) -> EngineStatus:
        status = self._core.get_status()
        samples = self._core.pop_outputs()
        if samples:
            self._send_report(samples, status)
        response.status = status
        response.timings = self._timings
        self._socket.send(encode_message(response))
        self._timings.clear()
        return status

    def _step_until_command(self, status: EngineStatus) -> None:
        try:
            while status.is_runnable and not self._has_pending_command():
                self._core.step()
                status = self._core.get_status()
                self._send_report(self._core.pop_outputs(), status)
        except Exception as error:
            step_error = _serialize_error(error, self._rank)
            self._send_report(self._core.pop_outputs(), self._core.get_status(), step_error)
            self._core.reset()

    def _has_pending_command(self) -> bool:
        """Poll on all ranks of the replica, which must execute a command between the same steps."""
        has_message = bool(self._socket.poll(0))
        return any(self._tp_group.all_gather_object("poll", has_message, bool, reset_timeout=True))

    def _execute_command(self, data: bytes) -> RpcResponse:
        try:
            command = decode_message(data, RpcRequest)
            result = command.execute(self._context)
            if isinstance(command, Release):
                # No trainer in this process could reuse the cached memory of temporary tensors.
                torch.cuda.empty_cache()
        except Exception as error:
            return RpcResponse(error=_serialize_error(error, self._rank))
        return RpcResponse(result=result if self._is_first_rank else None)

    def _send_report(
        self, samples: list[Sample], status: EngineStatus, error: SerializedError | None = None
    ) -> None:
        if self._is_first_rank:
            outputs = [SampleOutput.from_sample(sample) for sample in samples]
        elif error is not None:
            outputs = []
        else:
            return
        self._socket.send(encode_message(StepReport(outputs=outputs, status=status, error=error)))


def run_worker(encoded_arguments: bytes, socket_directory: str) -> None:
    """Serve until the process is killed. A worker holds nothing that needs a graceful shutdown."""
    arguments: WorkerArguments = decode_message(encoded_arguments, WorkerArguments)
    multiprocessing.current_process().authkey = arguments.authentication_key
    socket = zmq.Context().socket(zmq.DEALER)
    socket.identity = get_socket_identity(arguments.rank)
    socket.hwm = 0  # No limit on queued messages.
    socket.connect(get_socket_address(socket_directory))
    try:
        worker = Worker(_create_core(arguments, socket_directory), socket, arguments.rank)
    except Exception as error:
        start_error = SerializedError.from_exception(error, arguments.rank)
        socket.send(encode_message(RpcResponse(error=start_error)))
        socket.recv()  # Stay alive, or the parent would report the exit instead of this error.
        return
    gc.freeze()  # A full collection of the imported modules would idle the GPU for half a second.
    worker.serve_forever()


def _create_core(arguments: WorkerArguments, socket_directory: str) -> EngineCore:
    config = arguments.config
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(get_store_path(socket_directory))
    tp_group = RankGroup()
    if config.tp_size > 1:
        replica, tp_rank = divmod(arguments.rank, config.tp_size)
        ranks = range(replica * config.tp_size, (replica + 1) * config.tp_size)
        replica_store = dist.PrefixStore(f"replica {replica}", store)
        tp_group = create_tp_group(
            replica_store, ranks, tp_rank, device, config, arguments.listen_address
        )
    world_group = None
    if config.replica_count > 1:
        world_group = create_world_group(store, arguments.rank, config, arguments.listen_address)
    return EngineCore(config, read_model_info(config), device, tp_group, world_group)


def _serialize_error(error: Exception, rank: int) -> SerializedError:
    # Other exception types indicate a bug, and only the message reaches the parent.
    if not isinstance(error, ValueError | RuntimeError):
        traceback.print_exc()
    return SerializedError.from_exception(error, rank)
