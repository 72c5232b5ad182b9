"""JSON encoding of response bodies. Large ones are built without blocking the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

MAX_INLINE_VALUE_COUNT = 16384
SLICE_LENGTH = 256  # list items per call of the encoder, which holds the GIL
RESULT_OVERHEAD_VALUE_COUNT = 32  # the scalar fields of a result
LOGPROB_KEYS = tuple(
    f"{side}_{name}"
    for side in ("input", "output")
    for name in ("token_logprobs", "top_logprobs", "token_ids_logprobs")
)

GenerateResult = dict[str, Any]  # one sample, as `Engine.async_generate` returns it


async def encode_results(results: list[GenerateResult], build_body: Callable[[], Any]) -> bytes:
    """Return `build_body()` as JSON. It runs on a worker thread if `results` are large."""
    if _is_large(results):
        return await asyncio.to_thread(lambda: encode_large_json(build_body()))
    return msgspec.json.encode(build_body())


def encode_large_json(value: Any) -> bytes:
    """Like `msgspec.json.encode`, but in many short calls, between which other threads can run."""
    if isinstance(value, dict):
        encoded_fields = {
            key: msgspec.Raw(encode_large_json(item))
            for key, item in value.items()
            if isinstance(item, dict | list)
        }
        return msgspec.json.encode(value | encoded_fields)
    if not isinstance(value, list) or not value:
        return msgspec.json.encode(value)
    if isinstance(value[0], dict):
        fragments = [encode_large_json(item) for item in value]
    else:
        fragments = [
            msgspec.json.encode(value[start : start + SLICE_LENGTH])[1:-1]  # without the brackets
            for start in range(0, len(value), SLICE_LENGTH)
        ]
    return b"[%b]" % b",".join(fragments)


def _is_large(results: list[GenerateResult]) -> bool:
    value_count = 0
    for result in results:
        meta_info = result["meta_info"]
        value_count += RESULT_OVERHEAD_VALUE_COUNT + meta_info["prompt_tokens"]
        value_count += meta_info["completion_tokens"]
        for key in LOGPROB_KEYS:
            if rows := meta_info.get(key):
                value_count += len(rows) * len(rows[-1] or ())
        value_count += sum(map(len, meta_info.get("output_token_sampling_mask", ())))
        if "routed_experts" in meta_info:
            value_count += meta_info["routed_experts"].size
        if value_count > MAX_INLINE_VALUE_COUNT:
            return True
    return False


def compute_usage(results: Mapping[int, GenerateResult], samples_per_prompt: int) -> dict[str, Any]:
    """Count each prompt once. A token counts as cached only if no sample had to compute it."""
    groups = defaultdict(list)
    for index, result in results.items():
        groups[index // samples_per_prompt].append(result["meta_info"])
    prompt_token_count = 0
    cached_token_count = 0
    completion_token_count = 0
    for group in groups.values():
        prompt_token_count += group[0]["prompt_tokens"]
        cached_token_count += min(meta_info["cached_tokens"] for meta_info in group)
        completion_token_count += sum(meta_info["completion_tokens"] for meta_info in group)
    return {
        "prompt_tokens": prompt_token_count,
        "completion_tokens": completion_token_count,
        "total_tokens": prompt_token_count + completion_token_count,
        "prompt_tokens_details": {"cached_tokens": cached_token_count},
    }
