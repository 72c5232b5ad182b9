"""Looks up the KV slots of a step's tokens in the page tables of the window groups."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.constants import NULL_PAGE
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs

TOKENS_PER_PROGRAM = 128


def compute_window_slots(
    page_tables: Tensor,
    rows: Tensor,
    kv_indices: Tensor,
    slots: Tensor,
    page_size: int,
    out: Tensor,
) -> None:
    launch_kernel(
        _window_slots_kernel,
        (triton.cdiv(len(slots), TOKENS_PER_PROGRAM), len(page_tables)),
        page_tables,
        rows,
        kv_indices,
        slots,
        out,
        len(slots),
        page_tables.stride(0),
        page_tables.stride(1),
        out.stride(0),
        PAGE_SIZE=page_size,
        BLOCK_SIZE=TOKENS_PER_PROGRAM,
    )


@triton.jit(do_not_specialize=["token_count", "group_stride", "row_stride", "out_stride"])
def _window_slots_kernel(
    page_tables_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    kv_indices_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    token_count: int,
    group_stride: int,
    row_stride: int,
    out_stride: int,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    group = tl.program_id(1).to(tl.int64)
    mask = tokens < token_count
    wait_for_inputs()
    slots = tl.load(slots_ptr + tokens, mask=mask, other=-1)
    has_page = slots >= (NULL_PAGE + 1) * PAGE_SIZE
    rows = tl.load(rows_ptr + tokens, mask=has_page, other=0)
    kv_indices = tl.load(kv_indices_ptr + tokens, mask=has_page, other=0)
    pages_ptrs = page_tables_ptr + group * group_stride + rows * row_stride
    pages = tl.load(pages_ptrs + kv_indices // PAGE_SIZE, mask=has_page, other=NULL_PAGE)
    window_slots = tl.where(has_page, pages * PAGE_SIZE + kv_indices % PAGE_SIZE, slots)
    tl.store(out_ptr + group * out_stride + tokens, window_slots, mask=mask)
