"""The dense feed-forward network."""

from typing import Protocol

from torch import Tensor

from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.linear import ColumnParallelLinear, RowParallelLinear, shard_output_dim
from rollout.engine.layers.spec import MLPSpec, ModelSpec
from rollout.engine.layers.weight_table import WeightTable
from rollout.kernels.ops import GemmOperand


class DenseFFN(Protocol):
    def forward(
        self, x: GemmOperand, activations: Activations, context: LayerContext
    ) -> LinearOutput: ...


class GatedMLP:
    """Computes `down_proj(act(gate_proj(x)) * up_proj(x))`, sharded by intermediate feature."""

    def __init__(self, table: WeightTable, prefix: str, spec: ModelSpec, mlp_spec: MLPSpec) -> None:
        shard = shard_output_dim(table, mlp_spec.intermediate_size, spec.hidden_size)
        self._local_intermediate_size = shard.length
        self._activation = mlp_spec.activation
        self.gate_up_proj = ColumnParallelLinear(
            table,
            {f"{prefix}.gate_proj": shard, f"{prefix}.up_proj": shard},
            has_bias=mlp_spec.has_bias,
            is_quantized=spec.is_quantized,
        )
        self.down_proj = RowParallelLinear(
            table,
            f"{prefix}.down_proj",
            output_size=spec.hidden_size,
            input_size=mlp_spec.intermediate_size,
            has_bias=mlp_spec.has_bias,
            is_quantized=spec.is_quantized,
        )
        table.lora_layers += [self.gate_up_proj.lora, self.down_proj.lora]

    def forward(
        self, x: GemmOperand, activations: Activations, context: LayerContext
    ) -> LinearOutput:
        hidden = activations.get_mlp_hidden(self._local_intermediate_size)
        weight = self.gate_up_proj.weight
        bias = self.gate_up_proj.bias
        if context.lora_batch is None:
            context.ops.run_swiglu_linear(
                x, weight, bias, context.workspace, hidden, self._activation
            )
        else:  # The delta precedes the activation, so the GEMM cannot apply that.
            lora_weights = self.gate_up_proj.lora.weights
            assert isinstance(x, Tensor) and lora_weights is not None
            partial_sums = context.ops.run_linear(x, weight, context.workspace)
            context.ops.apply_lora_swiglu(
                x, lora_weights, context.lora_batch, partial_sums, bias, hidden, self._activation
            )
        return self.down_proj.forward(activations.prepare_gemm_input(hidden, context), context)
