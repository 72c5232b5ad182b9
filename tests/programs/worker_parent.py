"""Starts two workers, stops one during a rollout, and waits to be killed.

It has no `__main__` guard, since workers must not need one.
"""

import json
import os
import signal
import sys
import threading

from rollout import Engine
from tests.utils.models import SMALL_ENGINE_OPTIONS
from tests.utils.stepping import get_executor

engine = Engine(sys.argv[1], **SMALL_ENGINE_OPTIONS, tp_size=2)


def stop_worker_and_print_resources():
    os.kill(engine.worker_pids[1], signal.SIGSTOP)
    socket_directory = get_executor(engine).worker_pool.socket_directory
    print(json.dumps([engine.worker_pids, socket_directory]), flush=True)


threading.Timer(0.3, stop_worker_and_print_resources).start()
engine.rollout([1], n=4096, max_new_tokens=400, ignore_eos=True)
