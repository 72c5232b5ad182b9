"""Receiving broadcasts from a trainer. Functions with a `state` argument run in a peer process."""

import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rollout.weight_sync import BroadcastGroup, create_process_group
from rollout.weight_sync.trainer_connection import TrainerConnection
from tests.utils.tensors import assert_named_tensors_equal, make_mixed_tensors

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
HOST = "127.0.0.1"
GROUP_NAME = "weights"


def open_listener(state):
    state.listener = socket.create_server((HOST, 0))
    return state.listener.getsockname()[1]


def create_trainer_group(state, world_size, device):
    """Create the group as SGLang's trainers do: by torch's helper, under a prefixed store."""
    timeout = timedelta(seconds=60)
    port = state.listener.getsockname()[1]
    tcp_store = dist.TCPStore(
        HOST,
        port,
        world_size,
        is_master=True,
        timeout=timeout,
        master_listen_fd=state.listener.detach(),
    )
    state.trainer_group, _ = c10d._new_process_group_helper(
        group_size=world_size,
        group_rank=0,
        global_ranks_in_group=[],
        backend=dist.Backend(BACKENDS[device]),
        store=dist.PrefixStore(GROUP_NAME, tcp_store),
        group_name=GROUP_NAME,
        timeout=timeout,
    )
    c10d._world.pg_group_ranks[state.trainer_group] = {rank: rank for rank in range(world_size)}


def broadcast_tensors(state, seed, device, is_flattened=False, tensor_count=None):
    tensors = [tensor.contiguous() for tensor in make_mixed_tensors(seed, device).values()]
    tensors = tensors[:tensor_count]
    if is_flattened:
        tensors = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])]
    for tensor in tensors:
        dist.broadcast(tensor, 0, group=state.trainer_group)
    if device == "cuda":
        torch.cuda.synchronize()


def destroy_trainer_group(state):
    dist.destroy_process_group(state.trainer_group)
    del state.trainer_group


def join_group(state, port, rank, world_size, device, timeout_seconds):
    state.broadcast_group = BroadcastGroup(
        HOST, port, rank, world_size, GROUP_NAME, BACKENDS[device], device, timeout_seconds
    )


def receive_tensors(state, **overrides):
    tensors = make_mixed_tensors()
    arguments = {
        "names": list(tensors),
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }
    received = state.broadcast_group.receive_tensors(**(arguments | overrides))
    return [(name, tensor.cpu()) for name, tensor in received]


def leave_group(state):
    state.broadcast_group.destroy()
    assert not dist.is_initialized()


def create_default_group(_state):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def destroy_default_group(_state):
    dist.destroy_process_group()


def connect_peers(trainer, receiver, device, timeout_seconds=60):
    port = trainer.call_function(open_listener)
    receiver.start_call(
        join_group, port, rank=1, world_size=2, device=device, timeout_seconds=timeout_seconds
    )
    trainer.call_function(create_trainer_group, world_size=2, device=device)
    receiver.get_result()


def assert_update_arrives(trainer, receiver, seed, device, is_flattened=False):
    receiver.start_call(receive_tensors, is_flattened=is_flattened)
    trainer.call_function(broadcast_tensors, seed, device, is_flattened)
    assert_named_tensors_equal(receiver.get_result(), make_mixed_tensors(seed))


@pytest.fixture
def trainer(peers):
    peers[0].call_function(create_default_group)
    yield peers[0]
    peers[0].call_function(destroy_default_group)


@pytest.fixture
def receiver(peers):
    return peers[1]


def test_separate_and_flattened_broadcasts_arrive_despite_invalid_calls(trainer, receiver, device):
    connect_peers(trainer, receiver, device)
    assert_update_arrives(trainer, receiver, seed=1, device=device)
    with pytest.raises(RuntimeError, match="ValueError: weight: dtype 'float33'"):
        receiver.call_function(receive_tensors, names=["weight"], dtypes=["float33"], shapes=[[2]])
    with pytest.raises(RuntimeError, match="ValueError: names, dtypes and shapes differ"):
        receiver.call_function(receive_tensors, names=["weight"], dtypes=[], shapes=[[2]])
    assert_update_arrives(trainer, receiver, seed=2, device=device, is_flattened=True)
    receiver.call_function(leave_group)
    trainer.call_function(destroy_trainer_group)


