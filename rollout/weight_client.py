"""The caller's side of weight updates.

`Engine` has a documented method of the same name for each public method here.
"""

import base64
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from rollout import weight_sync
from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.checkpoint import WEIGHT_FILE_NAMES
from rollout.engine.model_loader.weight_schema import (
    NamedTensors,
)
from rollout.engine.status import UpdateOptions
from rollout.engine.validation import parse_struct
from rollout.engine_loop import EngineLoop
from rollout.executor import commands, weight_commands
from rollout.policy_writer import Policy, PolicyWriter
from rollout.sglang_format import Outcome

WeightVersion = str | int | None
CommandType = TypeVar("CommandType", bound=commands.Command[Any])

SUCCESS = Outcome(success=True, message="Success")


class WeightClient:
    """Validates the arguments of weight updates, and turns them into commands."""

    def __init__(
        self, engine_loop: EngineLoop, config: EngineConfig, policy_writer: PolicyWriter
    ) -> None:
        self._engine_loop = engine_loop
        self._config = config
        self._policy_writer = policy_writer

    def update_weights_from_tensor(
        self,
        named_tensors: Policy | Sequence[str | bytes],
        load_format: str | None = None,
        flush_cache: bool = True,
        weight_version: WeightVersion = None,
    ) -> Outcome:
        source: Any = named_tensors
        options = make_update_options(weight_version, expects_more=not flush_cache)
        is_serialized = _is_serialized(source)
        if not (_is_flattened(load_format) or is_serialized):
            self._policy_writer.check_policy_config(source)
            self._policy_writer.write_policy(source, options, verify=False)
            return SUCCESS
        if not is_serialized or len(source) != self._config.rank_count:
            raise ValueError(
                f"named_tensors must be {self._config.rank_count} serialized payloads, one for "
                "each rank"
            )
        payloads = [_decode_payload(payload) for payload in source]
        return self._execute(weight_commands.WriteSerialized(payloads=payloads, options=options))

    def update_weights_from_buffer(
        self,
        handle: Any,
        pieces: Any,
        weight_version: WeightVersion = None,
        flush_cache: bool = True,
    ) -> Outcome:
        if self._config.nnodes > 1:
            raise ValueError(
                f"update_weights_from_buffer is not supported with nnodes={self._config.nnodes}, "
                "because only one node can open the buffer"
            )
        open_buffer = _parse_command(weight_commands.OpenBuffer, handle=handle)
        write_bucket = _parse_command(
            weight_commands.WriteBucket, entries=pieces, options=UpdateOptions()
        )
        has_more = any(entry.has_more for entry in write_bucket.entries)
        write_bucket.options = make_update_options(weight_version, has_more or not flush_cache)
        with self._engine_loop.acquire_executor(wait_until_idle=True) as executor:
            try:
                executor.execute_command(open_buffer)
            except Exception:
                executor.execute_command(weight_commands.HandleUpdateError())
                raise
            else:
                executor.execute_command(write_bucket)
            finally:
                executor.execute_command(weight_commands.CloseBuffer())
        return SUCCESS

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        weight_version: WeightVersion = None,
    ) -> tuple[bool, str, int]:
        if load_format not in (None, "auto", *WEIGHT_FILE_NAMES):
            raise ValueError(f"load_format {load_format!r} is not supported")
        if isinstance(model_path, str | os.PathLike) and os.path.isdir(model_path):
            model_path = os.path.abspath(model_path)  # workers keep their first working directory
        command = _parse_command(
            weight_commands.WriteFromDisk,
            model_path=model_path,
            load_format=load_format or "auto",
            options=make_update_options(weight_version),
        )
        paused_request_count = 0  # part of SGLang's result
        return *self._execute(command), paused_request_count

    def update_weights_from_adapter(
        self,
        named_tensors: NamedTensors,
        peft_config: Mapping[str, Any],
        weight_version: WeightVersion = None,
    ) -> Outcome:
        with self._engine_loop.acquire_executor(wait_until_idle=True) as executor:
            schema = executor.weight_schema
            deltas = weight_sync.parse_adapter(
                named_tensors,
                peft_config,
                lambda name: schema.get_components(name)[1],
                schema.aliases,
            )
            options = make_update_options(weight_version)
            executor.execute_command(weight_commands.WriteAdapter(deltas=deltas, options=options))
        return SUCCESS

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "nccl",
        timeout: float | None = None,
    ) -> Outcome:
        # A wait for a silent trainer must end before the watchdog takes the rank for stuck.
        max_timeout = self._config.watchdog_timeout / 2
        command = _parse_command(
            weight_commands.JoinGroup,
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
            timeout=max_timeout if timeout is None else timeout,
        )
        if not 0 < command.timeout <= max_timeout:
            raise ValueError(
                f"timeout must be positive and at most half of watchdog_timeout, {max_timeout:g} s"
            )
        if not 0 < rank_offset <= world_size - self._config.rank_count:
            raise ValueError(
                f"rank_offset {rank_offset} must give all {self._config.rank_count} engine ranks "
                f"an index from 1 to below world_size {world_size}"
            )
        return self._execute(command, wait_until_idle=False)

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = "weight_update_group",
        flush_cache: bool = True,
        load_format: str | None = None,
        weight_version: WeightVersion = None,
    ) -> Outcome:
        command = _parse_command(
            weight_commands.WriteFromGroup,
            names=names,
            dtypes=dtypes,
            shapes=shapes,
            group_name=group_name,
            is_flattened=_is_flattened(load_format),
            options=make_update_options(weight_version, expects_more=not flush_cache),
        )
        return self._execute(command)

    def destroy_weights_update_group(self, group_name: str = "weight_update_group") -> Outcome:
        command = _parse_command(weight_commands.LeaveGroup, group_name=group_name)
        return self._execute(command, wait_until_idle=False)

    def begin_weight_update(self, selector: str = "all") -> Outcome:
        if selector != "all":
            raise ValueError(f"selector {selector!r} is not supported: use 'all'")
        return self._execute(weight_commands.BeginUpdate())

    def end_weight_update(self, checksums: Mapping[str, int] | None = None) -> Outcome:
        command = _parse_command(weight_commands.EndUpdate, checksums=checksums or {})
        if command.checksums:
            self._policy_writer.check_weights_are_exact("checksums")
        with self._engine_loop.acquire_executor(wait_until_idle=True) as executor:
            for name in command.checksums:
                if executor.weight_schema.has_checksum(name):
                    executor.weight_schema.get_components(name)  # raises for an unknown name
            executor.execute_command(command)
        return SUCCESS

    def abort_weight_update(self) -> Outcome:
        return self._execute(commands.AbortUpdate(), wait_until_idle=False)

    def update_weight_version(self, new_version: str | int) -> Outcome:
        return self._execute(weight_commands.SetWeightVersion(version=str(new_version)))

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        command = _parse_command(weight_commands.ReadWeight, name=name, truncate_size=truncate_size)
        return self._engine_loop.execute_command(command, wait_until_idle=False)

    def weight_checksums(self) -> dict[str, int]:
        command = weight_commands.ReadChecksums()
        return self._engine_loop.execute_command(command, wait_until_idle=False)

    def _execute(self, command: commands.Command[None], wait_until_idle: bool = True) -> Outcome:
        self._engine_loop.execute_command(command, wait_until_idle=wait_until_idle)
        return SUCCESS


def make_update_options(weight_version: WeightVersion, expects_more: bool = False) -> UpdateOptions:
    label = None if weight_version is None else str(weight_version)
    return UpdateOptions(weight_version=label, expects_more=expects_more)


def _parse_command(command_type: type[CommandType], **fields: Any) -> CommandType:
    return parse_struct(fields, command_type, "arguments")


def _is_serialized(named_tensors: object) -> bool:
    if not isinstance(named_tensors, list | tuple) or not named_tensors:
        return False
    return all(isinstance(payload, str | bytes) for payload in named_tensors)


def _is_flattened(load_format: str | None) -> bool:
    if load_format not in (None, "flattened_bucket"):
        raise ValueError(f"load_format {load_format!r} is not supported")
    return load_format is not None


def _decode_payload(payload: str | bytes) -> bytes:
    try:
        return base64.b64decode(payload, validate=True) if isinstance(payload, str) else payload
    except ValueError as error:
        raise ValueError(f"named_tensors: a serialized payload is not base64: {error}") from None
