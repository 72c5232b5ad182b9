"""Resolved configs and requests for tests that run without a model."""

import itertools
from dataclasses import replace

import numpy as np

from rollout.engine.request import OutputOptions, Request, Sample, SamplingParams
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.tuning import CPU_PROFILE, H100_PROFILE

CPU_LIKE_CONFIG = ResolvedConfig(
    max_running_requests=32,
    max_prefill_tokens=64,
    max_decode_tokens=1 << 20,
    context_length=400,
    page_count=400,
    page_size=16,
    device_profile=CPU_PROFILE,
    use_cuda_graphs=False,
    multi_step_token_budget=0,
    decode_tile_tokens=16,
    prefill_tile_tokens=128,
    parallel_row_item_count=2,
    parallel_prefix_item_count=1,
)
GPU_LIKE_CONFIG = replace(
    CPU_LIKE_CONFIG,
    max_prefill_tokens=256,
    device_profile=H100_PROFILE,
    use_cuda_graphs=True,
    multi_step_token_budget=1000,
    decode_tile_tokens=10,
    prefill_tile_tokens=21,
    parallel_row_item_count=528,
    parallel_prefix_item_count=132,
)

_request_ids = itertools.count()


def make_request(prompt, max_new_tokens, seed=0, stop_token_ids=(), stop=(), cache_salt=None):
    """Return a request with a new id."""
    return Request(
        request_id=next(_request_ids),
        prompt_token_ids=np.array(prompt, np.int32),
        sampling_params=SamplingParams(stop=stop),
        output_options=OutputOptions(),
        seed=seed,
        max_length=len(prompt) + max_new_tokens,
        stop_token_ids=stop_token_ids,
        cache_salt=cache_salt,
    )


def make_samples(requests):
    return [Sample(request=request, token_ids=request.prompt_token_ids) for request in requests]
