"""Runs transformers' processor once on each distinct image or video."""

import hashlib
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from rollout.engine.layers.vision_spec import VisionSpec
from rollout.engine.media import MediaItem
from rollout.engine.models.vision_tower import VisionTower
from rollout.engine.request import TokenIds
from rollout.media.files import FileReader
from rollout.media.images import ImageSource
from rollout.media.processed_images import convert_processed_image
from rollout.media.videos import VideoFile, VideoFrames
from rollout.media_prompt import ProcessedImage, is_video_with_metadata

PIXEL_TENSOR_NAMES = ("pixel_values", "pixel_values_videos")
GRID_TENSOR_NAMES = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
RECENT_ITEM_COUNT = 16  # Kept after their samples have finished, for a later turn.
LOCK_COUNT = 256

Source = ImageSource | VideoFile | VideoFrames


class ItemProcessor:
    """Any number of threads may use it. An item is cached while any request refers to it."""

    def __init__(
        self,
        *,
        spec: VisionSpec,
        tower: VisionTower,
        processor: Any,
        file_reader: FileReader,
        dtype: torch.dtype,
    ) -> None:
        self._spec = spec
        self._tower = tower
        self._processor = processor
        self._file_reader = file_reader
        self._dtype = dtype
        self._items: WeakValueDictionary[bytes, MediaItem] = WeakValueDictionary()
        self._recent_items: deque[MediaItem] = deque(maxlen=RECENT_ITEM_COUNT)
        # Indexed by a hash's first byte, so that a thread waits for another with the same item.
        self._locks = [threading.Lock() for _ in range(LOCK_COUNT)]

    def process_item(
        self, modality: str, raw_source: Any, processor_kwargs: Mapping[str, Any]
    ) -> MediaItem:
        if isinstance(raw_source, ProcessedImage):
            converted = convert_processed_image(raw_source, self._spec, self._dtype)
            # A trainer sends the image once for each sample, and those share one copy.
            with self._locks[converted.content_hash[0]]:
                return self._items.setdefault(converted.content_hash, converted)
        source = self._open_source(modality, raw_source)
        settings = repr((modality, processor_kwargs)).encode()
        content_hash = hashlib.sha256(source.compute_hash() + settings).digest()
        with self._locks[content_hash[0]]:
            item = self._items.get(content_hash)
            if item is None:
                item = self._create_item(modality, source, processor_kwargs, content_hash)
                self._items[content_hash] = item
                self._recent_items.append(item)
        return item

    def _open_source(self, modality: str, raw_source: Any) -> Source:
        read_source = self._file_reader.read_source
        if modality == "image":
            return ImageSource(read_source(raw_source))
        if is_video_with_metadata(raw_source):
            frames, metadata = raw_source
            return VideoFrames(frames, metadata, read_source)
        source = read_source(raw_source)
        if isinstance(source, bytes):
            return VideoFile(source)
        return VideoFrames(source, {}, read_source)

    def _create_item(
        self,
        modality: str,
        source: Source,
        processor_kwargs: Mapping[str, Any],
        content_hash: bytes,
    ) -> MediaItem:
        token_id = self._spec.placeholder_ids[modality]
        placeholder_ids = self._spec.get_delimited_placeholder(modality)
        text = "".join(self._processor.tokenizer.convert_ids_to_tokens(list(placeholder_ids)))
        arguments = {
            **processor_kwargs,
            **source.get_processor_arguments(),
            "text": [text],
            "add_special_tokens": False,
            "return_tensors": "pt",
        }
        try:
            with torch.device("cpu"):
                output = self._processor(**arguments)
        except Exception as error:  # A processor can raise any exception.
            raise ValueError(f"the processor failed: {error}") from error

        # The model converts the pixels to its dtype, and doing so here halves their size.
        tensors = {
            name: output[name].to(self._dtype).contiguous()
            for name in PIXEL_TENSOR_NAMES
            if name in output
        }
        tensors |= {name: output[name] for name in GRID_TENSOR_NAMES if name in output}
        token_ids: TokenIds = output["input_ids"][0].int().numpy()
        token_count = int(np.count_nonzero(token_ids == token_id))
        feature_count = sum(frame.token_count for frame in self._tower.split_frames(tensors))
        if token_count != feature_count or token_count == 0:
            raise ValueError(
                f"the processor wrote {token_count} placeholders with id {token_id}, but the "
                f"model computes {feature_count} features: use the model's own processor"
            )
        return MediaItem(
            content_hash=content_hash,
            tensors=tensors,
            token_ids=token_ids,
            token_count=token_count,
        )
