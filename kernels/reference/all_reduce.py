"""The two halves of the all-reduce through `PeerBuffers`, for ranks that are threads."""

import time

import torch
from torch import Tensor

from rollout.kernels.peer_buffers import ROW_SLOT_COUNT, PeerBuffers

POLL_SECONDS = 1e-4


def publish_partial_sums(partial_sums: Tensor, peers: PeerBuffers) -> None:
    token_count = partial_sums.shape[1]
    publication_counts = peers.local_counters[:token_count, peers.rank] + 1
    row_indices = _get_row_indices(publication_counts)
    peers.local_rows[row_indices] = partial_sums.float().sum(0).to(peers.local_rows.dtype)
    for counters in peers.counters:
        counters[:token_count, peers.rank] = publication_counts


def sum_published_rows(peers: PeerBuffers, token_count: int) -> Tensor:
    """Wait for every rank's rows, and return their sum in fp32."""
    counters = peers.local_counters[:token_count]
    publication_counts = counters[:, peers.rank]
    poll_count = 0
    while (counters < publication_counts[:, None]).any():
        if peers.abort_flag.item() or poll_count == peers.max_poll_count:
            peers.abort_flag.fill_(1)
            return torch.full((token_count, peers.local_rows.shape[2]), torch.nan, device="cpu")
        poll_count += 1
        time.sleep(POLL_SECONDS)
    row_indices = _get_row_indices(publication_counts)
    first_rows, *other_rows = (rows[row_indices].float() for rows in peers.rows)
    return sum(other_rows, first_rows)


def _get_row_indices(publication_counts: Tensor) -> tuple[Tensor, Tensor]:
    token_indices = torch.arange(len(publication_counts), device="cpu")
    return token_indices, publication_counts % ROW_SLOT_COUNT
