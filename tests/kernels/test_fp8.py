"""FP8 quantization, and the kernels that read FP8 weights or FP8 KV."""

import pytest
import torch

from rollout.kernels.fp8 import E4M3, MAX_KV_AMAX, SCALE_BLOCK_SIZE, QuantizedTensor
from rollout.kernels.moe import get_moe_workspace_bytes
from rollout.kernels.ops import get_ops
from rollout.kernels.reference.fp8 import cast_with_saturation
from rollout.kernels.tables import NO_SPLIT, AttentionMetadata, LayerKV
from tests.utils.kernel_inputs import (
    PAGE_SIZE,
    make_int32_tensor,
    make_moe_weights,
    make_nan_tensor,
    make_token_batch,
    make_workspace,
)
from tests.utils.kernels import (
    DEVICE,
    HALF_DTYPE,
    REFERENCE_OPS,
    TRITON_OPS,
    assert_close,
    copy_to_device,
    run_kernel_and_reference,
)
from tests.utils.paged_attention import (
    compute_expected_attention,
    get_causal_key_indices,
    make_paged_kv,
    make_split_kv_metadata,
)

E5M2 = torch.float8_e5m2
QUANTIZED_TRITON_OPS = get_ops(torch.device("cuda"), quantized=True)
QUANTIZED_REFERENCE_OPS = get_ops(torch.device("cpu"), quantized=True)


