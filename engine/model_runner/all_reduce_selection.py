"""Chooses at start-up between NCCL's all-reduce and the one that is fused into the norm kernel."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream
from rollout.engine.distributed import symmetric_memory
from rollout.engine.distributed.communicator import Communicator
from rollout.engine.distributed.errors import RankError
from rollout.engine.distributed.fused_all_reduce import (
    TOKEN_CAPACITY,
    FusedAllReduce,
    get_buffer_bytes,
)
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.layers.linear import all_reduce_partial_sums
from rollout.engine.layers.spec import ModelSpec
from rollout.kernels.layer_options import NormOptions
from rollout.kernels.ops import get_ops
from rollout.kernels.peer_buffers import PeerBuffers

logger = logging.getLogger("rollout")

CHECK_TIMEOUT_SECONDS = 5.0
CHECK_TOKEN_COUNTS = (256, 3, 64) * 4
CHECK_SPLIT_K = 2
TIMED_TOKEN_COUNTS = (16, 64, 128, 256, 512, TOKEN_CAPACITY)
REDUCTIONS_PER_GRAPH = 16
TIMED_REPLAY_COUNT = 3
NORM_EPS = 1e-6


def select_all_reduce(
    config: EngineConfig,
    spec: ModelSpec,
    dtype: torch.dtype,
    tp_group: RankGroup,
    stream: DeviceStream,
) -> None:
    """Enable the fused all-reduce for the batch sizes at which it is correct and faster.

    Call it on all ranks, which reach the same decision.
    """
    communicator = tp_group.communicator
    if (
        communicator is None
        or config.disable_custom_all_reduce
        or config.enable_deterministic_inference  # Its results must not depend on a timing.
        or config.nnodes > 1
        or spec.transformers_config is not None
        or not symmetric_memory.can_share_memory(tp_group, stream.device)
    ):
        return
    with stream.activate():
        trial = AllReduceTrial(tp_group, communicator, spec.hidden_size, dtype, stream)
        with tp_group.guard_collectives():
            expected_residual = trial.compute_check_residual(peers=None)
            stream.synchronize()
        try:
            fused = trial.create_fused_all_reduce(expected_residual)
        except RankError:
            raise
        except Exception as error:
            logger.info("The ranks use NCCL, since the fused all-reduce failed: %s", error)
            return
        fused.set_timeout(config.watchdog_timeout)
        communicator.fused_all_reduce = fused  # The watchdog now aborts its waits.
        with tp_group.guard_collectives():
            fused.max_token_count = trial.find_max_token_count(fused.peers)
    logger.info("The fused all-reduce is faster than NCCL up to %d tokens", fused.max_token_count)
    if fused.max_token_count == 0:
        communicator.fused_all_reduce = None


class AllReduceTrial:
    """Runs either all-reduce, and the norm after it, on synthetic inputs in the active stream."""

    def __init__(
        self,
        tp_group: RankGroup,
        communicator: Communicator,
        hidden_size: int,
        dtype: torch.dtype,
        stream: DeviceStream,
    ) -> None:
        self._tp_group = tp_group
        self._communicator = communicator
        self._hidden_size = hidden_size
        self._dtype = dtype
        self._stream = stream
        self._device = stream.device
        self._ops = get_ops(stream.device)
        self._norm_weight = torch.ones(hidden_size, dtype=dtype, device=stream.device)
        self._normed = self._norm_weight.new_empty(TOKEN_CAPACITY, hidden_size)

    def compute_check_residual(self, peers: PeerBuffers | None) -> Tensor:
        """Accumulate reductions of small integers, whose sums are exact in any order."""
        generator = torch.Generator(self._device).manual_seed(self._communicator.rank)
        residual = self._normed.new_zeros(max(CHECK_TOKEN_COUNTS), self._hidden_size)
        for token_count in CHECK_TOKEN_COUNTS:
            shape = (CHECK_SPLIT_K, token_count, self._hidden_size)
            partial_sums = torch.randint(
                -8, 9, shape, generator=generator, dtype=torch.float32, device=self._device
            )
            self._reduce_and_normalize(partial_sums, residual[:token_count], peers)
        return residual

    def create_fused_all_reduce(self, expected_residual: Tensor) -> FusedAllReduce:
        """Raise on all ranks if one cannot map the buffers, or gets another result than NCCL's."""
        byte_count = get_buffer_bytes(self._tp_group.size, self._hidden_size, self._dtype)
        memory = symmetric_memory.allocate_symmetric_memory(
            self._tp_group, byte_count, self._device
        )
        with self._tp_group.propagate_errors("check all-reduce"):
            fused = FusedAllReduce(
                buffers=memory.buffers,
                memory_owner=memory,
                rank=self._communicator.rank,
                hidden_size=self._hidden_size,
                dtype=self._dtype,
                timeout_seconds=CHECK_TIMEOUT_SECONDS,
            )
            if not torch.equal(self.compute_check_residual(fused.peers), expected_residual):
                raise RuntimeError("it timed out" if fused.is_aborted else "its sums are wrong")
        return fused

    def find_max_token_count(self, peers: PeerBuffers) -> int:
        """Return the largest token count up to which the fused all-reduce is faster, or 0."""
        max_token_count = 0
        for token_count in TIMED_TOKEN_COUNTS:
            # One partial sum in the model's dtype is NCCL's best case.
            partial_sums = self._normed.new_zeros(1, token_count, self._hidden_size)
            residual = torch.zeros_like(partial_sums[0])
            run_reduction = partial(self._reduce_and_normalize, partial_sums, residual)
            nccl_seconds = self._measure_seconds(partial(run_reduction, None))
            fused_seconds = self._measure_seconds(partial(run_reduction, peers))
            if fused_seconds >= nccl_seconds:
                break
            max_token_count = token_count
        return max_token_count

    def _measure_seconds(self, run_reduction: Callable[[], None]) -> float:
        """Return the slowest rank's time for the fastest replay of a graph of reductions."""

        def run_reductions() -> None:
            for _ in range(REDUCTIONS_PER_GRAPH):
                run_reduction()

        stream = self._stream
        graph_cache = CudaGraphCache(stream)
        try:
            graph_cache.run_step("trial", run_reductions)
            replay_seconds = []
            for _ in range(TIMED_REPLAY_COUNT):
                graph_cache.run_step("trial", run_reductions)  # aligns the ranks
                start_event = stream.record_event()
                graph_cache.run_step("trial", run_reductions)
                end_event = stream.record_event()
                replay_seconds.append(stream.get_elapsed_seconds(start_event, end_event))
        finally:
            graph_cache.discard_graph("trial")
        self._tp_group.record_progress()
        rank_seconds: list[float] = self._tp_group.all_gather_object(
            "time all-reduce", min(replay_seconds), float
        )
        return max(rank_seconds)

    def _reduce_and_normalize(
        self, partial_sums: Tensor, residual: Tensor, peers: PeerBuffers | None
    ) -> None:
        if peers is None:
            partial_sums = all_reduce_partial_sums(partial_sums, self._communicator)
        else:
            self._ops.publish_partial_sums(partial_sums, peers)
        self._ops.apply_add_rms_norm(
            partial_sums,
            None,
            residual,
            self._norm_weight,
            NORM_EPS,
            self._normed[: len(residual)],
            NormOptions(peers=peers),
        )