def test_nccl_error_names_the_variable_that_must_match_the_trainer():
    def raise_nccl_error(store, listen_address):
        raise RuntimeError("NCCL: unhandled cuda error")

    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    server_store = dist.TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach())
    with pytest.raises(RuntimeError, match=r"unhandled cuda error\n.*NCCL_CUMEM_ENABLE"):
        TrainerConnection(
            raise_nccl_error,
            address=HOST,
            port=server_store.port,
            world_size=2,
            timeout_seconds=10,
            description="group",
        )


def test_trainer_exit_during_an_update_raises_and_a_new_trainer_can_connect(
    trainer, receiver, make_peer, device
):
    failing_trainer = make_peer(NCCL_HOSTID="failing", NCCL_SOCKET_IFNAME="lo")
    timeout_seconds = 15 if device == "cuda" else 3  # NCCL takes seconds to connect.
    failing_trainer.call_function(create_default_group)
    connect_peers(failing_trainer, receiver, device, timeout_seconds)
    receiver.start_call(receive_tensors)
    failing_trainer.call_function(broadcast_tensors, seed=0, device=device, tensor_count=2)
    failing_trainer.kill()
    start_time = time.monotonic()
    with pytest.raises(RuntimeError, match="group 'weights': receiving from the trainer failed"):
        receiver.get_result()
    assert time.monotonic() - start_time < timeout_seconds + 5
    with pytest.raises(RuntimeError, match="has failed or been destroyed"):
        receiver.call_function(receive_tensors)

    connect_peers(trainer, receiver, device)
    assert_update_arrives(trainer, receiver, seed=3, device=device)
    receiver.call_function(leave_group)
    trainer.call_function(destroy_trainer_group)


def test_receive_times_out_if_the_trainer_does_not_broadcast(trainer, receiver):
    connect_peers(trainer, receiver, "cpu", timeout_seconds=2)
    start_time = time.monotonic()
    with pytest.raises(RuntimeError, match=r"receiving from the trainer failed \(timeout 2 s\)"):
        receiver.call_function(receive_tensors)
    assert time.monotonic() - start_time < 6
    trainer.call_function(destroy_trainer_group)


@pytest.mark.parametrize("has_store", [False, True])
def test_join_times_out_if_the_trainer_is_absent(has_store):
    with socket.socket() as reserved_socket:
        reserved_socket.bind((HOST, 0))
        port = reserved_socket.getsockname()[1]
        if has_store:
            reserved_socket.listen()
            descriptor = reserved_socket.detach()
            _store = dist.TCPStore(HOST, port, is_master=True, master_listen_fd=descriptor)
        start_time = time.monotonic()
        with pytest.raises(RuntimeError, match=f"joining the trainer at {HOST}:{port} failed"):
            BroadcastGroup(HOST, port, 1, 2, GROUP_NAME, "gloo", "cpu", timeout_seconds=0.5)
    assert time.monotonic() - start_time < 4


@pytest.mark.parametrize(
    ("rank", "backend", "message"),
    [
        (0, "gloo", "rank 0 must"),
        (2, "gloo", "world_size 2"),
        (1, "mpi", "backend must be"),
        (1, "nccl", "needs a GPU"),
    ],
)
def test_invalid_group_arguments_raise(rank, backend, message):
    with socket.create_server((HOST, 0)) as listener, pytest.raises(ValueError, match=message):
        BroadcastGroup(HOST, listener.getsockname()[1], rank, 2, GROUP_NAME, backend, "cpu")


def reduce_in_private_group(_state, store_path, rank, device):
    process_group = create_process_group(
        dist.FileStore(store_path, 2), BACKENDS[device], rank, world_size=2, timeout_seconds=60
    )
    total = torch.tensor([rank + 1.0], device=device)
    dist.all_reduce(total, group=process_group)
    result = (total.item(), dist.is_initialized())
    process_group.abort()
    return result


def test_private_process_group_works_without_a_default_group(peers, tmp_path, device):
    for rank, peer in enumerate(peers):
        peer.start_call(reduce_in_private_group, str(tmp_path / "store"), rank, device)
    assert [peer.get_result() for peer in peers] == [(3.0, False)] * 2
