"""The two halves of the all-reduce through `PeerBuffers`. The second runs in the norm kernel.

The first half never waits, so no order in which the GPU starts programs can cause a deadlock.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import peer_buffers
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.partial_sums import add_partial_sums
from rollout.kernels.peer_buffers import PeerBuffers

ROW_SLOT_COUNT = tl.constexpr(peer_buffers.ROW_SLOT_COUNT)
# The abort flag is in host memory, so reading it at every poll would delay the end of a wait.
POLLS_PER_ABORT_CHECK = tl.constexpr(1024)


def publish_partial_sums(partial_sums: Tensor, peers: PeerBuffers) -> None:
    split_k, token_count, hidden_size = partial_sums.shape
    block_size = triton.next_power_of_2(hidden_size)
    launch_kernel(
        _publish_kernel,
        (token_count,),
        partial_sums,
        peers,
        SPLIT_K=split_k,
        HIDDEN_SIZE=hidden_size,
        BLOCK_SIZE=block_size,
        BLOCK_RANKS=triton.next_power_of_2(len(peers.rows)),
        num_warps=min(max(block_size // 512, 1), 16),
    )


@triton.jit
def _get_row_offset(publication_count: tl.tensor, HIDDEN_SIZE: tl.constexpr) -> tl.tensor:
    slot = (publication_count % ROW_SLOT_COUNT).to(tl.int32)
    return (tl.program_id(0) * ROW_SLOT_COUNT + slot) * HIDDEN_SIZE


@triton.jit
def _publish_kernel(
    partial_sums_ptr: tl.tensor,
    peers: PeerBuffers,
    SPLIT_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
) -> None:
    RANK_COUNT: tl.constexpr = len(peers.rows)
    columns = tl.arange(0, BLOCK_SIZE)
    mask = columns < HIDDEN_SIZE
    counter_offset = tl.program_id(0) * RANK_COUNT + peers.rank
    wait_for_inputs()
    publication_count = tl.load(peers.local_counters + counter_offset) + 1
    row = add_partial_sums(partial_sums_ptr, columns, mask, None, SPLIT_K, HIDDEN_SIZE)
    row_ptr = peers.local_rows + _get_row_offset(publication_count, HIDDEN_SIZE)
    tl.store(row_ptr + columns, row, mask=mask)

    # A single instruction signals all ranks, since each release waits for all earlier stores.
    ranks = tl.arange(0, BLOCK_RANKS)
    counter_ptrs = peers.local_counters + tl.zeros_like(ranks)
    for rank in tl.static_range(RANK_COUNT):
        counter_ptrs = tl.where(ranks == rank, peers.counters[rank], counter_ptrs)
    tl.debug_barrier()
    tl.atomic_xchg(
        counter_ptrs + counter_offset,
        publication_count,
        mask=ranks < RANK_COUNT,
        sem="release",
        scope="sys",
    )


@triton.jit
def _load_acquire(ptr: tl.tensor) -> tl.tensor:
    """Triton compiles this to an acquire load by one thread, whose result all threads receive."""
    return tl.atomic_add(ptr, 0, sem="acquire", scope="sys")


@triton.jit
def _wait_for_counter(
    counter_ptr: tl.tensor, min_count: tl.tensor, peers: PeerBuffers
) -> tl.tensor:
    """Return whether the counter has reached `min_count`."""
    is_pending = _load_acquire(counter_ptr) < min_count
    should_poll = is_pending
    poll_count = tl.zeros((), tl.int64)
    while should_poll:
        poll_count += 1
        is_pending = _load_acquire(counter_ptr) < min_count
        should_poll = is_pending & (poll_count < peers.max_poll_count)
        if poll_count % POLLS_PER_ABORT_CHECK == 0:
            should_poll &= _load_acquire(peers.abort_flag) == 0
    return is_pending == 0


@triton.jit
def sum_published_rows(
    peers: PeerBuffers, columns: tl.tensor, mask: tl.tensor, HIDDEN_SIZE: tl.constexpr
) -> tl.tensor:
    """Wait for every rank's row of this program's token, and return their sum."""
    RANK_COUNT: tl.constexpr = len(peers.rows)
    counters_ptr = peers.local_counters + tl.program_id(0) * RANK_COUNT
    publication_count = tl.load(counters_ptr + peers.rank)
    is_complete = tl.full((), True, tl.int1)
    for distance in tl.static_range(1, RANK_COUNT):
        counter_ptr = counters_ptr + (peers.rank + distance) % RANK_COUNT
        is_complete &= _wait_for_counter(counter_ptr, publication_count, peers)
    tl.store(peers.abort_flag, 1, mask=is_complete == 0)

    offsets = _get_row_offset(publication_count, HIDDEN_SIZE) + columns
    total = tl.zeros(columns.shape, tl.float32)
    for rank in tl.static_range(RANK_COUNT):
        total += tl.load(peers.rows[rank] + offsets, mask=mask, other=0.0, cache_modifier=".cg")
    return tl.where(is_complete, total, float("nan"))
