"""Batch-invariant versions of the reference kernels.

Torch selects the summation order, and vectorized or scalar code, from a tensor's shape. These
functions therefore process one token at a time.
"""

from collections import defaultdict
from functools import reduce
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.layer_options import (
    DEFAULT_NORM_OPTIONS,
    DEFAULT_QK_OPTIONS,
    Activation,
    LatentWeights,
    NormOptions,
    QKOptions,
)
from rollout.kernels.moe import MoEWeights
from rollout.kernels.ops import GemmOperand
from rollout.kernels.reference import (
    attention,
    latent_attention,
    linear,
    moe,
    norm_rope,
    top_k_top_p,
)
from rollout.kernels.segments import EMPTY_ROW_MAX, SEGMENT_BOUNDARIES
from rollout.kernels.tables import NO_SPLIT, AttentionMetadata, LayerKV, RequestState, TokenBatch


def _make_token_slices(x: Tensor) -> list[slice]:
    return [slice(index, index + 1) for index in range(len(x))]


def run_linear(x: GemmOperand, weight: GemmOperand, workspace: Tensor) -> Tensor:
    assert isinstance(x, Tensor)
    # GEMM inputs are cloned because BLAS also selects its code by memory alignment.
    partial_sums = [
        linear.run_linear(x[token].clone(), weight, workspace) for token in _make_token_slices(x)
    ]
    return torch.cat(partial_sums, dim=1)


def run_swiglu_linear(
    x: GemmOperand,
    weight: GemmOperand,
    bias: Tensor | None,
    workspace: Tensor,
    out: Tensor,
    activation: Activation = "silu",
) -> None:
    assert isinstance(x, Tensor)
    for token in _make_token_slices(x):
        linear.run_swiglu_linear(x[token].clone(), weight, bias, workspace, out[token], activation)


