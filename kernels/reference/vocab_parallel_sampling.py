"""Gumbel-max sampling from logits that are sharded across ranks by token id."""

import torch
from torch import Tensor

from rollout.kernels.reference.request_state import find_active_tokens
from rollout.kernels.reference.sampling import compute_gumbel_noise, generate_random_bits
from rollout.kernels.tables import INVALID_TOKEN_ID, RequestState, SamplerOutput, TokenBatch

# Replaces -inf where it is subtracted from itself or multiplied by zero.
MIN_VALUE = -1e30


def summarize_logits_shard(
    logits: Tensor,
    token_ids: range,
    tokens: TokenBatch,
    requests: RequestState,
    workspace: Tensor,
    sampled: SamplerOutput,
    summaries: Tensor,
) -> None:
    is_padding = torch.arange(logits.shape[1], device="cpu") >= len(token_ids)
    for token_index in find_active_tokens(tokens):
        row = int(tokens.row[token_index])
        temperature = float(requests.temperature[row])
        raw_logits = logits[token_index].masked_fill(is_padding, -torch.inf)
        is_filtered = raw_logits < sampled.logit_threshold[token_index]
        filtered_logits = raw_logits.masked_fill(is_filtered, -torch.inf)
        scores = filtered_logits / (temperature or 1)
        if temperature:
            bits = generate_random_bits(
                seed=int(requests.seed[row]),
                prefix_hash=int(tokens.prefix_hash[token_index]),
                count=len(raw_logits),
                first_token_id=token_ids.start,
            )
            scores += compute_gumbel_noise(bits)
        best_column = scores.argmax()

        reported_logits = filtered_logits if requests.renormalize_logprobs[row] else raw_logits
        max_logit = raw_logits.max().clamp(min=MIN_VALUE)
        exponents = _compute_exponents(reported_logits, max_logit, requests, row)
        weights = exponents.exp()
        fields = [
            scores[best_column],
            (best_column + token_ids.start).float(),
            max_logit,
            weights.sum(),
            (weights * exponents).sum(),
            raw_logits[best_column],
        ]
        summaries[token_index] = torch.stack(fields)


def sample_from_summaries(
    summaries: Tensor, tokens: TokenBatch, requests: RequestState, sampled: SamplerOutput
) -> None:
    for token_index in find_active_tokens(tokens):
        row = int(tokens.row[token_index])
        scores, ids, max_logits, sums, moments, logits = summaries[:, token_index].unbind(1)
        best_shard = scores.argmax()
        max_logit = max_logits.max()
        shifts = _compute_exponents(max_logits, max_logit, requests, row)
        sum_exp = (sums * shifts.exp()).sum()
        first_moment = ((moments + sums * shifts) * shifts.exp()).sum()
        exponent = _compute_exponents(logits[best_shard], max_logit, requests, row)
        logprob = exponent - sum_exp.log()
        token_id = int(ids[best_shard])
        sampled.token_id[token_index] = token_id if logprob.isfinite() else INVALID_TOKEN_ID
        sampled.logprob[token_index] = logprob
        sampled.entropy[token_index] = sum_exp.log() - first_moment / sum_exp


def _compute_exponents(
    logits: Tensor, max_logit: Tensor, requests: RequestState, row: int
) -> Tensor:
    """Return (`logits` - `max_logit`) divided by the temperature of the row's logprobs."""
    temperature = 1.0 if requests.raw_logprobs[row] else float(requests.temperature[row])
    return ((logits - max_logit) / (temperature or 1)).clamp(min=MIN_VALUE)
