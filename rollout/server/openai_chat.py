"""Prepares a chat for generation: its prompt, and how to parse the replies."""

import hashlib
import json
import logging
import re
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from rollout import Engine
from rollout.chat import Message, normalize_chat
from rollout.engine.detokenizer import TokenBytesCache
from rollout.server.chat_threads import ChatThreads
from rollout.server.config import ServerConfig
from rollout.server.openai_protocol import ChatCompletionRequest
from rollout.server.parsing.reasoning_formats import (
    REASONING_FORMATS,
    ReasoningFormat,
    detect_reasoning_format,
)
from rollout.server.parsing.reply_grammar import constrain_reply
from rollout.server.parsing.reply_parser import ParsingOptions
from rollout.server.parsing.tool_call_formats import (
    HERMES,
    TOOL_CALL_FORMATS,
    detect_tool_call_format,
)
from rollout.server.required_prefix import find_required_prefix, replace_earlier_turns
from rollout.single_flight_cache import SingleFlightCache

logger = logging.getLogger(__name__)

MAX_CACHED_PROMPTS = 256
PROMPT_SUFFIX_TOKEN_COUNT = 16  # enough for a reasoning delimiter and the whitespace after it


@dataclass(frozen=True, kw_only=True)
class PreparedChat:
    prompt_ids: list[int]
    sampling_params: dict[str, Any]
    is_continuation: bool  # whether the reply continues the last message
    parsing_options: ParsingOptions | None  # None if the whole reply is content


class ChatProcessor:
    """Applies the chat template, and selects the formats of reasoning and tool calls.

    `config.chat_template` replaces the template of the engine's tokenizer.
    """

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._engine = engine
        self.threads = ChatThreads()
        tokenizer = engine.tokenizer
        if config.chat_template is not None:
            if tokenizer is None:
                raise ValueError("--chat-template needs a tokenizer, and the engine has none")
            tokenizer.chat_template = config.chat_template
        template = _get_tool_template(tokenizer)
        self._template_uses_tools = re.search(r"\btools\b", template) is not None
        self._template_uses_tool_calls = "tool_calls" in template
        self._has_logged_unused_tools = False
        self._prompt_cache: SingleFlightCache[list[int]] = SingleFlightCache(MAX_CACHED_PROMPTS)
        self._special_tokens = _get_special_tokens(tokenizer)

        self._tool_call_format = detect_tool_call_format(template)
        if config.tool_call_parser is not None:
            self._tool_call_format = TOOL_CALL_FORMATS[config.tool_call_parser]
        self._reasoning_format = detect_reasoning_format(template)
        if config.reasoning_parser is not None:
            self._reasoning_format = REASONING_FORMATS[config.reasoning_parser]
        self._has_reasoning_parser = config.reasoning_parser is not None

    def tokenize_chat(self, request: ChatCompletionRequest) -> list[int]:
        """Return the prompt of `request`. This can be slow, so call it on a worker thread."""
        messages = request.get_text_messages()
        if request.parses_tool_calls:
            self._warn_if_tools_are_unused()
            if self._tool_call_format is HERMES and not self._template_uses_tool_calls:
                messages = _move_tool_calls_to_content(messages)
        variables = request.get_template_variables()
        tokenize_messages = partial(
            self._engine.tokenize,
            messages,
            variables,
            add_special_tokens=request.add_special_tokens,
            keep_null_arguments=True,
        )
        prefix_ids = request.required_prefix_token_ids or find_required_prefix(messages)
        if _has_media(messages):  # The cache would keep the pixels in memory.
            if prefix_ids:
                raise ValueError("`required_prefix_token_ids` cannot be combined with media")
            return tokenize_messages()
        if prefix_ids:
            prompt_ids = tokenize_messages()
            return replace_earlier_turns(self._engine, prompt_ids, prefix_ids, messages, variables)
        # Trainers send a prompt once for each sample. A template may read the clock, so an entry
        # is valid only within one second.
        inputs = [messages, variables, request.add_special_tokens, int(time.time())]
        key = hashlib.sha256(msgspec.json.encode(inputs)).digest()
        return self._prompt_cache.get_or_compute(key, tokenize_messages)

    def prepare_chat(
        self, request: ChatCompletionRequest, token_bytes: TokenBytesCache
    ) -> PreparedChat:
        """Tokenize `request` and choose how to parse its replies. Call it on a worker thread."""
        tool_schemas = request.get_tool_schemas()
        forced_names = request.get_forced_function_names()
        prompt_ids = self.tokenize_chat(request)
        is_continuation = bool(request.get_template_variables()["continue_final_message"])

        reasoning_format = self._select_reasoning_format(request)
        starts_in_reasoning = False
        if reasoning_format is not None:
            # Delimiters in earlier messages must not count, so this is not the whole prompt.
            prefix = _get_trailing_delimiter(reasoning_format, prompt_ids, token_bytes)
            if is_continuation and not prefix:
                content = request.get_text_messages()[-1]["content"]
                prefix = content if isinstance(content, str) else ""
            starts_in_reasoning = reasoning_format.starts_in_reasoning(prefix)

        sampling_params = request.get_sampling_params()
        parsing_options = None
        if reasoning_format is not None or request.parses_tool_calls:
            parsing_options = ParsingOptions(
                reasoning_format=reasoning_format,
                starts_in_reasoning=starts_in_reasoning,
                includes_reasoning=request.include_reasoning,
                tool_call_format=self._tool_call_format if request.parses_tool_calls else None,
                tool_schemas=tool_schemas,
                allows_parallel_calls=request.allows_parallel_calls,
            )
            if not self._special_tokens.isdisjoint(_list_delimiters(parsing_options)):
                sampling_params["skip_special_tokens"] = False
            sampling_params = constrain_reply(sampling_params, parsing_options, forced_names)
        return PreparedChat(
            prompt_ids=prompt_ids,
            sampling_params=sampling_params,
            is_continuation=is_continuation,
            parsing_options=parsing_options,
        )

    def _select_reasoning_format(self, request: ChatCompletionRequest) -> ReasoningFormat | None:
        """By default, a chat without tools has its reasoning in `content`, as in vLLM."""
        should_separate = request.separate_reasoning
        if should_separate is None:
            should_separate = (
                self._has_reasoning_parser
                or request.parses_tool_calls
                or not request.include_reasoning
            )
        return self._reasoning_format if should_separate else None

    def _warn_if_tools_are_unused(self) -> None:
        if not self._template_uses_tools and not self._has_logged_unused_tools:
            self._has_logged_unused_tools = True
            logger.warning(
                "A request has `tools`, but the chat template does not render them. "
                "Describe them in a message, or pass --chat-template."
            )


