"""The routes that load and unload LoRA adapters, under SGLang's, vLLM's and SkyRL's paths."""

from typing import Any

from rollout import Engine
from rollout.server.blocking_routes import BlockingRouteFactory
from rollout.server.endpoint import RouteSpec
from rollout.server.model_name import DEFAULT_MODEL_NAME
from rollout.server.request_body import RequestBody

LOAD_PATHS = ("/load_lora_adapter", "/v1/load_lora_adapter", "/skyrl/v1/load_lora_adapter")
UNLOAD_PATHS = ("/unload_lora_adapter", "/v1/unload_lora_adapter")


class UnloadAdapterRequest(RequestBody):
    lora_name: str


class LoadAdapterRequest(RequestBody):
    lora_name: str
    lora_path: str
    weight_version: str | int | None = None
    # No effect: an adapter of the same name is always replaced, and none is ever evicted.
    load_inplace: bool = False
    pinned: bool = False


class AdapterRoutes:
    def __init__(self, engine: Engine, served_model_name: str) -> None:
        self._engine = engine
        self._base_model_names = (served_model_name, DEFAULT_MODEL_NAME)

    def get_routes(self) -> list[RouteSpec]:
        make_route = BlockingRouteFactory().make_route
        load_routes = [
            make_route(path, self._load_adapter, LoadAdapterRequest, methods=["POST"])
            for path in LOAD_PATHS
        ]
        unload_routes = [
            make_route(path, self._unload_adapter, UnloadAdapterRequest, methods=["POST"])
            for path in UNLOAD_PATHS
        ]
        return load_routes + unload_routes

    def _load_adapter(
        self, lora_name: str, lora_path: str, weight_version: str | int | None, **ignored: Any
    ) -> dict[str, Any]:
        if lora_name in self._base_model_names:
            raise ValueError(f"lora_name {lora_name!r} is a name of the base model")
        return self._engine.load_lora_adapter(lora_name, lora_path, weight_version)._asdict()

    def _unload_adapter(self, lora_name: str) -> dict[str, Any]:
        return self._engine.unload_lora_adapter(lora_name)._asdict()
