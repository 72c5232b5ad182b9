"""Gated DeltaNet in a decode step. It reads the state matrices, which only the fold writes."""

import math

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
from rollout.kernels.gpu.constants import PADDING_INDEX
from rollout.kernels.gpu.gated_delta_inputs import (
    FOLD_INTERVAL,
    TILE_FIELD_COUNT,
    apply_gated_norm,
    get_dot_precision,
    get_shape_arguments,
    load_tile,
)
from rollout.kernels.gpu.launch import launch_kernel, prefetch_to_l2, wait_for_inputs
from rollout.kernels.tables import TokenBatch

MAX_CHAIN_LENGTH = tl.constexpr(gated_delta.MAX_CHAIN_LENGTH)
# Rows of a state matrix in one pipeline stage. Four programs then fit an SM's shared memory.
MATRIX_BLOCK_ROWS = 32
# The first programs load their matrices while the previous kernel runs. More would overflow L2.
PREFETCH_PROGRAM_COUNT = tl.constexpr(256)
# Most programs of the fold exit at once, so each takes several heads to keep the grid small.
FOLD_HEADS_PER_PROGRAM = 8


def prepare_gated_delta_tiles(tokens: TokenBatch, row_slots: Tensor, tiles: Tensor) -> None:
    launch_kernel(
        _prepare_tiles_kernel,
        (len(tiles),),
        tokens.row,
        tokens.position,
        row_slots,
        tiles,
        NODE_COUNT=len(tokens.row) // len(tiles),
        num_warps=1,
    )


def run_decode(
    weights: GatedDeltaWeights,
    state: RecurrentState,
    metadata: GatedDeltaMetadata,
    activations: GatedDeltaActivations,
) -> None:
    token_count, value_head_count, head_size = activations.output.shape
    launch_kernel(
        _decode_kernel,
        (metadata.sequence_count, value_head_count),
        metadata.tiles,
        state,
        activations,
        weights.norm,
        weights.eps,
        NODE_COUNT=token_count // metadata.sequence_count,
        BLOCK_ROWS=min(MATRIX_BLOCK_ROWS, head_size),
        PRECISION=get_dot_precision(state),
        **get_shape_arguments(state),
        num_warps=4,
        num_stages=3,
    )


