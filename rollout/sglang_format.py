"""The result formats of SGLang's calls."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

from rollout.engine.request import OutputOptions, Sample, TokenLogprobs
from rollout.sample_output import (
    get_output_entropies,
    get_output_logprobs,
    get_sampling_logprobs,
    get_sampling_masks,
    iter_version_spans,
)

GenerateResult = dict[str, Any]
LogprobEntry = tuple[float | None, int, None]  # (logprob, token id, token text).


class Outcome(NamedTuple):
    """The result of SGLang's weight and cache calls. This engine raises on failure instead."""

    success: bool
    message: str


def format_result(
    sample: Sample, sample_id: str, return_logprob: bool, latency_seconds: float
) -> GenerateResult:
    """Return `output_ids` and `meta_info` of a sample's result."""
    output_ids = sample.output_token_ids.tolist()
    output_options = sample.request.output_options
    meta_info: dict[str, Any] = {
        "id": sample_id,
        "finish_reason": _format_finish_reason(sample),
        "prompt_tokens": sample.request.prompt_length,
        "completion_tokens": len(output_ids),
        "cached_tokens": sample.cached_token_count,
        "reasoning_tokens": 0,
        "num_retractions": sample.preemption_count,
        "spec_verify_ct": sample.verify_step_count,
        "e2e_latency": latency_seconds,
        "weight_version": sample.weight_version,
        "weight_versions": [
            {"version": version, "start": start, "end": end}
            for version, start, end in iter_version_spans(sample)
        ],
    }
    if output_options.return_entropy:
        meta_info["output_token_entropies"] = get_output_entropies(sample).tolist()
    sampling_masks = get_sampling_masks(sample)
    if sampling_masks is not None:
        meta_info["output_token_sampling_mask"] = [mask.tolist() for mask in sampling_masks]
        meta_info["output_token_sampling_mask_length"] = len(sampling_masks)
        meta_info["output_token_sampling_logprobs"] = get_sampling_logprobs(sample)
    if sample.routed_experts is not None:
        meta_info["routed_experts"] = sample.routed_experts
    if return_logprob:
        meta_info |= _format_input_logprobs(sample)
        output_logprobs = get_output_logprobs(sample).tolist()
        meta_info["output_token_logprobs"] = _make_entries(output_logprobs, output_ids)
        meta_info |= _format_details("output", sample.output_details, output_options)
    return {"output_ids": output_ids, "meta_info": meta_info}


def _format_input_logprobs(sample: Sample) -> dict[str, list[Any]]:
    request = sample.request
    start = request.output_options.logprob_start_len
    token_ids = []
    if start is not None and sample.is_prefilled:
        token_ids = request.prompt_token_ids[start:].tolist()
    if not token_ids:
        return {"input_token_logprobs": []} | _format_details("input", [], request.output_options)

    # In SGLang the first scored position has no logprob, even if it is not the prompt's first.
    details = sample.prompt_details[len(sample.prompt_details) - len(token_ids) + 1 :]
    logprobs = [None, *(detail.logprob for detail in details)]
    fields: dict[str, list[Any]] = {"input_token_logprobs": _make_entries(logprobs, token_ids)}
    for name, positions in _format_details("input", details, request.output_options).items():
        fields[name] = [None, *positions]
    return fields


def _format_details(
    prefix: str, details: list[TokenLogprobs], output_options: OutputOptions
) -> dict[str, list[Any]]:
    """Return the requested lists of alternatives for each position, named with `prefix`."""
    fields: dict[str, list[Any]] = {}
    if output_options.top_logprobs_num:
        fields[f"{prefix}_top_logprobs"] = [
            [(logprob, token_id, None) for logprob, token_id in detail.top_logprobs]
            for detail in details
        ]
    if output_options.token_ids_logprob:
        fields[f"{prefix}_token_ids_logprobs"] = [
            _make_entries(detail.token_ids_logprobs, output_options.token_ids_logprob)
            for detail in details
        ]
    return fields


def _make_entries(logprobs: Iterable[float | None], token_ids: Iterable[int]) -> list[LogprobEntry]:
    return list(zip(logprobs, token_ids, repeat(None)))


def _format_finish_reason(sample: Sample) -> dict[str, Any] | None:
    if sample.finish_reason is None:
        return None
    if sample.finish_reason == "stop":
        return {"type": "stop", "matched": sample.matched_stop}
    if sample.finish_reason == "length":
        return {"type": "length", "length": len(sample.output_token_ids)}
    if sample.error is None:
        return {"type": "abort", "message": "Aborted"}
    return {
        "type": "abort",
        "message": sample.error,
        "status_code": 500,
        "err_type": "InternalServerError",
    }
