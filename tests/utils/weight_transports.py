"""Sends a model's weights to an engine by each transport, as a trainer would.

Every function in WEIGHT_TRANSPORTS takes the engine, the model, the engine's rank count and a
directory that does not exist yet.
"""

import base64
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import msgspec
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from rollout import checksum
from rollout.weight_sync import Sender, create_process_group

TRAINER_TIMEOUT_SECONDS = 180
GROUP_NAME = "weights"


def send_policy(engine, model, rank_count, directory):
    engine.update_weights_from_tensor(model)


def send_in_many_calls(engine, model, rank_count, directory):
    weights = model.state_dict()
    shuffled_names = sorted(weights, key=lambda name: name[::-1])
    engine.begin_weight_update()
    for name in shuffled_names:
        engine.update_weights_from_tensor({name: weights[name].double()})
    checksums = {name: checksum(weight, engine.dtype) for name, weight in weights.items()}
    engine.end_weight_update(checksums)


def serialize_tensors(named_tensors):
    """Return one rank's payload in SGLang's format."""
    return base64.b64encode(ForkingPickler.dumps(named_tensors)).decode()


def send_serialized(engine, model, rank_count, directory):
    named_tensors = [(name, weight.clone()) for name, weight in model.state_dict().items()]
    engine.update_weights_from_tensor([serialize_tensors(named_tensors) for _ in range(rank_count)])


def send_by_buffer(engine, model, rank_count, directory):
    with Sender("cpu", 40_000) as sender:
        for entries in sender.pack(model.state_dict().items()):
            engine.update_weights_from_buffer(*msgspec.to_builtins((sender.handle, entries)))


def send_by_disk(engine, model, rank_count, directory):
    directory.mkdir()
    save_file(model.state_dict(), directory / "model.safetensors")
    assert engine.update_weights_from_disk(directory) == (True, "Success", 0)


def send_by_broadcast(engine, model, rank_count, directory):
    with open_broadcast_group(engine, rank_count) as process_group:
        broadcast_weights(engine, process_group, model.state_dict())
    engine.destroy_weights_update_group(GROUP_NAME)


WEIGHT_TRANSPORTS = [
    send_policy,
    send_in_many_calls,
    send_serialized,
    send_by_buffer,
    send_by_disk,
    send_by_broadcast,
]


def make_loopback_store(world_size):
    """Return the master end of a TCP store that listens only on loopback, on a free port."""
    listener = socket.create_server(("127.0.0.1", 0))
    _, port = listener.getsockname()
    return dist.TCPStore(
        "127.0.0.1",
        port,
        world_size,
        is_master=True,
        timeout=timedelta(seconds=TRAINER_TIMEOUT_SECONDS),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_as_trainer(store, backend, world_size):
    group_store = dist.PrefixStore(f"{GROUP_NAME}/", dist.PrefixStore(GROUP_NAME, store))
    return create_process_group(
        group_store, backend, rank=0, world_size=world_size, timeout_seconds=TRAINER_TIMEOUT_SECONDS
    )


@contextmanager
def open_broadcast_group(engine, rank_count, timeout=None):
    """Make the engine join a gloo group with its argument `timeout`, and yield rank 0's end."""
    world_size = 1 + rank_count
    store = make_loopback_store(world_size)
    with ThreadPoolExecutor(1) as pool:
        group_future = pool.submit(join_as_trainer, store, "gloo", world_size)
        engine.init_weights_update_group(
            "127.0.0.1",
            store.port,
            rank_offset=1,
            world_size=world_size,
            group_name=GROUP_NAME,
            backend="gloo",
            timeout=timeout,
        )
    yield group_future.result()


def receive_weights(engine, weights, **options):
    """Make the engine receive broadcasts with the names, dtypes and shapes of `weights`."""
    dtypes = [weight.dtype for weight in weights.values()]
    shapes = [weight.shape for weight in weights.values()]
    engine.update_weights_from_distributed(list(weights), dtypes, shapes, GROUP_NAME, **options)


def broadcast_weights(engine, process_group, weights, flattened=False):
    tensors = list(weights.values())
    if flattened:
        tensors = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])]

    def broadcast_tensors():
        for tensor in tensors:
            process_group.broadcast(tensor, 0).wait()

    with ThreadPoolExecutor(1) as pool:
        broadcast_future = pool.submit(broadcast_tensors)
        receive_weights(engine, weights, load_format="flattened_bucket" if flattened else None)
    broadcast_future.result()
