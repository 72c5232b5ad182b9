"""Splits a chat reply into reasoning, content and tool calls, as its text arrives.

transformers' `ResponseParser` finds the delimited regions. It raises on a malformed call and cannot
continue afterwards, so it is told that every region is text, and each call is parsed separately.
It receives text, not token ids: only the engine's text accounts for stop strings and invalid bytes.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    load_response_template,
)

from rollout.server.parsing.reasoning_formats import ReasoningFormat
from rollout.server.parsing.tool_call_formats import ToolCallFormat, ToolSchemas

TextKind = Literal["reasoning", "content"]


class TextDelta(NamedTuple):
    kind: TextKind
    text: str


class ToolCall(NamedTuple):
    call_id: str
    name: str
    arguments: str  # a JSON object


ReplyDelta = TextDelta | ToolCall


@dataclass(frozen=True, kw_only=True)
class ParsingOptions:
    """What to extract from the replies to one request. A format of None is not parsed."""

    reasoning_format: ReasoningFormat | None = None
    starts_in_reasoning: bool = False
    includes_reasoning: bool = True
    tool_call_format: ToolCallFormat | None = None
    tool_schemas: ToolSchemas
    allows_parallel_calls: bool = True


class ReplyParser:
    """Parses one reply. The concatenated deltas do not depend on how the text is split.

    Whitespace that only separates reasoning, content and calls is removed.

    Attributes:
        has_reasoning: Whether the reply so far has a reasoning region.
        call_count: The number of calls returned so far.
    """

    def __init__(self, options: ParsingOptions) -> None:
        self._options = options
        self._reasoning_parser = None
        if options.reasoning_format is not None:
            template = _load_reasoning_template(
                options.reasoning_format, options.starts_in_reasoning
            )
            self._reasoning_parser = ResponseParser(template, prefix="")
        self._call_parser = None
        if options.tool_call_format is not None:
            template = _load_tool_call_template(options.tool_call_format)
            self._call_parser = ResponseParser(template, prefix="")
        self._reasoning = _TextTrimmer(is_after_delimiter=True)
        self._content = _TextTrimmer(is_after_delimiter=options.starts_in_reasoning)
        self._deltas: list[ReplyDelta] = []
        self.has_reasoning = options.starts_in_reasoning
        self.call_count = 0

    def parse_text(self, new_text: str, is_final: bool, stop_text: str = "") -> list[ReplyDelta]:
        """Return what `new_text` adds. A call is returned once it is complete.

        `stop_text` is the stop string or token that ended the reply, which `new_text` omits.
        """
        self._deltas = []
        text = self._extract_reasoning(new_text, is_final)
        if self._call_parser is None:
            self._add_content(text)
        else:
            self._handle_call_events(self._call_parser.feed(text), is_terminated=True)
            if is_final:
                _, events = self._call_parser.finalize()
                is_terminated = self._get_call_format().end_delimiter in ("", stop_text)
                self._handle_call_events(events, is_terminated)
        if is_final:
            self._add_delta("content", self._content.flush_whitespace())
        return self._deltas

    def _extract_reasoning(self, text: str, is_final: bool) -> str:
        """Add the reasoning in `text` to the deltas, and return the remainder."""
        if self._reasoning_parser is None:
            return text
        events = self._reasoning_parser.feed(text)
        if is_final:
            events += self._reasoning_parser.finalize()[1]
        remainder = ""
        for event in events:
            if event["field"] == "content":
                remainder += event.get("text", "")
            elif event["type"] == "region_open":
                self.has_reasoning = True
                self._content.mark_delimiter()
            elif event["type"] == "region_chunk" and self._options.includes_reasoning:
                self._add_delta("reasoning", self._reasoning.trim_text(event["text"]))
        return remainder

    def _handle_call_events(self, events: list[dict[str, Any]], is_terminated: bool) -> None:
        """`is_terminated` is false if a region in `events` lacks its end delimiter."""
        call_format = self._get_call_format()
        for event in events:
            if event["field"] == "content":
                self._add_content(event.get("text", ""))
            elif event["type"] != "region_close":
                continue
            elif not is_terminated:
                self._add_content(call_format.start_delimiter + event["value"])
            elif call_format.start_delimiter and not call_format.end_delimiter:
                for body in event["value"].split(call_format.start_delimiter):
                    self._add_calls(body)
            else:
                self._add_calls(event["value"])

    def _add_calls(self, body: str) -> None:
        call_format = self._get_call_format()
        try:
            calls = call_format.parse_body(body, self._options.tool_schemas)
        except (ValueError, RecursionError):
            self._add_content(call_format.start_delimiter + body + call_format.end_delimiter)
            return
        self._content.mark_delimiter()
        for call in calls:
            if self.call_count > 0 and not self._options.allows_parallel_calls:
                return
            call_id = call_format.generate_call_id()
            self._deltas.append(ToolCall(call_id=call_id, name=call.name, arguments=call.arguments))
            self.call_count += 1

    def _add_content(self, text: str) -> None:
        self._add_delta("content", self._content.trim_text(text))

    def _add_delta(self, kind: TextKind, text: str) -> None:
        if text:
            self._deltas.append(TextDelta(kind=kind, text=text))

    def _get_call_format(self) -> ToolCallFormat:
        assert self._options.tool_call_format is not None
        return self._options.tool_call_format


class _TextTrimmer:
    """Removes newlines after a delimiter, and buffers whitespace until more text follows it."""

    def __init__(self, is_after_delimiter: bool) -> None:
        self._is_after_delimiter = is_after_delimiter
        self._whitespace = ""

    def mark_delimiter(self) -> None:
        self._is_after_delimiter = True

    def trim_text(self, text: str) -> str:
        if self._is_after_delimiter:
            stripped_text = text.lstrip()
            leading_whitespace = text[: len(text) - len(stripped_text)]
            text = leading_whitespace.replace("\n", "") + stripped_text
        trimmed_text = text.rstrip()
        if not trimmed_text:
            self._whitespace += text
            return ""
        result = self._whitespace + trimmed_text
        self._whitespace = text[len(trimmed_text) :]
        self._is_after_delimiter = False
        return result

    def flush_whitespace(self) -> str:
        """Return the whitespace that ends the text, unless it is next to a delimiter."""
        return "" if self._is_after_delimiter else self._whitespace


@cache
def _load_reasoning_template(
    reasoning_format: ReasoningFormat, starts_in_reasoning: bool
) -> ResponseTemplate:
    start_pattern = rf"\A\s*{re.escape(reasoning_format.start_delimiter)}"
    end_delimiter = reasoning_format.end_delimiter
    # A field without a start receives all the text outside the other fields.
    if starts_in_reasoning:
        # `close_pattern` discards a start delimiter that the model writes nevertheless.
        return _load_text_template(
            reasoning={"close_pattern": start_pattern}, content={"open": end_delimiter}
        )
    return _load_text_template(
        reasoning={"open_pattern": start_pattern, "close": end_delimiter}, content={}
    )


@cache
def _load_tool_call_template(call_format: ToolCallFormat) -> ResponseTemplate:
    delimiters = {
        "open": call_format.start_delimiter,
        "open_pattern": call_format.start_pattern,
        "close": call_format.end_delimiter,
    }
    call_field = {key: value for key, value in delimiters.items() if value}
    return _load_text_template(tool_call=call_field, content={})


def _load_text_template(**fields: dict[str, str]) -> ResponseTemplate:
    """Return a response template in which every field is unmodified text."""
    text_fields = {
        name: {**delimiters, "content": "text", "content_args": {"strip": False}}
        for name, delimiters in fields.items()
    }
    return load_response_template({"start_anchor_pattern": r"\A", "fields": text_fields})
