"""Requests that the sources of AReaL and slime build for SGLang's routes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.utils.http_server import GREEDY_REQUEST, PROMPT_IDS, post_json
from tests.utils.weight_transports import GROUP_NAME, join_as_trainer, make_loopback_store

AREAL_REQUEST = {
    "input_ids": PROMPT_IDS,
    "image_data": [],
    "sampling_params": {
        "top_p": 1.0,
        "top_k": 100_000_000,
        "max_new_tokens": 8,
        "temperature": 0.0,
        "stop_token_ids": [],
        "ignore_eos": False,
        "skip_special_tokens": True,
        "frequency_penalty": 0.0,
    },
    "return_logprob": True,
    "stream": False,
}


def test_fields_without_effect_are_accepted(http):
    fields = {"session_id": "a", "priority": 3, "routed_experts_start_len": 0, "video_data": []}
    expected = post_json(http, "/generate", **GREEDY_REQUEST)["output_ids"]
    assert post_json(http, "/generate", **AREAL_REQUEST, **fields)["output_ids"] == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("image_data", ["image.png"]),
        ("routed_experts_start_len", 1),
        ("sampling_logprobs_mode", "support"),
        ("session_params", {"id": "a"}),
    ],
)
def test_field_that_would_change_the_result_is_rejected_by_name(http, served_engine, name, value):
    response = http.post("/generate", json=GREEDY_REQUEST | {name: value})
    assert response.status_code == 400
    assert name in response.json()["message"]
    with pytest.raises(ValueError, match=name):
        served_engine.generate(**GREEDY_REQUEST, **{name: value})


def test_areal_updates_weights_over_gloo_with_port_as_string(http, other_policy):
    store = make_loopback_store(world_size=2)
    weights = other_policy.state_dict()
    with ThreadPoolExecutor() as thread_pool:
        group_future = thread_pool.submit(join_as_trainer, store, "gloo", 2)
        post_json(
            http,
            "/init_weights_update_group",
            master_address="127.0.0.1",
            master_port=str(store.port),
            rank_offset=1,
            world_size=2,
            backend="gloo",
            group_name=GROUP_NAME,
        )
        post_json(http, "/pause_generation")
        update_future = thread_pool.submit(
            post_json,
            http,
            "/update_weights_from_distributed",
            names=list(weights),
            dtypes=["float32"] * len(weights),
            shapes=[list(weight.shape) for weight in weights.values()],
            group_name=GROUP_NAME,
            abort_all_requests=True,
        )
        for weight in weights.values():
            group_future.result().broadcast(weight, 0).wait()
        assert update_future.result()["success"]
    post_json(http, "/continue_generation")
    post_json(http, "/destroy_weights_update_group", group_name=GROUP_NAME)
    rows = post_json(http, "/get_weights_by_name", name="lm_head.weight", truncate_size=1)
    assert rows == weights["lm_head.weight"][:1].tolist()
    assert post_json(http, "/generate", **AREAL_REQUEST)["output_ids"]


def test_weights_checker_detects_missing_and_changed_weights(
    http, served_engine, policy, other_policy
):
    def compare_weights():
        return http.post("/weights_checker", json={"action": "compare"}).json()

    post_json(http, "/weights_checker", action="snapshot")
    post_json(http, "/weights_checker", action="reset_tensors")
    assert "missing" in compare_weights()["message"]
    served_engine.update_weights_from_tensor(other_policy)
    assert "differ from the snapshot" in compare_weights()["message"]
    served_engine.update_weights_from_tensor(policy)
    assert compare_weights()["success"]


def test_profile_routes_write_a_trace(http, tmp_path):
    fields = {"num_steps": None, "activities": None, "profile_by_stage": False}
    post_json(http, "/start_profile", output_dir=str(tmp_path), **fields)
    trace_path = Path(post_json(http, "/stop_profile")["trace_path"])
    assert trace_path.is_file()
    assert trace_path.parent == tmp_path
