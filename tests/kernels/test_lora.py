import numpy as np
import pytest
import torch

from rollout.engine.model_runner.lora_buffers import plan_tiles
from rollout.kernels.lora import NO_ADAPTER, LoraBatch, LoraWeights, get_tile_shape
from rollout.kernels.tables import PADDING_INDEX
from tests.utils.kernel_inputs import make_nan_tensor, make_random_weight
from tests.utils.kernels import HALF_DTYPE, assert_close, run_kernel_and_reference

SLOT_COUNT = 3
K = 200


def make_arguments(token_count, output_sizes, rank, dtype, split_k):
    """The last slot is unused and has NaN, as has the workspace."""
    token_slots = np.random.default_rng(0).integers(NO_ADAPTER, SLOT_COUNT - 1, token_count)
    tile_count, tile_size = get_tile_shape(token_count, SLOT_COUNT)
    tile_slots, tile_tokens = plan_tiles(token_slots, tile_size)
    batch = LoraBatch(
        tile_slots=torch.full((tile_count,), NO_ADAPTER, dtype=torch.int32),
        tile_tokens=torch.full((tile_count, tile_size), PADDING_INDEX, dtype=torch.int32),
        workspace=make_nan_tensor(1 << 20),
    )
    batch.tile_slots[: len(tile_slots)] = torch.from_numpy(tile_slots)
    batch.tile_tokens[: len(tile_slots)] = torch.from_numpy(tile_tokens)
    weights = LoraWeights(
        a=make_random_weight(SLOT_COUNT, len(output_sizes), rank, K).to(dtype),
        b=make_random_weight(SLOT_COUNT, sum(output_sizes), rank).to(dtype),
        first_output_size=output_sizes[0],
    )
    weights.a[-1] = weights.b[-1] = torch.nan
    # A Triton GEMM writes fp32 partial sums, and cuBLAS one in the input's dtype.
    sum_dtype = torch.float32 if split_k > 1 else dtype
    return {
        "x": torch.randn(token_count, K).to(dtype),
        "weights": weights,
        "batch": batch,
        "partial_sums": 0.5 * torch.randn(split_k, token_count, sum(output_sizes), dtype=sum_dtype),
    }


@pytest.mark.parametrize(
    ("token_count", "output_sizes", "rank", "dtype", "split_k"),
    [
        (40, [150, 136, 136], 16, torch.float32, 1),
        (5, [256, 32, 32], 32, HALF_DTYPE, 2),
        (260, [72], 128, HALF_DTYPE, 1),
    ],
)
def test_delta_is_added_to_each_projection(token_count, output_sizes, rank, dtype, split_k):
    arguments = make_arguments(token_count, output_sizes, rank, dtype, split_k)
    actual, expected = run_kernel_and_reference("add_lora_delta", **arguments)
    assert_close(actual["partial_sums"].to(dtype), expected["partial_sums"].to(dtype))


@pytest.mark.parametrize(
    ("token_count", "dtype", "split_k", "activation"),
    [(20, torch.float32, 1, "gelu_tanh"), (5, HALF_DTYPE, 2, "silu"), (260, HALF_DTYPE, 1, "silu")],
)
def test_delta_precedes_the_activation(token_count, dtype, split_k, activation):
    actual, expected = run_kernel_and_reference(
        "apply_lora_swiglu",
        **make_arguments(token_count, [136, 136], 32, dtype, split_k),
        bias=torch.randn(2 * 136) if dtype == torch.float32 else None,
        out=make_nan_tensor(token_count, 136, dtype=dtype),
        activation=activation,
    )
    # A product of two rounded factors has their relative errors, times the larger factor.
    assert_close(actual["out"] / 4, expected["out"] / 4)
