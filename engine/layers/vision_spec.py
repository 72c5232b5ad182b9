"""A device-independent description of a model's vision tower."""

from dataclasses import dataclass, field
from typing import Any, Literal

# The fields of a `vision_config` that change the features without changing a weight's shape.
COMPARED_FIELDS = (
    "deepstack_visual_indexes",
    "fullatt_block_indexes",
    "hidden_act",
    "layer_norm_eps",
    "num_attention_heads",
    "num_heads",
    "tokens_per_second",
    "window_size",
)


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    tower: Literal["qwen", "idefics"]
    hf_config: Any = field(compare=False, repr=False)  # of the whole model
    # The id that stands for one feature of each modality. These ids are never sampled.
    placeholder_ids: dict[str, int] = field(hash=False)
    # Set if the processor replaces the ids around a video's placeholder too.
    video_delimiter_ids: tuple[int, int] | None = None
    needs_content_parts: bool = False  # The chat template drops a content that is a string.

    @property
    def has_mrope(self) -> bool:
        return self.tower == "qwen"

    def get_delimited_placeholder(self, modality: str) -> tuple[int, ...]:
        """Return the ids that the processor replaces with one item's tokens."""
        token_id = self.placeholder_ids[modality]
        if modality != "video" or self.video_delimiter_ids is None:
            return (token_id,)
        start_id, end_id = self.video_delimiter_ids
        return (start_id, token_id, end_id)

    def get_compared_fields(self) -> dict[str, Any]:
        """Return the settings that a policy must share with the engine, by their config names."""
        values = vars(self.hf_config.vision_config)
        fields: dict[str, Any] = {"image_token_id": self.placeholder_ids["image"]}
        for name in COMPARED_FIELDS:
            value: Any = values.get(name)
            fields[f"vision_config.{name}"] = list(value) if isinstance(value, tuple) else value
        return fields
