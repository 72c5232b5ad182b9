"""Parsing of replies in every format. Each reply is parsed whole and in chunks of several sizes."""

import json

import pytest

from rollout.server.parsing.reasoning_formats import REASONING_FORMATS, detect_reasoning_format
from rollout.server.parsing.reply_parser import ParsingOptions, ReplyParser, ToolCall
from rollout.server.parsing.tool_call_formats import TOOL_CALL_FORMATS, detect_tool_call_format

SCHEMA = {
    "$defs": {"Point": {"type": "object"}, "Cycle": {"$ref": "#/$defs/Cycle"}},
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "point": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]},
        "cycle": {"$ref": "#/$defs/Cycle"},
        "invalid": {"anyOf": 5, "type": {}},
    },
}
HERMES_CALL = '<tool_call>\n{"name": "f", "arguments": {"count": 1}}\n</tool_call>'
FIRST_CALL = ("f", {"count": 1})
SECOND_CALL = ("g", {})


def parse_reply(text, tool_format="hermes", reasoning_format="qwen3", stop_text="", **options):
    """Return the reasoning, the content and the calls, which must not depend on the chunk size."""
    parsing_options = ParsingOptions(
        tool_call_format=TOOL_CALL_FORMATS.get(tool_format),
        reasoning_format=REASONING_FORMATS.get(reasoning_format),
        tool_schemas={"f": SCHEMA},
        **options,
    )
    results = []
    for chunk_size in (len(text) + 1, 1, 2, 7):
        parser = ReplyParser(parsing_options)
        deltas = []
        for start in range(0, len(text) + 1, chunk_size):
            end = start + chunk_size
            deltas += parser.parse_text(text[start:end], end > len(text), stop_text)
        texts = {"reasoning": "", "content": ""}
        calls = []
        for delta in deltas:
            if isinstance(delta, ToolCall):
                calls.append((delta.name, json.loads(delta.arguments)))
            else:
                texts[delta.kind] += delta.text
        results.append((texts["reasoning"], texts["content"], calls))
    assert results == [results[0]] * len(results)
    return results[0]


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", HERMES_CALL + '\n<tool_call>{"name": "g"}</tool_call>\n'),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=count>\n1\n</parameter>\n</function>\n"
            "</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
        ),
        (
            "glm45",
            "\n<tool_call>f\n<arg_key>count</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
            "<tool_call>g</tool_call>",
        ),
        ("llama3_json", '{"name": "f", "parameters": {"count": 1}}; {"name":"g","arguments":{}}'),
        (
            "llama3_json",
            ' <|python_tag|>{"name": "f", "parameters": {"count": 1}}{"name":"g","parameters":{}}',
        ),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"count": 1}}, {"name": "g"}]'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"count": 1}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}'),
    ],
)
def test_parallel_calls_are_parsed(tool_format, text):
    assert parse_reply(text, tool_format) == ("", "", [FIRST_CALL, SECOND_CALL])
    assert parse_reply(text, tool_format, allows_parallel_calls=False) == ("", "", [FIRST_CALL])


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", "  plain <tool text \n"),
        ("hermes", "a <think>b</think> c"),
        ("hermes", "<thi"),
        ("hermes", "a\n<tool_call>"),
        ("hermes", HERMES_CALL[:-1]),
        ("hermes", HERMES_CALL.removesuffix("</tool_call>")),
        ("hermes", "<tool_call></tool_call>"),
        ("hermes", 'a <tool_call>{"name": "f", "arguments": {]}</tool_call> b'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "count": 1}</tool_call>'),
        ("hermes", '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"count": NaN}}</tool_call>'),
        ("hermes", r'<tool_call>{"name": "f", "arguments": {"text": "\ud800"}}</tool_call>'),
        pytest.param("hermes", f"<tool_call>{'[' * 2000}</tool_call>", id="deep-nesting"),
        ("qwen3_xml", "<tool_call><function=f><parameter=count>1</function></tool_call>"),
        (
            "qwen3_xml",
            "<tool_call><function=f><parameter=text>a<parameter=count>1</parameter></function>"
            "</tool_call>",
        ),
        ("glm47", "<tool_call>f<arg_key>count</arg_key></tool_call>"),
        ("glm47", "<tool_call>f"),
        ("llama3_json", '{"name": "Ada"}'),
        ("llama3_json", '{"name": "f", "parameters": {"count"'),
        ("llama3_json", 'Write {"name": "f", "parameters": {}}'),
        ("mistral", 'a[TOOL_CALLS]f[ARGS]{"count'),
        ("mistral", "[TOOL_CALLS][]"),
    ],
)
def test_text_without_valid_call_is_unmodified_content(tool_format, text):
    assert parse_reply(text, tool_format) == ("", text, [])


