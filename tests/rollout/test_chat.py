"""The form in which a chat reaches its template, and the options of `Engine.tokenize`."""

import asyncio
import copy
import json

import numpy as np
import pyarrow
import pytest

from tests.utils.assertions import remove_padding
from tests.utils.models import BOS, get_token_ids

USER_MESSAGE = {"role": "user", "content": "hi"}


@pytest.fixture
def json_engine(engine):
    """An engine whose chat template writes the messages as JSON."""
    engine.tokenizer.chat_template = "{{ messages | tojson }}"
    return engine


def get_template_input(engine, chat, **options):
    return json.loads(engine.tokenizer.decode(engine.tokenize(chat, **options)))


def make_tool_chat(arguments):
    tool_call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [USER_MESSAGE, {"role": "assistant", "content": "", "tool_calls": [tool_call]}]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"x": 3, "y": null}', {"x": 3, "y": None}),
        ("", {}),
        ('{"x": ', '{"x": '),
        ({"x": [1, None], "y": None}, {"x": [1, None]}),
    ],
)
def test_tool_call_arguments_become_objects(json_engine, arguments, expected):
    chat = make_tool_chat(arguments)
    original_chat = copy.deepcopy(chat)
    assert get_template_input(json_engine, chat) == make_tool_chat(expected)
    assert chat == original_chat


def test_null_arguments_are_kept_on_request(json_engine):
    chat = make_tool_chat({"x": None})
    assert get_template_input(json_engine, chat, keep_null_arguments=True) == chat


def test_null_content_becomes_empty_text(json_engine):
    chat = [{"role": "assistant", "content": None}]
    assert get_template_input(json_engine, chat) == [{"role": "assistant", "content": ""}]


@pytest.mark.parametrize(
    ("known_roles", "expected_role"),
    [(["system", "user"], "system"), (["system", "developer", "user"], "developer")],
)
def test_developer_message_reaches_the_prompt(engine, known_roles, expected_role):
    engine.tokenizer.chat_template = (
        f"{{% for message in messages if message.role in {known_roles} %}}"
        "{{ message.role }}:{{ message.content }};{% endfor %}"
    )
    token_ids = engine.tokenize([{"role": "developer", "content": "Be brief"}, USER_MESSAGE])
    assert engine.tokenizer.decode(token_ids) == f"{expected_role}:Be brief;user:hi;"


@pytest.mark.parametrize("convert", [list, np.array])
def test_nulls_added_by_arrow_do_not_reach_the_template(json_engine, convert):
    chats = [make_tool_chat({"path": {"name": "a"}}), make_tool_chat({"seconds": 5})]
    arrow_chats = pyarrow.array(chats).to_pylist()
    assert arrow_chats != chats
    batch = json_engine.rollout(convert(arrow_chats), max_new_tokens=0)
    prompts = remove_padding(batch.prompt_ids, batch.prompt_mask)
    assert [json.loads(json_engine.tokenizer.decode(prompt)) for prompt in prompts] == chats


def test_tokenize_honors_add_special_tokens_and_add_generation_prompt(engine):
    assert engine.tokenize("hi") == [BOS, *get_token_ids(*"hi")]
    assert engine.tokenize("hi", add_special_tokens=False) == get_token_ids(*"hi")
    chat_ids = engine.tokenize([USER_MESSAGE])
    assert engine.tokenize([USER_MESSAGE], add_special_tokens=True) == [BOS, *chat_ids]
    without_generation_prompt = engine.tokenize([USER_MESSAGE], {"add_generation_prompt": False})
    assert without_generation_prompt + get_token_ids(*"assistant:") == chat_ids


@pytest.fixture
def tool_engine(engine):
    engine.tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{{ style }}"
        "{{ messages[-1].content }}{% if add_generation_prompt %}>{% endif %}"
    )
    return engine


def get_prompt_texts(engine, batch):
    return engine.tokenizer.batch_decode(remove_padding(batch.prompt_ids, batch.prompt_mask))


def add_one(value: int):
    """Add one.

    Args:
        value: A number.
    """


SEARCH_TOOL = {"type": "function", "function": {"name": "search"}}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"tools": [SEARCH_TOOL, add_one]}, ["search;add_one;hi>"] * 2),
        ({"tools": [None, [SEARCH_TOOL]]}, ["hi>", "search;hi>"]),
        ({"tools": [], "chat_template_kwargs": {"style": "!"}}, ["!hi>"] * 2),
        ({"chat_template_kwargs": [{"style": "!"}, {"style": "?"}]}, ["!hi>", "?hi>"]),
        ({"chat_template_kwargs": {"continue_final_message": True}}, ["hi"] * 2),
    ],
)
def test_tools_and_template_variables_reach_the_template(tool_engine, arguments, expected):
    chats = [[USER_MESSAGE]] * 2
    batches = [
        tool_engine.rollout(chats, max_new_tokens=1, **arguments),
        tool_engine.score(chats, [[1], [2]], **arguments),
        asyncio.run(tool_engine.async_score(chats, [[1], [2]], **arguments)),
    ]
    for batch in batches:
        assert get_prompt_texts(tool_engine, batch) == expected


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ("text", {"tools": [SEARCH_TOOL]}, "need a prompt that is a chat"),
        ([1], {"chat_template_kwargs": {"style": "!"}}, "need a prompt that is a chat"),
        ([USER_MESSAGE], {"tools": [SEARCH_TOOL]}, "template does not use them"),
        ([USER_MESSAGE], {"tools": SEARCH_TOOL}, "tools must be a list"),
        ([USER_MESSAGE], {"tools": [[], []]}, "tools has 2 entries for 1"),
        ([USER_MESSAGE], {"chat_template_kwargs": "x"}, "chat_template_kwargs must be a dict"),
        ([USER_MESSAGE], {"chat_template_kwargs": {"chat_template": "x"}}, "cannot be given"),
        ([USER_MESSAGE], {"tools": [add_one], "chat_template_kwargs": {"tools": []}}, "either"),
    ],
)
def test_unusable_template_variables_are_rejected(engine, prompt, arguments, message):
    with pytest.raises(ValueError, match=message):
        engine.rollout(prompt, **arguments)
    with pytest.raises(ValueError, match=message):
        engine.score(prompt, [1], **arguments)
