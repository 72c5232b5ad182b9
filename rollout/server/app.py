"""Assembles the routes and middleware into the ASGI application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rollout import Engine
from rollout.server.access_control import AccessControlMiddleware
from rollout.server.adapter_routes import AdapterRoutes
from rollout.server.config import ServerConfig
from rollout.server.control_routes import ControlRoutes
from rollout.server.endpoint import Endpoint
from rollout.server.errors import HttpError, make_error_response
from rollout.server.generate_route import GenerateRoute
from rollout.server.health_routes import HealthRoutes
from rollout.server.metrics import MetricsMiddleware, ServerMetrics
from rollout.server.openai_chat import ChatProcessor
from rollout.server.openai_routes import OpenAIRoutes
from rollout.server.pooling_routes import PoolingRoutes
from rollout.server.pull_weights_route import PullWeightsRoute
from rollout.server.tokenizer_routes import TokenizerRoutes
from rollout.server.vllm_control_routes import VllmControlRoutes
from rollout.server.vllm_generate_route import VllmGenerateRoute
from rollout.server.vllm_weight_routes import VllmWeightRoutes


def create_app(engine: Engine, config: ServerConfig) -> Starlette:
    """Return the application that serves `engine`."""
    metrics = ServerMetrics(engine)
    chat_processor = ChatProcessor(engine, config)
    routes = [
        *GenerateRoute(engine).get_routes(),
        *OpenAIRoutes(engine, config.served_model_name, chat_processor).get_routes(),
        *ControlRoutes(engine, config).get_routes(),
        *PullWeightsRoute(engine, config).get_routes(),
        *AdapterRoutes(engine, config.served_model_name).get_routes(),
        *VllmGenerateRoute(engine, config, chat_processor.threads).get_routes(),
        *VllmControlRoutes(engine).get_routes(),
        *VllmWeightRoutes(engine).get_routes(),
        *TokenizerRoutes(engine, config, chat_processor).get_routes(),
        *PoolingRoutes(engine, config.served_model_name).get_routes(),
        *HealthRoutes(engine).get_routes(),
        *metrics.get_routes(),
    ]
    if config.has_only_public_routes:
        routes = [route for route in routes if route.is_public]
    paths = {route.path for route in routes}
    public_paths = {route.path for route in routes if route.is_public}
    app = Starlette(
        routes=[
            Route(route.path, Endpoint(route, config.max_body_bytes), methods=route.methods)
            for route in routes
        ],
        middleware=[
            Middleware(MetricsMiddleware, metrics.request_seconds, paths),
            Middleware(AccessControlMiddleware, config, public_paths),
        ],
        exception_handlers={HTTPException: _handle_routing_error},
    )
    app.router.redirect_slashes = False
    return app


async def _handle_routing_error(request: Request, error: Exception) -> Response:
    """Give the router's 404 and 405 the same JSON body as every other error."""
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path']}: {error.detail}"
    response = make_error_response(HttpError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
