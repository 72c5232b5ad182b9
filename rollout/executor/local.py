"""The executor for one engine core in the caller's process."""

from collections.abc import Iterable

from rollout.engine.config import EngineConfig
from rollout.engine.core import EngineCore
from rollout.engine.device.selection import resolve_device
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_loader.weight_schema import WeightChunk
from rollout.engine.request import Sample
from rollout.engine.status import EngineStatus, UpdateOptions
from rollout.executor.base import Executor, Result
from rollout.executor.commands import Command, WorkerContext


class LocalExecutor(Executor):
    """Calls an `EngineCore` directly, in the calling thread."""

    def __init__(
        self, config: EngineConfig, model_info: ModelInfo, tp_group: RankGroup | None = None
    ) -> None:
        self.core = EngineCore(config, model_info, resolve_device(config), tp_group or RankGroup())
        self.device = self.core.device
        self.weight_schema = self.core.weight_schema
        self.timings = self.core.timings
        self._context = WorkerContext(self.core)

    def get_status(self) -> EngineStatus:
        return self.core.get_status()

    def execute_command(self, command: Command[Result]) -> Result:
        return command.execute(self._context)

    def submit_samples(self, samples: list[Sample]) -> None:
        self.core.submit_samples(samples)

    def step(self) -> None:
        self.core.step()

    def pop_outputs(self) -> list[Sample]:
        return self.core.pop_outputs()

    def write_weights(self, chunks: Iterable[WeightChunk], options: UpdateOptions) -> None:
        self.core.write_weights(chunks, options)

    def close(self) -> None:
        self._context.close()
