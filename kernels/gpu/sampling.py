"""Gumbel-max sampling, with the sample's logprob and the entropy, in one pass over the logits.

The first kernel reduces each chunk of the vocabulary to a few statistics, and the second reduces
those to the result.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.constants import INVALID_TOKEN_ID, PADDING_INDEX
from rollout.kernels.gpu.fast_math import fast_log
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.reference import sampling as reference_sampling
from rollout.kernels.tables import RequestState, SamplerOutput, TokenBatch
from rollout.kernels.workspace import view_workspace

PHILOX_ROUNDS = tl.constexpr(reference_sampling.PHILOX_ROUNDS)
MAX_UNIFORM = tl.constexpr(reference_sampling.MAX_UNIFORM)
LN_2 = tl.constexpr(math.log(2))
_CHUNK_SIZE = 1024

# The fp32 statistics of one chunk, where z = (logit - max_logit) / temperature.
BEST_SCORE_FIELD = tl.constexpr(0)
BEST_ID_FIELD = tl.constexpr(1)
MAX_LOGIT_FIELD = tl.constexpr(2)
SUM_EXP_FIELD = tl.constexpr(3)  # sum(exp(z))
FIRST_MOMENT_FIELD = tl.constexpr(4)  # sum(z * exp(z)), for the entropy
FIELD_COUNT = tl.constexpr(5)


def sample_tokens(
    logits: Tensor,
    tokens: TokenBatch,
    requests: RequestState,
    workspace: Tensor,
    sampled: SamplerOutput,
) -> None:
    token_count, vocab_size = logits.shape
    stats = compute_chunk_stats(logits, range(vocab_size), tokens, requests, workspace, sampled)
    chunk_count = stats.shape[1]
    launch_kernel(
        _reduce_chunks_kernel,
        (token_count,),
        logits,
        tokens,
        requests,
        sampled,
        stats,
        LOGITS_STRIDE=logits.stride(0),
        CHUNK_COUNT=chunk_count,
        BLOCK_CHUNKS=triton.next_power_of_2(chunk_count),
        num_warps=1,
    )


def compute_chunk_stats(
    logits: Tensor,
    token_ids: range,
    tokens: TokenBatch,
    requests: RequestState,
    workspace: Tensor,
    sampled: SamplerOutput,
) -> Tensor:
    """Return [tokens, chunks, FIELD_COUNT] for the logits of `token_ids`, which may be empty.

    `BEST_ID_FIELD` is a column of `logits`, and so is relative to `token_ids.start`.
    """
    token_count = len(logits)
    chunk_count = max(triton.cdiv(len(token_ids), _CHUNK_SIZE), 1)
    stats = view_workspace(workspace, torch.float32, token_count, chunk_count, FIELD_COUNT.value)
    launch_kernel(
        _chunk_stats_kernel,
        (chunk_count, token_count),
        logits,
        tokens,
        requests,
        sampled,
        stats,
        LOGITS_STRIDE=logits.stride(0),
        FIRST_TOKEN_ID=token_ids.start,
        VOCAB_SIZE=len(token_ids),
        CHUNK_SIZE=_CHUNK_SIZE,
        num_warps=1,
    )
    return stats


@triton.jit
def compute_gumbel_noise(bits: tl.tensor) -> tl.tensor:
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, MAX_UNIFORM)
    # For a small u, 1 - u would lose the noise's upper tail, so use the series of -log(1 - u).
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -fast_log(tl.where(uniform < 1 / 32, series, -fast_log(1 - uniform)))


@triton.jit
def generate_random_bits(
    seed: tl.tensor, prefix_hash: tl.tensor, counters: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return four tensors. Tensor i has the random bits of the token ids `4 * counters + i`."""
    zeros = tl.zeros(counters.shape, tl.uint32)
    hash_low = zeros + prefix_hash.to(tl.uint32)
    hash_high = zeros + (prefix_hash >> 32).to(tl.uint32)
    return tl.philox(seed, counters.to(tl.uint32), zeros, hash_low, hash_high, PHILOX_ROUNDS)


@triton.jit
def invert_temperature(temperature: tl.tensor) -> tl.tensor:
    return 1 / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def load_logprob_scale(requests: RequestState, row: tl.tensor) -> tl.tensor:
    """Return the inverse temperature at which the row's logprobs are reported."""
    is_raw = tl.load(requests.raw_logprobs + row) != 0
    return tl.where(is_raw, 1.0, invert_temperature(tl.load(requests.temperature + row)))


