"""A generation engine for RL post-training that shares its GPUs with the trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout.api import Engine
    from rollout.batch import RolloutBatch, SampleError
    from rollout.engine.distributed.errors import RankError
    from rollout.engine.model_loader.checksum import compute_checksum as checksum
    from rollout.groups import PartialGroup
    from rollout.request_handle import QueueFullError
    from rollout.sample_result import SampleResult
    from rollout.stats import RolloutReport

__all__ = [
    "Engine",
    "PartialGroup",
    "QueueFullError",
    "RankError",
    "RolloutBatch",
    "RolloutReport",
    "SampleError",
    "SampleResult",
    "checksum",
]

# The module and the attribute behind each public name.
_EXPORTS = {
    "Engine": ("rollout.api", "Engine"),
    "PartialGroup": ("rollout.groups", "PartialGroup"),
    "QueueFullError": ("rollout.request_handle", "QueueFullError"),
    "RankError": ("rollout.engine.distributed.errors", "RankError"),
    "RolloutBatch": ("rollout.batch", "RolloutBatch"),
    "RolloutReport": ("rollout.stats", "RolloutReport"),
    "SampleError": ("rollout.batch", "SampleError"),
    "SampleResult": ("rollout.sample_result", "SampleResult"),
    "checksum": ("rollout.engine.model_loader.checksum", "compute_checksum"),
}


def __getattr__(name: str) -> Any:
    """Import a public name at first use, so that `rollout --help` does not wait for torch."""
    if name not in _EXPORTS:
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
    module_name, attribute_name = _EXPORTS[name]
    return getattr(import_module(module_name), attribute_name)
