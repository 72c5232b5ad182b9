"""Compares a workload's time as one /generate request per sample and as one Python call."""

import argparse
import asyncio
import gc
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
import uvloop

from benchmarks.engines import BenchmarkModel, make_engine_options, start_engine
from benchmarks.throughput import EngineClient, measure_best_seconds
from benchmarks.workloads import FORCED_WORKLOADS, SHAPE_DIRECTORY, TokenIds
from rollout.cli.flags import format_flag, parse_json_object, parse_positive_int
from rollout.server.http_server import raise_open_file_limit

REQUEST_HEADER_FORMAT = (
    b"POST %s HTTP/1.1\r\n"
    b"Host: 127.0.0.1\r\n"
    b"Content-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n"
)

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class GenerateResponse(msgspec.Struct):
    output_ids: TokenIds


class HttpClient:
    """Reuses its connections, as a trainer does.

    It uses raw streams, because the overhead of an HTTP library would count as the server's.
    """

    def __init__(self, port: int, runner: asyncio.Runner) -> None:
        self._port = port
        self._runner = runner
        self._idle_connections: list[Connection] = []

    def __call__(
        self, prompts: list[TokenIds], max_new_tokens: list[int], ignore_eos: bool
    ) -> list[TokenIds]:
        async def generate_sample(prompt: TokenIds, token_limit: int) -> TokenIds:
            params = {"temperature": 1.0, "max_new_tokens": token_limit, "ignore_eos": ignore_eos}
            body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
            response_body = await self._post_json(b"/generate", body)
            return msgspec.json.decode(response_body, type=GenerateResponse).output_ids

        async def generate_batch() -> list[TokenIds]:
            return await asyncio.gather(*map(generate_sample, prompts, max_new_tokens))

        return self._runner.run(generate_batch())

    def post_concurrently(self, path: bytes, bodies: list[dict[str, Any]]) -> None:
        async def post_bodies() -> None:
            await asyncio.gather(*(self._post_json(path, body) for body in bodies))

        self._runner.run(post_bodies())

    def flush_cache(self) -> None:
        self._runner.run(self._post_json(b"/flush_cache", {}))

    def close(self) -> None:
        for _, writer in self._idle_connections:
            writer.close()

    async def _post_json(self, path: bytes, body: dict[str, Any]) -> bytes:
        if self._idle_connections:
            reader, writer = self._idle_connections.pop()
        else:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        request_body = msgspec.json.encode(body)
        writer.write(REQUEST_HEADER_FORMAT % (path, len(request_body)) + request_body)
        response_headers = await reader.readuntil(b"\r\n\r\n")
        content_length = int(re.findall(rb"content-length: (\d+)", response_headers)[0])
        response_body = await reader.readexactly(content_length)
        self._idle_connections.append((reader, writer))
        if not response_headers.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"POST {path.decode()} failed: {response_body.decode()}")
        return response_body


@contextmanager
def start_server(model: BenchmarkModel, overrides: dict[str, Any]) -> Iterator[HttpClient]:
    """Run `rollout serve` in a child process, and yield a client for it."""
    command = [sys.executable, "-m", "rollout", "serve", "--model-path", model.path]
    command += ["--port", "0", "--api-key", ""]
    command += _format_engine_flags(make_engine_options(model) | overrides)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = _read_port(server)
            with (
                asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
                closing(HttpClient(port, runner)) as client,
            ):
                yield client
        finally:
            server.terminate()


def _format_engine_flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        if value is None or value is False:
            continue
        flags.append(format_flag(name))
        if value is not True:
            flags.append(value if isinstance(value, str) else json.dumps(value))
    return flags


def _read_port(server: subprocess.Popen[str]) -> int:
    """Wait for the line in which the server prints its address."""
    assert server.stdout is not None
    for line in server.stdout:
        if line.startswith("Serving "):
            return int(line.rpartition(":")[2])
    raise RuntimeError("the server exited before it printed its address")


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.through_http", description=__doc__)
    parser.add_argument(
        "name",
        nargs="?",
        default="short-1.5b",
        choices=FORCED_WORKLOADS,
        help="the workload (default: short-1.5b)",
    )
    parser.add_argument(
        "--shape",
        type=Path,
        metavar="DIRECTORY",
        help="a directory whose config.json replaces the workload's model",
    )
    parser.add_argument(
        "--repeats",
        type=parse_positive_int,
        default=2,
        help="the number of runs, of which the fastest counts (default: 2)",
    )
    parser.add_argument(
        "--engine",
        type=parse_json_object,
        default={},
        metavar="JSON",
        help="additional engine options for both measurements",
    )
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> float:
    """Return the time over HTTP divided by the time of the Python call."""
    arguments = _parse_arguments(argv)
    workload = FORCED_WORKLOADS[arguments.name]
    model = BenchmarkModel(
        str(arguments.shape or SHAPE_DIRECTORY / workload.shape), random_weights=True
    )

    with start_engine(model, arguments.engine) as engine:
        python_client = EngineClient(engine=engine, interface="generate", sampling={})
        python_seconds = measure_best_seconds(
            "Python", workload, python_client, engine, arguments.repeats
        )
    gc.collect()
    torch.cuda.empty_cache()
    raise_open_file_limit()
    with start_server(model, arguments.engine) as http_client:
        http_seconds = measure_best_seconds(
            "HTTP", workload, http_client, http_client, arguments.repeats
        )
    ratio = http_seconds / python_seconds
    print(f"{arguments.name} takes {ratio:.3f} times as long over HTTP.")
    return ratio


if __name__ == "__main__":
    main()
