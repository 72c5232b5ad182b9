"""The device state of draft training, from the first training step until the engine is idle."""

import time
from collections import deque

import numpy as np
import torch
from torch import Tensor

from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream, StreamEvent
from rollout.engine.spec_decode.training.feature_buffer import (
    BATCH_METADATA_FIELD_COUNT,
    FeatureBuffer,
)
from rollout.engine.spec_decode.training.lm_heads import LmHeads
from rollout.engine.spec_decode.training.model import TrainableDraftModel
from rollout.engine.spec_decode.training.sizes import get_training_dtype

TRAIN_STEP_GRAPH_KEY = "draft_train_step"
# Enough to hide the host's preparation of a prefill, and few enough to stop near the deadline.
MAX_QUEUED_STEP_COUNT = 3


class TrainingSession:
    """Moves `model` to the device, and owns the tensors that the step's CUDA graph reads."""

    def __init__(
        self,
        *,
        model: TrainableDraftModel,
        lm_heads: LmHeads,
        feature_buffer: FeatureBuffer,
        batch_token_count: int,
        stream: DeviceStream,
        graph_cache: CudaGraphCache,
    ) -> None:
        self._model = model
        self._stream = stream
        self._graph_cache = graph_cache
        model.move_to(stream.device)
        dtype = get_training_dtype(lm_heads.target.dtype)
        self._feature_buffer = feature_buffer
        self._batch_token_count = batch_token_count
        self._batch_metadata = torch.empty(
            BATCH_METADATA_FIELD_COUNT, batch_token_count, dtype=torch.int64, device=stream.device
        )
        self._target_lm_head = torch.empty_like(lm_heads.target, dtype=dtype)
        self._draft_lm_head = self._target_lm_head
        if lm_heads.draft is not lm_heads.target:
            self._draft_lm_head = torch.empty_like(lm_heads.draft, dtype=dtype)
        self._step_events: deque[StreamEvent] = deque(maxlen=MAX_QUEUED_STEP_COUNT)
        self._losses: list[Tensor] = []

    def begin_interval(self, lm_heads: LmHeads, seed: int) -> None:
        """Start a training interval. `lm_heads` has the shapes that the constructor received."""
        self._target_lm_head.copy_(lm_heads.target)
        self._draft_lm_head.copy_(lm_heads.draft)
        self._rng = np.random.default_rng(seed)
        self._step_count_at_first_refill: int | None = None
        self._losses = []

    def run_steps_until(self, deadline: float) -> bool:
        """Train until `deadline` on `time.perf_counter`, but at least one step per interval.

        Return True if it stopped early because the feature buffer needs a refill.
        """
        while not self._losses or time.perf_counter() < deadline:
            if self._needs_refill():
                if self._step_count_at_first_refill is None:
                    self._step_count_at_first_refill = len(self._losses)
                return True
            self._feature_buffer.sample_batch(self._rng, self._batch_metadata)
            self._graph_cache.run_step(
                TRAIN_STEP_GRAPH_KEY, self._run_train_step, allocates_memory=True
            )
            self._losses.append(self._model.last_cross_entropy.clone())
            self._step_events.append(self._stream.record_event())
            self._stream.wait_for_event(self._step_events[0])
        return False

    def get_losses(self) -> list[float]:
        """Return the cross-entropy of each step of this interval. This synchronizes."""
        return torch.stack(self._losses).tolist() if self._losses else []

    def _needs_refill(self) -> bool:
        """Return whether too few tokens are pending to sample a batch.

        Once prefills supply the features, a backlog is required, which grows with the tokens
        consumed. A small one wastes little when training stops early, and a large one spreads the
        uses of a window over more steps.
        """
        backlog = 0
        if self._step_count_at_first_refill is not None:
            step_count = len(self._losses) - self._step_count_at_first_refill
            backlog = min(step_count * self._batch_token_count // 2, self._feature_buffer.capacity)
        return self._feature_buffer.pending_token_count < self._batch_token_count + backlog

    def _run_train_step(self) -> None:
        batch = self._feature_buffer.gather_batch(self._batch_metadata, self._target_lm_head.dtype)
        self._model.train_step(batch, self._target_lm_head, self._draft_lm_head)
