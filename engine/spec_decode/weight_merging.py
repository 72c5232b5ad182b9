"""Merges the draft weights that two replicas trained on different samples."""

from typing import NamedTuple

import torch
from torch import Tensor

# Two replicas have trained comparably if the smaller step count is this fraction of the larger.
MIN_STEP_COUNT_RATIO = 0.9
# Averaging helps only weights that started from the same values and have stayed close.
MIN_COSINE_SIMILARITY = 0.9


class TrainedWeights(NamedTuple):
    """Draft weights on the host, or the difference of two sets of them."""

    tensors: dict[str, Tensor]
    step_count: int  # of training, so that the learning rate schedule can continue


def merge_weights(own: TrainedWeights, other: TrainedWeights) -> TrainedWeights:
    """Return `own`, `other` or their mean: the weights that both replicas should continue from."""
    if other.step_count < MIN_STEP_COUNT_RATIO * own.step_count:
        return own
    if own.step_count < MIN_STEP_COUNT_RATIO * other.step_count:
        return other
    if _compute_cosine_similarity(own.tensors, other.tensors) < MIN_COSINE_SIMILARITY:
        return other
    means = {
        name: tensor.lerp(other.tensors[name].to(tensor.dtype), 0.5)
        for name, tensor in own.tensors.items()
        if tensor.is_floating_point()
    }
    return TrainedWeights(
        tensors=own.tensors | means, step_count=max(own.step_count, other.step_count)
    )


def subtract_weights(end: TrainedWeights, start: TrainedWeights) -> TrainedWeights:
    return TrainedWeights(
        tensors={name: end.tensors[name] - tensor for name, tensor in start.tensors.items()},
        step_count=end.step_count - start.step_count,
    )


def _compute_cosine_similarity(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """Compare the matrices, since norm weights are near 1 in any model."""
    gram = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
    for name, tensor in first.items():
        if tensor.ndim == 2:
            pair = torch.stack([tensor.flatten(), second[name].flatten()]).float()
            gram += pair @ pair.T
    return float(gram[0, 1] / gram.diagonal().prod().sqrt())
