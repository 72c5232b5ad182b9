"""Selects the executor for the `placement` option."""

from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.executor.base import Executor
from rollout.executor.data_parallel import DataParallelExecutor
from rollout.executor.local import LocalExecutor
from rollout.executor.multiproc import MultiprocExecutor
from rollout.executor.trainer import TrainerExecutor


def create_executor(config: EngineConfig, model_info: ModelInfo) -> Executor:
    """Start the engine cores, and return when all of them have loaded the model."""
    if config.resolved_placement == "local":
        return LocalExecutor(config, model_info)
    if config.resolved_placement == "trainer":
        return TrainerExecutor(config, model_info)
    if config.replica_count > 1:
        return DataParallelExecutor(config, model_info)
    return MultiprocExecutor(config, model_info)