def _has_media(messages: list[Message]) -> bool:
    """`messages` is a result of `get_text_messages`, which joins parts that are all text."""
    return any(isinstance(message["content"], list) for message in messages)


def _get_tool_template(tokenizer: Any) -> str:
    """Return the template for chats with tools, or an empty string if there is none."""
    if tokenizer is None:
        return ""
    try:
        template: str = tokenizer.get_chat_template(tools=[])
    except ValueError:
        return ""
    return template


def _get_special_tokens(tokenizer: Any) -> frozenset[str]:
    """Return the tokens that `skip_special_tokens` removes."""
    if tokenizer is None:
        return frozenset()
    added_tokens = tokenizer.added_tokens_decoder.values()
    return frozenset(token.content for token in added_tokens if token.special)


def _list_delimiters(options: ParsingOptions) -> list[str]:
    delimiters = []
    reasoning_format = options.reasoning_format
    if reasoning_format is not None:
        delimiters += [reasoning_format.start_delimiter, reasoning_format.end_delimiter]
    call_format = options.tool_call_format
    if call_format is not None:
        delimiters += [call_format.start_delimiter, call_format.end_delimiter]
        delimiters += call_format.inner_delimiters
    return delimiters


def _get_trailing_delimiter(
    reasoning_format: ReasoningFormat, prompt_ids: list[int], token_bytes: TokenBytesCache
) -> str:
    suffix_ids = prompt_ids[-PROMPT_SUFFIX_TOKEN_COUNT:]
    suffix = b"".join(token_bytes.get_bytes_list(suffix_ids, skip_special_tokens=False))
    return reasoning_format.get_trailing_delimiter(suffix.decode(errors="replace"))


def _move_tool_calls_to_content(messages: list[Message]) -> list[Message]:
    """Write earlier calls in the Hermes format, for a template that ignores `tool_calls`.

    SmolLM3's template is one. Without this, the model would see results but not its own calls.
    """
    messages = normalize_chat(messages, keep_null_arguments=True)
    for index, message in enumerate(messages):
        if isinstance(message["content"], list):
            continue  # It has media, so it is not the assistant's.
        blocks = [message["content"]] if message["content"] else []
        try:
            for tool_call in message.pop("tool_calls", []):
                function = tool_call.get("function", tool_call)
                call = {"name": function["name"], "arguments": function.get("arguments", {})}
                body = json.dumps(call, ensure_ascii=False)
                blocks.append(f"{HERMES.start_delimiter}\n{body}\n{HERMES.end_delimiter}")
        except (AttributeError, KeyError, TypeError):
            raise ValueError(
                f"messages[{index}].tool_calls must be a list of function calls with a `name`"
            ) from None
        message["content"] = "\n".join(blocks)
    return messages
