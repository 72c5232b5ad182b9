"""Runs a DFlash or DSpark model inside the engine's prefill and decode steps.

Draft KV slot t is computed from the target's hidden states at t, so it shares the target's pages
and prefix cache. A step first runs one block for each row, which gives the logits of every depth.
The block's KV is stored in the slots of the row's draft tree, until `update_kv_cache` overwrites
it. A block is therefore cut to the tree's node count.

Every tensor-parallel rank runs all draft layers.
"""

from itertools import pairwise

import torch
from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.context import Activations, LayerContext, view_buffer
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.rotary import RotaryEmbedding
from rollout.engine.memory.region import Allocate
from rollout.engine.memory.slab_layout import PagedArena
from rollout.engine.models.decoder import Decoder
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.draft_tree import DraftTreeShape
from rollout.engine.spec_decode.dflash.config import DFlashConfig
from rollout.engine.spec_decode.dflash.model import DFlashModel
from rollout.engine.spec_decode.dflash.network import DFlashNetwork
from rollout.engine.spec_decode.drafter import (
    AttentionFactory,
    Drafter,
    StepBuffers,
    TrainableDrafter,
)
from rollout.engine.spec_decode.token_embeddings import EmbeddingBuffers, TokenEmbeddings
from rollout.engine.spec_decode.training.feature_writer import FeatureWriter, TrainingBuffers
from rollout.engine.spec_decode.tree_builder import TreeBuilder
from rollout.engine.spec_decode.weight_schema import EMBEDDING_NAME
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import (
    MAX_CANDIDATE_COUNT,
    LayerKV,
    NgramState,
    SamplerOutput,
    TokenBatch,
)


class DFlashBuffers:
    """The `DraftBuffers` of a DFlash or DSpark model: weights, KV cache and activations."""

    def __init__(
        self,
        config: DFlashConfig,
        dtype: torch.dtype,
        resolved_config: ResolvedConfig,
        allocate: Allocate,
        allocate_paged: PagedArena,
        *,
        training: TrainingBuffers | None,
        ngram_state: NgramState | None,
    ) -> None:
        spec = config.spec
        token_count = resolved_config.max_batch_tokens
        decode_token_count = resolved_config.max_decode_tokens
        self.config = config
        self.spec = spec
        self.first_kv_index = 0
        self.model = DFlashModel(config, dtype, allocate)
        self.weights = self.model.tensors
        self.ngram_state = ngram_state
        self.vocab_ids = allocate(torch.int32, spec.vocab_size)
        self.training = training
        # Only training reads the embeddings of the target's batch.
        embedding_count = 0 if training is None else token_count
        self.embeddings = EmbeddingBuffers(dtype, embedding_count, spec.hidden_size, allocate)
        self.index_buffers = [self.vocab_ids, self.embeddings.indices]
        self.candidates = allocate(torch.float32, decode_token_count, MAX_CANDIDATE_COUNT, 2)
        self.kv = allocate_paged(
            dtype,
            2 * spec.layer_count,
            spec.kv_head_count,
            resolved_config.page_size,
            spec.head_size,
        )
        self.kv_planes = [self.kv]
        self.page_planes: list[Tensor] = []
        self.aux_hidden_states = allocate(
            dtype, token_count, len(config.aux_layer_ids), spec.hidden_size
        )
        self.activations = Activations.allocate(spec, dtype, token_count, allocate)
        self.markov_embeddings = allocate(dtype, decode_token_count, config.markov_rank)
        # For each block token: its id, its anchor's position, and its block's last KV index.
        self.block_token_ids = allocate(torch.int32, decode_token_count)
        self.anchor_positions = allocate(torch.int32, decode_token_count)
        self.last_kv_indices = allocate(torch.int32, decode_token_count)

    def create_drafter(
        self,
        target: Decoder,
        vocab_limit: int,
        step_buffers: StepBuffers,
        communicator: Communicator | None,
    ) -> Drafter:
        tree_builder = TreeBuilder(
            vocab_ids=self.vocab_ids,
            candidates=self.candidates,
            ngram_state=self.ngram_state,
            vocab_limit=vocab_limit,
            step_buffers=step_buffers,
            communicator=communicator,
        )
        embeddings = TokenEmbeddings(
            self.embeddings,
            self.weights.get(EMBEDDING_NAME),
            target,
            is_target_sharded=communicator is not None,
        )
        return DFlashDrafter(self, target, step_buffers, tree_builder, embeddings)


