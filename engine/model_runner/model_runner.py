"""Queues a scheduled batch on the device, and returns without waiting for it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from rollout.engine.attention.flashinfer_backend import FlashInferBackend
from rollout.engine.attention.gated_delta_backend import GatedDeltaBackend
from rollout.engine.attention.triton_backend import TritonBackend
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream
from rollout.engine.distributed.communicator import Communicator
from rollout.engine.kv_cache.host_storage import HostKVStorage
from rollout.engine.kv_cache.manager import LeasedRows, PageWrites
from rollout.engine.kv_cache.routed_experts import RoutedExpertsReader
from rollout.engine.layers.spec import MLPSpec
from rollout.engine.model_runner.decode import DecodeStep
from rollout.engine.model_runner.forward import ForwardPass
from rollout.engine.model_runner.input_buffers import InputBuffers, get_head_shape
from rollout.engine.model_runner.prefill import PrefillStep
from rollout.engine.model_runner.request_columns import write_new_requests
from rollout.engine.models.backends import get_decoder_class
from rollout.engine.models.decoder import DecoderWeights
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.sampling.detail_recorder import DetailRecorder, RecordedStep
from rollout.engine.sampling.grammar import GrammarProcessor
from rollout.engine.sampling.grammar_matchers import GrammarMatchers
from rollout.engine.sampling.logprobs import LogprobsProcessor
from rollout.engine.sampling.pooler import Pooler
from rollout.engine.scheduler.output import PrefillBatch, PrefillChunk, ScheduledBatch, StepOutput
from rollout.engine.spec_decode.drafter import Drafter, StepBuffers

if TYPE_CHECKING:
    from rollout.engine.model_runner.media_runner import MediaRunner


class ModelRunner:
    """Executes prefill and decode batches in order, on one stream."""

    def __init__(
        self,
        *,
        weights: DecoderWeights,
        buffers: InputBuffers,
        dtype: torch.dtype,
        config: ResolvedConfig,
        vocab_limit: int,
        grammar_matchers: GrammarMatchers,
        communicator: Communicator | None,
        stream: DeviceStream,
        graph_cache: CudaGraphCache,
    ) -> None:
        self.weights = weights
        self.buffers = buffers
        self.stream = stream
        self.graph_cache = graph_cache
        self._config = config
        self._vocab_limit = vocab_limit
        self._kv_cache = buffers.kv_cache
        self.host_kv_storage = HostKVStorage(
            self._kv_cache, config.host_page_count, buffers.workspace, stream
        )

        if weights.spec.transformers_config is not None:
            graph_cache.share_memory_pool()
        self.decoder = get_decoder_class(weights.spec)(
            weights,
            self._kv_cache.layers,
            buffers.workspace,
            is_deterministic=config.is_deterministic,
            tuned_configs=config.tuned_configs,
            communicator=communicator,
            routed_experts=self._kv_cache.routed_experts,
        )
        self.kv_scales = self.decoder.kv_scales
        self.drafter: Drafter | None = None
        if buffers.draft is not None:
            step_buffers = StepBuffers(
                tokens=buffers.tokens,
                final_hidden_states=buffers.activations.normed,
                request_state=buffers.request_state,
                paged_token_ids=self._kv_cache.paged_token_ids,
                logits=buffers.logits,
                workspace=buffers.workspace,
            )
            self.drafter = buffers.draft.create_drafter(
                self.decoder, vocab_limit, step_buffers, communicator
            )
        self.media_runner = self._create_media_runner(dtype)
        forward_pass = ForwardPass(self.decoder, self.drafter, self.media_runner, buffers)
        page_table = self._kv_cache.paged_token_ids.page_table
        triton_backend = TritonBackend(buffers.attention, page_table, config, stream)
        self.flashinfer_backend = FlashInferBackend(
            head_shape=get_head_shape(weights.spec),
            dtype=dtype,
            has_fp8_kv=weights.spec.kv_dtype is not None,
            has_plain_attention=weights.spec.has_plain_attention,
            config=config,
            workspace=buffers.workspace,
            stream=stream,
        )
        self._gated_delta_backend: GatedDeltaBackend | None = None
        if buffers.gated_delta is not None:
            self._gated_delta_backend = GatedDeltaBackend(buffers.gated_delta, stream)
        self._prefill = PrefillStep(
            forward_pass=forward_pass,
            drafter=self.drafter,
            buffers=buffers,
            triton_backend=triton_backend,
            flashinfer_backend=self.flashinfer_backend,
            gated_delta_backend=self._gated_delta_backend,
            config=config,
            stream=stream,
            graph_cache=graph_cache,
        )
        grammar_processor = GrammarProcessor(
            grammar_state=buffers.grammar_state,
            request_state=buffers.request_state,
            paged_token_ids=self._kv_cache.paged_token_ids,
            matchers=grammar_matchers,
            stream=stream,
        )
        self._detail_recorder = DetailRecorder(
            request_state=buffers.request_state,
            selection=buffers.detail_selection,
            workspace=buffers.workspace,
            vocab_limit=vocab_limit,
            stream=stream,
        )
        self._decode = DecodeStep(
            detail_recorder=self._detail_recorder,
            grammar_processor=grammar_processor,
            decoder=self.decoder,
            forward_pass=forward_pass,
            drafter=self.drafter,
            buffers=buffers,
            attention_backend=triton_backend,
            gated_delta_backend=self._gated_delta_backend,
            config=config,
            vocab_limit=vocab_limit,
            stream=stream,
            graph_cache=graph_cache,
        )
        self._logprobs_processor = LogprobsProcessor(
            decoder=self.decoder,
            hidden_states=buffers.activations.normed,
            logits=buffers.logits,
            tokens=buffers.tokens,
            sampler_output=buffers.sampler_output,
            request_state=buffers.request_state,
            vocab_limit=vocab_limit,
        )
        self._pooler = Pooler(weights, buffers.activations.normed, stream)
        self.routed_experts_reader = self._create_routed_experts_reader()

    def execute_batch(self, batch: ScheduledBatch) -> Callable[[], StepOutput]:
        """Queue `batch`, and return a function that waits for its output."""
        output = StepOutput(device_seconds=0.0)
        recorded_steps: list[RecordedStep] = []
        graph_count = self.graph_cache.graph_count
        with self.stream.activate():
            # Before `start_event`, since the cost model of speculation has no term for swaps.
            self.host_kv_storage.execute_swaps(batch.page_swaps)
            start_event = self.stream.record_event()
            self._update_page_table(batch.page_writes)
            if isinstance(batch, PrefillBatch):
                self._execute_prefill(batch, output)
            else:
                output.request_state, recorded_steps = self._decode.execute_batch(batch)
                output.output_details = self._logprobs_processor.compute_output_logprobs(batch)
            end_event = self.stream.record_event()
        output.has_graph_capture = self.graph_cache.graph_count > graph_count

        def wait_for_output() -> StepOutput:
            output.device_seconds = self.stream.get_elapsed_seconds(start_event, end_event)
            output.output_details |= self._detail_recorder.read_steps(recorded_steps)
            return output

        return wait_for_output

    def prepare_leased_rows(self, rows: LeasedRows) -> None:
        """Call it before `prefill_for_training`. The stream must be active."""
        self.host_kv_storage.execute_swaps(rows.page_swaps)
        self._update_page_table(rows.page_writes)

    def prefill_for_training(self, chunks: list[PrefillChunk]) -> None:
        """Compute all hidden states of `chunks`. The stream must be active."""
        self._prefill.execute_chunks(chunks, keep_hidden_states=True)

    def discard_media_features(self) -> None:
        """Call it before any step on new weights."""
        if self.media_runner is not None:
            self.media_runner.encoder.clear_features()

    def release_media_memory(self) -> None:
        if self.media_runner is not None:
            self.media_runner.release_memory()

    def synchronize_stream(self) -> None:
        self.stream.synchronize()

    def wait_for_kernels(self) -> None:
        self.flashinfer_backend.wait_until_compiled()

    def close(self) -> None:
        self.stream.synchronize()
        self.flashinfer_backend.close()
        self.host_kv_storage.close()

    def _update_page_table(self, page_writes: PageWrites) -> None:
        if len(page_writes.indices):
            indices = self.stream.copy_to_device(page_writes.indices, torch.int64)
            page_indices = self._kv_cache.slab_layout.get_page_indices(page_writes.pages)
            pages = self.stream.copy_to_device(page_indices, torch.int32)
            self._kv_cache.page_tables.view(-1).index_copy_(0, indices, pages)

    def _execute_prefill(self, batch: PrefillBatch, output: StepOutput) -> None:
        if self._gated_delta_backend is not None:
            self._gated_delta_backend.copy_slots(batch.state_ops.restores)
        if batch.chunks:
            self._prefill.execute_chunks(batch.chunks)
            output.prompt_details = self._logprobs_processor.compute_prompt_logprobs(batch.chunks)
            output.pooled_outputs = self._pooler.compute_outputs(batch.chunks)
        if self._gated_delta_backend is not None:
            self._gated_delta_backend.copy_slots(batch.state_ops.forks)
            self._gated_delta_backend.assign_slots(batch.state_ops.row_slots)
        if batch.page_copies:
            page_ids = np.array(batch.page_copies, np.int32)
            page_indices = self._kv_cache.slab_layout.get_page_indices(page_ids)
            sources, targets = self.stream.copy_to_device(page_indices, torch.int64).T
            self._kv_cache.copy_pages(sources, targets, self.buffers.workspace)
        if batch.new_requests:
            write_new_requests(
                batch.new_requests, self.buffers.request_state, self._vocab_limit, self.stream
            )
            if self.media_runner is not None:
                self.media_runner.write_new_requests(batch.new_requests)

    def _create_media_runner(self, dtype: torch.dtype) -> "MediaRunner | None":
        spec = self.weights.spec.vision
        if spec is None:
            return None
        tower = self.weights.vision_tower
        assert tower is not None
        from rollout.engine.model_runner.media_runner import MediaRunner  # slow to import

        return MediaRunner(
            spec=spec, tower=tower, dtype=dtype, config=self._config, stream=self.stream
        )

    def _create_routed_experts_reader(self) -> RoutedExpertsReader | None:
        if self._kv_cache.routed_experts is None:
            return None
        dense_layer_ids = [
            index
            for index, layer in enumerate(self.decoder.spec.layers)
            if isinstance(layer.ffn, MLPSpec)
        ]
        return RoutedExpertsReader(
            routed_experts=self._kv_cache.routed_experts,
            dense_layer_ids=dense_layer_ids,
            page_size=self._config.page_size,
            slab_layout=self._kv_cache.slab_layout,
        )