@pytest.fixture(autouse=True)
def gpu_conversion_emulation(monkeypatch):
    """Make the interpreter's FP8 conversions round to even and saturate, as a GPU's do."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    original_convert_float = interpreter._convert_float
    dtypes = {"fp8e4nv": E4M3, "fp8e5": E5M2, "fp16": torch.float16, "fp32": torch.float32}

    def convert_float(data, source_type, target_type, rounding_mode):
        if 8 not in (source_type.primitive_bitwidth, target_type.primitive_bitwidth):
            return original_convert_float(data, source_type, target_type, rounding_mode)
        x = torch.from_numpy(data.flatten()).view(dtypes[source_type.name]).float()
        dtype = dtypes[target_type.name]
        if dtype.itemsize == 1:
            result = cast_with_saturation(x, dtype).view(torch.uint8)
        else:
            result = x.to(dtype)
        return result.numpy().reshape(data.shape)

    monkeypatch.setattr(interpreter, "_convert_float", convert_float)


def make_quantized_output(row_count, column_count):
    return QuantizedTensor(
        data=make_nan_tensor(row_count, column_count).to(E4M3), scales=make_nan_tensor(row_count)
    )


def quantize_with_reference(x):
    out = make_quantized_output(*x.shape)
    REFERENCE_OPS.quantize_rows(x, out)
    return out


def quantize_weight(weight, has_block_scales):
    """With block scales, the blocks of a row get different magnitudes."""
    if not has_block_scales:
        return quantize_with_reference(weight)
    blocks = weight.reshape(-1, SCALE_BLOCK_SIZE)
    data, scales = quantize_with_reference(blocks * (0.2 + torch.rand(len(blocks), 1)))
    return QuantizedTensor(data=data.view(weight.shape), scales=scales.view(len(weight), -1))


def make_fp8_paged_kv(lengths, kv_head_count, head_size, dtype):
    """Return FP8 KV whose tokens have different scales, its fp32 values, and the page table."""
    kv, page_table = make_paged_kv(lengths, kv_head_count, head_size, torch.float32)
    stacked_kv = torch.stack([kv.k, kv.v], dim=-2)
    stacked_kv = stacked_kv * (0.2 + torch.rand_like(stacked_kv[..., :1]))
    amax = stacked_kv.abs().amax(-1)
    scaled_kv = stacked_kv * torch.finfo(dtype).max / amax[..., None]
    k, v = cast_with_saturation(scaled_kv, dtype).unbind(-2)
    fp8_kv = LayerKV(k=k.contiguous(), v=v.contiguous(), amax=amax)
    fp32_kv = torch.empty(2, *k.shape)
    REFERENCE_OPS.dequantize_kv_pages(fp8_kv, torch.arange(len(k)), fp32_kv)
    return fp8_kv, LayerKV(k=fp32_kv[0], v=fp32_kv[1]), page_table


def assert_fp8_close(actual, expected):
    """Allow under 1% of the values, those at a rounding boundary, to differ by one ULP."""
    ulp_errors = (actual.cpu().view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
    assert ulp_errors.max() <= 1
    assert ulp_errors.float().mean() < 0.01


@pytest.mark.parametrize("dtype", [HALF_DTYPE, torch.float64])
@pytest.mark.parametrize(
    "make_view",
    [lambda x: x[:, 100:], lambda x: x.T.contiguous().T[:, :300]],
    ids=["row_major", "column_major"],
)
def test_quantize_rows_equals_reference_for_any_magnitude_and_strides(dtype, make_view):
    row_magnitudes = torch.tensor([0, 1e-3, 1, 30, 1e4])
    matrix = (torch.randn(5, 400) * row_magnitudes[:, None]).to(dtype)
    out = copy_to_device(make_quantized_output(5, 300))
    TRITON_OPS.quantize_rows(make_view(copy_to_device(matrix)), out)

    x = make_view(matrix)
    expected = quantize_with_reference(x)
    assert torch.equal(out.data.cpu().view(torch.uint8), expected.data.view(torch.uint8))
    assert torch.equal(out.scales.cpu(), expected.scales)
    max_errors = x.abs() / 16 + expected.scales[:, None] / 1024
    assert ((expected.dequantize() - x).abs() <= max_errors).all()


def test_rms_norm_with_quantized_output_matches_reference():
    inputs = {
        "partial_sums": torch.randn(2, 3, 200),
        "bias": None,
        "residual": torch.randn(3, 200),
        "weight": torch.randn(200),
        "eps": 1e-6,
    }
    buffer = copy_to_device(make_quantized_output(3, 256))
    out = QuantizedTensor(data=buffer.data[:, :200], scales=buffer.scales)
    QUANTIZED_TRITON_OPS.apply_add_rms_norm(**copy_to_device(inputs), out=out)
    expected = make_quantized_output(3, 200)
    QUANTIZED_REFERENCE_OPS.apply_add_rms_norm(**inputs, out=expected)
    assert_fp8_close(out.data, expected.data)
    fp8_max = torch.finfo(E4M3).max
    assert_close(out.scales.cpu() * fp8_max, expected.scales * fp8_max)


@pytest.mark.parametrize("M", [1, 19, 50, 130, 520])
@pytest.mark.parametrize(
    ("N", "K", "has_bias", "has_block_scales"),
    [(64, 512, False, False), (100, 336, True, False), (40, 512, True, True)],
)
def test_fp8_linear_and_swiglu_match_reference(M, N, K, has_bias, has_block_scales):
    x = quantize_with_reference(torch.randn(M, K) * torch.rand(M, 1))
    weight = quantize_weight(
        torch.randn(2 * N, K) * torch.rand(2 * N, 1) * K**-0.5, has_block_scales
    )
    # The rows of the input are followed by NaN, which the kernel must not read.
    padded_data = copy_to_device(torch.cat([x.data, make_quantized_output(M, 16).data], dim=1))
    device_x = QuantizedTensor(data=padded_data[:, :K], scales=copy_to_device(x.scales))
    device_weight = copy_to_device(weight)

    workspace = copy_to_device(make_workspace())
    partial_sums = QUANTIZED_TRITON_OPS.run_linear(device_x, device_weight, workspace)
    expected = QUANTIZED_REFERENCE_OPS.run_linear(x, weight, None)[0]
    torch.testing.assert_close(partial_sums.float().sum(0).cpu(), expected, atol=1e-2, rtol=1e-2)

    bias = torch.randn(2 * N).to(HALF_DTYPE) if has_bias else None
    out = copy_to_device(make_nan_tensor(M, N, dtype=HALF_DTYPE))
    QUANTIZED_TRITON_OPS.run_swiglu_linear(device_x, device_weight, copy_to_device(bias), None, out)
    expected = make_nan_tensor(M, N, dtype=HALF_DTYPE)
    QUANTIZED_REFERENCE_OPS.run_swiglu_linear(x, weight, bias, None, expected)
    assert_close(out.cpu(), expected)


@pytest.mark.parametrize(
    ("token_count", "hidden_size", "intermediate_size", "has_block_scales"),
    [(5, 256, 48, False), (70, 144, 128, False), (70, 256, 256, True)],
)
def test_fp8_moe_matches_reference(token_count, hidden_size, intermediate_size, has_block_scales):
    expert_count = 3
    top_k = 2

    def quantize_experts(weight):
        row_magnitudes = 0.5 + torch.rand(expert_count, weight.shape[1], 1)
        data, scales = quantize_weight((weight * row_magnitudes).flatten(0, 1), has_block_scales)
        return data.view(weight.shape), scales.unflatten(0, (expert_count, -1))

    x = torch.randn(token_count, hidden_size).to(HALF_DTYPE)
    weights = make_moe_weights(expert_count, top_k, hidden_size, intermediate_size, HALF_DTYPE)
    gate_up, gate_up_scales = quantize_experts(weights.gate_up)
    down, down_scales = quantize_experts(weights.down)
    workspace_bytes = get_moe_workspace_bytes(
        HALF_DTYPE, token_count, hidden_size, intermediate_size, expert_count, top_k, quantized=True
    )
    inputs = {
        "x": x,
        "weights": weights._replace(
            gate_up=gate_up, gate_up_scales=gate_up_scales, down=down, down_scales=down_scales
        ),
        "slots": PAGE_SIZE + torch.arange(token_count).int(),
        "page_size": PAGE_SIZE,
        "routed_experts": None,
        "workspace": make_workspace(workspace_bytes),
    }
    outputs = QUANTIZED_TRITON_OPS.run_fused_moe(**copy_to_device(inputs)).cpu()
    expected = QUANTIZED_REFERENCE_OPS.run_fused_moe(**inputs)
    assert (outputs - expected).float().norm() < 0.04 * expected.float().norm()


def make_kv_store_inputs(dtype, head_size, first_centered_pair):
    """Return 4 tokens with 6 query heads, 2 KV heads and a large bias, and an empty FP8 cache."""
    k, v = torch.zeros(2, 4, 2, PAGE_SIZE, head_size).to(dtype)
    amax = torch.zeros(4, 2, PAGE_SIZE, 2)
    return {
        "partial_sums": torch.randn(2, 4, 10 * head_size),
        "bias": (10 * torch.randn(10 * head_size)).to(HALF_DTYPE),
        "qk_norm_weights": None,
        "eps": 1e-6,
        "slots": make_int32_tensor([17, 63, 32, 33]),
        "kv": LayerKV(k=k, v=v, amax=amax, first_centered_pair=first_centered_pair),
        "queries": make_nan_tensor(4, 6, head_size, dtype=HALF_DTYPE),
    }


def assert_fp8_kv_close(actual, expected):
    assert_close(actual.amax, expected.amax)
    assert_fp8_close(actual.k, expected.k)
    assert_fp8_close(actual.v, expected.v)


parametrize_kv_formats = pytest.mark.parametrize(
    ("dtype", "head_size", "first_centered_pair"), [(E4M3, 128, 40), (E5M2, 80, 0)]
)


def test_stored_fp8_kv_uses_calibrated_scales_unless_it_would_saturate():
    inputs = make_kv_store_inputs(E4M3, head_size=64, first_centered_pair=None)
    min_scales = torch.tensor([[0.5, 0.25], [1.0, 0.001]])
    inputs["kv"] = inputs["kv"]._replace(min_scales=min_scales)
    actual, expected = run_kernel_and_reference("apply_rope_and_store_kv", **inputs, cos_sin=None)
    assert_fp8_kv_close(actual["kv"], expected["kv"])
    scales = (actual["kv"].amax[1, :, 1] / torch.finfo(E4M3).max).flatten().tolist()
    assert scales[:3] == [0.5, 0.25, 1.0]
    assert scales[3] > 0.01


@parametrize_kv_formats
def test_stored_fp8_kv_is_centered_scaled_and_saturated(dtype, head_size, first_centered_pair):
    inputs = make_kv_store_inputs(dtype, head_size, first_centered_pair)
    # One key and one value are out of range.
    inputs["partial_sums"][0, 1, 7 * head_size] = 1e9
    inputs["partial_sums"][0, 2, 9 * head_size + 1] = -1e30
    actual, expected = run_kernel_and_reference(
        "apply_rope_and_store_kv", **inputs, cos_sin=torch.randn(4, head_size)
    )
    assert_close(actual["queries"], expected["queries"])
    assert_fp8_kv_close(actual["kv"], expected["kv"])
    assert actual["kv"].amax.max() == MAX_KV_AMAX
    assert actual["kv"].k.float().isfinite().all()
    assert actual["kv"].v.float().isfinite().all()


@parametrize_kv_formats
def test_fp8_kv_without_rope_equals_a_rotation_by_zero(dtype, head_size, first_centered_pair):
    inputs = make_kv_store_inputs(dtype, head_size, first_centered_pair)
    results = run_kernel_and_reference("apply_rope_and_store_kv", **inputs, cos_sin=None)
    identity = torch.cat([torch.ones(4, head_size // 2), torch.zeros(4, head_size // 2)], dim=1)
    REFERENCE_OPS.apply_rope_and_store_kv(**inputs, cos_sin=identity)
    for result in results:
        assert_close(result["queries"], inputs["queries"])
        assert_fp8_kv_close(result["kv"], inputs["kv"])


@pytest.mark.parametrize(
    ("dtype", "head_count", "kv_head_count", "head_size", "sliding_window"),
    [(E4M3, 8, 2, 128, 0), (E5M2, 3, 1, 64, 40), (E4M3, 7, 1, 24, 0)],
)
def test_attention_over_fp8_kv_matches_torch_for_tile_and_row_items(
    dtype, head_count, kv_head_count, head_size, sliding_window
):
    kv, fp32_kv, page_table = make_fp8_paged_kv([300, 37], kv_head_count, head_size, dtype)
    rows = [0, 0, 0, 0, 1]
    positions = [296, 297, 298, 299, 36]
    metadata = make_split_kv_metadata(
        tile_items=[(0, 4, 0, 0, 160, 0)],
        row_items=[*((token, 1, 0, 160, 300, 1) for token in range(4)), (4, 1, 1, 0, 37, NO_SPLIT)],
        split_counts=[2, 2, 2, 2, 1],
        head_count=head_count,
        head_size=head_size,
    )
    queries = torch.randn(len(rows), head_count, head_size).to(HALF_DTYPE)
    key_indices = get_causal_key_indices(positions, sliding_window)
    expected = compute_expected_attention(queries, fp32_kv, page_table, rows, key_indices)
    for result in run_kernel_and_reference(
        "run_paged_attention",
        queries=queries,
        kv=kv,
        page_table=page_table,
        tokens=make_token_batch(rows, positions),
        metadata=metadata,
        sliding_window=sliding_window,
        out=torch.full_like(queries, torch.nan),
    ):
        assert_close(result["out"], expected)


def test_attention_over_saturated_fp8_kv_stays_finite():
    kv, _, page_table = make_fp8_paged_kv([20], kv_head_count=1, head_size=64, dtype=E4M3)
    kv.amax.fill_(MAX_KV_AMAX)
    actual, expected = run_kernel_and_reference(
        "run_paged_attention",
        queries=torch.full((1, 2, 64), 1e6),
        kv=kv,
        page_table=page_table,
        tokens=make_token_batch(rows=[0], positions=[19]),
        metadata=AttentionMetadata(tile_items=make_int32_tensor([(0, 1, 0, 0, 20, NO_SPLIT)])),
        sliding_window=0,
        out=make_nan_tensor(1, 2, 64),
    )
    torch.testing.assert_close(actual["out"], expected["out"], atol=0, rtol=1e-3)


def test_dequantize_kv_pages_matches_reference():
    kv, fp32_kv, page_table = make_fp8_paged_kv([48], kv_head_count=2, head_size=64, dtype=E4M3)
    pages = page_table[0, 1:]
    out = torch.empty(2, len(pages), 2, PAGE_SIZE, 64, dtype=HALF_DTYPE, device=DEVICE)
    TRITON_OPS.dequantize_kv_pages(copy_to_device(kv), copy_to_device(pages), out)
    assert_close(out.cpu(), torch.stack([fp32_kv.k[pages], fp32_kv.v[pages]]).to(HALF_DTYPE))
