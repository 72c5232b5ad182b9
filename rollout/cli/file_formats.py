"""Reads records from JSON Lines and Parquet files, without loading a whole file into memory."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    import pyarrow

SUPPORTED_FORMATS = "JSON Lines (.jsonl: one object per line, in UTF-8) and Parquet (.parquet)"
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", "")
READ_BATCH_SIZE = 1024  # records
PARQUET_BUFFER_BYTES = 1 << 20

Record = dict[str, Any]
MAX_BATCH_BYTES = 4 << 30  # of preprocessed images and videos

Item = TypeVar("Item")


class LocatedRecord(NamedTuple):
    location: str  # the file and line or row, for error messages
    record: Record


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in JSON_LINES_SUFFIXES


def split_into_batches(
    items: Iterable[Item], batch_size: int, count_bytes: Callable[[Item], int] = lambda _: 0
) -> Iterator[list[Item]]:
    """A batch ends early once its items take `MAX_BATCH_BYTES`."""
    batch = []
    byte_count = 0
    for item in items:
        batch.append(item)
        byte_count += count_bytes(item)
        if len(batch) == batch_size or byte_count >= MAX_BATCH_BYTES:
            yield batch
            batch = []
            byte_count = 0
    if batch:
        yield batch


def read_records(path: Path) -> Iterator[LocatedRecord]:
    """Read `path` as Parquet if its suffix says so, and otherwise as JSON Lines."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not path.is_file():  # callers read the file several times, which a pipe does not allow
        raise ValueError(f"{path} is not a regular file")
    return _read_parquet_records(path) if is_parquet(path) else _read_json_lines(path)


def read_parquet_batches(path: Path, batch_size: int) -> Iterator["pyarrow.RecordBatch"]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(
        path, pre_buffer=False, buffer_size=PARQUET_BUFFER_BYTES
    ) as file:
        yield from file.iter_batches(batch_size)


def _read_parquet_records(path: Path) -> Iterator[LocatedRecord]:
    import pyarrow

    try:
        batches = read_parquet_batches(path, READ_BATCH_SIZE)
        records = (record for batch in batches for record in batch.to_pylist())
        for row_number, record in enumerate(records, start=1):
            yield LocatedRecord(location=f"{path}, row {row_number}", record=record)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _read_json_lines(path: Path) -> Iterator[LocatedRecord]:
    is_first_record = True
    with path.open("rb") as file:
        for line_number, raw_line in enumerate(file, start=1):
            line = raw_line.removeprefix(codecs.BOM_UTF8).rstrip()
            if not line:
                continue
            location = f"{path}:{line_number}"
            try:
                record = _parse_json_line(line)
            except ValueError as error:
                hint = _describe_unsupported_format(path) if is_first_record else ""
                raise ValueError(f"{location}: {error}{hint}") from None
            is_first_record = False
            yield LocatedRecord(location=location, record=record)


def _parse_json_line(line: bytes) -> Record:
    try:
        record = json.loads(line.decode())
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg} (column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON in UTF-8: {error}") from None
    if not isinstance(record, dict):
        raise ValueError(f"each line must be a JSON object, got {type(record).__name__}")
    return record


def _describe_unsupported_format(path: Path) -> str:
    hint = f". The supported formats are {SUPPORTED_FORMATS}"
    return hint if is_json_lines(path) else f"{hint}: convert this {path.suffix} file"
