"""The result of one sample of `Engine.submit_batch`: arrays, with no Python object per token."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rollout.batch import SampleError
from rollout.engine.request import FinishReason, Sample, TokenIds
from rollout.sample_output import (
    TopLogprobs,
    get_output_logprobs,
    get_sampling_masks,
    stack_top_logprobs,
)
from rollout.sampling_masks import SamplingMasks


@dataclass(slots=True, kw_only=True)
class SampleResult:
    """A finished, aborted or failed sample, or a rejected prompt.

    Attributes:
        error: The ValueError of a rejected prompt, or the SampleError of a failed sample. The
            finish reason is then "abort".
        token_ids: The output, including the stop token if there was one.
        sampling_masks: For each output token, the ids that it was sampled from. None without
            truncation.
        prompt_logprobs: Entry t is the logprob of prompt token t + 1. None if it was not requested
            or if the sample was aborted before its prefill.
    """

    prompt_index: int
    finish_reason: FinishReason
    error: Exception | None = None
    token_ids: TokenIds = field(default_factory=lambda: np.empty(0, np.int32))
    logprobs: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    weight_version: str = ""
    preemption_count: int = 0
    cached_token_count: int = 0
    routed_experts: np.ndarray | None = None
    sampling_masks: SamplingMasks | None = None
    top_logprobs: TopLogprobs | None = None
    prompt_logprobs: NDArray[np.float32] | None = None
    prompt_top_logprobs: TopLogprobs | None = None

    @classmethod
    def from_sample(cls, sample: Sample, prompt_index: int) -> "SampleResult":
        output_options = sample.request.output_options
        top_count = output_options.top_logprobs_num
        result = cls(
            prompt_index=prompt_index,
            finish_reason=sample.finish_reason or "abort",
            token_ids=sample.output_token_ids,
            logprobs=get_output_logprobs(sample),
            weight_version=sample.weight_version,
            preemption_count=sample.preemption_count,
            cached_token_count=sample.cached_token_count,
            routed_experts=sample.routed_experts,
            sampling_masks=get_sampling_masks(sample),
        )
        if top_count > 0:
            result.top_logprobs = stack_top_logprobs(sample.output_details, top_count)
        if sample.error is not None:
            result.error = SampleError(f"the sample failed: {sample.error}")
        if output_options.logprob_start_len is not None and sample.is_prefilled:
            details = sample.prompt_details
            result.prompt_logprobs = np.array([detail.logprob for detail in details], np.float32)
            if top_count > 0:
                result.prompt_top_logprobs = stack_top_logprobs(details, top_count)
        return result
