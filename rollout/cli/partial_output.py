"""The file in which `rollout generate` saves finished samples, so that a rerun can resume.

It is JSON Lines: a header with the run's settings, then one line per prompt in order of completion.
"""

import fcntl
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import msgspec

NOT_SAVED = -1


class SavedSample(msgspec.Struct, kw_only=True):
    response: str | None  # None without a tokenizer
    finish_reason: str
    response_ids: list[int]
    logprobs: list[float | None]  # JSON stores a non-finite value as null


class SavedGroup(msgspec.Struct, kw_only=True):
    """All samples of one prompt."""

    prompt_index: int
    prompt_ids: list[int]
    samples: list[SavedSample]


class Header(msgspec.Struct, kw_only=True, tag="rollout-generate-1", tag_field="format"):
    settings: dict[str, Any]


class PartialOutput:
    """Holds an exclusive lock on the file while it is open. An empty file is removed on exit."""

    def __init__(self, output_path: Path, prompt_count: int) -> None:
        self.path = output_path.with_name(output_path.name + ".partial")
        self.group_count = 0
        self._group_offsets = array("q", [NOT_SAVED]) * prompt_count
        self._header_line = b""
        self._file = self.path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ValueError(f"another `rollout generate` is writing {self.path}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if self._file.seek(0, os.SEEK_END) == 0:
                self.delete()

    def load(self, settings: dict[str, Any], *, discard_on_mismatch: bool) -> None:
        """Index the groups that an earlier run with the same `settings` saved.

        If its settings were different, discard its groups or raise `ValueError`.
        """
        self._header_line = msgspec.json.encode(Header(settings=settings)) + b"\n"
        self._file.seek(0)
        saved_header_line = self._file.readline()
        changed_names = self._find_changed_settings(saved_header_line)
        if not changed_names:
            self._index_groups()
        elif discard_on_mismatch:
            self._file.truncate(0)
        else:
            raise ValueError(
                f"{self.path} has the samples of an unfinished run that differs in "
                f"{', '.join(changed_names)}: restore that run's values to resume it, "
                "or pass --overwrite to discard its samples"
            )

    def has_group(self, prompt_index: int) -> bool:
        return self._group_offsets[prompt_index] != NOT_SAVED

    def append_group(self, group: SavedGroup) -> None:
        """On return, the group survives the termination of this process."""
        if self._file.seek(0, os.SEEK_END) == 0:
            self._file.write(self._header_line)
        offset = self._file.tell()
        self._file.write(msgspec.json.encode(group) + b"\n")
        self._file.flush()
        self._record_offset(group.prompt_index, offset)

    def sync_to_disk(self) -> None:
        os.fsync(self._file.fileno())

    def iter_groups(self) -> Iterator[SavedGroup]:
        """Yield the groups in prompt order. Every prompt must have one."""
        for offset in self._group_offsets:
            self._file.seek(offset)
            yield msgspec.json.decode(self._file.readline(), type=SavedGroup)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def _find_changed_settings(self, saved_header_line: bytes) -> list[str]:
        if self._header_line.startswith(saved_header_line):  # equal, empty or truncated
            return []
        try:
            saved = msgspec.json.decode(saved_header_line, type=Header).settings
        except ValueError:
            raise ValueError(
                f"{self.path} is not a partial output of this command: move or delete it"
            ) from None
        current = msgspec.json.decode(self._header_line, type=Header).settings
        return [name for name in saved | current if saved.get(name) != current.get(name)]

    def _index_groups(self) -> None:
        """Read the lines after the header, and truncate the file at the first incomplete one."""
        valid_byte_count = 0
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            try:
                group = msgspec.json.decode(line, type=SavedGroup)
            except ValueError:
                break
            valid_byte_count = self._file.tell()
            self._record_offset(group.prompt_index, valid_byte_count - len(line))
        self._file.truncate(valid_byte_count)

    def _record_offset(self, prompt_index: int, offset: int) -> None:
        self._group_offsets[prompt_index] = offset
        self.group_count += 1
