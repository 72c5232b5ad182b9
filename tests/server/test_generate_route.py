"""SGLang's /generate route."""

import asyncio
import base64
from contextlib import closing

import numpy as np
import pytest

from benchmarks.through_http import HttpClient
from tests.utils.http_server import (
    GREEDY_REQUEST,
    PROMPT_IDS,
    compute_response_logits,
    parse_events,
    post_json,
    start_http_server,
)
from tests.utils.models import VOCAB_LIMIT, make_random_prompts


def decode_int32_base64(text):
    return np.frombuffer(base64.b64decode(text), np.int32)


def test_generate_matches_python_call(http, served_engine):
    prompts = ["abc", "de"]
    params = {"n": 2, "max_new_tokens": 9, "sampling_seed": 1, "stop": None, "stop_token_ids": None}
    arguments = {
        "sampling_params": params,
        "return_logprob": True,
        "top_logprobs_num": 2,
        "logprob_start_len": 0,
    }
    results = post_json(
        http, "/generate", text=prompts, image_data=None, return_hidden_states=False, **arguments
    )
    for result, expected in zip(results, served_engine.generate(prompts, **arguments), strict=True):
        assert result["text"] == expected["text"]
        assert result["output_ids"] == expected["output_ids"]
        for key in ("input_token_logprobs", "output_token_logprobs", "output_top_logprobs"):
            np.testing.assert_allclose(
                np.array(result["meta_info"][key], float),
                np.array(expected["meta_info"][key], float),
                atol=1e-4,
            )


def test_stream_results_are_cumulative(http):
    params = {"max_new_tokens": 60, "ignore_eos": True, "sampling_seed": 1}
    body = {"input_ids": PROMPT_IDS, "sampling_params": params}
    *partial_results, final = parse_events(http.post("/generate", json=body | {"stream": True}))
    assert final["output_ids"] == post_json(http, "/generate", **body)["output_ids"]
    assert final["meta_info"]["finish_reason"]["type"] == "length"
    assert partial_results
    for result in partial_results:
        assert result["meta_info"]["finish_reason"] is None
        assert result["output_ids"] == final["output_ids"][: len(result["output_ids"])]


def test_top_p_token_ids_reproduce_logprobs(http, policy):
    params = {
        "top_p": 0.7,
        "temperature": 0.8,
        "max_new_tokens": 6,
        "custom_params": {"return_top_p_token_ids": True},
    }
    result = post_json(
        http, "/generate", input_ids=PROMPT_IDS, sampling_params=params, return_logprob=True
    )
    meta_info = result["meta_info"]
    logits = compute_response_logits(policy, result) / 0.8
    token_ids = decode_int32_base64(meta_info["top_p_token_ids"])
    offsets = decode_int32_base64(meta_info["top_p_token_offsets"])
    assert offsets[0] == 0
    assert offsets[-1] == len(token_ids)
    assert len(offsets) == len(logits) + 1

    masks = np.split(token_ids, offsets[1:-1])
    entries = meta_info["output_token_logprobs"]
    for position_logits, mask, (logprob, token_id, _) in zip(logits, masks, entries, strict=True):
        assert token_id in mask
        assert len(mask) < VOCAB_LIMIT
        expected = position_logits[token_id] - position_logits[mask.tolist()].logsumexp(0)
        assert logprob == pytest.approx(float(expected), abs=1e-3)

    # slime rejects offsets that do not cover every token.
    greedy_params = params | {"temperature": 0}
    result = post_json(http, "/generate", input_ids=PROMPT_IDS, sampling_params=greedy_params)
    assert "top_p_token_offsets" not in result["meta_info"]


def test_routed_experts_are_encoded_as_int32(http, served_engine, monkeypatch):
    async def generate_with_experts(**arguments):
        assert arguments["return_routed_experts"]
        experts = np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
        meta_info = {"prompt_tokens": 3, "completion_tokens": 2, "routed_experts": experts}
        return {"meta_info": meta_info}

    monkeypatch.setattr(served_engine, "async_generate", generate_with_experts)
    result = post_json(http, "/generate", input_ids=PROMPT_IDS, return_routed_experts=True)
    assert decode_int32_base64(result["meta_info"]["routed_experts"]).tolist() == list(range(24))


def test_prefix_cache_is_shared_only_within_cache_salt(http):
    (prompt,) = make_random_prompts(40)
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
    results = [post_json(http, "/generate", cache_salt=salt, **body) for salt in ("a", "b", "a")]
    assert [result["meta_info"]["cached_tokens"] for result in results] == [0, 0, 32]


def test_released_engine_returns_409_and_stays_healthy(http):
    post_json(http, "/release_memory_occupation", tags=["kv_cache"])
    for stream in (False, True):
        response = http.post("/generate", json=GREEDY_REQUEST | {"stream": stream})
        assert response.status_code == 409
        assert "released" in response.json()["error"]["message"]
    assert http.get("/health").status_code == 200


def test_full_queue_returns_429(make_engine):
    body = {"input_ids": PROMPT_IDS, "sampling_params": {"n": 3}}
    with start_http_server(make_engine(max_queued_requests=2)) as http:
        response = http.post("/generate", json=body)
    assert response.status_code == 429
    assert "max_queued_requests" in response.text


def test_benchmark_client_returns_requested_lengths(http):
    with asyncio.Runner() as runner, closing(HttpClient(http.base_url.port, runner)) as client:
        for lengths in ([3, 1, 2], [1, 4, 2, 5]):  # the second batch reuses the connections
            responses = client([PROMPT_IDS] * len(lengths), lengths, ignore_eos=True)
            assert [len(response) for response in responses] == lengths
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            client([[-1]], [1], ignore_eos=True)
