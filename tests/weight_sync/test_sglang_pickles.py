"""Decoding the pickled tensor handles of SGLang's clients, without SGLang installed."""

import base64
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import ModuleType

import pytest
import torch
from torch.multiprocessing import reductions

from rollout.weight_sync import decode_sglang_payload
from tests.utils.tensors import assert_named_tensors_equal, make_mixed_tensors

MODEL_RUNNER_MODULE = "sglang.srt.model_executor.model_runner"
TENSOR_BUCKET_MODULE = "sglang.srt.weight_sync.tensor_bucket"
PATCH_TORCH_MODULE = "sglang.srt.utils.patch_torch"
DEVICE_ARGUMENT_INDEX = 6  # Of torch's `rebuild_cuda_tensor`.


def get_stub_class(module_name, class_name):
    """Return an empty class that pickles under one of SGLang's names."""
    name_parts = module_name.split(".")
    for part_count in range(1, len(name_parts) + 1):
        package_name = ".".join(name_parts[:part_count])
        sys.modules.setdefault(package_name, ModuleType(package_name))
    stub_class = type(class_name, (), {"__module__": module_name})
    return vars(sys.modules[module_name]).setdefault(class_name, stub_class)


def make_stub_object(module_name, class_name, **attributes):
    instance = get_stub_class(module_name, class_name)()
    vars(instance).update(attributes)
    return instance


def make_local_serialized_tensor(payloads):
    return make_stub_object(MODEL_RUNNER_MODULE, "LocalSerializedTensor", values=payloads)


class PickledCall:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self._function = function
        self._arguments = arguments

    def __reduce__(self):
        return self._function, self._arguments


def dump_handles(value):
    """Pickle `value`, with handles in place of its tensors' data."""
    return bytes(ForkingPickler.dumps(value))


def make_tensor_list(tensors):
    return list(tensors.items())


def make_per_rank_list(tensors):
    """Only rank 1's payloads are valid."""
    return [
        (name, make_local_serialized_tensor([b"rank 0", dump_handles(tensor)]))
        for name, tensor in tensors.items()
    ]


def make_flattened_bucket(tensors, offset_error=0):
    byte_vectors = [tensor.flatten().view(torch.uint8) for tensor in tensors.values()]
    metadata = []
    offset = offset_error
    for (name, tensor), byte_vector in zip(tensors.items(), byte_vectors, strict=True):
        entry = make_stub_object(
            TENSOR_BUCKET_MODULE,
            "FlattenedTensorMetadata",
            name=name,
            shape=tensor.shape,
            dtype=tensor.dtype,
            start_idx=offset,
            end_idx=offset + len(byte_vector),
            numel=len(byte_vector),
        )
        metadata.append(entry)
        offset += len(byte_vector)
    return {"flattened_tensor": torch.cat(byte_vectors), "metadata": metadata}


def make_device_uuid_list(tensors):
    """Imitate SGLang's patch of torch, which identifies the GPU by its UUID."""
    rebuild_function = get_stub_class(PATCH_TORCH_MODULE, "_rebuild_cuda_tensor_modified")
    named_calls = []
    for name, tensor in tensors.items():
        arguments = list(reductions.reduce_tensor(tensor)[1])
        arguments[DEVICE_ARGUMENT_INDEX] = str(torch.cuda.get_device_properties(tensor.device).uuid)
        named_calls.append((name, PickledCall(rebuild_function, *arguments)))
    return named_calls


def create_payload(state, make_content, device, sharing_strategy="file_system"):
    """Runs in a peer process, whose `state` keeps the tensors alive."""
    torch.multiprocessing.set_sharing_strategy(sharing_strategy)
    state.content = make_content(make_mixed_tensors(device=device))
    return dump_handles(state.content)


@pytest.fixture(autouse=True)
def remove_stub_modules():
    yield
    for name in list(sys.modules):
        if name.startswith("sglang"):
            del sys.modules[name]


@pytest.mark.parametrize(
    "make_content", [make_tensor_list, make_per_rank_list, make_flattened_bucket]
)
def test_payload_from_an_unrelated_process_decodes_as_bytes_and_base64(peers, make_content):
    payload = peers[0].call_function(create_payload, make_content, "cpu")
    assert_named_tensors_equal(decode_sglang_payload(payload, rank=1), make_mixed_tensors())
    payload = peers[0].call_function(create_payload, make_content, "cpu")
    text = base64.b64encode(payload).decode()
    assert_named_tensors_equal(decode_sglang_payload(text, rank=1), make_mixed_tensors())


@pytest.mark.gpu
def test_cuda_handles_decode_only_in_another_process(make_peer):
    sender = make_peer(PYTORCH_CUDA_ALLOC_CONF="", PYTORCH_ALLOC_CONF="")
    for make_content in (
        make_tensor_list,
        make_per_rank_list,
        make_flattened_bucket,
        make_device_uuid_list,
    ):
        payload = sender.call_function(create_payload, make_content, "cuda")
        assert_named_tensors_equal(decode_sglang_payload(payload, rank=1), make_mixed_tensors())
    with pytest.raises(ValueError, match="in the process that created it"):
        decode_sglang_payload(dump_handles([("weight", torch.ones(2, device="cuda"))]))


def test_file_descriptors_open_only_with_the_senders_authentication_key(peers):
    base = torch.arange(12.0)
    views = {"first": base[:4], "second": base[4:], "parameter": torch.nn.Parameter(base)}
    assert_named_tensors_equal(decode_sglang_payload(dump_handles(make_tensor_list(views))), views)
    payload = peers[0].call_function(create_payload, make_tensor_list, "cpu", "file_descriptor")
    with pytest.raises(ValueError, match="file_system"):
        decode_sglang_payload(payload)


def test_pickle_that_calls_a_function_outside_the_allowlist_raises_without_running_it(tmp_path):
    marker_path = tmp_path / "marker"
    direct = pickle.dumps([("weight", PickledCall(os.mknod, str(marker_path)))])
    nested = dump_handles([("weight", make_local_serialized_tensor([direct]))])
    through_torch = pickle.dumps([("weight", PickledCall(torch.storage._load_from_bytes, direct))])
    for payload in (direct, nested, through_torch):
        with pytest.raises(ValueError, match="not in the allowlist"):
            decode_sglang_payload(payload)
    assert not marker_path.exists()


@pytest.mark.parametrize("offset_error", [-2, 2])
def test_offsets_outside_a_flattened_bucket_raise(offset_error):
    payload = dump_handles(make_flattened_bucket(make_mixed_tensors(), offset_error))
    with pytest.raises(ValueError, match="outside the buffer"):
        decode_sglang_payload(payload)


def test_view_outside_its_storage_raises():
    rebuild_function, (tensor_class, storage, _) = reductions.reduce_tensor(torch.ones(4))
    metadata = (2, (4,), (1,), False)  # Offset, shape, strides and requires_grad.
    view = PickledCall(rebuild_function, tensor_class, storage, metadata)
    with pytest.raises(ValueError, match="out of bounds"):
        decode_sglang_payload(dump_handles([("weight", view)]))


@pytest.mark.parametrize(
    "payload", [b"", "not base64!", pickle.dumps(3), pickle.dumps([("a", 1)]), pickle.dumps({})]
)
def test_malformed_payload_raises(payload):
    with pytest.raises(ValueError, match="serialized_named_tensors"):
        decode_sglang_payload(payload)
