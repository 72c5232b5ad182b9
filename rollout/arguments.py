"""Normalizes the arguments of generation calls, which may be given once or for each prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from msgspec import structs

from rollout.engine.request import SamplingParams, parse_sampling_params
from rollout.engine.vllm_names import SAMPLING_KEY_EQUIVALENTS, reject_vllm_names

ARRAY_TYPES = (torch.Tensor, np.ndarray)

Array = torch.Tensor | np.ndarray
Chat = Sequence[Mapping[str, Any]]
Prompt = str | Chat | Sequence[int] | Array
Prompts = Prompt | Sequence[Prompt]
Mask = Array | Sequence[Sequence[int]]
SamplingArgument = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
Tool = Mapping[str, Any] | Callable[..., Any]  # A JSON schema, or a function with a docstring.
ToolsArgument = Sequence[Tool] | Sequence[Sequence[Tool] | None] | None
TemplateArgument = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


def convert_to_list(value: Any) -> Any:
    """Return a tensor, an array or a similar container as a list, and other values unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def split_prompts(
    prompts: Any, field: str, mask: Mask | None = None, mask_field: str = "prompt_mask"
) -> tuple[list[Any], bool]:
    """Return a list of unpadded prompts, and whether `prompts` was a single prompt.

    `field` and `mask_field` are the names of the arguments, for error messages.
    """
    if mask is not None:
        prompts = _remove_padding(prompts, mask, field, mask_field)
    elif _is_token_id_matrix(prompts):
        raise ValueError(
            f"{field} is a two-dimensional tensor or array, whose padding would be read as tokens: "
            f"pass {mask_field}=<mask of the same shape, true or 1 at tokens>, "
            "or pass lists of unpadded token ids"
        )
    prompts = convert_to_list(prompts)
    if not isinstance(prompts, Sequence):
        raise ValueError(
            f"{field} must be a text, a chat, token ids or a list of those, "
            f"not {type(prompts).__name__}"
        )
    if is_single_prompt(prompts):
        return [prompts], True
    return list(prompts), False


def is_single_prompt(prompts: Sequence[Any] | Array) -> bool:
    """Whether `prompts` is one text, chat or list of token ids, and not a list of those."""
    if isinstance(prompts, str):
        return True
    return len(prompts) > 0 and _is_message_or_token_id(prompts[0])


def broadcast_per_prompt(value: Any, prompt_count: int, field: str) -> list[Any]:
    """Repeat a single value for each prompt, or check that a list has one entry for each."""
    if not isinstance(value, (list, tuple)):
        return [value] * prompt_count
    if len(value) != prompt_count:
        raise ValueError(f"{field} has {len(value)} entries for {prompt_count} prompts")
    return list(value)


def parse_sampling_argument(
    sampling_params: SamplingArgument, prompt_count: int, defaults: Mapping[str, Any]
) -> list[SamplingParams]:
    """Return each prompt's sampling parameters. `sampling_params` overrides `defaults`."""
    if not isinstance(sampling_params, (list, tuple)):
        return [parse_with_defaults(sampling_params, defaults)] * prompt_count
    entries = broadcast_per_prompt(sampling_params, prompt_count, "sampling_params")
    return [parse_with_defaults(entry, defaults) for entry in entries]


def parse_with_defaults(raw_params: Any, defaults: Mapping[str, Any]) -> SamplingParams:
    if raw_params is None:
        raw_params = defaults
    elif isinstance(raw_params, Mapping):
        raw_params = {**defaults, **raw_params}
    try:
        return parse_sampling_params(raw_params)
    except ValueError:
        if isinstance(raw_params, Mapping):
            reject_vllm_names(raw_params, SAMPLING_KEY_EQUIVALENTS, "sampling parameters")
        raise


