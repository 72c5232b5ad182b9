"""Runs one generation call on the engine loop, from its submission to its last sample."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

from rollout.calls.progress_bar import ProgressBar
from rollout.calls.report_builder import ReportBuilder
from rollout.engine.config import EngineConfig
from rollout.engine_loop import EngineLoop
from rollout.executor import commands
from rollout.request_handle import RequestHandle, SampleUpdate
from rollout.stats import RolloutReport


@dataclass(kw_only=True)
class BlockingCall:
    updates: Iterator[SampleUpdate]
    report: RolloutReport = field(default_factory=RolloutReport)  # Set when the call has ended.


class CallRunner:
    """Runs blocking and asynchronous calls. Leaving a call early aborts its samples."""

    def __init__(self, engine_loop: EngineLoop, config: EngineConfig) -> None:
        self.last_report: RolloutReport | None = None
        self._engine_loop = engine_loop
        self._trains_draft_model = config.speculative_algorithm == "auto"

    @contextmanager
    def run_blocking(
        self, handle: RequestHandle, show_progress: bool = True, step_in_background: bool = False
    ) -> Iterator[BlockingCall]:
        """Submit a call, and enter the block once it is admitted. Raise if it is rejected.

        Set `step_in_background` if the caller may spend long between two updates, so that
        generation continues meanwhile.
        """
        engine_loop = self._engine_loop
        report_builder = ReportBuilder(engine_loop, handle)
        try:
            with (
                ProgressBar(handle, show_progress) as progress_bar,
                self._claim_stepping(handle, step_in_background) as try_step,
                self.submit_call(handle),
            ):
                updates = handle.iter_updates(try_step)
                next(updates)  # Waits for the admission.
                call = BlockingCall(updates=_record_updates(updates, report_builder, progress_bar))
                yield call
        except BaseException:
            if engine_loop.is_shared and handle.is_admitted and handle.error is None:
                with suppress(Exception):
                    self._finish_call()
            raise
        if engine_loop.is_shared or self._trains_draft_model:
            self._finish_call()

        call.report = report_builder.build_report()
        self.last_report = call.report

    @contextmanager
    def submit_call(
        self, handle: RequestHandle, build_in_background: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Submit a call without waiting, after `build_in_background` has given it its samples."""
        if build_in_background is None:
            self._engine_loop.submit_call(handle)
        else:
            self._engine_loop.submit_call_in_background(handle, build_in_background)
        try:
            yield
        finally:
            self._engine_loop.cancel_call(handle)

    def _claim_stepping(
        self, handle: RequestHandle, step_in_background: bool
    ) -> AbstractContextManager[Callable[[], bool]]:
        if step_in_background or self._engine_loop.has_workers:
            return nullcontext(lambda: False)
        return self._engine_loop.claim_stepping(handle)

    def _finish_call(self) -> None:
        """Train the draft model within its time budget, and wait for the other trainer ranks.

        A rank must not return to the trainer's collectives while the samples of the other ranks
        of its replica still run.
        """
        self._engine_loop.execute_command(
            commands.TrainDraftWithinBudget(), wait_until_idle=self._engine_loop.is_shared
        )


def _record_updates(
    updates: Iterator[SampleUpdate], report_builder: ReportBuilder, progress_bar: ProgressBar
) -> Iterator[SampleUpdate]:
    for update in updates:
        report_builder.record_update(update)
        progress_bar.record_update(update)
        yield update
