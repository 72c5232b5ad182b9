"""Access to an engine's internals, control of its steps, and an event loop in another thread."""

import asyncio
import math
import threading
import time
from contextlib import contextmanager

from tests.utils.processes import wait_until

TIMEOUT_SECONDS = 60


def get_engine_loop(engine):
    return engine._engine_loop


def get_executor(engine):
    """Return the engine's executor, or None after shutdown."""
    return get_engine_loop(engine).executor


def get_core(engine):
    """Return the `EngineCore` of an engine that runs in this process."""
    return get_executor(engine).core


def get_config(engine):
    return engine._monitor._config


def get_model_info(engine):
    return engine._model_info


class StepLimiter:
    """Replaces the core's `step`, so that the engine runs only the steps that a test allows."""

    def __init__(self, engine):
        self._engine_loop = get_engine_loop(engine)
        self._remaining_step_count = 0
        core = get_core(engine)
        self._original_step = core.step
        core.step = self._step_if_allowed

    def allow(self, step_count):
        """Wait until `step_count` steps have run, or no request is left to run."""
        self._remaining_step_count = step_count
        assert wait_until(self._is_stopped, TIMEOUT_SECONDS)
        self._remaining_step_count = 0

    def release(self):
        """Remove the limit."""
        self._remaining_step_count = math.inf

    def _is_stopped(self):
        return self._remaining_step_count <= 0 or not self._engine_loop.status.is_runnable

    def _step_if_allowed(self):
        if self._remaining_step_count <= 0:
            time.sleep(0.001)
            return
        self._original_step()
        self._remaining_step_count -= 1


@contextmanager
def start_async_client():
    """Yield a function that starts `async_generate` in another thread and returns its future."""
    event_loop = asyncio.new_event_loop()
    thread = threading.Thread(target=event_loop.run_forever, daemon=True)
    thread.start()

    def submit_request(engine, prompt, rid=None, output_options=None, **sampling):
        coroutine = engine.async_generate(
            input_ids=prompt,
            sampling_params={"ignore_eos": True, "max_new_tokens": 12} | sampling,
            return_logprob=True,
            rid=rid,
            **(output_options or {}),
        )
        future = asyncio.run_coroutine_threadsafe(coroutine, event_loop)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), event_loop).result()
        engine_loop = get_engine_loop(engine)
        if not engine_loop.is_closed and not engine_loop.is_shared:
            with engine_loop.acquire_executor(admit_pending=True):
                pass  # The request is admitted on entry.
        return future

    try:
        yield submit_request
    finally:
        asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), event_loop).result()
        event_loop.call_soon_threadsafe(event_loop.stop)
        thread.join()
        event_loop.close()


async def _cancel_other_tasks():
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def assert_no_page_is_lost(engine):
    with get_engine_loop(engine).acquire_executor():
        get_core(engine).check_invariants()
