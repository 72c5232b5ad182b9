"""Linear layers, with unquantized or FP8 operands."""

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.fp8 import QuantizedTensor
from rollout.kernels.layer_options import (
    Activation,
)
from rollout.kernels.ops import GemmOperand


def run_linear(x: GemmOperand, weight: GemmOperand, workspace: Tensor) -> Tensor:
    assert isinstance(x, Tensor) and isinstance(weight, Tensor)
    return functional.linear(x, weight)[None]


def run_swiglu_linear(
    x: GemmOperand,
    weight: GemmOperand,
    bias: Tensor | None,
    workspace: Tensor,
    out: Tensor,
    activation: Activation = "silu",
) -> None:
    assert isinstance(x, Tensor) and isinstance(weight, Tensor)
    out.copy_(apply_gated_activation(functional.linear(x, weight, bias).float(), activation))


def apply_gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    if activation == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    return functional.silu(gate) * up


def run_fp8_linear(x: GemmOperand, weight: GemmOperand, workspace: Tensor) -> Tensor:
    assert isinstance(x, QuantizedTensor) and isinstance(weight, QuantizedTensor)
    return run_linear(x.dequantize(), weight.dequantize(), workspace)


def run_fp8_swiglu_linear(
    x: GemmOperand,
    weight: GemmOperand,
    bias: Tensor | None,
    workspace: Tensor,
    out: Tensor,
    activation: Activation = "silu",
) -> None:
    assert isinstance(x, QuantizedTensor) and isinstance(weight, QuantizedTensor)
    fp32_bias = None if bias is None else bias.float()
    run_swiglu_linear(x.dequantize(), weight.dequantize(), fp32_bias, workspace, out, activation)


def compute_logits(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(x.float(), weight.float().T, out=out)
