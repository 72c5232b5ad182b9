"""Conversions to and from FP8. The GPU's conversion to FP8 saturates, so none of them clamps."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from rollout.kernels import fp8
from rollout.kernels.fp8 import QuantizedTensor
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.tables import LayerKV

MIN_SCALE = tl.constexpr(fp8.MIN_SCALE)
MAX_KV_AMAX = tl.constexpr(fp8.MAX_KV_AMAX)


def quantize_rows(x: Tensor, out: QuantizedTensor) -> None:
    row_count, column_count = x.shape
    block_size = triton.next_power_of_2(column_count)
    launch_kernel(
        _quantize_rows_kernel,
        (row_count,),
        x,
        out,
        COLUMN_COUNT=column_count,
        ROW_STRIDE=x.stride(0),
        COLUMN_STRIDE=x.stride(1),
        OUT_STRIDE=out.data.stride(0),
        BLOCK_SIZE=block_size,
        num_warps=min(max(block_size // 512, 1), 16),
    )


def dequantize_kv_pages(kv: LayerKV, pages: Tensor, out: Tensor) -> None:
    _, kv_head_count, page_size, head_size = kv.k.shape
    launch_kernel(
        _dequantize_kv_kernel,
        (len(pages), kv_head_count),
        kv.k,
        kv.v,
        kv.amax,
        pages,
        out[0],
        out[1],
        PAGE_SIZE=page_size,
        HEAD_SIZE=head_size,
    )


@triton.constexpr_function
def get_fp8_max(dtype: tl.dtype) -> float:
    return 448.0 if dtype == tl.float8e4nv else 57344.0


@triton.jit
def store_quantized_row(
    x: tl.tensor, data_ptrs: tl.tensor, scale_ptr: tl.tensor, mask: tl.tensor
) -> None:
    """Quantize the fp32 row `x`, and store it and its scale in a `QuantizedTensor`."""
    amax = tl.max(tl.where(mask, tl.abs(x), 0.0))
    scale = tl.maximum(amax * (1 / get_fp8_max(tl.float8e4nv)), MIN_SCALE)
    tl.store(scale_ptr, scale)
    tl.store(data_ptrs, x * tl.div_rn(1.0, scale), mask=mask)


@triton.jit
def scale_to_fp8_range(
    x1: tl.tensor, x2: tl.tensor, mask: tl.tensor, min_scale: tl.tensor | None, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scale each key or value, given as its halves, to the range of `dtype`. Also return `amax`."""
    amax = tl.max(tl.where(mask, tl.maximum(tl.abs(x1), tl.abs(x2)), 0.0), 1, keep_dims=True)
    if min_scale is not None:
        amax = tl.maximum(amax, min_scale * get_fp8_max(dtype))
    amax = tl.minimum(tl.maximum(amax, MIN_SCALE), MAX_KV_AMAX)
    inverse_scale = tl.div_rn(1.0, amax) * get_fp8_max(dtype)
    return x1 * inverse_scale, x2 * inverse_scale, amax


@triton.jit
def unpack_fp8_to_fp16(pairs: tl.tensor, BYTE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Convert byte 0 or 1 of each 16-bit word in `pairs` from FP8 to fp16.

    Values are loaded in pairs because tensor cores can transpose 16-bit words, but not bytes.
    """
    if not is_cuda():
        return (pairs >> 8 * BYTE).to(tl.uint8).to(dtype, bitcast=True).to(tl.float16)
    else:
        return tl.inline_asm_elementwise(
            _get_unpack_ptx(BYTE, dtype), "=r,r", [pairs], tl.float16, is_pure=True, pack=2
        )


@triton.constexpr_function
def _get_unpack_ptx(byte: int, dtype: tl.dtype) -> str:
    if dtype == tl.float8e5:
        # An E5M2 number is the upper byte of an fp16 number.
        return f"prmt.b32 $0, $1, 0, {0x3414 if byte else 0x2404};"
    return (
        "{ .reg .b32 sorted; .reg .b16 byte<2>; "
        "prmt.b32 sorted, $1, 0, 0x3120; "
        "mov.b32 {byte0, byte1}, sorted; "
        f"cvt.rn.f16x2.e4m3x2 $0, byte{byte}; }}"
    )


@triton.jit
def _quantize_rows_kernel(
    x_ptr: tl.tensor,
    out: QuantizedTensor,
    COLUMN_COUNT: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_SIZE).to(tl.int64)
    wait_for_inputs()
    mask = columns < COLUMN_COUNT
    x = tl.load(x_ptr + row * ROW_STRIDE + columns * COLUMN_STRIDE, mask=mask).to(tl.float32)
    store_quantized_row(x, out.data + row * OUT_STRIDE + columns, out.scales + row, mask)


@triton.jit
def _dequantize_kv_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    out_k_ptr: tl.tensor,
    out_v_ptr: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    out_page = tl.program_id(0).to(tl.int64)
    kv_head_count = tl.num_programs(1)
    channels = tl.arange(0, HEAD_SIZE)[None, :]
    # A vector is the key or the value of one token in one KV head.
    vectors_in_page = tl.program_id(1) * PAGE_SIZE + tl.arange(0, PAGE_SIZE)[:, None]
    page = tl.load(pages_ptr + out_page).to(tl.int64)
    vectors = page * kv_head_count * PAGE_SIZE + vectors_in_page
    out_offsets = (out_page * kv_head_count * PAGE_SIZE + vectors_in_page) * HEAD_SIZE + channels
    for plane in tl.static_range(2):
        data = tl.load((k_ptr if plane == 0 else v_ptr) + vectors * HEAD_SIZE + channels)
        scales = tl.load(amax_ptr + vectors * 2 + plane) * (1 / get_fp8_max(data.dtype))
        out_ptrs = (out_k_ptr if plane == 0 else out_v_ptr) + out_offsets
        tl.store(out_ptrs, data.to(tl.float32) * scales)
