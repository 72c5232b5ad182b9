"""Tool calls and reasoning in chat completions, called through the official client."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.utils.models import EOS
from tests.utils.tool_calling import (
    ADD_FUNCTION,
    CALL_TOKENS,
    FINAL_PROMPT,
    start_openai_client,
)

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": ADD_FUNCTION}]
CALLS_TEXT = "".join(CALL_TOKENS[3:]).lstrip()

with_and_without_stream = pytest.mark.parametrize("stream", [False, True])


def create_chat(client, messages=CHAT, stream=False, extensions=None, **fields):
    """Return the completion. A stream is accumulated by the client's own helper."""
    extra_body = {"return_token_ids": True} | (extensions or {})
    response = client.chat.completions.create(
        model="tiny", messages=messages, stream=stream, extra_body=extra_body, **fields
    )
    if not stream:
        return response
    state = ChatCompletionStreamState()
    for chunk in response:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@with_and_without_stream
def test_tool_loop_ends_with_answer(tool_client, tool_engine, stream):
    (choice,) = create_chat(tool_client, stream=stream, tools=TOOLS).choices
    message = choice.message
    assert choice.finish_reason == "tool_calls"
    assert message.reasoning == message.reasoning_content == "Use add."
    assert message.content == "Adding."
    assert len({call.id for call in message.tool_calls}) == 2

    messages = [*CHAT, message]
    for call in message.tool_calls:
        assert call.function.name == "add"
        total = sum(json.loads(call.function.arguments).values())
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
    response = create_chat(tool_client, messages, stream, tools=TOOLS)
    assert tool_engine.tokenizer.decode(response.prompt_token_ids) == FINAL_PROMPT
    (choice,) = response.choices
    assert choice.finish_reason == "stop"
    assert choice.message.content == "3 and 7."
    assert choice.message.tool_calls is None


@with_and_without_stream
def test_each_sample_has_its_own_calls(tool_client, stream):
    response = create_chat(tool_client, stream=stream, tools=TOOLS, n=3, parallel_tool_calls=False)
    assert [len(choice.message.tool_calls) for choice in response.choices] == [1, 1, 1]


def test_cut_off_call_is_content_with_sampled_ids(tool_client, tool_engine):
    fields = {"model": "tiny", "messages": CHAT, "tools": TOOLS, "max_tokens": 6}
    fields["extra_body"] = {"return_token_ids": True}
    (choice,) = tool_client.chat.completions.create(**fields).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls is None
    assert choice.message.content == "".join(CALL_TOKENS[3:6]).lstrip()
    assert choice.token_ids == tool_engine.tokenizer.convert_tokens_to_ids(CALL_TOKENS[:6])

    chunks = tool_client.chat.completions.create(**fields, stream=True)
    deltas = [chunk.choices[0] for chunk in chunks]
    assert "".join(delta.delta.content or "" for delta in deltas) == choice.message.content
    assert [token_id for delta in deltas for token_id in delta.token_ids] == choice.token_ids


def test_logprobs_cover_every_sampled_token(tool_client):
    (choice,) = create_chat(tool_client, tools=TOOLS, logprobs=True).choices
    assert [token.token for token in choice.logprobs.content] == [*CALL_TOKENS, "</s>"]
    assert choice.token_ids[-1] == EOS


def test_stop_at_end_delimiter_returns_call(tool_client, tool_engine):
    stop_token_id = tool_engine.tokenizer.convert_tokens_to_ids("</tool_call>")
    for stop_fields in ({"stop": "</tool_call>"}, {"stop_token_ids": [stop_token_id]}):
        (choice,) = create_chat(tool_client, tools=TOOLS, extensions=stop_fields).choices
        assert len(choice.message.tool_calls) == 1


