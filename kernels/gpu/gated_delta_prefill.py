"""Gated DeltaNet in a prefill, in the chunkwise form.

Within a tile, the updates solve a triangular system. All tiles invert theirs in parallel, and then
a scan carries the state matrix from tile to tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import gated_delta
from rollout.kernels.gated_delta import (
    GatedDeltaActivations,
    GatedDeltaMetadata,
    GatedDeltaWeights,
    RecurrentState,
)
from rollout.kernels.gpu.gated_delta_inputs import (
    FOLD_INTERVAL,
    apply_gated_norm,
    get_dot_precision,
    get_shape_arguments,
    load_tile,
)
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.workspace import view_workspace

TILE_TOKENS = tl.constexpr(gated_delta.PREFILL_TILE_TOKENS)
LOG2_TILE_TOKENS = tl.constexpr(gated_delta.PREFILL_TILE_TOKENS.bit_length() - 1)
SCAN_BLOCK_VALUES = 64


def run_prefill(
    weights: GatedDeltaWeights,
    state: RecurrentState,
    metadata: GatedDeltaMetadata,
    activations: GatedDeltaActivations,
    workspace: Tensor,
) -> None:
    output = activations.output
    token_count, value_head_count, head_size = output.shape
    tile_matrices = view_workspace(
        workspace, output.dtype, token_count, value_head_count, 2, gated_delta.PREFILL_TILE_TOKENS
    )
    arguments = (metadata.tiles, state, activations, tile_matrices)
    launch_kernel(
        _invert_tiles_kernel,
        (len(metadata.tiles), value_head_count),
        *arguments,
        PRECISION=get_dot_precision(state),
        **get_shape_arguments(state),
        num_warps=4,
    )
    block_values = min(SCAN_BLOCK_VALUES, head_size)
    launch_kernel(
        _scan_tiles_kernel,
        (metadata.sequence_count, value_head_count, head_size // block_values),
        *arguments,
        BLOCK_VALUES=block_values,
        PRECISION=get_dot_precision(state),
        **get_shape_arguments(state),
        num_warps=4,
        num_stages=4 // output.element_size(),  # fp32 tiles fit the shared memory only once
    )
    launch_kernel(
        _gated_norm_kernel,
        (token_count,),
        activations,
        weights.norm,
        weights.eps,
        HEAD_COUNT=activations.heads.shape[1],
        VALUE_HEAD_COUNT=value_head_count,
        HEAD_SIZE=head_size,
        BLOCK_HEADS=triton.next_power_of_2(value_head_count),
        num_warps=8,
    )


@triton.jit
def _invert_unit_lower_triangular(below_diagonal: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return the inverse of the identity plus `below_diagonal`.

    Each level joins pairs of inverted diagonal blocks. A Neumann series would take as many
    products, but its terms overflow the precision when keys are similar.
    """
    indices = tl.arange(0, TILE_TOKENS)
    differing_bits = indices[:, None] ^ indices[None, :]
    inverse = tl.where(
        differing_bits == 0, 1.0, tl.where(differing_bits == 1, -below_diagonal, 0.0)
    )
    for level in range(1, LOG2_TILE_TOKENS):
        corners = tl.where(differing_bits >> level == 1, below_diagonal, 0.0)
        product = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _invert_tiles_kernel(
    tiles_ptr: tl.tensor,
    state: RecurrentState,
    activations: GatedDeltaActivations,
    tile_matrices_ptr: tl.tensor,
    PRECISION: tl.constexpr,
    KEY_HEAD_COUNT: tl.constexpr,
    VALUE_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
) -> None:
    """Write the matrices that map errors to updates, and updates to outputs, for one value head.

    It also replaces the log decays with their cumulative sums within the tile.
    """
    HEAD_COUNT: tl.constexpr = 2 * (KEY_HEAD_COUNT + VALUE_HEAD_COUNT)
    REPEAT_COUNT: tl.constexpr = VALUE_HEAD_COUNT // KEY_HEAD_COUNT
    first_token, length, start, slot, offset = load_tile(tiles_ptr)
    wait_for_inputs()
    if length == 0:
        return

    value_head = tl.program_id(1)
    key_head = value_head // REPEAT_COUNT
    lanes = tl.arange(0, TILE_TOKENS)
    indices = offset + lanes
    mask = indices < length
    tokens = first_token + indices
    channels = tl.arange(0, HEAD_SIZE)[None, :]
    query_ptrs = activations.heads + (tokens[:, None] * HEAD_COUNT + key_head) * HEAD_SIZE
    queries = tl.load(query_ptrs + channels, mask=mask[:, None], other=0.0)
    keys = tl.load(
        query_ptrs + KEY_HEAD_COUNT * HEAD_SIZE + channels, mask=mask[:, None], other=0.0
    )
    scalar_offsets = tokens * VALUE_HEAD_COUNT + value_head
    betas = tl.load(activations.betas + scalar_offsets, mask=mask, other=0.0)
    log_decays = tl.load(activations.log_decays + scalar_offsets, mask=mask, other=0.0)

    is_unfolded = mask & (indices >= length - length % FOLD_INTERVAL)
    entries = (start + indices) % RING_SIZE
    value_entries = (slot * VALUE_HEAD_COUNT + value_head) * RING_SIZE + entries
    tl.store(state.log_decays + value_entries, log_decays, mask=is_unfolded)
    if value_head % REPEAT_COUNT == 0:
        key_entries = (slot * KEY_HEAD_COUNT + key_head) * RING_SIZE + entries
        key_ptrs = state.keys + key_entries[:, None] * HEAD_SIZE + channels
        tl.store(key_ptrs, keys, mask=is_unfolded[:, None])

    cumulative = tl.cumsum(log_decays, 0)
    is_causal = lanes[None, :] <= lanes[:, None]
    decays = tl.exp(tl.where(is_causal, cumulative[:, None] - cumulative[None, :], -float("inf")))
    matrix_ptrs = tile_matrices_ptr + scalar_offsets[:, None] * 2 * TILE_TOKENS + lanes[None, :]
    query_scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * decays
    tl.store(matrix_ptrs + TILE_TOKENS, query_scores, mask=mask[:, None])
    key_scores = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * decays * betas[:, None]
    inverse = _invert_unit_lower_triangular(key_scores, PRECISION)
    tl.store(matrix_ptrs, inverse * betas[None, :], mask=mask[:, None])
    tl.debug_barrier()  # several threads may have loaded each log decay
    tl.store(activations.log_decays + scalar_offsets, cumulative, mask=mask)


