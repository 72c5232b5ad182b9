"""Online softmax arithmetic for batch-invariant attention.

A state is (row_max, sum_exp, accumulator). With weights 2 ** (score - row_max), `sum_exp` is the
sum of the weights, and `accumulator` is the weighted sum of the values. Batch-invariant kernels
are compiled with `enable_fp_fusion=False`, so that only explicit `tl.fma` calls are fused.
"""

import triton
import triton.language as tl

from rollout.kernels import segments

MIN_SEGMENT_LENGTH = tl.constexpr(segments.MIN_SEGMENT_LENGTH)
SEGMENT_MULTIPLE_LIMIT = tl.constexpr(segments.SEGMENT_MULTIPLE_LIMIT)
EMPTY_ROW_MAX = tl.constexpr(segments.EMPTY_ROW_MAX)
FP32_ONE_BITS = tl.constexpr(0x3F800000)


@triton.jit
def is_segment_boundary(key_index: tl.tensor) -> tl.tensor:
    """Return whether `key_index` is a nonzero element of `SEGMENT_BOUNDARIES`."""
    lowest_bit = key_index & -key_index
    return (lowest_bit >= MIN_SEGMENT_LENGTH) & (lowest_bit > key_index // SEGMENT_MULTIPLE_LIMIT)


@triton.jit
def sum_in_fixed_point(weights: tl.tensor) -> tl.tensor:
    """Sum each row of up to 128 weights in [0, 1], with a result independent of the order.

    The order of a floating-point `tl.sum` depends on the tensor's layout, so this adds integers.
    """
    fixed_point = (weights + 1.0).to(tl.int32, bitcast=True) - FP32_ONE_BITS
    return tl.sum(fixed_point, 1).to(tl.float32) * 2.0**-23


@triton.jit
def merge_states(
    left_max: tl.tensor,
    left_sum_exp: tl.tensor,
    left_accumulator: tl.tensor,
    right_max: tl.tensor,
    right_sum_exp: tl.tensor,
    right_accumulator: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merge two states. If one is empty, the result is exactly the other."""
    row_max = tl.maximum(left_max, right_max)
    left_scale = tl.exp2(left_max - row_max)
    right_scale = tl.exp2(right_max - row_max)
    return (
        row_max,
        tl.fma(left_sum_exp, left_scale, right_sum_exp * right_scale),
        tl.fma(left_accumulator, left_scale[:, None], right_accumulator * right_scale[:, None]),
    )


@triton.jit
def normalize_accumulator(sum_exp: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    return accumulator * (1 / tl.maximum(sum_exp, 1e-30))[:, None]
