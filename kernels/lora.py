"""The tensors of unmerged LoRA adapters, and the grouping of a step's tokens by adapter."""

from typing import NamedTuple

from torch import Tensor

NO_ADAPTER = -1  # The slot of a token that uses the base model.
MIN_LORA_RANK = 16  # The smallest inner dimension of `tl.dot`.
MAX_PROJECTION_COUNT = 3
SMALL_TILE_SIZE = 16
LARGE_TILE_SIZE = 64
MAX_SMALL_TILE_TOKEN_COUNT = 256


class LoraWeights(NamedTuple):
    """The factors of one fused linear layer, for every slot. Unused ranks and modules are zero."""

    a: Tensor  # [slot_count, projection_count, rank, K]
    b: Tensor  # [slot_count, N, rank], multiplied by the adapter's scale
    # The first projection's part of N. The other projections divide the rest equally.
    first_output_size: int

    @property
    def other_output_size(self) -> int:
        other_count = max(self.a.shape[1] - 1, 1)
        return (self.b.shape[1] - self.first_output_size) // other_count


class LoraBatch(NamedTuple):
    """Every token of a step is in one tile, and the tokens of a tile have the same slot."""

    tile_slots: Tensor  # [tile_count]
    tile_tokens: Tensor  # [tile_count, tile_size], token indices that are padded with PADDING_INDEX
    workspace: Tensor  # fp32, for `x @ a.T`. The GEMM's own result is in the shared workspace.


def get_tile_shape(token_count: int, slot_count: int) -> tuple[int, int]:
    """Return a tile count and a tile size that suffice for any assignment of slots."""
    tile_size = SMALL_TILE_SIZE if token_count <= MAX_SMALL_TILE_TOKEN_COUNT else LARGE_TILE_SIZE
    # The base model is one more group, and each group can end with a tile of one token.
    group_count = min(slot_count + 1, token_count)
    return group_count + (token_count - group_count) // tile_size, tile_size
