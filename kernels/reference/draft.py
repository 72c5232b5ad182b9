"""Speculative decoding: draft inputs, KV compaction and the draft loss."""

import torch
from torch import Tensor

from rollout.kernels.layer_options import DEFAULT_DRAFT_INPUT_OPTIONS, DraftInputOptions
from rollout.kernels.reference.norm_rope import apply_rms_norm
from rollout.kernels.tables import NULL_PAGE, SamplerOutput, TokenBatch


def prepare_draft_inputs(
    tokens: TokenBatch,
    embedding: Tensor,
    batch_hidden_states: Tensor,
    page_hidden_states: Tensor,
    norm_weights: Tensor | None,
    eps: float,
    residual: Tensor,
    out: Tensor,
    options: DraftInputOptions = DEFAULT_DRAFT_INPUT_OPTIONS,
) -> None:
    parent_pages = (~tokens.parent).clamp(min=0)
    states_from_pages = page_hidden_states[parent_pages]
    states_from_pages = states_from_pages.where(parent_pages[:, None] != NULL_PAGE, 0)
    states_from_batch = batch_hidden_states[tokens.parent.clamp(min=0)]
    parent_states = states_from_batch.where(tokens.parent[:, None] >= 0, states_from_pages)
    embeddings = embedding[tokens.token_id]
    residual.copy_(parent_states)
    if norm_weights is not None:
        offset = options.norm_weight_offset
        embeddings = apply_rms_norm(embeddings.float(), norm_weights[0], eps, offset)
        parent_states = apply_rms_norm(parent_states.float(), norm_weights[1], eps, offset)
    halves = [embeddings, parent_states]
    if options.is_hidden_state_first:
        halves.reverse()
    out.copy_(torch.cat(halves, dim=1))


def move_accepted_kv(
    kv: Tensor, tokens: TokenBatch, sampled: SamplerOutput, node_count: int
) -> None:
    page_size = kv.shape[3]
    is_accepted = sampled.accepted_slot >= 0
    source_slots = tokens.slot[is_accepted]
    target_slots = sampled.accepted_slot[is_accepted]
    accepted_kv = kv[:, source_slots // page_size, :, source_slots % page_size]
    kv[:, target_slots // page_size, :, target_slots % page_size] = accepted_kv


def compute_draft_loss(
    logits: Tensor,
    target_probs: Tensor,
    token_weights: Tensor,
    cross_entropy_weight: Tensor,
    logit_gradients: Tensor,
) -> Tensor:
    target_probs = target_probs.float()
    logprobs = logits.log_softmax(1)
    probs = logprobs.exp()
    probs_below_target = probs.where(probs < target_probs, 0)
    overlap_gradients = probs_below_target - probs * probs_below_target.sum(1, keepdim=True)
    gradients = (
        cross_entropy_weight * (probs - target_probs)
        - (1 - cross_entropy_weight) * overlap_gradients
    )
    logit_gradients.copy_(token_weights[:, None] * gradients)
    cross_entropy = -(target_probs * logprobs).sum(1)
    overlap = probs.minimum(target_probs).sum(1)
    return torch.stack([cross_entropy, overlap])
