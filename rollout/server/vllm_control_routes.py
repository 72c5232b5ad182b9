"""vLLM's routes for server information, pausing and memory."""

from typing import Any

from starlette.responses import Response

from rollout import Engine
from rollout.server import vllm_control_protocol as protocol
from rollout.server.blocking_routes import BlockingRouteFactory, HandlerTable
from rollout.server.config import ServerConfig
from rollout.server.endpoint import RouteSpec
from rollout.server.request_body import RequestBody

# Clients compare /version with vLLM's releases to select features, so it reports the release whose
# wire formats these routes follow.
VLLM_PROTOCOL_VERSION = "0.36.0"
SCHEDULING_TAG = "scheduling"  # names no memory: /wake_up with it only ends the pause


class VllmControlRoutes:
    """Each handler takes its request's fields as keyword arguments. The engine has all state."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._route_factory = BlockingRouteFactory()

    def get_routes(self) -> list[RouteSpec]:
        read_only_handlers: HandlerTable = {
            "/version": (self._get_version, RequestBody),
            "/get_world_size": (self._get_world_size, protocol.WorldSizeRequest),
            "/is_paused": (self._get_is_paused, RequestBody),
            "/is_sleeping": (self._get_is_sleeping, RequestBody),
            "/weight_info": (self._get_weight_info, RequestBody),
        }
        post_handlers: HandlerTable = {
            "/pause": (self._pause_generation, protocol.PauseRequest),
            "/resume": (self._resume_generation, RequestBody),
            "/abort_requests": (self._abort_requests, protocol.AbortRequestsRequest),
            "/sleep": (self._sleep_engine, protocol.SleepRequest),
            "/wake_up": (self._wake_engine, protocol.WakeUpRequest),
            "/reset_prefix_cache": (self._reset_prefix_cache, protocol.ResetPrefixCacheRequest),
            # Trainers call these after every update. The update has cleared both caches.
            "/reset_mm_cache": (Response, RequestBody),
            "/reset_encoder_cache": (Response, RequestBody),
            # SkyRL tells its router when a trajectory ends. A session has no state here.
            "/finish_session": (lambda session_id: Response(), protocol.FinishSessionRequest),
        }
        make_route = self._route_factory.make_route
        routes = []
        for path, (handler, body_type) in read_only_handlers.items():
            routes.append(make_route(path, handler, body_type, methods=["GET"], is_public=True))
        for path, (handler, body_type) in post_handlers.items():
            routes.append(make_route(path, handler, body_type, methods=["POST"]))
        return routes

    def _get_version(self) -> dict[str, str]:
        return {"version": VLLM_PROTOCOL_VERSION, "engine": "rollout-engine"}

    def _get_world_size(self, include_dp: bool) -> dict[str, int]:
        options = self._engine.get_server_info()
        replica_count = options["dp_size"] if include_dp else 1
        return {"world_size": options["tp_size"] * replica_count}

    def _get_is_paused(self) -> dict[str, bool]:
        return {"is_paused": self._engine.is_paused}

    def _get_is_sleeping(self) -> dict[str, bool]:
        return {"is_sleeping": self._engine.is_paused or self._engine.is_memory_released}

    def _get_weight_info(self) -> dict[str, str]:
        return {"weight_version": self._engine.weight_version}

    def _pause_generation(self, mode: protocol.VllmPauseMode, clear_cache: bool) -> dict[str, str]:
        if mode == "keep":
            self._engine.pause_generation("retract" if clear_cache else "in_place")
        else:
            self._engine.pause_generation(mode)
        if clear_cache:
            self._engine.flush_cache()
        return {"status": "paused"}

    def _resume_generation(self) -> dict[str, str]:
        self._engine.continue_generation()
        return {"status": "resumed"}

    def _abort_requests(self, request_ids: list[str] | None) -> dict[str, Any]:
        if not request_ids:
            load = self._engine.load()
            self._engine.abort_request(abort_all=True)
            return {"status": "aborted", "aborted": load.running + load.waiting}
        for request_id in request_ids:
            self._engine.abort_request(request_id)
        return {"status": "aborted", "aborted": len(request_ids)}

    def _sleep_engine(
        self, level: int, mode: protocol.VllmPauseMode, **ignored_fields: Any
    ) -> dict[str, Any]:
        """Level 0 only pauses. Level 1 preserves the weights, and level 2 need not."""
        if level == 1 and not self._engine.get_server_info()["enable_weights_cpu_backup"]:
            raise ValueError(
                "level=1 preserves the weights, which needs --enable-weights-cpu-backup: "
                "restart the server with it, or use level=2 and send the weights again"
            )
        self._pause_generation(mode, clear_cache=level > 0)
        if level > 0:
            self._engine.release_memory_occupation()
        return {"status": "sleeping", "level": level}

    def _wake_engine(self, tags: str | list[str] | None) -> dict[str, Any]:
        """Resume the memory of `tags`. Once no memory is released, end the pause."""
        if isinstance(tags, str):
            tags = [tags]
        memory_tags = [tag for tag in tags or () if tag != SCHEDULING_TAG]
        if memory_tags or not tags:
            self._engine.resume_memory_occupation(memory_tags)
        if self._engine.is_memory_released:
            return {"status": "sleeping", "tags": tags}
        self._engine.continue_generation()
        return {"status": "awake", "tags": tags}

    def _reset_prefix_cache(
        self, reset_running_requests: bool, reset_external: bool
    ) -> dict[str, bool]:
        # Without a pause, the flush waits for the running requests, so none keeps older KV.
        if reset_running_requests and self._engine.is_paused:
            self._engine.pause_generation("retract")
        self._engine.flush_cache()
        return {"success": True}


def build_vllm_config(options: dict[str, Any], config: ServerConfig) -> dict[str, Any]:
    """Return the fields of vLLM's configuration that trainers read from /server_info.

    `options` is the result of `Engine.get_server_info`.
    """
    lora_config = {
        "max_lora_rank": options["max_lora_rank"],
        "max_loras": options["max_loaded_loras"],
    }
    return {
        "model_config": {
            "model": options["model_path"],
            "served_model_name": config.served_model_name,
            "dtype": f"torch.{options['dtype']}",
            "max_model_len": options["context_length"],
            "quantization": options["quantization"],
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": config.return_sampling_mask,
        },
        "parallel_config": {
            "tensor_parallel_size": options["tp_size"],
            "pipeline_parallel_size": 1,
            "data_parallel_size": options["dp_size"],
        },
        # Null tells a trainer that the server lacks the feature.
        "lora_config": lora_config if options["enable_lora"] else None,
        "weight_transfer_config": {"backend": "gloo" if options["device"] == "cpu" else "nccl"},
    }
