"""The caller's side of releasing and resuming memory.

`Engine` has a documented method of the same name for each public method here.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rollout.engine.memory.manager import KV_CACHE, WEIGHTS
from rollout.engine_loop import EngineLoop
from rollout.executor import commands
from rollout.policy_writer import Policy, PolicyWriter
from rollout.sglang_format import Outcome
from rollout.weight_client import WeightClient, WeightVersion, make_update_options

CUDA_GRAPH = "cuda_graph"  # SGLang's tag. It names no region, since the graphs hold no memory.


class MemoryClient:
    def __init__(
        self, engine_loop: EngineLoop, weight_client: WeightClient, policy_writer: PolicyWriter
    ) -> None:
        self._engine_loop = engine_loop
        self._weight_client = weight_client
        self._policy_writer = policy_writer
        self._awake_lock = threading.Lock()

    @contextmanager
    def awake(
        self,
        policy: Policy | None = None,
        *,
        verify: bool = False,
        weight_version: WeightVersion = None,
    ) -> Iterator[None]:
        if verify:
            self._policy_writer.check_weights_are_exact("verify")
        self._policy_writer.check_policy_config(policy)
        if isinstance(policy, Sequence | Mapping) and not policy:
            # An empty iterator fails inside the update, and so on all of a trainer's ranks.
            policy = iter(())
        if not self._awake_lock.acquire(blocking=False):
            raise RuntimeError(
                "another awake() block is open on this engine: a second one would replace its "
                "weights and release its memory"
            )
        try:
            self.resume_memory_occupation([WEIGHTS])
            if policy is not None:
                self._policy_writer.write_policy(
                    policy, make_update_options(weight_version), verify
                )
            elif weight_version is not None:
                self._weight_client.update_weight_version(weight_version)
            self.resume_memory_occupation([KV_CACHE])
            yield
        finally:
            try:
                if not self._engine_loop.is_closed:
                    self.release_memory_occupation()
            finally:
                self._awake_lock.release()

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._engine_loop.execute_command(commands.Release(tags=_parse_tags(tags)))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        command = commands.Resume(tags=_parse_tags(tags))
        self._engine_loop.execute_command(command, wait_until_idle=False)

    def flush_cache(self) -> Outcome:
        self._engine_loop.execute_command(commands.FlushCache())
        return Outcome(success=True, message="")


def _parse_tags(tags: Sequence[str] | None) -> list[str]:
    tags = [tags] if isinstance(tags, str) else tags or [WEIGHTS, KV_CACHE]
    unknown_tags = [tag for tag in tags if tag not in (WEIGHTS, KV_CACHE, CUDA_GRAPH)]
    if unknown_tags:
        raise ValueError(
            f"tags: {unknown_tags} are not among 'weights', 'kv_cache' and 'cuda_graph'"
        )
    return [tag for tag in tags if tag != CUDA_GRAPH]
