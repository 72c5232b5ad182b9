"""/inference/v1/generate. The request bodies are those that the named clients' sources build."""

import base64
import io
from unittest.mock import AsyncMock

import numpy as np
import pytest
import torch

from tests.utils.http_server import (
    PROMPT_IDS,
    SERVED_MODEL_NAME,
    compute_response_logits,
    post_json,
    start_http_server,
)
from tests.utils.models import VOCAB_LIMIT, make_tiny_moe_model, save_checkpoint

PATH = "/inference/v1/generate"
COMMON_PARAMS = {"max_tokens": 6, "temperature": 0.7, "top_p": 0.8}
CLIENT_BODIES = {
    "skyrl": {
        "cache_salt": "3",
        "sampling_params": {
            "min_tokens": 1,
            "skip_special_tokens": True,
            "include_stop_str_in_output": True,
            "top_k": -1,
            "min_p": 0.0,
            "logprobs": 1,
            "stop": None,
        },
    },
    "verifiers": {
        "priority": 1,
        "sampling_params": {
            "top_k": -1,
            "min_p": 0.0,
            "return_token_ids": True,
            "cache_salt": "3",
            "routed_experts_prompt_start": 2,
            "stop_token_ids": [9],
            "extra_args": {"prl_compact_logprobs": True},
            "logprobs": 1,
            "skip_special_tokens": False,
        },
    },
    "trl": {
        "request_id": "trl-0",
        "features": None,
        "sampling_params": {
            "n": 2,
            "repetition_penalty": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "logprobs": 0,
            "output_kind": 2,
        },
    },
}


def generate_tokens(http, token_ids=PROMPT_IDS, **sampling_params):
    return post_json(http, PATH, token_ids=token_ids, sampling_params=sampling_params)


def compute_choice_logits(model, choice):
    return compute_response_logits(model, {"output_ids": choice["token_ids"]})


def assert_logprobs_match(choice, logits):
    token_ids = choice["token_ids"]
    expected = logits.log_softmax(1)[range(len(token_ids)), token_ids]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("client_name", CLIENT_BODIES)
def test_client_request_gets_logprobs_over_the_whole_vocabulary(http, policy, client_name):
    body = CLIENT_BODIES[client_name]
    sampling_params = body["sampling_params"] | COMMON_PARAMS
    body = body | {"sampling_params": sampling_params}
    response = post_json(http, PATH, model=SERVED_MODEL_NAME, token_ids=PROMPT_IDS, **body)

    choices = response["choices"]
    assert [choice["index"] for choice in choices] == list(range(sampling_params.get("n", 1)))
    for choice in choices:
        token_ids = choice["token_ids"]
        content = choice["logprobs"]["content"]
        assert [entry["token_id"] for entry in content] == token_ids
        assert [entry["token"] for entry in content] == [f"token_id:{id_}" for id_ in token_ids]
        assert_logprobs_match(choice, compute_choice_logits(policy, choice) / 0.7)
        assert choice["finish_reason"] in ("stop", "length")
        assert choice["sampling_mask"] is None
        assert choice["weight_versions"][-1]["end"] == len(token_ids)
    token_count = sum(len(choice["token_ids"]) for choice in choices)
    assert response["usage"]["total_tokens"] == len(PROMPT_IDS) + token_count
    expected_prompt_ids = PROMPT_IDS if client_name == "verifiers" else None
    assert response["prompt_token_ids"] == expected_prompt_ids


def test_seeded_request_matches_sglang_route_and_stops_at_stop_id(http):
    params = {"sampling_seed": 4, "max_new_tokens": 8}
    expected = post_json(http, "/generate", input_ids=PROMPT_IDS, sampling_params=params)
    expected_ids = expected["output_ids"]
    (choice,) = generate_tokens(http, seed=4, max_tokens=8)["choices"]
    assert choice["token_ids"] == expected_ids
    assert choice["logprobs"] is None

    (choice,) = generate_tokens(http, seed=4, stop_token_ids=expected_ids[:1])["choices"]
    assert choice["token_ids"] == expected_ids[:1]
    assert choice["finish_reason"] == "stop"
    assert choice["stop_reason"] == expected_ids[0]


def test_omitted_max_tokens_fills_the_context(http, served_engine):
    prompt_ids = [5] * (served_engine.context_length - 140)
    (choice,) = generate_tokens(http, prompt_ids, ignore_eos=True)["choices"]
    assert len(choice["token_ids"]) == 140


def test_top_logprobs_and_prompt_logprobs_list_the_actual_token_first(http, policy):
    response = generate_tokens(http, max_tokens=4, logprobs=3, prompt_logprobs=1)
    (choice,) = response["choices"]
    top_ids = compute_choice_logits(policy, choice).topk(3).indices.tolist()
    for entry, expected_ids in zip(choice["logprobs"]["content"], top_ids, strict=True):
        candidates = entry["top_logprobs"]
        assert candidates[0]["token_id"] == entry["token_id"]
        ranks = {top["token_id"]: top["rank"] for top in candidates}
        assert ranks == {entry["token_id"]: 4} | dict(zip(expected_ids, [1, 2, 3], strict=True))

    logprobs = policy(torch.tensor([PROMPT_IDS])).logits[0, :, :VOCAB_LIMIT].log_softmax(1)
    assert len(response["prompt_logprobs"]) == len(PROMPT_IDS)
    assert response["prompt_logprobs"][0] is None
    for position, entries in enumerate(response["prompt_logprobs"][1:]):
        expected_ids = [PROMPT_IDS[position + 1], int(logprobs[position].argmax())]
        assert list(map(int, entries)) == list(dict.fromkeys(expected_ids))
        for token_id, entry in entries.items():
            expected = logprobs[position, int(token_id)].item()
            assert entry["logprob"] == pytest.approx(expected, abs=1e-4)


