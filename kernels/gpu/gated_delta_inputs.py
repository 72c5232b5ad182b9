"""The first kernel of Gated DeltaNet: the convolution, the L2 norms and the gates."""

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
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs

FOLD_INTERVAL = tl.constexpr(gated_delta.FOLD_INTERVAL)
TILE_FIELD_COUNT = tl.constexpr(gated_delta.TILE_FIELD_COUNT)
L2_NORM_EPS = tl.constexpr(gated_delta.L2_NORM_EPS)


def get_shape_arguments(state: RecurrentState) -> dict[str, int]:
    """Return the `constexpr` arguments that describe `state`."""
    key_head_count, ring_size, head_size = state.keys.shape[-3:]
    return {
        "KEY_HEAD_COUNT": key_head_count,
        "VALUE_HEAD_COUNT": state.updates.shape[-3],
        "HEAD_SIZE": head_size,
        "RING_SIZE": ring_size,
    }


def get_dot_precision(state: RecurrentState) -> str:
    """Return the precision of products with fp32 operands. TF32 is as precise as fp16."""
    return "ieee" if state.keys.element_size() == 4 else "tf32"


def prepare_inputs(
    partial_sums: Tensor,
    weights: GatedDeltaWeights,
    state: RecurrentState,
    metadata: GatedDeltaMetadata,
    activations: GatedDeltaActivations,
) -> None:
    """Fill `activations`, apart from its output, and append to `state.conv_inputs`."""
    split_k, token_count, projection_size = partial_sums.shape
    _, conv_ring_size, channel_count = state.conv_inputs.shape
    if metadata.is_decode:
        token_stride = metadata.sequence_count
        block_tokens = triton.next_power_of_2(token_count // token_stride)
        block_stored_tokens = block_tokens
    else:
        token_stride = 1
        block_tokens = gated_delta.PREFILL_TILE_TOKENS
        block_stored_tokens = triton.next_power_of_2(conv_ring_size)
    launch_kernel(
        _prepare_inputs_kernel,
        (len(metadata.tiles), channel_count // state.keys.shape[-1]),
        partial_sums,
        weights.conv,
        weights.a_log,
        weights.dt_bias,
        state.conv_inputs,
        metadata.tiles,
        activations,
        token_count,
        token_stride,
        SPLIT_K=split_k,
        N=projection_size,
        GROUP_COUNT=weights.group_count,
        TAP_COUNT=weights.conv.shape[1],
        BLOCK_TOKENS=block_tokens,
        BLOCK_STORED_TOKENS=block_stored_tokens,
        **get_shape_arguments(state),
        num_warps=min(max(block_tokens // 2, 1), 8),
    )


@triton.jit
def load_tile(tiles_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the fields of this program's tile. See `GatedDeltaMetadata`."""
    fields_ptr = tiles_ptr + tl.program_id(0) * TILE_FIELD_COUNT
    first_token = tl.load(fields_ptr).to(tl.int64)
    length = tl.load(fields_ptr + 1)
    start = tl.load(fields_ptr + 2)
    slot = tl.load(fields_ptr + 3).to(tl.int64)
    offset = tl.load(fields_ptr + 4)
    return first_token, length, start, slot, offset


@triton.jit
def apply_gated_norm(
    x: tl.tensor, gates: tl.tensor, weight: tl.tensor, eps: float, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the RMS norm of each row of `x`, multiplied by `silu(gates)`."""
    gates = gates.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_SIZE + eps)
    return x * inverse_rms * weight * gates * tl.sigmoid(gates)


@triton.jit
def _load_projection(
    ptrs: tl.tensor, mask: tl.tensor, split_stride: tl.tensor, SPLIT_K: tl.constexpr
) -> tl.tensor:
    result = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLIT_K):
        result += tl.load(ptrs + split * split_stride, mask=mask, other=0.0)
    return result


@triton.jit(do_not_specialize=["token_count", "token_stride"])
def _prepare_inputs_kernel(
    partial_sums_ptr: tl.tensor,
    conv_weight_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    conv_ring_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    activations: GatedDeltaActivations,
    token_count: tl.tensor,
    token_stride: tl.tensor,
    SPLIT_K: tl.constexpr,
    N: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    TAP_COUNT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STORED_TOKENS: tl.constexpr,
    KEY_HEAD_COUNT: tl.constexpr,
    VALUE_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
) -> None:
    """Process one query, key or value head of one tile. A value head also computes its gates."""
    GROUP_KEYS: tl.constexpr = KEY_HEAD_COUNT // GROUP_COUNT
    GROUP_VALUES: tl.constexpr = VALUE_HEAD_COUNT // GROUP_COUNT
    HEAD_COUNT: tl.constexpr = 2 * (KEY_HEAD_COUNT + VALUE_HEAD_COUNT)
    CHANNEL_COUNT: tl.constexpr = (HEAD_COUNT - VALUE_HEAD_COUNT) * HEAD_SIZE
    CONV_RING_SIZE: tl.constexpr = RING_SIZE + TAP_COUNT - 1
    DTYPE: tl.constexpr = conv_ring_ptr.dtype.element_ty
    first_token, length, start, slot, offset = load_tile(tiles_ptr)
    head = tl.program_id(1)
    value_head = head - 2 * KEY_HEAD_COUNT
    if value_head >= 0:
        group = value_head // GROUP_VALUES
        index_in_group = 2 * GROUP_KEYS + value_head % GROUP_VALUES
    else:
        group = head % KEY_HEAD_COUNT // GROUP_KEYS
        index_in_group = head // KEY_HEAD_COUNT * GROUP_KEYS + head % GROUP_KEYS
    channels = tl.arange(0, HEAD_SIZE)[None, :]
    columns = (group * (HEAD_COUNT // GROUP_COUNT) + index_in_group) * HEAD_SIZE + channels
    input_ptrs = partial_sums_ptr + first_token * N + columns
    input_stride = token_stride.to(tl.int64) * N
    split_stride = token_count.to(tl.int64) * N
    conv_channels = head * HEAD_SIZE + channels
    ring_ptrs = conv_ring_ptr + slot * CONV_RING_SIZE * CHANNEL_COUNT + conv_channels
    wait_for_inputs()
    if length == 0:
        return

    indices = offset + tl.arange(0, BLOCK_TOKENS)[:, None]
    mask = indices < length
    x = tl.zeros((BLOCK_TOKENS, HEAD_SIZE), tl.float32)
    for tap in tl.static_range(TAP_COUNT):
        sources = indices - (TAP_COUNT - 1 - tap)
        tap_inputs = _load_projection(
            input_ptrs + sources * input_stride, mask & (sources >= 0), split_stride, SPLIT_K
        ).to(DTYPE)
        if tap < TAP_COUNT - 1:
            positions = start + sources
            tap_inputs += tl.load(
                ring_ptrs + positions % CONV_RING_SIZE * CHANNEL_COUNT,
                mask=mask & (sources < 0) & (positions >= 0),
                other=0.0,
            )
        tap_weight = tl.load(conv_weight_ptr + conv_channels * TAP_COUNT + tap)
        x += tap_inputs.to(tl.float32) * tap_weight.to(tl.float32)
    x *= tl.sigmoid(x)
    if value_head < 0:
        scale = tl.where(head < KEY_HEAD_COUNT, HEAD_SIZE**-0.5, 1.0)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + L2_NORM_EPS) * scale
    tokens = first_token + indices * token_stride
    head_ptrs = activations.heads + (tokens * HEAD_COUNT + head) * HEAD_SIZE + channels
    tl.store(head_ptrs, x, mask=mask)

    if value_head >= 0:
        gate_ptrs = input_ptrs + indices * input_stride + GROUP_VALUES * HEAD_SIZE
        gates = _load_projection(gate_ptrs, mask, split_stride, SPLIT_K)
        tl.store(head_ptrs + VALUE_HEAD_COUNT * HEAD_SIZE, gates, mask=mask)
        beta_column = HEAD_COUNT * HEAD_SIZE + group * GROUP_VALUES + value_head
        beta_ptrs = partial_sums_ptr + tokens * N + beta_column
        betas = tl.sigmoid(_load_projection(beta_ptrs, mask, split_stride, SPLIT_K))
        time_steps = _load_projection(beta_ptrs + GROUP_VALUES, mask, split_stride, SPLIT_K)
        time_steps = _apply_softplus(time_steps + tl.load(dt_bias_ptr + value_head))
        log_decays = -tl.exp(tl.load(a_log_ptr + value_head)) * time_steps
        scalar_offsets = tokens * VALUE_HEAD_COUNT + value_head
        tl.store(activations.betas + scalar_offsets, betas, mask=mask)
        tl.store(activations.log_decays + scalar_offsets, log_decays, mask=mask)

    # Only a sequence's first tile reads the ring, so only that tile may overwrite it.
    if offset == 0:
        stored = length - 1 - tl.arange(0, BLOCK_STORED_TOKENS)[:, None]
        stored_mask = stored >= tl.maximum(length - CONV_RING_SIZE, 0)
        stored_inputs = _load_projection(
            input_ptrs + stored * input_stride, stored_mask, split_stride, SPLIT_K
        )
        tl.debug_barrier()
        stored_ptrs = ring_ptrs + (start + stored) % CONV_RING_SIZE * CHANNEL_COUNT
        tl.store(stored_ptrs, stored_inputs, mask=stored_mask)


@triton.jit
def _apply_softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
