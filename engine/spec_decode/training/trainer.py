"""Trains the draft model on recent rollouts, in intervals between the engine's steps.

Every tensor-parallel rank runs the target's prefills. Only the first rank runs optimizer steps and
reads the clock, and it sends its decisions and the new weights to the others.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.kv_cache.manager import PageLease
from rollout.engine.request import Sample
from rollout.engine.spec_decode.controller import SpeculationController
from rollout.engine.spec_decode.training.data_collector import TrainingDataCollector
from rollout.engine.spec_decode.training.feature_extractor import ExtractionBatch, FeatureExtractor
from rollout.engine.spec_decode.training.lm_heads import LmHeads, prepare_lm_heads
from rollout.engine.spec_decode.training.model import TrainableDraftModel
from rollout.engine.spec_decode.training.network import DraftNetwork, TrainingSpec
from rollout.engine.spec_decode.training.replay_buffer import MAX_WINDOW_TOKEN_COUNT
from rollout.engine.spec_decode.training.session import TRAIN_STEP_GRAPH_KEY, TrainingSession
from rollout.engine.spec_decode.training.time_budget import TrainingTimeBudget
from rollout.engine.spec_decode.weight_merging import TrainedWeights
from rollout.engine.spec_decode.weight_store import DraftWeightStore

logger = logging.getLogger("rollout")

MIN_BATCH_TOKEN_COUNT = 256
# On a GPU, an interval has to amortize the optimizer's transfer and a graph capture. Their cost
# grows with the model, so this value is per 1,024 of hidden size.
MIN_GPU_INTERVAL_SECONDS = 0.5
MIN_CPU_INTERVAL_SECONDS = 0.02
# Steps after which a halved learning rate or batch size has doubled again. For the batch size,
# every further out-of-memory error doubles this delay.
RECOVERY_STEPS = 1000
DIVERGENCE_WINDOW_STEPS = 10


class IntervalResult(NamedTuple):
    losses: list[float]
    has_finite_weights: bool
    is_out_of_memory: bool


class DraftTrainer:
    """Runs training intervals, publishes their weights, and recovers from divergence and OOM."""

    def __init__(
        self,
        *,
        spec: TrainingSpec,
        network: DraftNetwork,
        weight_store: DraftWeightStore,
        data_collector: TrainingDataCollector,
        feature_extractor: FeatureExtractor,
        controller: SpeculationController,
        stream: DeviceStream,
        graph_cache: CudaGraphCache,
        tp_group: RankGroup,
        max_batch_token_count: int,
        max_training_share: float,
        is_pretrained: bool,
    ) -> None:
        self.spec = spec
        self._network = network
        self._weight_store = weight_store
        self.data_collector = data_collector
        self._replay_buffer = data_collector.replay_buffer
        self._feature_buffer = data_collector.feature_buffer
        self._feature_extractor = feature_extractor
        self._controller = controller
        self._stream = stream
        self._graph_cache = graph_cache
        self._tp_group = tp_group
        self._is_pretrained = is_pretrained
        self._is_gpu = stream.device.type == "cuda"
        min_interval_seconds = MIN_CPU_INTERVAL_SECONDS
        if self._is_gpu:
            size_factor = max(spec.draft_spec.hidden_size / 1024, 1)
            min_interval_seconds = MIN_GPU_INTERVAL_SECONDS * size_factor
        self.time_budget = TrainingTimeBudget(min_interval_seconds, max_training_share)
        self._max_batch_token_count = max_batch_token_count
        self.batch_token_count = self._max_batch_token_count
        self.step_count = 0
        self.learning_rate_scale = 1.0
        # Both exist only on the first rank, and are created on first use.
        self.model: TrainableDraftModel | None = None
        self._session: TrainingSession | None = None
        self._step_count_at_resize = 0
        self._oom_count = 0
        self._is_out_of_memory = False  # since the end of the previous interval
        self._seen_write_count = weight_store.write_count
        self._first_loss = 0.0

    def train_for(
        self,
        seconds: float,
        page_lease: PageLease,
        running_samples: list[Sample],
        *,
        is_budgeted: bool,
    ) -> None:
        """Run one training interval, of at least one step if there are features or free pages.

        This overwrites the first rows of the device's page table.
        """
        start_time = time.perf_counter()
        self._replay_buffer.set_running_samples(running_samples)
        if len(self._replay_buffer) == 0:
            if is_budgeted:  # The engine has only processed prompts.
                self.time_budget.reset_budget()
                return
            raise RuntimeError(
                f"train_draft(seconds={seconds}) needs at least one generated sample, but the "
                "replay buffer is empty: call rollout() or generate() first"
            )
        if self._seen_write_count != self._weight_store.write_count:
            self._restart_after_weight_update()
        # Only a budgeted interval tries a larger batch, since its OOM error reaches no caller.
        if is_budgeted and self._should_increase_batch_size():
            self._set_batch_token_count(2 * self.batch_token_count)
        with self._stream.activate(), self._tp_group.guard_collectives():
            try:
                result = self._run_interval(start_time + seconds, page_lease)
            finally:
                self._is_out_of_memory = False
                self.data_collector.finish_interval()
            if result.losses and not result.is_out_of_memory:
                self._publish_or_roll_back(result)
            self._stream.synchronize()
        if is_budgeted:
            elapsed_seconds = time.perf_counter() - start_time
            seconds_by_rank = self._tp_group.all_gather_object(
                "draft training time", elapsed_seconds, float
            )
            self.time_budget.consume_budget(seconds_by_rank[0])
        if result.is_out_of_memory:
            raise torch.OutOfMemoryError(
                f"draft training ran out of memory with {self.batch_token_count} tokens per batch"
            )
        if not result.losses:
            # Otherwise the unused budget would start another interval after every engine step.
            self.time_budget.reset_budget()

    def add_delta(self, delta: TrainedWeights) -> None:
        """Add what other replicas learned. The drafter gets it after the next interval."""
        if self.model is not None:
            with self._stream.activate(), self._defer_oom_error():
                self.model.optimizer.add_delta(delta.tensors, delta.step_count)

    def recover_from_oom(self) -> None:
        """Free the training state, and halve the batch size of later intervals."""
        batch_token_count = max(self.batch_token_count // 2, MIN_BATCH_TOKEN_COUNT)
        logger.warning(
            "draft training ran out of memory, and will continue with %d tokens per batch",
            batch_token_count,
        )
        self._discard_model()
        self._oom_count += 1
        self._set_batch_token_count(batch_token_count)
        self.time_budget.reset_budget()

    def offload_to_host(self) -> None:
        """Move the optimizer state to the host, and free all other device memory of training."""
        if self._session is not None:
            self._stream.synchronize()  # An interrupted interval leaves queued steps.
        if self.model is not None:
            self.model.move_to(torch.device("cpu"))
        if self._session is not None:
            self._session = None
            self._graph_cache.discard_graph(TRAIN_STEP_GRAPH_KEY)
            if self._is_gpu:
                torch.cuda.empty_cache()

    def _restart_after_weight_update(self) -> None:
        self._seen_write_count = self._weight_store.write_count
        self._is_pretrained = True
        self.learning_rate_scale = 1.0
        self._discard_model()

    def _discard_model(self) -> None:
        """Make the next interval start from the weights that the drafter uses."""
        self.offload_to_host()
        self.model = None

    def _should_increase_batch_size(self) -> bool:
        if self.batch_token_count >= self._max_batch_token_count:
            return False
        delay_steps = RECOVERY_STEPS * 2 ** (self._oom_count - 1)
        return bool(self.step_count - self._step_count_at_resize >= delay_steps)

    def _set_batch_token_count(self, batch_token_count: int) -> None:
        self.offload_to_host()
        self.batch_token_count = batch_token_count
        self._step_count_at_resize = self.step_count

    def _run_interval(self, deadline: float, page_lease: PageLease) -> IntervalResult:
        """Run optimizer steps, and prefills when the features run out.

        Every rank returns the first rank's result.
        """
        lm_heads = prepare_lm_heads(self.spec, self._weight_store, self._replay_buffer)
        self._network.prepare_interval()
        session = None
        # Anomaly detection would break the graph capture, and cannot be disabled for one thread.
        if self._tp_group.rank_in_group == 0 and not torch.is_anomaly_enabled():
            with self._defer_oom_error():
                session = self._get_or_create_session(lm_heads)
                session.begin_interval(lm_heads, seed=self.step_count)

        while True:
            needs_refill = False
            if session is not None and not self._is_out_of_memory:
                with self._defer_oom_error():
                    needs_refill = session.run_steps_until(deadline)
            if not self._tp_group.all_gather_object("draft training step", needs_refill, bool)[0]:
                break
            batch = self._sample_extraction_batch(page_lease)
            if batch is None:
                break
            self._refill_features(batch, page_lease)

        result = IntervalResult(
            losses=[], has_finite_weights=True, is_out_of_memory=self._is_out_of_memory
        )
        if session is not None and not self._is_out_of_memory:
            assert self.model is not None
            result = IntervalResult(
                losses=session.get_losses(),
                has_finite_weights=self.model.has_finite_weights(),
                is_out_of_memory=False,
            )
        return self._tp_group.all_gather_object("draft training result", result, IntervalResult)[0]

    @contextmanager
    def _defer_oom_error(self) -> Iterator[None]:
        """Record an OOM error in place of raising it, so that this rank joins later collectives."""
        try:
            yield
        except torch.OutOfMemoryError:
            self._is_out_of_memory = True

    def _get_or_create_session(self, lm_heads: LmHeads) -> TrainingSession:
        if self.model is None:
            self.model = TrainableDraftModel(
                self.spec,
                self._network,
                self._weight_store.get_host_tensors(),
                is_pretrained=self._is_pretrained,
                pin_memory=self._is_gpu,
            )
            optimizer = self.model.optimizer
            optimizer.learning_rate_scale.fill_(self.learning_rate_scale)
            if not self._is_pretrained:
                # Restarting the schedule after a rollback would raise the learning rate.
                optimizer.step_count.fill_(self.step_count)
        if self._session is None:
            self._session = TrainingSession(
                model=self.model,
                lm_heads=lm_heads,
                feature_buffer=self._feature_buffer,
                batch_token_count=self.batch_token_count,
                stream=self._stream,
                graph_cache=self._graph_cache,
            )
        return self._session

    def _sample_extraction_batch(self, page_lease: PageLease) -> ExtractionBatch | None:
        # The windows of one sequence may fill at most half of the feature buffer.
        capacity = self._feature_buffer.capacity
        return self._feature_extractor.sample_batch(
            self._replay_buffer,
            free_page_count=page_lease.available_page_count,
            max_token_count=min(2 * self.batch_token_count, capacity // 2),
            max_windows_per_sequence=capacity // (2 * MAX_WINDOW_TOKEN_COUNT),
        )

    def _refill_features(self, batch: ExtractionBatch, page_lease: PageLease) -> None:
        buffer = self._feature_buffer
        write_offset = buffer.reserve_slots(len(batch.token_indices))
        slots = buffer.get_slots(write_offset, len(batch.token_indices))
        for token_range in self._feature_extractor.run_prefills(batch.sequences, page_lease):
            with self._defer_oom_error():
                buffer.store_features(
                    slots, batch.token_indices - token_range.start, len(token_range)
                )
            self._tp_group.record_progress()
        for window in batch.windows:
            buffer.add_window(window, write_offset)
            write_offset += len(window.positions)

    def _publish_or_roll_back(self, result: IntervalResult) -> None:
        """Give the new weights to the drafter, unless training has diverged."""
        losses = result.losses
        self._first_loss = self._first_loss or losses[0]
        uniform_loss = math.log(self.spec.loss_vocab_size)
        max_loss = 2 * max(uniform_loss, self._first_loss)
        recent_loss = np.mean(losses[-DIVERGENCE_WINDOW_STEPS:])
        if not (result.has_finite_weights and recent_loss < max_loss):
            logger.warning(
                "draft training diverged: restoring the previous draft weights and halving the "
                "learning rate"
            )
            self.learning_rate_scale /= 2
            self._discard_model()
            return

        # Ranks without a model pass their current weights, which the broadcast overwrites.
        store = self._weight_store
        weights = store.device_tensors if self.model is None else self.model.get_ema_weights()
        store.broadcast_weights({name: weights[name] for name in self.spec.trainable_shapes})
        self.step_count += len(losses)
        recovery_factor = 2 ** (len(losses) / RECOVERY_STEPS)
        self.learning_rate_scale = min(self.learning_rate_scale * recovery_factor, 1.0)
        if self.model is not None:
            self.model.optimizer.learning_rate_scale.fill_(self.learning_rate_scale)
        self.time_budget.update_fraction(losses)
        self._controller.record_draft_update()
