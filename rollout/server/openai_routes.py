"""The OpenAI-compatible routes: completions, chat completions, responses and models."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec

from rollout import Engine
from rollout.arguments import split_prompts
from rollout.engine.detokenizer import IncrementalDetokenizer, TokenBytesCache
from rollout.server.endpoint import EventStream, HandlerResult, RouteSpec
from rollout.server.model_name import select_adapter
from rollout.server.openai_chat import ChatProcessor, PreparedChat
from rollout.server.openai_choices import (
    ChatChoiceBuilder,
    ChoiceBuilder,
    CompletionChoiceBuilder,
    Echo,
    ParsedChatChoiceBuilder,
)
from rollout.server.openai_protocol import ChatCompletionRequest, CompletionRequest, OpenAIRequest
from rollout.server.request_body import RequestBody
from rollout.server.response_body import GenerateResult, compute_usage, encode_results
from rollout.server.responses_builder import ResponseBuilder
from rollout.server.responses_protocol import ResponsesRequest

ChoiceBuilderFactory = Callable[[int], ChoiceBuilder]  # takes the index of the choice


class OpenAIRoutes:
    """Serves OpenAI's API on top of `Engine.async_generate`."""

    def __init__(
        self, engine: Engine, served_model_name: str, chat_processor: ChatProcessor
    ) -> None:
        self._engine = engine
        self._served_model_name = served_model_name
        self._chat_processor = chat_processor
        self._chat_threads = chat_processor.threads
        self._start_time = int(time.time())

    def get_routes(self) -> list[RouteSpec]:
        return [
            RouteSpec(
                path="/v1/completions",
                methods=["POST"],
                handler=self._create_completion,
                body_type=CompletionRequest,
                is_public=True,
            ),
            RouteSpec(
                path="/v1/chat/completions",
                methods=["POST"],
                handler=self._create_chat_completion,
                body_type=ChatCompletionRequest,
                is_public=True,
            ),
            RouteSpec(
                path="/v1/responses",
                methods=["POST"],
                handler=self._create_response,
                body_type=ResponsesRequest,
                is_public=True,
            ),
            RouteSpec(
                path="/v1/models", methods=["GET"], handler=self._list_models, is_public=True
            ),
        ]

    async def _list_models(self, _: RequestBody) -> bytes:
        model = {
            "id": self._served_model_name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "rollout",
            "max_model_len": self._engine.context_length,
        }
        adapters = [
            model | {"id": name, "parent": self._served_model_name}
            for name in self._engine.lora_adapters
        ]
        return msgspec.json.encode({"object": "list", "data": [model, *adapters]})

    async def _create_completion(self, request: CompletionRequest) -> HandlerResult:
        self._select_adapter(request)
        token_bytes = self._get_token_bytes()
        prompt_ids, echoes = await asyncio.to_thread(self._tokenize_prompts, request)

        def make_builder(index: int) -> ChoiceBuilder:
            prompt_index = index // request.n
            return CompletionChoiceBuilder(
                index=index,
                prompt_ids=prompt_ids[prompt_index],
                request=request,
                token_bytes=token_bytes,
                echo=echoes[prompt_index] if request.echo else None,
                prompt_top_count=request.prompt_logprobs,
            )

        return await self._generate(
            request,
            self._make_envelope(request, id_prefix="cmpl", object_type="text_completion"),
            make_builder,
            input_ids=prompt_ids,
            sampling_params=request.get_sampling_params(),
            prompt_top_count=request.prompt_logprobs,
            logprob_start_len=0 if request.echo or request.prompt_logprobs is not None else None,
            return_text_offsets=request.logprobs is not None,
        )

    async def _create_chat_completion(self, request: ChatCompletionRequest) -> HandlerResult:
        self._select_adapter(request)
        token_bytes = self._get_token_bytes()
        chat = await self._chat_threads.run_function(
            request.messages, self._chat_processor.prepare_chat, request, token_bytes
        )

        def make_builder(index: int) -> ChoiceBuilder:
            if chat.parsing_options is None:
                return ChatChoiceBuilder(
                    index=index,
                    prompt_ids=chat.prompt_ids,
                    request=request,
                    token_bytes=token_bytes,
                )
            return ParsedChatChoiceBuilder(
                index=index,
                prompt_ids=chat.prompt_ids,
                request=request,
                token_bytes=token_bytes,
                parsing_options=chat.parsing_options,
            )

        object_type = "chat.completion.chunk" if request.stream else "chat.completion"
        return await self._generate(
            request,
            self._make_envelope(request, id_prefix="chatcmpl", object_type=object_type),
            make_builder,
            **_get_chat_arguments(chat),
        )

    async def _create_response(self, request: ResponsesRequest) -> HandlerResult:
        self._select_adapter(request)
        token_bytes = self._get_token_bytes()
        chat = await self._chat_threads.run_function(
            request.input,
            lambda: self._chat_processor.prepare_chat(request.make_chat_request(), token_bytes),
        )
        builder = ResponseBuilder(
            request=request,
            chat=chat,
            model_name=request.lora_path or self._served_model_name,
            token_bytes=token_bytes,
        )
        output: Any = await self._engine.async_generate(
            rid=builder.response_id,
            cache_salt=request.cache_salt,
            stream=request.stream,
            **_get_chat_arguments(chat),
        )
        if request.stream:
            return _encode_response_events(output, builder)
        return await encode_results(output, lambda: builder.build_events(output[0])[-1]["response"])

    def _select_adapter(self, request: OpenAIRequest) -> None:
        """Check `request.model`. If it names an adapter, set `request.lora_path`."""
        adapter = select_adapter(request.model, self._served_model_name, self._engine.lora_adapters)
        if adapter is not None:
            request.lora_path = adapter

    def _get_token_bytes(self) -> TokenBytesCache:
        if self._engine.token_bytes is None:
            raise ValueError(
                "the OpenAI routes return text, but the engine has no tokenizer: use /generate"
            )
        return self._engine.token_bytes

    def _tokenize_prompts(self, request: CompletionRequest) -> tuple[list[list[int]], list[Echo]]:
        """Return the token ids of each prompt and, with `echo`, its text."""
        prompts, _ = split_prompts(request.prompt, "prompt")
        prompt_ids = [
            self._engine.tokenize(prompt, add_special_tokens=request.add_special_tokens)
            for prompt in prompts
        ]
        if not request.echo:
            return prompt_ids, []
        pairs = zip(prompts, prompt_ids, strict=True)
        return prompt_ids, [self._make_echo(prompt, ids, request) for prompt, ids in pairs]

    def _make_echo(
        self, prompt: str | list[int], token_ids: list[int], request: CompletionRequest
    ) -> Echo:
        # A text is echoed as it was sent. Detokenizing may not reproduce it, because tokenizers
        # normalize text and add special tokens. Only fast tokenizers report offsets.
        tokenizer = self._engine.tokenizer
        if isinstance(prompt, str) and request.logprobs is None:
            return Echo(text=prompt, token_offsets=[])
        if isinstance(prompt, str) and tokenizer is not None and tokenizer.is_fast:
            encoding = tokenizer(
                prompt,
                add_special_tokens=request.add_special_tokens is not False,
                return_offsets_mapping=True,
                verbose=False,
            )
            return Echo(text=prompt, token_offsets=_get_start_offsets(encoding["offset_mapping"]))
        detokenizer = IncrementalDetokenizer(
            self._get_token_bytes(), skip_special_tokens=isinstance(prompt, str)
        )
        text, offsets = detokenizer.decode_with_offsets(token_ids, is_final=True)
        return Echo(text=text, token_offsets=offsets)

    def _make_envelope(
        self, request: OpenAIRequest, *, id_prefix: str, object_type: str
    ) -> dict[str, Any]:
        """Return the fields that the response, or each chunk of a stream, starts with."""
        return {
            "id": request.rid or f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": request.lora_path or self._served_model_name,
        }

    async def _generate(
        self,
        request: OpenAIRequest,
        envelope: dict[str, Any],
        make_builder: ChoiceBuilderFactory,
        prompt_top_count: int | None = None,
        **engine_arguments: Any,
    ) -> HandlerResult:
        output: Any = await self._engine.async_generate(
            return_logprob=request.top_logprob_count is not None or prompt_top_count is not None,
            top_logprobs_num=max(request.top_logprob_count or 0, prompt_top_count or 0),
            rid=envelope["id"],
            cache_salt=request.cache_salt,
            stream=request.stream,
            **engine_arguments,
        )
        if request.stream:
            return _encode_stream(output, request, envelope, make_builder)

        def build_response() -> dict[str, Any]:
            results = dict(enumerate(output))
            choices = [make_builder(index).build_choice(results[index]) for index in results]
            usage = compute_usage(results, request.n)
            return _format_body(request, envelope, choices) | {"usage": usage}

        return await encode_results(output, build_response)


