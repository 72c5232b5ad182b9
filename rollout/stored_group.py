"""The pickled state of a `PartialGroup`: versioned plain data that names no class.

The keys below are a file format. To change them, increment `FORMAT_VERSION` and migrate the
earlier versions.
"""

from typing import Any

import numpy as np
from msgspec import structs

from rollout.engine.media import PromptMedia
from rollout.engine.request import OutputOptions, Request, Sample, SamplingParams, TokenLogprobs
from rollout.stored_media import decode_media, encode_media

FORMAT_VERSION = 2

State = dict[str, Any]


def encode_group(label: Any, samples: list[Sample], weights_id: str | None) -> State:
    media = samples[0].request.media  # The samples of a group have one prompt.
    return {
        "format_version": FORMAT_VERSION,
        "media": None if media is None else encode_media(media),
        "label": label,
        "weights_id": weights_id,
        "samples": [_encode_sample(sample) for sample in samples],
    }


def decode_group(state: State) -> dict[str, Any]:
    """Return the fields of the `PartialGroup` that any supported version stored as `state`."""
    if "format_version" not in state:
        state = migrate_legacy_state(state)
    if state["format_version"] == 1:
        state = state | {"format_version": 2, "media": None}
    if state["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"this PartialGroup was stored with format_version={state['format_version']!r}, but "
            f"the installed rollout-engine reads only up to format_version={FORMAT_VERSION}"
        )
    media = None if state["media"] is None else decode_media(state["media"])
    return {
        "label": state["label"],
        "weights_id": state["weights_id"],
        "samples": [_decode_sample(sample, media) for sample in state["samples"]],
    }


def migrate_legacy_state(state: State) -> State:
    """Convert version 0.2.0's state, made of `rollout.engine.requests` records, to version 1."""
    return {
        "format_version": 1,
        "label": state["label"],
        "weights_id": None,
        "samples": [_migrate_sample(sample) for sample in state["samples"]],
    }


def _encode_sample(sample: Sample) -> State:
    request = sample.request
    return {
        "request_id": request.request_id,
        "prompt_length": request.prompt_length,
        "sampling_params": structs.asdict(request.sampling_params),
        "output_options": structs.asdict(request.output_options),
        "seed": request.seed,
        "max_length": request.max_length,
        "stop_token_ids": request.stop_token_ids,
        "cache_salt": request.cache_salt,
        "token_ids": _encode_array(sample.token_ids),
        "logprobs": _encode_array(sample.logprobs),
        "entropies": _encode_array(sample.entropies),
        "version_spans": [(version, int(end)) for version, end in sample.version_spans],
        "output_details": [_encode_detail(detail) for detail in sample.output_details],
        "prompt_details": [_encode_detail(detail) for detail in sample.prompt_details],
        "routed_experts": _encode_optional_array(sample.routed_experts),
        "is_prefilled": sample.is_prefilled,
        "cached_token_count": int(sample.cached_token_count),
        "preemption_count": int(sample.preemption_count),
        "verify_step_count": int(sample.verify_step_count),
        "accepted_draft_count": int(sample.accepted_draft_count),
        "finish_reason": sample.finish_reason,
        "matched_stop": sample.matched_stop,
        "error": sample.error,
        "weight_version": sample.weight_version,
    }


