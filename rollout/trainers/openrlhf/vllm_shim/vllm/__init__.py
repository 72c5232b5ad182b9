"""A shim, not vLLM: the names that OpenRLHF imports from `vllm`, implemented by rollout-engine.

Only `rollout openrlhf` puts this package on the import path.
"""

from types import SimpleNamespace

from rollout.trainers.openrlhf.engine import AsyncLLMEngine, SamplingParams

__all__ = ["AsyncEngineArgs", "AsyncLLMEngine", "SamplingParams"]
__version__ = "0.29.0+rollout.engine"  # recent enough that OpenRLHF skips its vLLM workarounds

AsyncEngineArgs = SimpleNamespace
