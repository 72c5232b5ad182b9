"""Converts chats from OpenAI clients and Parquet files to the form that chat templates expect."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout.arguments import convert_to_list

DEVELOPER_ROLE_LITERAL = re.compile(r"""["']developer["']""")
TOOLS_VARIABLE = re.compile(r"\btools\b")

Message = dict[str, Any]


def is_chat_prompt(prompt: Any) -> bool:
    """Whether `prompt` is a list or a NumPy array of messages."""
    if not isinstance(prompt, (list, tuple, np.ndarray)) or len(prompt) == 0:
        return False
    return isinstance(prompt[0], Mapping)


def is_reply_expected(prompt: Any, template_variables: Mapping[str, Any] | None) -> bool:
    """Whether the response to `prompt` starts a new chat message."""
    if template_variables and template_variables.get("continue_final_message"):
        return False
    return is_chat_prompt(prompt)


def normalize_chat(messages: Any, keep_null_arguments: bool) -> list[Message]:
    """Return a copy of `messages` without null fields, and with tool-call arguments as objects.

    Parquet gives every object the fields of all others, as nulls, and templates test whether a
    field is present. Nulls in arguments are kept if the arguments are JSON text, which Parquet
    does not change, or if `keep_null_arguments` is set.
    """
    if not all(isinstance(message, Mapping) and message.get("role") for message in messages):
        raise ValueError("each message of a chat needs a role")
    return [_normalize_message(message, keep_null_arguments) for message in messages]


def map_developer_role(messages: list[Message], chat_template: str) -> list[Message]:
    """Give `developer` messages the role `system`, unless the template handles that role.

    Templates that predate the role drop such a message silently, or raise.
    """
    if DEVELOPER_ROLE_LITERAL.search(chat_template):
        return messages
    return [
        message | {"role": "system"} if message["role"] == "developer" else message
        for message in messages
    ]


def _normalize_message(message: Mapping[str, Any], keep_null_arguments: bool) -> Message:
    normalized: Message = _remove_nulls(message, keep_null_arguments)
    normalized.setdefault("content", "")  # Templates concatenate it, even beside tool calls.
    tool_calls = normalized.get("tool_calls")
    for tool_call in tool_calls if isinstance(tool_calls, list) else []:
        function = tool_call.get("function", tool_call) if isinstance(tool_call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            function["arguments"] = _parse_arguments(function["arguments"])
    return normalized


def _remove_nulls(value: Any, keep_null_arguments: bool) -> Any:
    """Return a deep copy of `value` without its null fields. Nulls in lists are values."""
    value = convert_to_list(value)  # pandas reads Parquet lists as arrays.
    if isinstance(value, list | tuple):
        return [_remove_nulls(item, keep_null_arguments) for item in value]
    if not isinstance(value, Mapping):
        return value
    fields = {}
    for name, item in value.items():
        if item is None:
            continue
        is_kept_whole = keep_null_arguments and name == "arguments"
        fields[name] = item if is_kept_whole else _remove_nulls(item, keep_null_arguments)
    return fields


def _parse_arguments(text: str) -> Any:
    """Return the object in `text`. A policy may write malformed arguments, which stay text."""
    if not text.strip():
        return {}
    try:
        arguments = json.loads(text)
    except json.JSONDecodeError:
        return text
    return arguments if isinstance(arguments, dict) else text