@triton.jit
def _scan_tiles_kernel(
    tiles_ptr: tl.tensor,
    state: RecurrentState,
    activations: GatedDeltaActivations,
    tile_matrices_ptr: tl.tensor,
    BLOCK_VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
    KEY_HEAD_COUNT: tl.constexpr,
    VALUE_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
) -> None:
    """Process BLOCK_VALUES channels of one value head, over all tiles of one sequence."""
    HEAD_COUNT: tl.constexpr = 2 * (KEY_HEAD_COUNT + VALUE_HEAD_COUNT)
    DTYPE: tl.constexpr = tile_matrices_ptr.dtype.element_ty
    first_token, length, start, slot, tile_offset = load_tile(tiles_ptr)
    wait_for_inputs()
    if (length == 0) | (tile_offset != 0):
        return

    value_head = tl.program_id(1)
    key_head = value_head // (VALUE_HEAD_COUNT // KEY_HEAD_COUNT)
    value_ring = slot * VALUE_HEAD_COUNT + value_head
    lanes = tl.arange(0, TILE_TOKENS)
    key_channels = tl.arange(0, HEAD_SIZE)
    value_channels = (tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES))[None, :]
    matrix_rows = value_ring * HEAD_SIZE + key_channels[:, None]
    matrix_ptrs = state.matrices + matrix_rows * HEAD_SIZE + value_channels
    matrix = tl.load(matrix_ptrs, mask=start > 0, other=0.0)
    folded_length = length - length % FOLD_INTERVAL
    for offset in range(0, length, TILE_TOKENS):
        indices = (offset + lanes)[:, None]
        mask = indices < length
        tokens = first_token + indices
        token_ptrs = activations.heads + tokens * HEAD_COUNT * HEAD_SIZE
        query_ptrs = token_ptrs + key_head * HEAD_SIZE + key_channels[None, :]
        value_ptrs = token_ptrs + (2 * KEY_HEAD_COUNT + value_head) * HEAD_SIZE + value_channels
        scalar_offsets = tokens * VALUE_HEAD_COUNT + value_head
        tile_ptrs = tile_matrices_ptr + scalar_offsets * 2 * TILE_TOKENS + lanes[None, :]
        queries = tl.load(query_ptrs, mask=mask, other=0.0)
        keys = tl.load(query_ptrs + KEY_HEAD_COUNT * HEAD_SIZE, mask=mask, other=0.0)
        values = tl.load(value_ptrs, mask=mask, other=0.0)
        inverse = tl.load(tile_ptrs, mask=mask, other=0.0)
        query_scores = tl.load(tile_ptrs + TILE_TOKENS, mask=mask, other=0.0)
        cumulative = tl.load(activations.log_decays + scalar_offsets, mask=mask, other=0.0)
        last_folded = tl.minimum(offset + TILE_TOKENS, folded_length) - 1
        total = tl.load(
            activations.log_decays + (first_token + last_folded) * VALUE_HEAD_COUNT + value_head,
            mask=last_folded >= offset,
            other=0.0,
        )

        decays = tl.exp(cumulative)
        rounded_matrix = matrix.to(DTYPE)
        errors = values - decays * tl.dot(keys, rounded_matrix, input_precision=PRECISION)
        updates = tl.dot(inverse, errors.to(DTYPE), input_precision=PRECISION)
        outputs = decays * tl.dot(queries, rounded_matrix, input_precision=PRECISION)
        outputs = tl.dot(query_scores, updates.to(DTYPE), outputs, input_precision=PRECISION)
        output_ptrs = activations.output + scalar_offsets * HEAD_SIZE + value_channels
        tl.store(output_ptrs, outputs, mask=mask)

        is_folded = indices < folded_length
        entries = value_ring * RING_SIZE + (start + indices) % RING_SIZE
        update_ptrs = state.updates + entries * HEAD_SIZE + value_channels
        tl.store(update_ptrs, updates, mask=mask & ~is_folded)
        updates *= tl.exp(tl.where(is_folded, total - cumulative, -float("inf")))
        matrix = tl.dot(
            tl.trans(keys), updates.to(DTYPE), matrix * tl.exp(total), input_precision=PRECISION
        )
    tl.store(matrix_ptrs, matrix, mask=folded_length > 0)


@triton.jit
def _gated_norm_kernel(
    activations: GatedDeltaActivations,
    norm_weight_ptr: tl.tensor,
    eps: float,
    HEAD_COUNT: tl.constexpr,
    VALUE_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    mask = heads < VALUE_HEAD_COUNT
    channels = tl.arange(0, HEAD_SIZE)[None, :]
    weight = tl.load(norm_weight_ptr + channels)
    wait_for_inputs()
    gate_heads = (token + 1) * HEAD_COUNT - VALUE_HEAD_COUNT + heads
    gates = tl.load(activations.heads + gate_heads * HEAD_SIZE + channels, mask=mask, other=0.0)
    output_ptrs = activations.output + (token * VALUE_HEAD_COUNT + heads) * HEAD_SIZE + channels
    outputs = tl.load(output_ptrs, mask=mask, other=0.0).to(tl.float32)
    tl.store(output_ptrs, apply_gated_norm(outputs, gates, weight, eps, HEAD_SIZE), mask=mask)
