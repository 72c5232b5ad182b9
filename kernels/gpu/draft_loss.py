"""The draft model's training loss and its gradient, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

# The value of masked logits. It is finite so that its product with a probability of 0 is 0.
MASKED_LOGIT = tl.constexpr(-1e30)


def compute_draft_loss(
    logits: Tensor,
    target_probs: Tensor,
    token_weights: Tensor,
    cross_entropy_weight: Tensor,
    logit_gradients: Tensor,
) -> Tensor:
    token_count, vocab_size = logits.shape
    metrics = logits.new_empty(2, token_count)
    _draft_loss_kernel[(token_count,)](
        logits,
        target_probs,
        token_weights,
        cross_entropy_weight,
        logit_gradients,
        metrics,
        VOCAB_SIZE=vocab_size,
        BLOCK_SIZE=4096,
        num_warps=8,
    )
    return metrics


@triton.jit
def _draft_loss_kernel(
    logits_ptr: tl.tensor,
    target_probs_ptr: tl.tensor,
    token_weights_ptr: tl.tensor,
    cross_entropy_weight_ptr: tl.tensor,
    logit_gradients_ptr: tl.tensor,
    metrics_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Make three passes over one token's logits: for the log-sum-exp, metrics and gradient."""
    token = tl.program_id(0)
    lanes = tl.arange(0, BLOCK_SIZE)
    offsets = token.to(tl.int64) * VOCAB_SIZE + lanes
    row_max = tl.full((), MASKED_LOGIT, tl.float32)
    sum_exp = tl.zeros((), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        mask = start + lanes < VOCAB_SIZE
        logits = tl.load(logits_ptr + offsets + start, mask=mask, other=MASKED_LOGIT)
        new_max = tl.maximum(row_max, tl.max(logits))
        sum_exp = sum_exp * tl.exp(row_max - new_max) + tl.sum(tl.exp(logits - new_max))
        row_max = new_max
    lse = row_max + tl.log(sum_exp)

    cross_entropy = tl.zeros((), tl.float32)
    overlap = tl.zeros((), tl.float32)
    sum_below_target = tl.zeros((), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        mask = start + lanes < VOCAB_SIZE
        logprobs = tl.load(logits_ptr + offsets + start, mask=mask, other=MASKED_LOGIT) - lse
        probs = tl.exp(logprobs)
        targets = tl.load(target_probs_ptr + offsets + start, mask=mask, other=0.0).to(tl.float32)
        cross_entropy -= tl.sum(targets * logprobs)
        overlap += tl.sum(tl.minimum(probs, targets))
        sum_below_target += tl.sum(tl.where(probs < targets, probs, 0.0))
    tl.store(metrics_ptr + token, cross_entropy)
    tl.store(metrics_ptr + tl.num_programs(0) + token, overlap)

    token_weight = tl.load(token_weights_ptr + token)
    cross_entropy_weight = tl.load(cross_entropy_weight_ptr)
    for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        mask = start + lanes < VOCAB_SIZE
        probs = tl.exp(tl.load(logits_ptr + offsets + start, mask=mask, other=MASKED_LOGIT) - lse)
        targets = tl.load(target_probs_ptr + offsets + start, mask=mask, other=0.0).to(tl.float32)
        gradients = cross_entropy_weight * (probs - targets)
        overlap_weight = 1 - cross_entropy_weight
        overlap_gradients = tl.where(probs < targets, probs, 0.0) - probs * sum_below_target
        gradients -= overlap_weight * overlap_gradients
        tl.store(logit_gradients_ptr + offsets + start, token_weight * gradients, mask=mask)
