"""Saves the target model's hidden states as training data for the draft model."""

import torch
from torch import Tensor

from rollout.kernels.tables import DraftFeatures, SamplerOutput, TokenBatch


def select_recorded_tokens(
    tokens: TokenBatch, sampled: SamplerOutput, ranges: Tensor, capacity: int, copies: Tensor
) -> None:
    starts, lengths, first_slots = ranges[tokens.row].T[..., None]
    offsets = tokens.position[:, None] - starts + torch.arange(2, device="cpu")
    has_slot = (sampled.accepted_slot[:, None] >= 0) & (offsets >= 0) & (offsets < lengths)
    copies[:, 0] = torch.arange(len(copies), device="cpu")
    copies[:, 1:] = ((first_slots + offsets) % capacity).where(has_slot, -1)


def store_draft_features(
    copies: Tensor, embedding_ids: Tensor, source: DraftFeatures, target: DraftFeatures
) -> None:
    token_indices, slots, _ = copies[copies[:, 1] >= 0].T
    target.token_ids[slots] = source.token_ids[token_indices]
    target.embeddings[slots] = source.embeddings[embedding_ids[token_indices]]
    target.final_hidden_states[slots] = source.final_hidden_states[token_indices]
    token_indices, _, next_slots = copies[copies[:, 2] >= 0].T
    target.aux_hidden_states[next_slots] = source.aux_hidden_states[token_indices]