def test_sampling_mask_flag_normalizes_logprobs_over_the_mask(served_engine, policy):
    with start_http_server(served_engine, return_sampling_mask=True) as http:
        assert http.get("/server_info").json()["vllm_config"]["model_config"][
            "return_sampling_mask"
        ]
        (choice,) = generate_tokens(http, max_tokens=4, top_k=2, logprobs=3)["choices"]
        (untruncated_choice,) = generate_tokens(http, max_tokens=4)["choices"]
    logits = compute_choice_logits(policy, choice)
    top = logits.topk(2)
    assert choice["sampling_mask"] == top.indices.sort().values.tolist()
    assert_logprobs_match(choice, logits.masked_fill(logits < top.values[:, -1:], -torch.inf))
    assert choice["logprobs"]["content"][0]["top_logprobs"][-1]["logprob"] == -9999
    assert untruncated_choice["sampling_mask"] is None


def test_cache_salt_applies_in_both_locations(http):
    def count_cached_tokens(sampling_params, **fields):
        sampling_params = sampling_params | {"max_tokens": 1}
        body = {"token_ids": list(range(40)), "sampling_params": sampling_params, **fields}
        return post_json(http, PATH, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert count_cached_tokens({}, cache_salt="a") == 0
    assert count_cached_tokens({"cache_salt": "a"}) > 0
    assert count_cached_tokens({"cache_salt": "b"}) == 0
    assert count_cached_tokens({}) == 0


def test_failed_sample_is_an_error_and_not_an_abort(http, served_engine, monkeypatch):
    results = served_engine.generate(input_ids=[PROMPT_IDS], sampling_params={"max_new_tokens": 1})
    finish_reason = {"type": "abort", "message": "logits are NaN", "status_code": 500}
    results[0]["meta_info"]["finish_reason"] = finish_reason
    monkeypatch.setattr(served_engine, "async_generate", AsyncMock(return_value=results))
    response = http.post(PATH, json={"token_ids": PROMPT_IDS, "sampling_params": {}})
    assert response.status_code == 500
    assert response.json()["error"]["message"] == "logits are NaN"


def test_routed_experts_have_the_format_of_each_client(make_engine, tmp_path):
    checkpoint = save_checkpoint(make_tiny_moe_model(), tmp_path)
    engine = make_engine(checkpoint, enable_return_routed_experts=True)
    params = {"temperature": 0, "max_new_tokens": 3}
    result = engine.generate(None, params, PROMPT_IDS, return_routed_experts=True)
    expected = result["meta_info"]["routed_experts"][1:]

    def get_routed_experts(http, path):
        params = {"temperature": 0, "max_tokens": 3, "routed_experts_prompt_start": 1}
        response = post_json(http, path, token_ids=PROMPT_IDS, sampling_params=params)
        return response["choices"][0]["routed_experts"]

    with start_http_server(engine) as http:
        npy_bytes = base64.b64decode(get_routed_experts(http, PATH))
        packed = get_routed_experts(http, "/skyrl/v1/generate")
    with start_http_server(engine, pack_routed_experts=True) as http:
        assert get_routed_experts(http, PATH) == packed
    np.testing.assert_array_equal(np.load(io.BytesIO(npy_bytes)), expected)
    assert base64.b64decode(packed.pop("data")) == expected.tobytes()
    assert packed == {"shape": list(expected.shape), "dtype": "uint8", "start": 1}


@pytest.mark.parametrize(
    ("fields", "status_code", "expected_message"),
    [
        ({"sampling_params": {"repetition_penalty": 1.1}}, 400, "repetition_penalty"),
        ({"sampling_params": {"bad_words": ["a"]}}, 400, "bad_words"),
        ({"sampling_params": {"ignore_eos": True, "stop_token_ids": [1]}}, 400, "ignore_eos"),
        ({"sampling_params": {"logprobs": -1}}, 400, "logprobs"),
        ({"sampling_params": {"temperature": "high"}}, 400, "temperature"),
        ({"features": {"mm_hashes": {}}}, 400, "features"),
        ({"sampling_params": {"extra_args": {"steering": 1}}}, 400, "steering"),
        ({"content_parts": [{"type": "image_url", "url": "AA=="}]}, 400, "only text"),
        ({"stream": True}, 400, "stream"),
        ({"token_ids": []}, 400, "0 tokens"),
        ({"token_ids": [1] * 20_000}, 400, "context length"),
        ({"model": "adapter"}, 404, "adapter"),
    ],
)
def test_unsupported_request_is_rejected_by_name(http, fields, status_code, expected_message):
    response = http.post(PATH, json={"token_ids": PROMPT_IDS, "sampling_params": {}} | fields)
    assert response.status_code == status_code
    assert expected_message in response.json()["error"]["message"]
