"""Builds the media arguments of a trainer's forward pass over a batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout.engine.media import ROPE_AXIS_COUNT, PromptMedia, get_rope_positions

TILED_PIXELS_NDIM = 5  # Idefics3's [rows, tiles, channels, height, width]


def collate_media(row_media: list[PromptMedia | None]) -> dict[str, Tensor]:
    """Return the tensors of all rows' items, as transformers' processor would batch them."""
    row_tensors = [
        [] if media is None else [item.tensors for item in media.items] for media in row_media
    ]
    tensors_by_name: dict[str, list[Tensor]] = {}
    for item_tensors in row_tensors:
        for tensors in item_tensors:
            for name, tensor in tensors.items():
                tensors_by_name.setdefault(name, []).append(tensor)

    pixel_values = tensors_by_name.get("pixel_values")
    if pixel_values is None or pixel_values[0].ndim != TILED_PIXELS_NDIM:
        return {name: torch.cat(tensors) for name, tensors in tensors_by_name.items()}
    # The model skips the tiles of zeros that pad a row.
    no_tiles = pixel_values[0][0, :0]
    row_tiles = [
        torch.cat([no_tiles, *(tensors["pixel_values"][0] for tensors in item_tensors)])
        for item_tensors in row_tensors
    ]
    return {"pixel_values": pad_sequence(row_tiles, batch_first=True)}


def map_to_rope_positions(indices: Tensor, row_media: list[PromptMedia | None]) -> Tensor:
    """Convert [rows, tokens] indices to M-RoPE positions, if any row has those."""
    if all(media is None or media.rope_positions is None for media in row_media):
        return indices
    positions = np.stack([get_rope_positions(media, 0, indices.shape[1]) for media in row_media], 1)
    return (
        torch.from_numpy(positions).to(indices).gather(2, indices.expand(ROPE_AXIS_COUNT, -1, -1))
    )