def fold_gated_delta_state(
    state: RecurrentState, tiles: Tensor, token_rows: Tensor, row_lengths: Tensor
) -> None:
    layer_count, slot_count, value_head_count = state.matrices.shape[:3]
    block_heads = math.gcd(value_head_count, FOLD_HEADS_PER_PROGRAM)
    launch_kernel(
        _fold_kernel,
        (len(tiles), layer_count, value_head_count // block_heads),
        tiles,
        state,
        token_rows,
        row_lengths,
        slot_count,
        BLOCK_HEADS=block_heads,
        PRECISION=get_dot_precision(state),
        **get_shape_arguments(state),
        num_warps=8,
        num_stages=1,
    )


@triton.jit
def _prepare_tiles_kernel(
    token_rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    row_slots_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    NODE_COUNT: tl.constexpr,
) -> None:
    batch_index = tl.program_id(0)
    nodes = tl.arange(0, MAX_CHAIN_LENGTH)
    wait_for_inputs()
    node_rows = tl.load(
        token_rows_ptr + nodes * tl.num_programs(0) + batch_index,
        mask=nodes < NODE_COUNT,
        other=PADDING_INDEX,
    )
    row = tl.load(token_rows_ptr + batch_index)
    fields_ptr = tiles_ptr + batch_index * TILE_FIELD_COUNT
    tl.store(fields_ptr, batch_index)
    tl.store(fields_ptr + 1, tl.sum((node_rows != PADDING_INDEX).to(tl.int32)))
    tl.store(fields_ptr + 2, tl.load(positions_ptr + batch_index))
    tl.store(fields_ptr + 3, tl.load(row_slots_ptr + row, mask=row != PADDING_INDEX, other=0))
    tl.store(fields_ptr + 4, 0)


@triton.jit
def _load_ring_entries(
    state: RecurrentState,
    key_ring: tl.tensor,
    value_ring: tl.tensor,
    base: tl.tensor,
    end: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the keys and updates from `base` to `end`, their decays at `end`, and the matrix's."""
    positions = base + tl.arange(0, FOLD_INTERVAL)
    mask = positions < end
    entries = positions % RING_SIZE
    offsets = entries[:, None] * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    key_ptrs = state.keys + key_ring * RING_SIZE * HEAD_SIZE + offsets
    update_ptrs = state.updates + value_ring * RING_SIZE * HEAD_SIZE + offsets
    keys = tl.load(key_ptrs, mask=mask[:, None], other=0.0)
    updates = tl.load(update_ptrs, mask=mask[:, None], other=0.0)
    log_decays = tl.load(state.log_decays + value_ring * RING_SIZE + entries, mask=mask, other=0.0)
    is_later = positions[None, :] > positions[:, None]
    entry_decays = tl.exp(tl.sum(tl.where(is_later, log_decays[None, :], 0.0), 1))
    return keys, updates, entry_decays, tl.exp(tl.sum(log_decays))


@triton.jit
def _decode_kernel(
    tiles_ptr: tl.tensor,
    state: RecurrentState,
    activations: GatedDeltaActivations,
    norm_weight_ptr: tl.tensor,
    eps: float,
    NODE_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
    KEY_HEAD_COUNT: tl.constexpr,
    VALUE_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
) -> None:
    """Process one value head of one chain.

    The tile `x` has the chain's keys in its first half and its queries in the second, so that one
    pass over the matrix serves both.
    """
    HEAD_COUNT: tl.constexpr = 2 * (KEY_HEAD_COUNT + VALUE_HEAD_COUNT)
    REPEAT_COUNT: tl.constexpr = VALUE_HEAD_COUNT // KEY_HEAD_COUNT
    first_token, length, start, slot, _ = load_tile(tiles_ptr)
    value_head = tl.program_id(1)
    key_head = value_head // REPEAT_COUNT
    key_ring = slot * KEY_HEAD_COUNT + key_head
    value_ring = slot * VALUE_HEAD_COUNT + value_head
    base = start - start % FOLD_INTERVAL
    channels = tl.arange(0, HEAD_SIZE)
    matrix_ptr = state.matrices + value_ring * HEAD_SIZE * HEAD_SIZE
    program_index = value_head * tl.num_programs(0) + tl.program_id(0)
    if (base > 0) & (program_index < PREFETCH_PROGRAM_COUNT):  # padding has position 0
        prefetch_to_l2(matrix_ptr + channels * HEAD_SIZE, 4 * HEAD_SIZE)
    wait_for_inputs()
    if length == 0:
        return

    lanes = tl.arange(0, 2 * MAX_CHAIN_LENGTH)
    nodes = lanes % MAX_CHAIN_LENGTH
    is_active = nodes < length
    is_key = is_active & (lanes < MAX_CHAIN_LENGTH)
    is_query = is_active & (lanes >= MAX_CHAIN_LENGTH)
    tokens = first_token + nodes * tl.num_programs(0)
    token_ptrs = activations.heads + tokens[:, None] * HEAD_COUNT * HEAD_SIZE
    x_ptrs = token_ptrs + (tl.where(is_key, KEY_HEAD_COUNT, 0)[:, None] + key_head) * HEAD_SIZE
    recalled = tl.zeros((2 * MAX_CHAIN_LENGTH, HEAD_SIZE), tl.float32)
    for first_row in range(0, tl.where(base > 0, HEAD_SIZE, 0), BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        x_block = tl.load(x_ptrs + rows[None, :], mask=is_active[:, None], other=0.0)
        matrix_block = tl.load(matrix_ptr + rows[:, None] * HEAD_SIZE + channels[None, :])
        recalled = tl.dot(x_block.to(tl.float32), matrix_block, recalled, input_precision=PRECISION)

    x = tl.load(x_ptrs + channels[None, :], mask=is_active[:, None], other=0.0)
    # One load for the values, beside the keys, and for the gates, beside the queries.
    second_heads = 2 * KEY_HEAD_COUNT + value_head + tl.where(is_key, 0, VALUE_HEAD_COUNT)
    values_and_gates = tl.load(
        token_ptrs + second_heads[:, None] * HEAD_SIZE + channels[None, :],
        mask=is_active[:, None],
        other=0.0,
    )
    scalar_offsets = tokens * VALUE_HEAD_COUNT + value_head
    betas = tl.load(activations.betas + scalar_offsets, mask=is_key, other=0.0)
    log_decays = tl.load(activations.log_decays + scalar_offsets, mask=is_key, other=0.0)
    norm_weight = tl.load(norm_weight_ptr + channels[None, :])
    ring_keys, ring_updates, ring_decays, matrix_decay = _load_ring_entries(
        state, key_ring, value_ring, base, start, HEAD_SIZE, RING_SIZE
    )
    ring_scores = tl.dot(x, tl.trans(ring_keys), input_precision=PRECISION) * ring_decays[None, :]
    recalled = tl.dot(
        ring_scores.to(x.dtype), ring_updates, recalled * matrix_decay, input_precision=PRECISION
    )

    is_causal = nodes[None, :] <= nodes[:, None]
    cumulative = tl.sum(tl.where(is_causal, log_decays[None, :], 0.0), 1)
    recalled *= tl.exp(cumulative)[:, None]
    # A key sees the keys before it, and a query also sees the key of its own token.
    is_visible = is_key[None, :] & is_causal & (lanes[None, :] != lanes[:, None])
    decays = tl.exp(tl.where(is_visible, cumulative[:, None] - cumulative[None, :], -float("inf")))
    scores = (tl.dot(x, tl.trans(x), input_precision=PRECISION) * decays).to(x.dtype)
    # Forward substitution: each iteration makes the update of one more token exact.
    outputs = recalled
    for _ in tl.static_range(NODE_COUNT):
        updates = (betas[:, None] * (values_and_gates - outputs)).to(x.dtype)
        outputs = tl.dot(scores, updates, recalled, input_precision=PRECISION)

    outputs = apply_gated_norm(outputs, values_and_gates, norm_weight, eps, HEAD_SIZE)
    output_ptrs = activations.output + scalar_offsets[:, None] * HEAD_SIZE + channels[None, :]
    tl.store(output_ptrs, outputs, mask=is_query[:, None])
    entries = (start + nodes) % RING_SIZE
    value_entries = value_ring * RING_SIZE + entries
    tl.store(state.log_decays + value_entries, log_decays, mask=is_key)
    update_ptrs = state.updates + value_entries[:, None] * HEAD_SIZE + channels[None, :]
    tl.store(update_ptrs, updates, mask=is_key[:, None])
    if value_head % REPEAT_COUNT == 0:
        key_entries = key_ring * RING_SIZE + entries
        key_ptrs = state.keys + key_entries[:, None] * HEAD_SIZE + channels[None, :]
        tl.store(key_ptrs, x, mask=is_key[:, None])


@triton.jit
def _fold_kernel(
    tiles_ptr: tl.tensor,
    state: RecurrentState,
    token_rows_ptr: tl.tensor,
    row_lengths_ptr: tl.tensor,
    slot_count: int,
    BLOCK_HEADS: tl.constexpr,
    PRECISION: tl.constexpr,
    KEY_HEAD_COUNT: tl.constexpr,
    VALUE_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
) -> None:
    """Fold BLOCK_HEADS value heads of one layer, if the row has completed an interval."""
    first_token, length, start, slot, _ = load_tile(tiles_ptr)
    row = tl.load(token_rows_ptr + first_token)
    base = start - start % FOLD_INTERVAL
    end = base + FOLD_INTERVAL
    wait_for_inputs()
    # A row's last token has not been processed yet.
    if tl.load(row_lengths_ptr + row, mask=length > 0, other=0) - 1 < end:
        return

    layer_slot = tl.program_id(1) * slot_count + slot
    channels = tl.arange(0, HEAD_SIZE)
    matrix_offsets = channels[:, None] * HEAD_SIZE + channels[None, :]
    for index in range(BLOCK_HEADS):
        value_head = tl.program_id(2) * BLOCK_HEADS + index
        key_ring = layer_slot * KEY_HEAD_COUNT + value_head // (VALUE_HEAD_COUNT // KEY_HEAD_COUNT)
        value_ring = layer_slot * VALUE_HEAD_COUNT + value_head
        matrix_ptrs = state.matrices + value_ring * HEAD_SIZE * HEAD_SIZE + matrix_offsets
        matrix = tl.load(matrix_ptrs, mask=base > 0, other=0.0)
        keys, updates, entry_decays, matrix_decay = _load_ring_entries(
            state, key_ring, value_ring, base, end, HEAD_SIZE, RING_SIZE
        )
        updates = (updates * entry_decays[:, None]).to(keys.dtype)
        matrix = tl.dot(tl.trans(keys), updates, matrix * matrix_decay, input_precision=PRECISION)
        tl.store(matrix_ptrs, matrix)
