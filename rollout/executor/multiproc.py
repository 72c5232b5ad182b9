"""The executor for engine cores in worker processes."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.config_resolver import resolve_dtype
from rollout.engine.device.selection import resolve_worker_devices
from rollout.engine.device.stream import isolate_torch_modes
from rollout.engine.distributed.errors import RankError
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_loader.weight_schema import WeightChunk, WeightSchema
from rollout.engine.request import Request, Sample
from rollout.engine.spec_decode.loader import load_draft_weight_schema
from rollout.engine.status import EngineStatus, UpdateOptions
from rollout.executor.base import Executor, Result
from rollout.executor.commands import Command, Reset
from rollout.executor.interrupts import defer_interrupts
from rollout.executor.rpc import RpcResponse, StepReport, SubmitSamples, WorkerReply
from rollout.executor.weight_commands import (
    CloseBuffer,
    HandleUpdateError,
    OpenBuffer,
    WriteBucket,
    WriteInlineBucket,
)
from rollout.executor.worker_pool import HEALTH_CHECK_INTERVAL_SECONDS, WorkerPool
from rollout.weight_sync import BucketEntry, Receiver, Sender, compute_staging_bytes

# Lets the ranks' own timeout expire first, because they can tell which rank is hung.
TIMEOUT_MARGIN_SECONDS = 5
MAX_REPLIES_PER_STEP = 64  # So that a continuous stream of replies cannot starve other callers.


class MultiprocExecutor(Executor):
    """Sends commands to worker processes, which step by themselves and report their outputs."""

    def __init__(self, config: EngineConfig, model_info: ModelInfo) -> None:
        devices = resolve_worker_devices(config)
        self.device = devices[0]
        self.timings = {}
        dtype = resolve_dtype(config, model_info, self.device)
        self.weight_schema = WeightSchema(
            model_info.spec, dtype, load_draft_weight_schema(config, model_info)
        )
        self._staging_bytes = compute_staging_bytes(
            self.weight_schema.shapes.values(), dtype, config.weight_bucket_bytes
        )
        self._tp_size = config.tp_size
        self._is_multi_node = config.nnodes > 1
        self._replicas = range(config.replica_count)
        self._unfinished_requests: dict[int, Request] = {}  # By request id.
        self._outputs: list[Sample] = []
        self._step_error: Exception | None = None
        self._statuses: dict[int, EngineStatus] = {}  # The latest of each replica.
        self.worker_pool = WorkerPool(config, devices)
        self.worker_pids = tuple(process.pid for process in self.worker_pool.processes)
        try:
            for _, response in self._iter_responses():
                if response.error is not None:
                    raise response.error.to_exception()
        except BaseException as error:
            self.worker_pool.close(f"the engine did not start: {error!r}")
            raise
        self.worker_pool.timeout_seconds = config.watchdog_timeout + TIMEOUT_MARGIN_SECONDS

    def get_status(self) -> EngineStatus:
        status = self._statuses[0]
        if self.worker_pool.failure_reason is not None:
            return structs.replace(status, is_runnable=False)
        return status

    def execute_command(self, command: Command[Result]) -> Result:
        responses = self._fan_out_command(command)
        if isinstance(command, Reset):
            self._clear_requests()
        for _, response in sorted(responses.items()):
            if response.error is not None:
                raise response.error.to_exception()
        result: Any = responses[min(responses)].result if responses else None
        return result

    def submit_samples(self, samples: list[Sample]) -> None:
        self._add_requests(samples)
        try:
            self.execute_command(SubmitSamples.from_samples(samples))
        except Exception:
            for sample in samples:
                self._unfinished_requests.pop(sample.request.request_id, None)
            raise

    def step(self) -> None:
        self._receive_available_replies(HEALTH_CHECK_INTERVAL_SECONDS)

    def pop_outputs(self) -> list[Sample]:
        step_error = self._step_error
        if step_error is not None:
            self._step_error = None
            raise step_error
        if self.worker_pool.failure_reason is not None and self._unfinished_requests:
            self._clear_requests()
            raise RankError(self.worker_pool.failure_reason)
        outputs = self._outputs
        self._outputs = []
        return outputs

    def write_weights(self, chunks: Iterable[WeightChunk], options: UpdateOptions) -> None:
        start_time = time.perf_counter()
        send_weights = self._send_inline_weights if self._is_multi_node else self._send_weights
        try:
            with isolate_torch_modes(torch.device("cpu")):
                send_weights(((chunk.name, chunk.rows) for chunk in chunks), options)
        except BaseException:
            with suppress(RankError):
                self.execute_command(HandleUpdateError())
            raise
        self.timings["update_weights"] = time.perf_counter() - start_time

    def interrupt(self) -> None:
        self.worker_pool.kill_workers()

    def close(self) -> None:
        self.worker_pool.close()

    def _send_weights(self, tensors: Iterator[tuple[str, Tensor]], options: UpdateOptions) -> None:
        """Send `tensors` through a staging buffer on the device of the first one."""
        first_pairs = list(islice(tensors, 1))
        buffer_device = torch.device("cpu")
        if first_pairs and self.device.type == "cuda":
            _, first_tensor = first_pairs[0]
            buffer_device = first_tensor.device
        with Sender(buffer_device, self._staging_bytes) as sender:
            buckets = self._pack_buckets(sender, chain(first_pairs, tensors), options)
            try:
                self._open_buffer(sender, buffer_device)
                for entries, bucket_options in buckets:
                    self.execute_command(WriteBucket(entries=entries, options=bucket_options))
            finally:
                self.execute_command(CloseBuffer())

    def _send_inline_weights(
        self, tensors: Iterator[tuple[str, Tensor]], options: UpdateOptions
    ) -> None:
        with Sender("cpu", self._staging_bytes) as sender, Receiver(sender.handle, "cpu") as reader:
            for entries, bucket_options in self._pack_buckets(sender, tensors, options):
                with reader.read_bucket(entries) as bucket:
                    self.execute_command(WriteInlineBucket(bucket=bucket, options=bucket_options))

    def _pack_buckets(
        self, sender: Sender, tensors: Iterator[tuple[str, Tensor]], options: UpdateOptions
    ) -> Iterator[tuple[list[BucketEntry], UpdateOptions]]:
        """Fill the sender's buffer, and yield each bucket's entries and update options."""
        buckets = sender.pack(tensors, self.weight_schema.dtype)
        # An empty update still reaches the cores, because it may set a weight version.
        first_entries = next(buckets, [])
        for entries in chain([first_entries], buckets):
            expects_more = options.expects_more or any(entry.has_more for entry in entries)
            yield entries, structs.replace(options, expects_more=expects_more)

    def _open_buffer(self, sender: Sender, buffer_device: torch.device) -> None:
        """Open the sender's buffer on all workers, in host memory if CUDA IPC fails."""
        try:
            self.execute_command(OpenBuffer(handle=sender.handle))
        except RuntimeError as error:
            if buffer_device.type != "cuda" or isinstance(error, RankError):
                raise
            self.execute_command(CloseBuffer())
            sender.use_host_memory(str(error))
            self.execute_command(OpenBuffer(handle=sender.handle))

    def _fan_out_command(self, command: Command[Any]) -> dict[int, RpcResponse]:
        """Execute `command`, and return the responses that decide its result, by rank."""
        return self._call_workers(command, self._replicas)

    def _call_workers(
        self, command: Command[Any], replicas: Iterable[int]
    ) -> dict[int, RpcResponse]:
        """Execute `command` on all ranks of `replicas` concurrently, and return their responses."""
        for _ in self._iter_responses():
            pass  # Discard the responses to a previous call that Ctrl-C interrupted.
        self.worker_pool.send_command(command, replicas)
        return dict(self._iter_responses())

    def _iter_responses(self) -> Iterator[tuple[int, RpcResponse]]:
        """Yield each awaited response with its rank, and process step reports meanwhile."""
        while self.worker_pool.has_awaited_responses:
            received = self._receive_reply(HEALTH_CHECK_INTERVAL_SECONDS)
            if received is not None:
                rank, reply = received
                if isinstance(reply, RpcResponse):
                    yield rank, reply

    def _receive_available_replies(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for one reply, then process those already queued."""
        for _ in range(MAX_REPLIES_PER_STEP):
            if self._receive_reply(timeout_seconds) is None:
                return
            timeout_seconds = 0.0

    @defer_interrupts()
    def _receive_reply(self, timeout_seconds: float) -> tuple[int, WorkerReply] | None:
        received = self.worker_pool.receive_reply(timeout_seconds)
        if received is None:
            return None
        rank, reply = received
        replica, tp_rank = divmod(rank, self._tp_size)
        if tp_rank == 0 and reply.status is not None:
            self._statuses[replica] = reply.status
        if isinstance(reply, StepReport):
            self._process_report(reply, replica)
        elif rank == 0:
            self.timings.update(reply.timings)
        return received

    def _process_report(self, report: StepReport, replica: int) -> None:
        if report.error is not None:
            self._step_error = report.error.to_exception()
        for output in report.outputs:
            request = self._unfinished_requests.get(output.request_id)
            if request is None:
                continue  # An error has already failed this request.
            sample = output.to_sample(request)
            self._outputs.append(sample)
            if sample.finish_reason is not None:
                self._finish_request(sample, replica)

    def _add_requests(self, samples: list[Sample]) -> None:
        for sample in samples:
            self._unfinished_requests[sample.request.request_id] = sample.request

    def _finish_request(self, sample: Sample, replica: int) -> None:
        del self._unfinished_requests[sample.request.request_id]

    def _clear_requests(self) -> None:
        self._unfinished_requests = {}
        self._step_error = None
