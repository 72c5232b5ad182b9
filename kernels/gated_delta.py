"""Records of the tensors of Gated DeltaNet, a linear attention with a recurrent state.

Each value head has a [key channel, value channel] matrix S. A token with log decay g computes

    S = exp(g) * S;  u = beta * (v - k @ S);  S = S + outer(k, u);  output = q @ S

Writing S at every token would double the memory traffic of a decode step. So S is stored only at
multiples of `FOLD_INTERVAL` tokens, and the (k, u, g) of later tokens are kept in ring buffers that
are indexed by position. A rejected draft token needs no rollback: the next step overwrites its
entries, and only accepted tokens are folded into S.
"""

from typing import NamedTuple

from torch import Tensor

L2_NORM_EPS = 1e-6  # of the queries and keys
FOLD_INTERVAL = 16
# The most tokens of one row in a decode step. The keys and queries of these fill one MMA tile.
MAX_CHAIN_LENGTH = 8
PREFILL_TILE_TOKENS = 64
# The int32 fields of a tile, which `GatedDeltaMetadata` lists.
TILE_FIELD_COUNT = 5


class GatedDeltaWeights(NamedTuple):
    """The parameters that apply between a layer's input and output projections."""

    conv: Tensor  # [channel_count, tap_count], for the query, key and value channels in that order
    a_log: Tensor  # [value_head_count], fp32
    dt_bias: Tensor  # [value_head_count], fp32
    norm: Tensor  # [head_size], fp32
    eps: float
    # The input projection has this many groups of (query, key, value, gate) heads, followed by as
    # many groups of (beta, decay) columns.
    group_count: int


class RecurrentState(NamedTuple):
    """The state slots of one layer or, with a leading dimension, of all layers.

    A slot at position p holds the matrix after the first `p - p % FOLD_INTERVAL` tokens, which is
    not read while that count is 0. The other fields are ring buffers.
    """

    matrices: Tensor  # [slot_count, value_head_count, head_size, head_size], fp32
    keys: Tensor  # [slot_count, key_head_count, ring_size, head_size]
    updates: Tensor  # [slot_count, value_head_count, ring_size, head_size]
    log_decays: Tensor  # [slot_count, value_head_count, ring_size], fp32
    conv_inputs: Tensor  # [slot_count, ring_size + tap_count - 1, channel_count]

    def get_layer(self, layer_index: int) -> "RecurrentState":
        return RecurrentState(*(tensor[layer_index] for tensor in self))


class GatedDeltaActivations(NamedTuple):
    """Per-token buffers, which all layers reuse."""

    heads: Tensor  # [token_count, query, key, value and gate heads, head_size]
    log_decays: Tensor  # [token_count, value_head_count], fp32
    betas: Tensor  # [token_count, value_head_count], fp32
    output: Tensor  # [token_count, value_head_count, head_size]


class GatedDeltaMetadata(NamedTuple):
    """The sequences of one step, divided into tiles.

    The fields of a tile are its sequence's first token index, token count, first position and state
    slot, and then the tile's offset in the sequence. The tiles with offset 0 come first, and
    `sequence_count` is at least their number. An unused tile has a token count of 0.

    In a prefill, a sequence starts at a multiple of `FOLD_INTERVAL`. In a decode step, it is one
    tile with the chain of one row, whose tokens are `sequence_count` apart.
    """

    tiles: Tensor
    sequence_count: int
    is_decode: bool


def get_ring_size(max_chain_length: int) -> int:
    """Return the entry count of a ring that holds the unfolded tokens and one more chain."""
    return FOLD_INTERVAL - 1 + max_chain_length


def get_prefill_workspace_bytes(token_count: int, value_head_count: int, itemsize: int) -> int:
    """Return the size of the two matrices that a prefill computes for each tile and head."""
    return token_count * value_head_count * 2 * PREFILL_TILE_TOKENS * itemsize
