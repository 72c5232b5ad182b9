"""vLLM's weight transfers, with the calls of vLLM 0.36's senders, SkyRL and prime-rl."""

import base64
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor

from rollout.weight_sync import get_device_uuid
from tests.utils.assertions import assert_has_weights
from tests.utils.http_server import post_json, start_http_server
from tests.utils.models import make_tiny_model
from tests.utils.peer_process import PeerProcess
from tests.utils.vllm_senders import (
    BroadcastSender,
    describe_tensors,
    pack_chunks,
    pack_state_dicts,
    pack_whole_tensors,
)

BUFFER_BYTES = 100_000  # less than the largest weights


def run_together(send, http, path, **body):
    """Post while `send` runs the trainer's side, and return the response."""
    with ThreadPoolExecutor() as thread_pool:
        future = thread_pool.submit(http.post, path, json=body)
        send()
        return future.result()


def broadcast_during_post(sender, tensors, http, path, **body):
    return run_together(lambda: list(map(sender.broadcast, tensors)), http, path, **body)


def connect_sender(http, **fields):
    sender = BroadcastSender()
    init_info = sender.init_info | fields
    response = run_together(
        sender.connect_gloo, http, "/init_weight_transfer_engine", init_info=init_info
    )
    assert response.status_code == 200
    return sender


@pytest.mark.parametrize("is_packed", [False, True])
def test_vllm_sender_updates_twice(http, served_engine, policy, other_policy, is_packed):
    sender = connect_sender(http, packed=is_packed, packed_buffer_size_bytes=BUFFER_BYTES)
    # The second update omits the unchanged names.
    for model, update_info in [(other_policy, describe_tensors(policy.state_dict())), (policy, {})]:
        tensors = list(model.state_dict().values())
        if is_packed:
            tensors = pack_chunks(tensors, BUFFER_BYTES)
        post_json(http, "/start_weight_update")
        broadcast_during_post(sender, tensors, http, "/update_weights", update_info=update_info)
        post_json(http, "/finish_weight_update")
        assert_has_weights(served_engine, model)
    post_json(http, "/shutdown_weight_transfer_engine")


def test_skyrl_updates_through_collective_rpc(http, served_engine, other_policy):
    sender = connect_sender(http)
    weights = other_policy.state_dict()
    update_info = describe_tensors(weights) | {
        "packed": True,
        "packed_buffer_size_bytes": BUFFER_BYTES,
    }
    start_arguments = {"is_checkpoint_format": True}
    post_json(http, "/collective_rpc", method="skyrl_start_weight_update", kwargs=start_arguments)
    broadcast_during_post(
        sender,
        pack_whole_tensors(weights.values(), BUFFER_BYTES),
        http,
        "/collective_rpc",
        method="update_weights_nccl",
        kwargs={"update_info": update_info},
    )
    post_json(http, "/collective_rpc", method="skyrl_finish_weight_update")
    assert_has_weights(served_engine, other_policy)
    post_json(http, "/shutdown_weight_transfer_engine")


def test_prime_rl_updates_through_its_broadcaster(http, served_engine, other_policy):
    sender = BroadcastSender()
    fields = {"rank_offset": 0, "inference_world_size": 1, "quantize_in_weight_transfer": False}
    port = sender.init_info["master_port"]
    run_together(
        sender.connect_gloo,
        http,
        "/init_broadcaster",
        host="127.0.0.1",
        port=port,
        timeout=1200,
        **fields,
    )
    broadcasts = pack_state_dicts(other_policy.state_dict())
    broadcast_during_post(sender, broadcasts, http, "/update_weights", weight_dir="unused")
    assert_has_weights(served_engine, other_policy)
    post_json(http, "/shutdown_weight_transfer_engine")