def test_malformed_call_does_not_affect_other_calls():
    malformed = "<tool_call>{</tool_call>"
    text = f"a\n{malformed}\n{HERMES_CALL}\nb\n{HERMES_CALL}\n<tool_call>{{"
    assert parse_reply(text) == ("", f"a\n{malformed}\nb\n<tool_call>{{", [FIRST_CALL] * 2)


def test_end_delimiter_as_stop_string_completes_call():
    text = HERMES_CALL.removesuffix("</tool_call>")
    assert parse_reply(text, stop_text="</tool_call>") == ("", "", [FIRST_CALL])


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("text", "12", "12"),
        ("text", "  if a < b:\n    c\n", "  if a < b:\n    c\n"),
        ("text", "", ""),
        ("count", "many", "many"),
        ("point", '{"x": 1}', {"x": 1}),
        ("point", "null", None),
        ("cycle", "1", "1"),
        ("invalid", "1", "1"),
        ("undeclared", "1", "1"),
    ],
)
def test_xml_argument_has_type_of_its_schema(key, value, expected):
    bodies = {
        "qwen3_xml": f"<function=f><parameter={key}>\n{value}\n</parameter></function>",
        "glm47": f"f<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    }
    for tool_format, body in bodies.items():
        _, _, calls = parse_reply(f"<tool_call>{body}</tool_call>", tool_format)
        assert calls == [("f", {key: expected})]


@pytest.mark.parametrize(
    ("text", "starts_in_reasoning", "expected"),
    [
        ("\n<think>\na\n\nb\n</think>\n\nc\n", False, ("a\n\nb", "c\n", [])),
        ("<think>\n\n</think>\n\nc", False, ("", "c", [])),
        ("<think>a</thi", False, ("a</thi", "", [])),
        ("<think>a</think><think>b</think>", False, ("a", "<think>b</think>", [])),
        (f"<think>{HERMES_CALL}</think>\n{HERMES_CALL}", False, (HERMES_CALL, "", [FIRST_CALL])),
        ("a <think></think>\n\nb</think>", True, ("a <think>", "b</think>", [])),
        ("<think>\na</think>b", True, ("a", "b", [])),
        ("</think>\nb", True, ("", "b", [])),
        ("a", True, ("a", "", [])),
    ],
)
def test_reasoning_is_separated(text, starts_in_reasoning, expected):
    assert parse_reply(text, starts_in_reasoning=starts_in_reasoning) == expected


def test_call_without_delimiters_can_follow_reasoning():
    text = '[THINK]a[/THINK]\n{"name": "g", "parameters": {}}'
    assert parse_reply(text, "llama3_json", "mistral") == ("a", "", [SECOND_CALL])


def test_content_is_returned_before_reply_ends():
    for tool_call_format in TOOL_CALL_FORMATS.values():
        options = ParsingOptions(
            reasoning_format=REASONING_FORMATS["qwen3"],
            tool_call_format=tool_call_format,
            tool_schemas={},
        )
        assert ReplyParser(options).parse_text("Hi", is_final=False) == [("content", "Hi")]


@pytest.mark.parametrize(
    ("template", "tool_format", "reasoning_format"),
    [
        ("{{ messages }}", "hermes", None),
        ("<think></think><tool_call>", "hermes", "qwen3"),
        ("<tool_call><function=f><parameter=a>", "qwen3_xml", None),
        ("<think><tool_call>f<arg_key>", "glm45", "glm45"),
        ("<|start_header_id|>ipython", "llama3_json", None),
        ("<|start_header_id|><tool_call>", "hermes", None),
        ("[THINK][TOOL_CALLS]", "mistral", "mistral"),
    ],
)
def test_formats_are_detected_from_template(template, tool_format, reasoning_format):
    assert detect_tool_call_format(template) == TOOL_CALL_FORMATS[tool_format]
    assert detect_reasoning_format(template) == REASONING_FORMATS.get(reasoning_format)
