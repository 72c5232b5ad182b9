"""Conversion of the engine's cumulative results to OpenAI's incremental choices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from rollout.engine.detokenizer import TokenBytesCache
from rollout.server.errors import HttpError
from rollout.server.openai_protocol import OpenAIRequest
from rollout.server.parsing.reply_parser import ParsingOptions, ReplyDelta, ReplyParser, ToolCall
from rollout.server.response_body import GenerateResult
from rollout.server.vllm_logprobs import build_prompt_logprobs

MIN_LOGPROB = -9999.0  # OpenAI's substitute for negative infinity, which JSON cannot represent

LogprobEntry = tuple[float | None, int, None]  # SGLang's (logprob, token id, text)
FinishReason = dict[str, Any] | None  # None while the sample is running


class ScoredToken(NamedTuple):
    """The logprobs at one position. The first prompt token has none."""

    token_id: int
    logprob: float | None
    top_logprobs: Sequence[LogprobEntry]


class Echo(NamedTuple):
    """A prompt to put before its completion, with the index in `text` where each token starts."""

    text: str
    token_offsets: list[int]


class ChoiceBuilder(ABC):
    """Builds the choices of one sample. Without streaming, there is a single one."""

    def __init__(
        self,
        *,
        index: int,
        prompt_ids: list[int],
        request: OpenAIRequest,
        token_bytes: TokenBytesCache,
    ) -> None:
        self._index = index
        self._prompt_ids = prompt_ids
        self._request = request
        self._token_bytes = token_bytes
        self._sent_character_count = 0
        self._sent_token_count = 0
        self._is_first = True

    def build_choice(self, result: GenerateResult) -> dict[str, Any]:
        """Return a choice with the part of `result` that no earlier choice contained."""
        meta_info = result["meta_info"]
        finish_reason = meta_info["finish_reason"]
        check_sample_error(finish_reason, self._index)

        # The engine holds back partial stop strings and characters, so its text only grows.
        new_text = result["text"][self._sent_character_count :]
        choice = {
            "index": self._index,
            "finish_reason": None if finish_reason is None else finish_reason["type"],
            "logprobs": None,
            **self._format_text(new_text, finish_reason),
        }
        if self._request.top_logprob_count is not None:
            choice["logprobs"] = self._format_logprobs(meta_info)
        if self._request.return_token_ids:
            choice["token_ids"] = result["output_ids"][self._sent_token_count :]
            choice["prompt_token_ids"] = self._prompt_ids if self._is_first else None

        self._sent_character_count = len(result["text"])
        self._sent_token_count = len(result["output_ids"])
        self._is_first = False
        return choice

    def _get_token_text(self, token_id: int) -> str:
        if self._request.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._token_bytes.get_bytes(token_id).decode(errors="backslashreplace")

    @abstractmethod
    def _format_text(self, new_text: str, finish_reason: FinishReason) -> dict[str, Any]:
        """Return the fields of the choice that depend on its text."""

    @abstractmethod
    def _format_logprobs(self, meta_info: dict[str, Any]) -> dict[str, Any]:
        """Return the choice's `logprobs`, for the tokens that have not been sent."""


class ChatChoiceBuilder(ChoiceBuilder):
    """Builds choices for /v1/chat/completions."""

    def _format_text(self, new_text: str, finish_reason: FinishReason) -> dict[str, Any]:
        message = {"role": "assistant"} if self._is_first else {}
        message["content"] = new_text
        return {"delta" if self._request.stream else "message": message}

    def _format_logprobs(self, meta_info: dict[str, Any]) -> dict[str, Any]:
        content = []
        for token in _get_scored_tokens(meta_info, "output", self._sent_token_count):
            entry = self._format_token(token.token_id, token.logprob)
            entry["top_logprobs"] = [
                self._format_token(token_id, logprob) for logprob, token_id, _ in token.top_logprobs
            ]
            content.append(entry)
        return {"content": content}

    def _format_token(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": self._get_token_text(token_id),
            "logprob": _clamp_logprob(logprob),
            "bytes": list(self._token_bytes.get_bytes(token_id)),
        }


