"""The routes of reward and embedding models: /encode, /classify, /v1/classify, /v1/embeddings."""

import asyncio
import base64
import time
import uuid
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
import torch
from msgspec import Meta

from rollout import Engine
from rollout.server.endpoint import RouteSpec
from rollout.server.model_name import check_model_name
from rollout.server.openai_protocol import convert_messages
from rollout.server.request_body import RequestBody
from rollout.server.response_body import MAX_INLINE_VALUE_COUNT, encode_large_json

EncodeResult = dict[str, Any]  # one prompt, as `Engine.async_encode` returns it
INPUT_FIELDS = ("text", "input_ids", "input", "messages")


class PoolingRequest(RequestBody):
    """SGLang's routes take `text` or `input_ids`, and the others `input` or `messages`."""

    ACCEPTED_IF_FALSE: ClassVar[frozenset[str]] = frozenset({"return_pooled_hidden_states"})

    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    input: str | list[Any] | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    model: str | None = None
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    # Whether class scores become probabilities, and whether embeddings are normalized.
    use_activation: bool = True
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    # These have no effect.
    user: str | None = None
    priority: int | None = None

    def __post_init__(self) -> None:
        if len(self._get_inputs()) != 1:
            raise ValueError(f"expected exactly one of {', '.join(INPUT_FIELDS)}")
        if not self.prompt:
            raise ValueError("the input is empty")

    @property
    def prompt(self) -> Any:
        return self._get_inputs()[0] if self.messages is None else convert_messages(self.messages)

    def _get_inputs(self) -> list[Any]:
        inputs = (self.text, self.input_ids, self.input, self.messages)
        return [value for value in inputs if value is not None]


class PoolingRoutes:
    """Serves `Engine.async_encode` in the formats of SGLang, vLLM and OpenAI."""

    def __init__(self, engine: Engine, served_model_name: str) -> None:
        self._engine = engine
        self._served_model_name = served_model_name

    def get_routes(self) -> list[RouteSpec]:
        handlers = {
            "/encode": self._encode_prompts,
            "/classify": self._classify_in_either_format,
            "/v1/classify": self._classify_prompts,
            "/v1/embeddings": self._create_embeddings,
        }
        return [
            RouteSpec(
                path=path,
                methods=["POST"],
                handler=handler,
                body_type=PoolingRequest,
                is_public=True,
            )
            for path, handler in handlers.items()
        ]

    async def _encode_prompts(self, request: PoolingRequest) -> bytes:
        output = await self._call_engine(request)
        return await _encode_body(_as_list(output), lambda: output)

    async def _classify_in_either_format(self, request: PoolingRequest) -> bytes:
        """SGLang and vLLM both have /classify. The name of the input field tells them apart."""
        if request.input is None and request.messages is None:
            self._check_is_classifier()
            return await self._encode_prompts(request)
        return await self._classify_prompts(request)

    async def _classify_prompts(self, request: PoolingRequest) -> bytes:
        self._check_is_classifier()
        labels = self._engine.labels

        def describe_scores(scores: list[float]) -> dict[str, Any]:
            values = torch.tensor(scores, device="cpu")
            if request.use_activation:
                values = values.softmax(0) if len(labels) > 1 else values.sigmoid()
            return {
                "label": labels[int(values.argmax())],
                "probs": values.tolist(),
                "num_classes": len(labels),
            }

        return await self._build_list_response(request, "classify", describe_scores)

    async def _create_embeddings(self, request: PoolingRequest) -> bytes:
        def describe_embedding(values: list[float]) -> dict[str, Any]:
            embedding: list[float] | str = values
            if request.encoding_format == "base64":
                embedding = base64.b64encode(np.array(values, "<f4").tobytes()).decode()
            return {"object": "embedding", "embedding": embedding}

        return await self._build_list_response(request, "embd", describe_embedding)

    async def _build_list_response(
        self,
        request: PoolingRequest,
        id_prefix: str,
        describe_output: Callable[[list[float]], dict[str, Any]],
    ) -> bytes:
        results = _as_list(await self._call_engine(request))
        token_count = sum(result["meta_info"]["prompt_tokens"] for result in results)

        def build_body() -> dict[str, Any]:
            return {
                "id": f"{id_prefix}-{uuid.uuid4().hex}",
                "object": "list",
                "created": int(time.time()),
                "model": self._served_model_name,
                "data": [
                    {"index": index, **describe_output(result["embedding"])}
                    for index, result in enumerate(results)
                ],
                "usage": {"prompt_tokens": token_count, "total_tokens": token_count},
            }

        return await _encode_body(results, build_body)

    async def _call_engine(self, request: PoolingRequest) -> Any:
        check_model_name(request.model, self._served_model_name)
        template_variables = dict(request.chat_template_kwargs)
        if request.add_generation_prompt:
            template_variables["add_generation_prompt"] = True
        return await self._engine.async_encode(
            request.prompt,
            dimensions=request.dimensions,
            normalize=request.use_activation,
            chat_template_kwargs=template_variables or None,
            add_special_tokens=request.add_special_tokens,
        )

    def _check_is_classifier(self) -> None:
        if not self._engine.labels:
            raise ValueError("the model has no sequence classification head")


def _as_list(output: EncodeResult | list[EncodeResult]) -> list[EncodeResult]:
    return output if isinstance(output, list) else [output]


async def _encode_body(results: list[EncodeResult], build_body: Callable[[], Any]) -> bytes:
    """Return `build_body()` as JSON. It runs on a worker thread if `results` are large."""
    if sum(len(result["embedding"]) for result in results) > MAX_INLINE_VALUE_COUNT:
        return await asyncio.to_thread(lambda: encode_large_json(build_body()))
    return msgspec.json.encode(build_body())
