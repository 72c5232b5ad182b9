"""One prompt of a call, before and after its validation."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rollout.arguments import is_equal
from rollout.engine.grammar import CompiledGrammar
from rollout.engine.media import PromptMedia
from rollout.engine.request import (
    OutputOptions,
    SamplingParams,
    TokenIds,
)
from rollout.media_prompt import NO_MEDIA, MediaSources, get_attached_media
from rollout.multimodal_tokenizer import TokenizedPrompt, has_media


@dataclass(slots=True, kw_only=True)
class PromptInput:
    """One prompt of a call, with its parameters, before the checks that depend on the model."""

    prompt: Any
    sampling_params: SamplingParams
    output_options: OutputOptions
    template_variables: dict[str, Any] | None = None
    is_chat: bool | None = None  # None: whether the response to `prompt` starts a message.
    cache_salt: str | None = None
    media_sources: MediaSources = NO_MEDIA
    tokenization: Future[TokenizedPrompt] | None = None  # Set by `preprocess_media`.

    def has_same_prompt(self, other: "PromptInput") -> bool:
        # Comparing PIL images would load them, while another thread may be doing so.
        if self.prompt is not other.prompt and has_media(self.prompt):
            return False
        return (
            self.media_sources.is_same_as(other.media_sources)
            and get_attached_media(self.prompt) is get_attached_media(other.prompt)
            and is_equal(self.prompt, other.prompt)
            and is_equal(self.template_variables, other.template_variables)
        )


@dataclass(slots=True, kw_only=True)
class ValidatedPrompt:
    prompt_input: PromptInput
    token_ids: TokenIds
    media: PromptMedia | None
    stop_token_ids: tuple[int, ...]
    grammar: CompiledGrammar | None
    output_options: OutputOptions
