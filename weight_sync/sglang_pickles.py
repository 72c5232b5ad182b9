"""Decodes the pickled tensor handles that trainers send, against an exact allowlist.

Unpickling runs no code that the pickle names: it only records the calls. This module's own
constructors then build the tensors, after every name in the pickle has been accepted.
"""

import base64
import io
import os
import pickle
import re
from collections.abc import Callable
from multiprocessing import AuthenticationError, resource_sharer
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from rollout.weight_sync.layout import DTYPES, count_bytes, parse_dtype, view_tensor
from rollout.weight_sync.shared_buffers import get_device_uuid

TORCH_SHARED_FILE_PATTERN = re.compile(rb"/torch_\d+_\d+_\d+")
# torch writes to the reference counter that a CUDA handle names, without a bounds check.
REF_COUNTERS_PER_FILE = 10_000
CUDA_DEVICE_ARGUMENT_INDEX = 6  # Of `rebuild_cuda_tensor`.
# Classes that pickles pass as arguments, and that the constructors ignore.
IGNORED_CLASSES = (
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
    "torch.storage.TypedStorage",
    "torch.storage.UntypedStorage",
)


def decode_sglang_payload(payload: bytes | str, rank: int = 0) -> list[tuple[str, Tensor]]:
    """Return the (name, tensor) pairs in a pickle, given as bytes or base64.

    The pickle holds a list of named tensors, a list of named per-rank pickles from which `rank`
    selects, or a flattened bucket. A payload can be decoded only once. The tensors are views of the
    sender's memory: finish copying them, and drop them, before replying to the sender.
    """
    try:
        content = _load_payload(payload, rank)
        if isinstance(content, dict):
            buffer = content["flattened_tensor"]
            return [_read_bucket_entry(buffer, **entry) for entry in content["metadata"]]
        named_tensors = []
        for name, tensor in content:
            if not isinstance(name, str) or not isinstance(tensor, Tensor):
                raise ValueError("the payload must hold (name, tensor) pairs")
            named_tensors.append((name, tensor))
        return named_tensors
    except Exception as error:  # A malformed pickle can raise almost any exception.
        reason = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"serialized_named_tensors: {reason}") from error


def load_restricted_pickle(payload: bytes | str) -> Any:
    """Return a pickle's content, which may have dtypes and sizes. Its tuples become lists."""
    try:
        return _load_payload(payload, rank=0)
    except Exception as error:  # A malformed pickle can raise almost any exception.
        raise ValueError(f"cannot decode the trainer's pickle: {error!r}") from error


def open_vllm_ipc_handles(
    payload: str, device: torch.device, has_functions: bool = False
) -> list[Tensor]:
    """Return the tensors on `device` that vLLM's `ipc_handles_pickled` refers to.

    It has a dict, or a list of those, from GPU UUIDs to the arguments of `rebuild_cuda_tensor`.
    With `has_functions`, as from SkyRL, a value is a function, which is ignored, and the arguments.
    """
    content = load_restricted_pickle(payload)
    device_uuid = get_device_uuid(device)
    tensors = []
    try:
        for handles in content if isinstance(content, list) else [content]:
            arguments = handles[device_uuid]
            if has_functions:
                arguments = arguments[1]
            arguments[CUDA_DEVICE_ARGUMENT_INDEX] = device_uuid
            tensors.append(_rebuild_cuda_tensor(*arguments))
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"ipc_handles_pickled has no valid handle for GPU {device_uuid}: {error!r}"
        ) from None
    return tensors