class ParsedChatChoiceBuilder(ChatChoiceBuilder):
    """Builds chat choices in which reasoning and tool calls are separate from the content."""

    def __init__(
        self,
        *,
        index: int,
        prompt_ids: list[int],
        request: OpenAIRequest,
        token_bytes: TokenBytesCache,
        parsing_options: ParsingOptions,
    ) -> None:
        super().__init__(
            index=index, prompt_ids=prompt_ids, request=request, token_bytes=token_bytes
        )
        self._parser = ReplyParser(parsing_options)

    def _format_text(self, new_text: str, finish_reason: FinishReason) -> dict[str, Any]:
        sent_call_count = self._parser.call_count
        texts = {"reasoning": "", "content": ""}
        tool_calls: list[dict[str, Any]] = []
        for delta in parse_new_text(self._parser, new_text, finish_reason, self._token_bytes):
            if isinstance(delta, ToolCall):
                tool_calls.append(self._format_call(delta, sent_call_count + len(tool_calls)))
            else:
                texts[delta.kind] += delta.text

        has_calls = self._parser.call_count > 0
        message: dict[str, Any] = {"role": "assistant"} if self._is_first else {}
        message["content"] = texts["content"] or None
        if finish_reason is not None and not has_calls:
            message["content"] = texts["content"]
        if texts["reasoning"]:
            message["reasoning"] = texts["reasoning"]  # vLLM's name
            message["reasoning_content"] = texts["reasoning"]  # SGLang's name
        if tool_calls:
            message["tool_calls"] = tool_calls
        fields: dict[str, Any] = {"delta" if self._request.stream else "message": message}
        if has_calls and finish_reason is not None and finish_reason["type"] == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _format_call(self, call: ToolCall, call_index: int) -> dict[str, Any]:
        function = {"name": call.name, "arguments": call.arguments}
        fields = {"id": call.call_id, "type": "function", "function": function}
        return {"index": call_index, **fields} if self._request.stream else fields


class CompletionChoiceBuilder(ChoiceBuilder):
    """Builds choices for /v1/completions."""

    def __init__(
        self,
        *,
        index: int,
        prompt_ids: list[int],
        request: OpenAIRequest,
        token_bytes: TokenBytesCache,
        echo: Echo | None,
        prompt_top_count: int | None,
    ) -> None:
        super().__init__(
            index=index, prompt_ids=prompt_ids, request=request, token_bytes=token_bytes
        )
        self._echo = echo
        self._prompt_top_count = prompt_top_count

    def build_choice(self, result: GenerateResult) -> dict[str, Any]:
        choice = super().build_choice(result)
        if self._prompt_top_count is not None:
            choice["prompt_logprobs"] = build_prompt_logprobs([result], self._prompt_top_count)
        return choice

    def _format_text(self, new_text: str, finish_reason: FinishReason) -> dict[str, Any]:
        if self._echo is not None and self._is_first:
            return {"text": self._echo.text + new_text}
        return {"text": new_text}

    def _format_logprobs(self, meta_info: dict[str, Any]) -> dict[str, Any]:
        tokens = _get_scored_tokens(meta_info, "output", self._sent_token_count)
        offsets = meta_info["output_text_offsets"][self._sent_token_count :]
        if self._echo is not None:
            offsets = [len(self._echo.text) + offset for offset in offsets]
            if self._is_first:
                # This is empty if the request was aborted before its prefill.
                prompt_tokens = _get_scored_tokens(meta_info, "input", start=0)
                tokens = prompt_tokens + tokens
                offsets = self._echo.token_offsets[: len(prompt_tokens)] + offsets
        return {
            "tokens": [self._get_token_text(token.token_id) for token in tokens],
            "token_logprobs": [_clamp_logprob(token.logprob) for token in tokens],
            "top_logprobs": [self._format_top_logprobs(token) for token in tokens],
            "text_offset": offsets,
        }

    def _format_top_logprobs(self, token: ScoredToken) -> dict[str, float | None] | None:
        """As in OpenAI's API, the result always includes the token itself."""
        if token.logprob is None:
            return None
        top_logprobs = {
            self._get_token_text(token_id): _clamp_logprob(logprob)
            for logprob, token_id, _ in token.top_logprobs[: self._request.top_logprob_count]
        }
        top_logprobs[self._get_token_text(token.token_id)] = _clamp_logprob(token.logprob)
        return top_logprobs


def check_sample_error(finish_reason: FinishReason, index: int) -> None:
    if finish_reason is not None and finish_reason.get("status_code") == 500:
        raise HttpError(500, f"sample {index} failed: {finish_reason['message']}")


def parse_new_text(
    parser: ReplyParser, new_text: str, finish_reason: FinishReason, token_bytes: TokenBytesCache
) -> list[ReplyDelta]:
    """Give `parser` the next text of a sample and, at the end, its stop string or token."""
    if finish_reason is None:
        return parser.parse_text(new_text, is_final=False)
    matched_stop = finish_reason.get("matched")
    if isinstance(matched_stop, int):
        matched_stop = token_bytes.get_bytes(matched_stop).decode(errors="replace")
    return parser.parse_text(new_text, is_final=True, stop_text=matched_stop or "")


def _get_scored_tokens(
    meta_info: dict[str, Any], side: Literal["input", "output"], start: int
) -> list[ScoredToken]:
    entries = meta_info[f"{side}_token_logprobs"]
    top_entries = meta_info.get(f"{side}_top_logprobs")
    tokens = []
    for position in range(start, len(entries)):
        logprob, token_id, _ = entries[position]
        top_logprobs = top_entries[position] if top_entries else None
        tokens.append(
            ScoredToken(token_id=token_id, logprob=logprob, top_logprobs=top_logprobs or ())
        )
    return tokens


def _clamp_logprob(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, MIN_LOGPROB)