class DFlashDrafter:
    """The `Drafter` of DFlash and DSpark."""

    def __init__(
        self,
        buffers: DFlashBuffers,
        target: Decoder,
        step_buffers: StepBuffers,
        tree_builder: TreeBuilder,
        embeddings: TokenEmbeddings,
    ) -> None:
        workspace = step_buffers.workspace
        self.ngram_bias = tree_builder.ngram_bias
        self.needs_final_hidden_states = target.spec.layer_count in buffers.config.aux_layer_ids
        self.needs_update_attention = False
        self._buffers = buffers
        self._config = buffers.config
        self._model = buffers.model
        self._target = target
        self._tree_builder = tree_builder
        self._embeddings = embeddings
        self._logits = step_buffers.logits
        self._kv_caches = [LayerKV(k=planes[0], v=planes[1]) for planes in buffers.kv.split(2)]
        self._ops = get_ops(workspace.device)
        # The draft layers are replicated, so their context has no communicator.
        self._context = LayerContext(ops=self._ops, workspace=workspace)
        self._rotary_embedding = RotaryEmbedding(buffers.spec.rope, workspace.device)
        self.trainable: TrainableDrafter | None = None
        if buffers.training is not None:
            self.trainable = self._create_trainable(buffers.training, step_buffers)

    def capture_aux_hidden_state(self, layer_index: int, residual: Tensor) -> None:
        if layer_index == 0 and self.trainable is not None:
            self._embeddings.capture_target_input(residual)
        for index, aux_layer_id in enumerate(self._config.aux_layer_ids):
            if aux_layer_id == layer_index:
                self._buffers.aux_hidden_states[: len(residual), index].copy_(residual)

    def propose_tokens(
        self,
        tree: DraftTreeShape,
        tokens: TokenBatch,
        make_attention: AttentionFactory,
    ) -> None:
        if tree.depth == 0:
            return
        row_count = len(tokens.token_id) // tree.node_count
        block_length = min(self._config.block_size, tree.node_count)
        block = tokens.slice_first(block_length * row_count)
        hidden_states = self._run_blocks(block, block_length, make_attention)
        first_output = self._config.first_output_index * row_count
        output_count = tree.depth * row_count
        block_logits = self._compute_logits(hidden_states[first_output:][:output_count])
        for parent_nodes, child_nodes in pairwise(tree.nodes_by_pass):
            first_parent = parent_nodes.start * row_count
            parents = tokens.slice_range(first_parent, child_nodes.start * row_count)
            # A tree's depth plus the width of any pass is at most its node count, so this fits.
            logits = self._view_logits(output_count, len(parents.token_id))
            has_markov_head = self._config.markov_rank > 0
            if has_markov_head:
                embeddings = self._buffers.markov_embeddings[: len(logits)]
                self._model.compute_markov_biases(
                    parents.token_id, embeddings, logits, self._context
                )
            self._ops.gather_block_logits(
                block_logits.unflatten(0, (tree.depth, row_count)),
                tokens.position,
                first_parent,
                has_markov_head,
                logits,
            )
            self._tree_builder.add_nodes(logits, tree, parent_nodes, child_nodes, tokens)

    def update_kv_cache(
        self,
        tokens: TokenBatch,
        final_hidden_states: Tensor,
        ended_pages: Tensor,
        attention_function: AttentionFunction | None,
    ) -> None:
        aux_hidden_states = self._buffers.aux_hidden_states[: len(tokens.token_id)].flatten(1)
        activations = self._prepare_activations(tokens)
        self._model.write_context_kv(
            aux_hidden_states, tokens.slot, self._kv_caches, activations, self._context
        )

    def record_accepted_tokens(
        self, tree: DraftTreeShape, tokens: TokenBatch, sampled: SamplerOutput
    ) -> None:
        self._tree_builder.record_accepted_tokens(tree, tokens, sampled)
        if self.trainable is not None:
            self.trainable.feature_writer.record_accepted_tokens(tokens, sampled)

    def _create_trainable(
        self, buffers: TrainingBuffers, step_buffers: StepBuffers
    ) -> TrainableDrafter:
        feature_writer = FeatureWriter(
            buffers,
            tokens=step_buffers.tokens,
            embeddings=self._embeddings,
            aux_hidden_states=self._buffers.aux_hidden_states.flatten(1),
            final_hidden_states=step_buffers.final_hidden_states,
        )
        network = DFlashNetwork(self._config, self._model.tensors, self._embeddings)
        return TrainableDrafter(spec=buffers.spec, network=network, feature_writer=feature_writer)

    def _prepare_activations(self, tokens: TokenBatch) -> Activations:
        activations = self._buffers.activations.get_prefix(len(tokens.token_id))
        self._rotary_embedding.compute_cos_sin(tokens.position, activations.cos_sin, self._context)
        return activations

    def _run_blocks(
        self, block: TokenBatch, block_length: int, make_attention: AttentionFactory
    ) -> Tensor:
        """Return the final hidden states. `block` has the first nodes of each row, as a chain."""
        row_count = len(block.token_id) // block_length
        token_ids = self._buffers.block_token_ids[: len(block.token_id)]
        token_ids[:row_count].copy_(block.token_id[:row_count])
        token_ids[row_count:].fill_(self._config.mask_token_id)
        activations = self._prepare_activations(block)
        attention_functions = self._make_layer_attention(block, block_length, make_attention)
        self._embeddings.embed_tokens(token_ids, activations.residual)
        self._model.forward_block(
            block.slot, self._kv_caches, attention_functions, activations, self._context
        )
        return activations.normed

    def _make_layer_attention(
        self, block: TokenBatch, block_length: int, make_attention: AttentionFactory
    ) -> list[AttentionFunction]:
        """The kernel ends a query's keys at `kv_index`, and starts its window from `position`."""
        token_count = len(block.token_id)
        row_count = token_count // block_length
        if self._config.is_window_anchored:
            positions = self._buffers.anchor_positions[:token_count]
            positions.view(block_length, row_count).copy_(block.position[:row_count])
            block = block._replace(position=positions)
        # The maximum skips nodes beyond the request's maximum length, which are padding.
        last_indices = self._buffers.last_kv_indices[:token_count].view(block_length, row_count)
        torch.amax(block.kv_index.view(block_length, row_count), dim=0, out=last_indices[0])
        last_indices[1:].copy_(last_indices[0])
        causal = make_attention(block, block_length)
        bidirectional = make_attention(block._replace(kv_index=last_indices.view(-1)), block_length)
        return [causal if is_causal else bidirectional for is_causal in self._config.causal_layers]

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the LM head's output. The target's has padding columns at `tp_size` above 1."""
        if self._config.has_own_lm_head:
            logits = self._view_logits(0, len(hidden_states))
            lm_head = self._buffers.weights[LM_HEAD_WEIGHT_NAME]
            self._ops.compute_logits(hidden_states, lm_head, logits)
        else:
            logits = self._logits[: len(hidden_states)]
            self._target.compute_logits(hidden_states, logits)
        return logits

    def _view_logits(self, first_row: int, row_count: int) -> Tensor:
        """View the target's logits from `first_row` on as [row_count, draft vocabulary size]."""
        return view_buffer(self._logits[first_row:], row_count, self._config.spec.vocab_size)
