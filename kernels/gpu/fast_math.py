"""Single-instruction GPU approximations, accurate to about 22 bits.

Triton's interpreter has only the exact functions.
"""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.target_info import is_cuda

LOG2_E = tl.constexpr(math.log2(math.e))
GELU_SIGMOID_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC_COEFFICIENT = tl.constexpr(0.044715)


@triton.jit
def fast_log(x: tl.tensor) -> tl.tensor:
    return libdevice.fast_logf(x) if is_cuda() else tl.log(x)


@triton.jit
def multiply_by_sigmoid(x: tl.tensor, logit: tl.tensor) -> tl.tensor:
    denominator = 1 + tl.exp2(logit * -LOG2_E)
    return libdevice.fast_dividef(x, denominator) if is_cuda() else x / denominator


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    logit = x
    if ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 equals sigmoid(2 * y).
        logit = GELU_SIGMOID_SCALE * (x + GELU_CUBIC_COEFFICIENT * x * x * x)
    return multiply_by_sigmoid(x, logit)
