"""The caller's side of aborts, pauses, draft training and profiling.

`Engine` has a documented method of the same name for each public method here.
"""

import math
import os
from typing import Literal

from rollout.engine.config import EngineConfig
from rollout.engine.status import PauseMode
from rollout.engine.validation import parse_struct
from rollout.engine_loop import EngineLoop
from rollout.executor import commands


class ControlClient:
    def __init__(self, engine_loop: EngineLoop, config: EngineConfig) -> None:
        self._engine_loop = engine_loop
        self._config = config

    def abort_request(self, rid: str | None, abort_all: bool) -> None:
        if abort_all:
            with self._engine_loop.acquire_executor(admit_pending=True) as executor:
                executor.execute_command(commands.Abort(None))
        elif isinstance(rid, str):
            self._engine_loop.abort_by_name(rid)
        else:
            raise ValueError("give a rid, or abort_all=True")

    def pause_generation(self, mode: PauseMode | Literal["wait"]) -> None:
        if mode == "wait":
            with self._engine_loop.acquire_executor(wait_until_idle=True) as executor:
                if not executor.get_status().is_paused:
                    executor.execute_command(commands.Pause("retract"))
            return
        command = parse_struct({"mode": mode}, commands.Pause, "arguments")
        with self._engine_loop.acquire_executor(admit_pending=True) as executor:
            executor.execute_command(command)

    def continue_generation(self) -> None:
        self._engine_loop.execute_command(commands.Continue(), wait_until_idle=False)

    def train_draft(self, seconds: float) -> None:
        if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
            raise ValueError(f"seconds must be a finite number from 0 up, not {seconds!r}")
        # One long command would trip the watchdog.
        command_count = max(math.ceil(seconds / self._config.max_training_seconds), 1)
        for _ in range(command_count):
            self._engine_loop.execute_command(commands.TrainDraft(seconds / command_count))

    def save_draft(self, path: str | os.PathLike[str]) -> None:
        command = commands.SaveDraft(_make_absolute(path))
        self._engine_loop.execute_command(command, wait_until_idle=False)

    def wait_for_kernels(self) -> None:
        self._engine_loop.execute_command(commands.WaitForKernels(), wait_until_idle=False)

    def start_profile(self, output_dir: str | os.PathLike[str]) -> None:
        command = commands.StartProfile(_make_absolute(output_dir))
        self._engine_loop.execute_command(command, wait_until_idle=False)

    def stop_profile(self) -> str:
        return self._engine_loop.execute_command(commands.StopProfile(), wait_until_idle=False)


def _make_absolute(path: str | os.PathLike[str]) -> str:
    """Workers keep the working directory that they started in."""
    return os.path.abspath(os.path.expanduser(path))
