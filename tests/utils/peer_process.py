"""A process that runs a test's functions, and inherits no authentication key or descriptor."""

import os
import pickle
import subprocess
import sys
import traceback
from types import SimpleNamespace

from tests.utils.processes import ROOT


class PeerProcess:
    """Calls module-level functions in another process.

    Each function's first argument is a namespace that persists between calls.
    """

    def __init__(self, **variables):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables,
        )

    def start_call(self, function, *arguments, **keywords):
        pickle.dump((function, arguments, keywords), self._process.stdin)
        self._process.stdin.flush()

    def get_result(self):
        """Wait for the oldest call. If it raised, raise `RuntimeError` with its traceback."""
        traceback_text, result = pickle.load(self._process.stdout)
        if traceback_text is not None:
            raise RuntimeError(traceback_text)
        return result

    def call_function(self, function, *arguments, **keywords):
        self.start_call(function, *arguments, **keywords)
        return self.get_result()

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()


def serve_calls():
    result_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keep what libraries print out of the pipe.
    state = SimpleNamespace()
    while sys.stdin.buffer.peek(1):
        function, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            reply = (None, function(state, *arguments, **keywords))
        except Exception:
            reply = (traceback.format_exc(), None)
        pickle.dump(reply, result_pipe)
        result_pipe.flush()


if __name__ == "__main__":
    serve_calls()
