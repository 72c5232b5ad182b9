"""Programmatic dependent launch (PDL).

From Hopper on, a kernel can start while the previous kernel is still running. Until it has waited
for that kernel, it may read only weights and step metadata that no running kernel writes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.language.target_info import cuda_capability_geq

from rollout.kernels.tuning import H100_PROFILE, DeviceProfile, get_gpu_profile


def get_current_profile() -> DeviceProfile:
    """Return the profile of the current CUDA device. Triton's interpreter gets an H100's."""
    if not torch.cuda.is_initialized():
        return H100_PROFILE
    return get_gpu_profile(torch.cuda.current_device())


def launch_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Launch `kernel` with PDL if the GPU has it. The kernel must call `wait_for_inputs`."""
    kernel[grid](*args, launch_pdl=get_current_profile().capability >= (9, 0), **kwargs)


@triton.jit
def wait_for_previous_kernel() -> None:
    if cuda_capability_geq(9, 0):
        cuda.gdc_wait()


@triton.jit
def launch_dependents() -> None:
    """Allow the next kernel to start."""
    if cuda_capability_geq(9, 0):
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_inputs(EARLY_LAUNCH: tl.constexpr = False) -> None:  # type: ignore[assignment]
    """Wait for the previous kernel, and allow the next one to start.

    With EARLY_LAUNCH, the next kernel may start before the wait. It can then overlap all earlier
    kernels back to, and including, the last one without EARLY_LAUNCH.
    """
    if EARLY_LAUNCH:
        launch_dependents()
    wait_for_previous_kernel()
    if not EARLY_LAUNCH:
        launch_dependents()


@triton.jit
def prefetch_to_l2(ptrs: tl.tensor, BYTE_COUNT: tl.constexpr) -> None:
    """Start loading BYTE_COUNT bytes from each of `ptrs` into the L2 cache."""
    if cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
            "=r,l,r",
            [ptrs, tl.full(ptrs.shape, BYTE_COUNT, tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
