"""The request body of /v1/responses, and its translation to a chat completion request."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from rollout.chat import Message
from rollout.server.openai_protocol import (
    ChatCompletionRequest,
    NonNegativeInt,
    OpenAIRequest,
    convert_content,
    join_text_parts,
)
from rollout.server.request_body import RequestBody

FUNCTION_FIELDS = ("name", "description", "parameters")


class ReasoningOptions(RequestBody):
    effort: str | None = None
    summary: str | None = None  # no effect: the reasoning is returned in full


class TextOptions(RequestBody):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesRequest(OpenAIRequest, kw_only=True):
    """The body of /v1/responses."""

    ACCEPTED_IF_FALSE: ClassVar = OpenAIRequest.ACCEPTED_IF_FALSE | {"background"}

    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: NonNegativeInt | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    # Only the values that describe what the server does are accepted for these.
    n: Literal[1] = 1
    top_logprobs: Literal[0] = 0
    text: TextOptions | None = None
    truncation: Literal["disabled"] = "disabled"
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.previous_response_id is not None or self.conversation is not None:
            raise ValueError(
                "`previous_response_id` and `conversation` are not supported, because responses "
                "are not stored: send the earlier items in `input`"
            )

    def make_chat_request(self) -> ChatCompletionRequest:
        fields = msgspec.structs.asdict(self)
        if self.text is not None and self.text.format is not None:
            fields["response_format"] = self.text.format
        return ChatCompletionRequest(
            **{name: fields[name] for name in OpenAIRequest.__struct_fields__},
            messages=self._make_messages(),
            max_completion_tokens=self.max_output_tokens,
            tools=[_convert_tool(tool, index) for index, tool in enumerate(self.tools)],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            include_reasoning=self.include_reasoning,
            separate_reasoning=True,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _make_messages(self) -> list[Message]:
        messages: list[Message] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for index, item in enumerate(self.input):
            _append_item(messages, item, f"input[{index}]")
        if not messages:
            raise ValueError("`input` contains no message")
        return messages


def _convert_tool(tool: dict[str, Any], index: int) -> dict[str, Any]:
    if tool.get("type") != "function" or not isinstance(tool.get("name"), str):
        raise ValueError(
            f'tools[{index}] must have the `type` "function" and a `name`, '
            f"got type {tool.get('type')!r}"
        )
    function = {name: tool[name] for name in FUNCTION_FIELDS if tool.get(name) is not None}
    return {"type": "function", "function": function}


def _append_item(messages: list[Message], item: dict[str, Any], path: str) -> None:
    """Add an input item. The items of one assistant turn become a single message."""
    item_type = item.get("type") or "message"
    if item_type == "message":
        role = _get_string(item, "role", path)
        content = convert_content(role, item.get("content"), f"{path}.content") or ""
        if role == "assistant":
            message = _get_assistant_message(messages)
            if message["content"] and "tool_calls" not in message:
                messages.append({"role": role, "content": content})
            else:
                message["content"] += content
        else:
            messages.append({"role": role, "content": content})
    elif item_type == "reasoning":
        parts = item.get("content") or item.get("summary")
        reasoning = join_text_parts(parts, f"{path}.content")
        if reasoning:
            messages.append({"role": "assistant", "content": "", "reasoning": reasoning})
    elif item_type == "function_call":
        function = {name: _get_string(item, name, path) for name in ("name", "arguments")}
        call = {"id": _get_string(item, "call_id", path), "type": "function", "function": function}
        _get_assistant_message(messages).setdefault("tool_calls", []).append(call)
    elif item_type == "function_call_output":
        call_id = _get_string(item, "call_id", path)
        output = join_text_parts(item.get("output"), f"{path}.output")
        messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
    else:
        raise ValueError(f"{path}.type {item_type!r} is not supported")


def _get_assistant_message(messages: list[Message]) -> Message:
    """Return the last message if it is the assistant's. Otherwise, append an empty one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _get_string(item: dict[str, Any], name: str, path: str) -> str:
    value = item.get(name)
    if not isinstance(value, str):
        raise ValueError(f"{path}.{name} must be a string")
    return value
