"""Parses tool calls whose arguments are XML elements. The tool's schema gives their types."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

UNION_KEYWORDS = ("anyOf", "oneOf", "allOf")
MAX_SCHEMA_NODE_COUNT = 64  # for one parameter; references can form cycles


@dataclass(frozen=True, kw_only=True)
class XmlSyntax:
    """The regexes of one syntax.

    Attributes:
        call_pattern: Matches a whole well-formed call, with the groups `name` and `arguments`.
            transformers would skip a malformed argument, and return a call that lacks it.
        argument_pattern: Matches one argument, with the groups `key` and `value`.
    """

    call_pattern: re.Pattern[str]
    argument_pattern: str


# The possessive quantifiers keep the time for a malformed call linear.
QWEN_SYNTAX = XmlSyntax(
    call_pattern=re.compile(
        r"\s*+<function=(?P<name>[^<>\s]++)>(?P<arguments>(?:"
        r"\s*+<parameter=[^<>\n]++>(?:(?!</parameter>|<parameter=).)*+</parameter>"
        r")*+)\s*+</function>\s*+",
        re.DOTALL,
    ),
    # The template puts one newline on each side of a value. Other whitespace is part of it.
    argument_pattern=r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
)
GLM_SYNTAX = XmlSyntax(
    call_pattern=re.compile(
        r"\s*+(?P<name>[\w.-]++)(?P<arguments>(?:"
        r"\s*+<arg_key>[^<>]++</arg_key>"
        r"\s*+<arg_value>(?:(?!</arg_value>|<arg_key>).)*+</arg_value>"
        r")*+)\s*+",
        re.DOTALL,
    ),
    argument_pattern=r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)


def parse_xml_call(
    syntax: XmlSyntax, body: str, schemas: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Return the name and the arguments. A value that does not fit its type stays a string."""
    # Imported here so that the command line does not wait for transformers to print its help.
    from transformers.utils.chat_parsing import parse_response

    call = syntax.call_pattern.fullmatch(body)
    if call is None:
        raise ValueError("the tool call is not well-formed")
    name = call["name"]
    tool = {"name": name, "parameters": _simplify_schema(schemas.get(name))}
    message = parse_response(
        f"{name}\n{call['arguments']}",
        _load_template(syntax.argument_pattern),
        prefix="",
        tools=[tool],
    )
    return name, message["call"]["function"]["arguments"]


@cache
def _load_template(argument_pattern: str) -> Any:
    """Return the response template for a line with a function's name, and then its arguments."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    call_field = {
        "open_pattern": r"\A(?P<name>[^\n]+)\n",
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument_pattern},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    return load_response_template({"start_anchor_pattern": r"\A", "fields": {"call": call_field}})


def _simplify_schema(schema: Any) -> dict[str, Any]:
    """Give each parameter a list of types, because transformers does not follow `$ref`."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return {}
    return {
        "properties": {
            key: {"type": _collect_types(parameter, schema)}
            for key, parameter in properties.items()
        }
    }


def _collect_types(parameter: Any, root_schema: dict[str, Any]) -> list[Any]:
    """Return the types that `parameter` allows, through its unions and local references."""
    types: list[Any] = []
    pending_nodes = [parameter]
    for _ in range(MAX_SCHEMA_NODE_COUNT):
        if not pending_nodes:
            break
        node = pending_nodes.pop(0)
        if not isinstance(node, dict):
            continue
        declared_type = node.get("type", [])
        types += declared_type if isinstance(declared_type, list) else [declared_type]
        if node.get("nullable"):
            types.append("null")
        if isinstance(node.get("$ref"), str):
            pending_nodes.append(_resolve_reference(node["$ref"], root_schema))
        for keyword in UNION_KEYWORDS:
            if isinstance(node.get(keyword), list):
                pending_nodes += node[keyword][:MAX_SCHEMA_NODE_COUNT]
    return types


def _resolve_reference(reference: str, root_schema: dict[str, Any]) -> Any:
    """Return the target of a reference such as `#/$defs/Point`, or None if there is none."""
    document, *keys = reference.split("/")
    node: Any = root_schema if document == "#" else None
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node
