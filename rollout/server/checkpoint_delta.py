"""Applies one of slime's weight deltas to a safetensors checkpoint, in place.

A delta is a directory of safetensors files. Each entry is the compressed difference of one tensor's
bytes, and the file's metadata has the checksum of the new bytes.
"""

import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash
import zstandard
from safetensors import SafetensorError, safe_open

from rollout.engine.validation import parse_struct

THREAD_COUNT = 8
HEADER_LENGTH_BYTES = 8  # of a safetensors file
INDEX_DTYPE = np.dtype("<u4")
CHECKSUM_FUNCTIONS: dict[str, Callable[[memoryview], str]] = {
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
}


class DeltaFormat(msgspec.Struct, kw_only=True):
    """The `metadata` of a delta's index file."""

    base_version: str
    delta_encoding: Literal["xor", "overwrite"]
    compression_format: Literal["zstd"]
    checksum_format: Literal["xxh3-128", "adler32"]


def apply_delta(
    checkpoint_directory: Path,
    delta_directory: Path,
    metadata: dict[str, Any],
    weight_map: dict[str, str],
    base_version: int,
) -> None:
    """Update the checkpoint, which is at `base_version`. An error may leave it partly updated.

    `metadata` and `weight_map` are those of the delta's index file.
    """
    delta_format = parse_struct(metadata, DeltaFormat, str(delta_directory))
    if int(delta_format.base_version) != base_version:
        raise ValueError(
            f"{delta_directory} has base_version {delta_format.base_version}, not {base_version}"
        )
    tensor_bytes = _map_tensor_bytes(checkpoint_directory)
    for file_name in sorted(set(weight_map.values())):
        path = delta_directory / file_name
        names = [name for name in weight_map if weight_map[name] == file_name]
        try:
            _apply_delta_file(path, names, tensor_bytes, delta_format)
        except (ValueError, IndexError, SafetensorError, zstandard.ZstdError) as error:
            raise ValueError(f"cannot apply {path}: {error}") from error


def _apply_delta_file(
    path: Path, names: list[str], tensor_bytes: dict[str, np.ndarray], delta_format: DeltaFormat
) -> None:
    compute_checksum = CHECKSUM_FUNCTIONS[delta_format.checksum_format]
    with safe_open(path, framework="numpy") as file, ThreadPoolExecutor(THREAD_COUNT) as pool:
        checksums = file.metadata() or {}
        missing_names = set(names).difference(file.keys())
        if missing_names:
            raise ValueError(f"it lacks {min(missing_names)}, which the index's weight_map lists")

        def update_tensor(name: str) -> None:
            if name not in tensor_bytes:
                raise ValueError(f"the checkpoint has no tensor {name}")
            target = tensor_bytes[name]
            difference = _decompress_difference(name, file.get_tensor(name), len(target))
            if delta_format.delta_encoding == "xor":
                target ^= difference
            else:
                _overwrite_bytes(target, difference)
            if compute_checksum(target.data) != checksums.get(name):
                raise ValueError(f"the checksum of {name} differs: is the base checkpoint right?")

        list(pool.map(update_tensor, names))


def _decompress_difference(name: str, compressed: np.ndarray, byte_count: int) -> np.ndarray:
    """`byte_count` is the tensor's size. The largest difference overwrites all of its bytes."""
    max_bytes = INDEX_DTYPE.itemsize + (INDEX_DTYPE.itemsize + 1) * byte_count
    # `max_output_size` applies only to a frame whose header has no size.
    if zstandard.frame_content_size(compressed.data) > max_bytes:
        raise ValueError(f"{name} decompresses to more than {max_bytes} bytes")
    return np.frombuffer(zstandard.decompress(compressed.data, max_output_size=max_bytes), np.uint8)


def _overwrite_bytes(target: np.ndarray, difference: np.ndarray) -> None:
    """`difference` is a count, that many byte indices, and their new values."""
    count = int(np.frombuffer(difference, INDEX_DTYPE, count=1)[0])
    indices = np.frombuffer(difference, INDEX_DTYPE, count=count, offset=INDEX_DTYPE.itemsize)
    target[indices] = difference[INDEX_DTYPE.itemsize + indices.nbytes :]


def _map_tensor_bytes(directory: Path) -> dict[str, np.ndarray]:
    """Return a writable view of each tensor's bytes. The safetensors package offers none."""
    tensor_bytes = {}
    for path in directory.glob("*.safetensors"):
        file_bytes = np.memmap(path, np.uint8, "r+")
        header_length = int.from_bytes(file_bytes[:HEADER_LENGTH_BYTES].tobytes(), "little")
        data_start = HEADER_LENGTH_BYTES + header_length
        header = msgspec.json.decode(file_bytes[HEADER_LENGTH_BYTES:data_start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            tensor_bytes[name] = file_bytes[data_start + start : data_start + end]
    return tensor_bytes
