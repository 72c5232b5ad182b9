"""vLLM's control routes, called in the order and with the fields of TRL, SkyRL and prime-rl."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.utils.http_server import (
    PROMPT_IDS,
    TIMEOUT_SECONDS,
    compute_response_logits,
    count_unfinished_samples,
    post_json,
    start_http_server,
)
from tests.utils.models import save_checkpoint
from tests.utils.processes import wait_until

LONG_RESPONSE_LENGTH = 150


@pytest.fixture(scope="module")
def other_checkpoint(other_policy, tmp_path_factory):
    return str(save_checkpoint(other_policy, tmp_path_factory.mktemp("weights")))


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def post_query(http, path, **query):
    response = http.post(path, params=query)
    assert response.status_code == 200, response.text
    return response.json()


def generate_choice(http, max_tokens=4, **fields):
    params = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0}
    body = {"token_ids": PROMPT_IDS, "sampling_params": params, **fields}
    return post_json(http, "/inference/v1/generate", **body)["choices"][0]


def start_long_request(http, engine, thread_pool, **fields):
    """Return the future of a request that has generated some tokens, but not all."""
    future = thread_pool.submit(generate_choice, http, LONG_RESPONSE_LENGTH, **fields)
    assert wait_until(lambda: engine.load().kv_tokens > 16, TIMEOUT_SECONDS)
    return future


def is_sampled_from(model, choice, start=0):
    token_ids = choice["token_ids"]
    logits = compute_response_logits(model, {"output_ids": token_ids})
    expected = logits.log_softmax(1)[range(len(token_ids)), token_ids]
    logprobs = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
    return torch.allclose(logprobs[start:], expected[start:], atol=1e-3)


@pytest.mark.parametrize(
    ("clear_cache", "reset_running_requests"), [(False, False), (True, False), (False, True)]
)
def test_kept_request_continues_on_new_weights(
    http,
    served_engine,
    thread_pool,
    other_policy,
    other_checkpoint,
    clear_cache,
    reset_running_requests,
):
    request = start_long_request(http, served_engine, thread_pool)
    assert post_query(http, "/pause", mode="keep", clear_cache=clear_cache) == {"status": "paused"}
    assert http.get("/is_paused").json() == {"is_paused": True}
    post_json(http, "/update_weights", weight_dir=other_checkpoint)
    response = post_json(http, "/reset_prefix_cache", reset_running_requests=reset_running_requests)
    assert response == {"success": True}
    assert not request.done()
    assert post_query(http, "/resume") == {"status": "resumed"}
    assert http.get("/is_paused").json() == {"is_paused": False}

    choice = request.result()
    _, new_span = choice["weight_versions"]
    assert new_span["end"] == LONG_RESPONSE_LENGTH
    recomputes_kv = clear_cache or reset_running_requests
    assert is_sampled_from(other_policy, choice, new_span["start"]) == recomputes_kv
    assert is_sampled_from(other_policy, generate_choice(http))


@pytest.mark.parametrize(("query", "finish_reason"), [({}, "abort"), ({"mode": "wait"}, "length")])
def test_pause_ends_running_requests_and_holds_new_ones(
    http, served_engine, thread_pool, query, finish_reason
):
    request = start_long_request(http, served_engine, thread_pool)
    post_query(http, "/pause", **query)
    assert request.result()["finish_reason"] == finish_reason
    held_request = thread_pool.submit(generate_choice, http)
    assert wait_until(lambda: count_unfinished_samples(served_engine), TIMEOUT_SECONDS)
    assert not held_request.done()
    post_query(http, "/resume")
    assert held_request.result()["finish_reason"] == "length"


@pytest.mark.parametrize("fields", [{}, {"request_ids": ["first"]}])
def test_abort_requests_returns_partial_output(http, served_engine, thread_pool, fields):
    request = start_long_request(http, served_engine, thread_pool, request_id="first")
    assert post_json(http, "/abort_requests", **fields) == {"status": "aborted", "aborted": 1}
    assert request.result()["finish_reason"] == "abort"
    assert request.result()["token_ids"]


def test_request_during_sleep_waits_for_weights_and_kv_cache(
    http, served_engine, thread_pool, other_policy, other_checkpoint
):
    assert post_query(http, "/sleep", level=2, tags=["weights", "kv_cache"])["level"] == 2
    request = thread_pool.submit(generate_choice, http)
    assert wait_until(lambda: count_unfinished_samples(served_engine), TIMEOUT_SECONDS)
    assert post_query(http, "/wake_up", tags=["weights"])["status"] == "sleeping"
    post_json(http, "/start_weight_update", is_checkpoint_format=True)
    post_json(http, "/update_weights", weight_dir=other_checkpoint)
    post_json(http, "/finish_weight_update", weight_version="step-1")
    assert http.post("/reset_encoder_cache").status_code == 200
    assert http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert not request.done()
    assert post_query(http, "/wake_up", tags=["kv_cache"])["status"] == "awake"

    assert is_sampled_from(other_policy, request.result())
    assert request.result()["weight_versions"] == [{"version": "step-1", "start": 0, "end": 4}]
    assert http.get("/weight_info").json() == {"weight_version": "step-1"}
    assert http.get("/is_sleeping").json() == {"is_sleeping": False}


def test_wake_up_without_weights_fails_and_stays_paused(http, served_engine):
    post_query(http, "/sleep", level=2)
    response = http.post("/wake_up")
    assert response.status_code == 400
    assert "weights are missing" in response.text
    assert served_engine.is_paused


def test_sleep_at_level_0_releases_nothing(http, served_engine, policy):
    post_query(http, "/sleep", level=0)
    assert served_engine.is_paused
    assert not served_engine.is_memory_released
    assert post_query(http, "/wake_up", tags="scheduling")["status"] == "awake"
    assert is_sampled_from(policy, generate_choice(http))


def test_sleep_at_level_1_preserves_weights_and_kept_requests(make_engine, thread_pool, policy):
    engine = make_engine(enable_weights_cpu_backup=True)
    with start_http_server(engine) as http:
        request = start_long_request(http, engine, thread_pool)
        post_query(http, "/sleep", mode="keep")
        assert engine.is_memory_released
        post_query(http, "/wake_up")
        assert len(request.result()["token_ids"]) == LONG_RESPONSE_LENGTH
    assert is_sampled_from(policy, request.result())


def test_server_information_has_the_fields_that_trl_reads(http):
    vllm_config = http.get("/server_info", params={"config_format": "json"}).json()["vllm_config"]
    model_config = vllm_config["model_config"]
    assert model_config["dtype"] == "torch.float32"
    assert model_config["quantization"] is None
    assert model_config["logprobs_mode"] == "processed_logprobs"
    assert model_config["return_sampling_mask"] is False
    assert vllm_config["parallel_config"]["data_parallel_size"] == 1
    assert vllm_config["weight_transfer_config"] == {"backend": "gloo"}
    assert http.get("/get_world_size", params={"include_dp": False}).json() == {"world_size": 1}
    assert http.get("/version").json()["version"] == "0.36.0"
    assert http.get("/inference/v1/generate").status_code == 405


@pytest.mark.parametrize(
    ("url", "body", "expected_message"),
    [
        ("/pause?mode=freeze", {}, "mode"),
        ("/pause?mod=keep", {}, "mod"),
        ("/sleep?level=3", {}, "level"),
        ("/sleep", {}, "--enable-weights-cpu-backup"),
        ("/wake_up?tags=other", {}, "tags"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("/update_weights", {"update_info": {"names": []}}, "update_info"),
        ("/update_weights", {"weight_dir": None}, "weight_dir"),
        ("/finish_weight_update", {}, "no update is open"),
    ],
)
def test_invalid_call_is_rejected_and_changes_nothing(http, policy, url, body, expected_message):
    response = http.post(url, json=body)
    assert response.status_code == 400
    assert expected_message in response.json()["error"]["message"]
    assert is_sampled_from(policy, generate_choice(http))


def test_skyrl_releases_memory_around_an_update_of_a_paused_request(
    http, served_engine, thread_pool, other_policy, other_checkpoint
):
    def call_method(method, **kwargs):
        post_json(http, "/collective_rpc", method=method, kwargs=kwargs)

    request = start_long_request(http, served_engine, thread_pool)
    post_query(http, "/pause", mode="keep", clear_cache=False)
    call_method("skyrl_sleep_for_weight_sync", offload_kv=True)
    assert served_engine.is_memory_released
    call_method("skyrl_wake_for_weight_sync", tags=["weights"])
    post_json(http, "/update_weights", weight_dir=other_checkpoint)
    call_method("skyrl_wake_for_weight_sync", tags=["kv_cache"])
    assert served_engine.is_paused
    post_json(http, "/resume")
    choice = request.result()
    _, new_span = choice["weight_versions"]
    assert new_span["end"] == LONG_RESPONSE_LENGTH
    assert is_sampled_from(other_policy, choice, start=new_span["start"])
    assert http.post("/finish_session", params={"session_id": "a"}).status_code == 200
