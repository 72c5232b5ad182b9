"""Prometheus metrics: the engine's current load, and request latency by route and status code."""

import time
from collections.abc import Iterator, Set
from dataclasses import asdict

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Histogram,
    Metric,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout import Engine
from rollout.server.endpoint import RouteSpec
from rollout.server.request_body import RequestBody

# The keys are fields of `Engine.load()`.
GAUGE_DESCRIPTIONS = {
    "running": "Samples that are being generated",
    "waiting": "Samples in the queue",
    "paused": "1 while generation is paused",
    "kv_tokens": "KV cache tokens in use",
    "kv_capacity": "KV cache capacity in tokens",
}
COUNTER_DESCRIPTIONS = {
    "prompt_tokens": "Prompt tokens, counted for each sample",
    "cached_tokens": "Prompt tokens served from the prefix cache",
    "generated_tokens": "Generated tokens",
    "finished": "Finished samples",
    "aborted": "Aborted samples",
    "preemptions": "Preemptions of running samples",
    "draft_checks": "Draft verification steps, counted for each sample",
    "accepted_drafts": "Accepted draft tokens",
}
LATENCY_BUCKET_SECONDS = [0.005 * 4**power for power in range(10)]
CLIENT_CLOSED_STATUS_CODE = 499  # nginx's convention


class ServerMetrics(Collector):
    """The /metrics route. It reads the engine's load at each scrape."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.request_seconds = Histogram(
            name="rollout_http_seconds",
            documentation="HTTP request latency",
            labelnames=["route", "status"],
            buckets=LATENCY_BUCKET_SECONDS,
            registry=self._registry,
        )

    def collect(self) -> Iterator[Metric]:
        load = asdict(self._engine.load())
        for name, description in GAUGE_DESCRIPTIONS.items():
            yield GaugeMetricFamily(f"rollout_{name}", description, float(load[name]))
        for name, description in COUNTER_DESCRIPTIONS.items():
            yield CounterMetricFamily(f"rollout_{name}", description, float(load[name]))

    def get_routes(self) -> list[RouteSpec]:
        return [
            RouteSpec(path="/metrics", methods=["GET"], handler=self._get_metrics, is_public=True)
        ]

    async def _get_metrics(self, _: RequestBody) -> Response:
        headers = {"content-type": CONTENT_TYPE_LATEST}
        return Response(generate_latest(self._registry), headers=headers)


class MetricsMiddleware:
    """Records the latency of every request in `request_seconds`."""

    def __init__(self, app: ASGIApp, request_seconds: Histogram, route_paths: Set[str]) -> None:
        self._app = app
        self._request_seconds = request_seconds
        self._route_paths = route_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        status_code = CLIENT_CLOSED_STATUS_CODE

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        except Exception:
            status_code = 500
            raise
        finally:
            # Unknown paths share one label, or clients could create any number of time series.
            route_label = scope["path"] if scope["path"] in self._route_paths else "other"
            histogram = self._request_seconds.labels(route_label, status_code)
            histogram.observe(time.perf_counter() - start_time)