class _RecordedCall:
    """The arguments with which a pickle called a name, and any attributes that it restored."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads a pickle as `_RecordedCall`s, which `build_value` then evaluates."""

    def __init__(self, data: bytes, rank: int) -> None:
        super().__init__(io.BytesIO(data))
        self._constructors_by_name = _get_constructors(rank)
        self._constructors_by_class: dict[type, Callable[..., Any]] = {}
        # Tensors may share a storage, whose handle can be opened only once.
        self._built_values: dict[_RecordedCall, Any] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in DTYPES:
            return DTYPES[name]
        qualified_name = f"{module}.{name}"
        if qualified_name in IGNORED_CLASSES:
            return None
        if qualified_name not in self._constructors_by_name:
            raise ValueError(f"{qualified_name} is not in the allowlist of a weight update")
        # Use a new class each time, because a pickle can set attributes on the class it receives.
        call_class = type(name, (_RecordedCall,), {})
        self._constructors_by_class[call_class] = self._constructors_by_name[qualified_name]
        return call_class

    def build_value(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.build_value(item) for item in value]
        if isinstance(value, dict):
            return {key: self.build_value(item) for key, item in value.items()}
        if not isinstance(value, _RecordedCall):
            return value
        if value not in self._built_values:
            constructor = self._constructors_by_class[type(value)]
            attributes = {key: item for key, item in vars(value).items() if key != "arguments"}
            self._built_values[value] = constructor(
                *self.build_value(value.arguments), **self.build_value(attributes)
            )
        return self._built_values[value]


def _get_constructors(rank: int) -> dict[str, Callable[..., Any]]:
    """Return the allowlist: the function that replaces each name that a pickle may call."""

    def load_local_tensor(values: list[bytes | str]) -> Any:
        if rank >= len(values):
            raise ValueError(
                f"a LocalSerializedTensor has {len(values)} values, and none for rank {rank}"
            )
        return _load_payload(values[rank], rank)

    torch_reductions = "torch.multiprocessing.reductions"
    model_runner = "sglang.srt.model_executor.model_runner"
    return {
        "torch.Size": tuple,
        f"{torch_reductions}.rebuild_tensor": _rebuild_host_tensor,
        f"{torch_reductions}.rebuild_typed_storage": _rebuild_typed_storage,
        f"{torch_reductions}.rebuild_storage_empty": lambda _storage_class: UntypedStorage(),
        f"{torch_reductions}.rebuild_storage_filename": _rebuild_storage_from_file,
        f"{torch_reductions}.rebuild_storage_fd": _rebuild_storage_from_descriptor,
        f"{torch_reductions}.rebuild_cuda_tensor": _rebuild_cuda_tensor,
        "multiprocessing.resource_sharer.DupFd": dict,
        "sglang.srt.utils.patch_torch._rebuild_cuda_tensor_modified": _rebuild_cuda_tensor,
        f"{model_runner}.LocalSerializedTensor": load_local_tensor,
        f"{model_runner}_components.weight_updater.LocalSerializedTensor": load_local_tensor,
        "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorBucket": dict,
        "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorMetadata": dict,
    }


def _load_payload(payload: bytes | str, rank: int) -> Any:
    data = base64.b64decode(payload, validate=True) if isinstance(payload, str) else payload
    unpickler = _RestrictedUnpickler(data, rank)
    return unpickler.build_value(unpickler.load())


def _read_bucket_entry(
    buffer: Tensor,
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    start_idx: int,
    end_idx: int,
    **_other_fields: Any,
) -> tuple[str, Tensor]:
    """The parameters after `buffer` are the fields of SGLang's `FlattenedTensorMetadata`."""
    if buffer.dtype != torch.uint8 or buffer.ndim != 1:
        raise ValueError(
            f"flattened_tensor must be a vector of uint8, not {buffer.dtype} {tuple(buffer.shape)}"
        )
    dtype = parse_dtype(name, dtype)
    size_bytes = count_bytes(name, shape, dtype)
    if end_idx - start_idx != size_bytes:
        raise ValueError(
            f"{name}: offsets {start_idx} to {end_idx} do not span its {size_bytes} bytes"
        )
    return str(name), view_tensor(buffer, start_idx, name, shape, dtype)