def _decode_sample(state: State, media: PromptMedia | None) -> Sample:
    token_ids = _decode_array(state["token_ids"])
    request = Request(
        request_id=state["request_id"],
        prompt_token_ids=token_ids[: state["prompt_length"]],
        sampling_params=SamplingParams(**state["sampling_params"]),
        output_options=OutputOptions(**state["output_options"]),
        seed=state["seed"],
        max_length=state["max_length"],
        stop_token_ids=state["stop_token_ids"],
        cache_salt=state["cache_salt"],
        media=media,
    )
    return Sample(
        request=request,
        token_ids=token_ids,
        logprobs=_decode_array(state["logprobs"]),
        entropies=_decode_array(state["entropies"]),
        version_spans=tuple(state["version_spans"]),
        output_details=[_decode_detail(detail) for detail in state["output_details"]],
        prompt_details=[_decode_detail(detail) for detail in state["prompt_details"]],
        routed_experts=_decode_optional_array(state["routed_experts"]),
        is_prefilled=state["is_prefilled"],
        cached_token_count=state["cached_token_count"],
        preemption_count=state["preemption_count"],
        verify_step_count=state["verify_step_count"],
        accepted_draft_count=state["accepted_draft_count"],
        finish_reason=state["finish_reason"],
        matched_stop=state["matched_stop"],
        error=state["error"],
        weight_version=state["weight_version"],
    )


def _migrate_sample(record: Any) -> State:
    _, fields = record.state  # A class with slots is pickled as (None, values by slot name).
    request_fields = fields["request"].state  # A frozen one is pickled as a list of values.
    request_id, prompt, sampling_params, output_options, seed, max_length, stop_ids = request_fields
    return {
        "request_id": request_id,
        "prompt_length": len(prompt),
        "sampling_params": sampling_params.state,
        "output_options": output_options.state,
        "seed": seed,
        "max_length": max_length,
        "stop_token_ids": stop_ids,
        "cache_salt": None,
        "token_ids": _encode_array(fields["tokens"]),
        "logprobs": _encode_array(fields["logprobs"]),
        "entropies": _encode_array(fields["entropies"]),
        "version_spans": fields["versions"],
        "output_details": [_migrate_detail(detail) for detail in fields["details"]],
        "prompt_details": [_migrate_detail(detail) for detail in fields["prompt_details"]],
        "routed_experts": _encode_optional_array(fields["routes"]),
        "is_prefilled": fields["prefilled"],
        "cached_token_count": fields["cached_tokens"],
        "preemption_count": fields["preemptions"],
        "verify_step_count": fields["checks"],
        "accepted_draft_count": fields["accepted"],
        "finish_reason": fields["finish_reason"],
        "matched_stop": fields["matched"],
        "error": fields["error"],
        "weight_version": fields["weight_version"],
    }


def _encode_detail(detail: TokenLogprobs) -> State:
    return {
        "logprob": detail.logprob,
        "entropy": detail.entropy,
        "top_logprobs": detail.top_logprobs,
        "token_ids_logprobs": detail.token_ids_logprobs,
        "sampling_mask": _encode_optional_array(detail.sampling_mask),
        "sampling_logprob": detail.sampling_logprob,
    }


def _decode_detail(state: State) -> TokenLogprobs:
    return TokenLogprobs(
        logprob=state["logprob"],
        entropy=state["entropy"],
        top_logprobs=state["top_logprobs"],
        token_ids_logprobs=state["token_ids_logprobs"],
        sampling_mask=_decode_optional_array(state["sampling_mask"]),
        sampling_logprob=state.get("sampling_logprob"),  # Older states have none.
    )


def _migrate_detail(record: Any) -> State:
    logprob, entropy, top_logprobs, token_ids_logprobs, sampling_mask = record.state
    return {
        "logprob": logprob,
        "entropy": entropy,
        "top_logprobs": top_logprobs,
        "token_ids_logprobs": token_ids_logprobs,
        "sampling_mask": _encode_optional_array(sampling_mask),
    }


def _encode_array(array: np.ndarray) -> State:
    return {"dtype": array.dtype.str, "shape": array.shape, "data": array.tobytes()}


def _decode_array(state: State) -> np.ndarray:
    return np.frombuffer(state["data"], state["dtype"]).reshape(state["shape"]).copy()


def _encode_optional_array(array: np.ndarray | None) -> State | None:
    return None if array is None else _encode_array(array)


def _decode_optional_array(state: State | None) -> np.ndarray | None:
    return None if state is None else _decode_array(state)
