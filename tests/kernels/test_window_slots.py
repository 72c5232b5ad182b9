"""The kernels of window groups: the slot lookup, and attention after pages are freed."""

import pytest
import torch

from rollout.kernels.ops import get_ops
from rollout.kernels.tables import NO_SPLIT, PADDING_INDEX, AttentionMetadata
from tests.utils.kernel_inputs import PAGE_SIZE, make_int32_tensor
from tests.utils.kernels import (
    DEVICE,
    HALF_DTYPE,
    assert_close,
    assert_kernel_matches_reference,
    copy_to_device,
)
from tests.utils.paged_attention import (
    compute_expected_attention,
    get_causal_key_indices,
    make_prefill_inputs,
)


def test_window_slots_follow_each_page_table_and_keep_padding():
    result = assert_kernel_matches_reference(
        "compute_window_slots",
        page_tables=make_int32_tensor([[[1, 2], [3, 4]], [[5, 6], [7, 8]]]),
        rows=make_int32_tensor([1, 0, PADDING_INDEX, 0] * 40),
        kv_indices=make_int32_tensor([6, 3, PADDING_INDEX, 5] * 40),
        slots=make_int32_tensor([38, 43, 0, -1] * 40),
        page_size=4,
        out=torch.full((2, 162), 99, dtype=torch.int32),
    )
    assert result["out"].tolist() == [
        [18, 7, 0, -1] * 40 + [99] * 2,
        [34, 23, 0, -1] * 40 + [99] * 2,
    ]


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("uses_triton", [False, True])
def test_attention_reads_no_page_before_the_window(batch_invariant, uses_triton):
    sliding_window = 20
    positions = range(115, 118)
    queries, kv, page_table, tokens = make_prefill_inputs([positions], 2, 1, 32, HALF_DTYPE)
    key_indices = get_causal_key_indices(positions, sliding_window)
    expected = compute_expected_attention(queries, kv, page_table, [0] * 3, key_indices)
    kv.v[page_table[0, : key_indices[0].start // PAGE_SIZE]] = torch.nan

    metadata = AttentionMetadata(tile_items=make_int32_tensor([[0, 3, 0, 0, 118, NO_SPLIT]]))
    inputs = (queries, kv, page_table, tokens, metadata)
    ops = get_ops(torch.device("cuda" if uses_triton else "cpu"), batch_invariant)
    out = torch.empty_like(queries, device=DEVICE if uses_triton else "cpu")
    ops.run_paged_attention(
        *(copy_to_device(inputs) if uses_triton else inputs), sliding_window, out
    )
    assert_close(out.cpu(), expected)
