"""The penalty, top-k/top-p and sampling kernels."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from rollout.kernels.gpu.sampling import compute_gumbel_noise
from rollout.kernels.reference import sampling as reference_sampling
from rollout.kernels.tables import (
    CAUSAL_ANCESTOR_MASK,
    INVALID_TOKEN_ID,
    PADDING_INDEX,
    PagedTokenIds,
)
from rollout.kernels.workspace import get_sampling_workspace_bytes
from tests.utils.kernel_inputs import (
    PAGE_SIZE,
    TREE_ANCESTOR_MASKS,
    TREE_DEPTHS,
    UNWRITTEN,
    make_nan_tensor,
    make_request_state,
    make_sampler_output,
    make_token_batch,
    make_workspace,
)
from tests.utils.kernels import DEVICE, assert_close, run_kernel_and_reference

VOCAB_SIZE = 151_643 if DEVICE == "cuda" else 5003


def make_sampling_workspace(token_count):
    return make_workspace(get_sampling_workspace_bytes(token_count, VOCAB_SIZE))


def test_samples_match_reference_for_each_temperature_and_threshold():
    token_count = 12
    requests = make_request_state(
        token_count,
        temperature=[1.0, 0.0, 0.3, 5.0] * 3,
        renormalize_logprobs=[0, 0, 1] * 4,
        raw_logprobs=[0, 1, 0] * 4,
    )
    logits = torch.randn(token_count, VOCAB_SIZE) * 3
    # This range contains whole chunks of the kernel.
    logits[:, :2100] = -torch.inf
    thresholds = torch.where(torch.arange(token_count) < 6, -torch.inf, 7.0)
    actual, expected = run_kernel_and_reference(
        "sample_tokens",
        logits=logits,
        tokens=make_token_batch(torch.randperm(token_count).tolist(), [0] * token_count),
        requests=requests,
        workspace=make_sampling_workspace(token_count),
        sampled=make_sampler_output(token_count, thresholds),
    )
    assert actual["sampled"].token_id.tolist() == expected["sampled"].token_id.tolist()
    assert_close(actual["sampled"].logprob, expected["sampled"].logprob)
    assert_close(actual["sampled"].entropy, expected["sampled"].entropy)


def test_sampling_fails_only_for_tokens_with_invalid_logits():
    logits = torch.randn(5, VOCAB_SIZE)
    logits[0, 3000] = torch.nan
    logits[1, 5] = torch.inf
    logits[2] = -torch.inf
    for result in run_kernel_and_reference(
        "sample_tokens",
        logits=logits,
        tokens=make_token_batch(rows=[0, 1, 2, 3, PADDING_INDEX], positions=[0] * 5),
        requests=make_request_state(row_count=4),
        workspace=make_sampling_workspace(5),
        sampled=make_sampler_output(5),
    ):
        token_ids = result["sampled"].token_id.tolist()
        assert token_ids[:3] == [INVALID_TOKEN_ID] * 3
        assert token_ids[3] >= 0
        assert token_ids[4] == UNWRITTEN


@triton.jit
def _gumbel_noise_kernel(bits_ptr, out_ptr, COUNT: tl.constexpr):
    offsets = tl.arange(0, COUNT)
    tl.store(out_ptr + offsets, compute_gumbel_noise(tl.load(bits_ptr + offsets).to(tl.uint32)))


def test_gumbel_noise_is_finite_and_accurate_in_its_upper_tail():
    bits = np.r_[0, 1, 2, np.geomspace(3, 2**32 - 2, 1020), 2**32 - 1].astype(np.int64)
    kernel_noise = torch.empty(len(bits), device=DEVICE)
    _gumbel_noise_kernel[(1,)](torch.from_numpy(bits).to(DEVICE), kernel_noise, len(bits))
    reference_noise = reference_sampling.compute_gumbel_noise(bits.astype(np.uint32))
    expected = torch.from_numpy(-np.log(-np.log1p(-(bits + 0.5) / 2**32))).float()
    for noise in (kernel_noise.cpu(), reference_noise):
        assert noise.isfinite().all()
        # The last two uniform numbers round to 1 in fp32 and are clamped.
        assert_close(noise[:-2], expected[:-2])


@pytest.mark.parametrize("logit_std", [0.1, 4.0])
def test_top_k_top_p_thresholds_keep_the_same_tokens_as_reference(logit_std):
    requests = make_request_state(
        row_count=8,
        temperature=[1.0, 1.0, 0.7, 1.3, 1.0, 1.0, 1.0, 1.0],
        top_k=[0, 1, 50, 0, 0, 4500, 20, 0],
        top_p=[1.0, 1.0, 0.95, 0.9, 1.0, 0.999, 1.0, 1e-30],
        min_p=[0.0, 0.0, 0.0, 0.01, 0.8, 0.0, 0.0, 0.0],
    )
    logits = torch.randn(9, VOCAB_SIZE) * logit_std
    # Row 6 has fewer finite logits than its top_k.
    logits[6, 10:] = -torch.inf
    actual, expected = run_kernel_and_reference(
        "compute_top_k_top_p_thresholds",
        logits=logits,
        tokens=make_token_batch(rows=[*range(8), PADDING_INDEX], positions=[0] * 9),
        requests=requests,
        workspace=make_sampling_workspace(9),
        out=make_nan_tensor(9),
    )

    def count_kept_tokens(thresholds):
        return ((logits >= thresholds[:, None]) & logits.isfinite()).sum(1)

    actual_counts = count_kept_tokens(actual["out"])
    expected_counts = count_kept_tokens(expected["out"])
    assert expected_counts[[0, 1, 6, 7]].tolist() == [VOCAB_SIZE, 1, 10, 1]
    # Rounding in fp32 sums can move a threshold that keeps thousands of tokens.
    assert ((actual_counts - expected_counts).abs() <= expected_counts // 1000).all()


def test_penalties_count_only_the_ancestors_of_each_draft_token():
    # Row 0 has a tree whose node i is the token id 300 + i. Row 1 has only a logit bias.
    root_index = 700
    kv_indices = [root_index + node for node in range(5)]
    history = PagedTokenIds(
        page_table=(torch.randperm(90) + 1).int().view(2, 45),
        token_ids=torch.randint(0, 200, (91, PAGE_SIZE), dtype=torch.int32),
    )
    for node, kv_index in enumerate(kv_indices):
        page = history.page_table[0, kv_index // PAGE_SIZE]
        history.token_ids[page, kv_index % PAGE_SIZE] = 300 + node
    requests = make_request_state(
        row_count=2,
        prompt_length=[30, 5],
        min_length=[root_index + 3, 0],
        repetition_penalty=[1.3, 1.0],
        presence_penalty=[0.5, 0.0],
        frequency_penalty=[0.25, 0.0],
        bias_count=[2, 1],
        bias_ids=[[7, 900, 1, 1], [8, 1, 1, 1]],
        bias_values=[[2.0, -torch.inf, 9.0, 9.0], [1.0, 9.0, 9.0, 9.0]],
        stop_ids=[[2, 950, -1, -1], [2, -1, -1, -1]],
    )
    tokens = make_token_batch(
        rows=[0] * 5 + [1, PADDING_INDEX],
        positions=[root_index + depth for depth in TREE_DEPTHS] + [9, 0],
        kv_indices=[*kv_indices, 9, PADDING_INDEX],
        ancestor_masks=[*TREE_ANCESTOR_MASKS, CAUSAL_ANCESTOR_MASK, CAUSAL_ANCESTOR_MASK],
    )
    logits = torch.randn(7, VOCAB_SIZE)
    actual, expected = run_kernel_and_reference(
        "apply_penalties_and_bias",
        logits=logits,
        tokens=tokens,
        requests=requests,
        history=history,
        workspace=make_sampling_workspace(7),
    )
    assert_close(actual["logits"], expected["logits"])
    is_changed = expected["logits"] != logits
    assert is_changed[4, 300:305].tolist() == [True, False, True, False, True]
    is_stop_id_masked = expected["logits"][:5, 950].isinf()
    assert is_stop_id_masked.tolist() == [True, True, True, False, False]
