"""Batch-invariant versions of the GPU ops, for deterministic inference.

Floating-point addition is not associative, so these ops fix the order of every sum. GEMMs never use
cuBLAS, and attention uses fixed KV segments. The MoE and sampling kernels are already
batch-invariant.
"""

from functools import partial

from torch import Tensor

from rollout.kernels import tuning
from rollout.kernels.gpu import attention, latent_attention, norm, rope, shared_expert
from rollout.kernels.gpu.gemm_large_m import run_large_m_gemm
from rollout.kernels.gpu.gemm_small_m import run_small_m_gemm
from rollout.kernels.gpu.gemm_swiglu import run_swiglu_gemm
from rollout.kernels.gpu.launch import get_current_profile
from rollout.kernels.layer_options import (
    Activation,
)
from rollout.kernels.ops import GemmOperand

store_latent_kv = partial(latent_attention.store_latent_kv, batch_invariant=True)
absorb_queries = partial(latent_attention.absorb_queries, batch_invariant=True)
expand_values = partial(latent_attention.expand_values, batch_invariant=True)
run_paged_attention = partial(attention.run_paged_attention, batch_invariant=True)
apply_add_rms_norm = partial(norm.apply_add_rms_norm, batch_invariant=True)
add_shared_expert_output = partial(shared_expert.add_shared_expert_output, batch_invariant=True)
compute_qk_mean_squares = partial(rope.compute_qk_mean_squares, batch_invariant=True)
apply_rope_and_store_kv = partial(rope.apply_rope_and_store_kv, batch_invariant=True)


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
    M, N = out.shape
    run_swiglu_gemm(x, weight, bias, out, tuning.select_swiglu_config(M, N, profile), activation)


def compute_logits(x: Tensor, weight: Tensor, out: Tensor) -> None:
    N, K = weight.shape
    sm_count = get_current_profile().sm_count
    config = tuning.select_large_m_config(len(x), N, K, split_k=1, sm_count=sm_count)
    run_large_m_gemm(x, weight, out[None], split_k=1, config=config)
