"""Multi-head latent attention (MLA). Its KV up-projection is absorbed into queries and outputs."""

from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.layers.context import Activations, LayerContext, LinearOutput, view_buffer
from rollout.engine.layers.linear import ColumnParallelLinear, RowParallelLinear, shard_output_dim
from rollout.engine.layers.spec import LatentSpec, ModelSpec
from rollout.engine.layers.weight_table import ShardSpec, WeightTable
from rollout.kernels.layer_options import LatentWeights
from rollout.kernels.ops import GemmOperand
from rollout.kernels.tables import LayerKV

# transformers uses this value for both latent norms, whatever `rms_norm_eps` is.
LATENT_NORM_EPS = 1e-6


class LatentAttention:
    """Attention over one KV head: the key is [latent, rotary key], and the value is the latent.

    Query heads are sharded across ranks, and every rank stores the whole latent. The absorbed
    matrices are views of `kv_b_proj`, so a weight update leaves nothing to recompute.
    """

    def __init__(
        self, table: WeightTable, prefix: str, spec: ModelSpec, latent: LatentSpec
    ) -> None:
        def create_linear(shards: dict[str, ShardSpec]) -> ColumnParallelLinear:
            return ColumnParallelLinear(
                table, shards, has_bias=False, is_quantized=spec.is_quantized
            )

        hidden_size = spec.hidden_size
        query_size = spec.head_count * (latent.nope_size + spec.rope.rotary_size)
        kv_a_shards = {
            f"{prefix}.kv_a_proj_with_mqa": ShardSpec.replicate(spec.head_size, hidden_size)
        }
        self._query_rank = latent.query_rank
        self._q_b_proj: ColumnParallelLinear | None = None
        query_norm = None
        if latent.query_rank:
            q_a_shard = ShardSpec.replicate(latent.query_rank, hidden_size)
            self._input_proj = create_linear({f"{prefix}.q_a_proj": q_a_shard} | kv_a_shards)
            query_norm = table.allocate_replicated(
                f"{prefix}.q_a_layernorm.weight", latent.query_rank
            )
            q_b_shard = shard_output_dim(table, query_size, latent.query_rank)
            self._q_b_proj = create_linear({f"{prefix}.q_b_proj": q_b_shard})
        else:
            query_shard = shard_output_dim(table, query_size, hidden_size)
            self._input_proj = create_linear({f"{prefix}.q_proj": query_shard} | kv_a_shards)

        # Never quantized: the key half is applied transposed, which row scales do not allow.
        rows_per_head = latent.nope_size + latent.value_size
        kv_b_shard = shard_output_dim(table, spec.head_count * rows_per_head, latent.kv_rank)
        kv_b = table.allocate_fused({f"{prefix}.kv_b_proj.weight": kv_b_shard})
        kv_b = kv_b.unflatten(0, (-1, rows_per_head))
        self._weights = LatentWeights(
            key_up=kv_b[:, : latent.nope_size],
            value_up=kv_b[:, latent.nope_size :],
            kv_norm=table.allocate_replicated(f"{prefix}.kv_a_layernorm.weight", latent.kv_rank),
            query_norm=query_norm,
            eps=LATENT_NORM_EPS,
            is_rope_interleaved=spec.rope.is_interleaved,
            # Attention kernels divide the scores by sqrt(head_size).
            query_scale=latent.softmax_scale * spec.head_size**0.5,
        )
        self.o_proj = RowParallelLinear(
            table,
            f"{prefix}.o_proj",
            output_size=hidden_size,
            input_size=spec.head_count * latent.value_size,
            has_bias=False,
            is_quantized=spec.is_quantized,
        )

    def project_qkv(
        self,
        inputs: GemmOperand,
        slots: Tensor,
        kv: LayerKV,
        activations: Activations,
        context: LayerContext,
    ) -> None:
        """Write the keys to `slots` of `kv`, and queries to `activations.queries`."""
        partial_sums = self.project_kv(inputs, slots, kv, activations, context)
        if self._q_b_proj is not None:
            query_latents = self._view_query_latents(activations)
            gemm_input = activations.prepare_gemm_input(query_latents, context)
            weight = self._q_b_proj.weight
            partial_sums = context.ops.run_linear(gemm_input, weight, context.workspace)
        context.ops.absorb_queries(
            partial_sums, self._weights, activations.cos_sin, activations.queries
        )

    def project_kv(
        self,
        inputs: GemmOperand,
        slots: Tensor,
        kv: LayerKV,
        activations: Activations,
        context: LayerContext,
    ) -> Tensor:
        """Write the keys to `slots` of `kv`, and return the input projection's partial sums."""
        partial_sums = context.ops.run_linear(inputs, self._input_proj.weight, context.workspace)
        query_latents = self._view_query_latents(activations)
        context.ops.store_latent_kv(
            partial_sums, self._weights, activations.cos_sin, slots, kv, query_latents
        )
        return partial_sums

    def forward(
        self,
        kv: LayerKV,
        attention_function: AttentionFunction,
        activations: Activations,
        context: LayerContext,
    ) -> LinearOutput:
        """Run attention for the queries of `project_qkv`, then the output projection."""
        queries = activations.queries
        token_count = len(queries)
        head_count, value_size, kv_rank = self._weights.value_up.shape
        latent_outputs = view_buffer(activations.attention_output, token_count, head_count, kv_rank)
        attention_function(queries, kv, 0, latent_outputs)
        outputs = view_buffer(queries, token_count, head_count, value_size)
        context.ops.expand_values(latent_outputs, self._weights, outputs)
        gemm_input = activations.prepare_gemm_input(outputs.flatten(1), context)
        return self.o_proj.forward(gemm_input, context)

    def _view_query_latents(self, activations: Activations) -> Tensor:
        """They overwrite the layer's input, which only the input projection reads."""
        return view_buffer(activations.normed, len(activations.normed), self._query_rank)
