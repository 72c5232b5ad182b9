"""Authentication of clients, and protection against requests from web pages."""

import asyncio
import hmac
import ipaddress
import os
import socket
from collections.abc import Set
from functools import lru_cache

from starlette.types import ASGIApp, Receive, Scope, Send

from rollout.server.config import ServerConfig
from rollout.server.errors import HttpError, make_error_response
from rollout.server.health_routes import HEALTH_PATHS
from rollout.server.peer_uid import find_peer_uid

STATE_CHANGING_GET_PATHS = ("/flush_cache",)

RawHeaders = dict[bytes, bytes]


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class AccessControlMiddleware:
    """Rejects unauthorized requests before their bodies are read.

    A client in `config.allowed_clients` may call every route. For other clients, with an API key,
    every route but the health checks requires it. Without one, they must connect from loopback, and
    only the server's own user may call a route that is not in `public_paths`.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig, public_paths: Set[str]) -> None:
        self._app = app
        self._config = config
        self._public_paths = public_paths
        self._server_uid = os.geteuid()
        self._server_names = {"localhost", config.host.lower(), socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._check_access(scope)
        except HttpError as error:
            await make_error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _check_access(self, scope: Scope) -> None:
        path = scope["path"]
        headers = dict(scope["headers"])
        if self._is_allowed_client(scope) and not self._has_api_key(headers):
            self._check_allowed_client_host_header(headers)
        elif self._config.api_key is not None:
            if path not in HEALTH_PATHS and not self._has_api_key(headers):
                raise HttpError(
                    401, "the API key is missing or wrong: send `Authorization: Bearer KEY`"
                )
        elif path not in HEALTH_PATHS or not self._config.allowed_clients:
            self._check_loopback_client(scope)
            self._check_host_header(headers)
            if path not in self._public_paths:
                await self._check_peer_uid(scope)
        _check_not_from_web_page(scope["method"], path, headers)

    def _is_allowed_client(self, scope: Scope) -> bool:
        if not self._config.allowed_clients or not scope["client"]:
            return False
        address = ipaddress.ip_address(scope["client"][0])
        return any(address in network for network in self._config.allowed_clients)

    def _has_api_key(self, headers: RawHeaders) -> bool:
        api_key = self._config.api_key
        if api_key is None:
            return False
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token, api_key.encode())

    def _check_loopback_client(self, scope: Scope) -> None:
        """Without `allowed_clients` or an API key, the server listens only on loopback."""
        client_host = scope["client"][0] if scope["client"] else "unknown"
        if self._config.allowed_clients and not is_loopback(client_host):
            raise HttpError(403, f"the client address {client_host} is not in --allow-client")

    def _check_allowed_client_host_header(self, headers: RawHeaders) -> None:
        """Prevent DNS rebinding, which needs a domain name that a web page's owner controls."""
        host = _parse_host_header(headers)
        if host not in self._server_names and not _is_ip_address(host):
            raise HttpError(
                403,
                "without an API key, the Host header must be an IP address, the value of --host "
                "or the server's hostname",
            )

    def _check_host_header(self, headers: RawHeaders) -> None:
        """Prevent DNS rebinding, by which a web page's requests to loopback become same-origin."""
        host = _parse_host_header(headers)
        if not is_loopback(host) and host != self._config.host.lower():
            raise HttpError(
                403, "without an API key, the Host header must be localhost or a loopback address"
            )

    async def _check_peer_uid(self, scope: Scope) -> None:
        client_uid = None
        if scope["client"] and scope["server"]:
            client_uid = await asyncio.to_thread(find_peer_uid, scope["client"], scope["server"])
        if client_uid != self._server_uid:
            raise HttpError(
                403,
                f"without an API key, only the server's user (uid {self._server_uid}) may call "
                f"{scope['path']}, but the client's uid is "
                f"{'unknown' if client_uid is None else client_uid}: "
                "start the server with ROLLOUT_API_KEY, and send that key",
            )


def _parse_host_header(headers: RawHeaders) -> str:
    """Return the host without the port."""
    authority = headers.get(b"host", b"").decode("latin-1").lower()
    if authority.startswith("["):
        return authority[1:].partition("]")[0]
    return authority.partition(":")[0]


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _check_not_from_web_page(method: str, path: str, headers: RawHeaders) -> None:
    """Prevent cross-site request forgery.

    Current browsers mark a page's requests with `Origin` or `Sec-Fetch-Site`. Older ones still need
    a CORS preflight to send JSON, and the server never grants one.
    """
    if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
        raise HttpError(
            403, "requests from web pages (with an Origin or Sec-Fetch-Site header) are not allowed"
        )
    media_type = headers.get(b"content-type", b"").partition(b";")[0]
    if media_type.strip().lower() == b"application/json":
        return
    if b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > 0:
        raise HttpError(415, "a request body needs `Content-Type: application/json`")
    changes_state = method not in ("GET", "HEAD") or path in STATE_CHANGING_GET_PATHS
    is_browser = b"referer" in headers or headers.get(b"user-agent", b"").startswith(b"Mozilla/")
    if changes_state and is_browser:
        raise HttpError(
            403,
            "a browser may not change the engine's state: send `Content-Type: application/json`",
        )
