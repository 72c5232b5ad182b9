"""Groups the tokens of a step into tiles that each have one LoRA adapter."""

import numpy as np
import torch

from rollout.engine.array_utils import Int32Array, expand_counts
from rollout.engine.device.stream import DeviceStream
from rollout.engine.memory.region import Allocate
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.lora import (
    LARGE_TILE_SIZE,
    MAX_PROJECTION_COUNT,
    MAX_SMALL_TILE_TOKEN_COUNT,
    NO_ADAPTER,
    LoraBatch,
    get_tile_shape,
)
from rollout.kernels.tables import PADDING_INDEX


class LoraBuffers:
    """The addresses and shapes of a `LoraBatch` depend only on its token count."""

    def __init__(self, config: ResolvedConfig, allocate: Allocate) -> None:
        self._slot_count = config.lora_slot_count
        tile_count = max(
            get_tile_shape(token_count, self._slot_count)[0]
            for token_count in (MAX_SMALL_TILE_TOKEN_COUNT, config.max_batch_tokens)
        )
        self._tile_slots = allocate(torch.int32, tile_count)
        self._tile_tokens = allocate(torch.int32, tile_count * LARGE_TILE_SIZE)
        # The shrink kernel splits K only while it has fewer programs than the GPU has SMs.
        program_count = max(tile_count * MAX_PROJECTION_COUNT, config.device_profile.sm_count)
        self._workspace = allocate(
            torch.float32, program_count * LARGE_TILE_SIZE * config.lora_rank
        )

    def get_batch(self, token_count: int) -> LoraBatch:
        tile_count, tile_size = get_tile_shape(token_count, self._slot_count)
        return LoraBatch(
            tile_slots=self._tile_slots[:tile_count],
            tile_tokens=self._tile_tokens[: tile_count * tile_size].view(tile_count, tile_size),
            workspace=self._workspace,
        )

    def write_batch(
        self, slots: Int32Array, padded_count: int, node_count: int, stream: DeviceStream
    ) -> LoraBatch:
        """Queue the tiles of `node_count` copies of `slots`, each padded to `padded_count`."""
        padded_slots = np.pad(slots, (0, padded_count - len(slots)), constant_values=NO_ADAPTER)
        token_slots = np.tile(padded_slots, node_count)
        batch = self.get_batch(len(token_slots))
        tile_slots, tile_tokens = plan_tiles(token_slots, batch.tile_tokens.shape[1])
        stream.copy_into(batch.tile_slots, tile_slots, padding=NO_ADAPTER)
        stream.copy_into(batch.tile_tokens, tile_tokens, padding=PADDING_INDEX)
        return batch


def plan_tiles(token_slots: Int32Array, tile_size: int) -> tuple[Int32Array, Int32Array]:
    """Return the used parts of `LoraBatch.tile_slots` and `LoraBatch.tile_tokens`."""
    slots, token_counts = np.unique(token_slots, return_counts=True)
    tile_counts = -(-token_counts // tile_size)
    first_tiles = np.cumsum(tile_counts) - tile_counts
    groups, offsets = expand_counts(token_counts)
    tile_tokens = np.full((tile_counts.sum(), tile_size), PADDING_INDEX, np.int32)
    tile_tokens.flat[first_tiles[groups] * tile_size + offsets] = token_slots.argsort(kind="stable")
    return np.repeat(slots, tile_counts), tile_tokens
