"""Divides the experts of a layer among tensor-parallel ranks."""

from rollout.engine.layers.weight_table import ShardSpec, WeightTable


class ExpertShard:
    """The part of a layer's experts that the rank of `table` holds.

    The ranks form `ep_size` groups of consecutive ranks. Each group holds a range of the experts,
    and splits each one's intermediate size among its ranks. With `ep_size=1`, the ranks have equal
    work for any routing.

    Attributes:
        expert_ids: The experts of this rank's group.
        width_index: This rank's index in its group.
    """

    def __init__(self, table: WeightTable, expert_count: int, ep_size: int) -> None:
        group_count = min(ep_size, table.tp_size)  # An unsharded table holds the whole model.
        self._group_size = table.tp_size // group_count
        group_index, self.width_index = divmod(table.tp_rank, self._group_size)
        local_count = expert_count // group_count
        self.expert_ids = range(group_index * local_count, (group_index + 1) * local_count)

    def shard_matrix(self, row_count: int, column_count: int, dim: int) -> ShardSpec:
        """Return this rank's shard of a matrix whose dimension `dim` is the intermediate one."""
        full_shape = (row_count, column_count)
        length = full_shape[dim] // self._group_size
        return ShardSpec(
            full_shape=full_shape, dim=dim, start=self.width_index * length, length=length
        )
