"""The kernels of multi-head latent attention, and attention with sinks."""

import pytest
import torch

from rollout.kernels.layer_options import LatentWeights
from rollout.kernels.ops import get_ops
from rollout.kernels.segments import MIN_SEGMENT_LENGTH
from rollout.kernels.tables import NO_SPLIT, LayerKV
from tests.utils.kernel_inputs import (
    PAGE_SIZE,
    make_nan_tensor,
    make_random_weight,
    make_token_batch,
)
from tests.utils.kernels import (
    DEVICE,
    HALF_DTYPE,
    assert_close,
    copy_to_device,
    run_kernel_and_reference,
)
from tests.utils.paged_attention import make_paged_kv, make_split_kv_metadata


@pytest.mark.parametrize(
    ("token_count", "nope_size", "latent_size", "rotary_size", "query_rank"),
    [
        (3, 72, 40, 12, 0),
        (3, 16, 40, 12, 24),
        pytest.param(3, 128, 512, 64, 0, marks=pytest.mark.gpu),
        pytest.param(200, 192, 512, 64, 768, marks=pytest.mark.gpu),
    ],
)
def test_latent_projections_match_reference(
    token_count, nope_size, latent_size, rotary_size, query_rank
):
    head_count = 2
    head_size = latent_size + rotary_size
    weights = LatentWeights(
        key_up=make_random_weight(head_count, nope_size, latent_size).to(HALF_DTYPE),
        value_up=make_random_weight(head_count, nope_size, latent_size).to(HALF_DTYPE),
        kv_norm=torch.randn(latent_size).to(HALF_DTYPE),
        query_norm=torch.randn(query_rank).to(HALF_DTYPE) if query_rank else None,
        eps=1e-6,
        is_rope_interleaved=query_rank == 0,
        query_scale=0.7,
    )
    query_size = head_count * (nope_size + rotary_size)
    cos_sin = torch.randn(token_count, rotary_size)
    keys = torch.zeros(16, 1, PAGE_SIZE, head_size, dtype=HALF_DTYPE)
    actual, expected = run_kernel_and_reference(
        "store_latent_kv",
        partial_sums=torch.randn(2, token_count, (query_rank or query_size) + head_size),
        weights=weights,
        cos_sin=cos_sin,
        slots=torch.randperm(16 * PAGE_SIZE)[:token_count].int(),
        kv=LayerKV(k=keys, v=keys[..., :latent_size]),
        query_latents=make_nan_tensor(token_count, query_rank, dtype=HALF_DTYPE),
    )
    assert_close(actual["kv"].k, expected["kv"].k)
    assert_close(actual["query_latents"], expected["query_latents"])

    actual, expected = run_kernel_and_reference(
        "absorb_queries",
        partial_sums=torch.randn(2, token_count, query_size + head_size),
        weights=weights,
        cos_sin=cos_sin,
        queries=make_nan_tensor(token_count, head_count, head_size, dtype=HALF_DTYPE),
    )
    assert_close(actual["queries"], expected["queries"])

    actual, expected = run_kernel_and_reference(
        "expand_values",
        latent_outputs=torch.randn(token_count, head_count, latent_size).to(HALF_DTYPE),
        weights=weights,
        out=make_nan_tensor(token_count, head_count, nope_size, dtype=HALF_DTYPE),
    )
    assert_close(actual["out"], expected["out"])


@pytest.mark.parametrize(
    ("head_count", "head_size", "value_size", "sliding_window", "batch_invariant"),
    [
        pytest.param(4, 32, 32, 20, False, id="sinks"),
        pytest.param(2, 16, 16, 0, True, id="sinks-batch-invariant"),
        pytest.param(20, 44, 32, 0, False, id="latent"),
        pytest.param(66, 20, 16, 0, False, id="latent-two-query-blocks"),
        pytest.param(16, 576, 512, 0, False, id="moonlight", marks=pytest.mark.gpu),
        pytest.param(16, 576, 512, 0, True, id="moonlight-batch-invariant", marks=pytest.mark.gpu),
        pytest.param(20, 576, 512, 0, False, id="glm-4.7-flash", marks=pytest.mark.gpu),
    ],
)
def test_decode_with_shared_prefix_matches_torch(
    head_count, head_size, value_size, sliding_window, batch_invariant
):
    """Rows 0 and 1 share a prefix, unless one row fills a tile. Row 2 has no KV splits."""
    prefix_length = MIN_SEGMENT_LENGTH if batch_invariant else 32
    lengths = [prefix_length + 3, prefix_length + 30, 9]
    kv, page_table = make_paged_kv(lengths, 1, head_size, HALF_DTYPE, prefix_length)
    if value_size < head_size:
        kv = kv._replace(v=kv.k[..., :value_size])
    else:
        kv = kv._replace(sinks=(2 + torch.randn(head_count)).to(HALF_DTYPE))
    tile_entries = [(0, 2)] if head_count <= 32 else [(0, 1), (1, 1)]
    metadata = make_split_kv_metadata(
        tile_items=[(*entries, 0, 0, prefix_length, 0) for entries in tile_entries],
        row_items=[
            (0, 1, 0, prefix_length, lengths[0], 1),
            (1, 1, 1, prefix_length, lengths[1], 1),
            (2, 1, 2, 0, lengths[2], NO_SPLIT),
        ],
        split_counts=[2, 2, 1],
        head_count=head_count,
        head_size=head_size,
    )
    if batch_invariant:
        split_outputs = metadata.split_outputs
        split_outputs = split_outputs._replace(lse=split_outputs.lse.repeat(1, 1, 2))
        metadata = metadata._replace(split_outputs=split_outputs)
    tokens = make_token_batch(range(3), [length - 1 for length in lengths])
    queries = torch.randn(3, head_count, head_size).to(HALF_DTYPE)
    expected = torch.stack(
        [
            compute_attention(queries[row], kv, page_table[row], length, sliding_window)
            for row, length in enumerate(lengths)
        ]
    )

    inputs = (queries, kv, page_table, tokens, metadata, sliding_window)
    out = torch.full_like(expected, torch.nan, device=DEVICE)
    kernel_ops = get_ops(torch.device("cuda"), batch_invariant)
    kernel_ops.run_paged_attention(*copy_to_device(inputs), out)
    assert_close(out.cpu(), expected)
    out = torch.full_like(expected, torch.nan)
    get_ops(torch.device("cpu"), batch_invariant).run_paged_attention(*inputs, out)
    assert_close(out, expected)


def compute_attention(query, kv, pages, length, sliding_window):
    indices = torch.arange(length)[-sliding_window:]
    slots = (pages[indices // PAGE_SIZE], 0, indices % PAGE_SIZE)
    scores = query.float() @ kv.k[slots].float().T * query.shape[1] ** -0.5
    if kv.sinks is not None:
        scores = torch.cat([scores, kv.sinks[:, None].float()], dim=1)
    return (scores.softmax(1)[:, : len(indices)] @ kv.v[slots].float()).to(query.dtype)
