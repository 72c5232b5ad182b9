"""The /health and /health_generate routes. Neither generates, so both work while paused."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from starlette.responses import Response

from rollout import Engine
from rollout.server.endpoint import RouteSpec
from rollout.server.errors import HttpError
from rollout.server.request_body import RequestBody

HEALTH_PATHS = ("/health", "/health_generate")
MAX_WAIT_SECONDS = 1.0


class HealthRoutes:
    """Responds within `MAX_WAIT_SECONDS`, even if the engine is busy.

    `Engine.check_health` runs between steps, so it waits for a weight transfer or the admission of
    a large request. Meanwhile the previous check's result applies. If the engine is stuck, the
    waiting check fails after `watchdog_timeout`.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread_pool = ThreadPoolExecutor(1, "rollout-health")
        self._latest_check: asyncio.Future[None] | None = None
        self._error_message: str | None = None

    def get_routes(self) -> list[RouteSpec]:
        return [
            RouteSpec(path=path, methods=["GET"], handler=self._get_health, is_public=True)
            for path in HEALTH_PATHS
        ]

    async def _get_health(self, _: RequestBody) -> Response:
        if self._latest_check is None or self._latest_check.done():
            self._latest_check = asyncio.wrap_future(self._thread_pool.submit(self._run_check))
        await asyncio.wait([self._latest_check], timeout=MAX_WAIT_SECONDS)
        if self._error_message is not None:
            raise HttpError(503, self._error_message)
        return Response()

    def _run_check(self) -> None:
        try:
            self._engine.check_health()
        except Exception as error:
            self._error_message = str(error)
        else:
            self._error_message = None
