"""Request bodies of SGLang's control routes. Field names and defaults are SGLang's."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from rollout.server.request_body import RequestBody

DEFAULT_GROUP_NAME = "weight_update_group"


class MemoryOccupationRequest(RequestBody):
    tags: list[str] | None = None


class AbortRequest(RequestBody):
    rid: str = ""
    abort_all: bool = False


class PauseGenerationRequest(RequestBody):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class ContinueGenerationRequest(RequestBody):
    ACCEPTED_IF_FALSE: ClassVar = frozenset({"torch_empty_cache"})


class UpdateWeightVersionRequest(RequestBody):
    new_version: str | int
    abort_all_requests: bool = True


class UpdateWeightsRequest(RequestBody):
    """Fields common to all weight updates."""

    ACCEPTED_IF_FALSE: ClassVar = frozenset({"is_async", "keep_pause", "recapture_cuda_graph"})

    weight_version: str | int | None = None
    abort_all_requests: bool = False
    # False keeps an incomplete update open for further calls. The prefix cache is always flushed.
    flush_cache: bool = True
    # No effect: an update leaves nothing in torch's caching allocator.
    torch_empty_cache: bool = False


class UpdateWeightsFromTensorRequest(UpdateWeightsRequest, kw_only=True):
    serialized_named_tensors: list[str]
    load_format: str | None = None

    def __post_init__(self) -> None:
        if not self.serialized_named_tensors:
            raise ValueError("`serialized_named_tensors` is empty: it needs one payload per rank")


class UpdateWeightsFromDistributedRequest(UpdateWeightsRequest, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str = DEFAULT_GROUP_NAME
    load_format: str | None = None


class UpdateWeightsFromDiskRequest(UpdateWeightsRequest, kw_only=True):
    model_path: str
    load_format: str | None = None


class UpdateWeightsFromBufferRequest(UpdateWeightsRequest, kw_only=True):
    """One bucket from a `weight_sync.Sender`. The engine validates both fields."""

    handle: Any
    pieces: Any


class InitWeightsUpdateGroupRequest(RequestBody, kw_only=True):
    master_address: str
    master_port: int | Annotated[str, Meta(pattern="^[0-9]{1,5}$")]  # AReaL sends a string
    rank_offset: int
    world_size: int
    group_name: str = DEFAULT_GROUP_NAME
    backend: str = "nccl"
    timeout: float | None = None


class DestroyWeightsUpdateGroupRequest(RequestBody):
    group_name: str = DEFAULT_GROUP_NAME


class BeginWeightUpdateRequest(RequestBody):
    selector: str = "all"


class EndWeightUpdateRequest(RequestBody):
    checksums: dict[str, int] | None = None


class GetWeightsByNameRequest(RequestBody):
    name: str
    truncate_size: int = 100


class WeightsCheckerRequest(RequestBody):
    action: Literal["snapshot", "reset_tensors", "compare"]


class StartProfileRequest(RequestBody):
    ACCEPTED_IF_FALSE: ClassVar = frozenset({"merge_profiles", "profile_by_stage"})

    output_dir: str = "."
