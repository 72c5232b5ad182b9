"""Compiles and caches the grammars of requests.

A compilation can take unbounded time, or crash in native code, and Python code in this process
would compete with the engine's steps for the GIL. It therefore runs in a separate process, which
starts when the first grammar is used.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rollout.engine.grammar import CompiledGrammar
from rollout.engine.sampling.vocabulary import Vocabulary, read_vocabulary
from rollout.grammars.protocol import (
    MAX_COMPILE_SECONDS,
    CompileJob,
    CompileResult,
    receive_message,
    send_message,
)
from rollout.single_flight_cache import SingleFlightCache

MAX_CACHED_GRAMMARS = 1024
MAX_CONCURRENT_JOBS = 8


class GrammarCompiler:
    """Thread-safe. Calls with equal jobs share one compilation."""

    def __init__(self, tokenizer: Any, vocab_limit: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_limit = vocab_limit
        self._cache: SingleFlightCache[CompileResult] = SingleFlightCache(MAX_CACHED_GRAMMARS)
        self._process: CompilerProcess | None = None
        self._process_lock = threading.Lock()
        self._job_semaphore = threading.Semaphore(MAX_CONCURRENT_JOBS)

    def compile_grammar(self, job: CompileJob) -> CompiledGrammar:
        """Raise ValueError if the grammar is invalid or too complex."""
        result = self._cache.get_or_compute(job, partial(self._run_job, job))
        if isinstance(result, str):
            raise ValueError(f"cannot compile `{job.source.kind}`: {result}")
        return result

    def close(self) -> None:
        process = self._process
        if process is not None:
            process.close()

    def _run_job(self, job: CompileJob) -> CompileResult:
        with self._job_semaphore:
            return self._get_process().run_job(job)

    def _get_process(self) -> "CompilerProcess":
        with self._process_lock:
            if self._process is None or not self._process.is_running:
                self._process = CompilerProcess(read_vocabulary(self._tokenizer, self._vocab_limit))
            return self._process


class CompilerProcess:
    """Runs `compiler_main`, which listens on a Unix socket that only this user can reach."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        socket_directory = tempfile.mkdtemp(prefix="rollout-")
        self._socket_path = os.path.join(socket_directory, "socket")
        with (
            socket.socket(socket.AF_UNIX) as listener,
            tempfile.TemporaryFile() as vocabulary_file,
        ):
            listener.bind(self._socket_path)
            listener.listen()
            vocabulary_file.write(msgspec.msgpack.encode(vocabulary))
            vocabulary_file.seek(0)
            arguments = [str(os.getpid()), str(listener.fileno())]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rollout.grammars.compiler_main", *arguments],
                stdin=vocabulary_file,
                pass_fds=[listener.fileno()],
                env=_make_environment(),
                process_group=0,  # The terminal's Ctrl-C does not reach a separate process group.
            )
        self.close = weakref.finalize(
            self, _stop_process, os.getpid(), self._process, socket_directory
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def run_job(self, job: CompileJob) -> CompileResult:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(None)
                connection.connect(self._socket_path)
                send_message(connection, msgspec.msgpack.encode(job))
                reply = receive_message(connection)
        except OSError as error:
            raise RuntimeError(f"the grammar compiler's process has exited: {error}") from error
        if not reply:
            return (
                "it is too complex: the compiler ran out of stack, memory or its "
                f"{MAX_COMPILE_SECONDS} s of CPU time"
            )
        result: CompileResult = msgspec.msgpack.decode(reply, type=CompileResult)
        return result


def _make_environment() -> dict[str, str]:
    # The parent may have imported the package from a working directory that it has since left.
    import_paths = [os.path.abspath(path) for path in [*sys.path, str(Path(__file__).parents[2])]]
    return dict(os.environ) | {
        "PYTHONPATH": os.pathsep.join(import_paths),
        # The process forks, so it must have no threads and no CUDA context.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


def _stop_process(parent_pid: int, process: subprocess.Popen[bytes], socket_directory: str) -> None:
    if os.getpid() != parent_pid:  # A fork of the parent is exiting.
        return
    process.kill()
    process.wait()
    shutil.rmtree(socket_directory, ignore_errors=True)
