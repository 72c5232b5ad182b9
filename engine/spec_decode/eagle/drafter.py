"""Runs an EAGLE draft model inside the engine's prefill and decode steps.

Draft KV slot t is computed from the target's hidden state at t - 1 and the token at t. It thus
depends on the same tokens as the target's slot t, and shares the target's pages and prefix cache.
Each page also stores the hidden state of its last token. That is all a request needs to resume
drafting after a prefix cache hit, a preemption or steps without drafts.

Every tensor-parallel rank runs the whole draft model.
"""

from itertools import pairwise

import torch
from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.rotary import RotaryEmbedding
from rollout.engine.memory.region import Allocate
from rollout.engine.memory.slab_layout import PagedArena
from rollout.engine.models.decoder import Decoder
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.draft_tree import DraftTreeShape
from rollout.engine.spec_decode.drafter import (
    AttentionFactory,
    Drafter,
    StepBuffers,
    TrainableDrafter,
)
from rollout.engine.spec_decode.eagle.model import EagleConfig
from rollout.engine.spec_decode.eagle.sharding import DraftLMHead, shard_mlp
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
from rollout.kernels.workspace import view_workspace


class EagleBuffers:
    """The `DraftBuffers` of an EAGLE model: weights, KV cache and activations."""

    def __init__(
        self,
        config: EagleConfig,
        dtype: torch.dtype,
        resolved_config: ResolvedConfig,
        allocate: Allocate,
        allocate_paged: PagedArena,
        *,
        target_logit_count: int,
        training: TrainingBuffers | None,
        ngram_state: NgramState | None,
    ) -> None:
        self.ngram_state = ngram_state
        self.training = training
        spec = config.spec
        token_count = resolved_config.max_batch_tokens
        self.spec = spec
        self.model = config.allocate_model(dtype, token_count, allocate)
        self.weights = self.model.tensors
        self.first_kv_index = 1  # position 0 has no earlier hidden state
        self.vocab_ids = allocate(torch.int32, spec.vocab_size or target_logit_count)
        planes_per_layer = 2 if spec.latent is None else 1
        self.kv = allocate_paged(
            dtype,
            planes_per_layer * spec.layer_count,
            spec.kv_head_count,
            resolved_config.page_size,
            spec.head_size,
        )
        self.page_hidden_states = allocate_paged(dtype, 1, spec.hidden_size)[0]
        self.batch_hidden_states = allocate(dtype, token_count, spec.hidden_size)
        self.candidates = allocate(
            torch.float32, resolved_config.max_decode_tokens, MAX_CANDIDATE_COUNT, 2
        )
        self.layer_inputs = allocate(dtype, token_count, 2 * spec.hidden_size)
        self.embeddings = EmbeddingBuffers(dtype, token_count, spec.hidden_size, allocate)
        self.index_buffers = [self.vocab_ids, self.embeddings.indices]
        self.activations = Activations.allocate(spec, dtype, token_count, allocate)

    @property
    def kv_planes(self) -> list[Tensor]:
        return [self.kv]

    @property
    def page_planes(self) -> list[Tensor]:
        return [self.page_hidden_states[None]]

    def get_layer_kv_caches(self) -> list[LayerKV]:
        latent = self.spec.latent
        if latent is not None:
            return [LayerKV(k=k, v=k[..., : latent.kv_rank]) for k in self.kv]
        return [LayerKV(k=k, v=v) for k, v in self.kv.split(2)]

    def create_drafter(
        self,
        target: Decoder,
        vocab_limit: int,
        step_buffers: StepBuffers,
        communicator: Communicator | None,
    ) -> Drafter:
        return EagleDrafter(self, target, vocab_limit, step_buffers, communicator)


