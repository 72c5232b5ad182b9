"""The mixture-of-experts feed-forward network."""

import torch
from torch import Tensor

from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.expert_shard import ExpertShard
from rollout.engine.layers.mlp import GatedMLP
from rollout.engine.layers.spec import ModelSpec, MoESpec
from rollout.engine.layers.weight_table import ShardSpec, WeightTable
from rollout.kernels.fp8 import QuantizedTensor
from rollout.kernels.moe import MoEWeights
from rollout.kernels.workspace import slice_workspace_after


class MoE:
    """A router and its experts.

    Every rank routes all tokens and runs its `ExpertShard`, and one all-reduce sums the outputs.
    The router is stored and applied in fp32, because rounding could change the selected experts.
    """

    def __init__(self, table: WeightTable, prefix: str, spec: ModelSpec, moe_spec: MoESpec) -> None:
        if moe_spec.clamped_swiglu is None:
            self.weights = _allocate_weights(table, prefix, spec, moe_spec)
        else:
            self.weights = _allocate_gpt_oss_weights(table, prefix, spec, moe_spec)
        self._shared_expert: GatedMLP | None = None
        self._shared_expert_gate: Tensor | None = None
        if moe_spec.shared_expert is not None:
            module = "shared_expert" if moe_spec.has_shared_expert_gate else "shared_experts"
            self._shared_expert = GatedMLP(
                table, f"{prefix}.{module}", spec, moe_spec.shared_expert
            )
        if moe_spec.has_shared_expert_gate:
            self._shared_expert_gate = table.allocate_replicated(
                f"{prefix}.shared_expert_gate.weight", 1, spec.hidden_size
            )

    def forward(
        self,
        x: Tensor,
        slots: Tensor,
        page_size: int,
        routed_experts: Tensor | None,
        activations: Activations,
        context: LayerContext,
    ) -> LinearOutput:
        """Return the weighted output of each token's experts. May overwrite `x`.

        Padding tokens, whose `slots` are in the null page, are not routed. If `routed_experts`
        ([slots, top_k]) is given, the ids of the selected experts are written to it.
        """
        expert_outputs = context.ops.run_fused_moe(
            x, self.weights, slots, page_size, routed_experts, context.workspace
        )
        if self._shared_expert is not None:
            # The ranks all-reduce the shared expert's output together with the others.
            local_context = context._replace(
                workspace=slice_workspace_after(context.workspace, expert_outputs.nbytes),
                communicator=None,
            )
            gemm_input = activations.prepare_gemm_input(x, context)
            shared_output = self._shared_expert.forward(gemm_input, activations, local_context)
            context.ops.add_shared_expert_output(
                shared_output.partial_sums, x, self._shared_expert_gate, expert_outputs[0]
            )
        if context.communicator is None:
            return LinearOutput(partial_sums=expert_outputs, bias=None)
        peers = context.communicator.get_peer_buffers(len(x))
        if peers is not None:
            context.ops.publish_partial_sums(expert_outputs, peers)
            return LinearOutput(partial_sums=expert_outputs, bias=None, peers=peers)
        if x.is_cuda:
            torch.sum(expert_outputs, 0, out=x)
        else:
            # On the CPU, the summation order of torch.sum depends on the batch size.
            x.copy_(sum(expert_outputs[1:], expert_outputs[0]))
        context.communicator.all_reduce(x)
        return LinearOutput(partial_sums=x[None], bias=None)


def allocate_experts(
    table: WeightTable,
    module: str,
    expert_count: int,
    hidden_size: int,
    intermediate_size: int,
    is_quantized: bool,
    ep_size: int = 1,
) -> tuple[Tensor | QuantizedTensor, Tensor | QuantizedTensor]:
    """Return this rank's gate and up projections as one matrix, and its down projections."""
    expert_shard = ExpertShard(table, expert_count, ep_size)
    gate_up_shard = expert_shard.shard_matrix(intermediate_size, hidden_size, dim=0)
    down_shard = expert_shard.shard_matrix(hidden_size, intermediate_size, dim=1)
    gate_up_shards: dict[str, ShardSpec] = {}
    down_shards: dict[str, ShardSpec] = {}
    for expert_id in range(expert_count):
        is_local = expert_id in expert_shard.expert_ids
        for projection, shards, shard in (
            ("gate_proj", gate_up_shards, gate_up_shard),
            ("up_proj", gate_up_shards, gate_up_shard),
            ("down_proj", down_shards, down_shard),
        ):
            name = f"{module}.{expert_id}.{projection}.weight"
            shards[name] = shard if is_local else shard.make_empty()
    gate_up_matrix = table.allocate_matrix(gate_up_shards, is_quantized)
    return gate_up_matrix, table.allocate_matrix(down_shards, is_quantized)


