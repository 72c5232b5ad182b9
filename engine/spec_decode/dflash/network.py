"""The `DraftNetwork` of DFlash and DSpark.

Blocks tile the batch: every few tokens one is an anchor, whose block takes the batch indices up to
the next anchor. A batch token's auxiliary hidden state is that of the position before it, so a
block's context is the tokens of its window up to and including the anchor.
"""

from functools import partial

import torch
from torch import Tensor

from rollout.engine.resolved_config import MAX_DRAFT_DEPTH
from rollout.engine.spec_decode.dflash.config import DFlashConfig
from rollout.engine.spec_decode.dflash.model import (
    MARKOV_EMBEDDING_NAME,
    MARKOV_PROJECTION_NAME,
    get_weight_shapes,
)
from rollout.engine.spec_decode.token_embeddings import TokenEmbeddings
from rollout.engine.spec_decode.training.attention import AttentionBands
from rollout.engine.spec_decode.training.feature_buffer import TrainingBatch
from rollout.engine.spec_decode.training.layers import (
    NetworkWeights,
    RopeFrequencies,
    TrainableAttention,
    TrainableMLP,
)
from rollout.engine.spec_decode.training.network import DraftPass, TrainingSpec

TRAINABLE_PREFIXES = ("layers.", "fc.", "hidden_norm.", "norm.")
MAX_BLOCK_LENGTH = MAX_DRAFT_DEPTH + 1  # the node count of the longest chain


def build_training_spec(config: DFlashConfig) -> TrainingSpec:
    shapes = get_weight_shapes(config)
    return TrainingSpec(
        draft_spec=config.spec,
        target_vocab_size=config.target_vocab_size,
        aux_hidden_size=len(config.aux_layer_ids) * config.spec.hidden_size,
        trainable_shapes={
            name: shape for name, shape in shapes.items() if name.startswith(TRAINABLE_PREFIXES)
        },
        forward_token_ratio=1.25,  # The context passes only through the KV projections.
        lm_head_extension_name=MARKOV_PROJECTION_NAME if config.markov_rank > 0 else None,
    )


class DFlashNetwork:
    """DSpark's Markov bias is computed by appending its two factors to the LM head's operands."""

    def __init__(
        self, config: DFlashConfig, tensors: dict[str, Tensor], embeddings: TokenEmbeddings
    ) -> None:
        norm_weight = tensors["norm.weight"]
        self._config = config
        self._embeddings = embeddings
        self._markov_embedding = tensors.get(MARKOV_EMBEDDING_NAME)
        self._rope_frequencies = RopeFrequencies(config.spec.rope, norm_weight.device)
        self._mask_embedding = norm_weight.new_zeros(1, config.spec.hidden_size)
        self._block_length = min(config.block_size, MAX_BLOCK_LENGTH)
        # A power of two, so that a block never crosses the query blocks of `AttentionBands`.
        self._anchor_stride = 1 << (self._block_length - 1).bit_length()

    def prepare_interval(self) -> None:
        mask_ids = self._mask_embedding.new_full([1], self._config.mask_token_id, dtype=torch.int32)
        self._embeddings.embed_tokens(mask_ids, self._mask_embedding)

    def compute_passes(self, batch: TrainingBatch, weights: dict[str, Tensor]) -> list[DraftPass]:
        config = self._config
        stride = self._anchor_stride
        outputs = self._run_blocks(batch, NetworkWeights(weights, config.spec))
        passes = []
        for depth in range(min(self._block_length - config.first_output_index, MAX_DRAFT_DEPTH)):
            hidden_states = outputs[config.first_output_index + depth :: stride]
            token_indices = slice(depth, None, stride)
            if self._markov_embedding is not None:
                embeddings = self._markov_embedding.index_select(0, batch.token_ids[token_indices])
                hidden_states = torch.cat([hidden_states, embeddings.to(outputs.dtype)], dim=1)
            passes.append(DraftPass(hidden_states=hidden_states, token_indices=token_indices))
        return passes

    def _run_blocks(self, batch: TrainingBatch, modules: NetworkWeights) -> Tensor:
        """Return the final hidden state of each block token."""
        spec = self._config.spec
        dtype = batch.embeddings.dtype
        attention = _BlockAttention(self._config, batch, self._block_length, self._anchor_stride)
        block_rotation = self._rope_frequencies.compute_rotation(attention.block_positions, dtype)
        context_rotation = self._rope_frequencies.compute_rotation(batch.positions - 1, dtype)
        context = modules.make_linear("fc")(batch.aux_hidden_states)
        context = modules.apply_norm(context, "hidden_norm")
        is_anchor = attention.block_offsets[:, None] == 0
        residual = batch.embeddings.where(is_anchor, self._mask_embedding.to(dtype))
        for layer_index, layer_spec in enumerate(spec.layers):
            name = f"layers.{layer_index}"
            self_attn = TrainableAttention(modules, f"{name}.self_attn", spec, layer_spec.attention)
            context_kv = torch.cat(self_attn.project_kv(context, context_rotation), dim=1)
            attend = partial(attention.run_layer, layer_index, context_kv)
            normed = modules.apply_norm(residual, f"{name}.input_layernorm")
            residual = residual + self_attn.forward(normed, block_rotation, attend)
            normed = modules.apply_norm(residual, f"{name}.post_attention_layernorm")
            residual = residual + TrainableMLP(modules, f"{name}.mlp").forward(normed)
        return modules.apply_norm(residual, "norm")


class _BlockAttention:
    """Attention of the block tokens of one batch to their context and to their own block."""

    def __init__(
        self, config: DFlashConfig, batch: TrainingBatch, block_length: int, anchor_stride: int
    ) -> None:
        token_count = len(batch.positions)
        self._config = config
        self._block_length = block_length
        self._bands = AttentionBands(batch, token_count)
        indices = torch.arange(token_count, device=batch.positions.device)
        self.block_offsets = indices % anchor_stride
        anchor_indices = indices - self.block_offsets
        self._window_starts = batch.window_starts[anchor_indices]
        self._anchor_positions = batch.positions[anchor_indices]
        self.block_positions = self._anchor_positions + self.block_offsets

    def run_layer(
        self, layer_index: int, context_kv: Tensor, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        bands = self._bands
        own_kv = bands.split_blocks(torch.cat([keys, values], dim=1))
        block_kv = torch.cat([bands.split_bands(context_kv), own_kv], dim=1)
        return bands.run_attention(queries, block_kv, self._compute_bias(layer_index))

    def _compute_bias(self, layer_index: int) -> Tensor:
        config = self._config
        bands = self._bands
        window = config.spec.layers[layer_index].attention.sliding_window
        query_offsets = bands.split_blocks(self.block_offsets)[..., None]
        key_offsets = query_offsets - bands.block_distances
        is_masked = (key_offsets < 0) | (key_offsets >= self._block_length)
        if config.causal_layers[layer_index]:
            is_masked |= bands.block_distances < 0
        # These are compared with the batch's positions, which exceed the context's by 1.
        min_positions = None
        if window and config.is_window_anchored:
            min_positions = self._anchor_positions - window + 1
        elif window:
            min_positions = self.block_positions - window + 2
            is_masked |= bands.block_distances >= window
        context_bias = bands.compute_band_bias(self._window_starts, min_positions)
        context_bias = context_bias + bands.convert_mask(bands.distances < query_offsets)
        return torch.cat([context_bias, bands.convert_mask(is_masked)], dim=2)
