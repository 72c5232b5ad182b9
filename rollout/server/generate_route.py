"""SGLang's /generate route."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rollout import Engine
from rollout.calls.generate_arguments import MEDIA_ARGUMENTS
from rollout.engine.request import LogprobKind
from rollout.server.endpoint import EventStream, HandlerResult, RouteSpec
from rollout.server.request_body import RequestBody
from rollout.server.response_body import GenerateResult, encode_results

TOP_P_CUSTOM_PARAM = "return_top_p_token_ids"  # slime's extension of SGLang
SAMPLING_MASK_KEY = "output_token_sampling_mask"
SAMPLING_MASK_KEYS = (
    SAMPLING_MASK_KEY,
    "output_token_sampling_mask_length",
    "output_token_sampling_logprobs",
)
NON_ENGINE_FIELDS = ("text", "log_metrics")

MediaData = str | list[str | list[str] | None] | None  # each string is base64, a URL or a path


class GenerateRequest(RequestBody):
    """The arguments of `Engine.async_generate`, with `text` in place of `prompt`."""

    ACCEPTED_IF_FALSE: ClassVar = frozenset(
        {
            "background",
            "no_logs",
            "require_reasoning",
            "return_bytes",
            "return_flat_raw_output_top_logprobs",
            "return_flat_raw_top_logprobs",
            "return_flat_raw_top_logprobs_b64",
            "return_hidden_states",
            "return_indexer_topk",
            "return_prompt_token_ids",
            "return_text_in_logprobs",
            "use_audio_in_video",
        }
    )
    ACCEPTED_IF_EMPTY: ClassVar = MEDIA_ARGUMENTS

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = msgspec.field(default_factory=dict)
    image_data: MediaData = None
    video_data: MediaData = None
    rid: str | list[str] | None = None
    cache_salt: str | list[str | None] | None = None
    lora_path: str | list[str | None] | None = None
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] | None = None
    top_logprobs_num: int | list[int] | None = None
    token_ids_logprob: list[int | list[int] | None] | None = None
    logprobs: LogprobKind | None = None
    return_entropy: bool = False
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Literal[0] | None = None
    sampling_logprobs_mode: Literal["selected"] | None = None
    log_metrics: bool = True
    # These have no effect.
    priority: int | None = None
    session_id: str | None = None
    conversation_id: str | None = None
    routing_key: str | None = None

    def __post_init__(self) -> None:
        if (self.text is None) == (self.input_ids is None):
            raise ValueError("expected either text or input_ids")
        if not self.log_metrics:
            raise ValueError("`log_metrics` cannot be false: /metrics counts every request")


class GenerateRoute:
    """Passes requests to `Engine.async_generate`, and converts its results to JSON."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def get_routes(self) -> list[RouteSpec]:
        route = RouteSpec(
            path="/generate",
            methods=["POST", "PUT"],
            handler=self._generate,
            body_type=GenerateRequest,
            is_public=True,
        )
        return [route]

    async def _generate(self, request: GenerateRequest) -> HandlerResult:
        # Tokenizing a text or visiting per-prompt parameters can take too long for the event loop.
        if request.text is not None or isinstance(request.sampling_params, list):
            arguments, return_top_p_ids = await asyncio.to_thread(self._build_arguments, request)
        else:
            arguments, return_top_p_ids = self._build_arguments(request)
        output = await self._engine.async_generate(**arguments)

        format_result = partial(
            _format_result,
            return_top_p_ids=return_top_p_ids,
            return_sampling_mask=request.return_sampling_mask,
        )
        if request.stream:
            return _encode_stream(output, format_result)
        if isinstance(output, list):
            return await encode_results(output, lambda: list(map(format_result, output)))
        return await encode_results([output], partial(format_result, output))

    def _build_arguments(self, request: GenerateRequest) -> tuple[dict[str, Any], bool]:
        """Return the keywords of `async_generate`, and whether to add slime's top-p fields."""
        arguments = msgspec.structs.asdict(request)
        for name in NON_ENGINE_FIELDS:
            del arguments[name]
        if request.text is not None and (request.image_data or request.video_data):
            arguments["prompt"] = request.text
        elif isinstance(request.text, str):
            arguments["input_ids"] = self._engine.tokenize(request.text)
        elif request.text is not None:
            arguments["input_ids"] = [self._engine.tokenize(text) for text in request.text]
        return_top_p_ids = _pop_custom_params(request.sampling_params)
        if return_top_p_ids:
            arguments["return_sampling_mask"] = True
        if request.logprobs is None:
            # slime's trainer normalizes over the top-p ids, and compares its logprobs with these.
            arguments["logprobs"] = "sampled" if return_top_p_ids else "temperature"
        return arguments, return_top_p_ids


def _pop_custom_params(sampling_params: dict[str, Any] | list[dict[str, Any]]) -> bool:
    """Remove `custom_params`, and return whether any prompt sets `TOP_P_CUSTOM_PARAM`."""
    if isinstance(sampling_params, dict):
        sampling_params = [sampling_params]
    return_top_p_ids = False
    for params in sampling_params:
        custom_params = params.pop("custom_params", None) or {}
        if not isinstance(custom_params, dict) or custom_params.keys() - {TOP_P_CUSTOM_PARAM}:
            raise ValueError(f"custom_params supports only the key {TOP_P_CUSTOM_PARAM}")
        if custom_params.get(TOP_P_CUSTOM_PARAM):
            return_top_p_ids = True
    return return_top_p_ids


async def _encode_stream(
    results: AsyncGenerator[GenerateResult, None],
    format_result: Callable[[GenerateResult], GenerateResult],
) -> EventStream:
    async with aclosing(results):
        async for result in results:
            yield await encode_results([result], partial(format_result, result))


def _format_result(
    result: GenerateResult, *, return_top_p_ids: bool, return_sampling_mask: bool
) -> GenerateResult:
    """Add slime's top-p fields and encode arrays as base64. This modifies `result`."""
    meta_info = result["meta_info"]
    if return_top_p_ids:
        masks = meta_info.get(SAMPLING_MASK_KEY, [])
        if not return_sampling_mask:
            for key in SAMPLING_MASK_KEYS:
                meta_info.pop(key, None)
        if len(masks) == meta_info["completion_tokens"]:  # without truncation, there are no masks
            token_ids = np.fromiter((token_id for mask in masks for token_id in mask), np.int32)
            offsets = [0, *accumulate(map(len, masks))]
            meta_info["top_p_token_ids"] = _encode_int32_base64(token_ids)
            meta_info["top_p_token_offsets"] = _encode_int32_base64(offsets)
    if "routed_experts" in meta_info:
        meta_info["routed_experts"] = _encode_int32_base64(meta_info["routed_experts"])
    return result


def _encode_int32_base64(values: ArrayLike) -> str:
    return base64.b64encode(np.asarray(values, "<i4").tobytes()).decode()
