"""The images and videos of vLLM's token routes: files in `content_parts`, pixels in `features`."""

import base64
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from rollout import Engine
from rollout.engine.media import MediaItem
from rollout.media_prompt import ProcessedImage, get_attached_media
from rollout.server.request_body import RequestBody
from rollout.weight_sync.layout import count_bytes, parse_dtype

RAW_BYTES_EXTENSION_CODE = 3  # vLLM's other MessagePack extensions are pickles.


class ContentPart(RequestBody):
    type: Literal["image_url", "video_url"]
    url: str
    uuid: str | None = None  # no effect: media are cached by their content


class PlaceholderRange(RequestBody):
    offset: int
    length: int
    is_embed: None = None


class MediaFeatures(RequestBody):
    """Each value of `kwargs_data` is an `EncodedImage`, as MessagePack in base64."""

    mm_placeholders: dict[Literal["image"], list[PlaceholderRange]]
    kwargs_data: dict[Literal["image"], list[str]]
    kwargs_refs: None = None
    # No effect: both follow from `kwargs_data`.
    mm_hashes: dict[str, Any] | None = None
    mm_metadata: dict[str, Any] | None = None


class EncodedTensor(RequestBody, array_like=True):
    dtype: Literal["float32", "bfloat16", "float16", "int64", "int32"]
    shape: list[int]
    data: msgspec.msgpack.Ext


class EncodedArgument(RequestBody):
    data: EncodedTensor
    field: Any  # how vLLM batches the argument


class EncodedImage(RequestBody):
    pixel_values: EncodedArgument
    image_grid_thw: EncodedArgument


def attach_content_parts(
    engine: Engine, token_ids: list[int], parts: list[ContentPart]
) -> list[int]:
    """Return `token_ids` with the files of `parts`, and with their placeholders expanded."""
    return engine.tokenize(
        token_ids,
        image_data=[part.url for part in parts if part.type == "image_url"],
        video_data=[part.url for part in parts if part.type == "video_url"],
    )


def attach_features(engine: Engine, token_ids: list[int], features: MediaFeatures) -> list[int]:
    """Return `token_ids`, whose placeholders are already expanded, with their images."""
    images = [_decode_image(data) for data in features.kwargs_data.get("image", [])]
    prompt_ids = engine.tokenize(token_ids, image_data=images)
    expected_ranges = build_placeholder_ranges(prompt_ids).get("image", [])
    given_ranges = [
        {"offset": entry.offset, "length": entry.length}
        for entry in features.mm_placeholders.get("image", [])
    ]
    if given_ranges != expected_ranges:
        raise ValueError(
            f"features.mm_placeholders is {given_ranges}, but the images are at {expected_ranges}"
        )
    return prompt_ids


def build_placeholder_ranges(prompt_ids: list[int]) -> dict[str, list[dict[str, Any]]]:
    """Return the tokens to which each item's single placeholder was expanded, by modality."""
    ranges: dict[str, list[dict[str, Any]]] = {}
    media = get_attached_media(prompt_ids)
    if media is None:
        return ranges
    for item, token_indices in media.iter_items():
        first_index = int(token_indices[0])
        is_placeholder = item.token_ids == prompt_ids[first_index]
        entry: dict[str, Any] = {
            "offset": first_index - int(np.argmax(is_placeholder)),
            "length": len(item.token_ids),
        }
        if not is_placeholder.all():
            entry["is_embed"] = is_placeholder.tolist()
        modality = "image" if "pixel_values" in item.tensors else "video"
        ranges.setdefault(modality, []).append(entry)
    return ranges


def build_features(prompt_ids: list[int], max_body_bytes: int) -> dict[str, Any] | None:
    """Return the `features` of a result of `Engine.tokenize`, or None if it has no media."""
    media = get_attached_media(prompt_ids)
    if media is None:
        return None
    if any("image_grid_thw" not in item.tensors for item in media.items):
        raise ValueError(
            "only a Qwen model's images can be rendered: send other images and videos to "
            "/v1/chat/completions, or in the `content_parts` of /inference/v1/generate"
        )
    # A small file can have gigabytes of pixels, which no request could send back.
    encoded_bytes = sum(item.tensors["pixel_values"].nbytes for item in media.items) * 4 // 3
    if encoded_bytes > max_body_bytes:
        raise ValueError(
            f"the images' `features` need {encoded_bytes:,} bytes in base64, which exceeds "
            f"--max-body-bytes ({max_body_bytes:,})"
        )
    return {
        "mm_hashes": {"image": [content_hash.hex() for content_hash in media.content_hashes]},
        "mm_placeholders": build_placeholder_ranges(prompt_ids),
        "kwargs_data": {"image": [_encode_image(item) for item in media.items]},
    }


def _encode_image(item: MediaItem) -> str:
    pixel_values = item.tensors["pixel_values"]
    pixel_field = ("flat", {"slices": [(0, len(pixel_values), None)], "dim": 0})
    image = EncodedImage(
        pixel_values=EncodedArgument(data=_encode_tensor(pixel_values), field=pixel_field),
        image_grid_thw=EncodedArgument(
            data=_encode_tensor(item.tensors["image_grid_thw"][0]), field=("batched", {})
        ),
    )
    return base64.b64encode(msgspec.msgpack.encode(image)).decode()


def _decode_image(data: str) -> ProcessedImage:
    try:
        image = msgspec.msgpack.decode(base64.b64decode(data, validate=True), type=EncodedImage)
        grid = _decode_tensor("image_grid_thw", image.image_grid_thw.data)
        return ProcessedImage(
            pixel_values=_decode_tensor("pixel_values", image.pixel_values.data),
            grid_thw=msgspec.convert(grid.flatten().tolist(), tuple[int, int, int]),
        )
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"features.kwargs_data: {error}") from None


def _encode_tensor(tensor: Tensor) -> EncodedTensor:
    dtype_name: Any = str(tensor.dtype).removeprefix("torch.")
    tensor_bytes = tensor.view(torch.uint8).numpy().tobytes()
    return EncodedTensor(
        dtype=dtype_name,
        shape=list(tensor.shape),
        data=msgspec.msgpack.Ext(RAW_BYTES_EXTENSION_CODE, tensor_bytes),
    )


def _decode_tensor(name: str, encoded: EncodedTensor) -> Tensor:
    dtype = parse_dtype(name, encoded.dtype)
    byte_count = count_bytes(name, encoded.shape, dtype)
    data = bytearray(encoded.data.data)
    if encoded.data.code != RAW_BYTES_EXTENSION_CODE or len(data) != byte_count:
        raise ValueError(f"{name} must have {byte_count} raw bytes for shape {encoded.shape}")
    return torch.frombuffer(data, dtype=dtype).view(encoded.shape)
