"""Seeded property tests of the detokenizer, and of the stop strings and streams built on it."""

import random
from dataclasses import replace

import numpy as np
import pytest

from rollout.engine.detokenizer import IncrementalDetokenizer, TokenBytesCache
from rollout.engine.request import Sample
from rollout.engine.scheduler.stop_checker import StopChecker
from rollout.sample_output import OutputText
from tests.utils.scheduling import make_request
from tests.utils.tiny_tokenizers import (
    SAMPLE_TEXT,
    SPECIAL_TOKENS,
    make_byte_fallback_tokenizer,
    make_byte_level_tokenizer,
    make_metaspace_tokenizer,
)

TRIAL_COUNT = 300
TOKENIZER_FACTORIES = {
    "byte_level": make_byte_level_tokenizer,
    "byte_fallback": make_byte_fallback_tokenizer,
    "metaspace": make_metaspace_tokenizer,
}


@pytest.fixture(scope="module", params=TOKENIZER_FACTORIES)
def tokenizer(request):
    return TOKENIZER_FACTORIES[request.param]()


def sample_valid_ids(tokenizer, rng):
    """Return ids whose bytes are valid UTF-8, with some special tokens between characters."""
    token_ids = []
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(SAMPLE_TEXT))
        text = SAMPLE_TEXT[start : start + rng.randint(1, 12)]
        token_ids += tokenizer.encode(text, add_special_tokens=False)
        token_ids += rng.choices(range(len(SPECIAL_TOKENS)), k=rng.randint(0, 1))
    return token_ids


def sample_invalid_ids(tokenizer, rng):
    """Return valid ids in which a few are replaced, which breaks characters."""
    token_ids = sample_valid_ids(tokenizer, rng)
    for _ in range(3):
        token_ids[rng.randrange(len(token_ids))] = rng.randrange(len(tokenizer))
    return token_ids


def decode_whole(token_bytes, token_ids, prompt_ids=(), is_final=True, **options):
    detokenizer = IncrementalDetokenizer(token_bytes, prompt_ids, **options)
    return detokenizer.decode_tokens(token_ids, is_final)


def sample_chunk_ends(length, rng):
    return [end for end in range(1, length) if rng.random() < 0.5] + [length]


@pytest.mark.parametrize("skip_special_tokens", [False, True])
def test_prompt_and_continuation_match_tokenizer_decode(tokenizer, skip_special_tokens):
    rng = random.Random(0)
    token_bytes = TokenBytesCache(tokenizer)
    options = {"skip_special_tokens": skip_special_tokens}
    for _ in range(TRIAL_COUNT):
        token_ids = sample_valid_ids(tokenizer, rng)
        prompt_length = rng.randrange(len(token_ids))
        prompt_ids = token_ids[:prompt_length]
        prompt_text = decode_whole(token_bytes, prompt_ids, is_final=False, **options)
        output_text = decode_whole(token_bytes, token_ids[prompt_length:], prompt_ids, **options)
        assert prompt_text + output_text == tokenizer.decode(token_ids, **options)


def test_invalid_bytes_of_byte_level_tokenizer_match_tokenizer_decode():
    rng = random.Random(1)
    tokenizer = make_byte_level_tokenizer()
    token_bytes = TokenBytesCache(tokenizer)
    for _ in range(TRIAL_COUNT):
        token_ids = sample_invalid_ids(tokenizer, rng)
        expected = tokenizer.decode(token_ids, skip_special_tokens=True)
        assert decode_whole(token_bytes, token_ids) == expected


def test_text_and_offsets_do_not_depend_on_chunking(tokenizer):
    rng = random.Random(2)
    token_bytes = TokenBytesCache(tokenizer)
    for _ in range(TRIAL_COUNT):
        prompt_ids = sample_invalid_ids(tokenizer, rng)[: rng.randrange(4)]
        token_ids = sample_invalid_ids(tokenizer, rng)
        expected_text = decode_whole(token_bytes, token_ids, prompt_ids)
        text_detokenizer = IncrementalDetokenizer(token_bytes, prompt_ids)
        offset_detokenizer = IncrementalDetokenizer(token_bytes, prompt_ids)
        texts = []
        offsets = []
        start = 0
        for end in sample_chunk_ends(len(token_ids), rng):
            is_final = end == len(token_ids)
            texts.append(text_detokenizer.decode_tokens(token_ids[start:end], is_final))
            offsets += offset_detokenizer.decode_with_offsets(token_ids[start:end], is_final)[1]
            start = end
        assert "".join(texts) == expected_text
        detokenizer = IncrementalDetokenizer(token_bytes, prompt_ids)
        assert detokenizer.decode_with_offsets(token_ids, True) == (expected_text, offsets)
        for token_id, offset in zip(token_ids, offsets, strict=True):
            data = token_bytes.get_bytes(token_id)
            if data.isalnum():
                assert expected_text.startswith(data.decode(), offset)


def find_first_stop(token_bytes, token_ids, prompt_ids, stops):
    """Return (output length, stop string, text before it), by decoding every prefix."""
    for length in range(1, len(token_ids) + 1):
        text = decode_whole(token_bytes, token_ids[:length], prompt_ids, is_final=False)
        matches = [(text.index(stop), stop) for stop in stops if stop in text]
        if matches:
            start, stop = min(matches)
            return length, stop, text[:start]
    return None


def test_stream_stops_at_first_stop_string_and_never_retracts_text(tokenizer):
    rng = random.Random(3)
    token_bytes = TokenBytesCache(tokenizer)
    checker = StopChecker(tokenizer, len(tokenizer))
    stopped_count = 0
    for _ in range(TRIAL_COUNT):
        all_ids = sample_invalid_ids(tokenizer, rng) + sample_invalid_ids(tokenizer, rng)
        all_ids = [token_id for token_id in all_ids if token_id >= len(SPECIAL_TOKENS)]
        prompt_ids = all_ids[:2]
        token_ids = all_ids[2:]
        text = decode_whole(token_bytes, token_ids, prompt_ids).replace("\ufffd", "")
        if not text:
            continue
        starts = [rng.randrange(len(text)) for _ in range(3)]
        stops = tuple(text[start : start + rng.randint(1, 6)] for start in starts)
        expected = find_first_stop(token_bytes, token_ids, prompt_ids, stops)
        request = make_request(prompt_ids, len(token_ids), stop=stops)

        output_text = OutputText(token_bytes, request)
        streamed_text = ""
        checked_count = 0
        match = None
        for end in sample_chunk_ends(len(token_ids), rng):
            match = checker.find_stop(request, np.array(token_ids[:end]), checked_count)
            checked_count = match.output_length if match else end
            sample = Sample(request=request, token_ids=np.array(all_ids[: 2 + checked_count]))
            if match:
                sample = replace(sample, finish_reason="stop", matched_stop=match.stop_string)
            new_text = output_text.update_text(sample)
            assert new_text.startswith(streamed_text)
            streamed_text = new_text
            if match:
                break
        if expected is None:
            assert match is None
            continue
        stopped_count += 1
        assert (*match, streamed_text) == expected
        assert token_ids[match.output_length - 1] in checker.find_candidate_token_ids(expected[1])
    assert stopped_count > TRIAL_COUNT / 2
