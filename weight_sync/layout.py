"""Tensors stored in a flat byte buffer. Each function's `name` is the tensor's, for errors."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}


class TensorSpec(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: torch.dtype

    @property
    def byte_count(self) -> int:
        return count_bytes(self.name, self.shape, self.dtype)


def parse_tensor_specs(
    names: Sequence[str], dtypes: Sequence[str | torch.dtype], shapes: Sequence[Sequence[int]]
) -> list[TensorSpec]:
    if not len(names) == len(dtypes) == len(shapes):
        raise ValueError(
            f"names, dtypes and shapes differ in length: {len(names)}, {len(dtypes)}, {len(shapes)}"
        )
    return [
        TensorSpec(name=name, shape=shape, dtype=parse_dtype(name, dtype))
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True)
    ]


def parse_dtype(name: str, dtype: str | torch.dtype) -> torch.dtype:
    """Accept a dtype or its name, with or without the `torch.` prefix."""
    dtype_name = str(dtype).removeprefix("torch.")
    if dtype_name not in DTYPES:
        raise ValueError(f"{name}: dtype {dtype!r} is not a torch dtype")
    return DTYPES[dtype_name]


def count_bytes(name: str, shape: Sequence[int], dtype: torch.dtype) -> int:
    """Validate `shape`, and return the size of a contiguous tensor of that shape."""
    is_sequence = isinstance(shape, list | tuple)
    if not is_sequence or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"{name}: shape must be a list of non-negative integers, not {shape!r}")
    return math.prod(shape) * dtype.itemsize


def view_tensor(
    buffer: Tensor, offset: int, name: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Return a view of `buffer` from byte `offset`, or a copy if that is misaligned for `dtype`."""
    end = offset + count_bytes(name, shape, dtype)
    if offset < 0 or end > buffer.numel():
        raise ValueError(
            f"{name}: offsets {offset} to {end} are outside the buffer of {buffer.numel()} bytes"
        )
    tensor_bytes = buffer[offset:end]
    if tensor_bytes.storage_offset() % dtype.itemsize != 0:
        tensor_bytes = tensor_bytes.clone()
    return tensor_bytes.view(dtype).view(tuple(shape))


def split_whole_tensors(chunk: Tensor, specs: Iterable[TensorSpec]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a chunk without padding."""
    offset = 0
    for spec in specs:
        yield spec.name, view_tensor(chunk, offset, *spec)
        offset += spec.byte_count