def _allocate_weights(
    table: WeightTable, prefix: str, spec: ModelSpec, moe_spec: MoESpec
) -> MoEWeights:
    expert_count = moe_spec.expert_count
    router = table.allocate_replicated(
        f"{prefix}.gate.weight", expert_count, spec.hidden_size, dtype=torch.float32
    )
    router_bias = None
    if moe_spec.sigmoid_routing is not None:
        router_bias = table.allocate_replicated(
            f"{prefix}.gate.e_score_correction_bias", expert_count, dtype=torch.float32
        )
    gate_up_matrix, down_matrix = allocate_experts(
        table,
        f"{prefix}.experts",
        expert_count,
        spec.hidden_size,
        moe_spec.intermediate_size,
        spec.is_quantized,
        moe_spec.ep_size,
    )
    expert_ids = ExpertShard(table, expert_count, moe_spec.ep_size).expert_ids
    gate_up, gate_up_scales = _split_by_expert(gate_up_matrix, len(expert_ids))
    down, down_scales = _split_by_expert(down_matrix, len(expert_ids))
    return MoEWeights(
        router=router,
        gate_up=gate_up,
        down=down,
        top_k=moe_spec.top_k,
        renormalize=moe_spec.renormalize,
        gate_up_scales=gate_up_scales,
        down_scales=down_scales,
        sigmoid_routing=moe_spec.sigmoid_routing,
        router_bias=router_bias,
        first_expert=expert_ids.start,
    )


def _allocate_gpt_oss_weights(
    table: WeightTable, prefix: str, spec: ModelSpec, moe_spec: MoESpec
) -> MoEWeights:
    """Store the experts as [outputs, inputs], and register transposed views for the updates."""
    if spec.is_quantized:
        raise ValueError("quantization='fp8' is not supported for the experts of gpt_oss")
    expert_count = moe_spec.expert_count
    hidden_size = spec.hidden_size
    gate_up_size = 2 * moe_spec.intermediate_size
    expert_shard = ExpertShard(table, expert_count, moe_spec.ep_size)
    expert_ids = expert_shard.expert_ids
    local_rows = slice(expert_ids.start, expert_ids.stop)
    gate_up_shard = expert_shard.shard_matrix(hidden_size, gate_up_size, dim=1)
    down_shard = expert_shard.shard_matrix(moe_spec.intermediate_size, hidden_size, dim=0)
    gate_up = table.allocate(table.dtype, len(expert_ids), gate_up_shard.length, hidden_size)
    down = table.allocate(table.dtype, len(expert_ids), hidden_size, down_shard.length)
    for expert_id in range(expert_count):
        for projection, tensor, shard in (
            ("gate_up_proj", gate_up, gate_up_shard),
            ("down_proj", down, down_shard),
        ):
            name = f"{prefix}.experts.{expert_id}.{projection}.weight"
            if expert_id in expert_ids:
                table.register_weight(name, tensor[expert_id - expert_ids.start].T, shard)
            else:
                empty_shard = shard.make_empty()
                table.register_weight(name, tensor[:0].view(empty_shard.local_shape), empty_shard)
    bias_shard = expert_shard.shard_matrix(expert_count, gate_up_size, dim=1)
    gate_up_bias = table.allocate_fused({f"{prefix}.experts.gate_up_proj_bias": bias_shard})
    down_bias = table.allocate_replicated(
        f"{prefix}.experts.down_proj_bias", expert_count, hidden_size
    )
    router = table.allocate_replicated(
        f"{prefix}.gate.weight", expert_count, hidden_size, dtype=torch.float32
    )
    router_bias = table.allocate_replicated(
        f"{prefix}.gate.bias", expert_count, dtype=torch.float32
    )
    return MoEWeights(
        router=router,
        gate_up=gate_up,
        down=down,
        top_k=moe_spec.top_k,
        renormalize=moe_spec.renormalize,
        router_bias=router_bias,
        gate_up_bias=gate_up_bias[local_rows],
        # The outputs of an expert's ranks are summed.
        down_bias=down_bias[local_rows] if expert_shard.width_index == 0 else None,
        clamped_swiglu=moe_spec.clamped_swiglu,
        first_expert=expert_ids.start,
    )


def _split_by_expert(
    matrix: Tensor | QuantizedTensor, expert_count: int
) -> tuple[Tensor, Tensor | None]:
    """Return the data as [experts, rows, columns] and, in FP8, the scales by expert too."""
    if isinstance(matrix, QuantizedTensor):
        return matrix.data.unflatten(0, (expert_count, -1)), matrix.scales.unflatten(
            0, (expert_count, -1)
        )
    return matrix.unflatten(0, (expert_count, -1)), None
