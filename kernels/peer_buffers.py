"""The memory through which tensor-parallel ranks all-reduce inside the norm kernel.

Each rank publishes a token's row in its own memory, and then increments that token's counter in the
memory of every rank. The norm waits until the other ranks' counters have reached its own, and sums
the rows in rank order, so all ranks get the same bits.

Rows alternate between two slots. A rank can publish a token's row n + 2 only after it has read the
others' rows n + 1, which they publish after reading its row n. So no unread row is overwritten,
provided that a norm follows each publication.
"""

from typing import NamedTuple

from torch import Tensor

ROW_SLOT_COUNT = 2


class PeerBuffers(NamedTuple):
    """One rank's view of the buffers of all ranks. The tuples are indexed by rank."""

    rank: int
    rows: tuple[Tensor, ...]  # [token_capacity, ROW_SLOT_COUNT, hidden_size]
    counters: tuple[Tensor, ...]  # int64 [token_capacity, publishing rank], initially zero
    # This rank's entries of the tuples, which a kernel can index only with a constant.
    local_rows: Tensor
    local_counters: Tensor
    # int32 [1], in pinned host memory. A wait gives up if the host sets it, and sets it after
    # `max_poll_count` polls. The sum is then NaN.
    abort_flag: Tensor
    max_poll_count: int
