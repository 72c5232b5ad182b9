"""Unquantized linear layers. Each call selects a Triton GEMM or cuBLAS from its shape."""

import torch
from torch import Tensor

from rollout.kernels import tuning
from rollout.kernels.gpu.gemm_large_m import run_large_m_gemm
from rollout.kernels.gpu.gemm_small_m import run_small_m_gemm
from rollout.kernels.gpu.gemm_swiglu import apply_swiglu, run_swiglu_gemm
from rollout.kernels.gpu.launch import get_current_profile
from rollout.kernels.layer_options import (
    Activation,
)
from rollout.kernels.ops import GemmOperand
from rollout.kernels.workspace import view_workspace


def run_linear(x: GemmOperand, weight: GemmOperand, workspace: Tensor) -> Tensor:
    assert isinstance(x, Tensor) and isinstance(weight, Tensor)
    profile = get_current_profile()
    if (
        tuning.should_use_split_k_gemm(x, weight, profile)
        or tuning.select_small_m_config(x, weight, profile, is_swiglu=False) is not None
    ):
        return run_triton_linear(x, weight, workspace)
    return run_cublas_gemm(x, weight, workspace)[None]


def run_triton_linear(x: GemmOperand, weight: GemmOperand, workspace: Tensor) -> Tensor:
    """Compute `run_linear` without cuBLAS. The sum of the partial sums is batch-invariant."""
    assert isinstance(x, Tensor) and isinstance(weight, Tensor)
    M, K = x.shape
    N = len(weight)
    profile = get_current_profile()
    config = tuning.select_small_m_config(x, weight, profile, is_swiglu=False)
    if config is not None:
        partial_sums = view_workspace(workspace, torch.float32, config.split_k, M, N)
        run_small_m_gemm(x, weight, None, partial_sums, config, is_swiglu=False)
        return partial_sums
    split_k = tuning.select_split_k(weight, profile)
    config = tuning.select_large_m_config(M, N, K, split_k, profile.sm_count)
    partial_sums = view_workspace(workspace, torch.float32, config.split_k, M, N)
    run_large_m_gemm(x, weight, partial_sums, split_k, config)
    return partial_sums


def run_swiglu_linear(
    x: GemmOperand,
    weight: GemmOperand,
    bias: Tensor | None,
    workspace: Tensor,
    out: Tensor,
    activation: Activation = "silu",
) -> None:
    assert isinstance(x, Tensor) and isinstance(weight, Tensor)
    profile = get_current_profile()
    config = tuning.select_small_m_config(x, weight, profile, is_swiglu=True)
    if config is not None:
        run_small_m_gemm(x, weight, bias, out, config, is_swiglu=True, activation=activation)
        return
    config = tuning.select_swiglu_config_if_faster(x, out.shape[1], profile)
    if config is not None and bias is None:
        run_swiglu_gemm(x, weight, None, out, config, activation)
    else:
        apply_swiglu(run_cublas_gemm(x, weight, workspace), bias, out, activation)


def compute_logits(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(x, weight.T, out_dtype=torch.float32, out=out)


def run_cublas_gemm(x: Tensor, weight: Tensor, workspace: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out=view_workspace(workspace, x.dtype, len(x), len(weight)))
