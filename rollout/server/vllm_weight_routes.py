"""vLLM's routes for weight updates, with SkyRL's and prime-rl's variants of them."""

from typing import Any

from msgspec import structs

from rollout import Engine
from rollout.engine.validation import parse_struct
from rollout.server import vllm_control_protocol as protocol
from rollout.server.blocking_routes import BlockingRouteFactory, HandlerTable
from rollout.server.endpoint import RouteSpec
from rollout.server.request_body import RequestBody


class VllmWeightRoutes:
    """Each handler takes its request's fields as keyword arguments."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # After /init_broadcaster, prime-rl still sends a `weight_dir`, but broadcasts the weights.
        self._has_broadcaster = False
        self._handlers: HandlerTable = {
            "/init_weight_transfer_engine": (self._open_transfer, protocol.InitTransferRequest),
            "/shutdown_weight_transfer_engine": (self._close_transfer, RequestBody),
            "/init_broadcaster": (self._open_broadcaster, protocol.InitBroadcasterRequest),
            "/start_weight_update": (self._start_update, protocol.StartWeightUpdateRequest),
            "/update_weights": (self._update_weights, protocol.UpdateWeightsRequest),
            "/finish_weight_update": (self._finish_update, protocol.FinishWeightUpdateRequest),
            "/collective_rpc": (self._call_method, protocol.CollectiveRpcRequest),
        }
        # /collective_rpc runs only these worker methods of SkyRL.
        self._rpc_handlers: HandlerTable = {
            "skyrl_start_weight_update": self._handlers["/start_weight_update"],
            "update_weights_nccl": self._handlers["/update_weights"],
            "update_weights_ipc": self._handlers["/update_weights"],
            "skyrl_finish_weight_update": self._handlers["/finish_weight_update"],
            "skyrl_sleep_for_weight_sync": (
                self._release_memory,
                protocol.SleepForWeightSyncRequest,
            ),
            "skyrl_wake_for_weight_sync": (
                engine.resume_memory_occupation,
                protocol.WakeForWeightSyncRequest,
            ),
        }

    def get_routes(self) -> list[RouteSpec]:
        make_route = BlockingRouteFactory().make_route
        return [
            make_route(path, handler, body_type, methods=["POST"])
            for path, (handler, body_type) in self._handlers.items()
        ]

    def _open_transfer(self, init_info: dict[str, Any]) -> dict[str, str]:
        self._has_broadcaster = False
        self._engine.init_weight_transfer_engine(init_info)
        return {"message": "Weight transfer initialized"}

    def _close_transfer(self) -> dict[str, str]:
        self._has_broadcaster = False
        self._engine.shutdown_weight_transfer_engine()
        return {"message": "Weight transfer shut down"}

    def _open_broadcaster(
        self, host: str, port: int, rank_offset: int, inference_world_size: int, **ignored: Any
    ) -> dict[str, str]:
        """prime-rl's `rank_offset` and `inference_world_size` leave out the trainer's rank 0."""
        init_info = {
            "protocol": "prime-rl",
            "master_address": host,
            "master_port": port,
            "rank_offset": rank_offset + 1,
            "world_size": inference_world_size + 1,
        }
        self._open_transfer(init_info)
        self._has_broadcaster = True
        return {"status": "ok"}

    def _start_update(self, is_checkpoint_format: bool) -> dict[str, str]:
        self._engine.begin_weight_update()
        return {"message": "Weight update started"}

    def _update_weights(
        self, weight_dir: str | None, update_info: dict[str, Any] | None
    ) -> dict[str, str]:
        if weight_dir is None or self._has_broadcaster:
            self._engine.update_weights_from_transfer(update_info or {})
        else:
            self._engine.update_weights_from_disk(weight_dir)
        return {"message": "Weights updated"}

    def _finish_update(self, weight_version: str | int | None) -> dict[str, str]:
        # Inside the open update, the label applies before any waiting request can run.
        if weight_version is not None:
            self._engine.update_weight_version(weight_version)
        self._engine.end_weight_update()
        return {"message": "Weight update finished"}

    def _release_memory(self, offload_kv: bool) -> None:
        self._engine.release_memory_occupation()

    def _call_method(self, method: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        if method not in self._rpc_handlers:
            names = ", ".join(self._rpc_handlers)
            raise ValueError(f"method {method!r} is not supported: use one of {names}")
        handler, body_type = self._rpc_handlers[method]
        body = parse_struct(kwargs, body_type, "kwargs")
        return {"results": [handler(**structs.asdict(body))]}
