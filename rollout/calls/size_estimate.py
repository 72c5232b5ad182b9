"""Estimates whether building or formatting a call would block an event loop noticeably.

Small calls stay on the event loop, which keeps their order and saves a thread switch. The costs
are rough CPU times, and the estimates themselves stop as soon as the limit is exceeded.
"""

import math
from collections.abc import Mapping
from typing import Any

from rollout.arguments import ARRAY_TYPES, is_single_prompt
from rollout.engine.request import GRAMMAR_KEYS, MAX_SAMPLE_COUNT
from rollout.media_prompt import get_part_modality
from rollout.request_handle import SampleUpdate
from rollout.sampling_masks import get_max_id_count

MAX_BLOCKING_NANOSECONDS = 20_000_000
SAMPLE_NANOSECONDS = 10_000
CONTAINER_NANOSECONDS = 2_000  # A list, a dict or a string, apart from its content.
CHARACTER_NANOSECONDS = 500
NUMBER_NANOSECONDS = 50
RESULT_VALUE_NANOSECONDS = 200


def count_samples(prompts: Any, sampling_params: Any) -> int:
    """Return the number of samples in a valid call, without validating it. Otherwise return 0."""
    try:
        if isinstance(sampling_params, (list, tuple)):
            sample_count = sum(_get_group_size(entry) for entry in sampling_params)
        else:
            sample_count = _count_prompts(prompts) * _get_group_size(sampling_params)
    except (TypeError, ValueError, OverflowError, LookupError, RuntimeError):
        return 0
    return sample_count if 0 <= sample_count <= MAX_SAMPLE_COUNT else 0


def is_large_call(prompts: Any, sampling_params: Any, token_ids_logprob: Any) -> bool:
    values = [prompts, sampling_params, token_ids_logprob]
    nanoseconds = 0
    while values:
        value = values.pop()
        if value is None or isinstance(value, (int, float)):
            continue
        if isinstance(value, dict) and get_part_modality(value) is not None:
            return True
        if isinstance(value, str):
            nanoseconds += CONTAINER_NANOSECONDS + len(value) * CHARACTER_NANOSECONDS
        elif isinstance(value, (list, tuple, dict)):
            is_numeric = len(value) > 0 and isinstance(next(iter(value)), int)
            nanoseconds += CONTAINER_NANOSECONDS + len(value) * NUMBER_NANOSECONDS
            if not is_numeric and nanoseconds <= MAX_BLOCKING_NANOSECONDS:
                values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, ARRAY_TYPES):
            nanoseconds += CONTAINER_NANOSECONDS + math.prod(value.shape) * NUMBER_NANOSECONDS
        if nanoseconds > MAX_BLOCKING_NANOSECONDS:
            return True

    if _has_grammar(sampling_params):  # It may have to be compiled.
        return True
    sample_count = count_samples(prompts, sampling_params)
    nanoseconds += sample_count * SAMPLE_NANOSECONDS
    if isinstance(token_ids_logprob, (list, tuple)):  # It may be validated once for each prompt.
        nanoseconds += sample_count * len(token_ids_logprob) * NUMBER_NANOSECONDS
    return nanoseconds > MAX_BLOCKING_NANOSECONDS


def is_large_update(update: SampleUpdate) -> bool:
    nanoseconds = 0
    for sample in update.values():
        options = sample.request.output_options
        detail_count = len(sample.output_details) + len(sample.prompt_details)
        values_per_detail = 1 + options.top_logprobs_num + len(options.token_ids_logprob)
        value_count = len(sample.logprobs) + detail_count * values_per_detail
        if options.return_kept_set:
            masks = (detail.sampling_mask for detail in sample.output_details)
            value_count += sum(get_max_id_count(mask) for mask in masks if mask is not None)
        nanoseconds += SAMPLE_NANOSECONDS + value_count * RESULT_VALUE_NANOSECONDS
        if nanoseconds > MAX_BLOCKING_NANOSECONDS:
            return True
    return False


def _has_grammar(sampling_params: Any) -> bool:
    entries = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params]
    return any(
        entry.get(key) is not None
        for entry in entries
        if isinstance(entry, Mapping)
        for key in GRAMMAR_KEYS
    )


def _count_prompts(prompts: Any) -> int:
    return 1 if is_single_prompt(prompts) else len(prompts)


def _get_group_size(sampling_params: Any) -> int:
    group_size = sampling_params.get("n") if isinstance(sampling_params, Mapping) else None
    return 1 if group_size is None else int(group_size)
