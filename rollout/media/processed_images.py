"""Validates an image that a client has already converted to a Qwen model's patches."""

import hashlib

import numpy as np
import torch

from rollout.engine.layers.vision_spec import VisionSpec
from rollout.engine.media import MediaItem
from rollout.media_prompt import ProcessedImage


def convert_processed_image(
    image: ProcessedImage, spec: VisionSpec, dtype: torch.dtype
) -> MediaItem:
    if spec.tower != "qwen":
        raise ValueError("preprocessed pixels need a Qwen model: send the image's file")
    config = spec.hf_config.vision_config
    merge_size = config.spatial_merge_size
    frame_count, height, width = image.grid_thw
    if frame_count != 1 or any(size <= 0 or size % merge_size for size in (height, width)):
        raise ValueError(
            f"image_grid_thw must be 1 and two positive multiples of {merge_size}, "
            f"not {image.grid_thw}"
        )
    values_per_patch = config.in_channels * config.temporal_patch_size * config.patch_size**2
    expected_shape = (height * width, values_per_patch)
    if image.pixel_values.shape != expected_shape:
        raise ValueError(
            f"pixel_values must have shape {expected_shape}, not {tuple(image.pixel_values.shape)}"
        )
    pixel_values = image.pixel_values.to(dtype).contiguous()
    if not pixel_values.isfinite().all():
        raise ValueError("pixel_values must be finite")

    # A client's own hash is not trusted, since cached prefixes are shared with other clients.
    digest = hashlib.sha256(repr(("processed", image.grid_thw)).encode())
    digest.update(pixel_values.view(torch.uint8).numpy().data)
    token_count = height * width // merge_size**2
    return MediaItem(
        content_hash=digest.digest(),
        tensors={
            "pixel_values": pixel_values,
            "image_grid_thw": torch.tensor([image.grid_thw], device="cpu"),
        },
        token_ids=np.full(token_count, spec.placeholder_ids["image"], np.int32),
        token_count=token_count,
    )
