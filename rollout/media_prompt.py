"""The images and videos that callers give with a prompt, before any of them is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rollout.arguments import broadcast_per_prompt, convert_to_list, is_equal
from rollout.engine.media import PromptMedia

# The modality of each type of content part, in transformers' and OpenAI's formats.
PART_MODALITIES = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
}


@dataclass(frozen=True, kw_only=True)
class MediaSources:
    """The unvalidated media of one prompt, in the order of their placeholders."""

    images: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    processor_kwargs: Mapping[str, Any] | None = None

    def __bool__(self) -> bool:
        return bool(self.images or self.videos)

    def is_same_as(self, other: "MediaSources") -> bool:
        """Compare the sources by identity, since comparing pixels costs as much as hashing them."""
        return self is other or (
            list(map(id, self.images)) == list(map(id, other.images))
            and list(map(id, self.videos)) == list(map(id, other.videos))
            and is_equal(self.processor_kwargs, other.processor_kwargs)
        )


NO_MEDIA = MediaSources()


@dataclass(frozen=True, eq=False, kw_only=True)
class ProcessedImage:
    """An image source that is the output of a Qwen model's processor."""

    pixel_values: Tensor  # [patches, values in a patch]
    grid_thw: tuple[int, int, int]  # the patches along time, height and width


class MediaTokenIds(list[int]):
    """Token ids with expanded placeholders, which carry their preprocessed media."""

    def __init__(self, token_ids: Iterable[int], media: PromptMedia) -> None:
        super().__init__(token_ids)
        self.media = media

    def __add__(self, token_ids: list[Any]) -> "MediaTokenIds":  # type: ignore[override]
        """Keep the media when a response or a later turn is appended."""
        return MediaTokenIds([*self, *token_ids], self.media)


def attach_media(token_ids: list[int], media: PromptMedia | None) -> list[int]:
    return token_ids if media is None else MediaTokenIds(token_ids, media)


def get_attached_media(prompt: Any) -> PromptMedia | None:
    return prompt.media if isinstance(prompt, MediaTokenIds) else None


def count_media_bytes(prompt: Any) -> int:
    media = get_attached_media(prompt)
    return 0 if media is None else sum(item.byte_count for item in media.items)


def parse_media_arguments(
    image_data: Any,
    video_data: Any,
    prompt_count: int,
    is_single_prompt: bool,
    processor_kwargs: Any = None,
) -> list[MediaSources]:
    """Return each prompt's sources. As in SGLang, a list has one entry for each of many prompts."""
    if not is_given(image_data) and not is_given(video_data):
        return [NO_MEDIA] * prompt_count
    images = _split_argument(image_data, prompt_count, is_single_prompt, "image_data")
    videos = _split_argument(video_data, prompt_count, is_single_prompt, "video_data")
    kwargs = broadcast_per_prompt(processor_kwargs, prompt_count, "mm_processor_kwargs")
    return [
        MediaSources(images=images[index], videos=videos[index], processor_kwargs=kwargs[index])
        for index in range(prompt_count)
    ]


def is_given(media_data: Any) -> bool:
    """SGLang's clients send None or an empty list for a text prompt."""
    return media_data is not None and not (_is_source_list(media_data) and len(media_data) == 0)


def has_media_parts(messages: Iterable[Any]) -> bool:
    return any(get_part_modality(part) for message in messages for part in _get_parts(message))


def extract_media_parts(messages: Any, sources: MediaSources) -> tuple[list[Any], MediaSources]:
    """Return a chat whose media parts have only a type, and the sources of those parts.

    A part without a source takes the next one of `sources`.
    """
    given = {"image": list(sources.images), "video": list(sources.videos)}
    found: dict[str, list[Any]] = {"image": [], "video": []}
    stripped_messages = []
    for message in messages:
        parts = list(_get_parts(message))
        for index, part in enumerate(parts):
            modality = get_part_modality(part)
            if modality is None:
                continue
            source = _get_part_source(part, modality)
            if source is not None:
                found[modality].append(source)
            elif given[modality]:
                found[modality].append(given[modality].pop(0))
            parts[index] = {"type": modality}
        stripped_messages.append({**message, "content": parts} if parts else message)
    return stripped_messages, MediaSources(
        images=found["image"] + given["image"],
        videos=found["video"] + given["video"],
        processor_kwargs=sources.processor_kwargs,
    )


def is_video_with_metadata(value: Any) -> bool:
    """Whether `value` is a (frames, metadata) pair."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)


def _split_argument(
    value: Any, prompt_count: int, is_single_prompt: bool, field_name: str
) -> list[list[Any]]:
    is_list = _is_source_list(value)
    if is_single_prompt or not is_list or not is_given(value):
        entries = [value] * prompt_count
    else:
        entries = broadcast_per_prompt(value, prompt_count, field_name)
    return [wrap_in_list(entry) for entry in entries]


def wrap_in_list(entry: Any) -> list[Any]:
    if entry is None:
        return []
    return list(entry) if _is_source_list(entry) else [entry]


def _is_source_list(value: Any) -> bool:
    return isinstance(value, list) or (
        isinstance(value, tuple) and not is_video_with_metadata(value)
    )


def _get_parts(message: Any) -> list[Any] | tuple[Any, ...]:
    content = convert_to_list(message.get("content")) if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def get_part_modality(part: Any) -> str | None:
    if not isinstance(part, Mapping):
        return None
    part_type = part.get("type")
    if part_type is None:  # Qwen's templates also recognize a part by its key.
        part_type = next((name for name in PART_MODALITIES if part.get(name) is not None), None)
    return PART_MODALITIES.get(part_type) if isinstance(part_type, str) else None


def _get_part_source(part: Mapping[str, Any], modality: str) -> Any:
    keys = (modality, f"{modality}_url", "url", "bytes", "path", "base64")
    for key, value in part.items():
        if value is not None and key not in (*keys, "type", "detail"):
            raise ValueError(
                f"{key!r} is not supported in a part of type {modality!r}: resize or sample the "
                f"{modality} first, or configure the engine's processor"
            )
    return next((part[key] for key in keys if part.get(key) is not None), None)
