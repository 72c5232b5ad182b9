"""The compiler process. It forks for each job, so a job cannot delay or crash another."""

import os
import signal
import socket
import sys
import traceback

import msgspec

from rollout.engine.sampling.vocabulary import Vocabulary
from rollout.grammars.compilation import VocabularyCompiler
from rollout.grammars.protocol import (
    MAX_COMPILE_SECONDS,
    CompileJob,
    CompileResult,
    receive_message,
    send_message,
)

PARENT_POLL_SECONDS = 1.0


def main(parent_pid: int, listener: socket.socket) -> None:
    """Read the vocabulary from standard input, and serve `listener` until the parent exits."""
    vocabulary = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Vocabulary)
    compilers = {
        skip_special_tokens: VocabularyCompiler(vocabulary.get_token_bytes(skip_special_tokens))
        for skip_special_tokens in (False, True)
    }
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the forks.
    listener.settimeout(PARENT_POLL_SECONDS)
    while os.getppid() == parent_pid:
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            continue
        with connection:
            if os.fork() == 0:
                try:
                    _run_job(connection, compilers)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)


def _run_job(connection: socket.socket, compilers: dict[bool, VocabularyCompiler]) -> None:
    # The default action of SIGPROF ends the process, even inside native code.
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
    job = msgspec.msgpack.decode(receive_message(connection), type=CompileJob)
    result: CompileResult
    try:
        result = compilers[job.skip_special_tokens].compile_grammar(job)
    except ValueError as error:
        result = str(error)
    signal.setitimer(signal.ITIMER_PROF, 0)
    send_message(connection, msgspec.msgpack.encode(result))


if __name__ == "__main__":
    main(int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
