"""A checkpoint on local disk that follows the weight versions that slime publishes."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rollout.engine.atomic_write import write_atomically
from rollout.engine.model_loader.hub import read_json

LOCK_FILE_NAME = ".rollout-pull.lock"  # also marks a directory whose files may be replaced
STATE_FILE_NAME = ".rollout-pull.json"
STAGING_DIRECTORY_NAME = ".rollout-staging"
INDEX_FILE_NAME = "model.safetensors.index.json"


class PullState(msgspec.Struct, kw_only=True):
    version: int
    # Of the version's files, by path. A later training run publishes the same version numbers.
    modification_times: dict[str, int]


class IndexFile(msgspec.Struct):
    weight_map: dict[str, str]  # from a tensor name to the name of its file
    metadata: dict[str, Any] = {}


@contextmanager
def block_pulls(model_path: str) -> Iterator[None]:
    """If `model_path` is a `LocalCheckpoint`, keep all servers from changing it in the block."""
    lock_path = Path(model_path, LOCK_FILE_NAME)
    if not lock_path.exists():
        yield
        return
    with lock_path.open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_SH)
        yield


class LocalCheckpoint:
    """The servers of one machine may share `directory`.

    Version 0 is the checkpoint in `base_directory`. Each later version is a subdirectory of
    `source_directory`, with either a whole checkpoint or a delta from the version before it.

    Files are copied and patched in a subdirectory. So if a pull fails or its process dies,
    `directory` has one whole version, or lacks weight files and cannot be loaded.
    """

    def __init__(self, directory: Path, source_directory: Path, base_directory: Path) -> None:
        self._directory = directory
        self._source_directory = source_directory
        self._base_directory = base_directory
        self._state_path = directory / STATE_FILE_NAME

    def pull_version(self, target_version: int) -> None:
        with self._lock_directory():
            target_state = self._compute_state(target_version)
            state = read_json(self._state_path, PullState) if self._state_path.exists() else None
            if state == target_state:
                return
            usable_version = None
            if state is not None and state.version < target_version and not self._is_stale(state):
                usable_version = state.version

            start_version = target_version
            deltas = {}
            while start_version != usable_version:
                index = self._read_delta_index(start_version)
                if index is None:
                    break
                deltas[start_version] = index
                start_version -= 1

            # Without the state, a pull after a failure starts from a whole checkpoint.
            self._state_path.unlink(missing_ok=True)
            with self._stage_files() as staging_directory:
                if start_version != usable_version:
                    self._copy_checkpoint(start_version, staging_directory)
                for version in sorted(deltas):
                    self._apply_delta(version, deltas[version], staging_directory)
            with write_atomically(self._state_path) as path:
                path.write_bytes(msgspec.json.encode(target_state))

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        if self._directory.resolve() == self._base_directory.resolve():
            raise ValueError(f"--pull-weights-local-dir cannot be the model, {self._directory}")
        self._directory.mkdir(parents=True, exist_ok=True)
        lock_path = self._directory / LOCK_FILE_NAME
        if os.listdir(self._directory) and not lock_path.exists():
            raise ValueError(
                f"--pull-weights-local-dir must be empty at first, but {self._directory} has files"
            )
        with lock_path.open("a") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _stage_files(self) -> Iterator[Path]:
        """Move the files to a subdirectory. Move them back only if the block succeeds."""
        staging_directory = self._directory / STAGING_DIRECTORY_NAME
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a process that died
        staging_directory.mkdir()
        try:
            _move_files(self._directory, staging_directory)
            yield staging_directory
            _move_files(staging_directory, self._directory)
        finally:
            shutil.rmtree(staging_directory)

    def _get_version_path(self, version: int) -> Path:
        if version == 0:
            return self._base_directory
        return self._source_directory / f"weight_v{version:06d}"

    def _find_version_directory(self, version: int) -> Path:
        directory = self._get_version_path(version)
        if not directory.is_dir():
            raise ValueError(f"weight version {version} needs the directory {directory}")
        return directory

    def _compute_state(self, version: int) -> PullState:
        paths = _list_files(self._find_version_directory(version))
        return PullState(
            version=version,
            modification_times={str(path): path.stat().st_mtime_ns for path in paths},
        )

    def _is_stale(self, state: PullState) -> bool:
        """Whether the version was published again. Deleting its directory does not count."""
        if not self._get_version_path(state.version).is_dir():
            return False
        return state != self._compute_state(state.version)

    def _read_delta_index(self, version: int) -> IndexFile | None:
        """Return None if the version is a whole checkpoint."""
        directory = self._find_version_directory(version)
        index_path = directory / INDEX_FILE_NAME
        if version == 0 or not index_path.exists():
            return None
        index = read_json(index_path, IndexFile)
        # A shared file system may show the index before the files of other writers.
        file_names = {path.name for path in _list_files(directory)}
        missing_names = set(index.weight_map.values()) - file_names
        if missing_names:
            raise ValueError(
                f"{min(missing_names)} is in the weight_map of {index_path}, but is missing"
            )
        return index if "delta_encoding" in index.metadata else None

    def _copy_checkpoint(self, version: int, output_directory: Path) -> None:
        for path in _list_files(output_directory):
            path.unlink()
        for path in _list_files(self._find_version_directory(version)):
            shutil.copyfile(path, output_directory / path.name)

    def _apply_delta(self, version: int, index: IndexFile, checkpoint_directory: Path) -> None:
        try:
            from rollout.server.checkpoint_delta import apply_delta
        except ImportError as error:
            raise ValueError(f"a weight delta needs rollout-engine[delta]: {error}") from error
        apply_delta(
            checkpoint_directory=checkpoint_directory,
            delta_directory=self._find_version_directory(version),
            metadata=index.metadata,
            weight_map=index.weight_map,
            base_version=version - 1,
        )


def _list_files(directory: Path) -> list[Path]:
    """Omit hidden files, such as the lock and the state."""
    paths = directory.iterdir()
    return [path for path in paths if path.is_file() and not path.name.startswith(".")]


def _move_files(source_directory: Path, output_directory: Path) -> None:
    for path in _list_files(source_directory):
        path.rename(output_directory / path.name)
