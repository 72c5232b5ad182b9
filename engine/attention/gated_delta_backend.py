"""Holds the recurrent state of the Gated DeltaNet layers, and plans each step's work on it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.engine.array_utils import Int64Array, expand_counts
from rollout.engine.device.stream import DeviceStream
from rollout.engine.memory.region import Allocate
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.gated_delta import (
    PREFILL_TILE_TOKENS,
    TILE_FIELD_COUNT,
    GatedDeltaActivations,
    GatedDeltaMetadata,
    RecurrentState,
    get_ring_size,
)
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import TokenBatch


class GatedDeltaShape(NamedTuple):
    """The sizes of the Gated DeltaNet layers on one rank."""

    layer_count: int
    key_head_count: int
    value_head_count: int
    head_size: int
    conv_tap_count: int


class GatedDeltaBatch(NamedTuple):
    """What the Gated DeltaNet layers need for one forward pass."""

    layer_states: list[RecurrentState]
    metadata: GatedDeltaMetadata
    activations: GatedDeltaActivations


def allocate_recurrent_state(
    shape: GatedDeltaShape,
    dtype: torch.dtype,
    slot_count: int,
    max_chain_length: int,
    allocate: Allocate,
) -> RecurrentState:
    slots = (shape.layer_count, slot_count)
    head_size = shape.head_size
    ring_size = get_ring_size(max_chain_length)
    channel_count = (2 * shape.key_head_count + shape.value_head_count) * head_size
    return RecurrentState(
        matrices=allocate(torch.float32, *slots, shape.value_head_count, head_size, head_size),
        keys=allocate(dtype, *slots, shape.key_head_count, ring_size, head_size),
        updates=allocate(dtype, *slots, shape.value_head_count, ring_size, head_size),
        log_decays=allocate(torch.float32, *slots, shape.value_head_count, ring_size),
        conv_inputs=allocate(dtype, *slots, ring_size + shape.conv_tap_count - 1, channel_count),
    )


def allocate_activations(
    shape: GatedDeltaShape, dtype: torch.dtype, token_count: int, allocate: Allocate
) -> GatedDeltaActivations:
    head_count = 2 * (shape.key_head_count + shape.value_head_count)
    return GatedDeltaActivations(
        heads=allocate(dtype, token_count, head_count, shape.head_size),
        log_decays=allocate(torch.float32, token_count, shape.value_head_count),
        betas=allocate(torch.float32, token_count, shape.value_head_count),
        output=allocate(dtype, token_count, shape.value_head_count, shape.head_size),
    )


def plan_prefill_tiles(starts: Int64Array, lengths: Int64Array, slots: Int64Array) -> Int64Array:
    """Return the tiles of consecutive sequences, with the first tile of each at the front."""
    sequences = np.stack([np.cumsum(lengths) - lengths, lengths, starts, slots], axis=1)
    sequence_indices, tile_indices = expand_counts(-(-lengths // PREFILL_TILE_TOKENS))
    tiles = np.column_stack([sequences[sequence_indices], tile_indices * PREFILL_TILE_TOKENS])
    return tiles[np.argsort(tile_indices, kind="stable")]


class GatedDeltaBuffers:
    """The state slots, and the metadata and activations of one step."""

    def __init__(
        self, shape: GatedDeltaShape, dtype: torch.dtype, config: ResolvedConfig, allocate: Allocate
    ) -> None:
        slot_count = config.state_slot_count + 1  # with the scratch slot
        self.state = allocate_recurrent_state(
            shape, dtype, slot_count, config.max_chain_length, allocate
        )
        self.activations = allocate_activations(shape, dtype, config.max_batch_tokens, allocate)
        self.row_slots = allocate(torch.int32, config.max_running_requests)
        self.tiles = allocate(torch.int32, config.max_batch_tokens, TILE_FIELD_COUNT)


class GatedDeltaBackend:
    """Prepares the `GatedDeltaBatch` of each step, and copies and folds state slots."""

    def __init__(self, buffers: GatedDeltaBuffers, stream: DeviceStream) -> None:
        self._buffers = buffers
        self._state = buffers.state
        self._layer_states = list(map(self._state.get_layer, range(len(self._state.matrices))))
        self._stream = stream
        self._ops = get_ops(stream.device)

    def prepare_prefill(
        self, tiles: Int64Array, token_count: int, sequence_capacity: int
    ) -> GatedDeltaBatch:
        """Copy `tiles` to the device. The kernels' grids depend only on the other arguments."""
        tile_capacity = token_count // PREFILL_TILE_TOKENS + sequence_capacity
        device_tiles = self._buffers.tiles[:tile_capacity]
        self._stream.copy_into(device_tiles, tiles)
        metadata = GatedDeltaMetadata(
            tiles=device_tiles,
            sequence_count=min(sequence_capacity, len(device_tiles)),
            is_decode=False,
        )
        return self._build_batch(metadata, token_count)

    def prepare_decode(self, tokens: TokenBatch, row_count: int) -> GatedDeltaBatch:
        """Describe the chains in `tokens`. This runs inside the step's graph."""
        tiles = self._buffers.tiles[:row_count]
        self._ops.prepare_gated_delta_tiles(tokens, self._buffers.row_slots, tiles)
        metadata = GatedDeltaMetadata(tiles=tiles, sequence_count=row_count, is_decode=True)
        return self._build_batch(metadata, len(tokens.row))

    def commit_accepted(self, tokens: TokenBatch, row_count: int, row_lengths: Tensor) -> None:
        """Call it in a decode step, after `row_lengths` have grown by the accepted tokens."""
        tiles = self._buffers.tiles[:row_count]
        self._ops.fold_gated_delta_state(self._state, tiles, tokens.row, row_lengths)

    def copy_slots(self, copies: Sequence[tuple[int, int]]) -> None:
        """Run the (source slot, target slot) copies in order."""
        for source, target in copies:
            for tensor in self._state:
                tensor[:, target].copy_(tensor[:, source])

    def assign_slots(self, row_slots: Sequence[tuple[int, int]]) -> None:
        """Tell the decode steps the slot of each (row, slot) pair."""
        if row_slots:
            rows, slots = self._stream.copy_to_device(row_slots, torch.int64).T
            self._buffers.row_slots.index_copy_(0, rows, slots.int())

    def _build_batch(self, metadata: GatedDeltaMetadata, token_count: int) -> GatedDeltaBatch:
        activations = (buffer[:token_count] for buffer in self._buffers.activations)
        return GatedDeltaBatch(
            layer_states=self._layer_states,
            metadata=metadata,
            activations=GatedDeltaActivations(*activations),
        )
