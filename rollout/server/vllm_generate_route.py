"""vLLM's /inference/v1/generate route and SkyRL's variant: token ids in, and token ids out."""

import base64
import io
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rollout import Engine
from rollout.engine.request import parse_sampling_params
from rollout.server.chat_threads import ChatThreads
from rollout.server.config import ServerConfig
from rollout.server.endpoint import RouteSpec
from rollout.server.errors import HttpError
from rollout.server.model_name import select_adapter
from rollout.server.response_body import GenerateResult, compute_usage, encode_results
from rollout.server.vllm_generate_protocol import (
    OutputParams,
    VllmGenerateRequest,
    split_sampling_params,
)
from rollout.server.vllm_logprobs import build_prompt_logprobs, rank_logprobs
from rollout.server.vllm_media import (
    attach_content_parts,
    attach_features,
    build_placeholder_ranges,
)
from rollout.vllm_sampling import choose_logprob_kind

ExpertsEncoder = Callable[[np.ndarray, int], Any]  # The integer is the first position to return.


class VllmGenerateRoute:
    """Passes requests to `Engine.async_generate`, and converts its results to vLLM's format."""

    def __init__(self, engine: Engine, config: ServerConfig, threads: ChatThreads) -> None:
        self._engine = engine
        self._config = config
        self._threads = threads
        # As in vLLM, the server's option applies to every request.
        self._returns_routed_experts = engine.get_server_info()["enable_return_routed_experts"]

    def get_routes(self) -> list[RouteSpec]:
        encode_experts = _pack_experts if self._config.pack_routed_experts else _encode_experts_npy
        encoders_by_path = {
            "/inference/v1/generate": encode_experts,
            "/skyrl/v1/generate": _pack_experts,
        }
        return [
            RouteSpec(
                path=path,
                methods=["POST"],
                handler=partial(self._generate_tokens, encode_experts=encoder),
                body_type=VllmGenerateRequest,
                is_public=True,
            )
            for path, encoder in encoders_by_path.items()
        ]

    async def _get_prompt_ids(self, request: VllmGenerateRequest) -> list[int]:
        """Return the ids with any media attached."""
        run_function = self._threads.run_media_function
        token_ids = request.token_ids
        if request.features is not None:
            return await run_function(attach_features, self._engine, token_ids, request.features)
        if request.content_parts:
            parts = request.content_parts
            return await run_function(attach_content_parts, self._engine, token_ids, parts)
        return token_ids

    async def _generate_tokens(
        self, request: VllmGenerateRequest, encode_experts: ExpertsEncoder
    ) -> bytes:
        served_model_name = self._config.served_model_name
        adapter = select_adapter(request.model, served_model_name, self._engine.lora_adapters)
        sampling_params, output_params = split_sampling_params(request.sampling_params)
        request_id = request.request_id or uuid.uuid4().hex
        parsed_params = parse_sampling_params(sampling_params)
        has_sampling_mask = self._config.return_sampling_mask and parsed_params.excludes_tokens
        logprob_kind = choose_logprob_kind(sampling_params)
        if has_sampling_mask:  # A trainer can normalize over the mask only if it has the mask.
            logprob_kind = "sampled"
        elif parsed_params.grammar_source is not None:  # vLLM's logprobs follow the grammar's mask.
            logprob_kind = "temperature"
        has_prompt_logprobs = output_params.prompt_logprobs is not None
        prompt_ids = await self._get_prompt_ids(request)
        results = await self._engine.async_generate(
            input_ids=[prompt_ids],
            sampling_params=sampling_params,
            rid=request_id,
            lora_path=adapter,
            cache_salt=request.cache_salt or output_params.cache_salt,
            return_logprob=has_prompt_logprobs or output_params.logprobs is not None,
            logprob_start_len=0 if has_prompt_logprobs else None,
            top_logprobs_num=max(output_params.logprobs or 0, output_params.prompt_logprobs or 0),
            logprobs=logprob_kind,
            return_sampling_mask=has_sampling_mask,
            return_routed_experts=self._returns_routed_experts,
        )
        returns_prompt = request.return_token_ids or output_params.return_token_ids
        stop_token_ids = sampling_params.get("stop_token_ids", ())

        def build_response() -> dict[str, Any]:
            return {
                "request_id": request_id,
                "model": adapter or served_model_name,
                "created": int(time.time()),
                "output_mode": request.output_mode,
                "choices": [
                    _build_choice(index, result, output_params, stop_token_ids, encode_experts)
                    for index, result in enumerate(results)
                ],
                "usage": compute_usage(dict(enumerate(results)), len(results)),
                "prompt_token_ids": prompt_ids if returns_prompt else None,
                "mm_placeholders": build_placeholder_ranges(prompt_ids) or None,
                "prompt_logprobs": build_prompt_logprobs(results, output_params.prompt_logprobs),
            }

        return await encode_results(results, build_response)


def _build_choice(
    index: int,
    result: GenerateResult,
    output_params: OutputParams,
    stop_token_ids: Sequence[int],
    encode_experts: ExpertsEncoder,
) -> dict[str, Any]:
    meta_info = result["meta_info"]
    finish_reason = meta_info["finish_reason"]
    if "status_code" in finish_reason:
        # A client would resubmit a sample whose reason is "abort", and it would fail again.
        raise HttpError(finish_reason["status_code"], finish_reason["message"])
    stop_reason = finish_reason.get("matched")
    if isinstance(stop_reason, int) and stop_reason not in stop_token_ids:
        stop_reason = None  # vLLM reports no reason for EOS
    logprobs = None
    if output_params.logprobs is not None:
        logprobs = {"content": _build_output_logprobs(meta_info, output_params.logprobs)}
    routed_experts = None
    if "routed_experts" in meta_info:
        start = output_params.routed_experts_prompt_start
        routed_experts = encode_experts(meta_info["routed_experts"], start)
    return {
        "index": index,
        "token_ids": result["output_ids"],
        "finish_reason": finish_reason["type"],
        "stop_reason": stop_reason,
        "logprobs": logprobs,
        "sampling_mask": meta_info.get("output_token_sampling_mask"),
        "routed_experts": routed_experts,
        "weight_versions": meta_info["weight_versions"],
    }


def _build_output_logprobs(meta_info: dict[str, Any], top_count: int) -> list[dict[str, Any]]:
    content = []
    for position, entry in enumerate(meta_info["output_token_logprobs"]):
        top_entries = meta_info["output_top_logprobs"][position][:top_count] if top_count else []
        # Clients of vLLM before 0.32 read `token`, and later ones read `token_id`.
        candidates = [
            {"token_id": token_id, "token": f"token_id:{token_id}", **fields}
            for token_id, fields in rank_logprobs(entry, top_entries).items()
        ]
        content.append(candidates[0] | {"top_logprobs": candidates})
    return content


def _encode_experts_npy(routed_experts: np.ndarray, start: int) -> str:
    buffer = io.BytesIO()
    np.save(buffer, routed_experts[start:], allow_pickle=False)
    return base64.b64encode(buffer.getbuffer()).decode()


def _pack_experts(routed_experts: np.ndarray, start: int) -> dict[str, Any]:
    """Return the format of SkyRL and prime-rl. SkyRL requires the smallest dtype that fits."""
    expert_ids = routed_experts[start:]
    if expert_ids.max(initial=0) <= np.iinfo(np.uint8).max:
        expert_ids = expert_ids.astype(np.uint8)
    return {
        "data": base64.b64encode(expert_ids.tobytes()).decode(),
        "shape": expert_ids.shape,
        "dtype": expert_ids.dtype.name,
        "start": start,
    }
