"""The ASGI endpoint behind every route: JSON in, and JSON or server-sent events out."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from rollout.server.errors import REPORTED_ERRORS, make_error_body, make_error_response
from rollout.server.request_body import RequestBody, read_body

EVENT_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}

EventStream = AsyncGenerator[bytes, None]  # yields the encoded JSON of each event
HandlerResult = Response | bytes | EventStream  # bytes are encoded JSON


@dataclass(frozen=True, kw_only=True)
class RouteSpec:
    """One route. `handler` is called with an instance of `body_type`."""

    path: str
    methods: Sequence[str]
    handler: Callable[[Any], Awaitable[HandlerResult]]
    body_type: type[RequestBody] = RequestBody
    # True if the route changes no engine state and reads no files or weights. Without an API key,
    # other users of the machine may call only these routes.
    is_public: bool = False


class Endpoint:
    """Runs a route's handler, and cancels it if the client disconnects.

    The cancellation aborts the handler's requests in the engine.
    """

    def __init__(self, route: RouteSpec, max_body_bytes: int) -> None:
        self._route = route
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await read_body(request, self._route.body_type, self._max_body_bytes)
        except ClientDisconnect:
            return
        except REPORTED_ERRORS as error:
            await make_error_response(error)(scope, receive, send)
            return

        # Starlette does not cancel handlers, and may notice a disconnect only at a stream's next
        # event, which never comes for a queued or paused request.
        response_task = asyncio.create_task(self._send_response(body, request, send))
        disconnect_task = asyncio.create_task(_cancel_on_disconnect(response_task, request))
        try:
            await response_task
        except asyncio.CancelledError:
            if not disconnect_task.done():
                raise
        finally:
            disconnect_task.cancel()

    async def _send_response(self, body: RequestBody, request: Request, send: Send) -> None:
        try:
            result = await self._route.handler(body)
        except REPORTED_ERRORS as error:
            result = make_error_response(error)
        if isinstance(result, bytes):
            result = Response(result, media_type="application/json")
        if isinstance(result, Response):
            await result(request.scope, request.receive, send)
            return
        async with aclosing(result), aclosing(_format_events(result)) as events:
            await StreamingResponse(events, headers=EVENT_STREAM_HEADERS).stream_response(send)


async def _cancel_on_disconnect(task: asyncio.Task[None], request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    task.cancel()


async def _format_events(events: EventStream) -> AsyncGenerator[bytes, None]:
    """The status code has already been sent, so an error becomes the last event."""
    try:
        async for event in events:
            yield b"data: %b\n\n" % event
            # Sending rarely suspends, and a large batch can have thousands of events ready.
            await asyncio.sleep(0)
    except REPORTED_ERRORS as error:
        yield b"data: %b\n\n" % msgspec.json.encode(make_error_body(error))
    yield b"data: [DONE]\n\n"
