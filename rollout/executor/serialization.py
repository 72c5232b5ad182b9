"""Encodes messages between processes as typed MessagePack. Nothing is pickled."""

from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import safetensors.torch
from msgspec.msgpack import Ext
from torch import Tensor

# MessagePack extension codes. A 1-D array is sent as raw bytes, with its index here as the code.
VECTOR_DTYPES = (np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.uint8))
TENSOR_CODE = len(VECTOR_DTYPES)
MULTIDIMENSIONAL_ARRAY_CODE = TENSOR_CODE + 1


def encode_message(message: object) -> bytes:
    try:
        return msgspec.msgpack.encode(message, enc_hook=_encode_extension)
    except OverflowError as error:
        raise ValueError(f"an argument is too large: {error}") from None


def decode_message(data: bytes, message_type: Any) -> Any:
    return msgspec.msgpack.decode(data, type=message_type, ext_hook=_decode_extension)


def _encode_extension(value: Any) -> Ext:
    if isinstance(value, Tensor):
        return Ext(TENSOR_CODE, safetensors.torch.save({"": value.detach().cpu().contiguous()}))
    if value.ndim > 1:
        return Ext(MULTIDIMENSIONAL_ARRAY_CODE, safetensors.numpy.save({"": value}))
    return Ext(VECTOR_DTYPES.index(value.dtype), value.tobytes())


def _decode_extension(code: int, data: memoryview) -> Any:
    if code == TENSOR_CODE:
        return safetensors.torch.load(bytes(data))[""]
    if code == MULTIDIMENSIONAL_ARRAY_CODE:
        return safetensors.numpy.load(bytes(data))[""]
    return np.frombuffer(bytearray(data), VECTOR_DTYPES[code])
