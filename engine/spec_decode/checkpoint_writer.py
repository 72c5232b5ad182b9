"""Saves a draft model without overwriting the files of another model."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from rollout.engine.atomic_write import write_atomically
from rollout.engine.model_loader.adapter import ADAPTER_CONFIG_FILE_NAME
from rollout.engine.model_loader.checkpoint import INDEX_SUFFIX, WEIGHT_FILE_NAMES, read_weight_file
from rollout.engine.model_loader.hub import CONFIG_FILE_NAME, read_json

# A sharded model or a PEFT adapter would load differently with a draft checkpoint beside it.
CONFLICTING_FILE_NAMES = (
    *(file_name + INDEX_SUFFIX for file_name in WEIGHT_FILE_NAMES.values()),
    ADAPTER_CONFIG_FILE_NAME,
)
UNSUPPORTED_MESSAGE = "an EAGLE-1 or EAGLE-2 draft model cannot be saved"


class CheckpointWriter(ABC):
    """Writes one checkpoint format.

    A draft model that is overwritten may differ in `replaceable_keys` of `saved_config`. It must
    still load with the new tensors.
    """

    def __init__(
        self, saved_config: dict[str, Any], replaceable_keys: tuple[str, ...] = ()
    ) -> None:
        self._saved_config = saved_config
        self._replaceable_keys = replaceable_keys

    @abstractmethod
    def export_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the contents of the weight file, given the draft model's host tensors."""

    @abstractmethod
    def has_matching_tensors(self, saved_tensors: dict[str, Tensor]) -> bool:
        """Return whether the contents of a weight file are a draft model of this shape."""

    def save_checkpoint(self, tensors: dict[str, Tensor], directory: Path) -> None:
        """Write a checkpoint to `directory`, which may hold an earlier one of the same shape.

        Each file is replaced atomically, so an interrupted save leaves a checkpoint that loads.
        """
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"cannot save the draft model: {name} has NaN or infinite values")
        file_contents = {
            WEIGHT_FILE_NAMES["safetensors"]: safetensors.torch.save(self.export_tensors(tensors)),
            CONFIG_FILE_NAME: json.dumps(self._saved_config, indent=2).encode(),
        }
        self.check_output_directory(directory)
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, content in file_contents.items():
            with write_atomically(directory / file_name) as temporary_path:
                temporary_path.write_bytes(content)

    def check_output_directory(self, directory: Path) -> None:
        """Raise `ValueError` if saving in `directory` would overwrite or hide another model.

        Each file is checked by its contents, since a training checkpoint may have no config.json,
        and so may an interrupted save.
        """
        for file_name, is_replaceable in (
            (CONFIG_FILE_NAME, self._is_matching_config_file),
            (WEIGHT_FILE_NAMES["safetensors"], self._is_matching_weight_file),
            # Loaders prefer model.safetensors to this file.
            (WEIGHT_FILE_NAMES["pt"], self._is_matching_weight_file),
        ):
            path = directory / file_name
            if os.path.lexists(path) and not is_replaceable(path):
                raise _make_conflict_error(path)
        for file_name in CONFLICTING_FILE_NAMES:
            if os.path.lexists(directory / file_name):
                raise _make_conflict_error(directory / file_name)

    def _is_matching_config_file(self, path: Path) -> bool:
        try:
            existing_config = read_json(path, dict[str, Any])
        except (ValueError, OSError):
            return False
        ignored_fields = dict.fromkeys(self._replaceable_keys)
        return existing_config | ignored_fields == self._saved_config | ignored_fields

    def _is_matching_weight_file(self, path: Path) -> bool:
        try:
            saved_tensors = dict(read_weight_file(path))
        except ValueError:
            return False
        return self.has_matching_tensors(saved_tensors)


def _make_conflict_error(path: Path) -> ValueError:
    return ValueError(
        f"cannot save the draft model in path {str(path.parent)!r}: its {path.name} belongs to "
        "another model, or to a draft model of another shape"
    )
