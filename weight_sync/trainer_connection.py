"""A communicator shared with a trainer, on which no call waits longer than a timeout."""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Generic, Protocol, TypeVar

import torch.distributed as dist

from rollout.weight_sync.process_groups import LOOPBACK_ADDRESS

TIMEOUT_MARGIN_SECONDS = 2.0  # Lets torch's own timeout expire first.
ABORT_TIMEOUT_SECONDS = 2.0
CONNECT_RETRY_SECONDS = 0.05

Result = TypeVar("Result")


class Abortable(Protocol):
    def abort(self) -> None: ...


Communicator = TypeVar("Communicator", bound=Abortable)


class TrainerConnection(Generic[Communicator]):
    """A call that fails or times out raises RuntimeError, and destroys the connection.

    Args:
        create_communicator: Called with the trainer's store, and the address for gloo to listen on.
        description: The start of the error messages.
    """

    def __init__(
        self,
        create_communicator: Callable[[dist.Store, str | None], Communicator],
        *,
        address: str,
        port: int,
        world_size: int,
        timeout_seconds: float,
        description: str,
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._description = description
        self._communicator: Communicator | None = None

        def join_trainer() -> Communicator:
            trainer_ip = _wait_for_listener(address, port, timeout_seconds)
            timeout = timedelta(seconds=timeout_seconds)
            store = dist.TCPStore(address, port, world_size, timeout=timeout)
            listen_address = LOOPBACK_ADDRESS if trainer_ip.startswith("127.") else None
            return create_communicator(store, listen_address)

        action = f"joining the trainer at {address}:{port}"
        self._communicator = self._run_or_destroy(join_trainer, action)

    @property
    def is_destroyed(self) -> bool:
        return self._communicator is None

    def run_receive(self, receive: Callable[[Communicator], None]) -> None:
        """Call `receive` on another thread, which does not use the caller's CUDA stream."""
        communicator = self._communicator
        assert communicator is not None
        self._run_or_destroy(lambda: receive(communicator), "receiving from the trainer")

    def destroy(self) -> None:
        """Leave without waiting for the trainer. Repeated calls do nothing."""
        communicator = self._communicator
        self._communicator = None
        if communicator is not None:
            with suppress(TimeoutError):
                _run_with_timeout(communicator.abort, ABORT_TIMEOUT_SECONDS)

    def _run_or_destroy(self, function: Callable[[], Result], action: str) -> Result:
        try:
            return _run_with_timeout(function, self._timeout_seconds + TIMEOUT_MARGIN_SECONDS)
        except (RuntimeError, OSError) as error:
            self.destroy()
            reason = str(error) or "timed out"
            if "Duplicate GPU" in reason:
                reason = (
                    "NCCL cannot connect two ranks on one GPU: "
                    "use update_weights_from_tensor, or backend='gloo'"
                )
            elif "NCCL" in reason:
                reason += (
                    "\nThe trainer and the engine need the same NCCL version and the same "
                    "NCCL_CUMEM_ENABLE, which slime, AReaL and SkyRL set to 0"
                )
            raise RuntimeError(
                f"{self._description}: {action} failed "
                f"(timeout {self._timeout_seconds:g} s): {reason}"
            ) from None


def _run_with_timeout(function: Callable[[], Result], timeout_seconds: float) -> Result:
    """Run `function` in a thread: torch's timeouts miss an unresponsive store and NCCL's setup."""
    future: Future[Result] = Future()

    def complete_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=complete_future, name="weight-broadcast", daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    return future.result(timeout=0)


def _wait_for_listener(address: str, port: int, timeout_seconds: float) -> str:
    """Return the listener's IP address. `TCPStore` itself would retry long past its timeout."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            with socket.create_connection((address, port), timeout_seconds) as connection:
                return connection.getpeername()[0]
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(CONNECT_RETRY_SECONDS)
