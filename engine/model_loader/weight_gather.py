"""Reassembles a weight from its tensor-parallel shards, for inspection and checksums."""

import torch
from torch import Tensor

from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.layers.weight_table import ShardSpec, WeightTable


def gather_weight(
    tp_group: RankGroup,
    table: WeightTable,
    names: list[str],
    shape: tuple[int, ...],
    row_count: int | None,
) -> Tensor:
    """Return the tensor of `shape` that concatenates the named weights, on every rank's host.

    If `row_count` is given, only that many leading rows (or experts) are returned.
    """
    if len(names) == 1 and len(shape) < 3:
        return _gather_rows(tp_group, table, names[0], row_count)
    components = [_gather_rows(tp_group, table, name, row_count=None) for name in names]
    return torch.cat(components).view(shape)[:row_count]


def _gather_rows(
    tp_group: RankGroup, table: WeightTable, name: str, row_count: int | None
) -> Tensor:
    shard = table.shards[name]
    local_values = table.get_local_values(name)
    gathered_row_count = len(range(shard.full_shape[0])[:row_count])
    gathered = torch.empty(
        gathered_row_count, *shard.full_shape[1:], dtype=local_values.dtype, device="cpu"
    )
    source, destination = shard.get_overlap(local_values, gathered)
    destination.copy_(source)
    if tp_group.size == 1:
        return gathered

    local_bytes = destination.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    messages = tp_group.all_gather_object(
        "weight", (shard, local_bytes), tuple[ShardSpec, bytearray]
    )
    for peer_shard, peer_bytes in messages:
        if peer_bytes:
            index_range = peer_shard.index_range
            destination = gathered[index_range] if peer_shard.dim == 0 else gathered[:, index_range]
            peer_values = torch.frombuffer(peer_bytes, dtype=gathered.dtype)
            destination.copy_(peer_values.view(destination.shape))
    return gathered
