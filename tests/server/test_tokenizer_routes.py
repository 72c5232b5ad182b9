"""/tokenize and /detokenize."""

import pytest

from tests.utils.http_server import SERVED_MODEL_NAME, post_json


@pytest.mark.parametrize("add_special_tokens", [False, True])
@pytest.mark.parametrize("text", ["", "ab c"])
def test_text_is_converted_as_by_the_tokenizer(http, served_engine, text, add_special_tokens):
    tokenizer = served_engine.tokenizer
    token_ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    fields = {"add_special_tokens": add_special_tokens, "return_token_strs": True}
    assert post_json(http, "/tokenize", model=SERVED_MODEL_NAME, prompt=text, **fields) == {
        "count": len(token_ids),
        "max_model_len": served_engine.context_length,
        "tokens": token_ids,
        "token_strs": tokenizer.convert_ids_to_tokens(token_ids),
    }
    response = post_json(http, "/detokenize", model=SERVED_MODEL_NAME, tokens=token_ids)
    assert response == {"prompt": tokenizer.decode(token_ids)}


@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}])
def test_chat_has_the_prompt_ids_of_a_chat_completion(http, fields):
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "ab"}]}], **fields}
    completion = post_json(
        http, "/v1/chat/completions", max_tokens=1, return_token_ids=True, **body
    )
    expected = completion["choices"][0]["prompt_token_ids"]
    assert post_json(http, "/tokenize", **body)["tokens"] == expected


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("/tokenize", {}, "prompt or messages"),
        ("/tokenize", {"prompt": "a", "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"prompt": "a" * 20_000}, "context length"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [1 << 40]}, "outside the vocabulary"),
        ("/detokenize", {"tokens": [1] * 20_000}, "context length"),
    ],
)
def test_invalid_request_is_rejected_by_name(http, path, body, expected_message):
    response = http.post(path, json=body)
    assert response.status_code == 400
    assert expected_message in response.json()["error"]["message"]


def test_rendered_chat_samples_the_tokens_of_the_chat_completion(http):
    body = {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 4, "seed": 3, "top_k": 9}
    completion = post_json(http, "/v1/chat/completions", return_token_ids=True, **body)
    rendered = post_json(http, "/v1/chat/completions/render", **body)
    assert rendered["token_ids"] == completion["prompt_token_ids"]
    (choice,) = post_json(http, "/inference/v1/generate", **rendered)["choices"]
    assert choice["token_ids"] == completion["choices"][0]["token_ids"]


@pytest.mark.parametrize("has_eos", [False, True])
def test_required_prefix_replaces_the_earlier_turns(http, served_engine, monkeypatch, has_eos):
    tokenizer = served_engine.tokenizer
    template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    eos_ids = [tokenizer.eos_token_id]
    turn = {"prompt_token_ids": [5, 6], "generation_token_ids": [7, *eos_ids] if has_eos else [7]}
    prefix_ids = turn["prompt_token_ids"] + turn["generation_token_ids"]
    expected = [5, 6, 7, *eos_ids, *tokenizer.encode("c", add_special_tokens=False), *eos_ids]
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    body = {"messages": messages, "required_prefix_token_ids": prefix_ids}
    assert post_json(http, "/tokenize", **body)["tokens"] == expected
    response = http.post("/tokenize", json=body | {"messages": messages[:1]})
    assert "needs a complete assistant message" in response.json()["message"]

    messages[1] |= turn
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    assert post_json(http, "/v1/chat/completions", **body)["prompt_token_ids"] == expected
