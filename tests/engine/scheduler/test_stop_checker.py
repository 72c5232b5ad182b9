"""Where a sample stops, and how its token ids relate to its text."""

import random
from typing import NamedTuple

import numpy as np
import pytest
from transformers import AutoTokenizer

from rollout.engine.scheduler.stop_checker import StopChecker
from tests.utils.assertions import assert_matches, get_responses
from tests.utils.models import (
    BOS,
    EOS,
    PAD,
    edit_json,
    force_token_sequence,
    get_token_ids,
    make_random_prompts,
    make_sparse_logits,
    make_tiny_tokenizer,
    save_checkpoint,
    set_logits,
)
from tests.utils.scheduling import make_request


class Output(NamedTuple):
    token_ids: list[int]
    finish_reason: dict
    text: str | None


def generate_output(engine, prompt, **sampling):
    result = engine.generate(
        input_ids=prompt, sampling_params={"max_new_tokens": 8} | sampling, return_logprob=True
    )
    token_ids = result["output_ids"]
    meta_info = result["meta_info"]
    assert [token_id for _, token_id, _ in meta_info["output_token_logprobs"]] == token_ids
    assert meta_info["completion_tokens"] == len(token_ids)
    return Output(
        token_ids=token_ids, finish_reason=meta_info["finish_reason"], text=result.get("text")
    )


def make_stop_reason(matched):
    return {"type": "stop", "matched": matched}


def make_length_reason(length):
    return {"type": "length", "length": length}


@pytest.mark.parametrize("skip_tokenizer_init", [False, True])
def test_eos_ids_come_from_tokenizer_and_both_configs(
    make_engine, policy, tmp_path, skip_tokenizer_init
):
    save_checkpoint(policy, tmp_path, make_tiny_tokenizer())
    edit_json(tmp_path / "config.json", eos_token_id=2)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[3, 7])
    engine = make_engine(tmp_path, skip_tokenizer_init=skip_tokenizer_init)
    for eos_id in (2, 3, 7, EOS):
        force_token_sequence(engine, [10, 11, eos_id, 12])
        output = generate_output(engine, [eos_id, 10])
        assert output.token_ids == [11, eos_id]
        assert output.finish_reason == make_stop_reason(eos_id)


def test_first_stop_condition_ends_the_sample(device_engine):
    w, x, y, z = get_token_ids(*"wxyz")
    force_token_sequence(device_engine, [9, w, x, EOS, y, z])
    for sampling, expected in [
        ({}, ([w, x, EOS], make_stop_reason(EOS), "wx")),
        ({"max_new_tokens": 3}, ([w, x, EOS], make_stop_reason(EOS), "wx")),
        ({"max_new_tokens": 2}, ([w, x], make_length_reason(2), "wx")),
        ({"max_new_tokens": 0}, ([], make_length_reason(0), "")),
        ({"stop_token_ids": [y, x]}, ([w, x], make_stop_reason(x), "w")),
        ({"stop_token_ids": [w], "no_stop_trim": True}, ([w], make_stop_reason(w), "w")),
        ({"stop": "y"}, ([w, x, EOS], make_stop_reason(EOS), "wx")),
    ]:
        assert generate_output(device_engine, [9], **sampling) == expected


def test_ignore_eos_disables_every_stop_token_id(engine):
    token_ids = [EOS, *get_token_ids(*"yz")]
    force_token_sequence(engine, [9, *token_ids])
    sampling = {"ignore_eos": True, "stop_token_ids": get_token_ids("y"), "max_new_tokens": 3}
    assert generate_output(engine, [9], **sampling) == (token_ids, make_length_reason(3), "yz")
    assert generate_output(engine, [9], skip_special_tokens=False, **sampling).text == "</s>yz"


def test_min_new_tokens_delays_stop_token_ids_and_stop_strings(device_engine):
    engine = device_engine
    x, y = get_token_ids(*"xy")
    set_logits(engine, make_sparse_logits({EOS: 2, y: 1, x: 0}))
    sampling = {"temperature": 0, "min_new_tokens": 3}
    assert generate_output(engine, [9], **sampling).token_ids == [y, y, y, EOS]
    assert generate_output(engine, [9], stop_token_ids=[y], **sampling).token_ids == [x, x, x, EOS]
    output = generate_output(engine, [9], stop="y", **sampling)
    assert output == ([y, y, y], make_stop_reason("y"), "yy")
    output = generate_output(engine, [9], max_new_tokens=3, **sampling)
    assert output == ([y, y, y], make_length_reason(3), "yyy")


