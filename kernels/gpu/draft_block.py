"""Gives each draft tree node the logits that a block-parallel draft model has for its depth."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs

COLUMNS_PER_PROGRAM = 4096


def gather_block_logits(
    block_logits: Tensor, positions: Tensor, first_parent: int, accumulate: bool, out: Tensor
) -> None:
    parent_count, vocab_size = out.shape
    launch_kernel(
        _gather_block_logits_kernel,
        (parent_count, triton.cdiv(vocab_size, COLUMNS_PER_PROGRAM)),
        block_logits,
        positions,
        out,
        first_parent,
        block_logits.shape[1],
        ACCUMULATE=accumulate,
        VOCAB_SIZE=vocab_size,
        LOGITS_STRIDE=block_logits.shape[2],
        BLOCK_SIZE=COLUMNS_PER_PROGRAM,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["first_parent", "batch_size"])
def _gather_block_logits_kernel(
    block_logits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_parent: int,
    batch_size: int,
    ACCUMULATE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    parent = first_parent + tl.program_id(0)
    root = parent % batch_size
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < VOCAB_SIZE
    out_ptrs = out_ptr + tl.program_id(0).to(tl.int64) * VOCAB_SIZE + columns
    wait_for_inputs()
    depth = tl.maximum(tl.load(positions_ptr + parent) - tl.load(positions_ptr + root), 0)
    source_row = (depth * batch_size + root).to(tl.int64)
    logits = tl.load(block_logits_ptr + source_row * LOGITS_STRIDE + columns, mask=mask)
    if ACCUMULATE:
        logits += tl.load(out_ptrs, mask=mask)
    tl.store(out_ptrs, logits, mask=mask)
