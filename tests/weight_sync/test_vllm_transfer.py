"""SkyRL's IPC chunks, with host memory in place of the buffer that a CUDA handle names."""

import base64
import pickle

import pytest
import torch
from torch.multiprocessing import reductions

from rollout.weight_sync import sglang_pickles
from rollout.weight_sync.vllm_transfer import IpcTransfer, TransferInit, TransferUpdate
from tests.utils.tensors import assert_named_tensors_equal
from tests.utils.vllm_senders import describe_tensors

DEVICE_UUID = "second-gpu"


def test_skyrl_chunk_is_split_into_its_tensors(monkeypatch):
    buffer = torch.arange(11, dtype=torch.bfloat16)
    tensors = {"first": buffer[:6].view(2, 3), "second": buffer[6:]}
    view_arguments = (torch.Tensor, buffer.shape, (1,), 0, torch.TypedStorage, buffer.dtype)
    ipc_arguments = (7, b"memory", buffer.nbytes, 0, False, b"/torch_0_1_2", 0, b"event", True)
    handle = (reductions.rebuild_cuda_tensor, view_arguments + ipc_arguments)
    pickled = base64.b64encode(pickle.dumps({"first-gpu": None, DEVICE_UUID: handle})).decode()
    monkeypatch.setattr(sglang_pickles, "get_device_uuid", lambda device: DEVICE_UUID)
    monkeypatch.setattr(sglang_pickles, "_find_device_index", {DEVICE_UUID: 0}.get)
    monkeypatch.setattr(reductions, "rebuild_cuda_tensor", lambda *arguments: buffer[:0])

    transfer = IpcTransfer(TransferInit(), torch.device("cuda", 0))
    fields = describe_tensors(tensors) | {"ipc_handles_pickled": pickled}
    received = list(transfer.receive_tensors(TransferUpdate(**fields, sizes=[6, 5])))
    assert_named_tensors_equal(received, tensors)
    with pytest.raises(ValueError, match="`sizes`"):
        transfer.receive_tensors(TransferUpdate(**fields, sizes=[5, 6]))
