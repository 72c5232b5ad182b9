"""Overlaps scheduling on the host with execution on the device."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.model_runner.model_runner import ModelRunner
from rollout.engine.request import LoadedAdapter, Sample
from rollout.engine.scheduler.output import PrefillBatch, ScheduledBatch, StepOutput
from rollout.engine.scheduler.scheduler import Scheduler


class BatchObserver(Protocol):
    def record_queued_batch(self, batch: ScheduledBatch) -> None:
        """Receive a batch that has been queued, before the next one is."""

    def record_output(
        self, batch: ScheduledBatch, output: StepOutput, finished_samples: list[Sample]
    ) -> None:
        """Receive the output of the oldest queued batch."""


class BatchPipeline:
    """Keeps up to `queue_depth` batches queued on the device, and collects their outputs."""

    def __init__(
        self,
        *,
        scheduler: Scheduler,
        model_runner: ModelRunner,
        tp_group: RankGroup,
        queue_depth: int,
        observer: BatchObserver | None,
    ) -> None:
        self._scheduler = scheduler
        self._model_runner = model_runner
        self._tp_group = tp_group
        self._queue_depth = queue_depth
        self._observer = observer
        self._pending: deque[tuple[ScheduledBatch, Callable[[], StepOutput]]] = deque()
        self._outputs: list[Sample] = []
        self.device_seconds = {"prefill": 0.0, "decode": 0.0}

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_unfinished_samples or bool(self._pending)

    def run_step(self) -> None:
        """Fill the device's queue, and process the output of the oldest batch in it."""
        self._process_oldest_batch(should_schedule=True)

    def wait_for_pending_batches(self) -> None:
        """Empty the queue, so that the scheduler knows every token that the device has sampled."""
        while self._pending:
            self._process_oldest_batch(should_schedule=False)

    def abort_requests(self, request_ids: Iterable[int] | None) -> None:
        self.wait_for_pending_batches()
        self._outputs += self._scheduler.abort_requests(request_ids)

    def set_adapters(self, adapters: dict[str, LoadedAdapter]) -> None:
        self.wait_for_pending_batches()
        self._outputs += self._scheduler.set_adapters(adapters)

    def pop_outputs(self) -> list[Sample]:
        """Return the finished samples, and copies of the streamed ones, since the last call."""
        outputs = self._outputs
        self._outputs = []
        return outputs

    def replace_scheduler(self, scheduler: Scheduler) -> None:
        """Drop the queued batches. This is safe after an error or interrupt at any point."""
        self._pending.clear()
        self._scheduler = scheduler
        self._model_runner.synchronize_stream()  # last, since it keeps raising after a CUDA error

    def _process_oldest_batch(self, should_schedule: bool) -> None:
        with self._tp_group.guard_collectives():
            while should_schedule and len(self._pending) < self._queue_depth:
                new_batch = self._scheduler.schedule()
                if new_batch is None:
                    break
                self._pending.append((new_batch, self._model_runner.execute_batch(new_batch)))
                if self._observer is not None:
                    self._observer.record_queued_batch(new_batch)
            batch, wait_for_output = self._pending.popleft()
            output = wait_for_output()
            output.device_seconds = self._tp_group.finish_step(output.device_seconds)
            phase = "prefill" if isinstance(batch, PrefillBatch) else "decode"
            self.device_seconds[phase] += output.device_seconds
            finished_samples = self._scheduler.update_from_output(batch, output)
        self._outputs += finished_samples + self._scheduler.collect_stream_updates()
        if self._observer is not None:
            self._observer.record_output(batch, output, finished_samples)