def test_max_new_tokens_is_clamped_to_context_length(make_engine, policy):
    engine = make_engine(context_length=32)
    batch = engine.rollout(make_random_prompts(30, 32, 31), max_new_tokens=100, ignore_eos=True)
    assert batch.response_mask.sum(1).tolist() == [2, 0, 1]
    assert batch.finish_reasons == ["length"] * 3
    output = generate_output(engine, [1, 2], max_new_tokens=None, ignore_eos=True)
    assert output.finish_reason == make_length_reason(30)
    output = generate_output(engine, [1] * 30, max_new_tokens=1 << 40, min_new_tokens=1 << 39)
    assert output.finish_reason == make_length_reason(2)
    with pytest.raises(ValueError, match=r"33 tokens.*32"):
        engine.rollout(make_random_prompts(33))
    assert_matches(engine, policy, make_random_prompts(*range(27, 32)))


def test_small_kv_cache_reduces_context_length(make_engine, policy):
    engine = make_engine(max_total_tokens=64)
    assert engine.context_length == 64
    assert_matches(engine, policy, make_random_prompts(40, 63), n=2, max_new_tokens=100)


def test_stop_string_cuts_the_text_and_keeps_whole_tokens(device_engine):
    engine = device_engine
    prompt = get_token_ids("w")
    token_ids = get_token_ids("x", "ab", "cd", "<0xC3>", "<0xA9>", "y", "z")  # xabcdéyz
    force_token_sequence(engine, prompt + token_ids)
    for stop, matched, length, text in [
        ("a", "a", 2, "x"),
        ("bc", "bc", 3, "xa"),
        ("xabcd", "xabcd", 3, ""),
        ("é", "é", 5, "xabcd"),
        (["z", "déy"], "déy", 6, "xabc"),
    ]:
        expected = (token_ids[:length], make_stop_reason(matched), text)
        assert generate_output(engine, prompt, stop=stop) == expected
        assert generate_output(engine, prompt, stop=stop, no_stop_trim=True).text == text + matched
    output = generate_output(engine, prompt, stop="bc", max_new_tokens=3)
    assert output.finish_reason == make_stop_reason("bc")
    # A stop string does not match text in the prompt.
    assert generate_output(engine, prompt, stop=["w", "wx"]).finish_reason == make_length_reason(8)


def test_stop_strings_apply_only_to_their_own_request(device_engine):
    force_token_sequence(device_engine, get_token_ids(*"qrstuvw"))
    sampling_params = [{"stop": "t"}, {}, {"stop": "r"}, {"stop": "uv"}]
    batch = device_engine.rollout([get_token_ids("q")] * 4, sampling_params, n=20, max_new_tokens=7)
    assert batch.texts == [text for text in ("rs", "rstuvww", "", "rst") for _ in range(20)]
    assert batch.response_mask.sum(1)[::20].tolist() == [3, 7, 1, 5]


def test_token_ids_are_never_retokenized(engine, policy):
    force_token_sequence(engine, get_token_ids("x", "a", "b"))
    first_turn = engine.rollout(get_token_ids("x"), max_new_tokens=2)
    assert get_responses(first_turn) == [get_token_ids("a", "b")]
    assert first_turn.texts == ["ab"]
    engine.update_weights_from_tensor(policy.state_dict())
    history = get_token_ids("x") + get_responses(first_turn)[0]
    second_turn = assert_matches(engine, policy, [history])
    assert second_turn.prompt_ids.tolist() == [get_token_ids("x", "a", "b")]


def test_texts_and_chats_get_exactly_one_bos_token(engine, policy):
    batch = assert_matches(engine, policy, ["xab", [{"role": "user", "content": "hi"}]])
    chat_ids = [BOS, *get_token_ids(*"user:hi"), EOS, *get_token_ids(*"assistant:")]
    padded_text_ids = [PAD] * (len(chat_ids) - 3) + [BOS, *get_token_ids("x", "ab")]
    assert batch.prompt_ids.tolist() == [padded_text_ids, chat_ids]


def test_token_that_completes_a_stop_string_is_a_candidate():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rng = random.Random(0)
    checker = StopChecker(tokenizer, len(tokenizer))
    text = "Well... <answer>42</answer>\n\n  naïve 日本語 😀 user:<|im_end|> aaaa (a|b)* done"
    token_ids = np.array(tokenizer.encode(text), np.int32)
    for _ in range(150):
        start = rng.randrange(len(text))
        stop = text[start : start + rng.randint(1, 9)]
        request = make_request([1], len(token_ids), stop=(stop,))
        output_length, _ = checker.find_stop(request, token_ids, 0)
        assert token_ids[output_length - 1] in checker.find_candidate_token_ids(stop)
    assert len(checker.find_candidate_token_ids("</answer>")) < len(tokenizer) / 100