@pytest.mark.parametrize("fields", [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
def test_reply_is_not_parsed_without_callable_tools(tool_client, fields):
    (choice,) = create_chat(tool_client, **fields).choices
    assert choice.message.to_dict() == {"role": "assistant", "content": "".join(CALL_TOKENS)}


def test_reasoning_can_be_requested_or_excluded(tool_client):
    (choice,) = create_chat(tool_client, extensions={"separate_reasoning": True}).choices
    assert choice.message.reasoning == "Use add."
    (choice,) = create_chat(tool_client, extensions={"include_reasoning": False}).choices
    assert choice.message.to_dict() == {"role": "assistant", "content": CALLS_TEXT}


def test_delimiter_in_user_message_does_not_start_reasoning(tool_client):
    messages = [*CHAT, {"role": "tool", "content": "<think>"}]
    (choice,) = create_chat(tool_client, messages, tools=TOOLS).choices
    assert choice.message.content == "3 and 7."


def test_continued_message_can_be_in_reasoning(tool_client):
    messages = [*CHAT, {"role": "assistant", "content": "<think>Well!"}]
    extensions = {"continue_final_message": True}
    (choice,) = create_chat(tool_client, messages, extensions=extensions, tools=TOOLS).choices
    assert choice.message.reasoning == "3 and 7."


@pytest.mark.parametrize(
    ("chat_template", "reasoning_parser", "expected_reasoning", "expected_content"),
    [
        ("?", "qwen3", "Use add.", CALLS_TEXT),
        ("<think>", "qwen3", "Use add.", CALLS_TEXT),
        ("!", "deepseek_r1", "3 and 7.", ""),
    ],
)
def test_reasoning_parser_applies_without_tools(
    scripted_engine, chat_template, reasoning_parser, expected_reasoning, expected_content
):
    with start_openai_client(
        scripted_engine, chat_template, reasoning_parser=reasoning_parser
    ) as client:
        (choice,) = create_chat(client).choices
    assert choice.message.reasoning == expected_reasoning
    assert choice.message.content == expected_content


def test_tool_call_parser_reads_special_tokens(scripted_engine):
    with start_openai_client(scripted_engine, "#", tool_call_parser="mistral") as client:
        (choice,) = create_chat(client, tools=TOOLS).choices
        (unparsed_choice,) = create_chat(client).choices
    (call,) = choice.message.tool_calls
    assert call.function.to_dict() == {"name": "sum", "arguments": '{"c": 5}'}
    assert len(call.id) == 9
    assert choice.message.content is None
    assert unparsed_choice.message.content == 'sum{"c": 5}'


def test_earlier_calls_become_content_if_template_ignores_them(scripted_engine):
    template = "{% for m in messages %}{{ m.content }};{% endfor %}!"
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a":null}'}}
    messages = [{"role": "assistant", "content": "So", "tool_calls": [call]}]
    with start_openai_client(scripted_engine, template) as client:
        response = create_chat(client, messages, tools=TOOLS)
        with pytest.raises(openai.BadRequestError, match=r"messages\[0\].tool_calls"):
            create_chat(client, [{"role": "assistant", "tool_calls": [1]}], tools=TOOLS)
    assert scripted_engine.tokenizer.decode(response.prompt_token_ids) == (
        'So\n<tool_call>\n{"name": "f", "arguments": {"a": null}}\n</tool_call>;!'
    )


def test_harmless_fields_do_not_change_reply(tool_client):
    extensions = {
        "parallel_tool_calls": True,
        "priority": 3,
        "session_id": "a",
        "request_id": "b",
        "prompt_cache_key": "c",
        "service_tier": "auto",
        "store": True,
        "modalities": ["text"],
        "length_penalty": 1.0,
        "bad_words": [],
        "spaces_between_special_tokens": True,
        "routed_experts_start_len": 0,
    }
    response = create_chat(tool_client, extensions=extensions)
    assert response.choices == create_chat(tool_client).choices


@pytest.mark.parametrize(
    ("extensions", "expected_message"),
    [
        ({"tools": TOOLS, "tool_choice": "any"}, "`tool_choice`"),
        ({"tools": [{"type": "custom"}]}, r"tools\[0\]"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "context length"),
        ({"messages": [{"role": "user", "content": "a" * 200_000}]}, "context length"),
    ],
)
def test_unsupported_request_error_names_cause(tool_client, extensions, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message):
        create_chat(tool_client, extensions=extensions)
