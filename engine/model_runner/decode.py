"""Multi-step decode. Each step reads and updates the request table without the host."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.attention.gated_delta_backend import GatedDeltaBackend
from rollout.engine.attention.triton_backend import DecodeLayout, TritonBackend
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream
from rollout.engine.model_runner.forward import ForwardPass
from rollout.engine.model_runner.input_buffers import InputBuffers, get_head_shape
from rollout.engine.models.decoder import Decoder
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.sampling.detail_recorder import DetailRecorder, RecordedStep
from rollout.engine.sampling.grammar import GrammarProcessor
from rollout.engine.sampling.parallel_sampler import LogitsLayout, ParallelSampler
from rollout.engine.sampling.sampler import Sampler
from rollout.engine.scheduler.draft_tree import DraftTreeShape
from rollout.engine.scheduler.output import DecodeBatch, RequestStateSnapshot
from rollout.engine.spec_decode.drafter import Drafter
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import PADDING_INDEX, SamplerOutput, TokenBatch


class GraphKey(NamedTuple):
    """Everything that distinguishes one decode graph from another."""

    tree: DraftTreeShape
    layout: DecodeLayout
    has_grammar: bool = False
    has_adapter: bool = False
    top_width: int = 0  # Of the logprob details that the step records. 0: it records none.
    logits_layout: LogitsLayout = LogitsLayout.REPLICATED


class DecodeStep:
    def __init__(
        self,
        *,
        decoder: Decoder,
        forward_pass: ForwardPass,
        drafter: Drafter | None,
        grammar_processor: GrammarProcessor,
        detail_recorder: DetailRecorder,
        buffers: InputBuffers,
        attention_backend: TritonBackend,
        gated_delta_backend: GatedDeltaBackend | None,
        config: ResolvedConfig,
        vocab_limit: int,
        stream: DeviceStream,
        graph_cache: CudaGraphCache,
    ) -> None:
        self._decoder = decoder
        self._forward_pass = forward_pass
        self._drafter = drafter
        self._grammar_processor = grammar_processor
        self._detail_recorder = detail_recorder
        self._media_runner = forward_pass.media_runner
        self._buffers = buffers
        self._attention_backend = attention_backend
        self._gated_delta_backend = gated_delta_backend
        self._vocab_limit = vocab_limit
        self._is_deterministic = config.is_deterministic
        self._stream = stream
        self._graph_cache = graph_cache
        self._request_state = buffers.request_state
        self._paged_token_ids = buffers.kv_cache.paged_token_ids
        self._window_groups = buffers.kv_cache.window_groups
        self._ops = get_ops(stream.device, batch_invariant=config.is_deterministic)
        self._sampler = Sampler(self._ops, self._request_state, self._paged_token_ids)
        self._parallel_sampler: ParallelSampler | None = None
        communicator = decoder.context.communicator
        # On the generic backend, the model's own code transforms the gathered logits.
        if communicator is not None and decoder.spec.transformers_config is None:
            self._parallel_sampler = ParallelSampler(
                ops=self._ops,
                communicator=communicator,
                request_state=self._request_state,
                logits_buffer=buffers.logits,
                workspace=buffers.workspace,
                vocab_limit=vocab_limit,
            )

    def execute_batch(self, batch: DecodeBatch) -> tuple[RequestStateSnapshot, list[RecordedStep]]:
        """Queue the batch's steps. The results are valid once the stream has run them."""
        batch_rows = self._buffers.batch_rows[: batch.padded_row_count]
        self._stream.copy_into(batch_rows, batch.rows, padding=PADDING_INDEX)
        layout = self._attention_backend.prepare_decode(
            batch.work_items, batch.padded_row_count, batch.tree.node_count
        )
        grammars = batch.grammars
        key = GraphKey(
            tree=batch.tree,
            layout=layout,
            has_grammar=grammars is not None,
            has_adapter=batch.adapter_slots is not None,
            top_width=self._detail_recorder.prepare_batch(batch),
            logits_layout=self._select_logits_layout(batch),
        )
        if batch.adapter_slots is not None:
            self._buffers.lora.write_batch(
                batch.adapter_slots, batch.padded_row_count, batch.tree.node_count, self._stream
            )
        if grammars is not None:
            self._grammar_processor.prepare_batch(grammars)
        recorded_steps = []
        for _ in range(batch.step_count):
            self._queue_step(batch, key)
            if key.top_width > 0:
                recorded_steps.append(self._detail_recorder.copy_step(batch, key.top_width))
        snapshot = self._copy_request_state(int(batch.rows.max()) + 1, batch.returns_entropy)
        return snapshot, recorded_steps

    def _queue_step(self, batch: DecodeBatch, key: GraphKey) -> None:
        grammars = batch.grammars
        if grammars is not None and batch.has_grammar_matchers:
            apply_matchers = self._grammar_processor.start_matching(grammars, batch.rows)
            self._graph_cache.run_step(("forward", key), partial(self._compute_logits, key))
            apply_matchers(self._get_logits(key))
            self._graph_cache.run_step(("sample", key), partial(self._sample_and_accept, key))
        else:
            self._graph_cache.run_step(key, partial(self.run_step, key))

    def run_step(self, key: GraphKey) -> None:
        """Draft, run the target model, sample at every node, and accept the drafts that match.

        This is the body of the CUDA graph, so it must not allocate or synchronize.
        """
        self._compute_logits(key)
        self._sample_and_accept(key)

    def _select_logits_layout(self, batch: DecodeBatch) -> LogitsLayout:
        has_details = bool(batch.detail_indices) or batch.detail_selection is not None
        needs_all_logits = has_details or batch.has_grammar_matchers
        if self._parallel_sampler is None or needs_all_logits:
            return LogitsLayout.REPLICATED
        # Vocabulary shards sum a logprob in another order than whole rows do, so deterministic
        # inference cannot let the batch decide between them.
        if batch.has_logits_processing or batch.grammars is not None or self._is_deterministic:
            return LogitsLayout.TOKEN_SHARDED
        return LogitsLayout.VOCAB_SHARDED

    def _get_logits(self, key: GraphKey) -> Tensor:
        """Return the step's logits of the ids that can be sampled."""
        token_count = key.layout.padded_row_count * key.tree.node_count
        return self._buffers.logits[:token_count, : self._vocab_limit]

    def _compute_logits(self, key: GraphKey) -> None:
        buffers = self._buffers
        node_count = key.tree.node_count
        token_count = key.layout.padded_row_count * node_count
        tokens = buffers.tokens.slice_first(token_count)
        batch_rows = buffers.batch_rows[: key.layout.padded_row_count]
        self._ops.prepare_decode_tokens(
            batch_rows, self._request_state, self._paged_token_ids, node_count, tokens
        )
        self._propose_draft_tokens(key, tokens)

        attention_function = self._attention_backend.make_decode_attention(
            key.layout, get_head_shape(self._decoder.spec), tokens, node_count
        )
        gated_delta_batch = None
        if self._gated_delta_backend is not None:
            gated_delta_batch = self._gated_delta_backend.prepare_decode(tokens, len(batch_rows))
        media = None if self._media_runner is None else self._media_runner.prepare_decode(tokens)
        lora_batch = buffers.lora.get_batch(token_count) if key.has_adapter else None
        hidden_states = self._forward_pass.compute_hidden_states(
            tokens, attention_function, gated_delta_batch, lora_batch=lora_batch, media=media
        )
        if key.logits_layout is LogitsLayout.REPLICATED:
            self._decoder.compute_logits(hidden_states, buffers.logits[:token_count])
        else:
            assert self._parallel_sampler is not None
            logits_shard = self._parallel_sampler.get_logits_shard(token_count)
            self._decoder.compute_logits_shard(hidden_states, logits_shard)

    def _sample_and_accept(self, key: GraphKey) -> None:
        buffers = self._buffers
        node_count = key.tree.node_count
        logits = self._get_logits(key)
        token_count = len(logits)
        tokens = buffers.tokens.slice_first(token_count)
        hidden_states = buffers.activations.normed[:token_count]
        sampled = SamplerOutput(*(column[:token_count] for column in buffers.sampler_output))
        self._sample_tokens(key, tokens, sampled)

        self._ops.accept_and_append_tokens(
            tokens, sampled, self._request_state, self._paged_token_ids, node_count
        )
        if self._gated_delta_backend is not None:
            self._gated_delta_backend.commit_accepted(
                tokens, key.layout.padded_row_count, self._request_state.length
            )
        draft_attention = None
        if self._drafter is not None and self._drafter.needs_update_attention:
            draft_attention = self._make_draft_attention(key.layout, tokens, node_count)
        self._forward_pass.update_draft_kv_cache(tokens, hidden_states, draft_attention)
        if self._drafter is not None:
            self._drafter.record_accepted_tokens(key.tree, tokens, sampled)
        if not key.tree.is_chain:  # a chain's KV is already in the right slots
            for planes in buffers.kv_cache.kv_planes:
                self._ops.move_accepted_kv(planes, tokens, sampled, node_count)
            if self._window_groups is not None:
                self._window_groups.move_accepted_kv(tokens, sampled, node_count)
        if key.top_width > 0:
            self._detail_recorder.record_details(
                logits, tokens, sampled, key.layout.padded_row_count, key.top_width
            )

    def _sample_tokens(self, key: GraphKey, tokens: TokenBatch, sampled: SamplerOutput) -> None:
        if key.has_grammar:
            self._grammar_processor.advance_automata(
                tokens, key.layout.padded_row_count, self._vocab_limit
            )
        if key.logits_layout is LogitsLayout.REPLICATED:
            self._sample_rows(key, self._get_logits(key), 0, sampled, self._buffers.workspace)
            return
        parallel_sampler = self._parallel_sampler
        assert parallel_sampler is not None
        if key.logits_layout is LogitsLayout.TOKEN_SHARDED:
            parallel_sampler.sample_token_shards(partial(self._sample_rows, key), sampled)
            return
        if self._media_runner is not None:
            logits_shard = parallel_sampler.get_logits_shard(len(tokens.row))
            self._media_runner.mask_placeholders(logits_shard, parallel_sampler.token_ids)
        parallel_sampler.sample_vocab_shards(tokens, sampled)

    def _sample_rows(
        self,
        key: GraphKey,
        logits: Tensor,
        first_token: int,
        sampled: SamplerOutput,
        workspace: Tensor,
    ) -> None:
        """Sample from whole rows of `logits`, which start at index `first_token` of the step."""
        tokens = self._buffers.tokens.slice_range(first_token, first_token + len(logits))
        if key.has_grammar:
            self._grammar_processor.apply_automata(logits, tokens, first_token)
        if self._media_runner is not None:
            self._media_runner.mask_placeholders(logits, range(self._vocab_limit))
        self._sampler.sample_tokens(logits, tokens, sampled, workspace)

    def _propose_draft_tokens(self, key: GraphKey, tokens: TokenBatch) -> None:
        if self._drafter is None:
            return
        make_attention = partial(self._make_draft_attention, key.layout)
        self._drafter.propose_tokens(key.tree, tokens, make_attention)

    def _make_draft_attention(
        self, layout: DecodeLayout, tokens: TokenBatch, node_count: int
    ) -> AttentionFunction:
        draft_buffers = self._buffers.draft
        assert draft_buffers is not None
        return self._attention_backend.make_decode_attention(
            layout,
            get_head_shape(draft_buffers.spec),
            tokens,
            node_count,
            draft_buffers.first_kv_index,
        )

    def _copy_request_state(self, row_count: int, with_entropies: bool) -> RequestStateSnapshot:
        state = self._request_state
        copy_to_host = self._stream.copy_to_host
        return RequestStateSnapshot(
            status=copy_to_host(state.status[:row_count]),
            length=copy_to_host(state.length[:row_count]),
            step_count=copy_to_host(state.step_count[:row_count]),
            recent_token_ids=copy_to_host(state.recent_token_ids[:row_count]),
            recent_logprobs=copy_to_host(state.recent_logprobs[:row_count]),
            recent_entropies=(
                copy_to_host(state.recent_entropies[:row_count]) if with_entropies else None
            ),
        )
