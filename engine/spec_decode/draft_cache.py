"""Keeps the draft model that the engine trains from scratch on disk.

Later engines continue from it, and concurrent replicas merge their weights through it.
"""

import hashlib
import json
import logging
import math
import os
import shutil
import threading
import time
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from rollout.engine.atomic_write import write_atomically
from rollout.engine.config import EngineConfig
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.spec_decode.eagle.checkpoint import check_tensors
from rollout.engine.spec_decode.eagle.eagle3 import Eagle3Config
from rollout.engine.spec_decode.weight_merging import (
    TrainedWeights,
    merge_weights,
    subtract_weights,
)
from rollout.engine.user_cache import get_user_cache_directory

logger = logging.getLogger("rollout")

DIRECTORY_VARIABLE = "ROLLOUT_DRAFT_CACHE"  # the default of `speculative_draft_cache`
DISABLED_VALUE = "none"
MAX_CACHE_BYTES = 4 << 30
MIN_WRITE_INTERVAL_SECONDS = 60.0
KEY_LENGTH = 32
ENTRY_PATTERN = f"draft-{'[0-9a-f]' * KEY_LENGTH}.pt"
# A process that is killed during a write leaves a temporary directory with a partial entry.
ABANDONED_ENTRY_PATTERN = f".rollout-*/{ENTRY_PATTERN}"
MAX_WRITE_SECONDS = 3600
LOCK_FILE_NAME = ".lock"
LOCK_TIMEOUT_SECONDS = 30


class DraftCache:
    """The entry of one target model. A failure to read or write it is logged, and never raised.

    The key is the model's name and the draft config, not the weights, since RL changes those. A
    wrong entry can only cost speed.
    """

    def __init__(self, directory: Path, model_name: str, draft_config: Eagle3Config) -> None:
        description = json.dumps([model_name, draft_config.saved_config], sort_keys=True)
        self._key = hashlib.sha256(description.encode()).hexdigest()[:KEY_LENGTH]
        self._path = directory / f"draft-{self._key}.pt"
        self._draft_config = draft_config
        self._writer: threading.Thread | None = None
        self._last_write_time = -math.inf
        self._last_checksum: int | None = None  # of the entry that was last read or written
        self._pending_deltas: deque[TrainedWeights] = deque(maxlen=1)
        self._merged_step_count = 0  # the sum of the step counts of the popped deltas

    def read_entry(self) -> TrainedWeights | None:
        try:
            entry = self._parse_entry()
        except FileNotFoundError:
            return None
        except Exception as error:  # torch.load raises many types for a damaged file
            reason = str(error).partition("\n")[0]
            logger.warning("ignoring the cached draft model %s: %s", self._path, reason)
            return None
        with suppress(OSError):
            os.utime(self._path)  # eviction is by modification time
        logger.info("continuing from the cached draft model %s", self._path)
        return entry

    def start_write(self, tensors: dict[str, Tensor], step_count: int, *, force: bool) -> None:
        """Copy `tensors` to the host, and merge them into the entry from a background thread.

        Without `force`, do nothing if another write is in progress or has started recently.
        """
        is_recent = time.monotonic() - self._last_write_time < MIN_WRITE_INTERVAL_SECONDS
        is_writing = self._writer is not None and self._writer.is_alive()
        if not force and (is_recent or is_writing):
            return
        self.wait_for_write()
        self._last_write_time = time.monotonic()
        host_tensors = {
            name: tensor.to("cpu", copy=True)
            for name, tensor in tensors.items()
            if name != LM_HEAD_WEIGHT_NAME  # a copy of the target's
        }
        entry = TrainedWeights(
            tensors=host_tensors, step_count=step_count + self._merged_step_count
        )
        self._writer = threading.Thread(
            target=self._write_entry, args=(entry,), name="rollout-draft-cache", daemon=False
        )
        self._writer.start()

    def wait_for_write(self) -> None:
        if self._writer is not None:
            self._writer.join()

    def pop_delta(self) -> TrainedWeights | None:
        """Return what the last write's merge added to the caller's weights, if anything."""
        if not self._pending_deltas:
            return None
        delta = self._pending_deltas.pop()
        self._merged_step_count += delta.step_count
        return delta

    def _parse_entry(self) -> TrainedWeights:
        with self._path.open("rb") as file:
            owner_id = os.fstat(file.fileno()).st_uid
            if owner_id != os.geteuid():
                raise ValueError(f"it belongs to user {owner_id}")
            contents = torch.load(file, map_location="cpu", weights_only=True)
        entry = TrainedWeights(tensors=contents["tensors"], step_count=contents["step_count"])
        if contents["checksum"] != self._compute_checksum(entry):
            raise ValueError("its checksum does not match: it is damaged, or for another model")
        check_tensors(self._draft_config, entry.tensors)
        self._last_checksum = contents["checksum"]
        return entry

    def _write_entry(self, own_entry: TrainedWeights) -> None:
        directory = self._path.parent
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(directory / LOCK_FILE_NAME, timeout=LOCK_TIMEOUT_SECONDS, mode=0o600):
                other_entry = self._read_other_replica_entry()
                entry = own_entry if other_entry is None else merge_weights(own_entry, other_entry)
                if entry is not other_entry:
                    self._save_entry(entry)
            if entry is not own_entry:
                self._pending_deltas.append(subtract_weights(entry, own_entry))
            _evict_entries(directory)
        except (OSError, RuntimeError) as error:
            logger.warning("cannot write the cached draft model %s: %s", self._path, error)

    def _read_other_replica_entry(self) -> TrainedWeights | None:
        """Return the entry if it is valid and has changed since it was last read or written."""
        previous_checksum = self._last_checksum
        try:
            entry = self._parse_entry()
        except Exception:  # A missing or damaged entry is replaced.
            return None
        return None if self._last_checksum == previous_checksum else entry

    def _save_entry(self, entry: TrainedWeights) -> None:
        checksum = self._compute_checksum(entry)
        with write_atomically(self._path) as temporary_path:
            # Unlike safetensors, torch.save releases the GIL, so generation can continue.
            torch.save(entry._asdict() | {"checksum": checksum}, temporary_path)
            temporary_path.chmod(0o600)
        self._last_checksum = checksum

    def _compute_checksum(self, entry: TrainedWeights) -> int:
        checksum = zlib.crc32(f"{self._key} {entry.step_count!r}".encode())
        for name in sorted(entry.tensors):
            checksum = zlib.crc32(entry.tensors[name].view(torch.uint8).numpy().data, checksum)
        return checksum


