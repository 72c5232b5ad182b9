"""Column-parallel and row-parallel linear layers, in the model's dtype or in FP8."""

from torch import Tensor

from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.context import LayerContext, LinearOutput
from rollout.engine.layers.lora import LoraLayer
from rollout.engine.layers.weight_table import ShardSpec, WeightTable
from rollout.kernels.ops import GemmOperand, KernelOps


def shard_output_dim(
    table: WeightTable, output_size: int, input_size: int, shard_count: int | None = None
) -> ShardSpec:
    """Return this rank's shard of a column-parallel weight, which is a range of its rows.

    `shard_count` defaults to the number of ranks. If it is less, adjacent ranks share a shard.
    """
    shard_count = shard_count or table.tp_size
    shard_index = table.tp_rank * shard_count // table.tp_size
    length = output_size // shard_count
    return ShardSpec(
        full_shape=(output_size, input_size), dim=0, start=shard_index * length, length=length
    )


def shard_input_dim(table: WeightTable, output_size: int, input_size: int) -> ShardSpec:
    """Return this rank's shard of a row-parallel weight, which is a range of its columns."""
    length = input_size // table.tp_size
    return ShardSpec(
        full_shape=(output_size, input_size), dim=1, start=table.tp_rank * length, length=length
    )


class ColumnParallelLinear:
    """Projections of one input, fused into one GEMM. Each rank computes part of each output.

    `shards` maps module names, such as "model.layers.0.mlp.up_proj", to `shard_output_dim` results.
    """

    def __init__(
        self,
        table: WeightTable,
        shards: dict[str, ShardSpec],
        *,
        has_bias: bool,
        is_quantized: bool,
    ) -> None:
        weight_shards = {f"{module}.weight": shard for module, shard in shards.items()}
        self.weight = table.allocate_matrix(weight_shards, is_quantized)
        self.lora = LoraLayer(weight_shards)
        self.bias: Tensor | None = None
        if has_bias:
            bias_shards = {
                f"{module}.bias": shard._replace(full_shape=shard.full_shape[:1])
                for module, shard in shards.items()
            }
            self.bias = table.allocate_fused(bias_shards)


class RowParallelLinear:
    """A projection whose input features are split across ranks, and whose output is all-reduced."""

    def __init__(
        self,
        table: WeightTable,
        module: str,
        *,
        output_size: int,
        input_size: int,
        has_bias: bool,
        is_quantized: bool,
    ) -> None:
        shard = shard_input_dim(table, output_size, input_size)
        self.weight = table.allocate_matrix({f"{module}.weight": shard}, is_quantized)
        self.lora = LoraLayer([f"{module}.weight"])
        self.bias = table.allocate_replicated(f"{module}.bias", output_size) if has_bias else None

    def forward(self, x: GemmOperand, context: LayerContext) -> LinearOutput:
        partial_sums = context.ops.run_linear(x, self.weight, context.workspace)
        self.lora.add_delta(x, partial_sums, context.lora_batch, context.ops)
        if context.communicator is None:
            return LinearOutput(partial_sums=partial_sums, bias=self.bias)
        return sum_across_ranks(partial_sums, self.bias, context.ops, context.communicator)


def sum_across_ranks(
    partial_sums: Tensor, bias: Tensor | None, ops: KernelOps, communicator: Communicator
) -> LinearOutput:
    """All-reduce `partial_sums`, now or inside the norm that must consume the result."""
    peers = communicator.get_peer_buffers(partial_sums.shape[1])
    if peers is None:
        partial_sums = all_reduce_partial_sums(partial_sums, communicator)
    else:
        ops.publish_partial_sums(partial_sums, peers)
    return LinearOutput(partial_sums=partial_sums, bias=bias, peers=peers)


def all_reduce_partial_sums(partial_sums: Tensor, communicator: Communicator) -> Tensor:
    """Return the sum over split-K and the ranks as one partial sum, a view of `partial_sums`."""
    # Reduce split-K locally first, so that the ranks exchange only one tensor.
    total = partial_sums[0]
    for partial_sum in partial_sums[1:]:
        total += partial_sum
    communicator.all_reduce(total)
    return partial_sums[:1]
