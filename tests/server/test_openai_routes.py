"""The OpenAI-compatible routes, called through the official client."""

import openai
import pytest
import torch
from tokenizers import decoders

from tests.utils.http_server import SERVED_MODEL_NAME, start_http_server
from tests.utils.models import (
    BOS,
    EOS,
    LM_HEAD,
    VOCAB_LIMIT,
    force_token_sequence,
    get_token_ids,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

CHAT = [{"role": "user", "content": "Hi"}]


class OpenAIClient(openai.OpenAI):
    """Always requests token ids. `extensions` are fields that OpenAI's API does not have."""

    def __init__(self, http):
        super().__init__(
            base_url=str(http.base_url.join("/v1")),
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def create_completion(self, prompt, extensions=None, **fields):
        extra_body = {"return_token_ids": True} | (extensions or {})
        return self.completions.create(
            model=SERVED_MODEL_NAME, prompt=prompt, extra_body=extra_body, **fields
        )

    def create_chat_completion(self, messages=CHAT, extensions=None, **fields):
        extra_body = {"return_token_ids": True} | (extensions or {})
        return self.chat.completions.create(
            model=SERVED_MODEL_NAME, messages=messages, extra_body=extra_body, **fields
        )


@pytest.fixture
def client(http):
    with OpenAIClient(http) as openai_client:
        yield openai_client


def test_only_served_model_is_available(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="served model is 'tiny'"):
        client.completions.create(model="other", prompt="a")


def test_completion_usage_counts_each_prompt_once(client, served_engine):
    prompts = ["abc", "de f"]
    response = client.create_completion(prompts, n=3, max_tokens=5, seed=2)
    results = served_engine.generate(prompts, {"n": 3, "max_new_tokens": 5, "sampling_seed": 2})
    assert [(choice.index, choice.text, choice.token_ids) for choice in response.choices] == [
        (index, result["text"], result["output_ids"]) for index, result in enumerate(results)
    ]
    assert response.choices[0].prompt_token_ids == [BOS, *get_token_ids("ab", "c")]
    completion_token_count = sum(len(result["output_ids"]) for result in results)
    assert response.usage.prompt_tokens == 3 + 5
    assert response.usage.completion_tokens == completion_token_count
    assert response.usage.total_tokens == 8 + completion_token_count
    assert response.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_returns_prompt_logprobs(client, policy, max_tokens):
    prompt = get_token_ids("x", "ab", "y")
    (choice,) = client.create_completion(
        prompt, max_tokens=max_tokens, echo=True, logprobs=2, temperature=0
    ).choices
    token_ids = prompt + choice.token_ids
    logprobs = choice.logprobs
    expected = policy(torch.tensor([token_ids])).logits[0, :-1, :VOCAB_LIMIT].log_softmax(1)
    assert choice.text.startswith("xaby")
    assert len(token_ids) == 3 + max_tokens
    assert logprobs.tokens[:3] == ["x", "ab", "y"]
    assert logprobs.text_offset[:3] == [0, 1, 3]
    assert logprobs.token_logprobs[0] is None
    assert logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(
        expected[range(len(expected)), token_ids[1:]], abs=1e-3
    )
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(
        expected.amax(1), abs=1e-3
    )


@pytest.mark.parametrize("stream", [False, True])
def test_text_offsets_point_into_echoed_text(client, served_engine, stream):
    force_token_sequence(served_engine, [*get_token_ids("=", "cd", "<0xC3>", "<0xA9>", "."), EOS])
    response = client.create_completion("éab=", echo=True, logprobs=0, stream=stream)
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    assert "".join(choice.text for choice in choices) == "éab=cdé."
    offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
    # The start and end tokens have no text, and each é is two tokens.
    assert offsets == [0, 0, 0, 1, 3, 4, 6, 6, 7, 8]


def test_chat_returns_message_and_token_bytes(client, served_engine):
    force_token_sequence(served_engine, [*get_token_ids(":", "ab", "<0xC3>", "<0xA9>"), EOS])
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None}]
    (choice,) = client.create_chat_completion(messages, logprobs=True, top_logprobs=2).choices
    assert choice.message.role == "assistant"
    assert choice.message.content == "abé"
    assert choice.finish_reason == "stop"
    assert served_engine.tokenizer.decode(choice.prompt_token_ids) == "<s>user:Hi</s>assistant:"
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens) == "abé</s>".encode()
    for token in tokens:
        assert token.logprob == pytest.approx(0, abs=1e-4)
        assert len(token.top_logprobs) == 2
        assert token.top_logprobs[0].bytes == token.bytes


