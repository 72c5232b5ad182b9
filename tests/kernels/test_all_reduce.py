"""The all-reduce inside the norm kernel, with ordinary tensors as the ranks' buffers."""

from itertools import pairwise

import pytest
import torch

from rollout.engine.distributed.fused_all_reduce import FusedAllReduce, get_buffer_bytes
from rollout.kernels.layer_options import NormOptions
from tests.utils.kernels import DEVICE, HALF_DTYPE, REFERENCE_OPS, TRITON_OPS, assert_close

HIDDEN_SIZE = 200
RANK_COUNT = 3
EPS = 1e-6

pytestmark = pytest.mark.parametrize(
    ("ops", "ops_device"), [(TRITON_OPS, DEVICE), (REFERENCE_OPS, "cpu")], ids=["triton", "torch"]
)


def make_ranks(device):
    byte_count = get_buffer_bytes(RANK_COUNT, HIDDEN_SIZE, HALF_DTYPE)
    buffers = [torch.zeros(byte_count, dtype=torch.uint8, device=device) for _ in range(RANK_COUNT)]
    return [
        FusedAllReduce(
            buffers=buffers,
            memory_owner=None,
            rank=rank,
            hidden_size=HIDDEN_SIZE,
            dtype=HALF_DTYPE,
            timeout_seconds=60,
        )
        for rank in range(RANK_COUNT)
    ]


def run_norm(ops, partial_sums, residual, peers):
    """Return the new residual and its norm, on the CPU."""
    residual = residual.to(partial_sums.device, copy=True)
    weight = torch.linspace(0.5, 2, HIDDEN_SIZE).to(residual)
    out = torch.empty_like(residual)
    ops.apply_add_rms_norm(
        partial_sums, weight / 2, residual, weight, EPS, out, NormOptions(peers=peers)
    )
    return torch.stack([residual, out]).cpu()


def test_all_ranks_get_the_same_sums_while_one_runs_ahead(ops, ops_device):
    ranks = make_ranks(ops_device)
    # The token counts differ, so the tokens' counters and slots do too.
    rounds = [torch.randn(RANK_COUNT, 2, count, HIDDEN_SIZE) for count in (3, 1, 2, 3, 1)]
    ops.publish_partial_sums(rounds[0][0].to(ops_device), ranks[0].peers)
    for cpu_sums, next_sums in pairwise(rounds):
        partial_sums = cpu_sums.to(ops_device)
        residual = torch.randn(cpu_sums.shape[2:]).to(HALF_DTYPE)
        for rank in range(1, RANK_COUNT):
            ops.publish_partial_sums(partial_sums[rank], ranks[rank].peers)
        first_result = run_norm(ops, partial_sums[0], residual, ranks[0].peers)
        assert_close(first_result, run_norm(REFERENCE_OPS, cpu_sums.flatten(0, 1), residual, None))
        ops.publish_partial_sums(next_sums[0].to(ops_device), ranks[0].peers)
        for rank in range(1, RANK_COUNT):
            result = run_norm(ops, partial_sums[rank], residual, ranks[rank].peers)
            assert torch.equal(result, first_result)
    assert not any(rank.is_aborted for rank in ranks)


@pytest.mark.parametrize("cause", ["timeout", "abort"])
def test_wait_for_a_missing_rank_ends_with_nan_and_the_abort_flag(ops, ops_device, cause):
    ranks = make_ranks(ops_device)
    partial_sums = torch.ones(1, 1, HIDDEN_SIZE, device=ops_device)
    for rank in ranks[:2]:
        ops.publish_partial_sums(partial_sums, rank.peers)
    if cause == "timeout":
        ranks[0].set_timeout(1e-6)
    else:
        ranks[0].abort()
    residual = torch.zeros(1, HIDDEN_SIZE, dtype=HALF_DTYPE)
    assert run_norm(ops, partial_sums, residual, ranks[0].peers).isnan().all()
    assert [rank.is_aborted for rank in ranks] == [True, False, False]