def select_adapters(sampling_params: list[SamplingParams], lora_path: Any) -> list[SamplingParams]:
    """Apply a call's `lora_path`, which is one name or has an entry for each prompt."""
    if lora_path is None:
        return sampling_params
    names = broadcast_per_prompt(lora_path, len(sampling_params), "lora_path")
    if not all(isinstance(name, str | None) for name in names):
        raise ValueError("lora_path must be the name of an adapter, None, or a list of those")
    return [
        structs.replace(params, lora_path=name)
        for params, name in zip(sampling_params, names, strict=True)
    ]


def parse_template_variables(
    tools: ToolsArgument, chat_template_kwargs: TemplateArgument, prompt_count: int
) -> list[dict[str, Any] | None]:
    """Return the chat template's variables for each prompt, or None where it has none."""
    if tools is None and chat_template_kwargs is None:
        return [None] * prompt_count
    tool_lists = _broadcast_tools(tools, prompt_count)
    entries = broadcast_per_prompt(chat_template_kwargs, prompt_count, "chat_template_kwargs")
    variables_per_prompt = []
    for tool_list, entry in zip(tool_lists, entries, strict=True):
        if not isinstance(entry, Mapping | None):
            raise ValueError(f"chat_template_kwargs must be a dict, not {type(entry).__name__}")
        variables = dict(entry or {})
        if tool_list:
            if "tools" in variables:
                raise ValueError("give tools either as an argument or in chat_template_kwargs")
            variables["tools"] = list(tool_list)
        variables_per_prompt.append(variables or None)
    return variables_per_prompt


def is_equal(value: Any, other_value: Any) -> bool:
    """Whether two arguments are known to be equal. Arrays are compared by identity."""
    if value is other_value:
        return True
    if type(value) is not type(other_value) or not isinstance(value, (str, list, dict)):
        return False
    try:
        return bool(value == other_value)
    except (ValueError, RuntimeError):  # They contain arrays or tensors, which have no truth value.
        return False


def _broadcast_tools(tools: Any, prompt_count: int) -> list[Any]:
    """A flat list of tools applies to all prompts. A nested one has an entry for each prompt."""
    tool_lists = [tools] * prompt_count
    if isinstance(tools, list | tuple) and tools and isinstance(tools[0], list | tuple | None):
        tool_lists = broadcast_per_prompt(tools, prompt_count, "tools")
    for tool_list in tool_lists:
        if not isinstance(tool_list, list | tuple | None):
            raise ValueError(
                f"tools must be a list of JSON schemas or functions, not {type(tool_list).__name__}"
            )
    return tool_lists


def _is_message_or_token_id(value: Any) -> bool:
    if isinstance(value, (int, float, np.number, Mapping)):
        return True
    return isinstance(value, ARRAY_TYPES) and value.ndim == 0


def _is_token_id_matrix(value: Any) -> bool:
    if not isinstance(value, ARRAY_TYPES) or value.ndim != 2:
        return False
    # NumPy also stores chats of equal length as a two-dimensional array.
    return 0 in value.shape or not isinstance(value[0, 0], Mapping)


def _remove_padding(token_ids: Any, mask: Mask, field: str, mask_field: str) -> list[Any]:
    try:
        token_id_array = _convert_to_numpy(token_ids)
        mask_array = _convert_to_numpy(mask)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{field} and {mask_field} must be integer arrays: {error}") from None
    if token_id_array.shape != mask_array.shape or mask_array.ndim not in (1, 2):
        raise ValueError(
            f"{mask_field} has shape {mask_array.shape} and {field} has shape "
            f"{token_id_array.shape}, but they must be equal, with one or two dimensions"
        )
    is_token = mask_array == 1
    if not (is_token | (mask_array == 0)).all():
        raise ValueError(f"{mask_field} must be true or 1 at tokens, and false or 0 at padding")
    if mask_array.ndim == 1:
        return list(token_id_array[is_token].tolist())
    return [row[row_mask].tolist() for row, row_mask in zip(token_id_array, is_token, strict=True)]


def _convert_to_numpy(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
