"""Request bodies of the OpenAI-compatible routes, and their translation to engine arguments."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from rollout.media_prompt import get_part_modality
from rollout.server.request_body import RequestBody
from rollout.structured_outputs import convert_response_format, convert_structured_outputs

NonNegativeInt = Annotated[int, Meta(ge=0)]
EmptyList = Annotated[list[Any], Meta(max_length=0)]

# Fields that are sampling keys of the same name. The engine validates their values.
SAMPLING_FIELDS = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "skip_special_tokens",
    "no_stop_trim",
    "json_schema",
    "regex",
    "ebnf",
    "lora_path",
)


class StreamOptions(RequestBody):
    include_usage: bool | None = False
    include_obfuscation: bool | None = False  # no effect
    continuous_usage_stats: bool | None = False

    def __post_init__(self) -> None:
        if self.continuous_usage_stats:
            raise ValueError("`continuous_usage_stats` is not supported")


class OpenAIRequest(RequestBody):
    """Fields common to completions, chat completions and responses."""

    ACCEPTED_IF_FALSE: ClassVar = frozenset(
        {
            "include_stop_str_in_output",
            "return_cached_tokens_details",
            "return_hidden_states",
            "return_routed_experts",
            "return_spec_tokens_details",
            "return_token_offsets",
            "return_weight_versions",
            "use_beam_search",
        }
    )

    model: str | None = None
    max_tokens: NonNegativeInt | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    stream: bool = False
    response_format: dict[str, Any] | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    # SGLang's and vLLM's extensions.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: NonNegativeInt | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structured_outputs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None  # by default, true for a text and false for a chat
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False  # in logprobs, as "token_id:123"
    rid: str | None = None
    cache_salt: str | None = None
    lora_path: str | None = None
    # These have no effect.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    priority: int | None = None
    session_id: str | None = None
    request_id: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool | None = None
    spaces_between_special_tokens: bool | None = None
    # These are accepted only with their default values in vLLM and SGLang.
    length_penalty: Annotated[float, Meta(ge=1, le=1)] = 1.0
    bad_words: EmptyList | None = None
    routed_experts_start_len: Literal[0] = 0
    routed_experts_prompt_start: Literal[0] = 0

    @property
    def max_new_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def top_logprob_count(self) -> int | None:
        """The number of top logprobs per token, or None if no logprobs are requested."""
        raise NotImplementedError

    def get_sampling_params(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        params = {
            **{name: fields[name] for name in SAMPLING_FIELDS},
            "max_new_tokens": self.max_new_tokens,
            "min_new_tokens": self.min_tokens,
            "sampling_seed": self.seed,
        }
        grammar_params: list[tuple[str, Any]] = []
        if self.response_format is not None:
            grammar_params += convert_response_format(self.response_format).items()
        if self.structured_outputs is not None:
            grammar_params += convert_structured_outputs(self.structured_outputs).items()
        for key, value in grammar_params:
            if params.get(key) is not None:
                raise ValueError(f"`response_format` or `structured_outputs` repeats `{key}`")
            params[key] = value
        return params


class CompletionRequest(OpenAIRequest, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: NonNegativeInt | None = 16
    logprobs: NonNegativeInt | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    prompt_logprobs: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        if self.prompt_logprobs is not None and self.stream:
            raise ValueError("`prompt_logprobs` cannot be combined with `stream`")

    @property
    def top_logprob_count(self) -> int | None:
        return self.logprobs


class ChatCompletionRequest(OpenAIRequest, kw_only=True):
    """The body of /v1/chat/completions."""

    ACCEPTED_IF_FALSE: ClassVar = OpenAIRequest.ACCEPTED_IF_FALSE | {
        "echo",
        "return_meta_info",
        "return_prompt_text",
        "return_prompt_token_ids",
        "return_sampling_mask",
    }

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True  # if false, only the first call is returned
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    separate_reasoning: bool | None = None  # `ChatProcessor` selects the default
    stream_reasoning: bool | None = None  # no effect
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # by default, true unless `continue_final_message`
    required_prefix_token_ids: list[int] | None = None  # NeMo-RL's

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")

    @property
    def parses_tool_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def allows_parallel_calls(self) -> bool:
        """A function that `tool_choice` names is called exactly once."""
        return self.parallel_tool_calls and isinstance(self.tool_choice, str)

    @property
    def max_new_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def top_logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def get_text_messages(self) -> list[dict[str, Any]]:
        """Return `messages`, with each list of text parts joined into one string."""
        return convert_messages(self.messages)

    def get_tool_schemas(self) -> dict[str, Any]:
        """Return the `parameters` of each function that the reply may call, by its name."""
        if not self.parses_tool_calls:
            return {}
        schemas = {}
        for index, tool in enumerate(self.tools or []):
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError(f"tools[{index}] must have a `function` with a `name`")
            schemas[function["name"]] = function.get("parameters")
        return schemas

    def get_forced_function_names(self) -> list[str]:
        """Return the functions of which the reply must call one, or an empty list."""
        names = list(self.get_tool_schemas())
        match self.tool_choice:
            case "auto" | "none":
                return []
            case "required" if names:
                return names
            # The second pattern is the form of /v1/responses.
            case {"function": {"name": name}} | {"type": "function", "name": name} if name in names:
                return [name]
        raise ValueError(
            '`tool_choice` must be "auto", "none", "required" with `tools`, or a function that is '
            "in `tools`"
        )

    def get_template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {"continue_final_message": self.continue_final_message}
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        if self.tools:
            variables["tools"] = self.tools
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        return variables | self.chat_template_kwargs


def join_text_parts(content: Any, path: str) -> str | None:
    """Return `content` as one string. `path` is its location in the request, for the error."""
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    raise ValueError(f"{path} must be a string or a list of text parts")


def convert_content(role: Any, content: Any, path: str) -> str | list[dict[str, Any]] | None:
    """Return `content` as one string or, if it has images or videos, as a list of parts."""
    has_media = isinstance(content, list) and any(map(get_part_modality, content))
    if role == "assistant" or not has_media:
        return join_text_parts(content, path)
    return [
        part if get_part_modality(part) else {"type": "text", "text": join_text_parts([part], path)}
        for part in content
    ]


def convert_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return OpenAI's `messages` in the form that chat templates expect."""
    return [_convert_message(message, index) for index, message in enumerate(messages)]


def _convert_message(message: dict[str, Any], index: int) -> dict[str, Any]:
    content = convert_content(
        message.get("role"), message.get("content"), f"messages[{index}].content"
    )
    converted = message | {"content": content}
    # vLLM's clients send `reasoning`, but most templates read `reasoning_content`.
    if message.get("reasoning") and not message.get("reasoning_content"):
        converted["reasoning_content"] = message["reasoning"]
    return converted


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