def compute_logits(x: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(run_linear(x.float(), weight.float(), workspace=out)[0])


def run_fused_moe(
    x: Tensor,
    weights: MoEWeights,
    slots: Tensor,
    page_size: int,
    routed_experts: Tensor | None,
    workspace: Tensor,
) -> Tensor:
    expert_outputs = [
        moe.run_fused_moe(
            x[token].clone(), weights, slots[token], page_size, routed_experts, workspace
        )
        for token in _make_token_slices(x)
    ]
    return torch.cat(expert_outputs, dim=1)


def add_shared_expert_output(
    partial_sums: Tensor, x: Tensor, gate_weight: Tensor | None, out: Tensor
) -> None:
    for token in _make_token_slices(x):
        moe.add_shared_expert_output(partial_sums[:, token], x[token], gate_weight, out[token])


def apply_add_rms_norm(
    partial_sums: Tensor | None,
    bias: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    out: GemmOperand,
    options: NormOptions = DEFAULT_NORM_OPTIONS,
) -> None:
    assert isinstance(out, Tensor)
    for token in _make_token_slices(out):
        token_sums = None if partial_sums is None else partial_sums[:, token]
        norm_rope.apply_add_rms_norm(
            token_sums, bias, residual[token], weight, eps, out[token], options
        )


def compute_qk_mean_squares(
    partial_sums: Tensor, bias: Tensor | None, query_size: int, scale: float, out: Tensor
) -> None:
    for token in _make_token_slices(out):
        norm_rope.compute_qk_mean_squares(
            partial_sums[:, token], bias, query_size, scale, out[token]
        )


def compute_rope_cos_sin(positions: Tensor, inv_freq: Tensor, scale: float, out: Tensor) -> None:
    for token in _make_token_slices(out):
        norm_rope.compute_rope_cos_sin(positions[token], inv_freq, scale, out[token])


def apply_rope_and_store_kv(
    partial_sums: Tensor,
    bias: Tensor | None,
    qk_norm_weights: Tensor | None,
    eps: float,
    cos_sin: Tensor | None,
    slots: Tensor,
    kv: LayerKV,
    queries: Tensor,
    options: QKOptions = DEFAULT_QK_OPTIONS,
) -> None:
    for token in _make_token_slices(queries):
        mean_squares = None if options.mean_squares is None else options.mean_squares[token]
        norm_rope.apply_rope_and_store_kv(
            partial_sums=partial_sums[:, token],
            bias=bias,
            qk_norm_weights=qk_norm_weights,
            eps=eps,
            cos_sin=None if cos_sin is None else cos_sin[token],
            slots=slots[token],
            kv=kv,
            queries=queries[token],
            options=options._replace(mean_squares=mean_squares),
        )


def store_latent_kv(
    partial_sums: Tensor,
    weights: LatentWeights,
    cos_sin: Tensor,
    slots: Tensor,
    kv: LayerKV,
    query_latents: Tensor,
) -> None:
    for token in _make_token_slices(slots):
        latent_attention.store_latent_kv(
            partial_sums[:, token], weights, cos_sin[token], slots[token], kv, query_latents[token]
        )


def absorb_queries(
    partial_sums: Tensor, weights: LatentWeights, cos_sin: Tensor, queries: Tensor
) -> None:
    for token in _make_token_slices(queries):
        latent_attention.absorb_queries(
            partial_sums[:, token], weights, cos_sin[token], queries[token]
        )


def expand_values(latent_outputs: Tensor, weights: LatentWeights, out: Tensor) -> None:
    for token in _make_token_slices(out):
        latent_attention.expand_values(latent_outputs[token].clone(), weights, out[token])


def compute_top_k_top_p_thresholds(
    logits: Tensor, tokens: TokenBatch, requests: RequestState, workspace: Tensor, out: Tensor
) -> None:
    for token in _make_token_slices(out):
        top_k_top_p.compute_top_k_top_p_thresholds(
            logits[token],
            tokens.slice_range(token.start, token.stop),
            requests,
            workspace,
            out[token],
        )


class _SoftmaxState(NamedTuple):
    """The online softmax state of each head, where a key's weight is exp(score - row_max)."""

    row_max: Tensor
    sum_exp: Tensor  # the sum of the weights
    accumulator: Tensor  # the weighted sum of the values


def run_paged_attention(
    queries: Tensor,
    kv: LayerKV,
    page_table: Tensor,
    tokens: TokenBatch,
    metadata: AttentionMetadata,
    sliding_window: int,
    out: Tensor,
) -> None:
    """Compute attention segment by segment. Draft tokens must form a chain.

    Work items start at a segment boundary, and only a token's first item may span several segments.
    """
    batch_size = len(queries) // metadata.node_count
    kv_indices = tokens.kv_index.tolist()
    states_by_token: dict[int, dict[int, _SoftmaxState]] = defaultdict(dict)
    for item in attention.get_work_items(metadata).tolist():
        first_entry, entry_count, row, kv_start, kv_end, split = item
        split_index = 0 if split == NO_SPLIT else split
        for node, entry in product(range(metadata.node_count), range(entry_count)):
            token_index = node * batch_size + first_entry + entry
            kv_length = kv_indices[token_index] + 1
            window_start = kv_length - sliding_window if sliding_window else 0
            states_by_token[token_index][split_index] = _compute_range_state(
                query=queries[token_index],
                kv=kv,
                pages=page_table[row],
                start=max(kv_start, metadata.first_kv_index, window_start),
                end=min(kv_end, kv_length),
            )
    for token_index, states in states_by_token.items():
        state = reduce(_merge_states, (states[index] for index in range(len(states))))
        if kv.sinks is not None:
            state = _merge_states(state, _make_sink_state(kv.sinks, state))
        out[token_index] = (state.accumulator / state.sum_exp.clamp(min=1e-30)).flatten(0, 1)


def _make_sink_state(sinks: Tensor, like: _SoftmaxState) -> _SoftmaxState:
    return _SoftmaxState(
        row_max=sinks.float().view_as(like.row_max),
        sum_exp=torch.ones_like(like.sum_exp),
        accumulator=torch.zeros_like(like.accumulator),
    )


def _compute_range_state(
    query: Tensor, kv: LayerKV, pages: Tensor, start: int, end: int
) -> _SoftmaxState:
    is_interior = (start < SEGMENT_BOUNDARIES) & (end > SEGMENT_BOUNDARIES)
    boundaries = [start, *SEGMENT_BOUNDARIES[is_interior].tolist(), end]
    states = (_compute_segment_state(query, kv, pages, *bounds) for bounds in pairwise(boundaries))
    return reduce(_merge_states, states)


def _compute_segment_state(
    query: Tensor, kv: LayerKV, pages: Tensor, start: int, end: int
) -> _SoftmaxState:
    _, kv_head_count, page_size, head_size = kv.k.shape
    grouped_query = query.float().view(kv_head_count, -1, head_size) * head_size**-0.5
    if start >= end:
        zeros = torch.zeros_like(grouped_query[..., :1])
        return _SoftmaxState(
            row_max=zeros + EMPTY_ROW_MAX,
            sum_exp=zeros,
            accumulator=torch.zeros_like(grouped_query[..., : kv.v.shape[3]]),
        )
    key_index = torch.arange(start, end, device=pages.device)
    page = pages[key_index // page_size]
    offset = key_index % page_size
    keys = kv.k[page, :, offset].float().transpose(0, 1)
    values = kv.v[page, :, offset].float().transpose(0, 1)
    scores = grouped_query @ keys.mT
    row_max = scores.amax(-1, keepdim=True)
    weights = (scores - row_max).exp()
    return _SoftmaxState(
        row_max=row_max, sum_exp=weights.sum(-1, keepdim=True), accumulator=weights @ values
    )


def _merge_states(left: _SoftmaxState, right: _SoftmaxState) -> _SoftmaxState:
    row_max = torch.maximum(left.row_max, right.row_max)
    left_scale = (left.row_max - row_max).exp()
    right_scale = (right.row_max - row_max).exp()
    return _SoftmaxState(
        row_max=row_max,
        sum_exp=left.sum_exp * left_scale + right.sum_exp * right_scale,
        accumulator=left.accumulator * left_scale + right.accumulator * right_scale,
    )
