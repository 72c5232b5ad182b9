"""The sigmoid gate on the output of attention."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs

BLOCK_SIZE = 1024


def apply_output_gate(gates: Tensor, output: Tensor) -> None:
    size = output[0].numel()
    launch_kernel(
        _output_gate_kernel,
        (len(output), triton.cdiv(size, BLOCK_SIZE)),
        gates,
        output,
        SIZE=size,
        BLOCK_SIZE=BLOCK_SIZE,
    )


@triton.jit
def _output_gate_kernel(
    gates_ptr: tl.tensor, output_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    wait_for_inputs()
    gates = tl.load(gates_ptr + offsets, mask=mask).to(tl.float32)
    output = tl.load(output_ptr + offsets, mask=mask)
    tl.store(output_ptr + offsets, output * tl.sigmoid(gates), mask=mask)
