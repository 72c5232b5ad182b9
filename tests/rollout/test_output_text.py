"""Texts, streams, stop strings and offsets of an engine with a byte-fallback tokenizer."""

import pickle

import pytest

from tests.utils.models import force_token_sequence, save_checkpoint
from tests.utils.stepping import StepLimiter
from tests.utils.tiny_tokenizers import make_byte_fallback_tokenizer

MULTIBYTE_TEXT = "한語\n"
MULTIBYTE_TOKENS = [f"<0x{value:02X}>" for value in MULTIBYTE_TEXT.encode()]
CHAT = [{"role": "user", "content": "Drink?"}]


@pytest.fixture
def engine(make_engine, policy, tmp_path):
    tokenizer = make_byte_fallback_tokenizer(MULTIBYTE_TEXT.encode())
    return make_engine(save_checkpoint(policy, tmp_path, tokenizer))


def force_output(engine, *tokens):
    """Make the model follow ":" with `tokens` and EOS."""
    force_token_sequence(engine, engine.tokenizer.convert_tokens_to_ids([":", *tokens, "</s>"]))


def test_completion_keeps_its_leading_space_and_chat_reply_does_not(engine):
    force_output(engine, "▁green", "▁tea")
    expected = [" green tea", "green tea"]
    batch = engine.rollout(["Drink:", CHAT])
    assert batch.texts == expected
    assert engine.score(batch).texts == expected
    assert [result["text"] for result in engine.generate(["Drink:", CHAT])] == expected
    chat_ids = engine.tokenize(CHAT)
    assert engine.rollout([chat_ids] * 2, is_chat=[False, True]).texts == expected
    *_, last_chunk = engine.generate(input_ids=chat_ids, is_chat=True, stream=True)
    assert last_chunk["text"] == "green tea"


def test_continued_chat_reply_has_no_leading_space(engine):
    force_output(engine, "▁green", "▁tea")
    unfinished = engine.rollout([CHAT] * 2, enough=1).unfinished
    assert engine.rollout([], unfinished=pickle.loads(pickle.dumps(unfinished))).texts == [
        "green tea"
    ]


def test_stop_string_sees_the_same_leading_space_as_the_text(engine):
    force_output(engine, "▁green", "▁tea")
    batch = engine.rollout(["Drink:", CHAT], stop=" ")
    assert batch.texts == ["", "green"]
    assert batch.response_mask.sum(1).tolist() == [1, 2]


def test_stop_string_is_found_after_byte_tokens(engine):
    force_output(engine, *MULTIBYTE_TOKENS, "x")
    result = engine.generate(":", {"stop": "\n"})
    assert result["text"] == "한語"
    assert len(result["output_ids"]) == len(MULTIBYTE_TOKENS)


@pytest.mark.parametrize("stop", [[")", ";"], [";", ")"]])
def test_earliest_of_two_stop_strings_in_one_token_is_matched(engine, stop):
    force_output(engine, "x", ");", "y")
    result = engine.generate(":", {"stop": stop})
    assert result["text"] == "x"
    assert result["meta_info"]["finish_reason"]["matched"] == ")"


def test_stream_text_only_grows_over_byte_tokens(engine):
    force_output(engine, *MULTIBYTE_TOKENS[:5], "x")
    limiter = StepLimiter(engine)
    stream = engine.generate(":", stream=True)
    limiter.allow(1)
    texts = []
    for _ in range(6):
        limiter.allow(1)
        texts.append(next(stream)["text"])
    assert texts == ["", "", "한", "한", "한", "한\ufffdx"]


def test_text_offsets_point_into_the_text(engine):
    force_output(engine, "▁green", *MULTIBYTE_TOKENS[:3], "x", "▁tea")
    result = engine.generate(":", return_text_offsets=True)
    assert result["text"] == " green한x tea"
    assert result["meta_info"]["output_text_offsets"] == [0, 6, 6, 6, 7, 8, 12]
    result = engine.generate(":", {"stop": "x t"}, return_text_offsets=True)
    assert result["text"] == " green한"
    assert result["meta_info"]["output_text_offsets"] == [0, 6, 6, 6, 7, 7]
