"""The buffers of the all-reduce that runs inside the norm kernel, and their failure state."""

import torch
from torch import Tensor

from rollout.kernels.peer_buffers import ROW_SLOT_COUNT, PeerBuffers
from rollout.kernels.workspace import ALIGNMENT, slice_workspace_after, view_workspace

TOKEN_CAPACITY = 1024
# A lower bound on the duration of a poll, so that a wait lasts at least as long as its timeout.
MIN_POLL_SECONDS = 2e-7


def get_buffer_bytes(rank_count: int, hidden_size: int, dtype: torch.dtype) -> int:
    """Return the size of each rank's buffer."""
    counter_bytes = TOKEN_CAPACITY * rank_count * torch.int64.itemsize
    row_bytes = TOKEN_CAPACITY * ROW_SLOT_COUNT * hidden_size * dtype.itemsize
    return counter_bytes + ALIGNMENT + row_bytes


class FusedAllReduce:
    """One rank's `PeerBuffers`, in `buffers`: the zeroed bytes of each rank.

    The buffers belong to no memory region, so their counters survive a release.
    """

    def __init__(
        self,
        *,
        buffers: list[Tensor],
        memory_owner: object,
        rank: int,
        hidden_size: int,
        dtype: torch.dtype,
        timeout_seconds: float,
    ) -> None:
        self.max_token_count = TOKEN_CAPACITY  # NCCL reduces larger batches.
        self._memory_owner = memory_owner
        counters = tuple(
            view_workspace(buffer, torch.int64, TOKEN_CAPACITY, len(buffers)) for buffer in buffers
        )
        row_shape = (TOKEN_CAPACITY, ROW_SLOT_COUNT, hidden_size)
        rows = tuple(
            view_workspace(slice_workspace_after(buffer, counters[0].nbytes), dtype, *row_shape)
            for buffer in buffers
        )
        # The host reads and writes pinned memory without waiting for the stream.
        abort_flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=rows[0].is_cuda)
        self._abort_flag = abort_flag.numpy()
        self.peers = PeerBuffers(
            rank=rank,
            rows=rows,
            counters=counters,
            local_rows=rows[rank],
            local_counters=counters[rank],
            abort_flag=abort_flag,
            max_poll_count=_count_polls(timeout_seconds),
        )

    @property
    def is_aborted(self) -> bool:
        """If true, the results of the queued steps are invalid."""
        return bool(self._abort_flag[0])

    def abort(self) -> None:
        """End this rank's current and future waits."""
        self._abort_flag[0] = 1

    def set_timeout(self, timeout_seconds: float) -> None:
        """Change the timeout of later launches. A captured graph keeps its timeout."""
        self.peers = self.peers._replace(max_poll_count=_count_polls(timeout_seconds))


def _count_polls(timeout_seconds: float) -> int:
    return int(timeout_seconds / MIN_POLL_SECONDS)