def test_rejected_tensor_does_not_block_the_sender(http, policy):
    sender = connect_sender(http)
    tensors = {"unknown": torch.zeros(4), **policy.state_dict()}
    response = broadcast_during_post(
        sender, tensors.values(), http, "/update_weights", update_info=describe_tensors(tensors)
    )
    assert response.status_code == 400
    assert "unknown" in response.text
    post_json(http, "/shutdown_weight_transfer_engine")


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("/collective_rpc", {"method": "shutdown"}, "'shutdown' is not supported"),
        ("/init_weight_transfer_engine", {"init_info": {"packed": True}}, "needs a GPU"),
        ("/init_weight_transfer_engine", {"init_info": {"nccl_unique_id_b64": ""}}, "unique_id"),
        (
            "/init_weight_transfer_engine",
            {"init_info": {"master_address": "127.0.0.1", "master_port": 1, "world_size": 1}},
            "world_size 1",
        ),
    ],
)
def test_invalid_call_is_rejected_by_name(http, path, body, expected_message):
    response = http.post(path, json=body)
    assert response.status_code == 400
    assert expected_message in response.json()["error"]["message"]


def create_sender(state):
    state.sender = BroadcastSender()
    return state.sender.init_info


def send_over_nccl(state):
    state.sender.connect_nccl()
    for chunk in pack_chunks(make_tiny_model(seed=1).state_dict().values(), BUFFER_BYTES):
        state.sender.broadcast(chunk)


def share_tensors(state, seed, is_packed):
    """Return `ipc_handles_pickled`. A packed transfer has one chunk."""
    tensors = list(make_tiny_model(seed=seed).state_dict().values())
    state.tensors = [
        tensor.cuda() for tensor in (pack_chunks(tensors, 1 << 30) if is_packed else tensors)
    ]
    handles = [{get_device_uuid(0): reduce_tensor(tensor)[1]} for tensor in state.tensors]
    torch.cuda.synchronize()
    return base64.b64encode(pickle.dumps(handles[0] if is_packed else handles)).decode()


def share_skyrl_chunk(state, seed, names):
    """Return SkyRL's `update_info` for the weights in `names`."""
    weights = make_tiny_model(seed=seed).state_dict()
    tensors = {name: weights[name] for name in names}
    state.buffer = torch.cat([tensor.flatten() for tensor in tensors.values()]).cuda()
    handles = {get_device_uuid(0): reduce_tensor(state.buffer)}
    torch.cuda.synchronize()
    return describe_tensors(tensors) | {
        "sizes": [tensor.numel() for tensor in tensors.values()],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode(),
    }


@pytest.mark.gpu
def test_gpu_engine_receives_skyrl_chunks_over_ipc(make_engine, other_policy):
    engine = make_engine(device="cuda")
    trainer = PeerProcess()
    names = list(other_policy.state_dict())
    try:
        with start_http_server(engine) as http:
            post_json(http, "/init_weight_transfer_engine", init_info={})
            post_json(http, "/collective_rpc", method="skyrl_start_weight_update")
            for chunk_names in (names[:3], names[3:]):
                kwargs = {"update_info": trainer.call_function(share_skyrl_chunk, 1, chunk_names)}
                post_json(http, "/collective_rpc", method="update_weights_ipc", kwargs=kwargs)
            post_json(http, "/collective_rpc", method="skyrl_finish_weight_update")
            assert_has_weights(engine, other_policy)
    finally:
        trainer.kill()


@pytest.mark.gpu
def test_gpu_engine_receives_over_nccl_and_ipc(make_engine, policy, other_policy, monkeypatch):
    # Different host ids let NCCL connect two processes on one GPU.
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    engine = make_engine(device="cuda", placement="workers", watchdog_timeout=60)
    trainer = PeerProcess(NCCL_HOSTID="trainer")
    description = describe_tensors(policy.state_dict())
    try:
        with start_http_server(engine) as http:
            init_info = trainer.call_function(create_sender)
            init_info |= {"packed": True, "packed_buffer_size_bytes": BUFFER_BYTES}
            trainer.start_call(send_over_nccl)
            post_json(http, "/init_weight_transfer_engine", init_info=init_info)
            post_json(http, "/update_weights", update_info=description)
            trainer.get_result()
            assert_has_weights(engine, other_policy)

            for seed, model, is_packed in [(0, policy, False), (1, other_policy, True)]:
                post_json(http, "/init_weight_transfer_engine", init_info={"packed": is_packed})
                handles = trainer.call_function(share_tensors, seed, is_packed)
                fields = {"ipc_handles_pickled": handles, "chunk_capacity": 1 << 30, "last": True}
                post_json(http, "/update_weights", update_info=description | fields)
                assert_has_weights(engine, model)
    finally:
        trainer.kill()
