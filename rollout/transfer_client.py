"""The caller's side of vLLM's weight transfer protocol.

`Engine` has a documented method of the same name for each public method here.
"""

from collections.abc import Mapping
from typing import Any

from rollout.engine.config import EngineConfig
from rollout.engine.validation import parse_struct
from rollout.engine_loop import EngineLoop
from rollout.executor.transfer_commands import CloseTransfer, OpenTransfer, WriteFromTransfer
from rollout.sglang_format import Outcome
from rollout.weight_client import SUCCESS
from rollout.weight_sync.vllm_transfer import TransferInit, TransferUpdate


class TransferClient:
    def __init__(self, engine_loop: EngineLoop, config: EngineConfig) -> None:
        self._engine_loop = engine_loop
        self._config = config

    def init_weight_transfer_engine(self, init_info: Mapping[str, Any]) -> Outcome:
        init = parse_struct(init_info, TransferInit, "init_info")
        rank_count = self._config.rank_count
        if init.master_address is not None:
            if init.master_port == 0:
                raise ValueError("init_info: `master_address` needs `master_port`")
            if init.rank_offset + rank_count > init.world_size:
                raise ValueError(
                    f"init_info: rank_offset {init.rank_offset} must give all {rank_count} engine "
                    f"ranks an index below world_size {init.world_size}"
                )
        # A wait for a silent trainer must end before the watchdog takes the rank for stuck.
        command = OpenTransfer(init=init, timeout_seconds=self._config.watchdog_timeout / 2)
        self._engine_loop.execute_command(command, wait_until_idle=False)
        return SUCCESS

    def update_weights_from_transfer(self, update_info: Mapping[str, Any]) -> Outcome:
        update = parse_struct(update_info, TransferUpdate, "update_info")
        self._engine_loop.execute_command(WriteFromTransfer(update=update))
        return SUCCESS

    def shutdown_weight_transfer_engine(self) -> Outcome:
        self._engine_loop.execute_command(CloseTransfer(), wait_until_idle=False)
        return SUCCESS
