"""The layers of a decoder: attention or Gated DeltaNet, then a feed-forward network."""

from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.attention.gated_delta_backend import GatedDeltaBatch
from rollout.engine.layers.attention import Attention
from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.gated_delta import GatedDeltaNet
from rollout.engine.layers.latent_attention import LatentAttention
from rollout.engine.layers.mlp import DenseFFN, GatedMLP
from rollout.engine.layers.moe import MoE
from rollout.engine.layers.norm import RMSNorm
from rollout.engine.layers.spec import LayerSpec, ModelSpec, MoESpec
from rollout.engine.layers.weight_table import WeightTable
from rollout.kernels.ops import GemmOperand
from rollout.kernels.tables import LayerKV


class BaseLayer:
    """The part of a layer that follows its token mixer."""

    def __init__(
        self, table: WeightTable, prefix: str, spec: ModelSpec, layer_spec: LayerSpec
    ) -> None:
        names = layer_spec.norm_names
        self.post_attention_norm = _create_norm(table, prefix, names.ffn_input, spec)
        self._attention_output_norm = _create_norm(table, prefix, names.attention_output, spec)
        self._ffn_output_norm = _create_norm(table, prefix, names.ffn_output, spec)
        self._residual_scale = layer_spec.residual_scale
        self.ffn: DenseFFN | MoE
        if isinstance(layer_spec.ffn, MoESpec):
            self.ffn = MoE(table, f"{prefix}.mlp", spec, layer_spec.ffn)
        else:
            self.ffn = GatedMLP(table, f"{prefix}.mlp", spec, layer_spec.ffn)

    def _forward_ffn(
        self,
        mixer_output: LinearOutput,
        slots: Tensor,
        page_size: int,
        activations: Activations,
        context: LayerContext,
        routed_experts: Tensor | None,
    ) -> LinearOutput:
        addend = self._make_addend(mixer_output, self._attention_output_norm)
        residual = activations.residual
        if isinstance(self.ffn, MoE):
            # The router needs an unquantized input, so the MoE kernels quantize it themselves.
            normed = activations.normed
            self.post_attention_norm.forward(addend, residual, normed, context)
            output = self.ffn.forward(
                normed, slots, page_size, routed_experts, activations, context
            )
        else:
            mlp_input = activations.get_gemm_input_buffer(activations.normed)
            self.post_attention_norm.forward(addend, residual, mlp_input, context)
            output = self.ffn.forward(mlp_input, activations, context)
        return self._make_addend(output, self._ffn_output_norm)

    def _make_addend(self, output: LinearOutput, output_norm: RMSNorm) -> LinearOutput:
        """Attach the output norm and the scale, which the next norm's kernel applies."""
        return output._replace(norm_weight=output_norm.weight, scale=self._residual_scale)


class DecoderLayer(BaseLayer):
    """Attention and a feed-forward network, with the RMS norms of `LayerSpec.norm_names`.

    The caller runs `input_norm.forward`, `attention.project_qkv` and `forward_from_attention`, in
    that order. They are separate calls because a prefill may stop after the KV cache write, and
    because a draft model builds its own QKV input.
    """

    def __init__(
        self,
        table: WeightTable,
        prefix: str,
        spec: ModelSpec,
        layer_spec: LayerSpec,
        qkv_input_size: int | None = None,
    ) -> None:
        self.input_norm = _create_norm(table, prefix, layer_spec.norm_names.attention_input, spec)
        self.attention: Attention | LatentAttention
        if spec.latent is None:
            self.attention = Attention(
                table, f"{prefix}.self_attn", spec, layer_spec.attention, qkv_input_size
            )
        else:
            self.attention = LatentAttention(table, f"{prefix}.self_attn", spec, spec.latent)
        super().__init__(table, prefix, spec, layer_spec)

    def forward_from_attention(
        self,
        slots: Tensor,
        kv: LayerKV,
        attention_function: AttentionFunction,
        activations: Activations,
        context: LayerContext,
        routed_experts: Tensor | None = None,
    ) -> LinearOutput:
        """Run the layer from attention onward. The next norm adds the result to the residual."""
        attention_output = self.attention.forward(kv, attention_function, activations, context)
        page_size = kv.k.shape[2]
        return self._forward_ffn(
            attention_output, slots, page_size, activations, context, routed_experts
        )


class RecurrentLayer(BaseLayer):
    """Gated DeltaNet and a feed-forward network. The caller runs `input_norm.forward` first."""

    def __init__(self, table: WeightTable, prefix: str, spec: ModelSpec, layer_index: int) -> None:
        layer_spec = spec.layers[layer_index]
        state_index = sum(layer.is_recurrent for layer in spec.layers[:layer_index])
        self.input_norm = _create_norm(table, prefix, layer_spec.norm_names.attention_input, spec)
        self._mixer = GatedDeltaNet(table, f"{prefix}.linear_attn", spec, state_index)
        super().__init__(table, prefix, spec, layer_spec)

    def forward(
        self,
        x: GemmOperand,
        slots: Tensor,
        page_size: int,
        batch: GatedDeltaBatch,
        activations: Activations,
        context: LayerContext,
        routed_experts: Tensor | None,
    ) -> LinearOutput:
        output = self._mixer.forward(x, batch, activations, context)
        return self._forward_ffn(output, slots, page_size, activations, context, routed_experts)


def _create_norm(table: WeightTable, prefix: str, module: str | None, spec: ModelSpec) -> RMSNorm:
    name = None if module is None else f"{prefix}.{module}.weight"
    return RMSNorm(table, name, spec.hidden_size, spec.rms_norm_eps, spec.norm_weight_offset)