class EagleDrafter:
    """The `Drafter` of every EAGLE version."""

    def __init__(
        self,
        buffers: EagleBuffers,
        target: Decoder,
        vocab_limit: int,
        step_buffers: StepBuffers,
        communicator: Communicator | None,
    ) -> None:
        workspace = step_buffers.workspace
        self.step_buffers = step_buffers
        self._ops = get_ops(workspace.device)
        own_lm_head = buffers.model.tensors.get(LM_HEAD_WEIGHT_NAME)
        self._lm_head = DraftLMHead(own_lm_head, target, self._ops, communicator)
        self._tree_builder = TreeBuilder(
            vocab_ids=buffers.vocab_ids,
            candidates=buffers.candidates,
            ngram_state=buffers.ngram_state,
            vocab_limit=vocab_limit,
            step_buffers=step_buffers,
            communicator=communicator,
            columns=self._lm_head.columns,
        )
        self.ngram_bias = self._tree_builder.ngram_bias
        self._buffers = buffers
        self._model = buffers.model
        self._layers = buffers.model.layers
        self._kv_caches = buffers.get_layer_kv_caches()
        self.needs_update_attention = len(self._layers) > 1
        self._embeddings = TokenEmbeddings(
            buffers.embeddings,
            buffers.model.tensors.get(EMBEDDING_NAME),
            target,
            is_target_sharded=communicator is not None,
        )
        if communicator is not None:
            for layer, layer_spec in zip(self._layers, buffers.spec.layers, strict=True):
                shard_mlp(layer, layer_spec, communicator)
        # The rest of a draft layer is replicated, so its context has no communicator.
        self._context = LayerContext(ops=self._ops, workspace=workspace)
        self._rotary_embedding = RotaryEmbedding(buffers.spec.rope, workspace.device)
        self.needs_final_hidden_states = self._model.needs_final_hidden_states(
            target.spec.layer_count
        )
        self.trainable: TrainableDrafter | None = None
        if buffers.training is not None:
            self.trainable = self._create_trainable(buffers.training)

    def capture_aux_hidden_state(self, layer_index: int, residual: Tensor) -> None:
        if layer_index == 0:
            self._embeddings.capture_target_input(residual)
        self._model.capture_aux_hidden_state(layer_index, residual, self._context)

    def propose_tokens(
        self,
        tree: DraftTreeShape,
        tokens: TokenBatch,
        make_attention: AttentionFactory,
    ) -> None:
        step = self.step_buffers
        row_count = len(tokens.token_id) // tree.node_count
        for parent_nodes, child_nodes in pairwise(tree.nodes_by_pass):
            parent_start = parent_nodes.start * row_count
            child_start = child_nodes.start * row_count
            parents = tokens.slice_range(parent_start, child_start)
            draft_logits = view_workspace(
                step.logits.view(torch.uint8).view(-1),
                torch.float32,
                child_start - parent_start,
                self._tree_builder.column_count,
            )
            self._run_draft_pass(
                parents,
                make_attention(parents, len(parent_nodes)),
                out_hidden_states=self._buffers.batch_hidden_states[parent_start:child_start],
                out_logits=draft_logits,
            )
            self._tree_builder.add_nodes(draft_logits, tree, parent_nodes, child_nodes, tokens)

    def update_kv_cache(
        self,
        tokens: TokenBatch,
        final_hidden_states: Tensor,
        ended_pages: Tensor,
        attention_function: AttentionFunction | None,
    ) -> None:
        buffers = self._buffers
        token_count = len(tokens.token_id)
        hidden_states = buffers.batch_hidden_states[:token_count]
        self._model.combine_hidden_states(final_hidden_states, hidden_states, self._context)
        activations = buffers.activations.get_prefix(token_count)
        qkv_input = self._run_until_last_layer(tokens, attention_function, activations)
        self._layers[-1].attention.project_kv(
            qkv_input, tokens.slot, self._kv_caches[-1], activations, self._context
        )
        buffers.page_hidden_states.index_copy_(0, ended_pages, hidden_states)

    def record_accepted_tokens(
        self, tree: DraftTreeShape, tokens: TokenBatch, sampled: SamplerOutput
    ) -> None:
        self._tree_builder.record_accepted_tokens(tree, tokens, sampled)
        if self.trainable is not None:
            self.trainable.feature_writer.record_accepted_tokens(tokens, sampled)

    def _create_trainable(self, buffers: TrainingBuffers) -> TrainableDrafter:
        final_hidden_states = self.step_buffers.final_hidden_states
        feature_writer = FeatureWriter(
            buffers,
            tokens=self.step_buffers.tokens,
            embeddings=self._embeddings,
            aux_hidden_states=self._model.get_aux_hidden_states(final_hidden_states),
            final_hidden_states=final_hidden_states,
        )
        network = self._model.create_network(self._context)
        assert network is not None
        return TrainableDrafter(spec=buffers.spec, network=network, feature_writer=feature_writer)

    def _run_draft_pass(
        self,
        tokens: TokenBatch,
        attention_function: AttentionFunction,
        out_hidden_states: Tensor,
        out_logits: Tensor,
    ) -> None:
        """Run the draft model on the nodes that the previous pass added."""
        token_count = len(tokens.token_id)
        activations = self._buffers.activations.get_prefix(token_count)
        activations = activations._replace(residual=out_hidden_states)
        self._embeddings.prepare_lookup(tokens.token_id)
        qkv_input = self._run_until_last_layer(tokens, attention_function, activations)
        layer_output = self._run_layer(-1, qkv_input, tokens, attention_function, activations)
        self._model.compute_logits(
            layer_output, activations, self._lm_head, out_logits, self._context
        )

    def _run_until_last_layer(
        self,
        tokens: TokenBatch,
        attention_function: AttentionFunction | None,
        activations: Activations,
    ) -> Tensor:
        """Run all layers but the last, and return the last one's QKV input."""
        qkv_input = self._prepare_layer_input(tokens, activations)
        for layer_index, next_layer in enumerate(self._layers[1:]):
            assert attention_function is not None
            output = self._run_layer(
                layer_index, qkv_input, tokens, attention_function, activations
            )
            qkv_input = activations.normed
            next_layer.input_norm.forward(output, activations.residual, qkv_input, self._context)
        return qkv_input

    def _run_layer(
        self,
        layer_index: int,
        qkv_input: Tensor,
        tokens: TokenBatch,
        attention_function: AttentionFunction,
        activations: Activations,
    ) -> LinearOutput:
        layer = self._layers[layer_index]
        kv = self._kv_caches[layer_index]
        layer.attention.project_qkv(qkv_input, tokens.slot, kv, activations, self._context)
        return layer.forward_from_attention(
            tokens.slot, kv, attention_function, activations, self._context
        )

    def _prepare_layer_input(self, tokens: TokenBatch, activations: Activations) -> Tensor:
        """Pair each token's embedding with its parent's hidden state, and return the QKV input."""
        buffers = self._buffers
        token_count = len(tokens.token_id)
        self._rotary_embedding.compute_cos_sin(tokens.position, activations.cos_sin, self._context)
        embedding_table, embedding_ids = self._embeddings.get_lookup(tokens.token_id)
        inputs = buffers.layer_inputs[:token_count]
        self._ops.prepare_draft_inputs(
            tokens._replace(token_id=embedding_ids),
            embedding_table,
            buffers.batch_hidden_states,
            buffers.page_hidden_states,
            self._model.input_norm_weights,
            buffers.spec.rms_norm_eps,
            activations.residual,
            inputs,
            self._model.input_options,
        )
        return self._model.prepare_qkv_input(inputs, activations, self._context)
