"""The arguments of SGLang's `generate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.arguments import (
    Mask,
    Prompts,
    SamplingArgument,
    broadcast_per_prompt,
    parse_sampling_argument,
    select_adapters,
    split_prompts,
)
from rollout.engine.request import LogprobKind, OutputOptions
from rollout.engine.validation import parse_struct
from rollout.media_prompt import parse_media_arguments
from rollout.prompt_input import PromptInput

TokenIdsArgument = Sequence[int] | Sequence[Sequence[int] | None] | None

# SGLang's hints for scheduling and routing. They cannot change a result, so they are accepted.
IGNORED_ARGUMENTS = frozenset({"conversation_id", "priority", "routing_key", "session_id"})
# SGLang's other multimodal inputs. Clients send an empty list for a prompt without them.
MEDIA_ARGUMENTS = frozenset({"audio_data", "modalities"})
# SGLang's arguments of which only the default value is supported.
DEFAULT_ONLY_ARGUMENTS = {"routed_experts_start_len": 0, "sampling_logprobs_mode": "selected"}


@dataclass(slots=True, kw_only=True)
class GenerateArguments:
    """The unvalidated arguments of `Engine.generate` and `Engine.async_generate`."""

    prompt: Prompts | None
    sampling_params: SamplingArgument
    input_ids: Prompts | None
    image_data: Any
    video_data: Any
    stream: bool
    return_logprob: bool | Sequence[bool]
    logprob_start_len: int | Sequence[int] | None
    top_logprobs_num: int | Sequence[int] | None
    token_ids_logprob: TokenIdsArgument
    rid: str | Sequence[str] | None
    logprobs: LogprobKind
    return_entropy: bool
    return_sampling_mask: bool
    return_routed_experts: bool | None
    return_text_offsets: bool
    prompt_mask: Mask | None
    is_chat: bool | Sequence[bool] | None
    cache_salt: str | Sequence[str | None] | None
    lora_path: str | Sequence[str | None] | None
    unsupported: Mapping[str, object]

    @property
    def prompt_field(self) -> str:
        """The name of the argument that has the prompts."""
        return "input_ids" if self.prompt is None else "prompt"

    @property
    def prompts(self) -> Prompts | None:
        return self.input_ids if self.prompt is None else self.prompt


@dataclass(slots=True, kw_only=True)
class GenerateInputs:
    """The lists have one entry for each prompt."""

    prompt_inputs: list[PromptInput]
    return_logprob_flags: list[bool]
    rids: list[str | None]
    is_single_prompt: bool


def parse_generate_arguments(arguments: GenerateArguments) -> GenerateInputs:
    unsupported_names = [
        name
        for name, value in arguments.unsupported.items()
        if value is not None and not _has_no_effect(name, value)
    ]
    if unsupported_names:
        raise ValueError(f"generate does not support {', '.join(unsupported_names)}")
    if (arguments.prompt is None) == (arguments.input_ids is None):
        raise ValueError("give either prompt or input_ids")
    prompts, is_single_prompt = split_prompts(
        arguments.prompts, arguments.prompt_field, arguments.prompt_mask
    )
    count = len(prompts)
    sampling_params = parse_sampling_argument(arguments.sampling_params, count, {})
    sampling_params = select_adapters(sampling_params, arguments.lora_path)
    return_logprob_flags = broadcast_per_prompt(arguments.return_logprob, count, "return_logprob")
    output_options = _parse_output_options(arguments, return_logprob_flags)
    chat_flags = broadcast_per_prompt(arguments.is_chat, count, "is_chat")
    cache_salts = broadcast_per_prompt(arguments.cache_salt, count, "cache_salt")
    media_sources = parse_media_arguments(
        arguments.image_data, arguments.video_data, count, is_single_prompt
    )
    prompt_inputs = [
        PromptInput(
            prompt=prompt,
            sampling_params=sampling_params[index],
            output_options=output_options[index],
            is_chat=chat_flags[index],
            cache_salt=cache_salts[index],
            media_sources=media_sources[index],
        )
        for index, prompt in enumerate(prompts)
    ]
    return GenerateInputs(
        prompt_inputs=prompt_inputs,
        return_logprob_flags=return_logprob_flags,
        rids=broadcast_per_prompt(arguments.rid, count, "rid"),
        is_single_prompt=is_single_prompt,
    )


def _has_no_effect(name: str, value: object) -> bool:
    """Whether SGLang gives the same result with and without this argument."""
    if value is False or name in IGNORED_ARGUMENTS:
        return True
    if name in MEDIA_ARGUMENTS:
        return isinstance(value, list | tuple) and not value
    return isinstance(value, int | str) and value == DEFAULT_ONLY_ARGUMENTS.get(name)


def _parse_output_options(
    arguments: GenerateArguments, return_logprob_flags: list[bool]
) -> list[OutputOptions]:
    """Return each prompt's options. As in SGLang, logprob arguments need `return_logprob`."""
    count = len(return_logprob_flags)
    start_lengths = broadcast_per_prompt(arguments.logprob_start_len, count, "logprob_start_len")
    top_counts = broadcast_per_prompt(arguments.top_logprobs_num, count, "top_logprobs_num")
    token_id_lists = _broadcast_token_ids(arguments.token_ids_logprob, count)
    common_fields = {
        "logprobs": arguments.logprobs,
        "return_entropy": arguments.return_entropy,
        "return_kept_set": arguments.return_sampling_mask,
        "return_routed_experts": arguments.return_routed_experts or False,
        "stream": bool(arguments.stream),
    }
    common_options = parse_struct(common_fields, OutputOptions, "generate")

    output_options = [common_options] * count
    for index, return_logprob in enumerate(return_logprob_flags):
        if not return_logprob:
            continue
        prompt_fields = {
            # SGLang's -1 scores no prompt position.
            "logprob_start_len": None if start_lengths[index] == -1 else start_lengths[index],
            "top_logprobs_num": top_counts[index],
            "token_ids_logprob": token_id_lists[index],
        }
        overrides = {name: value for name, value in prompt_fields.items() if value is not None}
        if overrides:
            fields = common_fields | overrides
            output_options[index] = parse_struct(fields, OutputOptions, "generate")
    return output_options


def _broadcast_token_ids(token_ids: TokenIdsArgument, prompt_count: int) -> list[Any]:
    """A flat list of ids applies to all prompts. A nested one has an entry for each prompt."""
    is_nested = isinstance(token_ids, list | tuple) and any(
        isinstance(entry, list | tuple | None) for entry in token_ids
    )
    if is_nested:
        return broadcast_per_prompt(token_ids, prompt_count, "token_ids_logprob")
    return [token_ids] * prompt_count
