"""Adds the output of a shared expert to that of the routed experts."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.partial_sums import add_partial_sums, get_split_k_arguments


def add_shared_expert_output(
    partial_sums: Tensor,
    x: Tensor,
    gate_weight: Tensor | None,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    token_count, hidden_size = x.shape
    block_size = triton.next_power_of_2(hidden_size)
    runtime_split_k, max_split_k = get_split_k_arguments(partial_sums, batch_invariant)
    launch_kernel(
        _add_shared_expert_kernel,
        (token_count,),
        partial_sums,
        x,
        gate_weight,
        out,
        runtime_split_k,
        MAX_SPLIT_K=max_split_k,
        HIDDEN_SIZE=hidden_size,
        BLOCK_SIZE=block_size,
        num_warps=min(max(block_size // 256, 1), 16),
    )


@triton.jit(do_not_specialize=["split_k"])
def _add_shared_expert_kernel(
    partial_sums_ptr: tl.tensor,
    x_ptr: tl.tensor,
    gate_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    split_k: int | None,
    MAX_SPLIT_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_SIZE)
    mask = columns < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + columns
    if gate_weight_ptr is not None:
        gate_weight = tl.load(gate_weight_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    wait_for_inputs()
    routed_output = tl.load(out_ptr + offsets, mask=mask)
    output = add_partial_sums(partial_sums_ptr, columns, mask, split_k, MAX_SPLIT_K, HIDDEN_SIZE)
    if gate_weight_ptr is not None:
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
        output *= tl.sigmoid(tl.sum(x * gate_weight))
    tl.store(out_ptr + offsets, routed_output + output, mask=mask)
