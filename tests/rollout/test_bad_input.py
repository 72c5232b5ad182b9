"""An invalid call raises a ValueError that names the argument and the cause, with no effect."""

import math

import pytest
import torch

from tests.utils.assertions import assert_matches, get_responses
from tests.utils.models import NORM, VOCAB_LIMIT, VOCAB_SIZE, save_checkpoint

PROMPT = list(range(40))


@pytest.fixture
def assert_rejected(make_engine):
    """Checks that a call raises, and that the engine then behaves as if it had not been made."""

    def check_call(call, message):
        engine = make_engine()
        with pytest.raises(ValueError, match=message):
            call(engine)
        batch = engine.rollout(PROMPT, max_new_tokens=4)
        expected = make_engine().rollout(PROMPT, max_new_tokens=4)
        assert get_responses(batch) == get_responses(expected)
        assert batch.report.cached_tokens == 0
        assert batch.weight_version == "0"

    return check_call


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("temperature", -1, ">= 0"),
        ("temperature", math.nan, ">= 0"),
        ("temperature", math.inf, "<="),
        ("temperature", "hot", "str"),
        ("top_p", 0, "> 0"),
        ("top_p", 1.5, "<= 1"),
        ("top_k", -2, ">= -1"),
        ("top_k", 2.5, "float"),
        ("min_p", 1.5, "<= 1"),
        ("repetition_penalty", 0, ">= 1e-06"),
        ("presence_penalty", 3, "<= 2"),
        ("frequency_penalty", math.nan, ">= -2"),
        ("n", 0, ">= 1"),
        ("n", 10**9, "<="),
        ("max_new_tokens", -1, ">= 0"),
        ("min_new_tokens", 129, "max_new_tokens"),
        ("logit_bias", {VOCAB_LIMIT: 1}, "vocabulary"),
        ("logit_bias", {-1: 1}, ">= 0"),
        ("logit_bias", {1: math.nan}, "number"),
        ("logit_bias", {1: math.inf}, "below"),
        ("logit_bias", {"the": 1}, "int"),
        ("stop", "", "length"),
        ("stop", [1], "str"),
        ("stop_token_ids", [None], "null"),
        ("stop_token_ids", [VOCAB_SIZE], "vocabulary"),
        ("stop_token_ids", list(range(70)), "more than"),
        ("ignore_eos", "yes", "bool"),
        ("sampling_seed", 0.5, "float"),
        ("sampling_seed", object(), "int"),
        ("temprature", 1, "unknown"),
        ("stop_regex", "a", "unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_sampling_key_is_named(assert_rejected, key, value, cause):
    assert_rejected(
        lambda engine: engine.rollout([PROMPT, PROMPT], [{}, {key: value}]),
        rf"(?=.*\b{key}\b)(?=.*{cause})",
    )


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "0 tokens"),
        ([1] * 513, "513 tokens"),
        ("x" * 1_000_000, "characters"),
        ([1, -1], "-1 is outside"),
        ([VOCAB_SIZE], f"{VOCAB_SIZE} is outside"),
        ([1 << 40], f"{1 << 40} is outside"),
        ([1.5], "integers"),
        ([1, None], "integers"),
        ([[1, 2]], "integers"),
        (torch.ones(2), "integers"),
        (None, "NoneType"),
        (b"bytes", "bytes"),
        ("\ud800", "surrogate"),
        ([{"content": "hi"}], "role"),
        ([{"role": "user", "content": 5}], "template"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_invalid_prompt_is_named_by_its_index(assert_rejected, prompt, cause):
    assert_rejected(lambda engine: engine.rollout([PROMPT, prompt]), rf"prompts\[1\].*{cause}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": None}, "prompt or input_ids"),
        ({"prompt": "text"}, "prompt or input_ids"),
        ({"input_ids": 5}, "input_ids.*int"),
        ({"input_ids": [PROMPT, [-3]]}, r"input_ids\[1\].*-3"),
        ({"sampling_params": [{}]}, "sampling_params has 1 entries for 2"),
        ({"sampling_params": "greedy"}, "sampling.*dict"),
        ({"sampling_params": {"n": 1 << 20}}, "n ask for"),
        ({"rid": ["one"]}, "rid has 1"),
        ({"return_logprob": [True]}, "return_logprob has 1"),
        ({"top_logprobs_num": -1}, "top_logprobs_num"),
        ({"logprob_start_len": 41}, "logprob_start_len.*40"),
        ({"logprob_start_len": -2}, "logprob_start_len"),
        ({"token_ids_logprob": [VOCAB_LIMIT]}, "token_ids_logprob.*vocabulary"),
        ({"input_ids": [1, VOCAB_LIMIT], "logprob_start_len": 0}, "prompt to score.*vocabulary"),
        ({"cache_salt": 5}, "cache_salt must be a string"),
        ({"cache_salt": ["one"]}, "cache_salt has 1"),
        ({"is_chat": "yes"}, "is_chat must be a bool"),
        ({"image_data": "cat.png"}, "image_data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_argument_of_generate_is_named(assert_rejected, arguments, message):
    arguments = {"input_ids": [PROMPT, PROMPT], "return_logprob": True} | arguments
    assert_rejected(lambda engine: engine.generate(**arguments), message)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.rollout(None), "prompts.*NoneType"),
        (lambda engine: engine.rollout(b"text"), "prompts.*bytes"),
        (lambda engine: engine.rollout(PROMPT, logprobs="all"), "(?=.*logprobs)(?=.*all)"),
        (lambda engine: engine.release_memory_occupation(["weights", "kv"]), "tags.*'kv'"),
        (lambda engine: engine.resume_memory_occupation(["kv"]), "tags.*'kv'"),
        (lambda engine: engine.get_weights_by_name("nothing"), "no weight named 'nothing'"),
        (lambda engine: engine.get_weights_by_name(NORM, "all"), "truncate_size"),
        (lambda engine: engine.update_weights_from_tensor(None), "named_tensors"),
        (
            lambda engine: engine.update_weights_from_tensor([], load_format="zip"),
            "load_format 'zip'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_argument_of_other_calls_is_named(assert_rejected, call, message):
    assert_rejected(call, message)


def test_engine_without_tokenizer_accepts_only_token_ids(make_engine, policy, tmp_path):
    engine = make_engine(save_checkpoint(policy, tmp_path))
    with pytest.raises(ValueError, match="text or chat prompt needs a tokenizer"):
        engine.rollout("text")
    with pytest.raises(ValueError, match="stop needs a tokenizer"):
        engine.rollout([1], stop="x")
    with pytest.raises(ValueError, match="return_text_offsets needs a tokenizer"):
        engine.generate(input_ids=[1], return_text_offsets=True)
    batch = assert_matches(engine, policy)
    with pytest.raises(RuntimeError, match="tokenizer"):
        batch.texts  # noqa: B018
