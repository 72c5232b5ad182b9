"""Reads the tensors of a Hugging Face checkpoint from safetensors or PyTorch files."""

import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rollout.engine.model_loader.hub import CONFIG_FILE_NAME, fetch_file, fetch_files, read_json

# By load_format, in the order that "auto" tries them.
WEIGHT_FILE_NAMES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
INDEX_SUFFIX = ".index.json"


class ShardIndex(msgspec.Struct):
    """The contents of a `*.index.json` file."""

    weight_map: dict[str, str]  # from a tensor name to the name of its shard file


class WeightFileConfig(msgspec.Struct):
    """The field of config.json that replaces the default weight file name."""

    transformers_weights: str | None = None


class WeightFiles(NamedTuple):
    """The files that hold a checkpoint's tensors."""

    paths: list[Path]
    path_by_tensor_name: dict[str, Path]  # empty without an index


def read_weights(model_path: str, load_format: str = "auto") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor once, memory-mapped. The index, if any, decides which shard supplies it."""
    files = _find_weight_files(model_path, load_format)
    source_paths: dict[str, Path] = {}
    for path in files.paths:
        for name, tensor in read_weight_file(path):
            if files.path_by_tensor_name.get(name, path) != path:
                continue
            if name in source_paths:
                raise ValueError(
                    f"{name} is in both {source_paths[name]} and {path}, "
                    "and the index's weight_map does not list it"
                )
            source_paths[name] = path
            yield name, tensor
    for name, path in files.path_by_tensor_name.items():
        if name not in source_paths:
            raise ValueError(f"the index's weight_map assigns {name} to {path}, which lacks it")


def read_weight_file(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the memory-mapped tensors of one file. Their data is not read until it is used."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    yield name, file.get_tensor(name)
            return
        state_dict = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise ValueError(f"cannot read weights from {path}: {error}") from error
    if not isinstance(state_dict, dict):
        raise ValueError(f"{path} holds a {type(state_dict).__name__}: expected a state dict")
    for name, value in state_dict.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise ValueError(
                f"{path} holds a {type(value).__name__} under the key {name!r}: "
                "expected a flat state dict that maps names to tensors"
            )
    yield from state_dict.items()


def _find_weight_files(model_path: str, load_format: str) -> WeightFiles:
    configured_files = None if load_format == "pt" else _find_configured_files(model_path)
    if configured_files is not None:
        return configured_files
    load_formats = list(WEIGHT_FILE_NAMES) if load_format == "auto" else [load_format]
    file_names = [WEIGHT_FILE_NAMES[name] for name in load_formats]
    for file_name in file_names:
        files = _find_default_files(model_path, file_name)
        if files is not None:
            return files
    raise ValueError(
        f"model_path {model_path!r} has no {' or '.join(file_names)}, and no shard index"
    )


def _find_configured_files(model_path: str) -> WeightFiles | None:
    """Return the files that `transformers_weights` in config.json selects, if it is set."""
    config_path = fetch_file(model_path, CONFIG_FILE_NAME)
    if config_path is None:
        return None
    file_name = read_json(config_path, WeightFileConfig).transformers_weights
    if file_name is None:
        return None
    setting = f"{config_path}: transformers_weights={file_name!r}"
    # Symlinks are not resolved, because the Hub cache links every file to another directory.
    is_outside = os.path.isabs(file_name) or os.pardir in Path(file_name).parts
    if is_outside or not file_name.removesuffix(INDEX_SUFFIX).endswith(".safetensors"):
        raise ValueError(f"{setting} must name a safetensors file or index in the same directory")
    path = fetch_file(model_path, file_name)
    if path is None:
        raise ValueError(f"{setting} names a file that does not exist")
    if file_name.endswith(INDEX_SUFFIX):
        return _check_shards_exist(_read_index(model_path, path), path)
    return WeightFiles(paths=[path], path_by_tensor_name={})


def _find_default_files(model_path: str, file_name: str) -> WeightFiles | None:
    """Return the unsharded file `file_name` or the shards of its index, if either exists."""
    index_name = file_name + INDEX_SUFFIX
    directory = fetch_files(model_path, [file_name, index_name])
    unsharded_path = directory / file_name
    index_path = directory / index_name
    if index_path.is_file():
        shards = _read_index(model_path, index_path)
        if unsharded_path in shards.paths or not unsharded_path.is_file():
            return _check_shards_exist(shards, index_path)
        # An index without shards is harmless: save_pretrained deletes only the old shards.
        if any(path.is_file() for path in shards.paths):
            raise ValueError(
                f"{directory} holds both {file_name} and the shards in the weight_map of "
                f"{index_name}, which may be different models: delete the outdated files"
            )
    if unsharded_path.is_file():
        return WeightFiles(paths=[unsharded_path], path_by_tensor_name={})
    return None


def _read_index(model_path: str, index_path: Path) -> WeightFiles:
    weight_map = read_json(index_path, ShardIndex).weight_map
    shard_names = sorted(set(weight_map.values()))
    directory = fetch_files(model_path, shard_names)
    shard_paths = {shard_name: directory / shard_name for shard_name in shard_names}
    return WeightFiles(
        paths=list(shard_paths.values()),
        path_by_tensor_name={name: shard_paths[shard] for name, shard in weight_map.items()},
    )


def _check_shards_exist(shards: WeightFiles, index_path: Path) -> WeightFiles:
    for path in shards.paths:
        if not path.is_file():
            raise ValueError(f"{path} is in the weight_map of {index_path.name}, but is missing")
    return shards
