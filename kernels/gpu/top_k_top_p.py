"""Top-k, top-p and min-p as one logit threshold for each token, computed by bisection.

The first pass takes the maximum logit in each of 2,048 lanes. The threshold of those maxima is a
lower bound for that of all logits. The second pass copies the few logits at or above the bound to
a candidate list, and the bisection reads only that list. If the list overflows, it reads all
logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.constants import PADDING_INDEX
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.tables import RequestState, TokenBatch
from rollout.kernels.workspace import MAX_CANDIDATE_COUNT, view_workspace

# A sort key is an int32 that has the same order as the float that it encodes.
NEGATIVE_INFINITY_KEY = tl.constexpr(-0x7F800001)
POSITIVE_INFINITY_KEY = tl.constexpr(0x7F800000)


def compute_top_k_top_p_thresholds(
    logits: Tensor, tokens: TokenBatch, requests: RequestState, workspace: Tensor, out: Tensor
) -> None:
    token_count, vocab_size = logits.shape
    candidates = view_workspace(workspace, torch.float32, token_count, MAX_CANDIDATE_COUNT)
    launch_kernel(
        _top_k_top_p_kernel,
        (token_count,),
        logits,
        tokens,
        requests,
        candidates,
        out,
        VOCAB_SIZE=vocab_size,
        LOGITS_STRIDE=logits.stride(0),
        MAX_CANDIDATE_COUNT=MAX_CANDIDATE_COUNT,
        BLOCK_SIZE=2048,
    )


@triton.jit
def _decode_sort_key(key: tl.tensor) -> tl.tensor:
    bits = key.to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _sum_weights(
    threshold: tl.tensor,
    logits_ptr: tl.tensor,
    logit_count: tl.tensor,
    max_logit: tl.tensor,
    scale: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Sum exp((logit - max_logit) * scale) over the logits >= `threshold`. Scale 0 counts them."""
    accumulator = tl.zeros((BLOCK_SIZE,), tl.float32)
    for start in range(0, logit_count, BLOCK_SIZE):
        offsets = start + tl.arange(0, BLOCK_SIZE)
        logits = tl.load(logits_ptr + offsets, mask=offsets < logit_count, other=-float("inf"))
        is_included = (logits >= threshold) & (logits > -float("inf"))
        accumulator += tl.where(is_included, tl.exp((logits - max_logit) * scale), 0.0)
    return tl.sum(accumulator)


@triton.jit
def _bisect_threshold(
    min_weight: tl.tensor,
    logits_ptr: tl.tensor,
    logit_count: tl.tensor,
    max_logit: tl.tensor,
    scale: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the largest threshold whose `_sum_weights` is at least `min_weight`, or -inf."""
    low = tl.full((), NEGATIVE_INFINITY_KEY, tl.int64)
    high = tl.full((), POSITIVE_INFINITY_KEY, tl.int64)
    for _ in range(32):
        middle = (low + high) >> 1
        threshold = _decode_sort_key(middle)
        weight = _sum_weights(threshold, logits_ptr, logit_count, max_logit, scale, BLOCK_SIZE)
        is_sufficient = weight >= min_weight
        low = tl.where(is_sufficient, middle, low)
        high = tl.where(is_sufficient, high, middle)
    return _decode_sort_key(low)


@triton.jit
def _collect_candidates(
    lower_bound: tl.tensor,
    logits_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MAX_CANDIDATE_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Count the logits >= `lower_bound`, and copy them to the candidate list while they fit."""
    count = tl.zeros((), tl.int32)
    for start in tl.range(0, VOCAB_SIZE, BLOCK_SIZE, num_stages=4):
        ids = start + tl.arange(0, BLOCK_SIZE)
        logits = tl.load(logits_ptr + ids, mask=ids < VOCAB_SIZE, other=-float("inf"))
        flags = ((logits >= lower_bound) & (logits > -float("inf"))).to(tl.int32)
        block_count = tl.sum(flags)
        if (block_count > 0) & (count + block_count <= MAX_CANDIDATE_COUNT):
            tl.store(candidates_ptr + count + tl.cumsum(flags) - 1, logits, mask=flags != 0)
        count += block_count
    return count


@triton.jit
def _top_k_top_p_kernel(
    all_logits_ptr: tl.tensor,
    tokens: TokenBatch,
    requests: RequestState,
    all_candidates_ptr: tl.tensor,
    out_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    MAX_CANDIDATE_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    wait_for_inputs()
    row = tl.load(tokens.row + token)
    has_request = row != PADDING_INDEX
    top_k = tl.load(requests.top_k + row, mask=has_request, other=0).to(tl.float32)
    top_p = tl.load(requests.top_p + row, mask=has_request, other=1.0)
    min_p = tl.load(requests.min_p + row, mask=has_request, other=0.0)
    threshold = tl.full((), -float("inf"), tl.float32)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        logits_ptr = all_logits_ptr + token.to(tl.int64) * LOGITS_STRIDE
        candidates_ptr = all_candidates_ptr + token * MAX_CANDIDATE_COUNT
        temperature = tl.load(requests.temperature + row)
        inverse_temperature = 1 / temperature
        lanes = tl.arange(0, BLOCK_SIZE)
        lane_maxes = tl.full((BLOCK_SIZE,), -float("inf"), tl.float32)
        for start in tl.range(0, VOCAB_SIZE, BLOCK_SIZE, num_stages=4):
            mask = start + lanes < VOCAB_SIZE
            logits = tl.load(logits_ptr + start + lanes, mask=mask, other=-float("inf"))
            lane_maxes = tl.maximum(lane_maxes, logits)
        max_logit = tl.max(lane_maxes)

        if (top_k > 0) | (top_p < 1):
            tl.store(candidates_ptr + lanes, lane_maxes)
            tl.debug_barrier()
            # The first filter is top-k if it is set, and otherwise top-p.
            min_weight = top_k
            scale = tl.where(top_k > 0, 0.0, inverse_temperature)
            if top_k == 0:
                min_weight = top_p * _sum_weights(
                    threshold, logits_ptr, VOCAB_SIZE, max_logit, inverse_temperature, BLOCK_SIZE
                )
            lower_bound = _bisect_threshold(
                min_weight, candidates_ptr, BLOCK_SIZE, max_logit, scale, BLOCK_SIZE
            )
            tl.debug_barrier()
            count = _collect_candidates(
                lower_bound, logits_ptr, candidates_ptr, VOCAB_SIZE, MAX_CANDIDATE_COUNT, BLOCK_SIZE
            )
            tl.debug_barrier()
            search_ptr = candidates_ptr
            if count > MAX_CANDIDATE_COUNT:
                search_ptr = logits_ptr
                count = tl.full((), VOCAB_SIZE, tl.int32)
            # Sums in another order round differently, so each result is clamped to its lower bound.
            threshold = tl.maximum(
                lower_bound,
                _bisect_threshold(min_weight, search_ptr, count, max_logit, scale, BLOCK_SIZE),
            )
            if (top_k > 0) & (top_p < 1):
                min_weight = top_p * _sum_weights(
                    threshold, search_ptr, count, max_logit, inverse_temperature, BLOCK_SIZE
                )
                top_p_threshold = _bisect_threshold(
                    min_weight, search_ptr, count, max_logit, inverse_temperature, BLOCK_SIZE
                )
                threshold = tl.maximum(threshold, top_p_threshold)
        threshold = tl.maximum(threshold, max_logit + temperature * tl.log(min_p))
    tl.store(out_ptr + token, threshold)
