"""The messages of the compiler process. A connection carries one job and then its result."""

import socket

from msgspec import Struct

from rollout.engine.grammar import CompiledGrammar, GrammarSource

MAX_COMPILE_SECONDS = 3  # Of CPU time.


class CompileJob(Struct, frozen=True, kw_only=True):
    source: GrammarSource
    stop_token_ids: tuple[int, ...]
    skip_special_tokens: bool


CompileResult = CompiledGrammar | str  # A string says why the grammar is invalid.


def send_message(connection: socket.socket, data: bytes) -> None:
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


def receive_message(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read()