def _get_chat_arguments(chat: PreparedChat) -> dict[str, Any]:
    """Return the arguments of `Engine.async_generate` that `chat` determines."""
    return {
        "input_ids": [chat.prompt_ids],
        "sampling_params": chat.sampling_params,
        # A continued message keeps its leading space, as a completion does.
        "is_chat": not chat.is_continuation,
    }


def _format_body(
    request: OpenAIRequest, envelope: dict[str, Any], choices: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return a response or a chunk with `choices`."""
    body = envelope | {"choices": choices}
    if request.return_token_ids and isinstance(request, ChatCompletionRequest):
        # For a chat, vLLM's clients read these from the response, and SGLang's from the choice.
        body["prompt_token_ids"] = choices[0]["prompt_token_ids"]
    return body


def _get_start_offsets(spans: list[tuple[int, int]]) -> list[int]:
    """Convert a tokenizer's offset mapping to the index at which each token's text starts."""
    offsets = []
    previous_end = 0
    for start, end in spans:
        # An added token has the span (0, 0), and some tokenizers trim spaces from spans. Tokens
        # that are parts of one character have the same span.
        offsets.append(min(start, previous_end) if end > 0 else previous_end)
        previous_end = max(previous_end, end)
    return offsets


async def _encode_stream(
    results: AsyncGenerator[GenerateResult, None],
    request: OpenAIRequest,
    envelope: dict[str, Any],
    make_builder: ChoiceBuilderFactory,
) -> EventStream:
    builders: dict[int, ChoiceBuilder] = {}
    latest_results: dict[int, GenerateResult] = {}

    def build_chunk(result: GenerateResult) -> dict[str, Any]:
        index = result["index"]
        if index not in builders:
            builders[index] = make_builder(index)
        return _format_body(request, envelope, [builders[index].build_choice(result)])

    def build_usage_chunk() -> dict[str, Any]:
        return envelope | {"choices": [], "usage": compute_usage(latest_results, request.n)}

    async with aclosing(results):
        async for result in results:
            if isinstance(request, ChatCompletionRequest):
                # The stream helper of OpenAI's client needs the choices to start in index order.
                for index in range(len(builders), result["index"]):
                    yield msgspec.json.encode(build_chunk(_make_empty_result(index)))
            latest_results[result["index"]] = result
            yield await encode_results([result], partial(build_chunk, result))
    if request.stream_options.include_usage:
        yield await encode_results(list(latest_results.values()), build_usage_chunk)


def _make_empty_result(index: int) -> GenerateResult:
    """Return the result of a sample that has no tokens yet."""
    meta_info: dict[str, Any] = {"finish_reason": None, "output_token_logprobs": []}
    return {"index": index, "text": "", "output_ids": [], "meta_info": meta_info}


async def _encode_response_events(
    results: AsyncGenerator[GenerateResult, None], builder: ResponseBuilder
) -> EventStream:
    async with aclosing(results):
        for event in builder.build_initial_events():
            yield msgspec.json.encode(event)
        async for result in results:
            for event in builder.build_events(result):
                yield msgspec.json.encode(event)
