"""The engine core's single entry point to speculative decoding."""

from pathlib import Path

import torch
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.kv_cache.manager import PageLease
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.models.decoder import DecoderWeights
from rollout.engine.request import Sample
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.output import PrefillBatch, ScheduledBatch, StepOutput
from rollout.engine.spec_decode.candidate_trees import build_candidate_trees
from rollout.engine.spec_decode.checkpoint_writer import UNSUPPORTED_MESSAGE
from rollout.engine.spec_decode.controller import SpeculationController
from rollout.engine.spec_decode.draft_cache import DraftCache, get_cache_directory, get_model_name
from rollout.engine.spec_decode.drafter import DraftBuffers, Drafter, DraftModel
from rollout.engine.spec_decode.training.data_collector import TrainingDataCollector
from rollout.engine.spec_decode.training.feature_extractor import FeatureExtractor, PrefillRunner
from rollout.engine.spec_decode.training.sizes import get_max_batch_token_count
from rollout.engine.spec_decode.training.trainer import DraftTrainer
from rollout.engine.spec_decode.weight_store import DraftWeightStore
from rollout.kernels.tuning import get_device_profile

PRETRAINED_ACCEPTANCE_RATE = 0.6  # assumed for a loaded checkpoint until it is measured


class Speculator:
    """Owns the draft tree controller, the draft weights and, under "auto", their trainer."""

    def __init__(
        self,
        *,
        config: EngineConfig,
        model_info: ModelInfo,
        resolved_config: ResolvedConfig,
        draft_model: DraftModel,
        draft_buffers: DraftBuffers,
        target_weights: DecoderWeights,
        drafter: Drafter,
        prefill_runner: PrefillRunner,
        stream: DeviceStream,
        graph_cache: CudaGraphCache,
        tp_group: RankGroup,
    ) -> None:
        self._checkpoint_writer = draft_model.checkpoint_writer
        self._stream = stream
        self._tp_group = tp_group
        self._step_count_at_cache_reset = 0
        # Only the first rank uses the cache, since the others might read a different entry.
        self.draft_cache: DraftCache | None = None
        cache_directory = get_cache_directory(config)
        if cache_directory is not None and tp_group.rank_in_group == 0:
            model_name = get_model_name(config, model_info)
            self.draft_cache = draft_model.create_cache(cache_directory, model_name)
        cache_entry = None if self.draft_cache is None else self.draft_cache.read_entry()
        # None once the ranks have agreed on it.
        self._cached_step_count: int | None = 0
        if cache_entry is None:
            tensors = draft_model.get_initial_tensors()
        else:
            tensors = cache_entry.tensors
            self._cached_step_count = cache_entry.step_count
        self.weight_store = DraftWeightStore(
            tensors=tensors,
            buffers=draft_buffers,
            copies_target_lm_head=draft_model.copies_target_lm_head,
            target_lm_head=target_weights.lm_head,
            target_vocab_size=model_info.spec.vocab_size,
            communicator=tp_group.communicator,
        )
        self.controller = self._create_controller(
            config, resolved_config, draft_model, target_weights
        )
        self.trainer: DraftTrainer | None = None
        self._ngram_bias = drafter.ngram_bias
        self._vocab_ids = draft_buffers.vocab_ids
        trainable = drafter.trainable
        if trainable is None:
            return

        data_collector = TrainingDataCollector(
            trainable.feature_writer, stream, records_features=config.speculative_training_share > 0
        )
        self.trainer = DraftTrainer(
            spec=trainable.spec,
            network=trainable.network,
            weight_store=self.weight_store,
            data_collector=data_collector,
            feature_extractor=FeatureExtractor(prefill_runner, resolved_config),
            controller=self.controller,
            stream=stream,
            graph_cache=graph_cache,
            tp_group=tp_group,
            max_batch_token_count=get_max_batch_token_count(resolved_config),
            max_training_share=config.speculative_training_share,
            is_pretrained=draft_model.is_pretrained,
        )

    @property
    def weight_writer(self) -> DraftWeightStore:
        """Receives the `draft.` tensors of weight updates."""
        return self.weight_store

    def prepare(self) -> None:
        """Make the draft weights ready. Call before generating, after each prefix cache reset."""
        with self._stream.activate(), self._tp_group.guard_collectives():
            self.weight_store.prepare_device_weights()
            if self.trainer is not None:
                self._share_cache_entry(self.trainer)
                self._step_count_at_cache_reset = self.trainer.step_count
                self.trainer.data_collector.discard_features()
            if self._ngram_bias is not None:
                self._ngram_bias.reset_table()
                self._ngram_bias.set_draft_vocabulary(self._vocab_ids)
            self._stream.synchronize()  # weight updates and releases use the caller's stream

    def record_queued_batch(self, batch: ScheduledBatch) -> None:
        if self.trainer is not None:
            self.trainer.data_collector.record_queued_batch(batch)
        if self._ngram_bias is not None and isinstance(batch, PrefillBatch) and batch.new_requests:
            rows = [request.row for request in batch.new_requests]
            max_length = max(request.length for request in batch.new_requests)
            with self._stream.activate():
                device_rows = self._stream.copy_to_device(rows, torch.int32)
                self._ngram_bias.insert_prompts(device_rows, max_length)

    def record_output(
        self, batch: ScheduledBatch, output: StepOutput, finished_samples: list[Sample]
    ) -> None:
        """Add to the training data and to the training budget."""
        if self.trainer is not None:
            self.trainer.data_collector.record_output(batch, output, finished_samples)
            self.trainer.time_budget.add_budget(
                output.device_seconds, self.controller.pop_unrealized_savings()
            )

    def get_training_budget_seconds(self) -> float:
        """Return how long training may run now, or 0.0 if it should not start."""
        return 0.0 if self.trainer is None else self.trainer.time_budget.available_seconds

    def train(
        self,
        seconds: float,
        page_lease: PageLease,
        running_samples: list[Sample],
        *,
        is_budgeted: bool,
    ) -> bool:
        """Train for about `seconds`, and return whether to reset the prefix cache.

        Draft KV that older draft weights wrote lowers the acceptance rate, so a reset is due each
        time the number of training steps has doubled. With `is_budgeted`, the time is deducted
        from the training budget.
        """
        if self.trainer is None:
            raise RuntimeError("train_draft needs speculative_algorithm='auto'")
        delta = None if self.draft_cache is None else self.draft_cache.pop_delta()
        if delta is not None:
            self.trainer.add_delta(delta)
        previous_step_count = self.trainer.step_count
        try:
            self.trainer.train_for(seconds, page_lease, running_samples, is_budgeted=is_budgeted)
        finally:
            if self._ngram_bias is not None:  # Training chooses a new draft vocabulary.
                with self._stream.activate():
                    self._ngram_bias.set_draft_vocabulary(self._vocab_ids)
        if self.draft_cache is not None and self.trainer.step_count > previous_step_count:
            with self._stream.activate():
                self.draft_cache.start_write(
                    self.weight_store.device_tensors, self.trainer.step_count, force=not is_budgeted
                )
        return self.trainer.step_count >= max(2 * self._step_count_at_cache_reset, 1)

    def recover_from_training_oom(self) -> None:
        """Call after `train` raised `torch.OutOfMemoryError`, to retry later with less memory."""
        assert self.trainer is not None
        self.trainer.recover_from_oom()

    def read_weight(self, name: str) -> Tensor:
        """Return the host copy of a draft weight. `name` has no `draft.` prefix."""
        with self._stream.activate():
            return self.weight_store.get_host_tensors()[name]

    def release(self) -> None:
        """Move all state to the host. Call before the KV cache region is released."""
        self.weight_store.offload_to_host()
        self.free_training_memory()
        if self._ngram_bias is not None:
            self._ngram_bias.offload_to_host()

    def free_training_memory(self) -> None:
        """Free what training holds outside the KV cache region, until its next interval."""
        if self.trainer is not None:
            self.trainer.offload_to_host()

    def save(self, path: str) -> None:
        """Write a checkpoint to the directory `path`, from the first tensor-parallel rank."""
        if self._checkpoint_writer is None:
            raise RuntimeError(UNSUPPORTED_MESSAGE)
        with self._tp_group.propagate_errors("save"), self._stream.activate():
            if self._tp_group.rank_in_group == 0:
                tensors = self.weight_store.get_checkpoint_tensors()
                self._checkpoint_writer.save_checkpoint(tensors, Path(path))

    def _share_cache_entry(self, trainer: DraftTrainer) -> None:
        """On the first call, give all ranks the draft model that the first one read, if any."""
        if self._cached_step_count is None:
            return
        step_counts = self._tp_group.all_gather_object("draft cache", self._cached_step_count, int)
        self._cached_step_count = None
        if step_counts[0] == 0:
            return
        self.weight_store.broadcast_weights(self.weight_store.device_tensors)
        self.weight_store.prepare_device_weights()  # d2t may have changed
        trainer.step_count = step_counts[0]
        self.controller.acceptance_rate = PRETRAINED_ACCEPTANCE_RATE

    def _create_controller(
        self,
        config: EngineConfig,
        resolved_config: ResolvedConfig,
        draft_model: DraftModel,
        target_weights: DecoderWeights,
    ) -> SpeculationController:
        profile = get_device_profile(self._stream.device)
        dtype = target_weights.table.dtype
        costs = draft_model.estimate_step_costs(target_weights.spec, dtype, profile)
        # The nodes of a larger tree would not fit in one attention work item.
        max_node_count = max(resolved_config.decode_tile_tokens, 4)
        trees = build_candidate_trees(config, default_max_node_count=max_node_count)
        return SpeculationController(
            [tree for tree in trees if tree.depth <= draft_model.max_depth],
            costs=costs,
            acceptance_rate=PRETRAINED_ACCEPTANCE_RATE if draft_model.is_pretrained else 0.0,
            resolved_config=resolved_config,
            profile=profile,
        )
