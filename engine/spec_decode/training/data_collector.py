"""Gathers the draft trainer's data from the engine's batches."""

from rollout.engine.device.stream import DeviceStream
from rollout.engine.request import Sample
from rollout.engine.scheduler.output import ScheduledBatch, StepOutput
from rollout.engine.spec_decode.training.feature_buffer import FeatureBuffer
from rollout.engine.spec_decode.training.feature_recorder import FeatureRecorder
from rollout.engine.spec_decode.training.feature_writer import FeatureWriter
from rollout.engine.spec_decode.training.replay_buffer import MAX_WINDOW_TOKEN_COUNT, ReplayBuffer

# Tensor-parallel ranks must sample the same sequences, even if their `random_seed` differs.
REPLAY_SEED = 0


class TrainingDataCollector:
    """Keeps the token ids of all samples and, if `records_features`, recent hidden states."""

    def __init__(
        self, feature_writer: FeatureWriter, stream: DeviceStream, *, records_features: bool
    ) -> None:
        buffers = feature_writer.buffers
        windows = [layer.attention.sliding_window for layer in buffers.spec.draft_spec.layers]
        sliding_window = 0 if 0 in windows else max(windows)
        self.replay_buffer = ReplayBuffer(
            buffers.spec.target_vocab_size, sliding_window, REPLAY_SEED
        )
        self.feature_buffer = FeatureBuffer(buffers.features, feature_writer.store_features, stream)
        self._recorded_ranges = buffers.recorded_ranges
        self._recorder: FeatureRecorder | None = None
        # A recorded window is contiguous, so it lacks the context of a longer attention span.
        if records_features and 0 < sliding_window <= MAX_WINDOW_TOKEN_COUNT:
            self._recorder = FeatureRecorder(self.feature_buffer, buffers.recorded_ranges, stream)

    def record_queued_batch(self, batch: ScheduledBatch) -> None:
        if self._recorder is not None:
            self._recorder.record_queued_batch(batch)

    def record_output(
        self, batch: ScheduledBatch, output: StepOutput, finished_samples: list[Sample]
    ) -> None:
        self.replay_buffer.add_samples(finished_samples)
        if self._recorder is not None:
            self._recorder.record_output(batch, output)

    def finish_interval(self) -> None:
        """Call it after training, whose prefills may have taken the slots of recordings."""
        self.feature_buffer.discard_windows()
        if self._recorder is not None:
            self._recorder.send_ranges()

    def discard_features(self) -> None:
        """They are lost in a release, and stale after an update. The stream must be active."""
        self.feature_buffer.discard_windows()
        self._recorded_ranges.zero_()
        if self._recorder is not None:
            self._recorder.discard_recordings()