def _rebuild_typed_storage(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    """Represent a typed storage as a vector of all its elements."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def _rebuild_host_tensor(_tensor_class: None, elements: Tensor, metadata: list[Any]) -> Tensor:
    offset, shape, strides, _requires_grad = metadata
    return elements.as_strided(shape, strides, offset)  # Rejects a view outside the storage.


def _rebuild_storage_from_file(
    _storage_class: None, manager: bytes, file_name: bytes, size_bytes: int
) -> UntypedStorage:
    is_torch_file = TORCH_SHARED_FILE_PATTERN.fullmatch(file_name) is not None
    if not is_torch_file or not 0 <= size_bytes <= os.stat(b"/dev/shm" + file_name).st_size:
        raise ValueError(f"{file_name!r} is not a file of {size_bytes} bytes shared by torch")
    return reductions.rebuild_storage_filename(UntypedStorage, manager, file_name, size_bytes)


def _rebuild_storage_from_descriptor(
    _storage_class: None, dup_fd_state: dict[str, Any], size_bytes: int
) -> UntypedStorage:
    address, key = dup_fd_state["_id"]
    if not isinstance(address, str):
        raise ValueError(f"a tensor's descriptor must come from a local socket, not {address!r}")
    dup_fd: Any = object.__new__(resource_sharer.DupFd)
    dup_fd._id = (address, key)
    try:
        descriptor = dup_fd.detach()
    except AuthenticationError:
        raise ValueError(
            "a sender from another process tree must call "
            "torch.multiprocessing.set_sharing_strategy('file_system')"
        ) from None
    try:
        if not 0 <= size_bytes <= os.fstat(descriptor).st_size:
            raise ValueError(f"a storage of {size_bytes} bytes does not fit its shared file")
        open_storage = UntypedStorage._new_shared_fd_cpu  # type: ignore[attr-defined]
        return open_storage(descriptor, size_bytes)
    finally:
        os.close(descriptor)


def _rebuild_cuda_tensor(
    _tensor_class: None,
    shape: tuple[int, ...],
    strides: list[int],
    offset: int,
    _storage_class: None,
    dtype: torch.dtype,
    device: int | str,
    memory_handle: bytes | None,
    size_bytes: int,
    offset_bytes: int,
    _requires_grad: bool,
    ref_counter_file: bytes,
    ref_counter_index: int,
    event_handle: bytes,
    is_event_sync_required: bool,
) -> Tensor:
    """Validate the arguments of torch's `rebuild_cuda_tensor`, and call it."""
    if memory_handle is not None:
        _check_cuda_handle(memory_handle, ref_counter_file, ref_counter_index)
    if size_bytes < 0 or offset_bytes < 0:
        raise ValueError(f"a CUDA storage cannot have {size_bytes} bytes at offset {offset_bytes}")
    # SGLang replaces the device index with the GPU's UUID.
    device_index = _find_device_index(device) if isinstance(device, str) else device
    # Rebuild an empty view first: unlike torch's function, `as_strided` checks the bounds. The
    # arguments are positional because SGLang's patch, if this process has applied it, needs that.
    empty_view = reductions.rebuild_cuda_tensor(
        Tensor,
        (0,),  # tensor_size
        (1,),  # tensor_stride
        0,  # tensor_offset
        torch.TypedStorage,
        dtype,
        device_index,
        memory_handle,
        size_bytes,
        offset_bytes,
        False,  # requires_grad
        ref_counter_file,
        ref_counter_index,
        event_handle,
        is_event_sync_required,
    )
    return empty_view.as_strided(shape, strides, offset)


def _check_cuda_handle(
    memory_handle: bytes, ref_counter_file: bytes, ref_counter_index: int
) -> None:
    is_torch_file = TORCH_SHARED_FILE_PATTERN.fullmatch(ref_counter_file) is not None
    if not is_torch_file or not 0 <= ref_counter_index < REF_COUNTERS_PER_FILE:
        raise ValueError(
            f"{ref_counter_file!r} at offset {ref_counter_index} "
            "is not one of torch's reference counters"
        )
    is_from_this_process = ref_counter_file.startswith(b"/torch_%d_" % os.getpid())
    if is_from_this_process and memory_handle in reductions.shared_cache:
        raise ValueError(
            "CUDA cannot open a handle in the process that created it: pass the tensors themselves"
        )


def _find_device_index(device_uuid: str) -> int:
    visible_uuids = [get_device_uuid(index) for index in range(torch.cuda.device_count())]
    if device_uuid not in visible_uuids:
        raise ValueError(
            f"the tensor is on GPU {device_uuid}, which is not visible to this process"
        )
    return visible_uuids.index(device_uuid)
