"""Runs Triton kernels and their references. Without a GPU, Triton's interpreter runs them."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from rollout.kernels.ops import get_ops

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter has no bf16 arithmetic.
HALF_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

TRITON_OPS = get_ops(torch.device("cuda"))
REFERENCE_OPS = get_ops(torch.device("cpu"))


def copy_to_device(values):
    """Copy all tensors in the nested structure `values` to DEVICE."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE, copy=True), values)


def run_kernel_and_reference(op_name, **arguments):
    """Run both implementations of an op, each on a copy of `arguments`.

    Return the two copies after the calls, on the CPU: the Triton kernel's, then the reference's.
    """
    kernel_arguments = copy_to_device(arguments)
    reference_arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
    getattr(TRITON_OPS, op_name)(**kernel_arguments)
    getattr(REFERENCE_OPS, op_name)(**reference_arguments)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, kernel_arguments), reference_arguments


def assert_kernel_matches_reference(op_name, **arguments):
    """Compare all arguments after the op with torch's default tolerances, and return them."""
    actual, expected = run_kernel_and_reference(op_name, **arguments)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    return expected


def assert_close(actual, expected):
    """Compare with the tolerance for the dtype of `expected`."""
    tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
