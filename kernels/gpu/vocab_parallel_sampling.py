"""Gumbel-max sampling from logits that are sharded across ranks by token id.

A shard's summary has the fields of a chunk's statistics, and then the logit of its best id.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import tables
from rollout.kernels.gpu.constants import INVALID_TOKEN_ID, PADDING_INDEX
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.sampling import (
    BEST_ID_FIELD,
    BEST_SCORE_FIELD,
    FIRST_MOMENT_FIELD,
    MAX_LOGIT_FIELD,
    SUM_EXP_FIELD,
    compute_chunk_stats,
    is_valid_sample,
    load_logprob_scale,
    merge_chunks,
    merge_stats,
    store_sample,
)
from rollout.kernels.tables import RequestState, SamplerOutput, TokenBatch

BEST_LOGIT_FIELD = tl.constexpr(5)
SUMMARY_FIELD_COUNT = tl.constexpr(tables.SHARD_SUMMARY_FIELD_COUNT)


def summarize_logits_shard(
    logits: Tensor,
    token_ids: range,
    tokens: TokenBatch,
    requests: RequestState,
    workspace: Tensor,
    sampled: SamplerOutput,
    summaries: Tensor,
) -> None:
    stats = compute_chunk_stats(logits, token_ids, tokens, requests, workspace, sampled)
    token_count, chunk_count, _ = stats.shape
    launch_kernel(
        _summarize_shard_kernel,
        (token_count,),
        logits,
        tokens,
        requests,
        stats,
        summaries,
        LOGITS_STRIDE=logits.stride(0),
        FIRST_TOKEN_ID=token_ids.start,
        CHUNK_COUNT=chunk_count,
        BLOCK_CHUNKS=triton.next_power_of_2(chunk_count),
        num_warps=1,
    )


def sample_from_summaries(
    summaries: Tensor, tokens: TokenBatch, requests: RequestState, sampled: SamplerOutput
) -> None:
    shard_count, token_count, _ = summaries.shape
    launch_kernel(
        _merge_summaries_kernel,
        (token_count,),
        summaries,
        tokens,
        requests,
        sampled,
        SHARD_COUNT=shard_count,
        BLOCK_SHARDS=triton.next_power_of_2(shard_count),
        num_warps=1,
    )


@triton.jit
def _summarize_shard_kernel(
    logits_ptr: tl.tensor,
    tokens: TokenBatch,
    requests: RequestState,
    stats_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    FIRST_TOKEN_ID: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    wait_for_inputs()
    row = tl.load(tokens.row + token)
    if row == PADDING_INDEX:
        return
    inverse_temperature = load_logprob_scale(requests, row)
    best_score, best_column, max_logit, sum_exp, first_moment, best_logit = merge_chunks(
        logits_ptr, stats_ptr, token, inverse_temperature, LOGITS_STRIDE, CHUNK_COUNT, BLOCK_CHUNKS
    )
    out_ptr = summaries_ptr + token * SUMMARY_FIELD_COUNT
    tl.store(out_ptr + BEST_SCORE_FIELD, best_score)
    tl.store(out_ptr + BEST_ID_FIELD, (best_column + FIRST_TOKEN_ID).to(tl.float32))
    tl.store(out_ptr + MAX_LOGIT_FIELD, max_logit)
    tl.store(out_ptr + SUM_EXP_FIELD, sum_exp)
    tl.store(out_ptr + FIRST_MOMENT_FIELD, first_moment)
    tl.store(out_ptr + BEST_LOGIT_FIELD, best_logit)


@triton.jit
def _merge_summaries_kernel(
    summaries_ptr: tl.tensor,
    tokens: TokenBatch,
    requests: RequestState,
    sampled: SamplerOutput,
    SHARD_COUNT: tl.constexpr,
    BLOCK_SHARDS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    wait_for_inputs()
    row = tl.load(tokens.row + token)
    if row == PADDING_INDEX:
        return
    shards = tl.arange(0, BLOCK_SHARDS)
    mask = shards < SHARD_COUNT
    summary_ptrs = summaries_ptr + (shards * tl.num_programs(0) + token) * SUMMARY_FIELD_COUNT
    inverse_temperature = load_logprob_scale(requests, row)
    best_score, token_id, max_logit, sum_exp, first_moment = merge_stats(
        summary_ptrs, mask, inverse_temperature
    )
    ids = tl.load(summary_ptrs + BEST_ID_FIELD, mask=mask, other=-1.0).to(tl.int32)
    logits = tl.load(summary_ptrs + BEST_LOGIT_FIELD, mask=mask, other=0.0)
    logit = tl.sum(tl.where(ids == token_id, logits, 0.0))
    token_id = tl.where(is_valid_sample(best_score, sum_exp), token_id, INVALID_TOKEN_ID)
    exponent = (logit - max_logit) * inverse_temperature
    store_sample(sampled, token, token_id, exponent, sum_exp, first_moment)
