"""The weights and the forward pass of a decoder-only language model."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.attention.gated_delta_backend import GatedDeltaBatch
from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.decoder_layer import DecoderLayer, RecurrentLayer
from rollout.engine.layers.embedding import (
    EMBEDDING_WEIGHT_NAME,
    LM_HEAD_WEIGHT_NAME,
    VocabParallelEmbedding,
)
from rollout.engine.layers.media_inputs import MediaInputs
from rollout.engine.layers.norm import RMSNorm
from rollout.engine.layers.rotary import RotaryEmbedding
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.memory.region import Allocate
from rollout.kernels.lora import LoraBatch
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import LayerKV, TokenBatch
from rollout.kernels.tuned_configs import NO_TUNED_CONFIGS, TunedConfigs

if TYPE_CHECKING:
    from rollout.engine.models.vision_tower import VisionTower

# Called with (layer_index, input of that layer), and last with (layer_count, output of the stack).
HiddenStateHook = Callable[[int, Tensor], None]


class DecoderWeights:
    """The layers of one tensor-parallel rank, with uninitialized weights.

    The `spec` argument describes the whole model, and the `spec` attribute this rank's part.
    """

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, tp_rank: int, tp_size: int, allocate: Allocate
    ) -> None:
        self.spec = spec.shard_for_tp(tp_size)
        self.table = WeightTable(dtype, allocate, tp_rank, tp_size, spec.has_block_scales)
        self.embedding = VocabParallelEmbedding(
            self.table, EMBEDDING_WEIGHT_NAME, spec.vocab_size, spec.hidden_size
        )
        self.layers: list[DecoderLayer | RecurrentLayer] = []
        for layer_index, layer_spec in enumerate(spec.layers):
            prefix = f"model.layers.{layer_index}"
            if layer_spec.is_recurrent:
                self.layers.append(RecurrentLayer(self.table, prefix, spec, layer_index))
            else:
                self.layers.append(DecoderLayer(self.table, prefix, spec, layer_spec))
        self.norm = RMSNorm(
            self.table,
            "model.norm.weight",
            spec.hidden_size,
            spec.rms_norm_eps,
            weight_offset=spec.norm_weight_offset,
            output_scale=spec.logit_scale,
        )
        if spec.pooling is not None:
            self.lm_head = self.embedding  # No request computes logits.
            spec.pooling.allocate_head(self.table, spec.hidden_size, "lm_head")
        elif spec.tie_word_embeddings:
            self.lm_head = self.embedding
            self.table.aliases[LM_HEAD_WEIGHT_NAME] = EMBEDDING_WEIGHT_NAME
        else:
            self.lm_head = VocabParallelEmbedding(
                self.table, LM_HEAD_WEIGHT_NAME, spec.vocab_size, spec.hidden_size
            )
        self.vision_tower: VisionTower | None = None
        if spec.vision is not None:
            from rollout.engine.models.vision_tower import create_vision_tower  # slow to import

            self.vision_tower = create_vision_tower(spec.vision)
            self.vision_tower.allocate_weights(self.table)


class Decoder:
    """Runs `weights` against a KV cache. It allocates nothing, so a CUDA graph can capture it.

    `kv_caches` has an entry for each attention layer. If `routed_experts` ([slots, layers, top_k])
    is given, MoE layers record their routing in it.
    """

    def __init__(
        self,
        weights: DecoderWeights,
        kv_caches: list[LayerKV],
        workspace: Tensor,
        *,
        is_deterministic: bool = False,
        tuned_configs: TunedConfigs = NO_TUNED_CONFIGS,
        communicator: Communicator | None = None,
        routed_experts: Tensor | None = None,
    ) -> None:
        self.weights = weights
        self.spec = weights.spec
        ops = get_ops(
            workspace.device,
            batch_invariant=is_deterministic,
            quantized=self.spec.is_quantized,
            tuned_configs=tuned_configs,
        )
        self.context = LayerContext(ops=ops, workspace=workspace, communicator=communicator)
        self._rotary = RotaryEmbedding(self.spec.rope, workspace.device)
        self._sliding_rotary: RotaryEmbedding | None = None
        if self.spec.sliding_rope is not None:
            self._sliding_rotary = RotaryEmbedding(self.spec.sliding_rope, workspace.device)
        # transformers rounds this factor to the model's dtype.
        embedding_scale = torch.tensor(self.spec.embedding_scale, device="cpu")
        self._embedding_scale = embedding_scale.to(weights.table.dtype).item()
        # [attention layers, KV heads, 2]. It is in no memory region, so it survives a release.
        self.kv_scales: Tensor | None = None
        if self.spec.has_kv_scales:
            scale_shape = (len(kv_caches), self.spec.kv_head_count, 2)
            self.kv_scales = workspace.new_zeros(scale_shape, dtype=torch.float32)
            kv_caches = [
                kv._replace(min_scales=scales)
                for kv, scales in zip(kv_caches, self.kv_scales, strict=True)
            ]
        self._kv_caches = kv_caches
        self._page_size = kv_caches[0].k.shape[2]
        self._routed_experts = None if routed_experts is None else routed_experts.unbind(1)

    def embed_tokens(self, token_ids: Tensor, out: Tensor) -> None:
        self.weights.embedding.embed_tokens(token_ids, out, self.context)

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self.weights.lm_head.compute_logits(hidden_states, out, self.context)

    def compute_logits_shard(self, hidden_states: Tensor, out: Tensor) -> None:
        self.weights.lm_head.compute_logits_shard(hidden_states, out, self.context)

    def forward(
        self,
        tokens: TokenBatch,
        activations: Activations,
        attention_function: AttentionFunction,
        kv_only: bool = False,
        hidden_state_hook: HiddenStateHook | None = None,
        gated_delta_batch: GatedDeltaBatch | None = None,
        lora_batch: LoraBatch | None = None,
        media: MediaInputs | None = None,
    ) -> None:
        """Run all layers on the embeddings in `activations.residual`, and write the tokens' KV.

        The final hidden states are left in `activations.normed`. With `kv_only` they are not
        computed: the pass stops after the last layer's KV write, unless routing is recorded.
        """
        context = self.context._replace(lora_batch=lora_batch)
        layers = self.weights.layers
        residual = activations.residual
        should_stop_early = kv_only and self._routed_experts is None
        qkv_input = activations.get_gemm_input_buffer(activations.normed)
        if self._embedding_scale != 1:
            residual.mul_(self._embedding_scale)
        positions = tokens.position
        if media is not None and media.rope_positions is not None:
            positions = media.rope_positions
        self._rotary.compute_cos_sin(positions, activations.cos_sin, context)
        if self._sliding_rotary is not None:
            self._sliding_rotary.compute_cos_sin(
                tokens.position, activations.sliding_cos_sin, context
            )

        layer_output: LinearOutput | None = None
        kv_caches = iter(self._kv_caches)
        for layer_index, layer in enumerate(layers):
            if media is not None:
                media.apply_features(layer_index, residual)
            layer.input_norm.forward(layer_output, residual, qkv_input, context)
            if hidden_state_hook is not None:
                hidden_state_hook(layer_index, residual)
            routed_experts = self._routed_experts[layer_index] if self._routed_experts else None
            if isinstance(layer, RecurrentLayer):
                assert gated_delta_batch is not None
                layer_output = layer.forward(
                    qkv_input,
                    tokens.slot,
                    self._page_size,
                    gated_delta_batch,
                    activations,
                    context,
                    routed_experts,
                )
                continue
            kv = next(kv_caches)
            layer.attention.project_qkv(qkv_input, tokens.slot, kv, activations, context)
            if should_stop_early and layer is layers[-1]:
                return
            layer_output = layer.forward_from_attention(
                tokens.slot, kv, attention_function, activations, context, routed_experts
            )

        if media is not None:
            media.apply_features(len(layers), residual)
        self.weights.norm.forward(layer_output, residual, activations.normed, context)
        if hidden_state_hook is not None:
            hidden_state_hook(len(layers), residual)
