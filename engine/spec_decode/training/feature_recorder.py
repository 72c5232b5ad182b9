"""Collects training windows from the hidden states of running requests, with no second prefill."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rollout.engine.device.stream import DeviceStream
from rollout.engine.resolved_config import TOKEN_RING_SIZE
from rollout.engine.scheduler.output import (
    DecodeBatch,
    PrefillBatch,
    RequestStateSnapshot,
    ScheduledBatch,
    StepOutput,
)
from rollout.engine.spec_decode.training.feature_buffer import FeatureBuffer
from rollout.engine.spec_decode.training.replay_buffer import (
    LOCAL_CONTEXT_LENGTH,
    MAX_WINDOW_TOKEN_COUNT,
    WINDOW_LENGTH,
    TrainingWindow,
)
from rollout.kernels.tables import RequestStatus

MAX_PROMPT_CONTEXT_LENGTH = MAX_WINDOW_TOKEN_COUNT - WINDOW_LENGTH
MIN_PROMPT_CONTEXT_LENGTH = 32  # if the prefix cache supplied the rest of the prompt
# A window that starts inside a response has no prompt context, so the prompt has to be far enough.
MIN_LATER_WINDOW_OFFSET = 256


@dataclass(kw_only=True)
class _Recording:
    """A window that the device is filling."""

    start: int  # the position of its first token
    span_start: int  # the first position that has a loss
    write_offset: int
    end: int  # the position up to which the device is known to have filled it


class FeatureRecorder:
    """Tells the decode steps which positions of which rows to save, and collects the windows.

    It must see every batch when it is queued and when its output arrives. At most half of
    `feature_buffer` is being filled at any time, so that the other half holds complete windows.
    `device_ranges` are the `ranges` of `KernelOps.select_recorded_tokens`.
    """

    def __init__(
        self, feature_buffer: FeatureBuffer, device_ranges: Tensor, stream: DeviceStream
    ) -> None:
        self._feature_buffer = feature_buffer
        self._device_ranges = device_ranges
        self._stream = stream
        self._max_recording_count = feature_buffer.capacity // (2 * MAX_WINDOW_TOKEN_COUNT)
        self._rng = np.random.default_rng(0)
        self._recordings: dict[int, _Recording] = {}  # by row
        self._has_unsent_changes = False
        self._queued_batch_count = 0
        self._completed_batch_count = 0
        # For each row's request: its length, and the number of queued batches, when it started.
        self._start_lengths = np.zeros(len(device_ranges), np.int64)
        self._start_batch_counts = np.zeros(len(device_ranges), np.int64)

    def discard_recordings(self) -> None:
        """Call it after zeroing the device's ranges. No batch may be in flight."""
        self._recordings = {}
        self._completed_batch_count = self._queued_batch_count

    def record_queued_batch(self, batch: ScheduledBatch) -> None:
        """Call it before the next batch is queued, since that overwrites the hidden states."""
        self._queued_batch_count += 1
        if not isinstance(batch, PrefillBatch):
            return
        for request in batch.new_requests:
            self._finish_recording(request.row)
            self._start_lengths[request.row] = request.length
            self._start_batch_counts[request.row] = self._queued_batch_count
        self._start_prompt_recordings(batch)
        self.send_ranges()

    def record_output(self, batch: ScheduledBatch, output: StepOutput) -> None:
        self._completed_batch_count += 1
        if isinstance(batch, DecodeBatch) and output.request_state is not None:
            self._update_recordings(batch, output.request_state)
            self._start_later_recordings(batch, output.request_state)
            self.send_ranges()

    def send_ranges(self) -> None:
        """Update the device. Call it after any reservation of slots, before the next step."""
        min_offset = self._feature_buffer.min_write_offset
        for row, recording in list(self._recordings.items()):
            if recording.write_offset < min_offset:
                self._finish_recording(row)
        if not self._has_unsent_changes:
            return
        self._has_unsent_changes = False
        ranges = np.zeros(self._device_ranges.shape, np.int32)
        for row, recording in self._recordings.items():
            first_slot = recording.write_offset % self._feature_buffer.capacity
            ranges[row] = (recording.start, MAX_WINDOW_TOKEN_COUNT, first_slot)
        with self._stream.activate():
            self._stream.copy_into(self._device_ranges, ranges)

    def _start_prompt_recordings(self, batch: PrefillBatch) -> None:
        """Start windows at the end of the prompts, whose last tokens are their context."""
        chunk_ends = np.cumsum([0, *(len(chunk.token_ids) for chunk in batch.chunks)]).tolist()
        chunk_indices = {chunk.row: index for index, chunk in enumerate(batch.chunks)}
        # The requests of a group share the chunk of one of them.
        chunk_indices_by_hash = {
            request.prefix_hash: chunk_indices[request.row]
            for request in batch.new_requests
            if request.row in chunk_indices
        }
        all_slots = []
        all_token_indices = []
        for request_index in self._rng.permutation(len(batch.new_requests)).tolist():
            if len(self._recordings) == self._max_recording_count:
                break
            request = batch.new_requests[request_index]
            chunk_index = chunk_indices_by_hash.get(request.prefix_hash)
            if chunk_index is None or request.length == request.request.max_length:
                continue
            # The chunk's first token gives only the auxiliary hidden state for the second.
            chunk = batch.chunks[chunk_index]
            context_length = min(len(chunk.token_ids) - 1, MAX_PROMPT_CONTEXT_LENGTH)
            if chunk.start > 0 and context_length < MIN_PROMPT_CONTEXT_LENGTH:
                continue
            span_start = request.length - 1
            write_offset = self._start_recording(request.row, span_start, context_length)
            all_slots.append(self._feature_buffer.get_slots(write_offset, context_length + 1))
            all_token_indices.append(chunk_ends[chunk_index + 1] + np.arange(-context_length, 1))
        if all_slots:
            with self._stream.activate():
                self._feature_buffer.store_features(
                    np.concatenate(all_slots), np.concatenate(all_token_indices), chunk_ends[-1]
                )

    def _update_recordings(self, batch: DecodeBatch, state: RequestStateSnapshot) -> None:
        batch_rows = set(batch.rows.tolist())
        for row, recording in list(self._recordings.items()):
            if self._start_batch_counts[row] >= self._completed_batch_count:
                continue  # This batch ran the row's previous request.
            if row not in batch_rows:
                self._finish_recording(row)
                continue
            max_end = recording.start + MAX_WINDOW_TOKEN_COUNT
            # The newest token has not passed through the model yet.
            recording.end = min(int(state.length[row]) - 1, max_end)
            if state.status[row] == RequestStatus.FAILED:
                recording.end = recording.start  # Its hidden states may be NaN.
            if recording.end == max_end or state.status[row] != RequestStatus.RUNNING:
                self._finish_recording(row)

    def _start_later_recordings(self, batch: DecodeBatch, state: RequestStateSnapshot) -> None:
        """Start windows inside long responses. Their first tokens are their context."""
        available_count = self._max_recording_count - len(self._recordings)
        if available_count == 0:
            return
        rows = batch.rows
        is_eligible = state.length[rows] - self._start_lengths[rows] >= MIN_LATER_WINDOW_OFFSET
        is_eligible &= state.status[rows] == RequestStatus.RUNNING
        is_eligible &= self._start_batch_counts[rows] < self._completed_batch_count
        eligible_rows = [row for row in rows[is_eligible].tolist() if row not in self._recordings]
        # The batches in flight run before the device gets the new ranges.
        in_flight_count = self._queued_batch_count - self._completed_batch_count
        for row in self._rng.permutation(eligible_rows)[:available_count].tolist():
            start = int(state.length[row]) + in_flight_count * TOKEN_RING_SIZE
            self._start_recording(row, start + LOCAL_CONTEXT_LENGTH, LOCAL_CONTEXT_LENGTH)

    def _start_recording(self, row: int, span_start: int, context_length: int) -> int:
        """Return the window's write offset."""
        start = span_start - context_length
        write_offset = self._feature_buffer.reserve_slots(MAX_WINDOW_TOKEN_COUNT)
        self._recordings[row] = _Recording(
            start=start, span_start=span_start, write_offset=write_offset, end=start
        )
        self._has_unsent_changes = True
        return write_offset

    def _finish_recording(self, row: int) -> None:
        recording = self._recordings.pop(row, None)
        if recording is None:
            return
        self._has_unsent_changes = True
        if recording.end > recording.span_start:
            positions = np.arange(recording.start, recording.end)
            window = TrainingWindow(
                positions=positions,
                span_offsets=positions - recording.span_start,
                importance_weights=np.ones_like(positions),
            )
            self._feature_buffer.add_window(window, recording.write_offset)
