"""What a vision-language model adds to prefill and decode steps."""

import numpy as np
import torch
from torch import Tensor

from rollout.engine.device.stream import DeviceStream
from rollout.engine.layers.media_inputs import MediaInputs
from rollout.engine.layers.vision_spec import VisionSpec
from rollout.engine.media import get_rope_positions
from rollout.engine.model_runner.media_encoder import MediaEncoder
from rollout.engine.models.vision_tower import VisionTower
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.output import NewRequest, PrefillChunk
from rollout.kernels.tables import TokenBatch

# The vision tower has 4 to 16 patches for each token, and its activations are outside the regions.
MAX_ENCODER_BATCH_TOKENS = 4096


class MediaRunner:
    """Supplies features and RoPE positions to the decoder. The stream must be active."""

    def __init__(
        self,
        *,
        spec: VisionSpec,
        tower: VisionTower,
        dtype: torch.dtype,
        config: ResolvedConfig,
        stream: DeviceStream,
    ) -> None:
        self._spec = spec
        self._stream = stream
        self._has_run_tower = False  # since the last release
        # Deterministic features must not depend on the other frames of a batch.
        max_batch_tokens = 0 if config.is_deterministic else MAX_ENCODER_BATCH_TOKENS
        self.encoder = MediaEncoder(tower, dtype, stream.device, max_batch_tokens)
        with stream.activate():
            self._rope_offsets = self._allocate_indices(config.max_running_requests)
            self._token_rows = self._allocate_indices(config.max_decode_tokens)
            self._rope_positions = self._allocate_indices(config.max_decode_tokens)

    def prepare_prefill(self, chunks: list[PrefillChunk]) -> MediaInputs | None:
        """Encode the items that `chunks` overlap. Return None if they are like plain text."""
        items = []
        item_ranges = []
        batch_indices = []
        offset = 0
        for chunk in chunks:
            end = chunk.start + len(chunk.token_ids)
            for item, token_indices in () if chunk.media is None else chunk.media.iter_items():
                overlap = slice(*np.searchsorted(token_indices, [chunk.start, end]).tolist())
                if overlap.start < overlap.stop:
                    items.append(item)
                    item_ranges.append(overlap)
                    batch_indices.append(token_indices[overlap] - chunk.start + offset)
            offset += len(chunk.token_ids)

        rope_positions = self._get_prefill_positions(chunks)
        if not items:
            return None if rope_positions is None else MediaInputs(rope_positions=rope_positions)
        self._has_run_tower = True
        pairs = zip(self.encoder.get_features(items), item_ranges, strict=True)
        return MediaInputs(
            rope_positions=rope_positions,
            token_indices=self._stream.copy_to_device(np.concatenate(batch_indices), torch.int64),
            features=torch.cat([features[:, overlap] for features, overlap in pairs], dim=1),
        )

    def write_new_requests(self, new_requests: list[NewRequest]) -> None:
        if not self._spec.has_mrope:
            return
        media_by_row = {entry.row: entry.request.media for entry in new_requests}
        offsets = [0 if media is None else media.rope_offset for media in media_by_row.values()]
        rows = self._stream.copy_to_device(list(media_by_row), torch.int64)
        self._rope_offsets.index_copy_(0, rows, self._stream.copy_to_device(offsets, torch.int32))

    def prepare_decode(self, tokens: TokenBatch) -> MediaInputs | None:
        """Add each row's RoPE offset to its tokens' positions. A CUDA graph can capture this."""
        if not self._spec.has_mrope:
            return None
        token_count = len(tokens.row)
        rows = torch.clamp(tokens.row, min=0, out=self._token_rows[:token_count])  # for padding
        positions = self._rope_positions[:token_count]
        torch.index_select(self._rope_offsets, 0, rows, out=positions)
        return MediaInputs(rope_positions=positions.add_(tokens.position))

    def mask_placeholders(self, logits: Tensor, token_ids: range) -> None:
        """A sampled placeholder would have no features, and fail the trainer's forward pass.

        `token_ids` are the ids of the columns of `logits`.
        """
        for token_id in self._spec.placeholder_ids.values():
            if token_id in token_ids:
                logits[:, token_id - token_ids.start].fill_(-torch.inf)

    def release_memory(self) -> None:
        """Return the features and the tower's activations to the device."""
        self.encoder.clear_features()
        if self._has_run_tower and self._stream.device.type == "cuda":
            torch.cuda.empty_cache()
        self._has_run_tower = False

    def _get_prefill_positions(self, chunks: list[PrefillChunk]) -> Tensor | None:
        if not self._spec.has_mrope or all(chunk.media is None for chunk in chunks):
            return None
        positions = [
            get_rope_positions(chunk.media, chunk.start, chunk.start + len(chunk.token_ids))
            for chunk in chunks
        ]
        return self._stream.copy_to_device(np.concatenate(positions, axis=1), torch.int32)

    def _allocate_indices(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._stream.device)
