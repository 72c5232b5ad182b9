"""/v1/responses, called through the official client."""

import json

import openai
import pytest

from tests.utils.models import LM_HEAD, make_tiny_model, make_tiny_tokenizer, save_checkpoint
from tests.utils.tool_calling import (
    ADD_FUNCTION,
    CALL_TOKENS,
    FINAL_PROMPT,
    start_openai_client,
)

TOOLS = [{"type": "function", **ADD_FUNCTION}]

with_and_without_stream = pytest.mark.parametrize("stream", [False, True])


def create_response(client, stream=False, **fields):
    """Return the response. Of a stream, also check that its events add up to that response."""
    fields = {"model": "tiny", "input": "Hi", "extra_body": {"return_token_ids": True}} | fields
    if not stream:
        return client.responses.create(**fields)
    events = list(client.responses.create(**fields, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        item_events = [event for event in events[2:-1] if event.output_index == index]
        assert item_events[0].item.id == item.id
        assert item_events[-1].item == item
        deltas = [event.delta for event in item_events if event.type.endswith(".delta")]
        is_call = item.type == "function_call"
        assert "".join(deltas) == (item.arguments if is_call else item.content[0].text)
    return response


@with_and_without_stream
def test_tool_loop_ends_with_answer(tool_client, tool_engine, stream):
    response = create_response(tool_client, stream, tools=TOOLS)
    reasoning, _, *calls = response.output
    assert reasoning.content[0].text == "Use add."
    assert response.output_text == "Adding."
    assert response.usage.output_tokens == len(CALL_TOKENS) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == 3

    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, *response.output]
    for call in calls:
        output = str(sum(json.loads(call.arguments).values()))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    response = create_response(tool_client, stream, input=items, tools=TOOLS)
    assert tool_engine.tokenizer.decode(response.prompt_token_ids) == FINAL_PROMPT
    assert response.status == "completed"
    assert [item.type for item in response.output] == ["message"]
    assert response.output_text == "3 and 7."


def test_stream_helper_accumulates_response(tool_client):
    with tool_client.responses.stream(model="tiny", input="Hi", tools=TOOLS) as stream:
        response = stream.get_final_response()
    item_types = [item.type for item in response.output]
    assert item_types == ["reasoning", "message", "function_call", "function_call"]


@with_and_without_stream
def test_cut_off_call_is_incomplete_text_with_sampled_ids(tool_client, tool_engine, stream):
    response = create_response(tool_client, stream, tools=TOOLS, max_output_tokens=6)
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.output_text == "".join(CALL_TOKENS[3:6]).lstrip()
    assert response.token_ids == tool_engine.tokenizer.convert_tokens_to_ids(CALL_TOKENS[:6])


def test_instructions_become_system_message(tool_client, tool_engine):
    response = create_response(tool_client, instructions="Be brief.", store=True, include=[])
    assert tool_engine.tokenizer.decode(response.prompt_token_ids) == "system:Be brief.;user:Hi;?"
    assert [item.type for item in response.output] == ["reasoning", "message"]


@with_and_without_stream
def test_empty_reply_has_message(tool_client, stream):
    response = create_response(tool_client, stream, extra_body={"stop": "<think>"})
    assert [item.type for item in response.output] == ["message"]
    assert response.output_text == ""


def test_failed_sample_is_an_error(make_engine, tmp_path):
    model = make_tiny_model()
    model.get_parameter(LM_HEAD)[1] = float("nan")
    engine = make_engine(save_checkpoint(model, tmp_path, make_tiny_tokenizer()))
    with start_openai_client(engine) as client:
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="sample 0 failed"):
                create_response(client, stream)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"previous_response_id": "resp_a"}, "previous_response_id"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"text": {"format": {"type": "xml"}}}, "response_format"),
        ({"truncation": "auto"}, "truncation"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"type": "function_call", "name": "f"}]}, r"input\[0\].arguments"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, r"input\[0\]"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input"),
        ({"input": "a" * 600, "stream": True}, "context length"),
    ],
)
def test_unsupported_request_error_names_cause(tool_client, fields, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message):
        create_response(tool_client, **fields)
