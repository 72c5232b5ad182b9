"""The kernel that selects a block-parallel draft model's logits."""

import pytest
import torch

from tests.utils.kernel_inputs import make_int32_tensor, make_nan_tensor
from tests.utils.kernels import run_kernel_and_reference

VOCAB_SIZE = 5000


@pytest.mark.parametrize("accumulate", [False, True])
def test_each_parent_gets_the_block_logits_of_its_depth(accumulate):
    block_logits = torch.randn(3, 2, VOCAB_SIZE + 8)
    biases = torch.randn(4, VOCAB_SIZE)
    actual, expected = run_kernel_and_reference(
        "gather_block_logits",
        block_logits=block_logits,
        # Two rows of four nodes. The last token is padding.
        positions=make_int32_tensor([10, 20, 11, 21, 11, 22, 12, 0]),
        first_parent=4,
        accumulate=accumulate,
        out=biases if accumulate else make_nan_tensor(4, VOCAB_SIZE, dtype=torch.float32),
    )
    selected_logits = block_logits[[1, 2, 2, 0], [0, 1, 0, 1], :VOCAB_SIZE]
    assert torch.equal(expected["out"], biases + selected_logits if accumulate else selected_logits)
    assert torch.equal(actual["out"], expected["out"])
