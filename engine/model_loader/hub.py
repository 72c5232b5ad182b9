"""Locates a checkpoint's files in a local directory or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

CONFIG_FILE_NAME = "config.json"

Parsed = TypeVar("Parsed")


def fetch_files(path: str, patterns: list[str], option_name: str = "model_path") -> Path:
    """Return the local directory for `path`, a directory or a Hub repository id.

    For a repository, the files that match `patterns` are downloaded. Its id may be followed by
    `@` and a revision. Error messages refer to `path` as `option_name`.
    """
    directory = Path(path).expanduser()
    if directory.is_dir():
        return directory
    repository_id, _, revision = path.partition("@")
    try:
        return Path(
            snapshot_download(repository_id, revision=revision or None, allow_patterns=patterns)
        )
    except RevisionNotFoundError as error:
        raise ValueError(f"{option_name} {repository_id!r} has no revision {revision!r}") from error
    except (HFValidationError, RepositoryNotFoundError, LocalEntryNotFoundError) as error:
        raise ValueError(
            f"{option_name} {path!r} is neither a directory nor a Hugging Face Hub model: {error}"
        ) from error


def resolve_commit(model_path: str, revision: str) -> str:
    """Return the hash of the commit that a branch, tag or commit of a Hub model refers to."""
    if Path(model_path).expanduser().is_dir():
        raise ValueError(
            f"revision={revision!r} needs a Hub model, but model_path {model_path!r} is a directory"
        )
    # The Hub cache names a snapshot's directory after its commit.
    return fetch_files(f"{model_path}@{revision}", [CONFIG_FILE_NAME]).name


def fetch_file(path: str, file_name: str, option_name: str = "model_path") -> Path | None:
    """Return the local path of one file of a checkpoint, or None if it has no such file."""
    file_path = fetch_files(path, [file_name], option_name) / file_name
    return file_path if file_path.is_file() else None


def read_json(path: Path, expected_type: type[Parsed]) -> Parsed:
    """Parse a JSON file, and raise ValueError naming it unless it matches `expected_type`."""
    try:
        # transformers writes Infinity and NaN, which msgspec's own parser rejects.
        return msgspec.convert(json.loads(path.read_bytes()), expected_type)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def read_saved_config(path: str, option_name: str) -> dict[str, Any]:
    """Return the contents of a checkpoint's config.json."""
    config_path = fetch_file(path, CONFIG_FILE_NAME, option_name)
    if config_path is None:
        raise ValueError(f"{option_name} {path!r} has no {CONFIG_FILE_NAME}")
    return read_json(config_path, dict[str, Any])
