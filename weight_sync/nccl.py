"""Joins a communicator that vLLM's `PyNcclCommunicator` has created.

That class calls NCCL directly, with a rendezvous that torch's process groups cannot join.
"""

import ctypes
import pickletools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p

import torch
import torch.distributed as dist
from torch import Tensor

UNIQUE_ID_KEY = "broadcast_from/0/0"  # The first object that rank 0 publishes in the store.
UNIQUE_ID_BYTES = 128
NCCL_UINT8 = 1
NCCL_FLOAT32 = 7
NCCL_SUM = 0


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * UNIQUE_ID_BYTES),)


def extract_unique_id(pickled_id: bytes) -> bytes:
    """Find the id among the operands of a pickle, which is not loaded."""
    for _, operand, _ in pickletools.genops(pickled_id):
        if isinstance(operand, bytes) and len(operand) == UNIQUE_ID_BYTES:
            return operand
    raise ValueError(f"the trainer's store has no NCCL unique id under {UNIQUE_ID_KEY!r}")


class NcclCommunicator:
    """Its calls block until the other ranks make theirs. Any thread may call them."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, device: torch.device) -> None:
        self._library = _load_library()
        self._stream = torch.cuda.Stream(device)
        self._handle = c_void_p()
        unique_id = UniqueId.from_buffer_copy(extract_unique_id(store.get(UNIQUE_ID_KEY)))
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            # vLLM's constructor ends with an all-reduce of one float.
            value = torch.zeros(1, dtype=torch.float32, device=device)
            handle_pointer = ctypes.byref(self._handle)
            self._check(self._library.ncclCommInitRank(handle_pointer, world_size, unique_id, rank))
            self._run_collective("ncclAllReduce", value, NCCL_FLOAT32, NCCL_SUM)

    def broadcast_bytes(self, buffer: Tensor, source_rank: int) -> None:
        """NCCL broadcasts any dtype as bytes, so the sender's tensor need not be uint8."""
        self._run_collective("ncclBroadcast", buffer, NCCL_UINT8, source_rank)

    def abort(self) -> None:
        self._library.ncclCommAbort(self._handle)

    def _run_collective(self, name: str, tensor: Tensor, dtype_code: int, operand: int) -> None:
        collective = self._library[name]
        collective.argtypes = [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p]
        address = tensor.data_ptr()
        stream = self._stream
        with torch.cuda.device(stream.device):
            status = collective(
                address, address, len(tensor), dtype_code, operand, self._handle, stream.cuda_stream
            )
            self._check(status)
            stream.synchronize()

    def _check(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(f"NCCL: {self._library.ncclGetErrorString(status).decode()}")


def _load_library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnccl.so.2")  # torch has loaded it.
    library.ncclCommInitRank.argtypes = [POINTER(c_void_p), c_int, UniqueId, c_int]
    library.ncclCommAbort.argtypes = [c_void_p]
    library.ncclGetErrorString.restype = c_char_p
    return library
