"""Routes whose handlers block on the engine, and so run on a thread pool."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec import structs
from starlette.responses import Response

from rollout import RankError
from rollout.server.endpoint import RouteSpec
from rollout.server.request_body import RequestBody
from rollout.server.response_body import encode_large_json

# An update blocks its thread until the running requests end, and the abort that ends them needs a
# free thread too.
MAX_CONTROL_THREAD_COUNT = 256

BlockingHandler = Callable[..., Any]  # returns a `Response`, or a value to encode as JSON
HandlerTable = dict[str, tuple[BlockingHandler, type[RequestBody]]]  # by path


class BlockingRouteFactory:
    """Makes routes that share one thread pool. A handler takes its body's fields as keywords."""

    def __init__(self) -> None:
        self._thread_pool = ThreadPoolExecutor(MAX_CONTROL_THREAD_COUNT, "rollout-control")

    def make_route(
        self,
        path: str,
        handler: BlockingHandler,
        body_type: type[RequestBody] = RequestBody,
        *,
        methods: Sequence[str],
        is_public: bool = False,
    ) -> RouteSpec:
        async def run_on_thread(body: RequestBody) -> Response | bytes:
            return await asyncio.wrap_future(self._thread_pool.submit(_run_handler, handler, body))

        return RouteSpec(
            path=path,
            methods=methods,
            handler=run_on_thread,
            body_type=body_type,
            is_public=is_public,
        )


def _run_handler(handler: BlockingHandler, body: RequestBody) -> Response | bytes:
    try:
        result = handler(**structs.asdict(body))
    except RankError:
        raise
    except (RuntimeError, OSError) as error:
        # SGLang reports every failed control call with status 400.
        raise ValueError(str(error)) from error
    return result if isinstance(result, Response) else encode_large_json(result)
