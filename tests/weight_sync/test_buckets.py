"""Sending tensors through a staging buffer."""

import logging
import os
import time
from pathlib import Path

import msgspec
import pytest
import torch

from rollout.weight_sync import BucketEntry, BufferHandle, Receiver, Sender, compute_staging_bytes
from tests.utils.tensors import assert_named_tensors_equal, make_mixed_tensors

HANDLE_TYPES = {"cpu": "HostHandle", "cuda": "CudaHandle"}


def view_as_rows(tensor):
    return tensor.flatten(0, -2) if tensor.ndim > 2 else torch.atleast_1d(tensor)


def copy_bucket(receiver, entries, received, device="cpu"):
    """Copy each entry's rows into its tensor in the dict `received`."""
    with receiver.read_bucket(entries) as views:
        for entry, rows in views:
            if entry.name not in received:
                received[entry.name] = torch.full(
                    entry.shape, torch.nan, dtype=rows.dtype, device=device
                )
            end_row = entry.first_row + entry.row_count
            view_as_rows(received[entry.name])[entry.first_row : end_row] = view_as_rows(rows)


def open_receiver(state, encoded_handle, device):
    state.receiver = Receiver(msgspec.msgpack.decode(encoded_handle, type=BufferHandle), device)
    state.received = {}
    state.device = device


def receive_bucket(state, encoded_entries):
    entries = msgspec.msgpack.decode(encoded_entries, type=list[BucketEntry])
    copy_bucket(state.receiver, entries, state.received, state.device)


def close_receiver(state):
    state.receiver.close()
    return {name: tensor.cpu() for name, tensor in state.received.items()}


def send_to_peers(peers, sender, tensors, device):
    """Return the tensors that each peer received."""
    for peer in peers:
        peer.call_function(open_receiver, msgspec.msgpack.encode(sender.handle), device)
    try:
        for entries in sender.pack(tensors):
            for peer in peers:
                peer.call_function(receive_bucket, msgspec.msgpack.encode(entries))
    finally:
        received = [peer.call_function(close_receiver) for peer in peers]
    return received


def count_descriptors_and_mappings(_state=None):
    descriptor_count = len(os.listdir("/proc/self/fd"))
    mapping_count = Path("/proc/self/maps").read_text().count("memfd:rollout")
    return descriptor_count, mapping_count


def pack_one_bucket(state, device):
    state.sender = Sender(device, 1 << 16)
    entries = next(state.sender.pack(make_mixed_tensors(device=device).items()))
    return state.sender.handle, entries


@pytest.mark.parametrize("buffer_bytes", [130, 1000, 1 << 16])
def test_tensors_arrive_with_any_buffer_size_and_all_buckets_but_the_last_have_more(buffer_bytes):
    tensors = make_mixed_tensors()
    received = {}
    has_more_values = []
    with Sender("cpu", buffer_bytes) as sender, Receiver(sender.handle, "cpu") as receiver:
        for entries in sender.pack(tensors.items()):
            copy_bucket(receiver, entries, received)
            has_more_values.append({entry.has_more for entry in entries})
    assert_named_tensors_equal(received, tensors)
    assert has_more_values == [{True}] * (len(has_more_values) - 1) + [{False}]


def test_update_that_fits_is_one_bucket_in_the_requested_dtype():
    tensors = make_mixed_tensors()
    shapes = [tensor.shape for tensor in tensors.values()]
    assert compute_staging_bytes(shapes, torch.bfloat16, max_bytes=1000) == 1000
    received = {}
    with (
        Sender("cpu", compute_staging_bytes(shapes, torch.bfloat16)) as sender,
        Receiver(sender.handle, "cpu") as receiver,
    ):
        [entries] = sender.pack(tensors.items(), torch.bfloat16)
        copy_bucket(receiver, entries, received)
    expected = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    assert_named_tensors_equal(received, expected)


def test_pack_reads_only_one_tensor_beyond_the_bucket():
    tensors = ((str(index), torch.zeros(64)) for index in range(10))
    with Sender("cpu", 1024) as sender:
        assert len(next(sender.pack(tensors))) == 4
    next_name, _ = next(tensors)
    assert next_name == "5"


def test_wire_format_is_stable_and_has_more_is_optional():
    with Sender("cpu", 1024) as sender:
        [entries] = sender.pack([("weight", torch.zeros(2, 3))])
        handle = msgspec.to_builtins(sender.handle)
    assert handle.keys() == {"type", "size", "process", "descriptor", "token"}
    fields = ["weight", [2, 3], "torch.float32", 0, 2, 0]
    assert msgspec.json.decode(msgspec.json.encode(entries)) == [[*fields, False]]
    assert msgspec.convert([fields], list[BucketEntry]) == entries


