"""Reads a LoRA adapter that is saved in the same directory as its base weights.

transformers attaches such an adapter when it loads the directory, so the engine merges it.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from rollout.engine.model_loader.checkpoint import read_weight_file
from rollout.engine.model_loader.hub import fetch_file, read_json
from rollout.engine.model_loader.lora import split_lora_delta
from rollout.engine.model_loader.weight_schema import WeightChunk, WeightSchema
from rollout.weight_sync import LoraDelta, merge_lora_deltas, parse_adapter

ADAPTER_CONFIG_FILE_NAME = "adapter_config.json"
ADAPTER_WEIGHT_FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


class AdapterFiles(NamedTuple):
    config_path: Path
    peft_config: dict[str, Any]
    tensors: dict[str, Tensor]


class CheckpointAdapter:
    """An adapter's LoRA deltas, and the weights that it stores in full (`modules_to_save`)."""

    def __init__(
        self, schema: WeightSchema, tensors: dict[str, Tensor], peft_config: dict[str, Any]
    ) -> None:
        self._schema = schema
        factors = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
        full_weights = {name: tensor for name, tensor in tensors.items() if name not in factors}

        self._deltas: dict[str, list[LoraDelta]] = defaultdict(list)
        # These two settings only add full weights, which are handled below.
        factor_config = peft_config | {"modules_to_save": None, "bias": "none"}
        for delta in parse_adapter(factors, factor_config, self._get_shape, schema.aliases):
            for component in split_lora_delta(schema, delta):
                self._deltas[schema.resolve_name(component.name)].append(component)

        self._replacements = {chunk.name: chunk.rows for chunk in schema.iter_chunks(full_weights)}
        for alias, stored_name in schema.aliases.items():
            if (alias in self._replacements) != (stored_name in self._replacements):
                raise ValueError(
                    f"it replaces only one of {stored_name} and {alias}, "
                    "but tie_word_embeddings makes them one tensor"
                )

    def merge_into(self, chunk: WeightChunk) -> WeightChunk:
        """Return a whole base weight with the adapter applied."""
        weight = self._replacements.get(chunk.name, chunk.rows)
        deltas = self._deltas.get(self._schema.resolve_name(chunk.name))
        if deltas:
            weight = merge_lora_deltas(weight, deltas)
        return chunk._replace(rows=weight)

    def _get_shape(self, name: str) -> tuple[int, ...]:
        _, shape = self._schema.get_components(name)
        return shape


def read_adapter(schema: WeightSchema, model_path: str) -> CheckpointAdapter | None:
    """Read and validate the checkpoint's adapter, or return None if it has none."""
    files = read_adapter_files(model_path, "model_path")
    if files is None:
        return None
    try:
        return CheckpointAdapter(schema, files.tensors, files.peft_config)
    except ValueError as error:
        raise ValueError(f"cannot merge the adapter of {files.config_path}: {error}") from error


def read_adapter_files(model_path: str, option_name: str) -> AdapterFiles | None:
    """Read what PEFT's `save_pretrained` wrote, or return None if there is no adapter config."""
    config_path = fetch_file(model_path, ADAPTER_CONFIG_FILE_NAME, option_name)
    if config_path is None:
        return None
    return AdapterFiles(
        config_path=config_path,
        peft_config=read_json(config_path, dict[str, Any]),
        tensors=dict(read_weight_file(_find_adapter_weights(model_path, config_path))),
    )


def _find_adapter_weights(model_path: str, config_path: Path) -> Path:
    for file_name in ADAPTER_WEIGHT_FILE_NAMES:
        path = fetch_file(model_path, file_name)
        if path is not None:
            return path
    raise ValueError(f"{config_path} exists, but none of {ADAPTER_WEIGHT_FILE_NAMES} does")
