"""Grammars under OpenAI's, vLLM's and SGLang's names, and forced tool calls."""

import json
import math

import openai
import pytest

from rollout import Engine
from tests.utils.http_server import start_http_server
from tests.utils.models import SMALL_ENGINE_OPTIONS, get_token_ids
from tests.utils.tool_calling import CHAT_TEMPLATE, load_scripted_replies, start_openai_client

CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "enum": [1, 2]}},
    "required": ["a"],
}
FUNCTIONS = [{"name": "add", "parameters": SCHEMA}, {"name": "stop"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
EXPECTED_ARGUMENTS = {"add": [{"a": 1}, {"a": 2}], "stop": [{}]}
# A random model would otherwise write whitespace until its limit.
NO_WHITESPACE_BIAS = {str(token_id): -20 for token_id in get_token_ids(" ", "\n")}
SAMPLING = {"model": "tiny", "seed": 0, "logit_bias": NO_WHITESPACE_BIAS}


@pytest.fixture(scope="module")
def grammar_engine(tool_checkpoint):
    with Engine(tool_checkpoint, **SMALL_ENGINE_OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(grammar_engine):
    with start_openai_client(grammar_engine) as client:
        yield client


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": False}},
        {"structured_outputs": {"choice": ['{"a": 1}']}},
        {"structured_outputs": {"grammar": r'root ::= "{\"a\": 2}"'}},
        {"regex": r'\{"a": [12]\}'},
    ],
)
def test_completions_and_chats_follow_the_grammar(client, fields):
    completion = client.completions.create(prompt="a", extra_body=fields, **SAMPLING)
    chat = client.chat.completions.create(messages=CHAT, extra_body=fields, **SAMPLING)
    for text in (completion.choices[0].text, chat.choices[0].message.content):
        assert json.loads(text) in EXPECTED_ARGUMENTS["add"]


def test_grammar_applies_after_the_reasoning(client, grammar_engine, policy):
    fields = {"separate_reasoning": True, "regex": "yes"}
    load_scripted_replies(grammar_engine)
    try:
        response = client.chat.completions.create(model="tiny", messages=CHAT, extra_body=fields)
    finally:
        grammar_engine.update_weights_from_tensor(policy)
    message = response.choices[0].message
    assert (message.reasoning, message.content) == ("Use add.", "yes")


@pytest.mark.parametrize("parser", ["hermes", "qwen3_xml", "glm45", "llama3", "mistral"])
def test_forced_tool_calls_are_parsed(grammar_engine, parser):
    request = {"messages": CHAT, "tools": TOOLS, "extra_body": {"separate_reasoning": False}}
    with start_openai_client(grammar_engine, tool_call_parser=parser) as client:
        required = client.chat.completions.create(
            tool_choice="required", parallel_tool_calls=False, n=2, **request, **SAMPLING
        )
        named = client.chat.completions.create(tool_choice=TOOLS[0], **request, **SAMPLING)
    assert named.choices[0].message.tool_calls[0].function.name == "add"
    for choice in [*required.choices, *named.choices]:
        (call,) = choice.message.tool_calls
        assert json.loads(call.function.arguments) in EXPECTED_ARGUMENTS[call.function.name]


def test_responses_route_takes_a_text_format_and_a_named_function(grammar_engine):
    request = {"model": "tiny", "input": "Hi", "extra_body": SAMPLING}
    text = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    tool_choice = {"type": "function", "name": "stop"}
    # A random model would never end its reasoning.
    template = CHAT_TEMPLATE.replace("think>", "")
    with start_openai_client(grammar_engine, template) as client:
        text_response = client.responses.create(text=text, **request)
        call_response = client.responses.create(tools=tools, tool_choice=tool_choice, **request)
    assert json.loads(text_response.output_text) in EXPECTED_ARGUMENTS["add"]
    assert [item.name for item in call_response.output] == ["stop"]


def test_vllm_generate_route_returns_masked_logprobs(grammar_engine):
    params = {"structured_outputs": {"choice": ["x", "y"]}, "logprobs": 2}
    with start_http_server(grammar_engine) as http:
        body = {"token_ids": [1], "sampling_params": params}
        (choice,) = http.post("/inference/v1/generate", json=body).json()["choices"]
    candidates = choice["logprobs"]["content"][0]["top_logprobs"]
    assert sorted(entry["token_id"] for entry in candidates) == get_token_ids("x", "y")
    assert sum(math.exp(entry["logprob"]) for entry in candidates) == pytest.approx(1)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"regex": "(a"}, "parenthesis is not closed"),
        ({"regex": "(a", "stream": True}, "parenthesis is not closed"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "json_schema": "{}"}, "repeats"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
    ],
)
def test_invalid_grammar_error_names_cause(client, fields, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message):
        client.chat.completions.create(model="tiny", messages=CHAT, extra_body=fields)
