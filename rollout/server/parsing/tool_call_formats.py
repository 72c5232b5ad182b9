"""The syntaxes in which models write tool calls."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from rollout.server.parsing.xml_arguments import GLM_SYNTAX, QWEN_SYNTAX, XmlSyntax, parse_xml_call

LLAMA_PYTHON_TAG = "<|python_tag|>"
LLAMA_CALL_SEPARATOR = re.compile(r"\s*;?\s*")
MISTRAL_NAMED_CALL = re.compile(
    r"\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(?P<arguments>\s*\{.*)", re.DOTALL
)

ToolSchemas = Mapping[str, Any]  # the JSON schema of each function's parameters, by its name


class FunctionCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """How a model delimits and writes tool calls.

    Attributes:
        start_pattern: A zero-width regex for the start of a call, if `start_delimiter` is empty.
        end_delimiter: If empty, a call ends at the next `start_delimiter` or with the reply.
        inner_delimiters: Delimiters within a call, which may be special tokens.
        parse_body: Parses the text between the delimiters. Raises ValueError if it is malformed.
        call_templates: The texts of a forced call, with the fields `{name}` and `{arguments}`.
        argument_style: xgrammar's name for the syntax of a forced call's arguments.
        call_separator: The text between forced calls.
    """

    start_delimiter: str = ""
    start_pattern: str = ""
    end_delimiter: str = ""
    inner_delimiters: tuple[str, ...] = ()
    parse_body: Callable[[str, ToolSchemas], list[FunctionCall]]
    call_templates: tuple[str, ...]
    argument_style: str = "json"
    call_separator: str = "\n"
    call_id_prefix: str = "call_"
    call_id_digit_count: int = 24

    def generate_call_id(self) -> str:
        return self.call_id_prefix + secrets.token_hex(16)[: self.call_id_digit_count]


def _make_call(name: Any, arguments: Any) -> FunctionCall:
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("a tool call needs a string as `name` and an object as `arguments`")
    # Python's parser accepts NaN and lone surrogates, which a response cannot contain.
    encoded_arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + encoded_arguments).encode()
    return FunctionCall(name=name, arguments=encoded_arguments)


def _convert_json_call(value: Any, requires_arguments: bool = False) -> FunctionCall:
    if not isinstance(value, dict):
        raise ValueError("a tool call must be a JSON object")
    has_only_name = value.keys() == {"name"}
    default_arguments: Any = {} if has_only_name and not requires_arguments else None
    arguments = value.get("arguments", value.get("parameters", default_arguments))
    return _make_call(value.get("name"), arguments)


def _parse_hermes_body(body: str, _: ToolSchemas) -> list[FunctionCall]:
    return [_convert_json_call(json.loads(body))]


def _parse_llama_body(body: str, _: ToolSchemas) -> list[FunctionCall]:
    """Parse JSON objects that are separated by semicolons or whitespace."""
    body = body.strip().removeprefix(LLAMA_PYTHON_TAG).lstrip()
    decoder = json.JSONDecoder()
    calls: list[FunctionCall] = []
    index = 0
    while not calls or index < len(body):
        value, index = decoder.raw_decode(body, index)
        # Without delimiters, only the arguments distinguish a call from an answer in JSON.
        calls.append(_convert_json_call(value, requires_arguments=True))
        separator = LLAMA_CALL_SEPARATOR.match(body, index)
        assert separator is not None
        index = separator.end()
    return calls


def _parse_mistral_body(body: str, _: ToolSchemas) -> list[FunctionCall]:
    """Parse `name[ARGS]{...}`, or the JSON array of calls that older models write."""
    named_call = MISTRAL_NAMED_CALL.fullmatch(body)
    if named_call:
        return [_make_call(named_call["name"], json.loads(named_call["arguments"]))]
    values = json.loads(body)
    if not isinstance(values, list) or not values:
        raise ValueError("expected a non-empty JSON array of tool calls")
    return [_convert_json_call(value) for value in values]


def _parse_xml_body(syntax: XmlSyntax, body: str, schemas: ToolSchemas) -> list[FunctionCall]:
    name, arguments = parse_xml_call(syntax, body, schemas)
    return [_make_call(name, arguments)]


HERMES = ToolCallFormat(
    start_delimiter="<tool_call>",
    end_delimiter="</tool_call>",
    parse_body=_parse_hermes_body,
    call_templates=('<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>',),
)
QWEN_XML = ToolCallFormat(
    start_delimiter="<tool_call>",
    end_delimiter="</tool_call>",
    parse_body=partial(_parse_xml_body, QWEN_SYNTAX),
    call_templates=("<tool_call>\n<function={name}>\n{arguments}\n</function>\n</tool_call>",),
    argument_style="qwen_xml",
)
GLM = ToolCallFormat(
    start_delimiter="<tool_call>",
    end_delimiter="</tool_call>",
    inner_delimiters=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    parse_body=partial(_parse_xml_body, GLM_SYNTAX),
    call_templates=("<tool_call>{name}{arguments}</tool_call>",),
    argument_style="glm_xml",
)
LLAMA = ToolCallFormat(
    start_pattern=rf"\A(?=\s*(?:\{{|{re.escape(LLAMA_PYTHON_TAG)}))",
    parse_body=_parse_llama_body,
    call_templates=('{"name": "{name}", "parameters": {arguments}}',),
    call_separator="; ",
)
MISTRAL = ToolCallFormat(
    start_delimiter="[TOOL_CALLS]",
    inner_delimiters=("[CALL_ID]", "[ARGS]"),
    parse_body=_parse_mistral_body,
    call_templates=(
        "[TOOL_CALLS]{name}[ARGS]{arguments}",
        '[TOOL_CALLS][{"name": "{name}", "arguments": {arguments}}]',
    ),
    call_separator="",
    # Mistral's templates reject any id but nine alphanumeric characters.
    call_id_prefix="",
    call_id_digit_count=9,
)

# The values of --tool-call-parser. Except for "smollm3", they are vLLM's or SGLang's names.
TOOL_CALL_FORMATS = {
    "glm45": GLM,
    "glm47": GLM,
    "hermes": HERMES,
    "llama3": LLAMA,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "mistral": MISTRAL,
    "qwen25": HERMES,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
    "smollm3": HERMES,
}
# A chat template has the format of the first of these substrings that it contains.
TEMPLATE_MARKERS = {
    "<arg_key>": GLM,
    "<parameter=": QWEN_XML,
    "[TOOL_CALLS]": MISTRAL,
    "<tool_call>": HERMES,
    "<|start_header_id|>": LLAMA,
}


def detect_tool_call_format(chat_template: str) -> ToolCallFormat:
    """Return the format in which `chat_template` writes tool calls. The default is Hermes."""
    for marker, tool_call_format in TEMPLATE_MARKERS.items():
        if marker in chat_template:
            return tool_call_format
    return HERMES
