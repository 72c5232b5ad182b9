"""The request body of vLLM's /inference/v1/generate, and its translation to engine arguments."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from rollout.engine.validation import parse_struct
from rollout.server.request_body import RequestBody
from rollout.server.vllm_media import ContentPart, MediaFeatures
from rollout.vllm_sampling import (
    REPETITION_PENALTY_REASON,
    SUPPORTED_KEYS,
    rename_sampling_keys,
)

MAX_TOP_LOGPROB_COUNT = 1024
ENGINE_KEYS = SUPPORTED_KEYS | {"n"}
# Sampling parameters that are not implemented. Only the value that disables each one is accepted.
DISABLED_VALUES: dict[str, Any] = {
    "bad_words": [],
    "flat_logprobs": False,
    "skip_reading_prefix_cache": False,
}

TopLogprobCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROB_COUNT)]


class ExtraArguments(RequestBody):
    prl_compact_logprobs: bool = False  # no effect: verifiers also reads logprobs as plain JSON


class OutputParams(RequestBody):
    """The keys of `sampling_params` that do not affect sampling."""

    logprobs: TopLogprobCount | None = None
    prompt_logprobs: TopLogprobCount | None = None
    routed_experts_prompt_start: Annotated[int, Meta(ge=0)] = 0
    # verifiers moves these two from a chat request's `extra_body` to `sampling_params`.
    cache_salt: str | None = None
    return_token_ids: bool = False
    extra_args: ExtraArguments | None = None
    # No effect: the response is not streamed, and has no text.
    output_kind: Literal[0, 1, 2] = 2
    detokenize: bool = True


class VllmGenerateRequest(RequestBody, kw_only=True):
    """The body of /inference/v1/generate."""

    ACCEPTED_IF_FALSE: ClassVar = frozenset({"return_prompt_features", "stream"})

    token_ids: list[int]
    sampling_params: dict[str, Any]
    model: str | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    return_token_ids: bool = False
    output_mode: Literal["tokens"] = "tokens"
    priority: int = 0  # no effect
    content_parts: list[ContentPart] | None = None
    features: MediaFeatures | None = None

    def __post_init__(self) -> None:
        if self.content_parts and self.features is not None:
            raise ValueError("`content_parts` cannot be combined with `features`")


def split_sampling_params(vllm_params: dict[str, Any]) -> tuple[dict[str, Any], OutputParams]:
    """Return the engine's sampling keys, whose values it validates, and the output parameters."""
    engine_params: dict[str, Any] = {"max_tokens": None}  # by default, fill the context
    output_fields = {}
    for key, value in vllm_params.items():
        if value is None or value == DISABLED_VALUES.get(key):
            continue
        if key == "repetition_penalty":
            if value != 1:
                raise ValueError(f"`repetition_penalty` must be 1: {REPETITION_PENALTY_REASON}")
        elif key in ENGINE_KEYS:
            engine_params[key] = value
        else:
            output_fields[key] = value
    if engine_params.get("ignore_eos") and engine_params.get("stop_token_ids"):
        raise ValueError(
            "`ignore_eos` cannot be combined with `stop_token_ids`: vLLM still stops at those ids, "
            "and the engine does not"
        )
    output_params = parse_struct(output_fields, OutputParams, "sampling_params")
    return rename_sampling_keys(engine_params), output_params
