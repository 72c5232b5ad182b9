import pytest
import torch

from rollout.kernels import tuning
from rollout.kernels.layer_options import QKOptions
from rollout.kernels.reference.norm_rope import apply_rms_norm
from rollout.kernels.tables import LayerKV
from tests.utils.kernel_inputs import PAGE_SIZE, make_int32_tensor, make_nan_tensor
from tests.utils.kernels import (
    HALF_DTYPE,
    REFERENCE_OPS,
    TRITON_OPS,
    assert_close,
    copy_to_device,
    run_kernel_and_reference,
)

parametrize_qkv_shapes = pytest.mark.parametrize(
    ("dtype", "head_count", "kv_head_count", "head_size", "has_bias", "has_qk_norm"),
    [
        (torch.float32, 9, 3, 64, False, False),
        (HALF_DTYPE, 12, 2, 128, True, False),
        (HALF_DTYPE, 4, 4, 80, True, True),
        (HALF_DTYPE, 0, 2, 128, True, True),
    ],
)


def make_qkv_inputs(dtype, head_count, kv_head_count, head_size, has_bias, has_qk_norm):
    """Return the arguments of `apply_rope_and_store_kv` for three tokens, except `cos_sin`."""
    qkv_size = (head_count + 2 * kv_head_count) * head_size
    k, v = torch.randn(2, 4, kv_head_count, PAGE_SIZE, head_size).to(dtype)
    return {
        "partial_sums": torch.randn(2, 3, qkv_size),
        "bias": torch.randn(qkv_size).to(dtype) if has_bias else None,
        "qk_norm_weights": torch.randn(2, head_size).to(dtype) if has_qk_norm else None,
        "eps": 1e-6,
        "slots": make_int32_tensor([17, 63, 32]),
        "kv": LayerKV(k=k, v=v),
        "queries": make_nan_tensor(3, head_count, head_size, dtype=dtype),
    }


def assert_qkv_close(actual, expected):
    assert_close(actual["queries"], expected["queries"])
    assert_close(actual["kv"].k, expected["kv"].k)
    assert_close(actual["kv"].v, expected["kv"].v)


@pytest.mark.parametrize(
    ("dtype", "split_k", "has_bias"),
    [(torch.float32, 0, False), (HALF_DTYPE, 1, True), (HALF_DTYPE, 3, False)],
)
def test_add_rms_norm_matches_reference(dtype, split_k, has_bias):
    actual, expected = run_kernel_and_reference(
        "apply_add_rms_norm",
        partial_sums=torch.randn(split_k, 5, 576) if split_k else None,
        bias=torch.randn(576).to(dtype) if has_bias else None,
        residual=torch.randn(5, 576).to(dtype),
        weight=torch.randn(576).to(dtype),
        eps=1e-5,
        out=make_nan_tensor(5, 576, dtype=dtype),
    )
    assert_close(actual["residual"], expected["residual"])
    assert_close(actual["out"], expected["out"])


def test_add_rms_norm_with_a_strided_output_writes_only_its_columns():
    x = torch.randn(5, 96)
    weight = torch.randn(96)
    buffer = copy_to_device(torch.zeros(5, 3 * 96))
    TRITON_OPS.apply_add_rms_norm(
        partial_sums=None,
        bias=None,
        residual=copy_to_device(x),
        weight=copy_to_device(weight),
        eps=1e-5,
        out=buffer[:, 96:192],
    )
    expected = torch.nn.functional.pad(apply_rms_norm(x, weight, 1e-5), (96, 96))
    assert_close(buffer.cpu(), expected)


def test_rope_cos_sin_is_accurate_at_large_positions():
    actual, expected = run_kernel_and_reference(
        "compute_rope_cos_sin",
        positions=make_int32_tensor([0, 1, 777, 131071]),
        inv_freq=1e6 ** -torch.linspace(0, 1, 40),
        scale=1.2,
        out=make_nan_tensor(4, 80),
    )
    assert_close(actual["out"], expected["out"])


@parametrize_qkv_shapes
@pytest.mark.parametrize("max_program_count", [1, 100])
def test_rope_and_kv_store_match_reference(
    monkeypatch,
    dtype,
    head_count,
    kv_head_count,
    head_size,
    has_bias,
    has_qk_norm,
    max_program_count,
):
    monkeypatch.setattr(tuning, "MAX_ROPE_PROGRAM_COUNT", max_program_count)
    inputs = make_qkv_inputs(dtype, head_count, kv_head_count, head_size, has_bias, has_qk_norm)
    actual, expected = run_kernel_and_reference(
        "apply_rope_and_store_kv", **inputs, cos_sin=torch.randn(3, head_size)
    )
    assert_qkv_close(actual, expected)


def test_output_gates_are_split_from_the_queries_and_applied():
    inputs = make_qkv_inputs(HALF_DTYPE, 6, 1, 48, has_bias=True, has_qk_norm=True)
    inputs["queries"] = inputs["queries"][:, :3].contiguous()
    options = QKOptions(output_gates=make_nan_tensor(3, 3 * 48, dtype=HALF_DTYPE))
    actual, expected = run_kernel_and_reference(
        "apply_rope_and_store_kv", **inputs, cos_sin=torch.randn(3, 12), options=options
    )
    assert_qkv_close(actual, expected)
    gates = expected["options"].output_gates
    assert_close(actual["options"].output_gates, gates)
    actual, expected = run_kernel_and_reference(
        "apply_output_gate", gates=gates, output=torch.randn_like(gates)
    )
    assert_close(actual["output"], expected["output"])


@parametrize_qkv_shapes
def test_kv_store_without_rope_equals_a_rotation_by_zero(
    dtype, head_count, kv_head_count, head_size, has_bias, has_qk_norm
):
    inputs = make_qkv_inputs(dtype, head_count, kv_head_count, head_size, has_bias, has_qk_norm)
    results = run_kernel_and_reference("apply_rope_and_store_kv", **inputs, cos_sin=None)
    identity = torch.cat([torch.ones(3, head_size // 2), torch.zeros(3, head_size // 2)], dim=1)
    REFERENCE_OPS.apply_rope_and_store_kv(**inputs, cos_sin=identity)
    for result in results:
        assert_qkv_close(result, inputs)
