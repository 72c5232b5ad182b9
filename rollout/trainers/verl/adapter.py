"""The part of the backend that runs in each verl worker and owns that rank of the engine."""

from collections.abc import AsyncIterable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
import verl
from torch import Tensor
from verl.utils.device import get_device_id, get_device_name
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutMode

from rollout import Engine
from rollout.trainers.verl import VERL
from rollout.trainers.verl.messages import GenerateRequest
from rollout.trainers.verl.request_runner import RequestRunner
from rollout.trainers.verl.settings import (
    build_engine_options,
    check_context_length,
    check_engine_options,
    check_rollout_config,
    get_trace_directory,
    get_user_options,
)
from rollout.trainers.weight_update import AtomicWeightUpdate

DRAFT_DIRECTORY_NAME = "draft_head"  # inside the actor's checkpoint

WeightStream = Iterable[tuple[str, Tensor]] | AsyncIterable[tuple[str, Tensor]]


class EngineAdapter(BaseRollout):
    """verl's worker-side rollout interface.

    In a hybrid worker, which also trains, the engine starts at the first weight sync. By then verl
    has loaded its checkpoint, which may contain a draft model.
    """

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int | None = None
    ) -> None:
        VERL.require_supported_version(verl.__version__)
        super().__init__(config, model_config, device_mesh)
        check_rollout_config(self.config)
        if replica_rank is None:
            replica_rank = device_mesh["dp"].get_local_rank()
        self.replica_rank = replica_rank
        device = f"cuda:{get_device_id()}" if get_device_name() == "cuda" else get_device_name()
        self.engine_options = build_engine_options(
            self.config, self.model_config, replica_rank, device
        )
        self.engine_options |= get_user_options(self.config)
        check_engine_options(self.config, self.model_config, self.engine_options)
        self._engine: Engine | None = None
        self._is_profiling = False

    @property
    def is_leader_rank(self) -> bool:
        return bool(dist.get_rank() % self.config.tensor_model_parallel_size == 0)

    @property
    def engine(self) -> Engine:
        """The engine, which starts at the first access."""
        return self._engine or self._start_engine()

    def connect_server(self, server: Any, mode: RolloutMode, trainer: Any) -> None:
        """`trainer` is the training role of this worker in hybrid mode, and otherwise None."""
        self._server = server
        self._mode = mode
        trainer_profiler = None if trainer is None else VERL.resolve_name("profiler", trainer)
        self._trace_directory = get_trace_directory(
            self.config, self.replica_rank, trainer_profiler
        )
        if mode is RolloutMode.HYBRID:
            if self.engine_options.get("speculative_algorithm") == "auto":
                self._add_draft_model_to_checkpoints(trainer)
            return

        # No trainer sends this replica weights before its first request, or after it sleeps.
        self.engine_options["load_format"] = "auto"
        self.engine_options["enable_weights_cpu_backup"] = mode is RolloutMode.COLOCATED
        standalone_memory_fraction = self.config.standalone_gpu_memory_utilization
        if mode is RolloutMode.STANDALONE and standalone_memory_fraction:
            self.engine_options["mem_fraction_static"] = standalone_memory_fraction
        self.engine_options |= get_user_options(self.config)
        self._start_engine()

    # Called by verl's worker.

    async def resume(self, tags: list[str]) -> None:
        if self._engine is None:
            # This starts the engine. The trainer needs the KV cache's memory to gather its weights.
            self.release_kv_cache()
        self.engine.resume_memory_occupation(tags)
        if "kv_cache" in tags and self.is_leader_rank:
            await self._server.mark_awake.remote()

    async def update_weights(
        self,
        weights: WeightStream,
        wire_format: str = "named_tensors",
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = False,
        global_steps: int | None = None,
    ) -> None:
        """Write full weights or, if `peft_config` is given, a LoRA adapter or its base weights."""
        if wire_format != "named_tensors":
            VERL.raise_unsupported("checkpoint_engine.wire_format", wire_format)
        engine = self.engine
        # verl sends the adapter in the next call. The base weights alone are not the policy.
        is_lora_base = peft_config is not None and not base_sync_done
        with self._weight_update.wrap_call(is_last=not is_lora_base):
            if isinstance(weights, AsyncIterable):
                # The transport may reuse a tensor's memory for the next one.
                async for named_tensor in weights:
                    engine.update_weights_from_tensor([named_tensor], weight_version=global_steps)
            elif peft_config is not None and base_sync_done:
                engine.update_weights_from_adapter(
                    weights, peft_config, weight_version=global_steps
                )
            else:
                engine.update_weights_from_tensor(weights, weight_version=global_steps)
        if global_steps is not None and self.is_leader_rank:
            await self._server.set_global_step.remote(global_steps)

    async def release(self) -> None:
        self.release_memory()

    # Called by the server, on all workers of its replica.

    def submit_requests(self, requests: list[GenerateRequest]) -> None:
        if self._engine is None:
            self._start_engine()
        self._request_runner.submit_requests(requests)

    def abort_all_requests(self) -> None:
        if self._engine is not None:
            self._engine.abort_request(abort_all=True)

    def release_memory(self) -> None:
        if self._mode is RolloutMode.STANDALONE:
            # verl updates these weights without resuming them first.
            self.release_kv_cache()
        elif self._engine is not None:
            self._weight_update.abort_if_open()
            self._engine.release_memory_occupation()

    def resume_memory(self) -> None:
        self.engine.resume_memory_occupation()

    def release_kv_cache(self) -> None:
        self.engine.release_memory_occupation(["kv_cache"])

    def flush_cache(self) -> None:
        self.engine.flush_cache()

    def check_health(self) -> None:
        self.engine.check_health()

    def start_profile(self) -> None:
        if self._trace_directory is not None and not self._is_profiling:
            self.engine.start_profile(self._trace_directory)
            self._is_profiling = True

    def stop_profile(self) -> None:
        """Over consecutive profiled steps, verl calls `start_profile` once and this in each."""
        if self._is_profiling:
            self._is_profiling = False
            self.engine.stop_profile()

    def _start_engine(self) -> Engine:
        engine = Engine(**self.engine_options)
        self._engine = engine
        self._weight_update = AtomicWeightUpdate(engine)
        self._request_runner = RequestRunner(
            engine,
            send_responses=self._server.deliver_responses.remote,
            return_routed_experts=self.config.enable_rollout_routing_replay,
        )
        # The engine may have reduced the context length to fit the KV cache.
        check_context_length(self.config, engine.context_length)
        return engine

    def _add_draft_model_to_checkpoints(self, trainer: Any) -> None:
        """Wrap the trainer's save and load methods: verl has no checkpoint hook for a rollout."""
        original_save = VERL.resolve_name("save_checkpoint", trainer)
        original_load = VERL.resolve_name("load_checkpoint", trainer)

        def save_checkpoint(local_path: str, *args: Any, **kwargs: Any) -> None:
            original_save(local_path, *args, **kwargs)
            if self.replica_rank == 0:
                self.engine.save_draft(Path(local_path, DRAFT_DIRECTORY_NAME))

        def load_checkpoint(local_path: str | None, *args: Any, **kwargs: Any) -> None:
            original_load(local_path, *args, **kwargs)
            if local_path:
                draft_directory = Path(local_path, DRAFT_DIRECTORY_NAME)
                if (draft_directory / "config.json").is_file():
                    self.engine_options["speculative_draft_model_path"] = str(draft_directory)

        trainer.save_checkpoint = save_checkpoint
        trainer.load_checkpoint = load_checkpoint
