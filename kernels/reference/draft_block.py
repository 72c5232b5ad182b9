"""Gives each draft tree node the logits that a block-parallel draft model has for its depth."""

import torch
from torch import Tensor


def gather_block_logits(
    block_logits: Tensor, positions: Tensor, first_parent: int, accumulate: bool, out: Tensor
) -> None:
    parent_count, vocab_size = out.shape
    parents = first_parent + torch.arange(parent_count, device=positions.device)
    roots = parents % block_logits.shape[1]
    depths = (positions[parents] - positions[roots]).clamp(min=0)
    logits = block_logits[depths, roots, :vocab_size]
    out.copy_(out + logits if accumulate else logits)
