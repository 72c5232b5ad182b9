"""The merge of split-KV attention outputs."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.softmax_state import EMPTY_ROW_MAX, merge_states, normalize_accumulator
from rollout.kernels.tables import SplitKVOutputs


def merge_splits(split_outputs: SplitKVOutputs, out: Tensor) -> None:
    """Merge by log-sum-exp. Tokens with a single split are already in `out`."""
    token_count, head_count, head_size = out.shape
    # The fewer tokens a step has, the more splits each token has.
    is_small_batch = token_count <= 32
    block_size = 128 if is_small_batch else 512
    launch_kernel(
        _merge_splits_kernel,
        (token_count, triton.cdiv(head_count * head_size, block_size)),
        split_outputs,
        out,
        len(split_outputs.split_counts),
        split_outputs.lse.shape[1],
        HEAD_COUNT=head_count,
        HEAD_SIZE=head_size,
        BLOCK_SPLITS=16 if is_small_batch else 8,
        BLOCK_SIZE=block_size,
    )


def merge_splits_in_order(split_outputs: SplitKVOutputs, out: Tensor) -> None:
    """Merge the softmax states of batch-invariant attention from left to right."""
    token_count, head_count, head_size = out.shape
    is_small_batch = token_count <= 16
    block_d = 32 if is_small_batch else triton.next_power_of_2(head_size)
    launch_kernel(
        _merge_splits_in_order_kernel,
        (token_count, head_count, triton.cdiv(head_size, block_d)),
        split_outputs,
        out,
        len(split_outputs.split_counts),
        split_outputs.lse.shape[1],
        HEAD_COUNT=head_count,
        HEAD_SIZE=head_size,
        BLOCK_SPLITS=16 if is_small_batch else 8,
        BLOCK_D=block_d,
        num_warps=1,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["batch_size", "max_split_count"])
def _merge_splits_kernel(
    split_outputs: SplitKVOutputs,
    out_ptr: tl.tensor,
    batch_size: int,
    max_split_count: int,
    HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each column keeps a copy of its head's row_max and sum_exp, so no sum crosses threads."""
    COLUMN_COUNT: tl.constexpr = HEAD_COUNT * HEAD_SIZE
    token = tl.program_id(0)
    split_count = tl.load(split_outputs.split_counts + token % batch_size)
    wait_for_inputs()
    if split_count <= 1:
        return
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    row_max = tl.full((BLOCK_SIZE,), EMPTY_ROW_MAX, tl.float32)
    sum_exp = tl.zeros_like(row_max)
    accumulator = tl.zeros_like(row_max)
    for first_split in range(0, split_count, BLOCK_SPLITS):
        # Triton allows no annotation here, so these are type comments.
        outputs = ()  # type: tuple[tl.tensor, ...]
        lses = ()  # type: tuple[tl.tensor, ...]
        new_max = row_max
        for offset in tl.static_range(BLOCK_SPLITS):
            index = token * max_split_count + first_split + offset
            mask = (first_split + offset < split_count) & (columns < COLUMN_COUNT)
            output_ptrs = split_outputs.outputs + index * COLUMN_COUNT + columns
            outputs += (tl.load(output_ptrs, mask=mask, other=0.0),)
            lse_ptrs = split_outputs.lse + index * HEAD_COUNT + columns // HEAD_SIZE
            lses += (tl.load(lse_ptrs, mask=mask, other=-float("inf")),)
        for offset in tl.static_range(BLOCK_SPLITS):
            new_max = tl.maximum(new_max, lses[offset])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        sum_exp *= rescale
        accumulator *= rescale
        for offset in tl.static_range(BLOCK_SPLITS):
            weight = tl.exp2(lses[offset] - row_max)
            sum_exp += weight
            accumulator += outputs[offset] * weight
    out_ptrs = out_ptr + token * COLUMN_COUNT + columns
    tl.store(out_ptrs, accumulator / sum_exp, mask=columns < COLUMN_COUNT)


@triton.jit(do_not_specialize=["batch_size", "max_split_count"])
def _merge_splits_in_order_kernel(
    split_outputs: SplitKVOutputs,
    out_ptr: tl.tensor,
    batch_size: int,
    max_split_count: int,
    HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1) + tl.arange(0, 1)
    split_count = tl.load(split_outputs.split_counts + token % batch_size)
    wait_for_inputs()
    if split_count <= 1:
        return
    channels = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    channel_mask = channels < HEAD_SIZE
    row_max = tl.full((1,), EMPTY_ROW_MAX, tl.float32)
    sum_exp = tl.zeros((1,), tl.float32)
    accumulator = tl.zeros((1, BLOCK_D), tl.float32)
    for first_split in range(0, split_count, BLOCK_SPLITS):
        # Unrolled so that the loads overlap.
        for offset in tl.static_range(BLOCK_SPLITS):
            index = (token * max_split_count + first_split + offset) * HEAD_COUNT + head
            split_mask = first_split + offset < split_count
            state_ptr = split_outputs.lse + 2 * index
            split_max = tl.load(state_ptr, mask=split_mask, other=EMPTY_ROW_MAX)
            split_sum_exp = tl.load(state_ptr + 1, mask=split_mask, other=0.0)
            split_accumulator = tl.load(
                split_outputs.outputs + index[:, None] * HEAD_SIZE + channels,
                mask=split_mask & channel_mask,
                other=0.0,
            )
            row_max, sum_exp, accumulator = merge_states(
                row_max, sum_exp, accumulator, split_max, split_sum_exp, split_accumulator
            )
    out_ptrs = out_ptr + (token * HEAD_COUNT + head)[:, None] * HEAD_SIZE + channels
    tl.store(out_ptrs, normalize_accumulator(sum_exp, accumulator), mask=channel_mask)
