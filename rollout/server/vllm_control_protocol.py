"""Request bodies of vLLM's control routes. Field names and defaults are vLLM's."""

from typing import Any, ClassVar, Literal

import msgspec

from rollout.server.request_body import RequestBody

VllmPauseMode = Literal["abort", "wait", "keep"]


class QueryRequest(RequestBody):
    """vLLM reads these fields from the query string, but some clients send them in the body."""

    ACCEPTS_QUERY: ClassVar = True


class PauseRequest(QueryRequest):
    mode: VllmPauseMode = "abort"
    clear_cache: bool = True


class SleepRequest(QueryRequest):
    level: Literal[0, 1, 2] = 1
    mode: VllmPauseMode = "abort"
    # No effect, as in vLLM: the level selects what is released, and there is no external KV cache.
    tags: str | list[str] | None = None
    reset_connector: bool = True


class WakeUpRequest(QueryRequest):
    tags: str | list[str] | None = None


class ResetPrefixCacheRequest(QueryRequest):
    reset_running_requests: bool = False
    reset_external: bool = False  # no effect: there is no external KV cache


class FinishSessionRequest(QueryRequest):
    session_id: str


class WorldSizeRequest(QueryRequest):
    include_dp: bool = True


class AbortRequestsRequest(RequestBody):
    request_ids: list[str] | None = None


class StartWeightUpdateRequest(RequestBody):
    is_checkpoint_format: bool = True

    def __post_init__(self) -> None:
        if not self.is_checkpoint_format:
            raise ValueError(
                "`is_checkpoint_format` cannot be false: weights need Hugging Face names and shapes"
            )


class UpdateWeightsRequest(RequestBody):
    update_info: dict[str, Any] | None = None
    weight_dir: str | None = None  # prime-rl's

    def __post_init__(self) -> None:
        if (self.update_info is None) == (self.weight_dir is None):
            raise ValueError("expected either `update_info` or `weight_dir`")


class InitTransferRequest(RequestBody):
    init_info: dict[str, Any]


class InitBroadcasterRequest(RequestBody):
    ACCEPTED_IF_FALSE: ClassVar = frozenset({"quantize_in_weight_transfer"})

    host: str
    port: int
    rank_offset: int
    inference_world_size: int
    timeout: float | None = None  # no effect: the timeout is half of `watchdog_timeout`


class CollectiveRpcRequest(RequestBody):
    method: str
    kwargs: dict[str, Any] = msgspec.field(default_factory=dict)


class SleepForWeightSyncRequest(RequestBody):
    offload_kv: bool = True  # no effect: paused requests recompute their KV


class WakeForWeightSyncRequest(RequestBody):
    tags: list[str] | None = None


class FinishWeightUpdateRequest(RequestBody):
    weight_version: str | int | None = None
