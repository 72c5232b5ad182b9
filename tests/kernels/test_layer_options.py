"""The kernel variants that families other than Llama use."""

import pytest
import torch

from rollout.kernels.layer_options import NormOptions, QKOptions
from rollout.kernels.moe import ClampedSwiGLU, SigmoidRouting
from tests.kernels.test_moe import run_moe
from tests.kernels.test_norm_rope import assert_qkv_close, make_qkv_inputs
from tests.utils.kernel_inputs import (
    PAGE_SIZE,
    make_moe_weights,
    make_nan_tensor,
    make_random_weight,
    make_workspace,
)
from tests.utils.kernels import (
    HALF_DTYPE,
    REFERENCE_OPS,
    TRITON_OPS,
    assert_close,
    run_kernel_and_reference,
)


@pytest.mark.parametrize("has_weight", [False, True])
def test_add_rms_norm_with_options_matches_reference(has_weight):
    weight, bias, addend_norm_weight = torch.randn(3, 96).to(HALF_DTYPE)
    actual, expected = run_kernel_and_reference(
        "apply_add_rms_norm",
        partial_sums=torch.randn(2, 3, 96),
        bias=bias,
        residual=torch.randn(3, 96).to(HALF_DTYPE),
        weight=weight if has_weight else None,
        eps=1e-5,
        out=make_nan_tensor(3, 96, dtype=HALF_DTYPE),
        options=NormOptions(
            weight_offset=1.0,
            addend_norm_weight=addend_norm_weight,
            addend_scale=0.3,
            output_scale=0.7,
        ),
    )
    assert_close(actual["residual"], expected["residual"])
    assert_close(actual["out"], expected["out"])


@pytest.mark.parametrize(
    ("rotary_size", "options"),
    [
        (16, QKOptions(norm_weight_offset=1.0, query_scale=0.4)),
        (24, QKOptions(is_rope_interleaved=True)),
    ],
)
def test_partial_rope_matches_reference(rotary_size, options):
    inputs = make_qkv_inputs(HALF_DTYPE, 4, 2, head_size=48, has_bias=True, has_qk_norm=True)
    actual, expected = run_kernel_and_reference(
        "apply_rope_and_store_kv", **inputs, cos_sin=torch.randn(3, rotary_size), options=options
    )
    assert_qkv_close(actual, expected)


def test_qk_norm_over_all_heads_matches_reference():
    inputs = make_qkv_inputs(HALF_DTYPE, 6, 2, head_size=16, has_bias=True, has_qk_norm=False)
    actual, expected = run_kernel_and_reference(
        "compute_qk_mean_squares",
        partial_sums=inputs["partial_sums"],
        bias=inputs["bias"],
        query_size=6 * 16,
        scale=0.5,
        out=make_nan_tensor(3, 2),
    )
    assert_close(actual["out"], expected["out"])
    inputs["qk_norm_weights"] = torch.randn(8, 16).to(HALF_DTYPE)
    options = QKOptions(mean_squares=expected["out"])
    actual, expected = run_kernel_and_reference(
        "apply_rope_and_store_kv", **inputs, cos_sin=torch.randn(3, 16), options=options
    )
    assert_qkv_close(actual, expected)


# These token counts select the small-M GEMM and the activation kernel, or the fused large GEMM.
@pytest.mark.parametrize("token_count", [3, 70, pytest.param(8192, marks=pytest.mark.gpu)])
def test_gated_gelu_matches_reference(token_count):
    size = 64 if token_count < 1000 else 2048
    actual, expected = run_kernel_and_reference(
        "run_swiglu_linear",
        x=torch.randn(token_count, size).to(HALF_DTYPE),
        weight=make_random_weight(2 * size, size).to(HALF_DTYPE),
        bias=None,
        workspace=make_workspace(token_count * size * 4),
        out=make_nan_tensor(token_count, size, dtype=HALF_DTYPE),
        activation="gelu_tanh",
    )
    assert_close(actual["out"], expected["out"])


@pytest.mark.parametrize("has_gate", [False, True])
def test_shared_expert_output_matches_reference(has_gate):
    actual, expected = run_kernel_and_reference(
        "add_shared_expert_output",
        partial_sums=torch.randn(2, 3, 96),
        x=torch.randn(3, 96).to(HALF_DTYPE),
        gate_weight=make_random_weight(1, 96).to(HALF_DTYPE) if has_gate else None,
        out=torch.randn(3, 96).to(HALF_DTYPE),
    )
    assert_close(actual["out"], expected["out"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("variant", ["sigmoid", "grouped-sigmoid", "clamped-swiglu"])
def test_moe_variant_matches_reference_beside_a_nan_token(variant):
    weights = make_moe_weights(
        expert_count=12, top_k=3, hidden_size=64, intermediate_size=24, dtype=HALF_DTYPE
    )
    # Most selection scores of a sigmoid router are then negative.
    weights = weights._replace(router_bias=0.3 * torch.randn(12) - 1)
    if variant == "clamped-swiglu":
        weights = weights._replace(
            clamped_swiglu=ClampedSwiGLU(alpha=1.7, limit=1.0),
            gate_up_bias=torch.randn(12, 48).to(HALF_DTYPE),
            down_bias=torch.randn(12, 64).to(HALF_DTYPE),
        )
    else:
        top_k_groups = 2 if variant == "grouped-sigmoid" else 4
        routing = SigmoidRouting(group_count=4, top_k_groups=top_k_groups, scale=2.5)
        weights = weights._replace(sigmoid_routing=routing)
    x = torch.randn(5, 64).to(HALF_DTYPE)
    x[-1] = torch.nan
    outputs, routed_experts = run_moe(TRITON_OPS, x, weights)
    expected_outputs, expected_experts = run_moe(REFERENCE_OPS, x, weights)
    assert torch.equal(routed_experts[PAGE_SIZE:-1], expected_experts[PAGE_SIZE:-1])
    assert len(set(routed_experts[-1].tolist()) & set(range(12))) == 3
    assert_close(outputs[:, :-1], expected_outputs[:, :-1])
