"""Converts vLLM's sampling parameters, which all three trainers use, to the engine's."""

from collections.abc import Mapping
from typing import Any

from rollout.engine.request import parse_sampling_params
from rollout.trainers.support import TrainerCompatibility
from rollout.vllm_sampling import (
    REPETITION_PENALTY_REASON,
    SUPPORTED_KEYS,
    rename_sampling_keys,
)

# Keys that are supported only with the value 1, and the reason.
KEYS_FIXED_AT_ONE = {
    "n": "the trainer sends one request for each sample",
    "repetition_penalty": REPETITION_PENALTY_REASON,
}


def convert_sampling_params(
    vllm_params: Mapping[str, Any], compatibility: TrainerCompatibility
) -> dict[str, Any]:
    """Return the engine's equivalent of `vllm_params`, or raise for a key that has none."""
    supported_params = {}
    for key, value in vllm_params.items():
        is_neutral = value is None or (key in KEYS_FIXED_AT_ONE and value == 1)
        if key in SUPPORTED_KEYS:
            supported_params[key] = value
        elif not is_neutral:
            compatibility.raise_unsupported(key, value, KEYS_FIXED_AT_ONE.get(key, ""))
    params = rename_sampling_keys(supported_params)
    structured_outputs = vllm_params.get("structured_outputs")
    if structured_outputs is not None and parse_sampling_params(params).has_penalty_or_bias:
        compatibility.raise_unsupported(
            "structured_outputs",
            structured_outputs,
            "with a bias or penalty, the logprobs would be normalized over the grammar's mask",
        )
    return params
