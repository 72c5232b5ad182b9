"""Opens the listening socket and runs uvicorn on it."""

import asyncio
import gc
import resource
import socket
from contextlib import suppress

import uvicorn

from rollout import Engine, RankError
from rollout.server.access_control import is_loopback
from rollout.server.app import create_app
from rollout.server.config import ServerConfig

LISTEN_BACKLOG = 16384  # a trainer opens one connection per sample, all at once
MAX_OPEN_FILE_COUNT = 65536
# Longer than the clients' own timeouts, so that they never reuse a connection that is closing.
KEEP_ALIVE_SECONDS = 600
GRACEFUL_SHUTDOWN_SECONDS = 5
SHUTDOWN_ABORT_INTERVAL_SECONDS = 0.1


def open_listening_socket(config: ServerConfig, port: int) -> socket.socket:
    """Bind to `config.host`. Call this before loading the model, so a bad address fails early."""
    if not 0 <= port <= 65535:
        raise ValueError(f"--port must be between 0 and 65535, got {port}")
    try:
        family, *_, address = socket.getaddrinfo(config.host, port, type=socket.SOCK_STREAM)[0]
        is_restricted = config.api_key is not None or bool(config.allowed_clients)
        if not is_restricted and not is_loopback(str(address[0])):
            raise ValueError(
                f"--host {config.host} is not loopback, so it needs --api-key, "
                "ROLLOUT_API_KEY or --allow-client"
            )
        listening_socket = socket.create_server(address, family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        raise OSError(f"cannot listen on {config.host} port {port}: {error.strerror}") from None
    # Accepted connections inherit this option.
    listening_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listening_socket


def raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 is fewer than the connections of one batch."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(hard_limit, MAX_OPEN_FILE_COUNT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def run_server(engine: Engine, config: ServerConfig, listening_socket: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM, which uvicorn raises again after its shutdown.

    This changes process-wide settings, so the process should run nothing else.
    """
    raise_open_file_limit()
    server = HttpServer(engine, config)
    # Results consist of many small objects and trigger frequent garbage collections, each of which
    # would otherwise traverse all of torch's objects.
    gc.freeze()
    host, port = listening_socket.getsockname()[:2]
    url_host = f"[{host}]" if ":" in host else host
    print(f"Serving {config.served_model_name} at http://{url_host}:{port}", flush=True)
    server.run([listening_socket])


class HttpServer(uvicorn.Server):
    """A uvicorn server that aborts the engine's requests when it shuts down."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        uvicorn_config = uvicorn.Config(
            create_app(engine, config),
            backlog=LISTEN_BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACEFUL_SHUTDOWN_SECONDS,
            lifespan="off",
            ws="none",
            proxy_headers=False,  # access control relies on the connection's real peer address
            server_header=False,
            access_log=False,
            log_level="warning",
        )
        super().__init__(uvicorn_config)
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Abort requests until the last connection closes, so clients get their partial results."""
        shutdown_task = asyncio.create_task(super().shutdown(sockets))
        with suppress(RankError):
            while not shutdown_task.done():
                await asyncio.to_thread(self._engine.abort_request, abort_all=True)
                await asyncio.wait([shutdown_task], timeout=SHUTDOWN_ABORT_INTERVAL_SECONDS)
        await shutdown_task
