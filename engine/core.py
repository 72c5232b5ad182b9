"""One rank of the engine. It takes commands from one thread at a time, by any transport.

All ranks of a tensor-parallel group must get the same commands between the same steps. They
schedule by the first rank's clock, so their schedulers stay identical without exchanging batches.
"""

import time
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto

import torch
from torch import Tensor

from rollout.engine.components import create_device_components
from rollout.engine.config import EngineConfig
from rollout.engine.config_resolver import resolve_dtype
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream, isolate_torch_modes
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.memory.manager import KV_CACHE, WEIGHTS, MemoryManager
from rollout.engine.model_loader.adapter_store import AdapterStore
from rollout.engine.model_loader.checksum import compute_checksum
from rollout.engine.model_loader.compatibility import validate_checkpoint
from rollout.engine.model_loader.dummy_weights import generate_dummy_weights
from rollout.engine.model_loader.loader import has_adapter, read_checkpoint_chunks
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_loader.weight_gather import gather_weight
from rollout.engine.model_loader.weight_schema import DRAFT_PREFIX, WeightChunk, WeightSchema
from rollout.engine.model_loader.weight_updater import WeightUpdater
from rollout.engine.model_runner.pipeline import BatchPipeline
from rollout.engine.request import Sample
from rollout.engine.resolved_config import MAX_QUEUE_DEPTH
from rollout.engine.scheduler.scheduler import Scheduler, find_orphan_ids
from rollout.engine.scheduler.stop_checker import StopChecker
from rollout.engine.spec_decode.drafter import DraftModel
from rollout.engine.spec_decode.loader import load_draft_model
from rollout.engine.spec_decode.speculator import Speculator
from rollout.engine.status import EngineStatus, PauseMode, UpdateOptions
from rollout.weight_sync import LoraDelta

CPU_QUEUE_DEPTH = 2
# The smallest draft training budget that is worth suspending the running requests for.
MIN_MID_ROLLOUT_TRAINING_SECONDS = 0.5


class CoreState(Enum):
    """Whether requests may run on the present weights. A pause can be added to any state."""

    READY = auto()
    # The weights, memory or prefix cache changed. The next step commits any update first.
    STALE = auto()
    # An update has not covered every weight, and its sender has indicated that more will come.
    PARTIAL_UPDATE = auto()
    # Between `begin_weight_update` and `end_weight_update`.
    EXPLICIT_UPDATE = auto()


OPEN_UPDATE_MESSAGES = {
    CoreState.PARTIAL_UPDATE: (
        "a weight update is open, since it has not covered every weight: send the rest, or call "
        "end_weight_update first"
    ),
    CoreState.EXPLICIT_UPDATE: "a weight update is open: call end_weight_update first",
}


