"""The inputs of a forward pass that come from images and videos."""

from typing import NamedTuple

from torch import Tensor


class MediaInputs(NamedTuple):
    # Replaces `TokenBatch.position` in RoPE: [tokens], or [axes, tokens] where the axes differ.
    rope_positions: Tensor | None
    token_indices: Tensor | None = None  # of the placeholders in the batch
    features: Tensor | None = None  # [levels, placeholders, hidden size]

    def apply_features(self, layer_index: int, residual: Tensor) -> None:
        """Replace the placeholders' embeddings, or add to a later layer's input (DeepStack)."""
        if self.features is None or self.token_indices is None:
            return
        if layer_index == 0:
            residual.index_copy_(0, self.token_indices, self.features[0])
        elif layer_index < len(self.features):
            residual.index_add_(0, self.token_indices, self.features[layer_index])
