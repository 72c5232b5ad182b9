"""Behavior common to all routes: body limits, validation, disconnects and large payloads."""

import json
import socket

import msgspec
import pytest

from rollout.server import generate_route, request_body
from rollout.server.response_body import SLICE_LENGTH, encode_large_json
from tests.utils.http_server import (
    GREEDY_REQUEST,
    LONG_RUNNING_PARAMS,
    MAX_BODY_BYTES,
    PROMPT_IDS,
    TIMEOUT_SECONDS,
    count_unfinished_samples,
    post_json,
    start_http_server,
)
from tests.utils.processes import wait_until

LONG_RUNNING_BODIES = {
    "/generate": {"input_ids": PROMPT_IDS, "sampling_params": LONG_RUNNING_PARAMS},
    "/v1/completions": {"prompt": PROMPT_IDS, "max_tokens": 500, "ignore_eos": True, "n": 60},
}


def send_raw_post(http, path, remaining_request):
    """Send a request from after its `Content-Type` header, and return the open connection."""
    connection = socket.create_connection(("127.0.0.1", http.base_url.port), TIMEOUT_SECONDS)
    headers = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall((headers + remaining_request).encode())
    return connection


@pytest.mark.parametrize(
    "remaining_request",
    [
        f"Content-Length: {MAX_BODY_BYTES + 1}\r\n\r\n",
        f"Transfer-Encoding: chunked\r\n\r\n{MAX_BODY_BYTES + 1:x}\r\n " + " " * MAX_BODY_BYTES,
    ],
    ids=["content-length", "chunked"],
)
def test_oversized_body_is_rejected_before_it_ends(http, remaining_request):
    with send_raw_post(http, "/generate", remaining_request) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", LONG_RUNNING_BODIES)
def test_client_disconnect_aborts_request(http, served_engine, path, stream, is_paused):
    body = json.dumps(LONG_RUNNING_BODIES[path] | {"stream": stream})
    aborted_count = served_engine.load().aborted
    with send_raw_post(http, path, f"Content-Length: {len(body)}\r\n\r\n{body}"):
        assert wait_until(lambda: served_engine.load().running, TIMEOUT_SECONDS)
        if is_paused:  # no further event is sent, so no failed write reveals the disconnect
            served_engine.pause_generation("in_place")
    assert wait_until(lambda: count_unfinished_samples(served_engine) == 0, TIMEOUT_SECONDS)
    assert served_engine.load().aborted > aborted_count


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("/generate", "{", "truncated"),
        ("/generate", "[]", "Expected `object`"),
        ("/generate", '{"text": ' + "[" * 90_000, "request body"),
        ("/generate", b'{"text": "\xff"}', "request body"),
        ("/generate", {}, "either text or input_ids"),
        ("/generate", {"input_ids": [-1]}, "outside the vocabulary"),
        ("/generate", {"input_ids": [1, [2]]}, "integers"),
        ("/generate", {"input_ids": [1] * 600, "stream": True}, "600 tokens"),
        ("/generate", {"text": "a", "lora_path": "x"}, "lora_path"),
        ("/generate", {"text": "a", "rid": 3}, "rid"),
        ("/generate", {"text": "a", "add_special_tokens": False}, "add_special_tokens"),
        ("/generate", {"text": "a", "log_metrics": False}, "log_metrics"),
        ("/generate", {"text": "a", "return_hidden_states": True}, "return_hidden_states"),
        (
            "/generate",
            {"text": "a", "sampling_params": {"stop_token_ids": [None]}},
            "stop_token_ids",
        ),
        ("/generate", {"text": "a", "sampling_params": {"stop_regex": "a"}}, "stop_regex"),
        (
            "/generate",
            {"text": "a", "sampling_params": {"custom_params": {"a": 1}}},
            "custom_params",
        ),
        ("/generate", {"text": "a", "sampling_params": {"n": 10**9}}, "`n`"),
        ("/abort_request", {}, "rid or abort_all"),
        ("/pause_generation", {"mode": "later"}, "mode"),
        ("/release_memory_occupation", {"tags": ["all"]}, "tags"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["?"]}, "base64"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_buffer", {"handle": 1, "pieces": []}, "handle"),
        ("/end_weight_update", {}, "begin"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_body_returns_400_with_cause(http, path, body, expected_message):
    content = json.dumps(body) if isinstance(body, dict) else body
    response = http.post(path, content=content, headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert expected_message in response.json()["error"]["message"]
    assert response.json()["success"] is False
    assert post_json(http, "/generate", **GREEDY_REQUEST)["output_ids"]


@pytest.mark.parametrize(
    ("module", "function_name"),
    [(request_body, "_parse_large_body"), (generate_route, "_format_result")],
    ids=["parsing", "formatting"],
)
def test_health_responds_during_large_request(served_engine, monkeypatch, module, function_name):
    original_function = getattr(module, function_name)
    health_status_codes = []
    sample_count = 600

    def check_health_first(*arguments, **keywords):
        if not health_status_codes:  # on the event loop, this call would time out
            health_status_codes.append(http.get("/health", timeout=10).status_code)
        return original_function(*arguments, **keywords)

    monkeypatch.setattr(module, function_name, check_health_first)
    params = {"n": sample_count, "max_new_tokens": 1}
    content = json.dumps({"input_ids": PROMPT_IDS, "sampling_params": params})
    content += " " * request_body.MAX_INLINE_BODY_BYTES
    with start_http_server(served_engine) as http:
        response = http.post(
            "/generate", content=content, headers={"content-type": "application/json"}
        )
    assert health_status_codes == [200]
    assert len(response.json()) == sample_count


@pytest.mark.parametrize("length", [0, 1, SLICE_LENGTH, 2 * SLICE_LENGTH + 1])
def test_large_json_encoding_equals_single_call(length):
    entries = [(-0.5, index, None) for index in range(length)]
    result = {"text": "é", "meta_info": {"top": [None, entries], "empty": {}}, "ids": entries}
    for value in (None, entries, result, [result, result]):
        assert encode_large_json(value) == msgspec.json.encode(value)
