"""vLLM's sampling parameters, as trainer adapters and the HTTP server receive them."""

from collections.abc import Mapping
from typing import Any

from rollout.engine.request import LogprobKind, parse_sampling_params
from rollout.structured_outputs import SAMPLING_KEYS_BY_VLLM_NAME, convert_structured_outputs

RENAMED_KEYS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "include_stop_str_in_output": "no_stop_trim",
}
IDENTICAL_KEYS = frozenset(
    {
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
        "logit_bias",
        "stop",
        "stop_token_ids",
        "ignore_eos",
        "skip_special_tokens",
        "spaces_between_special_tokens",
    }
)
SUPPORTED_KEYS = IDENTICAL_KEYS | RENAMED_KEYS.keys() | {"structured_outputs"}
REPETITION_PENALTY_REASON = "vLLM penalizes prompt tokens too, and the engine only generated tokens"


def rename_sampling_keys(vllm_params: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the keys whose names differ, and keep all others as they are."""
    params = {RENAMED_KEYS.get(key, key): value for key, value in vllm_params.items()}
    structured_outputs = params.pop("structured_outputs", None)
    if structured_outputs is not None:
        params |= convert_structured_outputs(structured_outputs)
    return params


def convert_to_vllm_keys(sampling_params: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `rename_sampling_keys`, and omit the keys that are None."""
    params = {key: value for key, value in sampling_params.items() if value is not None}
    for vllm_key, key in RENAMED_KEYS.items():
        if key in params:
            params[vllm_key] = params.pop(key)
    for vllm_key, key in SAMPLING_KEYS_BY_VLLM_NAME.items():
        if key in params:
            params.setdefault("structured_outputs", {})[vllm_key] = params.pop(key)
    return params


def choose_logprob_kind(sampling_params: Mapping[str, Any]) -> LogprobKind:
    """Return the kind of logprobs for a trainer that normalizes over the whole vocabulary.

    `top_k`, `top_p`, `min_p`, `min_new_tokens` and grammars exclude tokens from sampling. Logprobs
    that are normalized over the remaining tokens exceed the trainer's at every position, so the
    importance ratio of a long response approaches 0 and its gradient vanishes.

    A bias or a penalty reweights tokens instead. The importance ratio has to correct for that, so
    it stays in the logprobs.
    """
    return "temperature" if parse_sampling_params(sampling_params).has_penalty_or_bias else "policy"
