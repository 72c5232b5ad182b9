"""Builds the grammar of a chat's reply, as one of xgrammar's structural tags."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from rollout.engine.grammar import GrammarSource
from rollout.engine.request import GRAMMAR_KEYS, parse_sampling_params
from rollout.server.parsing.reply_parser import ParsingOptions

Format = dict[str, Any]  # a node of a structural tag

WHITESPACE: Format = {"type": "regex", "pattern": r"[ \n]{0,4}"}
NO_PARAMETERS_SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}


def constrain_reply(
    sampling_params: Mapping[str, Any], options: ParsingOptions, forced_names: Collection[str]
) -> dict[str, Any]:
    """Return `sampling_params` with a grammar for the whole reply, if any part needs one.

    The reply must call functions of `forced_names`, if there are any. Otherwise the grammar in
    `sampling_params` describes the content, and tool calls may replace that. Reasoning is free.
    """
    source = parse_sampling_params(sampling_params).grammar_source
    if forced_names:
        reply = _build_calls(options, forced_names)
    elif source is None or source.kind == "structural_tag":
        return dict(sampling_params)
    elif options.tool_schemas:
        calls = _build_calls(options, options.tool_schemas)
        reply = {"type": "or", "elements": [_build_content(source), calls]}
    else:
        reply = _build_content(source)
    sequence = {"type": "sequence", "elements": [*_build_reasoning(options), reply]}
    other_params = {key: value for key, value in sampling_params.items() if key not in GRAMMAR_KEYS}
    return other_params | {"structural_tag": {"type": "structural_tag", "format": sequence}}


def _build_reasoning(options: ParsingOptions) -> list[Format]:
    if options.reasoning_format is None:
        return []
    reasoning = {
        "type": "tag",
        "begin": "" if options.starts_in_reasoning else options.reasoning_format.start_delimiter,
        "content": {"type": "any_text"},
        "end": options.reasoning_format.end_delimiter,
    }
    sequence = {"type": "sequence", "elements": [reasoning, WHITESPACE]}
    return [sequence if options.starts_in_reasoning else {"type": "optional", "content": sequence}]


def _build_content(source: GrammarSource) -> Format:
    if source.kind == "regex":
        return {"type": "regex", "pattern": source.text}
    if source.kind == "ebnf":
        return {"type": "grammar", "grammar": source.text}
    try:
        value = json.loads(source.text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"`{source.kind}` is not JSON: {error}") from None
    if source.kind == "choice":
        strings = [{"type": "const_string", "value": text} for text in value]
        return {"type": "or", "elements": strings}
    return {"type": "json_schema", "json_schema": value}


def _build_calls(options: ParsingOptions, names: Collection[str]) -> Format:
    call_format = options.tool_call_format
    assert call_format is not None
    tags = []
    for name in names:
        arguments = {
            "type": "json_schema",
            "json_schema": options.tool_schemas[name] or NO_PARAMETERS_SCHEMA,
            "style": call_format.argument_style,
        }
        for template in call_format.call_templates:
            begin, end = template.split("{arguments}")
            begin = begin.replace("{name}", name)
            tags.append({"type": "tag", "begin": begin, "content": arguments, "end": end})
    return {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": call_format.call_separator,
        "at_least_one": True,
        "stop_after_first": not options.allows_parallel_calls,
    }
