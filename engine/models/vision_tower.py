"""Runs transformers' own vision modules on weights that live in the weight table."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from rollout.engine.layers.vision_spec import VisionSpec
from rollout.engine.layers.weight_table import ShardSpec, WeightTable
from rollout.engine.media import MediaItem


class Frame(NamedTuple):
    """A part of an item that attends only to itself: an image, a tile or a video frame."""

    pixel_values: Tensor
    token_count: int
    patch_grid: tuple[int, ...]


class VisionTower(ABC):
    """A transformers model without its decoder. It has no weights until `allocate_weights`."""

    def __init__(self, spec: VisionSpec, text_module_name: str) -> None:
        hf_config = copy.deepcopy(spec.hf_config)
        hf_config.text_config.num_hidden_layers = 0  # The decoder is discarded.
        with torch.device("meta"):
            # transformers makes this dtype the default of all threads while it builds the model.
            self._model: Any = AutoModel.from_config(
                hf_config, attn_implementation="sdpa", dtype=torch.get_default_dtype()
            )
        delattr(self._model, text_module_name)
        self._model.eval()

    def allocate_weights(self, table: WeightTable) -> None:
        """Replace each parameter with a view of `table`. Every rank holds the whole tower."""
        if table.device.type != "meta":
            self._initialize_buffers(table.device)
        weights = {}
        for name, parameter in self._model.named_parameters():
            shape = parameter.shape
            if len(shape) > 2:
                shard = ShardSpec.replicate(math.prod(shape[:-1]), shape[-1])
                weights[name] = table.allocate_flattened(f"model.{name}", shape, shard).view(shape)
            else:
                weights[name] = table.allocate_replicated(f"model.{name}", *shape)
        self._model.requires_grad_(False)
        self._model.load_state_dict(weights, assign=True)

    @abstractmethod
    def split_frames(self, tensors: dict[str, Tensor]) -> list[Frame]:
        """Split the `tensors` of a `MediaItem`, which bounds the memory of one encoder pass."""

    @abstractmethod
    def encode_frames(self, pixel_values: Tensor, frames: list[Frame]) -> Tensor:
        """Return the features of the concatenated `frames`: [levels, tokens, hidden size].

        Level 0 replaces the placeholders' embeddings. Level i is added to the input of layer i.
        """

    def compute_rope_positions(
        self, token_types: np.ndarray, items: list[MediaItem]
    ) -> np.ndarray | None:
        """Return a prompt's M-RoPE positions, or None if the model has ordinary ones.

        `token_types` is 0 for text, 1 for an image's placeholder and 2 for a video's.
        """
        return None

    def _initialize_buffers(self, device: torch.device) -> None:
        """Compute the RoPE frequencies, which are outside the table and so survive a release."""
        module: nn.Module
        for module in self._model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                empty_buffer = torch.empty_like(buffer, device=device)
                module.register_buffer(name, empty_buffer, persistent=False)
        self._model.initialize_weights()  # The parameters are still on the meta device.


class QwenTower(VisionTower):
    """Qwen2.5-VL, Qwen3-VL and Qwen3.5, whose images are sequences of patches of any length."""

    def __init__(self, spec: VisionSpec) -> None:
        super().__init__(spec, "language_model")
        self._patches_per_token: int = spec.hf_config.vision_config.spatial_merge_size**2

    def split_frames(self, tensors: dict[str, Tensor]) -> list[Frame]:
        is_video = "video_grid_thw" in tensors
        pixel_values = tensors["pixel_values_videos" if is_video else "pixel_values"]
        _, height, width = tensors["video_grid_thw" if is_video else "image_grid_thw"][0].tolist()
        token_count = height * width // self._patches_per_token
        return [
            Frame(pixel_values=patches, token_count=token_count, patch_grid=(1, height, width))
            for patches in pixel_values.split(height * width)
        ]

    def encode_frames(self, pixel_values: Tensor, frames: list[Frame]) -> Tensor:
        grids = torch.tensor([frame.patch_grid for frame in frames], device=pixel_values.device)
        # Each block reads these on the host, which would otherwise wait for the device.
        offsets = np.cumsum([0, *(len(frame.pixel_values) for frame in frames)], dtype=np.int32)
        output = self._model.visual(
            pixel_values, grid_thw=grids, cu_seqlens=torch.from_numpy(offsets), return_dict=True
        )
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())])

    def compute_rope_positions(self, token_types: np.ndarray, items: list[MediaItem]) -> np.ndarray:
        # The positions after a video differ between releases of transformers, and must be those
        # of the trainer.
        grids = {
            name: torch.cat([item.tensors[name] for item in items if name in item.tensors])
            for name in ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
            if any(name in item.tensors for item in items)
        }
        types = torch.from_numpy(token_types)[None].long()
        with torch.device("cpu"):
            # Only the shape of `input_ids` is used.
            positions, _ = self._model.get_rope_index(types, mm_token_type_ids=types, **grids)
        result: np.ndarray = positions[:, 0].int().contiguous().numpy()
        return result


class IdeficsTower(VisionTower):
    """Idefics3 and SmolVLM, whose images are lists of square tiles."""

    def __init__(self, spec: VisionSpec) -> None:
        super().__init__(spec, "text_model")
        self._patch_size: int = spec.hf_config.vision_config.patch_size
        self._patches_per_token: int = spec.hf_config.scale_factor**2

    def split_frames(self, tensors: dict[str, Tensor]) -> list[Frame]:
        (tiles,) = tensors["pixel_values"]
        patch_grid = tuple(size // self._patch_size for size in tiles.shape[-2:])
        token_count = math.prod(patch_grid) // self._patches_per_token
        return [
            Frame(pixel_values=tile, token_count=token_count, patch_grid=patch_grid)
            for tile in tiles.split(1)
        ]

    def encode_frames(self, pixel_values: Tensor, frames: list[Frame]) -> Tensor:
        output = self._model.vision_model(pixel_values=pixel_values, return_dict=True)
        features: Tensor = self._model.connector(output.last_hidden_state)
        return features.flatten(0, 1)[None]


def create_vision_tower(spec: VisionSpec) -> VisionTower:
    return QwenTower(spec) if spec.tower == "qwen" else IdeficsTower(spec)
