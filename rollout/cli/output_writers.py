"""Writes the output of `rollout generate`: one row per sample, with its prompt's columns."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rollout.cli.file_formats import (
    READ_BATCH_SIZE,
    SUPPORTED_FORMATS,
    Record,
    is_json_lines,
    is_parquet,
    read_parquet_batches,
    read_records,
    split_into_batches,
)

if TYPE_CHECKING:
    import pyarrow

# The rows that are in memory at once. As Python lists, tokens take ten times their binary size.
PARQUET_ROW_GROUP_SIZE = 256


class JsonLinesWriter:
    """Writes standard JSON: NaN and infinity become null, dates ISO 8601 and bytes base64."""

    def __init__(self, prompts_path: Path) -> None:
        self._prompts_path = prompts_path
        self._encoder = json.JSONEncoder(
            ensure_ascii=False, separators=(",", ":"), default=msgspec.to_builtins
        )
        if is_parquet(prompts_path):
            self._check_records()

    def write_output(self, path: Path, groups: Iterable[list[Record]]) -> None:
        """`groups` has, for each prompt, the new columns of each of its samples."""
        # For a lone surrogate, `backslashreplace` produces its JSON escape.
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for (_, record), group in zip(read_records(self._prompts_path), groups, strict=True):
                prompt_columns = _replace_non_finite(record)
                for sample_columns in group:
                    file.write(self._encoder.encode(prompt_columns | sample_columns) + "\n")

    def _check_records(self) -> None:
        for location, record in read_records(self._prompts_path):
            try:
                self._encoder.encode(record)
            except TypeError as error:
                raise ValueError(
                    f"{location}: a value has no JSON form, so use a .parquet output: {error}"
                ) from None


class ParquetWriter:
    """Copies the columns of a Parquet input as Arrow arrays, so their types do not change."""

    def __init__(self, prompts_path: Path, example_sample: Record, samples_per_prompt: int) -> None:
        import pyarrow.parquet

        self._prompts_path = prompts_path
        self._samples_per_prompt = samples_per_prompt
        self._sample_schema = _infer_schema([example_sample])
        try:
            if is_parquet(prompts_path):
                self._prompt_schema = pyarrow.parquet.read_schema(prompts_path)
            else:
                self._prompt_schema = _infer_json_lines_schema(prompts_path)
            # The metadata has the column types of pandas and of Hugging Face datasets.
            self._schema = pyarrow.schema(
                [*self._prompt_schema, *self._sample_schema], self._prompt_schema.metadata
            )
            # This raises for an Arrow type that Parquet lacks, such as a struct without fields.
            pyarrow.parquet.ParquetWriter(pyarrow.BufferOutputStream(), self._schema).close()
        except (pyarrow.ArrowException, OverflowError, TypeError, UnicodeError) as error:
            raise ValueError(
                f"the columns of {prompts_path} do not fit Parquet's types, "
                f"so use a .jsonl output: {error}"
            ) from None

    def write_output(self, path: Path, groups: Iterable[list[Record]]) -> None:
        """`groups` has, for each prompt, the new columns of each of its samples."""
        import pyarrow.parquet

        group_iterator = iter(groups)
        with pyarrow.parquet.ParquetWriter(path, self._schema) as writer:
            for prompt_batch in self._read_prompt_batches():
                prompt_rows = []
                samples = []
                for row_index in range(prompt_batch.num_rows):
                    prompt_rows += [prompt_batch.slice(row_index, 1)] * self._samples_per_prompt
                    samples += next(group_iterator)
                prompt_table = pyarrow.Table.from_batches(prompt_rows)
                sample_table = pyarrow.Table.from_pylist(samples, self._sample_schema)
                columns = prompt_table.columns + sample_table.columns
                writer.write_table(pyarrow.Table.from_arrays(columns, schema=self._schema))

    def _read_prompt_batches(self) -> Iterator["pyarrow.RecordBatch"]:
        import pyarrow

        batch_size = max(PARQUET_ROW_GROUP_SIZE // self._samples_per_prompt, 1)
        if is_parquet(self._prompts_path):
            yield from read_parquet_batches(self._prompts_path, batch_size)
            return
        for records in _read_record_batches(self._prompts_path, batch_size):
            yield pyarrow.RecordBatch.from_pylist(records, self._prompt_schema)


def create_output_writer(
    output_path: Path, prompts_path: Path, example_sample: Record, samples_per_prompt: int
) -> JsonLinesWriter | ParquetWriter:
    """Select the format by suffix. Raise `ValueError` if it cannot store the prompts' columns.

    `example_sample` has a value of the right type for each new column.
    """
    if is_parquet(output_path):
        return ParquetWriter(prompts_path, example_sample, samples_per_prompt)
    if is_json_lines(output_path):
        return JsonLinesWriter(prompts_path)
    raise ValueError(
        f"{output_path}: unknown output format {output_path.suffix!r}. "
        f"The supported formats are {SUPPORTED_FORMATS}"
    )


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return value


def _read_record_batches(path: Path, batch_size: int) -> Iterator[list[Record]]:
    return split_into_batches((record for _, record in read_records(path)), batch_size)


def _infer_schema(records: list[Record]) -> "pyarrow.Schema":
    import pyarrow

    fields = []
    for name in dict.fromkeys(name for record in records for name in record):
        try:
            column = pyarrow.array([record.get(name) for record in records])
        except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
            raise TypeError(f"column {name!r}: {error}") from None
        fields.append(pyarrow.field(name, column.type))
    return pyarrow.schema(fields)


def _infer_json_lines_schema(path: Path) -> "pyarrow.Schema":
    """Return a schema that stores every value unchanged, except that integers may become floats."""
    import pyarrow

    schemas = [_infer_schema(records) for records in _read_record_batches(path, READ_BATCH_SIZE)]
    schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
    for records in _read_record_batches(path, READ_BATCH_SIZE):
        converted_records = pyarrow.RecordBatch.from_pylist(records, schema).to_pylist()
        for record, converted in zip(records, converted_records, strict=True):
            for name, value in record.items():
                if not _has_same_booleans(value, converted[name]):
                    raise TypeError(f"column {name!r} mixes booleans and numbers")
    return schema


def _has_same_booleans(original: Any, converted: Any) -> bool:
    """Arrow converts a boolean in a float column to 0.0 or 1.0 without an error."""
    if isinstance(original, dict):
        return all(_has_same_booleans(item, converted[key]) for key, item in original.items())
    if isinstance(original, list):
        return all(map(_has_same_booleans, original, converted))
    return isinstance(original, bool) == isinstance(converted, bool)
