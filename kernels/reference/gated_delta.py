"""Gated DeltaNet, computed one token at a time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.gated_delta import (
    FOLD_INTERVAL,
    L2_NORM_EPS,
    GatedDeltaActivations,
    GatedDeltaMetadata,
    GatedDeltaWeights,
    RecurrentState,
)
from rollout.kernels.tables import PADDING_INDEX, TokenBatch


class _Projection(NamedTuple):
    """The parts of the input projection. The first dimension of each is the token."""

    conv_inputs: Tensor
    gates: Tensor
    betas: Tensor
    log_decays: Tensor


def prepare_gated_delta_tiles(tokens: TokenBatch, row_slots: Tensor, tiles: Tensor) -> None:
    batch_size = len(tiles)
    rows = tokens.row.view(-1, batch_size)
    is_active = rows != PADDING_INDEX
    tiles[:, 0] = torch.arange(batch_size, device="cpu")
    tiles[:, 1] = is_active.sum(0)
    tiles[:, 2] = tokens.position[:batch_size]
    tiles[:, 3] = row_slots[rows[0]].where(is_active[0], 0)
    tiles[:, 4] = 0


def run_gated_delta(
    partial_sums: Tensor,
    weights: GatedDeltaWeights,
    state: RecurrentState,
    metadata: GatedDeltaMetadata,
    activations: GatedDeltaActivations,
    workspace: Tensor,
) -> None:
    projection = _split_projection(partial_sums, weights, state)
    token_stride = metadata.sequence_count if metadata.is_decode else 1
    tiles = metadata.tiles[: metadata.sequence_count]
    for first_token, length, start, slot, offset in tiles.tolist():
        if length == 0 or offset != 0:
            continue
        tokens = slice(first_token, first_token + length * token_stride, token_stride)
        inputs = _Projection(*(part[tokens] for part in projection))
        slot_state = RecurrentState(*(tensor[slot] for tensor in state))
        output = _run_sequence(inputs, weights, slot_state, start, metadata.is_decode)
        normed = functional.rms_norm(output, weights.norm.shape, weights.norm, weights.eps)
        activations.output[tokens] = normed * functional.silu(inputs.gates)


def fold_gated_delta_state(
    state: RecurrentState, tiles: Tensor, token_rows: Tensor, row_lengths: Tensor
) -> None:
    for first_token, length, start, slot, _ in tiles.tolist():
        fold_end = start - start % FOLD_INTERVAL + FOLD_INTERVAL
        # A row's last token has not been processed yet.
        if length == 0 or row_lengths[token_rows[first_token]] - 1 < fold_end:
            continue
        for layer_index in range(len(state.matrices)):
            slot_state = RecurrentState(*(tensor[layer_index, slot] for tensor in state))
            matrices = _compute_matrices(slot_state, fold_end - FOLD_INTERVAL, fold_end)
            slot_state.matrices.copy_(matrices)


def _split_projection(
    partial_sums: Tensor, weights: GatedDeltaWeights, state: RecurrentState
) -> _Projection:
    _, key_head_count, _, head_size = state.keys.shape
    value_head_count = state.updates.shape[1]
    group_count = weights.group_count
    projection = partial_sums.float().sum(0)
    head_columns = projection[:, : -2 * value_head_count].unflatten(1, (group_count, -1))
    scalar_columns = projection[:, -2 * value_head_count :].unflatten(1, (group_count, -1))
    key_size = key_head_count * head_size // group_count
    value_size = value_head_count * head_size // group_count
    *qkv, gates = head_columns.split([key_size, key_size, value_size, value_size], dim=2)
    beta_logits, decay_inputs = scalar_columns.chunk(2, dim=2)
    time_steps = functional.softplus(decay_inputs.flatten(1) + weights.dt_bias)
    return _Projection(
        conv_inputs=torch.cat([part.flatten(1) for part in qkv], dim=1).to(state.keys.dtype),
        gates=gates.reshape(-1, value_head_count, head_size),
        betas=beta_logits.flatten(1).sigmoid(),
        log_decays=-weights.a_log.exp() * time_steps,
    )


def _run_sequence(
    inputs: _Projection,
    weights: GatedDeltaWeights,
    state: RecurrentState,
    start: int,
    is_decode: bool,
) -> Tensor:
    """Return the outputs before the norm, and update `state`, which is one slot."""
    key_head_count, ring_size, head_size = state.keys.shape
    value_head_count = len(state.updates)
    heads = _apply_convolution(inputs.conv_inputs, weights.conv, state.conv_inputs, start)
    queries, keys, values = heads.unflatten(1, (-1, head_size)).split(
        [key_head_count, key_head_count, value_head_count], dim=1
    )
    keys = _normalize_l2(keys)
    queries = _normalize_l2(queries) * head_size**-0.5
    repeat_count = value_head_count // key_head_count
    repeated_keys = keys.repeat_interleave(repeat_count, dim=1)[..., None]
    repeated_queries = queries.repeat_interleave(repeat_count, dim=1)[..., None]
    decays = inputs.log_decays.exp()[..., None, None]

    end = start + len(values)
    # A decode step may hold draft tokens, so it folds nothing.
    fold_end = start if is_decode else end - end % FOLD_INTERVAL
    matrices = _compute_matrices(state, start - start % FOLD_INTERVAL, start)
    outputs = []
    for index, position in enumerate(range(start, end)):
        key = repeated_keys[index]
        matrices = matrices * decays[index]
        update = inputs.betas[index, :, None] * (values[index] - (key * matrices).sum(1))
        matrices = matrices + key * update[:, None]
        outputs.append((repeated_queries[index] * matrices).sum(1))
        if position + 1 == fold_end:
            state.matrices.copy_(matrices)
        elif position >= fold_end:
            state.keys[:, position % ring_size] = keys[index]
            state.updates[:, position % ring_size] = update
            state.log_decays[:, position % ring_size] = inputs.log_decays[index]
    return torch.stack(outputs)


def _apply_convolution(inputs: Tensor, weight: Tensor, ring: Tensor, start: int) -> Tensor:
    """Return the causal convolution after SiLU, and append `inputs` to `ring`."""
    tap_count = weight.shape[1]
    positions = torch.arange(start - tap_count + 1, start + len(inputs), device="cpu")
    earlier_positions = positions[: tap_count - 1]
    earlier_inputs = ring[earlier_positions % len(ring)].where(earlier_positions[:, None] >= 0, 0)
    windows = torch.cat([earlier_inputs, inputs]).float().unfold(0, tap_count, 1)
    stored_inputs = inputs[-len(ring) :]
    ring[positions[-len(stored_inputs) :] % len(ring)] = stored_inputs
    return functional.silu((windows * weight).sum(2))


def _normalize_l2(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def _compute_matrices(state: RecurrentState, base: int, end: int) -> Tensor:
    """Return the matrices of one slot after `end` tokens, given that it stores those at `base`."""
    key_head_count, ring_size, _ = state.keys.shape
    entries = torch.arange(base, end, device="cpu") % ring_size
    keys = state.keys[:, entries].float().repeat_interleave(len(state.updates) // key_head_count, 0)
    log_decays = state.log_decays[:, entries, None]
    total = log_decays.sum(1, keepdim=True)
    matrices = keys.mT @ (state.updates[:, entries] * torch.exp(total - log_decays.cumsum(1)))
    return matrices if base == 0 else matrices + total.exp() * state.matrices
