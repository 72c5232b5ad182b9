"""SGLang's routes for server information, pausing, memory and weight updates."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from starlette.responses import PlainTextResponse, Response

from rollout import Engine
from rollout.server import control_protocol as protocol
from rollout.server.blocking_routes import BlockingHandler, BlockingRouteFactory
from rollout.server.config import ServerConfig
from rollout.server.endpoint import RouteSpec
from rollout.server.local_checkpoint import block_pulls
from rollout.server.request_body import RequestBody
from rollout.server.vllm_control_routes import build_vllm_config

# SGLang options that clients expect in /server_info.
SERVER_INFO_DEFAULTS = {
    "pp_size": 1,
    "disaggregation_mode": "null",
    "enable_memory_saver": False,
}
UPDATE_RESULT_KEYS = ("success", "message", "num_paused_requests")


class ControlRoutes:
    """Each handler takes its body's fields as keyword arguments."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._engine = engine
        self._config = config
        self._route_factory = BlockingRouteFactory()
        self._snapshot_checksums: dict[str, int] | None = None  # of /weights_checker

    def get_routes(self) -> list[RouteSpec]:
        read_only_handlers: dict[str, BlockingHandler] = {
            "/server_info": self._get_server_info,
            "/get_server_info": self._get_server_info,
            "/model_info": self._engine.get_model_info,
            "/get_model_info": self._engine.get_model_info,
            "/get_weight_version": self._engine.get_model_info,
            "/v1/loads": self._get_loads,
        }
        make_route = self._route_factory.make_route
        routes = [
            make_route(path, handler, methods=["GET"], is_public=True)
            for path, handler in read_only_handlers.items()
        ]
        routes.append(make_route("/flush_cache", self._flush_cache, methods=["GET", "POST"]))
        for path, (handler, body_type) in self._get_post_handlers().items():
            routes.append(make_route(path, handler, body_type, methods=["POST"]))
        return routes

    def _get_post_handlers(self) -> dict[str, tuple[BlockingHandler, type[RequestBody]]]:
        engine = self._engine
        return {
            "/abort_request": (self._abort_request, protocol.AbortRequest),
            "/pause_generation": (self._pause_generation, protocol.PauseGenerationRequest),
            "/continue_generation": (self._continue_generation, protocol.ContinueGenerationRequest),
            "/release_memory_occupation": (
                engine.release_memory_occupation,
                protocol.MemoryOccupationRequest,
            ),
            "/resume_memory_occupation": (
                engine.resume_memory_occupation,
                protocol.MemoryOccupationRequest,
            ),
            "/update_weight_version": (
                self._update_weight_version,
                protocol.UpdateWeightVersionRequest,
            ),
            "/update_weights_from_tensor": (
                self._wrap_update(self._update_weights_from_tensor),
                protocol.UpdateWeightsFromTensorRequest,
            ),
            "/update_weights_from_buffer": (
                self._wrap_update(engine.update_weights_from_buffer),
                protocol.UpdateWeightsFromBufferRequest,
            ),
            "/update_weights_from_disk": (
                self._wrap_update(self._update_weights_from_disk),
                protocol.UpdateWeightsFromDiskRequest,
            ),
            "/update_weights_from_distributed": (
                self._wrap_update(engine.update_weights_from_distributed),
                protocol.UpdateWeightsFromDistributedRequest,
            ),
            "/init_weights_update_group": (
                _wrap_result(self._init_weights_update_group),
                protocol.InitWeightsUpdateGroupRequest,
            ),
            "/destroy_weights_update_group": (
                _wrap_result(engine.destroy_weights_update_group),
                protocol.DestroyWeightsUpdateGroupRequest,
            ),
            "/begin_weight_update": (
                _wrap_result(engine.begin_weight_update),
                protocol.BeginWeightUpdateRequest,
            ),
            "/end_weight_update": (
                _wrap_result(engine.end_weight_update),
                protocol.EndWeightUpdateRequest,
            ),
            "/get_weights_by_name": (engine.get_weights_by_name, protocol.GetWeightsByNameRequest),
            "/weights_checker": (self._check_weights, protocol.WeightsCheckerRequest),
            "/start_profile": (self._start_profile, protocol.StartProfileRequest),
            "/stop_profile": (self._stop_profile, RequestBody),
        }

    def _get_server_info(self) -> dict[str, Any]:
        options = self._engine.get_server_info()
        return {
            **SERVER_INFO_DEFAULTS,
            **options,
            **self._config.ignored_options,
            "served_model_name": self._config.served_model_name,
            "vllm_config": build_vllm_config(options, self._config),
        }

    def _get_loads(self) -> dict[str, Any]:
        load = self._engine.load()
        sglang_fields = {
            "num_running_reqs": load.running,
            "num_waiting_reqs": load.waiting,
            "num_used_tokens": load.kv_tokens,
            "max_total_num_tokens": load.kv_capacity,
        }
        return {"loads": [sglang_fields | asdict(load)]}

    def _flush_cache(self) -> Response:
        self._engine.flush_cache()
        return PlainTextResponse("Cache flushed.\n")

    def _abort_request(self, rid: str, abort_all: bool) -> Response:
        if not rid and not abort_all:
            raise ValueError("the request body needs rid or abort_all")
        self._engine.abort_request(rid or None, abort_all)
        return Response()

    def _pause_generation(self, mode: Any) -> dict[str, str]:
        self._engine.pause_generation(mode)
        return {"message": "Generation is paused.", "status": "ok"}

    def _continue_generation(self) -> dict[str, str]:
        self._engine.continue_generation()
        return {"message": "Generation continues.", "status": "ok"}

    def _update_weight_version(
        self, new_version: str | int, abort_all_requests: bool
    ) -> dict[str, Any]:
        if abort_all_requests:
            self._engine.abort_request(abort_all=True)
        self._engine.update_weight_version(str(new_version))
        return {"success": True, "message": "Success", "new_version": str(new_version)}

    def _check_weights(self, action: str) -> dict[str, Any]:
        """Test a trainer's updates: take a snapshot, reset, send the same weights, and compare."""
        if action == "snapshot":
            self._snapshot_checksums = self._engine.weight_checksums()
        elif action == "reset_tensors":
            # After an aborted update, every weight counts as missing until it is sent again.
            self._engine.begin_weight_update()
            self._engine.abort_weight_update()
        else:
            self._compare_with_snapshot()
        return {"success": True, "message": "Success"}

    def _compare_with_snapshot(self) -> None:
        snapshot = self._snapshot_checksums
        if snapshot is None:
            raise ValueError('action="compare" needs an earlier action="snapshot"')
        checksums = self._engine.weight_checksums()
        changed_names = [name for name in snapshot if checksums[name] != snapshot[name]]
        if changed_names:
            raise ValueError(
                f"{len(changed_names)} weights differ from the snapshot, such as {changed_names[0]}"
            )

    def _start_profile(self, output_dir: str) -> dict[str, Any]:
        self._engine.start_profile(output_dir)
        return {"success": True, "message": "Profiling started."}

    def _stop_profile(self) -> dict[str, Any]:
        trace_path = self._engine.stop_profile()
        return {"success": True, "message": "Profiling stopped.", "trace_path": trace_path}

    def _init_weights_update_group(self, master_port: int | str, **fields: Any) -> tuple[Any, ...]:
        return self._engine.init_weights_update_group(master_port=int(master_port), **fields)

    def _update_weights_from_tensor(
        self, serialized_named_tensors: list[str], **fields: Any
    ) -> tuple[Any, ...]:
        return self._engine.update_weights_from_tensor(serialized_named_tensors, **fields)

    def _update_weights_from_disk(
        self, model_path: str, flush_cache: bool, **fields: Any
    ) -> tuple[Any, ...]:
        """A checkpoint covers every weight, so `flush_cache` cannot keep the update open."""
        with block_pulls(model_path):
            return self._engine.update_weights_from_disk(model_path, **fields)

    def _wrap_update(self, update_weights: BlockingHandler) -> BlockingHandler:
        """Handle the fields of `UpdateWeightsRequest` that the engine's methods do not take."""

        def run_update(abort_all_requests: bool, torch_empty_cache: bool, **fields: Any) -> Any:
            if abort_all_requests:
                self._engine.abort_request(abort_all=True)
            return update_weights(**fields)

        return _wrap_result(run_update)


def _wrap_result(method: Callable[..., tuple[Any, ...]]) -> BlockingHandler:
    """Convert the tuple that an engine method returns to SGLang's JSON object."""
    return lambda **fields: dict(zip(UPDATE_RESULT_KEYS, method(**fields), strict=False))
