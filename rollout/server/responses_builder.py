"""Conversion of the engine's cumulative results to the objects and events of /v1/responses."""

import time
import uuid
from bisect import bisect_left
from itertools import accumulate, count
from typing import Any

from rollout.engine.detokenizer import TokenBytesCache
from rollout.server.openai_chat import PreparedChat
from rollout.server.openai_choices import check_sample_error, parse_new_text
from rollout.server.parsing.reply_parser import (
    ParsingOptions,
    ReplyParser,
    TextDelta,
    TextKind,
    ToolCall,
)
from rollout.server.response_body import GenerateResult
from rollout.server.responses_protocol import ResponsesRequest

# The status of the response for each type of finish reason.
STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}
TEXT_EVENT_PREFIXES = {"reasoning": "response.reasoning_text", "content": "response.output_text"}

Event = dict[str, Any]


class ResponseBuilder:
    """Builds the events of one response. The last event contains the whole response.

    An object is never modified after it is put in an event.
    """

    def __init__(
        self,
        *,
        request: ResponsesRequest,
        chat: PreparedChat,
        model_name: str,
        token_bytes: TokenBytesCache,
    ) -> None:
        self.response_id = request.rid or f"resp_{uuid.uuid4().hex}"
        self._request = request
        self._prompt_ids = chat.prompt_ids
        self._model_name = model_name
        self._token_bytes = token_bytes
        self._created_at = int(time.time())
        self._parsing_options = chat.parsing_options or ParsingOptions(tool_schemas={})
        self._parser = ReplyParser(self._parsing_options)
        self._parsed_character_count = 0
        self._sequence_numbers = count()
        self._events: list[Event] = []
        self._finished_items: list[dict[str, Any]] = []
        # The reasoning or message item that is receiving text.
        self._open_kind: TextKind | None = None
        self._open_item_id = ""
        self._open_texts: list[str] = []

    def build_initial_events(self) -> list[Event]:
        self._events = []
        for event_type in ("response.created", "response.in_progress"):
            self._add_event(event_type, response=self._format_response("in_progress"))
        return self._events

    def build_events(self, result: GenerateResult) -> list[Event]:
        """Return the events for the part of `result` that no earlier event contained."""
        finish_reason = result["meta_info"]["finish_reason"]
        check_sample_error(finish_reason, index=0)
        self._events = []
        new_text = result["text"][self._parsed_character_count :]
        self._parsed_character_count = len(result["text"])
        for delta in parse_new_text(self._parser, new_text, finish_reason, self._token_bytes):
            if isinstance(delta, ToolCall):
                self._add_call(delta)
            else:
                self._add_text(delta)
        if finish_reason is not None:
            self._finish_response(result, STATUSES[finish_reason["type"]])
        return self._events

    def _add_text(self, delta: TextDelta) -> None:
        if delta.kind != self._open_kind:
            self._close_text_item("completed")
            self._open_text_item(delta.kind)
        self._open_texts.append(delta.text)
        self._add_text_event(delta.kind, "delta", delta=delta.text)

    def _open_text_item(self, kind: TextKind) -> None:
        self._open_kind = kind
        self._open_item_id = f"{'rs' if kind == 'reasoning' else 'msg'}_{uuid.uuid4().hex}"
        self._open_texts = []
        item = _format_text_item(kind, self._open_item_id, "in_progress", parts=[])
        self._add_item_event("response.output_item.added", item=item)
        self._add_part_event("response.content_part.added", part=_format_part(kind, ""))

    def _close_text_item(self, status: str) -> None:
        kind = self._open_kind
        if kind is None:
            return
        text = "".join(self._open_texts)
        part = _format_part(kind, text)
        self._add_text_event(kind, "done", text=text)
        self._add_part_event("response.content_part.done", part=part)
        self._finish_item(_format_text_item(kind, self._open_item_id, status, parts=[part]))
        self._open_kind = None

    def _add_call(self, call: ToolCall) -> None:
        self._close_text_item("completed")
        item_id = f"fc_{uuid.uuid4().hex}"
        item = {"id": item_id, "type": "function_call", "call_id": call.call_id, "name": call.name}
        self._add_item_event(
            "response.output_item.added", item=item | {"arguments": "", "status": "in_progress"}
        )
        self._add_item_event(
            "response.function_call_arguments.delta", item_id=item_id, delta=call.arguments
        )
        self._add_item_event(
            "response.function_call_arguments.done",
            item_id=item_id,
            name=call.name,
            arguments=call.arguments,
        )
        self._finish_item(item | {"arguments": call.arguments, "status": "completed"})

    def _finish_item(self, item: dict[str, Any]) -> None:
        self._add_item_event("response.output_item.done", item=item)
        self._finished_items.append(item)

    def _finish_response(self, result: GenerateResult, status: str) -> None:
        is_completed = status == "completed"
        if is_completed and self._open_kind != "content" and self._parser.call_count == 0:
            # Agents expect a message or a call, even from an empty reply.
            self._close_text_item("completed")
            self._open_text_item("content")
        self._close_text_item("completed" if is_completed else "incomplete")
        response = self._format_response(status)
        response["usage"] = self._compute_usage(result)
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._request.return_token_ids:
            response["prompt_token_ids"] = self._prompt_ids
            response["token_ids"] = result["output_ids"]
        event_type = "response.completed" if is_completed else "response.incomplete"
        self._add_event(event_type, response=response)

    def _format_response(self, status: str) -> dict[str, Any]:
        request = self._request
        return {
            "id": self.response_id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._finished_items),
            "usage": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata or {},
            "parallel_tool_calls": request.parallel_tool_calls,
            "store": False,
            "temperature": request.temperature,
            "tool_choice": request.tool_choice,
            "tools": request.tools,
            "top_p": request.top_p,
        }

    def _compute_usage(self, result: GenerateResult) -> dict[str, Any]:
        meta_info = result["meta_info"]
        reasoning_token_count = self._count_reasoning_tokens(result["output_ids"])
        return {
            "input_tokens": meta_info["prompt_tokens"],
            "input_tokens_details": {
                "cached_tokens": meta_info["cached_tokens"],
                "cache_write_tokens": 0,
            },
            "output_tokens": meta_info["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": reasoning_token_count},
            "total_tokens": meta_info["prompt_tokens"] + meta_info["completion_tokens"],
        }

    def _count_reasoning_tokens(self, token_ids: list[int]) -> int:
        """Count the tokens up to and including the delimiter that ends the reasoning."""
        reasoning_format = self._parsing_options.reasoning_format
        if reasoning_format is None or not self._parser.has_reasoning:
            return 0
        tokens = self._token_bytes.get_bytes_list(token_ids, skip_special_tokens=False)
        delimiter = reasoning_format.end_delimiter.encode()
        delimiter_offset = b"".join(tokens).find(delimiter)
        if delimiter_offset < 0:
            return len(token_ids)
        end_offsets = list(accumulate(map(len, tokens)))
        return bisect_left(end_offsets, delimiter_offset + len(delimiter)) + 1

    def _add_text_event(self, kind: TextKind, suffix: str, **fields: Any) -> None:
        if kind == "content":
            fields["logprobs"] = []
        self._add_part_event(f"{TEXT_EVENT_PREFIXES[kind]}.{suffix}", **fields)

    def _add_part_event(self, event_type: str, **fields: Any) -> None:
        self._add_item_event(event_type, item_id=self._open_item_id, content_index=0, **fields)

    def _add_item_event(self, event_type: str, **fields: Any) -> None:
        self._add_event(event_type, output_index=len(self._finished_items), **fields)

    def _add_event(self, event_type: str, **fields: Any) -> None:
        sequence_number = next(self._sequence_numbers)
        self._events.append({"type": event_type, "sequence_number": sequence_number, **fields})


def _format_part(kind: TextKind, text: str) -> dict[str, Any]:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


def _format_text_item(
    kind: TextKind, item_id: str, status: str, parts: list[dict[str, Any]]
) -> dict[str, Any]:
    item = {"id": item_id, "status": status, "content": parts}
    if kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}
