"""Converts the arguments of one of verl's `generate` calls to a request for the engine."""

from array import array
from typing import Any

from rollout.engine.request import LogprobKind
from rollout.trainers.verl import VERL
from rollout.trainers.verl.messages import GenerateRequest
from rollout.vllm_sampling import choose_logprob_kind, rename_sampling_keys

# Keys of verl's `sampling_params` that select outputs and do not affect sampling.
OUTPUT_KEYS = frozenset({"logprobs", "prompt_logprobs", "topk_log_probs", "detokenize"})


def build_request(
    config: Any, request_index: int, prompt_ids: list[int], verl_params: dict[str, Any]
) -> GenerateRequest:
    """`config` is verl's `RolloutConfig`, and `verl_params` the call's `sampling_params`."""
    sampling_params = _build_sampling_params(config, verl_params, len(prompt_ids))
    prompt_top_count = verl_params.get("prompt_logprobs")
    output_top_count = verl_params.get("topk_log_probs") or 0
    if output_top_count and (prompt_top_count is not None or verl_params.get("temperature") == 0):
        VERL.raise_unsupported(
            "sampling_params.topk_log_probs",
            output_top_count,
            "it needs a temperature above 0, and no prompt_logprobs",
        )

    logprob_kind: LogprobKind
    if config.logprobs_mode == "raw_logprobs":
        logprob_kind = "raw"
    elif output_top_count:
        # Score centering needs the sampled distribution, and renormalizes the trainer's to match.
        logprob_kind = "sampled"
    else:
        logprob_kind = choose_logprob_kind(sampling_params)
    return GenerateRequest(
        request_index=request_index,
        prompt_bytes=array("i", prompt_ids).tobytes(),
        sampling_params=sampling_params,
        logprob_kind=logprob_kind,
        top_logprob_count=prompt_top_count or output_top_count,
        return_prompt_logprobs=prompt_top_count is not None,
    )


def _build_sampling_params(
    config: Any, verl_params: dict[str, Any], prompt_length: int
) -> dict[str, Any]:
    """verl's agent loops may use vLLM's or SGLang's keys."""
    # As in verl's own servers, later turns get what remains of the combined length limit.
    remaining_token_count = max(config.prompt_length + config.response_length - prompt_length, 0)
    default_params = {
        "max_new_tokens": min(config.response_length, remaining_token_count),
        "repetition_penalty": config.repetition_penalty,
        "ignore_eos": config.ignore_eos,
    }
    requested_params = {
        key: value
        for key, value in verl_params.items()
        if value is not None and key not in OUTPUT_KEYS
    }
    if requested_params.get("n", 1) != 1:
        VERL.raise_unsupported(
            "sampling_params.n", requested_params["n"], "each call returns one sample"
        )
    return default_params | rename_sampling_keys(requested_params)
