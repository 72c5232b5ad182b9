"""The `DraftNetwork` of an MTP head.

Routed experts have no backward pass. So a head with experts trains only the weights that no expert
reads in the same pass: its shared expert and its final norm.
"""

import torch
from torch import Tensor

from rollout.engine.layers.context import LayerContext
from rollout.engine.layers.moe import MoE
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.models.mtp import MtpWeights
from rollout.engine.spec_decode.training.attention import UnrolledAttention, get_pass_token_counts
from rollout.engine.spec_decode.training.feature_buffer import TrainingBatch
from rollout.engine.spec_decode.training.layers import (
    NetworkWeights,
    RopeFrequencies,
    TrainableAttention,
    TrainableLatentAttention,
    TrainableMLP,
)
from rollout.engine.spec_decode.training.network import DraftPass


def get_trainable_prefixes(spec: ModelSpec) -> tuple[str, ...]:
    """Return the prefixes of the names of a head's trainable weights."""
    mtp = spec.mtp
    assert mtp is not None
    if spec.moe is None:
        return (mtp.prefix,)
    return (f"{mtp.layer_module}.mlp.shared_expert", f"{mtp.final_norm_module}.")


class MtpNetwork:
    """`context.workspace` must fit the experts of `max_token_count` tokens."""

    def __init__(self, head: MtpWeights, context: LayerContext, max_token_count: int) -> None:
        assert head.spec.mtp is not None
        self._spec = head.spec
        self._mtp = head.spec.mtp
        self._ffn = head.layer.ffn
        self._context = context
        self._engine_dtype = head.table.dtype
        self._max_token_count = max_token_count
        self._rope_frequencies = RopeFrequencies(head.spec.rope, context.workspace.device)
        # The MoE kernels read the router and the routed experts.
        skipped_prefixes = (*get_trainable_prefixes(head.spec), f"{self._mtp.layer_module}.mlp.")
        self._frozen_weights = {
            name: tensor
            for name, tensor in head.table.tensors.items()
            if not name.startswith(skipped_prefixes)
        }

    def prepare_interval(self) -> None:
        pass

    def compute_passes(self, batch: TrainingBatch, weights: dict[str, Tensor]) -> list[DraftPass]:
        spec = self._spec
        mtp = self._mtp
        dtype = batch.embeddings.dtype
        frozen_weights = {name: tensor.to(dtype) for name, tensor in self._frozen_weights.items()}
        modules = NetworkWeights(frozen_weights | weights, spec)
        rotation = self._rope_frequencies.compute_rotation(batch.positions, dtype)
        attend = UnrolledAttention(batch, spec.layers[0].attention.sliding_window).run_next_pass
        attention = self._create_attention(modules)
        projection = modules.make_linear(mtp.projection_module)
        embeddings = modules.apply_norm(batch.embeddings, mtp.embedding_norm_module)
        hidden_states = batch.aux_hidden_states
        mlp = self._create_mlp(modules)

        passes = []
        for token_count in get_pass_token_counts(batch):
            normed = modules.apply_norm(hidden_states[:token_count], mtp.hidden_norm_module)
            inputs = [embeddings[:token_count], normed]
            if mtp.is_hidden_state_first:
                inputs.reverse()
            residual = projection(torch.cat(inputs, dim=1))
            normed = modules.apply_norm(residual, f"{mtp.layer_module}.input_layernorm")
            residual = residual + attention.forward(normed, rotation, attend)
            normed = modules.apply_norm(residual, f"{mtp.layer_module}.post_attention_layernorm")
            residual = residual + self._run_ffn(normed, mlp, modules)
            output = modules.apply_norm(residual, mtp.final_norm_module)
            passes.append(DraftPass(hidden_states=output, token_indices=slice(token_count)))
            # In the next pass, each token reads the output of the token before it.
            hidden_states = (output if spec.moe is None else output.detach()).roll(1, 0)
        return passes

    def _create_attention(
        self, modules: NetworkWeights
    ) -> TrainableAttention | TrainableLatentAttention:
        module = f"{self._mtp.layer_module}.self_attn"
        if self._spec.latent is not None:
            return TrainableLatentAttention(modules, module, self._spec)
        return TrainableAttention(modules, module, self._spec, self._spec.layers[0].attention)

    def _create_mlp(self, modules: NetworkWeights) -> TrainableMLP | None:
        """Return the dense MLP or the shared expert, if there is either."""
        module = f"{self._mtp.layer_module}.mlp"
        moe = self._spec.moe
        if moe is None:
            return TrainableMLP(modules, module)
        if moe.shared_expert is None:
            return None
        name = "shared_expert" if moe.has_shared_expert_gate else "shared_experts"
        return TrainableMLP(modules, f"{module}.{name}")

    def _run_ffn(self, x: Tensor, mlp: TrainableMLP | None, modules: NetworkWeights) -> Tensor:
        if mlp is None:
            return self._run_routed_experts(x)
        output = mlp.forward(x)
        moe = self._spec.moe
        if moe is None:
            return output
        if moe.has_shared_expert_gate:
            gate = modules.make_linear(f"{self._mtp.layer_module}.mlp.shared_expert_gate")
            output = output * gate(x).sigmoid()
        return output + self._run_routed_experts(x)

    def _run_routed_experts(self, x: Tensor) -> Tensor:
        assert isinstance(self._ffn, MoE)
        context = self._context
        outputs = []
        for inputs in x.to(self._engine_dtype).split(self._max_token_count):
            # The kernels skip tokens in the null page, so all tokens get a slot in page 1.
            slots = inputs.new_ones(len(inputs), dtype=torch.int32)
            expert_outputs = context.ops.run_fused_moe(
                inputs, self._ffn.weights, slots, 1, None, context.workspace
            )
            outputs.append(expert_outputs.sum(0))
        return torch.cat(outputs).to(x.dtype)