class EngineCore:
    """Coordinates the scheduler, the model runner, the weight updater and the memory regions.

    `world_group` has the ranks of all replicas, which resume and update together.
    """

    def __init__(
        self,
        config: EngineConfig,
        model_info: ModelInfo,
        device: torch.device,
        tp_group: RankGroup,
        world_group: RankGroup | None = None,
    ) -> None:
        self._config = config
        self._model_info = model_info
        self.device = device
        self.tp_group = tp_group
        self.world_group = world_group or tp_group
        self.dtype = resolve_dtype(config, model_info, device)
        draft_model = load_draft_model(config, model_info)
        draft_schema = None if draft_model is None else draft_model.weight_schema
        self.weight_schema = WeightSchema(model_info.spec, self.dtype, draft_schema)
        self.timings: dict[str, float] = {}  # seconds of the latest call of each kind

        self._state = CoreState.STALE
        self._pause_mode: PauseMode | None = None
        self._update_call_count = 0
        self._update_failure: str | None = None  # why an update was aborted, until it is repeated
        self._draft_training_seconds = 0.0
        self._memory = MemoryManager(device, config.enable_weights_cpu_backup)
        self._stream = DeviceStream(device)
        graph_cache = CudaGraphCache(self._stream)
        try:
            with self._record_timing("start_memory"):
                self._create_components(draft_model, graph_cache)
            with self._record_timing("start_weights"), tp_group.propagate_errors("load"):
                self._load_initial_weights()
        except BaseException:
            self._memory.close()
            tp_group.close()
            raise
        tp_group.timeout_seconds = config.watchdog_timeout
        self._close_tp_group = weakref.finalize(self, _close_group, tp_group, graph_cache)
        self._close_tp_group.atexit = tp_group.size > 1

    def get_status(self) -> EngineStatus:
        return EngineStatus(
            context_length=self.resolved_config.context_length,
            max_running_requests=self.resolved_config.max_running_requests,
            running_count=self.scheduler.running_count,
            kv_token_count=self.scheduler.kv_token_count,
            kv_token_capacity=self.resolved_config.get_token_capacity(self._pool_sizer.page_limit),
            device_seconds=self._pipeline.device_seconds
            | {"draft_training": self._draft_training_seconds},
            weight_version=self.weight_updater.version,
            has_default_version=self.weight_updater.has_default_version,
            repeated_update_count=self.weight_updater.repeated_update_count,
            update_call_count=self._update_call_count,
            is_update_open=self._state in OPEN_UPDATE_MESSAGES,
            blocked_reason=self._blocked_reason,
            is_runnable=self._pipeline.has_work and self._blocked_reason is None,
            is_ready=self._state is CoreState.READY,
            is_paused=self._pause_mode is not None,
            adapter_versions=self._adapter_store.get_versions(),
            default_adapter_versions=self._adapter_store.get_default_versions(),
            has_merged_adapter=self.weight_updater.has_merged_adapter,
            is_memory_released=bool(self._memory.get_released_tags((WEIGHTS, KV_CACHE))),
        )

    def check_health(self) -> None:
        self.tp_group.check_healthy()
        if self._update_failure is not None:
            raise RuntimeError(self._update_failure)

    def check_invariants(self) -> None:
        self.scheduler.check_invariants()

    def wait_for_kernels(self) -> None:
        self.model_runner.wait_for_kernels()

    def close(self) -> None:
        self.model_runner.close()
        self._close_tp_group()
        self._memory.close()

    # Generation

    def submit_samples(self, samples: list[Sample]) -> None:
        if self._blocked_reason is None:
            self._prepare_for_generation()
        self._stream.reserve_blas_workspace()
        self.scheduler.add_samples(samples)
        # An adapter can be unloaded after the caller has validated a request.
        if self._config.enable_lora and find_orphan_ids(samples, self._adapter_store.adapters):
            self._pipeline.set_adapters(self._adapter_store.adapters)

    def step(self) -> None:
        """Process one batch. Call it while the status is runnable."""
        self._prepare_for_generation()
        self._pipeline.run_step()
        if self._get_training_budget_seconds() >= MIN_MID_ROLLOUT_TRAINING_SECONDS:
            self.train_draft_within_budget()
        if self._pool_sizer.is_above_default and not self.scheduler.has_unfinished_samples:
            self._pipeline.wait_for_pending_batches()  # so that it shrinks before a call returns
        self._free_idle_memory()

    def pop_outputs(self) -> list[Sample]:
        return self._pipeline.pop_outputs()

    def abort_requests(self, request_ids: list[int] | None) -> None:
        """Abort the union of all ranks' `request_ids`, or every request if any is None.

        With `placement="trainer"`, each rank passes only the ids that were submitted on it.
        """
        ids_by_rank = self.tp_group.all_gather_object(
            "abort", request_ids, list[int] | None, reset_timeout=True
        )
        if None in ids_by_rank:
            self._pipeline.abort_requests(None)
        else:
            self._pipeline.abort_requests([request_id for ids in ids_by_rank for request_id in ids])
        self._free_idle_memory()

    def pause_generation(self, mode: PauseMode) -> None:
        self._pipeline.wait_for_pending_batches()
        self._pause_mode = mode
        if mode == "abort":
            self._pipeline.abort_requests(None)
        elif mode == "retract":
            self.scheduler.retract_requests()
        self._free_idle_memory()

    def continue_generation(self) -> None:
        self._close_partial_update()
        self._prepare_for_generation()
        self._pause_mode = None

    def flush_cache(self) -> None:
        self._invalidate_kv_cache()
        self._close_partial_update()

    def reset(self) -> None:
        """Drop every request and cached prefix."""
        if self._state is CoreState.READY:
            self._state = CoreState.STALE
        self.scheduler = self._create_scheduler()
        self.scheduler.set_weight_version(self.weight_updater.version)
        self.scheduler.set_adapters(self._adapter_store.adapters)
        self._pipeline.replace_scheduler(self.scheduler)
        self._shrink_kv_cache()

    # Memory

    def release_memory(self, tags: Collection[str]) -> None:
        with self._record_timing("release"):
            self._invalidate_kv_cache()
            self.model_runner.release_media_memory()
            self._pool_sizer.restore_default_limit()
            self._shrink_kv_cache()
            if KV_CACHE in tags:
                self.scheduler.retract_requests()
                self.scheduler.shrink_kv_cache(0)
                if self.speculator is not None:
                    self.speculator.release()
            if WEIGHTS in tags and not self._memory.has_weight_backup:
                self.weight_updater.discard_weights()
                self._adapter_store.invalidate_slots()
                self._state = CoreState.STALE
            for tag in tags:
                self._memory.release_region(tag)

    def resume_memory(self, tags: Collection[str]) -> None:
        """Resume all of the regions on all ranks or, if they do not fit, none."""
        released_tags = self._memory.get_released_tags(tags)
        try:
            with self.world_group.propagate_errors("resume"):
                self._memory.check_free_memory(released_tags)
                for tag in released_tags:
                    with self._record_timing(f"resume_{tag}"):
                        self._memory.resume_region(tag)
        except Exception:
            for tag in released_tags:
                self._memory.release_region(tag)
            raise
        if not self._memory.get_released_tags((WEIGHTS, KV_CACHE)):
            self._pool_sizer.raise_limit()  # The trainer has handed the device over.
        if KV_CACHE in tags:
            self._close_partial_update()
            self._commit_update()

    # Weights

    def write_weights(self, chunks: Iterable[WeightChunk], options: UpdateOptions) -> None:
        """Copy on the caller's stream, which orders the copies after its work on the tensors.

        `chunks` is read inside the update, so an error that it raises fails the call on all ranks.
        """
        with self._run_update_call(options):
            self.weight_updater.write_chunks(chunks, options.has_merged_adapter)

    def write_rank_weights(self, chunks: Iterable[WeightChunk], options: UpdateOptions) -> None:
        """Like `write_weights`, where each rank has its own source. The replicas must agree."""
        self.write_weights(chunks, options)
        if self.world_group is not self.tp_group:
            digest = self.weight_updater.compute_digest()
            digests = self.world_group.all_gather_object("digest", digest, int | None)
            if digests[self.tp_group.size :] != digests[: -self.tp_group.size]:
                self._discard_weights()
                raise ValueError("the replicas were sent different weights")

    def write_checkpoint(self, model_path: str, load_format: str, options: UpdateOptions) -> None:
        """Read a checkpoint of the model or of the draft model, after validating all of it."""
        schema = self.weight_schema
        with self._run_update_call(options):
            draft_tensors = schema.read_draft_checkpoint(model_path, load_format)
            if draft_tensors is not None:
                self.weight_updater.write_chunks(schema.iter_chunks(draft_tensors))
            else:
                validate_checkpoint(self._model_info, schema, model_path, load_format)
                self._read_checkpoint(model_path, load_format)

    def write_adapter(self, deltas: Iterable[LoraDelta], options: UpdateOptions) -> None:
        with self._run_update_call(options):
            self.weight_updater.write_adapter(deltas)

    def begin_weight_update(self) -> None:
        if self._state is CoreState.EXPLICIT_UPDATE:
            raise RuntimeError("an update is already open: call end_weight_update first")
        self._invalidate_kv_cache()
        self._state = CoreState.EXPLICIT_UPDATE
        self._update_call_count += 1

    def end_weight_update(self, checksums: Mapping[str, int]) -> None:
        """Commit the update, or raise if weights are missing or differ from `checksums`."""
        if self._state not in OPEN_UPDATE_MESSAGES and not self.weight_updater.has_pending_writes:
            raise RuntimeError("no update is open: call begin_weight_update first")
        with self._guard_weights():
            self._state = CoreState.STALE
            self.weight_updater.check_weights_present(self.weight_schema.shapes)
            wrong_names = [
                name
                for name, checksum in checksums.items()
                if self.weight_schema.has_checksum(name)
                and compute_checksum(self.read_weight(name), self.dtype) != checksum
            ]
            if wrong_names:
                self._discard_weights()
                raise RuntimeError(
                    f"{len(wrong_names)} weights differ from the sender's checksums, such as "
                    f"{wrong_names[0]}"
                )
        self._commit_update()

    def handle_update_error(self) -> None:
        """After a failed call, discard the weights if any rank may have a partial update."""
        has_writes = self.weight_updater.has_unfinished_writes and self._has_resident_weights
        if any(self.world_group.all_gather_object("update error", has_writes, bool)):
            self._discard_weights()

    def abort_weight_update(self, reason: str | None = None) -> None:
        """End an open update without a commit, so that every weight must be sent again.

        With a `reason`, health checks fail until then.
        """
        if self._state in OPEN_UPDATE_MESSAGES:
            self._discard_weights()
            self._state = CoreState.STALE
            self._update_failure = reason

    def set_weight_version(self, version: str) -> None:
        with self._guard_weights():
            self.weight_updater.set_label(version)
        self._commit_update()

    def read_weight(self, name: str, row_count: int | None = None) -> Tensor:
        """Return the first `row_count` rows of a full weight, on the host."""
        with self.tp_group.propagate_errors(f"read {name}"):
            names, shape = self.weight_schema.get_components(name)
            if name.startswith(DRAFT_PREFIX) or self.weight_schema.is_mtp_name(names[0]):
                components = [self._get_speculator().read_weight(part) for part in names]
                return torch.cat(components).view(shape)[:row_count]
            self._memory.check_resident(WEIGHTS)
            self.weight_updater.check_weights_present(names)
        return gather_weight(self.tp_group, self._weights.table, names, shape, row_count)

    # Unmerged LoRA adapters

    def load_adapter(self, name: str, deltas: Iterable[LoraDelta], version: str | None) -> None:
        """Add or replace an adapter. Its running requests recompute their KV."""
        with self.world_group.propagate_errors("load adapter"), isolate_torch_modes(self.device):
            factors = self._adapter_store.prepare_factors(name, deltas)
        self._adapter_store.add_adapter(name, factors, version)
        self._pipeline.set_adapters(self._adapter_store.adapters)
        if self._state is CoreState.READY:
            self._upload_adapters()

    def unload_adapter(self, name: str) -> None:
        """Remove an adapter, and abort its requests."""
        self._adapter_store.remove_adapter(name)
        self._pipeline.set_adapters(self._adapter_store.adapters)
        self._free_idle_memory()

    def _upload_adapters(self) -> None:
        with self._stream.activate():
            self._adapter_store.upload_adapters()

    # Draft model

    def train_draft(self, seconds: float) -> None:
        self._train_draft(seconds, is_budgeted=False)

    def train_draft_within_budget(self) -> None:
        seconds = min(self._get_training_budget_seconds(), self._config.max_training_seconds)
        if seconds > 0 and self._state is CoreState.READY and self._pause_mode is None:
            try:
                self._train_draft(seconds, is_budgeted=True)
            except torch.OutOfMemoryError:
                self._get_speculator().recover_from_training_oom()

    def save_draft(self, path: str) -> None:
        self._get_speculator().save(path)

    # Start-up

    def _create_components(
        self, draft_model: DraftModel | None, graph_cache: CudaGraphCache
    ) -> None:
        components = create_device_components(
            config=self._config,
            model_info=self._model_info,
            draft_model=draft_model,
            dtype=self.dtype,
            tp_group=self.tp_group,
            memory=self._memory,
            stream=self._stream,
            graph_cache=graph_cache,
        )
        self.resolved_config = components.resolved_config
        self.model_runner = components.model_runner
        self.speculator = components.speculator
        self._weights = components.weights
        self._pool_sizer = components.pool_sizer
        self._adapter_store = AdapterStore(self._weights.table, self.weight_schema, self._config)
        self._stop_checker = StopChecker(self._model_info.tokenizer, self._model_info.vocab_limit)
        self.scheduler = self._create_scheduler()
        self._pipeline = BatchPipeline(
            scheduler=self.scheduler,
            model_runner=self.model_runner,
            tp_group=self.tp_group,
            queue_depth=MAX_QUEUE_DEPTH if self.device.type == "cuda" else CPU_QUEUE_DEPTH,
            observer=self.speculator,
        )

    def _create_scheduler(self) -> Scheduler:
        return Scheduler(
            self.resolved_config,
            self._stop_checker,
            None if self.speculator is None else self.speculator.controller,
            self.model_runner.routed_experts_reader,
            self._pool_sizer,
        )

    def _load_initial_weights(self) -> None:
        draft_writer = None if self.speculator is None else self.speculator.weight_writer
        self.weight_updater = WeightUpdater(
            self._weights.table, self.weight_schema, draft_writer, self.model_runner.kv_scales
        )
        if self._config.load_format == "dummy":
            self.weight_updater.write_chunks(generate_dummy_weights(self._weights, seed=0))
        elif self._config.load_format != "none":
            self._read_checkpoint(self._config.checkpoint_path, self._config.load_format)
        self.weight_updater.set_label(self._config.weight_version)
        self._commit_update()

    def _read_checkpoint(self, model_path: str, load_format: str) -> None:
        chunks = read_checkpoint_chunks(self.weight_schema, model_path, load_format)
        self.weight_updater.write_chunks(chunks, has_merged_adapter=has_adapter(model_path))

    # State transitions

    @property
    def _blocked_reason(self) -> str | None:
        if self._state in OPEN_UPDATE_MESSAGES:
            return OPEN_UPDATE_MESSAGES[self._state]
        if self._pause_mode is not None:
            return "generation is paused: call continue_generation first"
        return None

    @property
    def _has_resident_weights(self) -> bool:
        return not self._memory.get_released_tags([WEIGHTS])

    def _prepare_for_generation(self) -> None:
        """Commit any update and become READY, or raise if this rank cannot generate."""
        if self._state is CoreState.READY:
            return
        with self.tp_group.propagate_errors("prepare"):
            self._memory.check_resident(WEIGHTS, KV_CACHE)
            self.weight_updater.check_weights_present(self.weight_schema.shapes)
            if self._state in OPEN_UPDATE_MESSAGES:
                raise RuntimeError(self._blocked_reason)
        self._commit_update()
        self.model_runner.discard_media_features()
        if self.speculator is not None:
            self.speculator.prepare()
        self._upload_adapters()
        self._state = CoreState.READY

    def _invalidate_kv_cache(self) -> None:
        """Drop the cached prefixes. Unless paused in place, requests will recompute their KV."""
        if self._state is not CoreState.READY:
            return
        self._state = CoreState.STALE
        self._pipeline.wait_for_pending_batches()
        if not self._pipeline.has_work:
            self.reset()  # so that later batches, and their numerics, match a new engine
            return
        if self._pause_mode != "in_place":
            self.scheduler.retract_requests()
        self.scheduler.reset_prefix_cache()

    def _commit_update(self) -> None:
        """Commit, unless an update is open. No batch is queued in the STALE state."""
        if self._state is CoreState.STALE and self._has_resident_weights:
            self.weight_updater.commit_update()
            self.scheduler.set_weight_version(self.weight_updater.version)

    def _close_partial_update(self) -> None:
        if self._state is CoreState.PARTIAL_UPDATE:
            self._state = CoreState.STALE
            self._commit_update()

    def _discard_weights(self) -> None:
        self._invalidate_kv_cache()
        self.weight_updater.discard_weights()
        if self._state is CoreState.PARTIAL_UPDATE:
            self._state = CoreState.STALE

    @contextmanager
    def _run_update_call(self, options: UpdateOptions) -> Iterator[None]:
        """Surround one call of a weight update, and then open or close the update."""
        self._update_call_count += 1
        with self._guard_weights():
            self.weight_updater.start_call(options)
            yield
            self.weight_updater.check_written_values()
        self.weight_updater.finish_call(options)
        if not self.weight_updater.missing_names:
            self._update_failure = None
        if self._state is not CoreState.EXPLICIT_UPDATE:
            self.weight_updater.finish_covered_update()
            is_incomplete = self.weight_updater.is_incomplete
            self._state = CoreState.PARTIAL_UPDATE if is_incomplete else CoreState.STALE

    @contextmanager
    def _guard_weights(self) -> Iterator[None]:
        """Surround a change to the weights. If it fails on one rank, it fails on all of them."""
        try:
            with self.world_group.propagate_errors("update"), self._record_timing("update_weights"):
                self._memory.check_resident(WEIGHTS)
                self._invalidate_kv_cache()
                yield
        except Exception:
            self.handle_update_error()
            raise
        except BaseException:  # an interrupt reaches no other rank
            if self.weight_updater.has_pending_writes:
                self._discard_weights()
            raise

    # Helpers

    def _get_speculator(self) -> Speculator:
        if self.speculator is None:
            raise RuntimeError("there is no draft model: set speculative_algorithm")
        return self.speculator

    def _get_training_budget_seconds(self) -> float:
        return 0.0 if self.speculator is None else self.speculator.get_training_budget_seconds()

    def _free_idle_memory(self) -> None:
        """An RL trainer may use the device whenever the engine is idle, even without a release."""
        if self._pipeline.has_work and self._pause_mode is None:
            return
        self._shrink_kv_cache()
        if self.speculator is not None:
            self.speculator.free_training_memory()

    def _shrink_kv_cache(self) -> None:
        """Return the memory beyond the default size. No batch may be queued."""
        self._pool_sizer.reset_backoff()
        if self._pool_sizer.is_above_default:
            self.scheduler.shrink_kv_cache(self._pool_sizer.default_page_count)

    def _train_draft(self, seconds: float, is_budgeted: bool) -> None:
        speculator = self._get_speculator()
        self._prepare_for_generation()
        self._stream.reserve_blas_workspace()
        self._pipeline.wait_for_pending_batches()
        start_time = time.perf_counter()
        try:
            with self.scheduler.lease_pages() as page_lease:
                is_draft_kv_outdated = speculator.train(
                    seconds,
                    page_lease,
                    self.scheduler.get_running_samples(),
                    is_budgeted=is_budgeted,
                )
        finally:
            self._free_idle_memory()
        if is_draft_kv_outdated and not self._pipeline.has_work:
            self._invalidate_kv_cache()
        self._draft_training_seconds += time.perf_counter() - start_time

    @contextmanager
    def _record_timing(self, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        with isolate_torch_modes(self.device):
            try:
                yield
            finally:
                if self.device.type == "cuda":
                    torch.cuda.current_stream().synchronize()
        self.timings[name] = time.perf_counter() - start_time


def _close_group(tp_group: RankGroup, graph_cache: CudaGraphCache) -> None:
    graph_cache.clear()  # NCCL cannot destroy a communicator that a graph still uses
    tp_group.close()
