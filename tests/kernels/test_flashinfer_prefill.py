import math

import numpy as np
import pytest
import torch

from rollout.kernels.flashinfer_prefill import FlashInferPrefill, is_flashinfer_supported
from tests.utils.kernel_inputs import PAGE_SIZE
from tests.utils.kernels import HALF_DTYPE, assert_close, copy_to_device
from tests.utils.paged_attention import (
    compute_expected_attention,
    get_causal_key_indices,
    make_prefill_inputs,
)


@pytest.mark.gpu
def test_flashinfer_chunked_prefill_matches_torch():
    if not is_flashinfer_supported(torch.device("cuda"), HALF_DTYPE, head_size=128):
        pytest.skip("needs a Hopper GPU")
    shape = {"head_count": 12, "kv_head_count": 2, "head_size": 128, "dtype": HALF_DTYPE}
    chunks = [range(300), range(130, 175), range(16, 17)]
    queries, kv, page_table, tokens = make_prefill_inputs(chunks, **shape)
    workspace = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
    prefill = FlashInferPrefill(**shape, page_size=PAGE_SIZE, workspace=workspace)
    prefill.wait_until_compiled()
    assert prefill.is_ready

    prefill.plan_batch(
        query_counts=np.array([len(chunk) for chunk in chunks]),
        kv_lengths=np.array([chunk.stop for chunk in chunks]),
        pages=[
            page_table[row, : math.ceil(chunk.stop / PAGE_SIZE)].numpy()
            for row, chunk in enumerate(chunks)
        ],
    )
    out = copy_to_device(torch.full_like(queries, torch.nan))
    prefill.run_attention(copy_to_device(queries), copy_to_device(kv), sliding_window=0, out=out)
    prefill.close()

    key_indices = get_causal_key_indices(tokens.position.tolist())
    expected = compute_expected_attention(queries, kv, page_table, tokens.row.tolist(), key_indices)
    assert_close(out.cpu(), expected)