def test_two_unrelated_processes_receive_an_update(peers, device):
    tensors = make_mixed_tensors(device=device)
    with Sender(device, 4096) as sender:
        assert type(sender.handle).__name__ == HANDLE_TYPES[device]
        for received in send_to_peers(peers, sender, tensors.items(), device):
            assert_named_tensors_equal(received, tensors)


def test_many_updates_leak_nothing_even_if_some_fail(peers, device):
    buffer_bytes = 1 << 25 if device == "cuda" else 1 << 14
    tensors = list(make_mixed_tensors(device=device).items())
    oversized_row = ("wide", torch.zeros((), device=device).expand(1, buffer_bytes))

    def count_resources():
        peer_counts = peers[0].call_function(count_descriptors_and_mappings)
        return count_descriptors_and_mappings(), peer_counts

    def send_update(named_tensors):
        with Sender(device, buffer_bytes) as sender:
            send_to_peers(peers[:1], sender, named_tensors, device)

    for update_index in range(200):
        if update_index == 5:  # The first updates initialize the libraries.
            initial_counts = count_resources()
            initial_free_bytes = torch.cuda.mem_get_info()[0] if device == "cuda" else 0
        if update_index % 10 == 0:
            with pytest.raises(ValueError, match="wide: a row takes"):
                send_update([*tensors, oversized_row])
        else:
            send_update(tensors)
    assert count_resources() == initial_counts
    if device == "cuda":
        assert torch.cuda.mem_get_info()[0] > initial_free_bytes - buffer_bytes


def test_killed_sender_leaves_no_buffer(make_peer):
    sender_process = make_peer()
    handle, _ = sender_process.call_function(pack_one_bucket, "cpu")
    Receiver(handle, "cpu").close()
    sender_process.kill()
    assert not [name for name in os.listdir("/dev/shm") if handle.token in name]
    with pytest.raises(ValueError, match="no such buffer"):
        Receiver(handle, "cpu")


def test_use_host_memory_replaces_the_buffer_and_logs_the_reason(peers, device, caplog):
    tensors = make_mixed_tensors(device=device)
    with caplog.at_level(logging.WARNING), Sender(device, 4096) as sender:
        sender.use_host_memory("peer access failed")
        [received] = send_to_peers(peers[:1], sender, tensors.items(), device)
    assert_named_tensors_equal(received, tensors)
    assert "CUDA IPC is not possible (peer access failed)" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offset": -256}, "offsets"),
        ({"offset": 1000}, "offsets"),
        ({"first_row": 1}, "rows 1 to 5"),
        ({"row_count": -1}, "rows"),
        ({"shape": (4, -4)}, "shape"),
        ({"shape": (4, 1 << 62)}, "offsets"),
        ({"dtype": "load"}, "dtype"),
    ],
)
def test_invalid_entry_raises(changes, message):
    entry = BucketEntry(
        name="weight", shape=(4, 4), dtype="float32", first_row=0, row_count=4, offset=0
    )
    with (
        Sender("cpu", 1024) as sender,
        Receiver(sender.handle, "cpu") as receiver,
        pytest.raises(ValueError, match=f"weight: {message}"),
    ):
        copy_bucket(receiver, [msgspec.structs.replace(entry, **changes)], {})


@pytest.mark.parametrize(
    ("changes", "message"), [({"size": 2048}, "size is 2048"), ({"token": "old"}, "no such buffer")]
)
def test_invalid_handle_raises(changes, message):
    with Sender("cpu", 1024) as sender, pytest.raises(ValueError, match=message):
        Receiver(msgspec.structs.replace(sender.handle, **changes), "cpu")


@pytest.mark.gpu
def test_sender_with_expandable_segments_uses_cuda_ipc(peers):
    handle, entries = peers[0].call_function(pack_one_bucket, "cuda")
    received = {}
    with Receiver(handle, "cuda") as receiver:
        copy_bucket(receiver, entries, received, "cuda")
    assert type(handle).__name__ == "CudaHandle"
    assert_named_tensors_equal(received, make_mixed_tensors())


@pytest.mark.gpu
def test_packing_three_gigabytes_takes_under_30_milliseconds():
    tensors = [
        (str(index), torch.empty(2048, 2176, dtype=torch.bfloat16, device="cuda"))
        for index in range(340)
    ]
    elapsed_seconds = []
    for _ in range(3):
        with Sender("cuda") as sender:
            start_time = time.perf_counter()
            assert len(list(sender.pack(tensors))) == 3
            elapsed_seconds.append(time.perf_counter() - start_time)
    print(f"packing took {min(elapsed_seconds) * 1e3:.1f} ms")
    assert min(elapsed_seconds) < 0.03
