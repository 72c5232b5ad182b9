"""The caller's side of loading and unloading unmerged LoRA adapters.

`Engine` has a documented method of the same name for each method here that changes an adapter.
"""

import os
from collections.abc import Mapping
from typing import Any

from rollout import weight_sync
from rollout.engine.model_loader.adapter import ADAPTER_CONFIG_FILE_NAME, read_adapter_files
from rollout.engine.model_loader.weight_schema import NamedTensors, WeightSchema
from rollout.engine.validation import parse_struct
from rollout.engine_loop import EngineLoop
from rollout.executor.weight_commands import LoadAdapter, UnloadAdapter
from rollout.sglang_format import Outcome
from rollout.weight_client import SUCCESS, WeightVersion


class AdapterClient:
    def __init__(self, engine_loop: EngineLoop, weight_schema: WeightSchema) -> None:
        self._engine_loop = engine_loop
        self._weight_schema = weight_schema

    def check_adapter(self, lora_path: str | None) -> None:
        """Raise ValueError unless a request may have this `lora_path`."""
        if lora_path is None:
            return
        status = self._engine_loop.status
        loaded_names = status.adapter_versions
        if lora_path not in loaded_names:
            raise ValueError(
                f"lora_path {lora_path!r} is not among the loaded adapters {list(loaded_names)}: "
                "call load_lora_adapter first"
            )
        if status.has_merged_adapter:
            raise ValueError(
                f"lora_path {lora_path!r} needs the base model, but the weights have a LoRA "
                "adapter merged into them, which would count twice: send the base model's weights, "
                "such as a PEFT model inside its disable_adapter()"
            )

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], weight_version: WeightVersion
    ) -> Outcome:
        files = read_adapter_files(os.fspath(lora_path), "lora_path")
        if files is None:
            raise ValueError(f"lora_path {str(lora_path)!r} has no {ADAPTER_CONFIG_FILE_NAME}")
        return self.load_lora_adapter_from_tensors(
            lora_name, files.tensors, files.peft_config, weight_version
        )

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: NamedTensors,
        config_dict: Mapping[str, Any],
        weight_version: WeightVersion,
    ) -> Outcome:
        schema = self._weight_schema
        version = None if weight_version is None else str(weight_version)
        fields: dict[str, Any] = {"lora_name": lora_name, "weight_version": version, "deltas": []}
        command = parse_struct(fields, LoadAdapter, "arguments")
        command.deltas = weight_sync.parse_adapter(
            tensors, config_dict, lambda name: schema.get_components(name)[1], schema.aliases
        )
        self._engine_loop.execute_command(command, wait_until_idle=False)
        return SUCCESS

    def unload_lora_adapter(self, lora_name: str) -> Outcome:
        command = parse_struct({"lora_name": lora_name}, UnloadAdapter, "arguments")
        self._engine_loop.execute_command(command, wait_until_idle=False)
        return SUCCESS
