import pytest
import torch

from rollout.kernels.gpu.gemm_swiglu import run_swiglu_gemm
from rollout.kernels.tuning import SWIGLU_TILE_COSTS
from tests.utils.kernel_inputs import make_nan_tensor, make_random_weight, make_workspace
from tests.utils.kernels import (
    HALF_DTYPE,
    REFERENCE_OPS,
    TRITON_OPS,
    assert_close,
    copy_to_device,
    run_kernel_and_reference,
)


@pytest.mark.parametrize("M", [1, 19, 70, 300])
@pytest.mark.parametrize(("N", "K"), [(192, 768), (200, 72), (100, 36)])
def test_linear_and_swiglu_match_reference(M, N, K):
    x = torch.randn(M, K).to(HALF_DTYPE)
    weight = make_random_weight(2 * N, K).to(HALF_DTYPE)
    partial_sums = TRITON_OPS.run_linear(*copy_to_device((x, weight, make_workspace())))
    expected = REFERENCE_OPS.run_linear(x.float(), weight.float(), workspace=None)[0]
    assert_close(partial_sums.sum(0).to("cpu", HALF_DTYPE), expected.to(HALF_DTYPE))

    for bias in (torch.randn(2 * N).to(HALF_DTYPE), None):
        actual, expected = run_kernel_and_reference(
            "run_swiglu_linear",
            x=x,
            weight=weight,
            bias=bias,
            workspace=make_workspace(),
            out=make_nan_tensor(M, N, dtype=HALF_DTYPE),
        )
        assert_close(actual["out"], expected["out"])


@pytest.mark.parametrize("config", SWIGLU_TILE_COSTS)
def test_swiglu_gemm_matches_reference_with_each_config(config):
    x = torch.randn(2200, 72).to(HALF_DTYPE)
    weight = (torch.randn(2 * 200, 72) / 8).to(HALF_DTYPE)
    expected = make_nan_tensor(2200, 200, dtype=HALF_DTYPE)
    out = copy_to_device(expected)
    run_swiglu_gemm(copy_to_device(x), copy_to_device(weight), bias=None, out=out, config=config)
    REFERENCE_OPS.run_swiglu_linear(x, weight, bias=None, workspace=None, out=expected)
    assert_close(out.cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, HALF_DTYPE])
def test_logits_are_not_rounded_to_the_weight_dtype(dtype):
    actual, expected = run_kernel_and_reference(
        "compute_logits",
        x=torch.randn(7, 64).to(dtype),
        weight=torch.randn(1001, 64).to(dtype),
        out=make_nan_tensor(7, 1001),
    )
    assert_close(actual["out"], expected["out"])
