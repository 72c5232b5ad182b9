"""All code paths of a batch-invariant kernel give bitwise equal results."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from rollout.kernels.gpu.softmax_state import is_segment_boundary
from rollout.kernels.segments import SEGMENT_BOUNDARIES
from tests.utils.batch_invariance import (
    find_attention_differences,
    find_linear_differences,
    find_logits_differences,
    find_norm_and_rope_differences,
    find_swiglu_differences,
)
from tests.utils.kernels import DEVICE


def make_gpu_case(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def tensor_core_emulation(monkeypatch):
    """Make the interpreter's dot accumulate like tensor cores: in order, 16 of K at a time."""

    def create_dot(self, left, right, accumulator, *precision_arguments):
        result = accumulator.data
        for k_start in range(0, left.data.shape[1], 16):
            k = slice(k_start, k_start + 16)
            partial_sum = left.data[:, k].astype(float) @ right.data[k].astype(float)
            result = (result + partial_sum).astype(np.float32)
        return TensorHandle(result, accumulator.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)


@pytest.mark.parametrize(
    ("N", "K"), [(128, 768), (100, 72), make_gpu_case(1536, 8960), make_gpu_case(2048, 1536)]
)
def test_linear_is_equal_for_all_token_counts_and_configs(N, K):
    assert not find_linear_differences(N, K)


@pytest.mark.parametrize(
    ("N", "K", "has_bias"), [(160, 128, True), make_gpu_case(8960, 1536, False)]
)
def test_swiglu_linear_is_equal_for_all_token_counts_and_configs(N, K, has_bias):
    assert not find_swiglu_differences(N, K, has_bias)


@pytest.mark.parametrize(("vocab_size", "hidden_size"), [(301, 72), make_gpu_case(151936, 1536)])
def test_logits_are_equal_for_all_token_counts(vocab_size, hidden_size):
    assert not find_logits_differences(vocab_size, hidden_size)


def test_norm_and_rope_are_equal_for_any_split_k():
    assert not find_norm_and_rope_differences(
        hidden_size=1536, head_count=12, kv_head_count=2, head_size=128
    )


@pytest.mark.parametrize(
    ("head_count", "kv_head_count", "head_size", "sliding_window", "lengths", "prefix_length"),
    [
        (3, 1, 64, 0, [513, 600, 40], 496),
        (2, 1, 24, 300, [290, 600, 258], 272),
        make_gpu_case(12, 2, 128, 0, [1025, 1300, 33000, 9000, 40], 1008),
    ],
)
@pytest.mark.slow
def test_attention_is_equal_in_prefill_and_all_decode_plans(
    head_count, kv_head_count, head_size, sliding_window, lengths, prefix_length
):
    assert not find_attention_differences(
        head_count, kv_head_count, head_size, sliding_window, lengths, prefix_length
    )


@triton.jit
def _mark_boundaries_kernel(out_ptr, BLOCK_COUNT: tl.constexpr, BLOCK_N: tl.constexpr):
    blocks = tl.arange(0, BLOCK_COUNT)
    tl.store(out_ptr + blocks, is_segment_boundary(blocks * BLOCK_N))


def test_kernel_and_host_have_the_same_segment_boundaries():
    block_count = 4096
    block_n = 32
    is_boundary = torch.zeros(block_count, dtype=torch.int32, device=DEVICE)
    _mark_boundaries_kernel[(1,)](is_boundary, block_count, block_n)
    expected = SEGMENT_BOUNDARIES[1 : np.searchsorted(SEGMENT_BOUNDARIES, block_count * block_n)]
    assert (is_boundary.nonzero()[:, 0] * block_n).tolist() == expected.tolist()
