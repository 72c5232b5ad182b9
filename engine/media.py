"""The preprocessed images and videos of a prompt. They do not depend on the weights."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rollout.engine.array_utils import Int32Array, Int64Array

ROPE_AXIS_COUNT = 3  # M-RoPE's time, height and width


@dataclass(frozen=True, eq=False, kw_only=True)
class MediaItem:
    """One image or video."""

    content_hash: bytes  # of its pixels and of everything else that affects `tensors`
    tensors: dict[str, Tensor]  # the processor's output, by the model's argument names
    token_ids: Int32Array  # the expansion of its single placeholder
    token_count: int  # the placeholder tokens that its features replace

    @property
    def byte_count(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class PromptMedia:
    """The media of one prompt. They stay valid when text tokens are appended to the prompt."""

    items: tuple[MediaItem, ...]  # in the order of the prompt
    token_indices: Int32Array  # of all placeholder tokens, in ascending order
    # Under M-RoPE, [axes, prompt length]. The last token is text, so its axes are equal.
    rope_positions: np.ndarray | None

    @property
    def rope_offset(self) -> int:
        """The RoPE position of any token after the last item, minus its index."""
        if self.rope_positions is None:
            return 0
        return int(self.rope_positions[0, -1]) + 1 - self.rope_positions.shape[1]

    @property
    def content_hashes(self) -> tuple[bytes, ...]:
        return tuple(item.content_hash for item in self.items)

    def iter_items(self) -> Iterator[tuple[MediaItem, Int32Array]]:
        """Yield each item with the indices of its placeholder tokens."""
        start = 0
        for item in self.items:
            yield item, self.token_indices[start : start + item.token_count]
            start += item.token_count

    def add_item_hashes(self, prefix_hashes: Int64Array) -> Int64Array:
        """Return `prefix_hashes` with each item's hash added from its first token on.

        Placeholder ids are the same for all images. The text before an image keeps its hashes, so
        a later turn that adds an image reuses the earlier turns' KV.
        """
        hashes = prefix_hashes.copy()
        for item, token_indices in self.iter_items():
            start = int(token_indices[0])
            # Without the index, swapping two images would not change the sum.
            digest = hashlib.blake2b(item.content_hash + start.to_bytes(4), digest_size=8).digest()
            hashes[start:] += int.from_bytes(digest, signed=True)
        return hashes


def get_rope_positions(media: PromptMedia | None, start: int, end: int) -> Int32Array:
    """Return the RoPE positions of a sequence's tokens from `start` to `end`: [axes, tokens]."""
    positions = np.tile(np.arange(start, end, dtype=np.int32), (ROPE_AXIS_COUNT, 1))
    if media is not None and media.rope_positions is not None:
        positions += media.rope_offset
        prompt_positions = media.rope_positions[:, start:end]
        positions[:, : prompt_positions.shape[1]] = prompt_positions
    return positions
