"""Functions that run inside verl's worker actors, through `worker.__ray_call__`."""

import asyncio
import threading
from typing import Any

from verl.workers.rollout.replica import RolloutMode

from rollout.trainers.verl import VERL
from rollout.trainers.verl.adapter import EngineAdapter


def connect_worker(worker: Any, server: Any, mode: RolloutMode) -> None:
    """Connect the worker's adapter to `server`, and start the event loop that runs its methods."""
    if mode is RolloutMode.HYBRID:
        trainer = _find_trainer(worker)
        adapter = trainer.rollout
    else:
        trainer = None
        adapter = VERL.resolve_name("server_adapter", worker)
    event_loop = asyncio.new_event_loop()
    threading.Thread(target=event_loop.run_forever, name="rollout-verl", daemon=True).start()
    worker.rollout_engine_adapter = adapter
    worker.rollout_engine_event_loop = event_loop
    call_adapter(worker, "connect_server", server, mode, trainer)


def call_adapter(worker: Any, method_name: str, *arguments: Any) -> None:
    """Run a method of the worker's adapter on the adapter's thread, and wait for it.

    Ray runs this function on a fiber, which has a small stack and no event loop.
    """
    method = getattr(worker.rollout_engine_adapter, method_name)

    async def run_method() -> None:
        method(*arguments)

    asyncio.run_coroutine_threadsafe(run_method(), worker.rollout_engine_event_loop).result()


def _find_trainer(worker: Any) -> Any:
    """A hybrid worker has one object per role, such as the critic. Return the adapter's."""
    roles = VERL.resolve_name("worker_dict", worker).values()
    return next(role for role in roles if isinstance(vars(role).get("rollout"), EngineAdapter))
