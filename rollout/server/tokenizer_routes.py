"""vLLM's /tokenize, /detokenize and /v1/chat/completions/render routes."""

import asyncio
import uuid
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rollout import Engine
from rollout.server.config import ServerConfig
from rollout.server.endpoint import RouteSpec
from rollout.server.model_name import select_adapter
from rollout.server.openai_chat import ChatProcessor
from rollout.server.openai_protocol import ChatCompletionRequest
from rollout.server.request_body import RequestBody
from rollout.server.vllm_media import build_features
from rollout.vllm_sampling import convert_to_vllm_keys


class TokenizeRequest(RequestBody):
    """A text in `prompt`, or a chat in `messages` and the fields after it."""

    model: str | None = None
    add_special_tokens: bool | None = None  # by default, true for a text and false for a chat
    return_token_strs: bool = False
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    required_prefix_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("expected either prompt or messages")


class DetokenizeRequest(RequestBody, kw_only=True):
    model: str | None = None
    tokens: list[Annotated[int, Meta(ge=0)]]


class TokenizerRoutes:
    """Converts between text and token ids. The routes accept at most `context_length` tokens."""

    def __init__(self, engine: Engine, config: ServerConfig, chat_processor: ChatProcessor) -> None:
        self._engine = engine
        self._chat_processor = chat_processor
        self._chat_threads = chat_processor.threads
        self._served_model_name = config.served_model_name
        self._max_body_bytes = config.max_body_bytes

    def get_routes(self) -> list[RouteSpec]:
        return [
            RouteSpec(
                path="/tokenize",
                methods=["POST"],
                handler=lambda request: self._chat_threads.run_function(
                    request.messages, self._tokenize_prompt, request
                ),
                body_type=TokenizeRequest,
                is_public=True,
            ),
            RouteSpec(
                path="/detokenize",
                methods=["POST"],
                handler=lambda request: asyncio.to_thread(self._detokenize_ids, request),
                body_type=DetokenizeRequest,
                is_public=True,
            ),
            RouteSpec(
                path="/v1/chat/completions/render",
                methods=["POST"],
                handler=lambda request: self._chat_threads.run_function(
                    request.messages, self._render_chat, request
                ),
                body_type=ChatCompletionRequest,
                is_public=True,
            ),
        ]

    def _render_chat(self, request: ChatCompletionRequest) -> bytes:
        """Return the body for /inference/v1/generate that samples the chat's reply."""
        adapter = select_adapter(request.model, self._served_model_name, self._engine.lora_adapters)
        if self._engine.token_bytes is None:
            raise ValueError("the engine has no tokenizer")
        chat = self._chat_processor.prepare_chat(request, self._engine.token_bytes)
        sampling_params = chat.sampling_params | {
            "lora_path": None,
            "logprobs": request.top_logprob_count,
        }
        body = {
            "request_id": request.rid or f"chatcmpl-{uuid.uuid4().hex}",
            "model": adapter or request.lora_path or self._served_model_name,
            "token_ids": chat.prompt_ids,
            "sampling_params": convert_to_vllm_keys(sampling_params),
            "cache_salt": request.cache_salt,
            "features": build_features(chat.prompt_ids, self._max_body_bytes),
        }
        return msgspec.json.encode(body)

    def _tokenize_prompt(self, request: TokenizeRequest) -> bytes:
        select_adapter(request.model, self._served_model_name, self._engine.lora_adapters)
        tokenizer = self._get_tokenizer()
        add_special_tokens = request.add_special_tokens
        if request.messages is not None:
            token_ids = self._tokenize_chat(request, request.messages)
        elif request.prompt:
            token_ids = self._engine.tokenize(request.prompt, add_special_tokens=add_special_tokens)
        else:  # The engine rejects a prompt without tokens.
            token_ids = tokenizer.encode("", add_special_tokens=add_special_tokens is not False)
        token_strings = None
        if request.return_token_strs:
            token_strings = tokenizer.convert_ids_to_tokens(token_ids)
        response = {
            "count": len(token_ids),
            "max_model_len": self._engine.context_length,
            "tokens": token_ids,
            "token_strs": token_strings,
        }
        return msgspec.json.encode(response)

    def _tokenize_chat(self, request: TokenizeRequest, messages: list[dict[str, Any]]) -> list[int]:
        """Return the prompt that /v1/chat/completions generates from."""
        chat_request = ChatCompletionRequest(
            messages=messages,
            tools=request.tools,
            add_special_tokens=request.add_special_tokens,
            chat_template_kwargs=request.chat_template_kwargs,
            continue_final_message=request.continue_final_message,
            add_generation_prompt=request.add_generation_prompt,
            required_prefix_token_ids=request.required_prefix_token_ids,
        )
        return self._chat_processor.tokenize_chat(chat_request)

    def _detokenize_ids(self, request: DetokenizeRequest) -> bytes:
        select_adapter(request.model, self._served_model_name, self._engine.lora_adapters)
        tokenizer = self._get_tokenizer()
        if len(request.tokens) > self._engine.context_length:
            raise ValueError(
                f"`tokens` has {len(request.tokens):,} ids, which exceeds the model's context "
                f"length (context_length={self._engine.context_length})"
            )
        max_token_id = max(request.tokens, default=0)
        if max_token_id >= self._engine.vocab_limit:
            raise ValueError(
                f"`tokens` has id {max_token_id}, outside the vocabulary of "
                f"{self._engine.vocab_limit}"
            )
        return msgspec.json.encode({"prompt": tokenizer.decode(request.tokens)})

    def _get_tokenizer(self) -> Any:
        if self._engine.tokenizer is None:
            raise ValueError("the engine has no tokenizer")
        return self._engine.tokenizer
