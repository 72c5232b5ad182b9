"""A device ring buffer of the target's hidden states, from which training batches are sampled."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.device.stream import DeviceStream
from rollout.engine.spec_decode.training.replay_buffer import (
    TrainingWindow,
    pop_random_item,
)
from rollout.kernels.tables import DraftFeatures

USES_PER_WINDOW = 3  # features cost more than a training step, so they are reused
BATCH_METADATA_FIELD_COUNT = 5  # the buffer slots, and the integer fields of `TrainingBatch`


class TrainingBatch(NamedTuple):
    """Packed windows, with one entry per token. The last three fields are `TrainingWindow`'s."""

    token_ids: Tensor
    embeddings: Tensor
    aux_hidden_states: Tensor  # of the preceding token
    final_hidden_states: Tensor
    window_starts: Tensor  # the batch index of the first token of the same window
    positions: Tensor
    span_offsets: Tensor
    importance_weights: Tensor


class _PendingUse(NamedTuple):
    window: TrainingWindow
    write_offset: int  # the number of tokens written to the buffer before the window


class FeatureBuffer:
    """Holds each window's features until it was used `USES_PER_WINDOW` times or is overwritten.

    `copy_features` takes the `copies` of `KernelOps.store_draft_features`, and applies them to the
    target's latest batch.
    """

    def __init__(
        self, features: DraftFeatures, copy_features: Callable[[Tensor], None], stream: DeviceStream
    ) -> None:
        self._features = features
        self._copy_features = copy_features
        self._stream = stream
        self.capacity = len(features.embeddings)
        self._written_token_count = 0
        self._pending_uses: list[_PendingUse] = []

    @property
    def min_write_offset(self) -> int:
        """Slots that were reserved before this offset have been given to other windows."""
        return self._written_token_count - self.capacity

    @property
    def pending_token_count(self) -> int:
        """How many more tokens can be sampled."""
        return sum(len(use.window.positions) for use in self._pending_uses)

    def discard_windows(self) -> None:
        """Discard the complete windows. Reserved slots stay valid."""
        self._pending_uses = []

    def reserve_slots(self, slot_count: int) -> int:
        """Reserve consecutive slots, evicting the oldest windows, and return their write offset."""
        write_offset = self._written_token_count
        self._written_token_count += slot_count
        min_offset = self.min_write_offset
        self._pending_uses = [use for use in self._pending_uses if use.write_offset >= min_offset]
        return write_offset

    def get_slots(self, write_offset: int, slot_count: int) -> NDArray[np.int64]:
        return np.arange(write_offset, write_offset + slot_count) % self.capacity

    def add_window(self, window: TrainingWindow, write_offset: int) -> None:
        """Make a window available to `sample_batch`. Its features must be stored before then."""
        if write_offset >= self.min_write_offset:
            use = _PendingUse(window=window, write_offset=write_offset)
            self._pending_uses += [use] * USES_PER_WINDOW

    def store_features(
        self, slots: NDArray[np.int64], token_indices: NDArray[np.int64], batch_token_count: int
    ) -> None:
        """Fill `slots` for `token_indices` of the latest batch, as far as it has their features."""
        no_slots = np.full_like(slots, -1)
        own_copies = np.stack([token_indices, slots, no_slots], axis=1)
        parent_copies = np.stack([token_indices - 1, no_slots, slots], axis=1)
        copies = np.concatenate([own_copies, parent_copies])
        copies = copies[(copies[:, 0] >= 0) & (copies[:, 0] < batch_token_count)]
        if len(copies) > 0:
            self._copy_features(self._stream.copy_to_device(copies, torch.int32))

    def sample_batch(self, rng: np.random.Generator, batch_metadata: Tensor) -> None:
        """Choose the next batch's windows. `pending_token_count` must cover the batch.

        `batch_metadata` is [BATCH_METADATA_FIELD_COUNT, token_count].
        """
        batch_token_count = batch_metadata.shape[1]
        window_metadata = []
        token_count = 0
        while token_count < batch_token_count:
            window, write_offset = pop_random_item(self._pending_uses, rng)
            slots = self.get_slots(write_offset, len(window.positions))
            window_starts = np.full_like(slots, token_count)
            window_metadata.append(np.stack([slots, window_starts, *window]))
            token_count += len(slots)
        values = np.concatenate(window_metadata, axis=1)[:, :batch_token_count]
        self._stream.copy_into(batch_metadata, values)

    def gather_batch(self, batch_metadata: Tensor, dtype: torch.dtype) -> TrainingBatch:
        """Return the batch that `sample_batch` chose. This can be captured in a CUDA graph."""
        slots, window_starts, positions, span_offsets, importance_weights = batch_metadata
        features = DraftFeatures(*(tensor.index_select(0, slots) for tensor in self._features))
        return TrainingBatch(
            token_ids=features.token_ids,
            embeddings=features.embeddings.to(dtype),
            aux_hidden_states=features.aux_hidden_states.to(dtype),
            final_hidden_states=features.final_hidden_states.to(dtype),
            window_starts=window_starts,
            positions=positions,
            span_offsets=span_offsets,
            importance_weights=importance_weights,
        )
