"""SGLang's control routes, called in the sequences that slime and verl use."""

import base64
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest

from tests.utils.http_server import (
    GREEDY_REQUEST,
    LONG_RUNNING_PARAMS,
    PROMPT_IDS,
    TIMEOUT_SECONDS,
    compute_response_logits,
    count_unfinished_samples,
    post_json,
)
from tests.utils.models import LM_HEAD, save_checkpoint
from tests.utils.processes import wait_until
from tests.utils.weight_transports import send_by_broadcast


def assert_sampled_from(model, result):
    logprobs, token_ids, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
    expected = compute_response_logits(model, result).log_softmax(1)
    assert list(logprobs) == pytest.approx(expected[range(len(token_ids)), token_ids], abs=1e-3)


def serialize_tensors(named_tensors):
    return base64.b64encode(ForkingPickler.dumps(named_tensors)).decode()


def send_weight(http, name, weight, **fields):
    payload = serialize_tensors([(name, weight.clone())])
    response = post_json(
        http, "/update_weights_from_tensor", serialized_named_tensors=[payload], **fields
    )
    assert response["success"]


@pytest.mark.parametrize("releases_memory", [False, True])
def test_slime_training_step_updates_weights(http, other_policy, releases_memory):
    server_info = http.get("/server_info").json()
    assert server_info["tp_size"] == 1
    assert server_info["pp_size"] == 1
    assert server_info["enable_memory_saver"] is False
    assert http.get("/health_generate").status_code == 200

    def has_running_requests():
        (load,) = http.get("/v1/loads?include=core").json()["loads"]
        return load["num_running_reqs"] > 0

    with ThreadPoolExecutor() as thread_pool:
        long_request = thread_pool.submit(
            post_json, http, "/generate", input_ids=PROMPT_IDS, sampling_params=LONG_RUNNING_PARAMS
        )
        assert wait_until(has_running_requests, TIMEOUT_SECONDS)
        post_json(http, "/abort_request", abort_all=True)
        results = long_request.result()
        assert "abort" in {result["meta_info"]["finish_reason"]["type"] for result in results}

        assert post_json(http, "/pause_generation")["status"] == "ok"
        paused_request = thread_pool.submit(post_json, http, "/generate", **GREEDY_REQUEST)
        assert http.get("/flush_cache").status_code == 200
        if releases_memory:
            assert post_json(http, "/release_memory_occupation") is None
            assert post_json(http, "/resume_memory_occupation", tags=["weights"]) is None
        for name, weight in other_policy.state_dict().items():
            send_weight(http, name, weight, load_format=None, flush_cache=False, weight_version="7")
            assert http.get("/health").status_code == 200
        if releases_memory:
            post_json(http, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        assert not paused_request.done()
        assert post_json(http, "/continue_generation")["status"] == "ok"
        result = paused_request.result()

    assert_sampled_from(other_policy, result)
    assert result["meta_info"]["weight_version"] == "7"
    assert http.get("/model_info").json()["weight_version"] == "7"


@pytest.mark.parametrize("fields", [{"flush_cache": False}, {"weight_version": "new"}])
def test_request_during_open_update_waits_for_all_weights(
    http, served_engine, other_policy, fields
):
    first_weight, *remaining_weights = other_policy.state_dict().items()
    send_weight(http, *first_weight, **fields)
    with ThreadPoolExecutor() as thread_pool:
        request = thread_pool.submit(post_json, http, "/generate", **GREEDY_REQUEST)
        assert wait_until(lambda: count_unfinished_samples(served_engine), TIMEOUT_SECONDS)
        for name, weight in remaining_weights:
            assert not request.done()
            send_weight(http, name, weight, **fields)
        assert_sampled_from(other_policy, request.result())


@pytest.mark.parametrize("path", ["/continue_generation", "/flush_cache"])
def test_open_partial_update_is_committed_on_request(http, other_policy, path):
    weight = other_policy.lm_head.weight
    send_weight(http, LM_HEAD, weight, flush_cache=False, weight_version="partial")
    assert http.get("/model_info").json()["weight_version"] != "partial"
    assert http.post(path).status_code == 200
    result = post_json(http, "/generate", **GREEDY_REQUEST)
    assert result["meta_info"]["weight_version"] == "partial"


def test_update_from_disk_between_begin_and_end(http, other_policy, tmp_path):
    model_path = str(save_checkpoint(other_policy, tmp_path))
    assert post_json(http, "/begin_weight_update")["success"]
    response = post_json(http, "/update_weights_from_disk", model_path=model_path, keep_pause=False)
    assert response == {"success": True, "message": "Success", "num_paused_requests": 0}
    assert post_json(http, "/end_weight_update")["success"]
    assert_sampled_from(other_policy, post_json(http, "/generate", **GREEDY_REQUEST))

    rows = post_json(http, "/get_weights_by_name", name=LM_HEAD, truncate_size=1)
    assert rows == other_policy.lm_head.weight[:1].tolist()
    post_json(http, "/update_weight_version", new_version="renamed")
    assert http.get("/get_weight_version").json()["weight_version"] == "renamed"


def test_update_from_broadcast_replaces_weights(http, served_engine, other_policy, tmp_path):
    class HttpEngineProxy:
        """Sends each method call to the route of the same name."""

        def __getattr__(self, method_name):
            signature = inspect.signature(getattr(served_engine, method_name))

            def call_route(*arguments, **keywords):
                fields = signature.bind(*arguments, **keywords).arguments
                body = json.loads(json.dumps(fields, default=str))
                assert post_json(http, f"/{method_name}", **body)["success"]

            return call_route

    send_by_broadcast(HttpEngineProxy(), other_policy, 1, tmp_path)
    assert_sampled_from(other_policy, post_json(http, "/generate", **GREEDY_REQUEST))


def test_pickle_that_would_run_code_is_rejected(http, tmp_path):
    marker_path = tmp_path / "marker"

    class FileCreator:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    body = {"serialized_named_tensors": [serialize_tensors([(LM_HEAD, FileCreator())])]}
    assert http.post("/update_weights_from_tensor", json=body).status_code == 400
    assert not marker_path.exists()
    assert post_json(http, "/generate", **GREEDY_REQUEST)["output_ids"]
