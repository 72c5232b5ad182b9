"""Encodes each distinct image or video once, and keeps its features for later prefill chunks."""

from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollout.engine.media import MediaItem
from rollout.engine.models.vision_tower import Frame, VisionTower

# Features are outside the memory regions. Those of the current batch are kept even past this size.
MAX_CACHED_FEATURE_BYTES = 256 << 20
# Torch prefers cuDNN on Hopper and Blackwell, which would build a plan for each new image size.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class MediaEncoder:
    """Runs the tower outside CUDA graphs, on up to `max_batch_tokens` tokens or one frame."""

    def __init__(
        self, tower: VisionTower, dtype: torch.dtype, device: torch.device, max_batch_tokens: int
    ) -> None:
        self._tower = tower
        self._dtype = dtype
        self._device = device
        self._max_batch_tokens = max_batch_tokens
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._cached_bytes = 0
        self.encoded_item_count = 0

    def get_features(self, items: list[MediaItem]) -> list[Tensor]:
        """Return the [levels, tokens, hidden size] features of each item."""
        distinct_items = {item.content_hash: item for item in items}
        new_items = [item for key, item in distinct_items.items() if key not in self._features]
        if new_items:
            self._encode_items(new_items)
        for content_hash in distinct_items:
            self._features.move_to_end(content_hash)
        min_count = len(distinct_items)
        while self._cached_bytes > MAX_CACHED_FEATURE_BYTES and len(self._features) > min_count:
            _, evicted_features = self._features.popitem(last=False)
            self._cached_bytes -= evicted_features.nbytes
        return [self._features[item.content_hash] for item in items]

    def clear_features(self) -> None:
        self._features.clear()
        self._cached_bytes = 0

    def _encode_items(self, items: list[MediaItem]) -> None:
        frames = [frame for item in items for frame in self._tower.split_frames(item.tensors)]
        with sdpa_kernel(ATTENTION_BACKENDS):
            outputs = [
                self._tower.encode_frames(self._copy_to_device(batch), batch)
                for batch in self._iter_batches(frames)
            ]
        item_features = torch.cat(outputs, dim=1).split([item.token_count for item in items], dim=1)
        for item, features in zip(items, item_features, strict=True):
            # A view would keep the features of evicted items allocated.
            self._features[item.content_hash] = features.clone()
            self._cached_bytes += features.nbytes
        self.encoded_item_count += len(items)

    def _iter_batches(self, frames: list[Frame]) -> Iterator[list[Frame]]:
        batch = frames[:1]
        token_count = frames[0].token_count
        for frame in frames[1:]:
            has_same_shape = frame.pixel_values.shape[1:] == batch[0].pixel_values.shape[1:]
            if not has_same_shape or token_count + frame.token_count > self._max_batch_tokens:
                yield batch
                batch = []
                token_count = 0
            batch.append(frame)
            token_count += frame.token_count
        yield batch

    def _copy_to_device(self, frames: list[Frame]) -> Tensor:
        copies = [frame.pixel_values.to(self._device, non_blocking=True) for frame in frames]
        return torch.cat(copies).to(self._dtype)