@triton.jit
def _chunk_stats_kernel(
    logits_ptr: tl.tensor,
    tokens: TokenBatch,
    requests: RequestState,
    sampled: SamplerOutput,
    stats_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    FIRST_TOKEN_ID: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    token = tl.program_id(1)
    wait_for_inputs()
    row = tl.load(tokens.row + token)
    if row == PADDING_INDEX:
        return
    ids = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    id_mask = ids < VOCAB_SIZE
    logit_ptrs = logits_ptr + token.to(tl.int64) * LOGITS_STRIDE + ids
    logits = tl.load(logit_ptrs, mask=id_mask, other=-float("inf"))
    temperature = tl.load(requests.temperature + row)
    threshold = tl.load(sampled.logit_threshold + token)
    counters = chunk * (CHUNK_SIZE // 4) + tl.arange(0, CHUNK_SIZE // 4)
    counters += FIRST_TOKEN_ID // 4
    seed = tl.load(requests.seed + row)
    prefix_hash = tl.load(tokens.prefix_hash + token)
    bits0, bits1, bits2, bits3 = generate_random_bits(seed, prefix_hash, counters)
    bits = tl.interleave(tl.interleave(bits0, bits2), tl.interleave(bits1, bits3))
    noise = compute_gumbel_noise(bits)

    # Greedy rows multiply the noise by 0.
    scores = logits * invert_temperature(temperature) + noise * (temperature > 0).to(tl.float32)
    scores = tl.where(logits >= threshold, scores, -float("inf"))
    best_score = tl.max(scores)

    # The distribution of the reported logprobs. A NaN logit fails the comparison with `min_logit`,
    # so it propagates to the sum.
    max_logit = tl.maximum(tl.max(logits), -1e30)
    should_renormalize = tl.load(requests.renormalize_logprobs + row) != 0
    min_logit = tl.maximum(tl.where(should_renormalize, threshold, -float("inf")), -3e38)
    is_filtered = logits < min_logit
    exponents = (logits - max_logit) * (load_logprob_scale(requests, row) / LN_2)
    exponents = tl.where(is_filtered, -1e30, exponents)
    weights = tl.exp2(exponents)

    out_ptr = stats_ptr + (token * tl.num_programs(0) + chunk) * FIELD_COUNT
    tl.store(out_ptr + BEST_SCORE_FIELD, best_score)
    best_id = tl.min(tl.where(scores == best_score, ids, VOCAB_SIZE))
    tl.store(out_ptr + BEST_ID_FIELD, best_id.to(tl.float32))
    tl.store(out_ptr + MAX_LOGIT_FIELD, max_logit)
    tl.store(out_ptr + SUM_EXP_FIELD, tl.sum(weights))
    tl.store(out_ptr + FIRST_MOMENT_FIELD, tl.sum(weights * tl.maximum(exponents, -1e30)) * LN_2)


@triton.jit
def _reduce_chunks_kernel(
    logits_ptr: tl.tensor,
    tokens: TokenBatch,
    requests: RequestState,
    sampled: SamplerOutput,
    stats_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    wait_for_inputs()
    row = tl.load(tokens.row + token)
    if row == PADDING_INDEX:
        return
    inverse_temperature = load_logprob_scale(requests, row)
    best_score, token_id, max_logit, sum_exp, first_moment, logit = merge_chunks(
        logits_ptr, stats_ptr, token, inverse_temperature, LOGITS_STRIDE, CHUNK_COUNT, BLOCK_CHUNKS
    )
    token_id = tl.where(is_valid_sample(best_score, sum_exp), token_id, INVALID_TOKEN_ID)
    exponent = (logit - max_logit) * inverse_temperature
    store_sample(sampled, token, token_id, exponent, sum_exp, first_moment)


@triton.jit
def merge_chunks(
    logits_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    token: tl.tensor,
    inverse_temperature: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the fields for all chunks of `token`, and then the logit of the best column."""
    chunks = tl.arange(0, BLOCK_CHUNKS)
    chunk_ptrs = stats_ptr + (token * CHUNK_COUNT + chunks) * FIELD_COUNT
    best_score, best_column, max_logit, sum_exp, first_moment = merge_stats(
        chunk_ptrs, chunks < CHUNK_COUNT, inverse_temperature
    )
    is_valid = is_valid_sample(best_score, sum_exp)
    logit_ptr = logits_ptr + token.to(tl.int64) * LOGITS_STRIDE + best_column
    best_logit = tl.load(logit_ptr, mask=is_valid, other=0.0)
    return best_score, best_column, max_logit, sum_exp, first_moment, best_logit


@triton.jit
def merge_stats(
    stats_ptrs: tl.tensor, mask: tl.tensor, inverse_temperature: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the fields for the union of disjoint ranges of the vocabulary, in field order."""
    scores = tl.load(stats_ptrs + BEST_SCORE_FIELD, mask=mask, other=-float("inf"))
    ids = tl.load(stats_ptrs + BEST_ID_FIELD, mask=mask, other=0.0)
    maxes = tl.load(stats_ptrs + MAX_LOGIT_FIELD, mask=mask, other=-float("inf"))
    max_logit = tl.max(maxes)
    # Rescale each range's sums from its maximum to the maximum of all ranges.
    shifts = tl.maximum((maxes - max_logit) * inverse_temperature, -1e30)
    sums = tl.load(stats_ptrs + SUM_EXP_FIELD, mask=mask, other=0.0) * tl.exp(shifts)
    moments = tl.load(stats_ptrs + FIRST_MOMENT_FIELD, mask=mask, other=0.0) * tl.exp(shifts)
    first_moment = tl.sum(moments + sums * shifts)
    sum_exp = tl.sum(sums)
    best_score = tl.max(scores)
    best_id = tl.min(tl.where(scores == best_score, ids, 1e9)).to(tl.int32)
    return best_score, best_id, max_logit, sum_exp, first_moment


@triton.jit
def is_valid_sample(best_score: tl.tensor, sum_exp: tl.tensor) -> tl.tensor:
    """False if a logit is NaN or +inf, or if all logits are -inf."""
    return (sum_exp > 0) & (best_score > -float("inf"))


@triton.jit
def store_sample(
    sampled: SamplerOutput,
    token: tl.tensor,
    token_id: tl.tensor,
    exponent: tl.tensor,
    sum_exp: tl.tensor,
    first_moment: tl.tensor,
) -> None:
    """`exponent` is the sampled token's z."""
    tl.store(sampled.token_id + token, token_id)
    tl.store(sampled.logprob + token, exponent - tl.log(sum_exp))
    tl.store(sampled.entropy + token, tl.log(sum_exp) - first_moment / sum_exp)