def test_stream_chunks_add_up_to_full_response(client):
    fields = {"n": 2, "max_completion_tokens": 60, "seed": 1, "logprobs": True}
    fields["extensions"] = {"ignore_eos": True}
    response = client.create_chat_completion(**fields)
    *chunks, usage_chunk = client.create_chat_completion(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    assert usage_chunk.choices == []
    assert usage_chunk.usage.total_tokens == response.usage.total_tokens
    for choice in response.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert len(deltas) > 1
        assert deltas[0].delta.role == "assistant"
        assert "".join(delta.delta.content for delta in deltas) == choice.message.content
        assert [token_id for delta in deltas for token_id in delta.token_ids] == choice.token_ids
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
        logprobs = [token.logprob for delta in deltas for token in delta.logprobs.content]
        assert logprobs == pytest.approx(
            [token.logprob for token in choice.logprobs.content], abs=1e-4
        )


def test_stream_never_shows_stop_string(client, served_engine):
    force_token_sequence(served_engine, get_token_ids(*"0123456789"))
    chunks = list(client.create_completion("0", stop=["3456789"], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "12"
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("max_tokens", "stop", "expected_text"),
    [(5, None, "aéEN"), (2, None, "a\ufffd"), (5, "END", "aéEN"), (6, "END", "aé")],
)
def test_stream_holds_back_partial_character_and_stop_string(
    client, served_engine, max_tokens, stop, expected_text
):
    force_token_sequence(served_engine, get_token_ids("0", "a", "<0xC3>", "<0xA9>", *"END"))
    chunks = client.create_completion("0", max_tokens=max_tokens, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected_text


def test_completion_keeps_leading_space_and_chat_reply_drops_it(make_engine, policy, tmp_path):
    tokenizer = make_tiny_tokenizer()
    # Like a SentencePiece tokenizer, this one drops the space at the start of a text.
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    engine = make_engine(save_checkpoint(policy, tmp_path, tokenizer))
    force_token_sequence(engine, [*get_token_ids(":", " ", "x"), EOS])
    with start_http_server(engine) as http, OpenAIClient(http) as client:
        assert client.create_completion("a:").choices[0].text == " x"
        assert client.create_completion("a:", echo=True).choices[0].text == "a: x"
        assert client.create_chat_completion().choices[0].message.content == "x"
        messages = [*CHAT, {"role": "assistant", "content": "a:"}]
        response = client.create_chat_completion(messages, {"continue_final_message": True})
        assert response.choices[0].message.content == " x"


@pytest.mark.parametrize(
    ("extensions", "expected_prompt"),
    [
        ({"add_generation_prompt": False}, "<s>user:Hi</s>"),
        ({"add_special_tokens": True}, "<s><s>user:Hi</s>assistant:"),
        ({"add_special_tokens": False, "store": False}, "<s>user:Hi</s>assistant:"),
    ],
)
def test_chat_applies_tokenization_fields(client, served_engine, extensions, expected_prompt):
    (choice,) = client.create_chat_completion(extensions=extensions, max_tokens=1).choices
    assert served_engine.tokenizer.decode(choice.prompt_token_ids) == expected_prompt


def test_completion_without_special_tokens_has_one_start_token(client):
    (choice,) = client.create_completion("<s>x", {"add_special_tokens": False}).choices
    assert choice.prompt_token_ids == [BOS, *get_token_ids("x")]


def test_developer_message_and_tool_call_reach_template(make_engine, policy, tmp_path):
    tokenizer = make_tiny_tokenizer()
    # Like Qwen's template, this one skips roles that it does not know.
    tokenizer.chat_template = (
        "{% for m in messages if m.role in ['system', 'assistant'] %}[{{ m.role }}]{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.arguments.left }}{% endfor %}"
        "{% endfor %}"
    )
    tool_call = {"type": "function", "function": {"name": "add", "arguments": '{"left": 3}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
    ]
    engine = make_engine(save_checkpoint(policy, tmp_path, tokenizer))
    with start_http_server(engine) as http, OpenAIClient(http) as client:
        (choice,) = client.create_chat_completion(messages, max_tokens=1).choices
    assert tokenizer.decode(choice.prompt_token_ids) == "[system]Be brief.[assistant]3"


def test_prefix_cache_is_shared_only_within_cache_salt(client):
    (prompt,) = make_random_prompts(40)
    usages = [client.create_completion(prompt, {"cache_salt": salt}).usage for salt in "aba"]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, 32]


def test_failed_sample_is_an_error_and_not_a_short_response(make_engine, tmp_path):
    model = make_tiny_model()
    model.get_parameter(LM_HEAD)[1] = float("nan")
    engine = make_engine(save_checkpoint(model, tmp_path, make_tiny_tokenizer()))
    with start_http_server(engine) as http, OpenAIClient(http) as client:
        with pytest.raises(openai.InternalServerError, match="sample 0 failed"):
            client.create_completion("a")
        with pytest.raises(openai.APIError, match="sample 0 failed"):
            list(client.create_completion("a", stream=True))


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            r"messages\[0\].content",
        ),
        ({"messages": [{"role": "user", "content": "a" * 600}], "stream": True}, "tokens"),
        ({"temperature": -1}, "temperature"),
        ({"n": 0}, "`n`"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"extensions": {"chat_template_kwargs": {"chat_template": "a"}}}, "chat_template"),
        ({"extensions": {"do_sample": False}}, "do_sample"),
        ({"extensions": {"enable_thinking": False}}, "enable_thinking"),
    ],
)
def test_invalid_request_error_names_cause(client, fields, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message):
        client.create_chat_completion(**fields)
