import pickle

import pytest
import torch

from rollout.weight_sync.layout import TensorSpec
from rollout.weight_sync.nccl import UniqueId, extract_unique_id
from rollout.weight_sync.packed_chunks import ChunkUnpacker


def test_chunks_omit_their_last_padding_and_split_tensors():
    stream = torch.arange(160, dtype=torch.uint8)
    byte_ranges = {"a": (0, 6), "b": (16, 30), "c": (32, 102), "d": (112, 116)}
    unpacker = ChunkUnpacker(buffer_bytes=40)
    unpacker.add_specs(
        TensorSpec(name, [(end - start) // 2], torch.int16)
        for name, (start, end) in byte_ranges.items()
    )
    chunk_sizes = []
    tensors = {}
    while unpacker.has_pending_tensors:
        start = 32 * len(chunk_sizes)
        chunk_sizes.append(unpacker.count_next_chunk_bytes())
        tensors.update(unpacker.unpack_chunk(stream[start : start + chunk_sizes[-1]]))
    assert chunk_sizes == [30, 32, 32, 20]
    for name, (start, end) in byte_ranges.items():
        assert torch.equal(tensors[name], stream[start:end].view(torch.int16))


def test_unique_id_is_read_from_a_pickle_without_loading_it():
    data = bytes(range(128))
    assert extract_unique_id(pickle.dumps(UniqueId.from_buffer_copy(data))) == data
    with pytest.raises(ValueError, match="no NCCL unique id"):
        extract_unique_id(pickle.dumps(print))
