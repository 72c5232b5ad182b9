"""Steps the executor while there is work, and runs commands between steps.

Threads: at most one thread is the stepper. It is a blocking caller that is alone
(`claim_stepping`), or else a background thread that exits when there is no work. While nobody
steps, a monitor thread detects dead workers and an expired weight update.

Locks: `_executor_lock` guards the executor, and is held for a whole step or command.
`_state_lock` guards the call queue and the thread flags. It is held only briefly, so
event loops may take it. It may be taken under `_executor_lock`, never the other way around.

Under `placement="trainer"`, the loops of several processes can share one model replica. They agree
on their pending work in every iteration, so that they make the same executor calls in one order.
"""

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain

from rollout.call_queue import CallQueue
from rollout.engine.config import EngineConfig
from rollout.engine.request import Sample
from rollout.executor import commands
from rollout.executor.base import Executor, PendingWork, Result
from rollout.fair_lock import FairLock
from rollout.request_handle import RequestHandle
from rollout.stats import SampleTotals
from rollout.thread_group import ThreadGroup
from rollout.update_tracker import UpdateTracker

SHUTDOWN_MESSAGE = "the engine has been shut down"
MONITOR_INTERVAL_SECONDS = 1.0


class EngineLoop:
    """Owns the executor. All public methods are thread-safe.

    Attributes:
        executor: None once the loop is closed. Call it only inside `acquire_executor`.
        status: The executor's status after the latest step or command. Reading needs no lock.
        totals: Sums over this process's finished and aborted samples. Reading needs no lock.
    """

    def __init__(self, executor: Executor, config: EngineConfig) -> None:
        self.executor: Executor | None = executor
        self.is_shared = executor.is_shared
        self.has_workers = bool(executor.worker_pids)
        self.status = executor.get_status()
        self.totals = SampleTotals()
        self.update_tracker = UpdateTracker(self.status, config.watchdog_timeout)
        self._builder_threads = ThreadGroup("rollout-builder")
        self._executor_lock = FairLock()

        self._state_lock = threading.RLock()
        self._status_changed = threading.Condition(self._state_lock)
        self._calls = CallQueue(config.max_queued_requests)
        self._idle_waiter_count = 0
        self._has_stepper = False
        self._has_monitor = False

    @property
    def is_closed(self) -> bool:
        return self.executor is None

    @property
    def unfinished_count(self) -> int:
        """The number of this process's samples that are waiting or running."""
        return self._calls.unfinished_count

    def check_queue_capacity(self, sample_count: int) -> None:
        """Raise QueueFullError if `sample_count` more samples would exceed the limit."""
        self._calls.check_capacity(sample_count)

    def submit_call(self, handle: RequestHandle) -> None:
        """Queue a call without waiting. Raise its rejection, unless other ranks must receive it."""
        with self._state_lock:
            self._check_open()
            self._calls.add_call(handle, queue_if_rejected=self.is_shared)
            self._start_threads()

    def submit_call_in_background(
        self, handle: RequestHandle, build_samples: Callable[[], None]
    ) -> None:
        """Run `build_samples` in a new thread, and then submit the call. Errors go to `handle`.

        Later commands wait for that thread, so an abort or a weight update cannot miss the call.
        """

        def build_and_submit() -> None:
            try:
                build_samples()
                self.submit_call(handle)
            except Exception as error:
                handle.set_error(error)

        self._builder_threads.start_thread(build_and_submit)

    def cancel_call(self, handle: RequestHandle) -> None:
        """Abort a call's unfinished samples, without waiting. They are delivered as aborted."""
        with self._state_lock:
            if not handle.is_done:
                self._calls.cancel_call(handle)
                self._start_threads()

    def abort_by_name(self, name: str) -> None:
        """Abort the samples whose id or `rid` is `name`, and wait until they hold no KV."""
        self._builder_threads.join_threads()
        with self._state_lock:
            handles = self._calls.find_requests(name).values()
            has_pending_match = not all(handle.is_admitted for handle in handles)
        # Ranks that share a replica must admit calls together, so they always admit.
        with self.acquire_executor(admit_pending=self.is_shared or has_pending_match) as executor:
            with self._state_lock:
                request_ids = sorted(self._calls.find_requests(name))
            executor.execute_command(commands.Abort(request_ids))

    def execute_command(
        self, command: commands.Command[Result], wait_until_idle: bool = True
    ) -> Result:
        with self.acquire_executor(wait_until_idle=wait_until_idle) as executor:
            return executor.execute_command(command)

    @contextmanager
    def acquire_executor(
        self, wait_until_idle: bool = False, admit_pending: bool = False
    ) -> Iterator[Executor]:
        """Admit the earlier calls, and yield the executor between two steps. Reentrant.

        Ranks that share a replica must all make this call.

        Args:
            wait_until_idle: First wait until no request can run. Meanwhile new calls are not
                admitted, or steady traffic would make the wait endless.
            admit_pending: Admit the pending calls even if another thread waits until idle.
        """
        if self._executor_lock.is_held_by_current_thread:
            yield self._get_executor()
            return
        self._builder_threads.join_threads()
        with ExitStack() as admission_blocks:
            while True:
                with self.acquire_executor_locally() as executor:
                    while not self._run_iteration(
                        executor, has_command=True, admit_pending=admit_pending
                    ):
                        pass
                    if not (wait_until_idle and executor.get_status().is_runnable):
                        admission_blocks.close()
                        yield executor
                        return
                    admission_blocks.enter_context(self._block_admission())
                with self._state_lock:
                    self._status_changed.wait_for(
                        lambda: self.is_closed or not self.status.is_runnable
                    )

    @contextmanager
    def acquire_executor_locally(self, timeout_seconds: float = -1) -> Iterator[Executor]:
        """Yield the executor between two steps, without admission and without other ranks."""
        with self._executor_lock.acquire(timeout_seconds):
            executor = self._get_executor()
            try:
                yield executor
            finally:
                self._deliver_outputs(executor)

    def check_health(self, timeout_seconds: float = -1) -> None:
        """Raise if a rank is dead or stuck, or if a weight update has timed out."""
        with self.acquire_executor_locally(timeout_seconds) as executor:
            if self.update_tracker.is_update_expired:
                # The monitor threads of the other ranks reach the same deadline, and join this.
                self._run_iteration(executor, has_command=False)
            executor.execute_command(commands.CheckHealth())

    @contextmanager
    def claim_stepping(self, handle: RequestHandle) -> Iterator[Callable[[], bool]]:
        """Make a blocking caller the stepper, unless there is one already.

        The caller would otherwise only wait, and another thread would need GPU memory for its own
        cuBLAS workspace. The yielded function runs one step. After it has returned False once,
        the caller is no longer the stepper.
        """
        with self._state_lock:
            is_stepper = not self._has_stepper
            self._has_stepper = True

        def release_stepping() -> None:
            nonlocal is_stepper
            with self._state_lock:
                if is_stepper:
                    self._has_stepper = False
                is_stepper = False
                self._start_threads()

        def try_step() -> bool:
            nonlocal is_stepper
            if is_stepper and self.unfinished_count > handle.unfinished_count:
                # A KeyboardInterrupt inside a step would fail the other callers' requests.
                release_stepping()
            is_stepper = is_stepper and self._step_or_stop()
            return is_stepper

        try:
            yield try_step
        finally:
            release_stepping()

    def close(self) -> None:
        """Fail all calls and close the executor. A signal handler may call this."""
        with self._state_lock:
            executor = self.executor
            self.executor = None
            self._fail_all_calls(RuntimeError(SHUTDOWN_MESSAGE))
        if executor is not None:
            executor.interrupt()
            self._executor_lock.run_exclusively(executor.close)

    def _check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError(SHUTDOWN_MESSAGE)

    def _get_executor(self) -> Executor:
        executor = self.executor
        if executor is None:
            raise RuntimeError(SHUTDOWN_MESSAGE)
        return executor

    @contextmanager
    def _block_admission(self) -> Iterator[None]:
        with self._state_lock:
            self._idle_waiter_count += 1
        try:
            yield
        finally:
            with self._state_lock:
                self._idle_waiter_count -= 1
                self._start_threads()

    def _has_work(self) -> bool:
        """Call with `_state_lock` held."""
        if self.is_closed:
            return False
        can_admit = self._calls.pending_call_count > 0 and self._idle_waiter_count == 0
        # On a shared replica, a cancellation waits for an iteration that all ranks run.
        can_abort = not self.is_shared and self._calls.has_admitted_cancellation
        return self.status.is_runnable or can_admit or can_abort

    def _start_threads(self) -> None:
        """Start a stepper or a monitor if one is needed. Call with `_state_lock` held."""
        if self._has_stepper or self.is_closed:
            return
        has_blocked_requests = self.has_workers and self.unfinished_count > 0
        if self._has_work():
            self._has_stepper = True
            threading.Thread(target=self._run_stepper, name="rollout-stepper", daemon=True).start()
        elif (has_blocked_requests or self.status.is_update_open) and not self._has_monitor:
            self._has_monitor = True
            threading.Thread(target=self._run_monitor, name="rollout-monitor", daemon=True).start()

    def _run_monitor(self) -> None:
        """Check the health once. That fails the affected calls, and starts the next monitor."""
        time.sleep(min(MONITOR_INTERVAL_SECONDS, self.update_tracker.remaining_seconds))
        self._has_monitor = False
        with suppress(RuntimeError):
            self.check_health()

    def _run_stepper(self) -> None:
        # The interpreter must not exit in the middle of a step. `unregister` removes all equal
        # callbacks, so each thread registers a distinct object.
        exit_callback = partial(self.close)
        atexit.register(exit_callback)
        while self._step_or_stop():
            pass
        atexit.unregister(exit_callback)

    def _step_or_stop(self) -> bool:
        """Run one iteration and return True, or stop being the stepper if there is no work."""
        with self._executor_lock.acquire():
            with self._state_lock:
                executor = self.executor
                if executor is None or not self._has_work():
                    self._has_stepper = False
                    self._start_threads()
                    return False
            with suppress(Exception):  # Every call has received the error.
                self._run_iteration(executor, has_command=False)
            self._deliver_outputs(executor)
        return True

    def _run_iteration(
        self, executor: Executor, has_command: bool, admit_pending: bool = False
    ) -> bool:
        """Process the pending work. Return True if all ranks have a command, and otherwise step.

        An exception fails all calls. This method and those below need `_executor_lock`.
        """
        try:
            local_work = self._collect_pending_work(has_command, admit_pending)
            work = executor.synchronize_pending_work(local_work)
            if work.is_update_expired:
                self._abort_expired_update(executor)
            if work.call_count:
                self._admit_calls(executor, work.call_count)
            if work.cancelled_request_ids:
                executor.execute_command(commands.Abort(work.cancelled_request_ids))
            if not work.has_command and executor.get_status().is_runnable:
                executor.step()
            return work.has_command
        except Exception as error:
            self._reset_after_error(executor, error)
            raise
        except BaseException:
            self._reset_after_error(executor, RuntimeError("a step was interrupted"))
            raise

    def _collect_pending_work(self, has_command: bool, admit_pending: bool) -> PendingWork:
        with self._state_lock:
            can_admit = admit_pending or self._idle_waiter_count == 0
            return PendingWork(
                call_count=self._calls.pending_call_count if can_admit else 0,
                cancelled_request_ids=self._calls.pop_cancelled_request_ids(),
                has_command=has_command,
                is_update_expired=self.update_tracker.is_update_expired,
            )

    def _admit_calls(self, executor: Executor, call_count: int) -> None:
        """Submit the samples of the first `call_count` pending calls to the executor."""
        with self._state_lock:
            self._check_open()  # `close` empties the queue.
            handles = self._calls.get_pending_calls(call_count)
        blocked_reason = executor.get_status().blocked_reason
        for handle in handles:
            if blocked_reason and not handle.waits_while_blocked and handle.rejection is None:
                handle.rejection = RuntimeError(blocked_reason)
        submissions = executor.gather_submissions(
            [handle.rejection or handle.samples for handle in handles]
        )
        samples: list[Sample] = []
        for handle, submission in zip(handles, submissions, strict=True):
            if isinstance(submission, Exception):
                self._fail_call(handle, submission)
            else:
                samples += submission
        try:
            if any(handle.error is None for handle in handles):
                executor.submit_samples(samples)
        except RuntimeError as error:
            # Released memory, for example, concerns these calls and not this thread's command.
            for handle in handles:
                self._fail_call(handle, error)
        with self._state_lock:
            self._check_open()
            self._refresh_status(executor)
            self._calls.mark_admitted(len(handles))

    def _abort_expired_update(self, executor: Executor) -> None:
        """Discard an update whose sender has disappeared, and fail the calls that waited for it."""
        reason = (
            "a weight update was aborted, because it was incomplete and received no call for "
            f"watchdog_timeout={self.update_tracker.timeout_seconds:g} s"
        )
        executor.execute_command(commands.Abort(None))
        executor.execute_command(commands.AbortUpdate(reason))
        with self._state_lock:
            self._refresh_status(executor)
            # Pending calls stay queued: the ranks of a shared replica may have different ones.
            self._calls.fail_admitted_calls(reason)

    def _deliver_outputs(self, executor: Executor) -> None:
        """Publish the executor's status, and pass its outputs to their calls."""
        try:
            samples = executor.pop_outputs()
        except Exception as error:
            self._reset_after_error(executor, error)
            samples = []
        with self._state_lock:
            self._refresh_status(executor)
            samples_by_handle = self._calls.route_samples(samples)
            self._status_changed.notify_all()
            self._start_threads()
        for sample in chain.from_iterable(samples_by_handle.values()):
            if sample.finish_reason is not None:
                self.totals.add_sample(sample)
        self.update_tracker.log_repeated_update(self.status)
        for handle, handle_samples in samples_by_handle.items():
            handle.put_samples(handle_samples)

    def _refresh_status(self, executor: Executor) -> None:
        status = executor.get_status()
        self.update_tracker.record_status(status)
        self.status = status

    def _reset_after_error(self, executor: Executor, error: Exception) -> None:
        with suppress(Exception):
            executor.execute_command(commands.Reset())
        with self._state_lock:
            self._refresh_status(executor)
            self._fail_all_calls(error)

    def _fail_all_calls(self, error: Exception) -> None:
        """Call with `_state_lock` held."""
        self._calls.fail_all_calls(error)
        self._status_changed.notify_all()

    def _fail_call(self, handle: RequestHandle, error: Exception) -> None:
        with self._state_lock:
            self._calls.fail_call(handle, error)
