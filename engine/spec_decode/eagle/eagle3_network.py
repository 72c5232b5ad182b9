"""The `DraftNetwork` of EAGLE-3."""

import torch
from torch import Tensor

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.spec_decode.eagle.model import LAYER_NAME, get_layer_name
from rollout.engine.spec_decode.training.attention import UnrolledAttention, get_pass_token_counts
from rollout.engine.spec_decode.training.feature_buffer import TrainingBatch
from rollout.engine.spec_decode.training.layers import (
    NetworkWeights,
    RopeFrequencies,
    RopeRotation,
    TrainableAttention,
    TrainableMLP,
)
from rollout.engine.spec_decode.training.network import DraftPass


class Eagle3Network:
    """The first pass reads the target's hidden states, and each later one the previous output.

    The two flags are those of `Eagle3Config`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device,
        *,
        norm_before_residual: bool,
        norm_output: bool,
    ) -> None:
        self._spec = spec
        self._rope_frequencies = RopeFrequencies(spec.rope, device)
        self._norm_before_residual = norm_before_residual
        self._norm_output = norm_output

    def prepare_interval(self) -> None:
        pass

    def compute_passes(self, batch: TrainingBatch, weights: dict[str, Tensor]) -> list[DraftPass]:
        modules = NetworkWeights(weights, self._spec)
        token_counts = get_pass_token_counts(batch)
        rotation = self._rope_frequencies.compute_rotation(batch.positions, batch.embeddings.dtype)
        first_layer, *later_layers = (
            _UnrolledLayer(modules, self._spec, layer_index, batch, rotation)
            for layer_index in range(self._spec.layer_count)
        )
        embeddings = modules.apply_norm(batch.embeddings, f"{LAYER_NAME}.input_layernorm")
        hidden_states = modules.make_linear("fc")(batch.aux_hidden_states)

        passes = []
        for token_count in token_counts:
            embeddings = embeddings[:token_count]
            hidden_states = hidden_states[:token_count]
            normed = modules.apply_norm(hidden_states, f"{LAYER_NAME}.hidden_norm")
            residual = normed if self._norm_before_residual else hidden_states
            residual = first_layer.run_next_pass(torch.cat([embeddings, normed], dim=1), residual)
            for layer in later_layers:
                normed = modules.apply_norm(residual, f"{layer.name}.input_layernorm")
                residual = layer.run_next_pass(normed, residual)
            output = modules.apply_norm(residual, "norm")
            passes.append(DraftPass(hidden_states=output, token_indices=slice(token_count)))
            # In the next pass, each token reads the output of the token before it.
            hidden_states = (output if self._norm_output else residual).roll(1, 0)
        return passes


class _UnrolledLayer:
    """A decoder layer after its input norm, over the draft passes of one batch."""

    def __init__(
        self,
        modules: NetworkWeights,
        spec: ModelSpec,
        layer_index: int,
        batch: TrainingBatch,
        rotation: RopeRotation,
    ) -> None:
        self.name = get_layer_name(layer_index)
        self._modules = modules
        self._rotation = rotation
        attention_spec = spec.layers[layer_index].attention
        self._unrolled_attention = UnrolledAttention(batch, attention_spec.sliding_window)
        self._attention = TrainableAttention(
            modules, f"{self.name}.self_attn", spec, attention_spec
        )
        self._mlp = TrainableMLP(modules, f"{self.name}.mlp")

    def run_next_pass(self, qkv_input: Tensor, residual: Tensor) -> Tensor:
        """Return the residual stream after this layer."""
        attend = self._unrolled_attention.run_next_pass
        residual = residual + self._attention.forward(qkv_input, self._rotation, attend)
        normed = self._modules.apply_norm(residual, f"{self.name}.post_attention_layernorm")
        return residual + self._mlp.forward(normed)
