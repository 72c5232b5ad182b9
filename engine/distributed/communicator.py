"""The collectives inside a step.

On a GPU they run by NCCL on the current stream, so that a CUDA graph can capture them. On the CPU
they run by gloo.
"""

import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import (
    AllgatherOptions,
    AllreduceOptions,
    AllToAllOptions,
    BroadcastOptions,
)

from rollout.engine.distributed.fused_all_reduce import FusedAllReduce
from rollout.kernels.peer_buffers import PeerBuffers
from rollout.kernels.workspace import view_workspace

WATCHDOG_POLL_SECONDS = 0.25
ORDERED_STAGING_BYTES = 32 << 20


class CollectiveError(RuntimeError):
    """A collective failed or timed out because another rank did not take part."""


class Communicator:
    """Runs collectives on `process_group`, and aborts it if a step exceeds `timeout_seconds`."""

    def __init__(self, process_group: Any, device: torch.device, timeout_seconds: float) -> None:
        self.rank: int = process_group.rank()
        self.size: int = process_group.size()
        self.timeout_seconds = timeout_seconds
        self.process_group = process_group
        self.fused_all_reduce: FusedAllReduce | None = None
        self._is_cuda = device.type == "cuda"
        self._deadline = math.inf
        self._aborted = threading.Event()
        # NCCL's own timeout does not cover collectives in a CUDA graph, and it kills the process.
        self._watchdog = threading.Thread(
            target=self._run_watchdog, args=[process_group], name="rollout-watchdog", daemon=True
        )
        if self._is_cuda:
            self._watchdog.start()

    def get_peer_buffers(self, token_count: int) -> PeerBuffers | None:
        """Return the buffers of the fused all-reduce, if a batch of `token_count` should use it."""
        fused = self.fused_all_reduce
        if fused is None or token_count > fused.max_token_count:
            return None
        return fused.peers

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum `tensor` over the ranks, in place."""
        self._run_collective(
            AllreduceOptions(), lambda options: self.process_group.allreduce([tensor], options)
        )

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with that of the group's first rank."""
        self._run_collective(
            BroadcastOptions(), lambda options: self.process_group.broadcast([tensor], options)
        )

    def all_gather(self, output: Tensor, shard: Tensor) -> None:
        """Fill `output[rank]` with each rank's `shard`, which is this rank's entry of `output`."""
        self._run_collective(
            AllgatherOptions(),
            lambda options: self.process_group._allgather_base(
                output.view(-1), shard.view(-1), options
            ),
        )

    def all_to_all(self, output: Tensor, parts: Tensor) -> None:
        """Send `parts[rank]` to each rank, and fill `output[rank]` with what that rank sends."""
        self._run_collective(
            AllToAllOptions(),
            lambda options: self.process_group.alltoall_base(output, parts, [], [], options),
        )

    def restart_watchdog(self) -> None:
        """Start a new timeout period. Raise `CollectiveError` if the previous one expired."""
        self._check_not_aborted()
        self._deadline = time.monotonic() + self.timeout_seconds

    def pause_watchdog(self) -> None:
        """End the timeout period. Raise `CollectiveError` if it expired."""
        self._check_not_aborted()
        self._deadline = math.inf

    def abort(self) -> None:
        """Unblock every pending collective, on this rank and on the others."""
        self._abort_waits()
        self.process_group = None

    def close(self) -> None:
        """Destroy the CUDA graphs before this call: NCCL waits for those that use the group."""
        self.abort()
        if self._watchdog.is_alive():
            self._watchdog.join(self.timeout_seconds)
        self.fused_all_reduce = None

    def _abort_waits(self) -> None:
        self._aborted.set()
        fused = self.fused_all_reduce
        if fused is not None:
            fused.abort()

    def _check_not_aborted(self) -> None:
        # After an abort the device continues with partial sums, so the step's results are invalid.
        fused = self.fused_all_reduce
        if self._aborted.is_set() or (fused is not None and fused.is_aborted):
            raise CollectiveError(f"no step finished in {self.timeout_seconds:g} s")

    def _run_collective(self, options: Any, launch: Callable[[Any], Any]) -> None:
        options.asyncOp = False
        options.timeout = timedelta(seconds=self.timeout_seconds)
        try:
            work = launch(options)
            if not self._is_cuda:  # NCCL has already enqueued its kernel on the current stream.
                work.wait()
        except RuntimeError as error:
            failure = CollectiveError(str(error))
        else:
            return
        # Raise without the original traceback or `work`. Either would keep gloo's connections
        # open, and the other ranks blocked.
        work = None
        raise failure

    def _run_watchdog(self, process_group: Any) -> None:
        while time.monotonic() < self._deadline:
            if self._aborted.wait(WATCHDOG_POLL_SECONDS):
                break
        self._abort_waits()
        process_group.abort()


class OrderedCommunicator(Communicator):
    """Sums in rank order, for deterministic inference on more than two ranks.

    In NCCL and gloo, the order depends on the size of the tensor and on an element's index in it.
    """

    def __init__(self, process_group: Any, device: torch.device, timeout_seconds: float) -> None:
        super().__init__(process_group, device, timeout_seconds)
        self._staging = torch.empty(ORDERED_STAGING_BYTES, dtype=torch.uint8, device=device)

    def all_reduce(self, tensor: Tensor) -> None:
        chunk_size = len(self._staging) // (self.size * tensor.itemsize)
        for chunk in tensor.view(-1).split(chunk_size):
            terms = view_workspace(self._staging, chunk.dtype, self.size, len(chunk))
            self.all_gather(terms, terms[self.rank].copy_(chunk))
            torch.add(terms[0], terms[1], out=chunk)
            for term in terms[2:]:
                chunk.add_(term)
