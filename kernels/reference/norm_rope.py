"""RMS norm, RoPE and the KV cache write."""

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.fp8 import MAX_KV_AMAX, MIN_SCALE, QuantizedTensor
from rollout.kernels.layer_options import (
    DEFAULT_NORM_OPTIONS,
    DEFAULT_QK_OPTIONS,
    NormOptions,
    QKOptions,
)
from rollout.kernels.ops import GemmOperand
from rollout.kernels.reference.all_reduce import sum_published_rows
from rollout.kernels.reference.fp8 import cast_with_saturation, quantize_rows
from rollout.kernels.tables import LayerKV


def apply_add_rms_norm(
    partial_sums: Tensor | None,
    bias: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    out: GemmOperand,
    options: NormOptions = DEFAULT_NORM_OPTIONS,
) -> None:
    if options.peers is not None:
        partial_sums = sum_published_rows(options.peers, len(residual))[None]
    if partial_sums is not None:
        addend = add_partial_sums(partial_sums, bias)
        if options.addend_norm_weight is not None:
            addend = apply_rms_norm(addend, options.addend_norm_weight, eps, options.weight_offset)
        residual.copy_(residual + addend * options.addend_scale)
    normalized = residual.float()
    if weight is not None:
        normalized = apply_rms_norm(normalized, weight, eps, options.weight_offset)
    normalized = normalized * options.output_scale
    if isinstance(out, QuantizedTensor):
        quantize_rows(normalized, out)
    else:
        out.copy_(normalized)


def compute_qk_mean_squares(
    partial_sums: Tensor, bias: Tensor | None, query_size: int, scale: float, out: Tensor
) -> None:
    squares = add_partial_sums(partial_sums, bias).square()
    key_squares, _ = squares[:, query_size:].chunk(2, dim=1)
    out[:, 0] = squares[:, :query_size].mean(1) * scale
    out[:, 1] = key_squares.mean(1) * scale


def compute_rope_cos_sin(positions: Tensor, inv_freq: Tensor, scale: float, out: Tensor) -> None:
    angles = positions[:, None].float() * inv_freq
    torch.mul(torch.cat([angles.cos(), angles.sin()], dim=-1), scale, out=out)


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
    token_count, head_count, head_size = queries.shape
    kv_head_count = kv.k.shape[1]
    qkv = add_partial_sums(partial_sums, bias).view(token_count, -1, head_size)
    q, k, v = qkv.tensor_split([-2 * kv_head_count, -kv_head_count], dim=1)
    if options.output_gates is not None:
        q, gates = q.unflatten(1, (head_count, 2)).unbind(2)
        options.output_gates.copy_(gates.flatten(1))
    if qk_norm_weights is not None:
        q, k = _normalize_qk(q, k, qk_norm_weights, eps, options)
    if cos_sin is not None:
        q = apply_rope(q, cos_sin, options.is_rope_interleaved)
        k = apply_rope(k, cos_sin, options.is_rope_interleaved)
    queries.copy_(q * options.query_scale)
    if kv.first_centered_pair is not None and bias is not None:
        key_bias = bias.view(-1, head_size)[-2 * kv_head_count : -kv_head_count]
        k = _subtract_key_bias(
            k, key_bias, cos_sin, kv.first_centered_pair, options.is_rope_interleaved
        )
    _store_kv(k, v, slots, kv)


def apply_output_gate(gates: Tensor, output: Tensor) -> None:
    output.copy_(output * gates.float().sigmoid())


def apply_rms_norm(x: Tensor, weight: Tensor, eps: float, weight_offset: float = 0.0) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight.float() + weight_offset, eps)


def apply_rope(x: Tensor, cos_sin: Tensor, is_interleaved: bool = False) -> Tensor:
    """Rotate the first `cos_sin.shape[1]` channels of `x`, [token_count, head_count, head_size]."""
    rotary_size = cos_sin.shape[1]
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    if is_interleaved:
        x1 = x[..., 0:rotary_size:2]
        x2 = x[..., 1:rotary_size:2]
    else:
        x1, x2 = x[..., :rotary_size].chunk(2, dim=-1)
    rotated = _join_pairs(x1 * cos - x2 * sin, x2 * cos + x1 * sin, is_interleaved)
    return torch.cat([rotated, x[..., rotary_size:]], dim=-1)


def _join_pairs(x1: Tensor, x2: Tensor, is_interleaved: bool) -> Tensor:
    return torch.stack([x1, x2], dim=-1 if is_interleaved else -2).flatten(-2)


def _normalize_qk(
    q: Tensor, k: Tensor, weights: Tensor, eps: float, options: QKOptions
) -> tuple[Tensor, Tensor]:
    offset = options.norm_weight_offset
    if options.mean_squares is None:
        q = apply_rms_norm(q, weights[0], eps, offset)
        k = apply_rms_norm(k, weights[1], eps, offset)
        return q, k
    query_weights, key_weights = (weights.float() + offset).split([q.shape[1], k.shape[1]])
    inverse_rms = torch.rsqrt(options.mean_squares + eps)[:, :, None, None]
    return q * inverse_rms[:, 0] * query_weights, k * inverse_rms[:, 1] * key_weights


def add_partial_sums(partial_sums: Tensor, bias: Tensor | None) -> Tensor:
    result = partial_sums.float().sum(0)
    return result if bias is None else result + bias


def _subtract_key_bias(
    k: Tensor,
    key_bias: Tensor,
    cos_sin: Tensor | None,
    first_centered_pair: int,
    is_interleaved: bool,
) -> Tensor:
    """Subtract the bias from the channels that RoPE rotates slowly or not at all.

    A large bias, as in Qwen2.5, would leave FP8 no precision for the rest of the key. Subtracting
    one vector from all keys shifts a query's scores equally, which does not change the softmax.
    """
    if cos_sin is None:
        is_centered = torch.arange(k.shape[-1] // 2, device=k.device) >= first_centered_pair
        return k - key_bias * _join_pairs(is_centered, is_centered, is_interleaved)
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    is_centered = torch.arange(cos.shape[-1], device=k.device) >= first_centered_pair
    pair_scales = torch.where(is_centered, torch.hypot(cos, sin), 0)
    channel_scales = _join_pairs(pair_scales, pair_scales, is_interleaved)
    unrotated_count = k.shape[-1] - cos_sin.shape[1]
    return k - key_bias * functional.pad(channel_scales, (0, unrotated_count), value=1)


def _store_kv(k: Tensor, v: Tensor, slots: Tensor, kv: LayerKV) -> None:
    page_size = kv.k.shape[2]
    pages = slots // page_size
    offsets = slots % page_size
    if kv.amax is not None:
        stacked_kv = torch.stack([k, v], dim=2)
        amax = stacked_kv.abs().amax(-1)
        if kv.min_scales is not None:
            amax = torch.maximum(amax, kv.min_scales * torch.finfo(kv.k.dtype).max)
        amax = amax.clamp(MIN_SCALE, MAX_KV_AMAX)
        kv.amax[pages, :, offsets] = amax
        inverse_scales = torch.finfo(kv.k.dtype).max / amax
        k, v = cast_with_saturation(stacked_kv * inverse_scales[..., None], kv.k.dtype).unbind(2)
    kv.k[pages, :, offsets] = k.to(kv.k.dtype)
    kv.v[pages, :, offsets] = v.to(kv.v.dtype)
