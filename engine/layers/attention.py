"""Self-attention: QKV projection, RoPE, KV cache write, attention and output projection."""

from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.linear import ColumnParallelLinear, RowParallelLinear, shard_output_dim
from rollout.engine.layers.spec import AttentionSpec, ModelSpec
from rollout.engine.layers.weight_table import ShardSpec, WeightTable
from rollout.kernels.layer_options import QKOptions
from rollout.kernels.ops import GemmOperand
from rollout.kernels.tables import LayerKV


class Attention:
    """Grouped-query attention, sharded across ranks by head.

    `spec` describes the whole model. `qkv_input_size` defaults to its hidden size.
    """

    def __init__(
        self,
        table: WeightTable,
        prefix: str,
        spec: ModelSpec,
        attention_spec: AttentionSpec,
        qkv_input_size: int | None = None,
    ) -> None:
        self._sliding_window = attention_spec.sliding_window
        self._use_rope = attention_spec.use_rope
        self._eps = spec.rms_norm_eps
        self._has_all_heads_norm = attention_spec.qk_norm_scope == "all_heads"
        self._has_gate = spec.has_attention_gate
        self._tp_size = table.tp_size
        rope = spec.get_layer_rope(attention_spec)
        self._uses_sliding_rope = rope is spec.sliding_rope
        # Attention kernels divide the scores by sqrt(head_size). The queries carry any other scale.
        softmax_scale = attention_spec.softmax_scale
        self._qk_options = QKOptions(
            norm_weight_offset=spec.norm_weight_offset,
            is_rope_interleaved=rope.is_interleaved,
            query_scale=1.0 if softmax_scale is None else softmax_scale * spec.head_size**0.5,
        )

        input_size = qkv_input_size or spec.hidden_size
        kv_shard_count = min(table.tp_size, spec.kv_head_count)
        query_shard = shard_output_dim(
            table, spec.query_size + spec.attention_gate_size, input_size
        )
        kv_shard = shard_output_dim(table, spec.kv_size, input_size, kv_shard_count)
        self._local_query_size = query_shard.length
        self.qkv_proj = ColumnParallelLinear(
            table,
            {
                f"{prefix}.q_proj": query_shard,
                f"{prefix}.k_proj": kv_shard,
                f"{prefix}.v_proj": kv_shard,
            },
            has_bias=attention_spec.has_qkv_bias,
            is_quantized=spec.is_quantized,
        )
        self.qk_norm_weights: Tensor | None = None  # [2 or query and KV head count, head size]
        if attention_spec.has_qk_norm:
            query_norm_shard = ShardSpec.replicate(spec.head_size)
            key_norm_shard = query_norm_shard
            if self._has_all_heads_norm:
                query_norm_shard = query_shard._replace(full_shape=(spec.query_size,))
                key_norm_shard = kv_shard._replace(full_shape=(spec.kv_size,))
            norm_shards = {
                f"{prefix}.q_norm.weight": query_norm_shard,
                f"{prefix}.k_norm.weight": key_norm_shard,
            }
            self.qk_norm_weights = table.allocate_fused(norm_shards).view(-1, spec.head_size)
        self._sinks: Tensor | None = None
        if attention_spec.has_sinks:
            sink_shard = shard_output_dim(table, spec.head_count, 1)
            sink_shard = sink_shard._replace(full_shape=(spec.head_count,))
            self._sinks = table.allocate_fused({f"{prefix}.sinks": sink_shard})
        self.o_proj = RowParallelLinear(
            table,
            f"{prefix}.o_proj",
            output_size=spec.hidden_size,
            input_size=spec.query_size,
            has_bias=attention_spec.has_output_bias,
            is_quantized=spec.is_quantized,
        )
        table.lora_layers += [self.qkv_proj.lora, self.o_proj.lora]

    def project_qkv(
        self,
        inputs: GemmOperand,
        slots: Tensor,
        kv: LayerKV,
        activations: Activations,
        context: LayerContext,
    ) -> None:
        """Write keys and values to `slots` of `kv`, and queries to `activations.queries`."""
        partial_sums = context.ops.run_linear(inputs, self.qkv_proj.weight, context.workspace)
        self.qkv_proj.lora.add_delta(inputs, partial_sums, context.lora_batch, context.ops)
        self._apply_rope_and_store_kv(
            partial_sums, self.qkv_proj.bias, slots, kv, activations, context
        )

    def project_kv(
        self,
        inputs: Tensor,
        slots: Tensor,
        kv: LayerKV,
        activations: Activations,
        context: LayerContext,
    ) -> None:
        """Write keys and values to `slots` of `kv`, and skip the queries. Not for FP8 weights."""
        weight = self.qkv_proj.weight
        bias = self.qkv_proj.bias
        assert isinstance(weight, Tensor)
        kv_rows = slice(self._local_query_size, None)
        kv_bias = None if bias is None else bias[kv_rows]
        partial_sums = context.ops.run_linear(inputs, weight[kv_rows], context.workspace)
        without_queries = activations._replace(queries=activations.queries[:, :0])
        self._apply_rope_and_store_kv(partial_sums, kv_bias, slots, kv, without_queries, context)

    def forward(
        self,
        kv: LayerKV,
        attention_function: AttentionFunction,
        activations: Activations,
        context: LayerContext,
    ) -> LinearOutput:
        """Run attention for the queries of `project_qkv`, then the output projection."""
        output = activations.attention_output
        if self._sinks is not None:
            kv = kv._replace(sinks=self._sinks)
        attention_function(activations.queries, kv, self._sliding_window, output)
        if self._has_gate:
            context.ops.apply_output_gate(activations.attention_gates, output.flatten(1))
        gemm_input = activations.prepare_gemm_input(output.flatten(1), context)
        return self.o_proj.forward(gemm_input, context)

    def _apply_rope_and_store_kv(
        self,
        partial_sums: Tensor,
        bias: Tensor | None,
        slots: Tensor,
        kv: LayerKV,
        activations: Activations,
        context: LayerContext,
    ) -> None:
        cos_sin = activations.sliding_cos_sin if self._uses_sliding_rope else activations.cos_sin
        options = self._qk_options
        has_queries = activations.queries.shape[1] > 0
        if self._has_gate and has_queries:
            options = options._replace(output_gates=activations.attention_gates)
        if self._has_all_heads_norm:
            # The mean over ranks is also correct if they replicate KV heads.
            mean_squares = activations.qk_mean_squares
            context.ops.compute_qk_mean_squares(
                partial_sums, bias, self._local_query_size, 1 / self._tp_size, mean_squares
            )
            if context.communicator is not None:
                context.communicator.all_reduce(mean_squares)
            options = options._replace(mean_squares=mean_squares)
        context.ops.apply_rope_and_store_kv(
            partial_sums,
            bias,
            self.qk_norm_weights,
            self._eps,
            cos_sin if self._use_rope else None,
            kv.select_slots(slots),
            kv,
            activations.queries,
            options,
        )
