"""A worker process's entry point.

It is run by path and imports the package late, so that it monitors its parent process during the
seconds that the imports take.
"""

import gc
import os
import shutil
import signal
import sys
import threading
import time

PARENT_POLL_SECONDS = 0.2


def exit_when_parent_dies(parent_pid: int, socket_directory: str) -> None:
    """Poll the parent's process id, then clean up and kill this process.

    A pipe to the parent would stay open in the parent's forks, and PR_SET_PDEATHSIG fires when the
    thread that started this process exits.
    """
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    shutil.rmtree(socket_directory, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # Also kills any compiler that this worker started.


def main(parent_pid: str, socket_directory: str) -> None:
    # A stopped worker receives SIGHUP when its parent dies, and must still clean up.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    threading.Thread(
        target=exit_when_parent_dies, args=(int(parent_pid), socket_directory), daemon=True
    ).start()
    encoded_arguments = sys.stdin.buffer.read()
    # The imports create long-lived objects, which every full collection would traverse again.
    gc.disable()
    from rollout.executor.worker import run_worker

    gc.freeze()
    gc.enable()
    run_worker(encoded_arguments, socket_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
