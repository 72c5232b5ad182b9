"""A prompt's media as plain data, for the pickled state of a `PartialGroup`."""

from typing import Any

import numpy as np
import safetensors.torch

from rollout.engine.media import MediaItem, PromptMedia


def encode_media(media: PromptMedia) -> dict[str, Any]:
    rope_positions = media.rope_positions
    return {
        "items": [_encode_item(item) for item in media.items],
        "token_indices": media.token_indices.tolist(),
        "rope_positions": None if rope_positions is None else rope_positions.tolist(),
    }


def decode_media(state: dict[str, Any]) -> PromptMedia:
    rope_positions = state["rope_positions"]
    return PromptMedia(
        items=tuple(_decode_item(item) for item in state["items"]),
        token_indices=np.array(state["token_indices"], np.int32),
        rope_positions=None if rope_positions is None else np.array(rope_positions, np.int32),
    )


def _encode_item(item: MediaItem) -> dict[str, Any]:
    return {
        "content_hash": item.content_hash,
        "tensors": safetensors.torch.save(item.tensors),
        "token_ids": item.token_ids.tolist(),
        "token_count": item.token_count,
    }


def _decode_item(state: dict[str, Any]) -> MediaItem:
    return MediaItem(
        content_hash=state["content_hash"],
        tensors=safetensors.torch.load(state["tensors"]),
        token_ids=np.array(state["token_ids"], np.int32),
        token_count=state["token_count"],
    )
