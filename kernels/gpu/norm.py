"""The RMS norm, fused with the residual addition that precedes it."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.fp8 import QuantizedTensor
from rollout.kernels.gpu.all_reduce import sum_published_rows
from rollout.kernels.gpu.fp8 import store_quantized_row
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.partial_sums import add_partial_sums, get_split_k_arguments, load_bias
from rollout.kernels.layer_options import (
    DEFAULT_NORM_OPTIONS,
    NormOptions,
)
from rollout.kernels.ops import GemmOperand
from rollout.kernels.peer_buffers import PeerBuffers


def apply_add_rms_norm(
    partial_sums: Tensor | None,
    bias: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    out: GemmOperand,
    options: NormOptions = DEFAULT_NORM_OPTIONS,
    batch_invariant: bool = False,
) -> None:
    token_count, hidden_size = residual.shape
    block_size = triton.next_power_of_2(hidden_size)
    out_data, out_scales = out if isinstance(out, QuantizedTensor) else (out, None)
    runtime_split_k, max_split_k = get_split_k_arguments(partial_sums, batch_invariant)
    # An early launch gives the small GEMM that follows time to prefetch its weight.
    early_launch = hidden_size <= 1024 and token_count <= 64 and not batch_invariant
    launch_kernel(
        _add_rms_norm_kernel,
        (token_count,),
        partial_sums,
        options.peers,
        bias,
        residual,
        weight,
        options.addend_norm_weight,
        out_data,
        out_scales,
        eps,
        runtime_split_k,
        MAX_SPLIT_K=max_split_k,
        HIDDEN_SIZE=hidden_size,
        WEIGHT_OFFSET=options.weight_offset,
        ADDEND_SCALE=options.addend_scale,
        OUTPUT_SCALE=options.output_scale,
        OUT_STRIDE=out_data.stride(0),
        BLOCK_SIZE=block_size,
        EARLY_LAUNCH=early_launch,
        num_warps=min(max(block_size // 256, 1), 16),
    )


@triton.jit
def normalize_rms(x: tl.tensor, eps: float, HIDDEN_SIZE: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + eps)


@triton.jit
def load_norm_weight(ptrs: tl.tensor, mask: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    weight = tl.load(ptrs, mask=mask)
    if OFFSET != 0:
        weight = weight.to(tl.float32) + OFFSET
    return weight


@triton.jit(do_not_specialize=["split_k"])
def _add_rms_norm_kernel(
    partial_sums_ptr: tl.tensor,
    peers: PeerBuffers | None,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    addend_norm_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    eps: float,
    split_k: int | None,
    MAX_SPLIT_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ADDEND_SCALE: tl.constexpr,
    OUTPUT_SCALE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_SIZE)
    mask = columns < HIDDEN_SIZE
    token = tl.program_id(0)
    offsets = token.to(tl.int64) * HIDDEN_SIZE + columns
    if weight_ptr is not None:
        weight = load_norm_weight(weight_ptr + columns, mask, WEIGHT_OFFSET)
    if addend_norm_weight_ptr is not None:
        addend_weight = load_norm_weight(addend_norm_weight_ptr + columns, mask, WEIGHT_OFFSET)
    bias = load_bias(bias_ptr, columns, mask)
    wait_for_inputs(EARLY_LAUNCH)
    x = tl.load(residual_ptr + offsets, mask=mask, other=0.0)
    if MAX_SPLIT_K:
        if peers is None:
            delta = add_partial_sums(
                partial_sums_ptr, columns, mask, split_k, MAX_SPLIT_K, HIDDEN_SIZE
            )
        else:
            delta = sum_published_rows(peers, columns, mask, HIDDEN_SIZE)
        delta += bias
        if addend_norm_weight_ptr is not None:
            delta = tl.where(mask, normalize_rms(delta, eps, HIDDEN_SIZE) * addend_weight, 0.0)
        if ADDEND_SCALE != 1:
            delta *= ADDEND_SCALE
        x = (x + delta).to(x.dtype)
        tl.store(residual_ptr + offsets, x, mask=mask)
    out_ptrs = out_ptr + token.to(tl.int64) * OUT_STRIDE + columns
    if weight_ptr is None:
        normalized = x.to(tl.float32)
    else:
        normalized = normalize_rms(x, eps, HIDDEN_SIZE) * weight
    if OUTPUT_SCALE != 1:
        normalized *= OUTPUT_SCALE
    if out_scales_ptr is None:
        tl.store(out_ptrs, normalized, mask=mask)
    else:
        store_quantized_row(normalized, out_ptrs, out_scales_ptr + token, mask)
