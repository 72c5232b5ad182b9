"""Tokenizes prompts that may have images and videos."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from rollout.chat import is_chat_prompt
from rollout.engine.config import EngineConfig
from rollout.engine.layers.vision_spec import VisionSpec
from rollout.engine.media import PromptMedia
from rollout.engine.request import TokenIds
from rollout.media_prompt import (
    NO_MEDIA,
    MediaSources,
    attach_media,
    extract_media_parts,
    get_attached_media,
    has_media_parts,
)
from rollout.prompt_tokenizer import PromptTokenizer

if TYPE_CHECKING:
    from rollout.media.prompt_expander import PromptExpander


class TokenizedPrompt(NamedTuple):
    token_ids: TokenIds
    media: PromptMedia | None

    def to_list(self) -> list[int]:
        return attach_media(self.token_ids.tolist(), self.media)


class MultimodalTokenizer:
    """Adds media to a `PromptTokenizer`. `spec` is None for a text model, which rejects them."""

    def __init__(
        self,
        *,
        prompt_tokenizer: PromptTokenizer,
        spec: VisionSpec | None,
        processor: Any,
        config: EngineConfig,
        dtype: torch.dtype,
        context_length: int,
    ) -> None:
        self._prompt_tokenizer = prompt_tokenizer
        self._spec = spec
        self._processor = processor
        self._config = config
        self._dtype = dtype
        self._context_length = context_length
        self._expander: PromptExpander | None = None
        self._expander_lock = threading.Lock()

    def tokenize_prompt(
        self,
        prompt: Any,
        template_variables: Mapping[str, Any] | None = None,
        sources: MediaSources = NO_MEDIA,
        *,
        add_special_tokens: bool | None = None,
        keep_null_arguments: bool = False,
    ) -> TokenizedPrompt:
        media = get_attached_media(prompt)
        if is_chat_prompt(prompt):
            if has_media_parts(prompt):
                self.check_media_supported()
                prompt, sources = extract_media_parts(prompt, sources)
            if self._spec is not None and self._spec.needs_content_parts:
                prompt = list(map(_convert_content_to_parts, prompt))
        token_ids = self._prompt_tokenizer.tokenize_prompt(
            prompt, template_variables, add_special_tokens, keep_null_arguments
        )
        if sources:
            token_ids, media = self._get_expander().expand_prompt(token_ids, sources)
        if self._spec is not None:
            _check_placeholders(token_ids, media, self._spec)
        elif media is not None:
            self.check_media_supported()
        return TokenizedPrompt(token_ids=token_ids, media=media)

    def check_media_supported(self) -> VisionSpec:
        if self._spec is None:
            raise ValueError("the model takes only text: no image_data, video_data or such parts")
        return self._spec

    def _get_expander(self) -> "PromptExpander":
        """Load the processor on first use, so that text prompts need none of its packages."""
        spec = self.check_media_supported()
        with self._expander_lock:
            if self._expander is None:
                from rollout.media.prompt_expander import PromptExpander

                self._expander = PromptExpander(
                    spec=spec,
                    processor=self._processor,
                    config=self._config,
                    dtype=self._dtype,
                    context_length=self._context_length,
                )
            return self._expander


def has_media(prompt: Any, sources: MediaSources = NO_MEDIA) -> bool:
    """Whether a prompt has media that are still to be read."""
    return bool(sources) or (is_chat_prompt(prompt) and has_media_parts(prompt))


def _check_placeholders(token_ids: TokenIds, media: PromptMedia | None, spec: VisionSpec) -> None:
    placeholder_ids = list(spec.placeholder_ids.values())
    indices = np.flatnonzero(np.isin(token_ids, placeholder_ids))
    expected_indices = indices[:0] if media is None else media.token_indices
    if not np.array_equal(indices, expected_indices):
        raise ValueError(
            f"the prompt has {len(indices)} placeholders (ids {placeholder_ids}), which do not "
            f"match the {len(expected_indices)} tokens of its images and videos"
        )
    if token_ids[-1] in placeholder_ids:
        # The first decode step embeds the last token by its id.
        raise ValueError("the prompt must not end with an image or video placeholder")


def _convert_content_to_parts(message: Any) -> Any:
    if isinstance(message, Mapping) and isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message