def get_cache_directory(config: EngineConfig) -> Path | None:
    """Return the directory that the options select, or None if the engine uses no draft cache."""
    if config.speculative_algorithm != "auto" or config.speculative_draft_model_path is not None:
        return None
    directory = config.speculative_draft_cache or os.environ.get(DIRECTORY_VARIABLE)
    if directory == DISABLED_VALUE:
        return None
    return Path(os.path.expanduser(directory or get_user_cache_directory() / "drafts")).absolute()


def get_model_name(config: EngineConfig, model_info: ModelInfo) -> str:
    """Return a name that is the same in every run on this model.

    For a model in memory, `model_path` is a temporary directory without weights, whose config
    names the checkpoint that the model was loaded from.
    """
    name = config.model_path
    if config.load_format in ("dummy", "none"):
        name = model_info.hf_config.name_or_path or name
    local_path = Path(name).expanduser()
    return str(local_path.resolve()) if local_path.is_dir() else name


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `MAX_CACHE_BYTES`, and abandoned writes."""
    # Another process may delete the same files at the same time.
    with suppress(FileNotFoundError):
        for path in list(directory.glob(ABANDONED_ENTRY_PATTERN)):
            if time.time() - path.stat().st_mtime > MAX_WRITE_SECONDS:
                shutil.rmtree(path.parent, ignore_errors=True)
        paths = sorted(directory.glob(ENTRY_PATTERN), key=os.path.getmtime, reverse=True)
        total_bytes = 0
        for path in paths:
            total_bytes += path.stat().st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()
