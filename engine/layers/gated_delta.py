"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next."""

import torch

from rollout.engine.attention.gated_delta_backend import GatedDeltaBatch
from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.linear import RowParallelLinear, shard_output_dim
from rollout.engine.layers.spec import GatedDeltaSpec, ModelSpec
from rollout.engine.layers.weight_table import ConcatenatedWeight, ShardSpec, WeightTable
from rollout.kernels.gated_delta import GatedDeltaWeights
from rollout.kernels.ops import GemmOperand


class GatedDeltaNet:
    """The projections and parameters of one layer, sharded across ranks by head.

    `spec` describes the whole model. `state_index` counts the recurrent layers before this one.
    """

    def __init__(self, table: WeightTable, prefix: str, spec: ModelSpec, state_index: int) -> None:
        delta_spec = spec.gated_delta
        assert delta_spec is not None
        self._state_index = state_index
        self._in_proj_weight = table.allocate_matrix(
            _shard_in_proj(table, prefix, delta_spec, spec.hidden_size), spec.is_quantized
        )
        tap_count = delta_spec.conv_tap_count
        conv_shards = _shard_qkv(table, f"{prefix}.conv1d", delta_spec, (1, tap_count))
        local_head_count = delta_spec.value_head_count // table.tp_size
        head_shard = ShardSpec(
            full_shape=(delta_spec.value_head_count,),
            dim=0,
            start=table.tp_rank * local_head_count,
            length=local_head_count,
        )
        self._weights = GatedDeltaWeights(
            conv=table.allocate_fused(conv_shards),
            a_log=table.allocate_fused({f"{prefix}.A_log": head_shard}, torch.float32),
            dt_bias=table.allocate_fused({f"{prefix}.dt_bias": head_shard}, torch.float32),
            norm=table.allocate_replicated(
                f"{prefix}.norm.weight", delta_spec.head_size, dtype=torch.float32
            ),
            eps=spec.rms_norm_eps,
            group_count=(
                delta_spec.key_head_count // table.tp_size if delta_spec.is_interleaved else 1
            ),
        )
        self._out_proj = RowParallelLinear(
            table,
            f"{prefix}.out_proj",
            output_size=spec.hidden_size,
            input_size=delta_spec.value_size,
            has_bias=False,
            is_quantized=spec.is_quantized,
        )

    def forward(
        self,
        x: GemmOperand,
        batch: GatedDeltaBatch,
        activations: Activations,
        context: LayerContext,
    ) -> LinearOutput:
        partial_sums = context.ops.run_linear(x, self._in_proj_weight, context.workspace)
        context.ops.run_gated_delta(
            partial_sums,
            self._weights,
            batch.layer_states[self._state_index],
            batch.metadata,
            batch.activations,
            context.workspace,
        )
        output = batch.activations.output.flatten(1)
        return self._out_proj.forward(activations.prepare_gemm_input(output, context), context)


def _shard_in_proj(
    table: WeightTable, prefix: str, spec: GatedDeltaSpec, hidden_size: int
) -> dict[str, ShardSpec]:
    """Return the shards of the input projections, in the order of their output columns."""
    if spec.is_interleaved:
        head_rows = 2 * (spec.key_size + spec.value_size)
        scalar_rows = 2 * spec.value_head_count
        return {
            f"{prefix}.in_proj_qkvz.weight": shard_output_dim(table, head_rows, hidden_size),
            f"{prefix}.in_proj_ba.weight": shard_output_dim(table, scalar_rows, hidden_size),
        }
    scalar_shard = shard_output_dim(table, spec.value_head_count, hidden_size)
    return _shard_qkv(table, f"{prefix}.in_proj_qkv", spec, (hidden_size,)) | {
        f"{prefix}.in_proj_z.weight": shard_output_dim(table, spec.value_size, hidden_size),
        f"{prefix}.in_proj_b.weight": scalar_shard,
        f"{prefix}.in_proj_a.weight": scalar_shard,
    }


def _shard_qkv(
    table: WeightTable, module: str, spec: GatedDeltaSpec, row_shape: tuple[int, ...]
) -> dict[str, ShardSpec]:
    """Split a module's weight into its query, key and value rows, and shard each part by head."""
    row_counts = {"query": spec.key_size, "key": spec.key_size, "value": spec.value_size}
    shards = {
        f"{module}.{part}.weight": shard_output_dim(table, row_count, row_shape[-1])
        for part, row_count in row_counts.items()
    }
    table.concatenated_weights[f"{module}.weight"] = ConcatenatedWeight(
        shape=(sum(row_counts.values()), *row_shape), component_names=list(shards)
    )
    return shards
