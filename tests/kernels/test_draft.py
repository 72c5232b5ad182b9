"""The kernels that run and train a draft model."""

import pytest
import torch

from rollout.kernels.layer_options import DraftInputOptions
from rollout.kernels.tables import NULL_PAGE, PADDING_INDEX, DraftFeatures
from tests.utils.kernel_inputs import (
    make_int32_tensor,
    make_nan_tensor,
    make_sampler_output,
    make_token_batch,
)
from tests.utils.kernels import (
    DEVICE,
    HALF_DTYPE,
    REFERENCE_OPS,
    TRITON_OPS,
    assert_close,
    assert_kernel_matches_reference,
    run_kernel_and_reference,
)


@pytest.mark.parametrize(
    ("has_norm", "options"),
    [
        (False, DraftInputOptions()),
        (True, DraftInputOptions()),
        (True, DraftInputOptions(norm_weight_offset=1.0, is_hidden_state_first=True)),
    ],
)
def test_draft_inputs_read_the_parent_state_from_the_batch_or_a_page(has_norm, options):
    tokens = make_token_batch(rows=[0] * 4, positions=[0] * 4)._replace(
        token_id=make_int32_tensor([3, 0, 7, 7]), parent=make_int32_tensor([~2, ~NULL_PAGE, 0, 5])
    )
    embedding, batch_states, page_states = torch.randn(3, 8, 96).to(HALF_DTYPE)
    page_states[NULL_PAGE] = torch.nan
    actual, expected = run_kernel_and_reference(
        "prepare_draft_inputs",
        tokens=tokens,
        embedding=embedding,
        batch_hidden_states=batch_states,
        page_hidden_states=page_states,
        norm_weights=torch.randn(2, 96).to(HALF_DTYPE) if has_norm else None,
        eps=1e-6,
        residual=make_nan_tensor(4, 96, dtype=HALF_DTYPE),
        out=make_nan_tensor(4, 2 * 96, dtype=HALF_DTYPE),
        options=options,
    )
    zeros = torch.zeros(96, dtype=HALF_DTYPE)
    expected_states = torch.stack([page_states[2], zeros, batch_states[0], batch_states[5]])
    assert torch.equal(actual["residual"], expected_states)
    assert_close(actual["out"], expected["out"])


@pytest.mark.parametrize("vocab_size", [100, 5000])
def test_draft_loss_and_gradients_match_autograd(vocab_size):
    logits = 3 * torch.randn(3, vocab_size)
    target_probs = (logits + torch.randn(3, vocab_size)).softmax(1)
    token_weights = torch.tensor([1, 0, 0.3])
    cross_entropy_weight = torch.tensor([0.4])

    leaf_logits = logits.clone().requires_grad_()
    logprobs = leaf_logits.log_softmax(1)
    cross_entropy = -(target_probs * logprobs).sum(1)
    overlap = logprobs.exp().minimum(target_probs).sum(1)
    losses = cross_entropy_weight * cross_entropy - (1 - cross_entropy_weight) * overlap
    (token_weights * losses).sum().backward()
    expected_metrics = torch.stack([cross_entropy, overlap]).detach()

    inputs = (logits, target_probs, token_weights, cross_entropy_weight)
    for ops, device in ((REFERENCE_OPS, "cpu"), (TRITON_OPS, DEVICE)):
        gradients = torch.empty_like(logits, device=device)
        metrics = ops.compute_draft_loss(*(tensor.to(device) for tensor in inputs), gradients)
        torch.testing.assert_close(metrics.cpu(), expected_metrics, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(gradients.cpu(), leaf_logits.grad, atol=1e-4, rtol=1e-4)


def test_accepted_tokens_in_recorded_ranges_are_saved_with_wraparound():
    # Row 0 records positions 5 to 7 in slots 3, 0 and 1. Row 1 records nothing.
    tokens = make_token_batch(rows=[0] * 6 + [1, PADDING_INDEX], positions=[3, 4, 5, 5, 7, 8, 0, 0])
    sampled = make_sampler_output(8)._replace(
        accepted_slot=make_int32_tensor([1, 1, -1, 1, 1, 1, 1, -1])
    )
    copies = assert_kernel_matches_reference(
        "select_recorded_tokens",
        tokens=tokens,
        sampled=sampled,
        ranges=make_int32_tensor([[5, 3, 3], [0, 0, 0]]),
        capacity=4,
        copies=torch.zeros(8, 3, dtype=torch.int32),
    )["copies"]
    assert copies[:, 1].tolist() == [-1, -1, -1, 3, 1, -1, -1, -1]
    assert copies[:, 2].tolist() == [-1, 3, -1, 0, -1, -1, -1, -1]

    sizes = (96, 2100, 96)
    source = DraftFeatures(
        make_int32_tensor(range(10, 18)), *(torch.randn(8, size).to(HALF_DTYPE) for size in sizes)
    )
    target = assert_kernel_matches_reference(
        "store_draft_features",
        copies=copies,
        embedding_ids=make_int32_tensor(range(7, -1, -1)),
        source=source,
        target=DraftFeatures(
            make_int32_tensor([-1] * 4),
            *(make_nan_tensor(4, size, dtype=HALF_DTYPE) for size in sizes),
        ),
    )["target"]
    assert target.token_ids.tolist() == [-1, 14, -1, 13]
    assert torch.equal(target.embeddings[3], source.embeddings[4])
    assert torch.equal(target.aux_hidden_states[3], source.aux_hidden_states[1])
    assert torch.equal(target.final_hidden_states[3], source.final_hidden_states[3])
