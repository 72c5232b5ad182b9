import numpy as np
import pytest
import torch

from rollout.engine.attention.gated_delta_backend import (
    GatedDeltaShape,
    allocate_activations,
    allocate_recurrent_state,
    plan_prefill_tiles,
)
from rollout.kernels.gated_delta import (
    TILE_FIELD_COUNT,
    GatedDeltaMetadata,
    GatedDeltaWeights,
    get_prefill_workspace_bytes,
)
from rollout.kernels.tables import PADDING_INDEX, TokenBatch
from tests.utils.kernel_inputs import make_int32_tensor, make_nan_tensor
from tests.utils.kernels import HALF_DTYPE, TOLERANCES, run_kernel_and_reference

SLOT_COUNT = 4
TINY_SHAPE = GatedDeltaShape(
    layer_count=1, key_head_count=2, value_head_count=4, head_size=16, conv_tap_count=4
)
WIDE_SHAPE = TINY_SHAPE._replace(key_head_count=1, value_head_count=2, head_size=128)
QWEN_4B_SHAPE = WIDE_SHAPE._replace(key_head_count=16, value_head_count=32)


def allocate_nan(dtype, *shape):
    return make_nan_tensor(*shape, dtype=dtype)


class LayerHarness:
    """Runs each op in Triton and in torch from the same state, which starts as NaN."""

    def __init__(self, shape, dtype, group_count, node_count):
        self.shape = shape
        self.dtype = dtype
        self.state = allocate_recurrent_state(shape, dtype, SLOT_COUNT, node_count, allocate_nan)
        self.weights = GatedDeltaWeights(
            conv=(torch.randn(self.state.conv_inputs.shape[-1], 4) / 2).to(dtype),
            a_log=torch.linspace(-5, -1, shape.value_head_count),
            dt_bias=torch.randn(shape.value_head_count),
            norm=torch.rand(shape.head_size),
            eps=1e-3,
            group_count=group_count,
        )

    def check_forward(self, metadata, token_count, split_k):
        value_head_count = self.shape.value_head_count
        activations = allocate_activations(self.shape, self.dtype, token_count, allocate_nan)
        projection_size = activations.heads[0].numel() + 2 * value_head_count
        workspace_bytes = get_prefill_workspace_bytes(token_count, value_head_count, 4)
        # The common term makes the keys similar, which is the hard case for the tile inverse.
        partial_sums = torch.randn(split_k, token_count, projection_size) / 2
        partial_sums[0] += torch.randn(projection_size)
        actual, expected = run_kernel_and_reference(
            "run_gated_delta",
            partial_sums=partial_sums.to(self.dtype if split_k == 1 else torch.float32),
            weights=self.weights,
            state=self.state.get_layer(0),
            metadata=metadata,
            activations=activations,
            workspace=torch.zeros(workspace_bytes, dtype=torch.uint8),
        )
        self.assert_close(actual["activations"].output, expected["activations"].output)
        self.check_state(actual["state"], expected["state"])

    def check_prefill(self, starts, lengths, slots):
        tiles = plan_prefill_tiles(np.array(starts), np.array(lengths), np.array(slots))
        padded_tiles = make_int32_tensor([*tiles.tolist(), [0] * TILE_FIELD_COUNT])
        # A CUDA graph's grid also covers tiles that do not start a sequence.
        metadata = GatedDeltaMetadata(
            padded_tiles, sequence_count=len(padded_tiles), is_decode=False
        )
        self.check_forward(metadata, token_count=sum(lengths) + 1, split_k=1)

    def check_decode(self, token_rows, positions, new_lengths):
        """`token_rows` is [node_count, batch_size]. Row r has slot r."""
        rows = make_int32_tensor(token_rows).flatten()
        tokens = TokenBatch(*[rows] * len(TokenBatch._fields))
        actual, expected = run_kernel_and_reference(
            "prepare_gated_delta_tiles",
            tokens=tokens._replace(position=make_int32_tensor(positions)),
            row_slots=torch.arange(SLOT_COUNT, dtype=torch.int32),
            tiles=torch.zeros(len(positions), TILE_FIELD_COUNT, dtype=torch.int32),
        )
        tiles = expected["tiles"]
        assert torch.equal(actual["tiles"], tiles)
        metadata = GatedDeltaMetadata(tiles, sequence_count=len(tiles), is_decode=True)
        self.check_forward(metadata, token_count=len(rows), split_k=2)
        actual, expected = run_kernel_and_reference(
            "fold_gated_delta_state",
            state=self.state,
            tiles=tiles,
            token_rows=rows,
            row_lengths=make_int32_tensor(new_lengths),
        )
        self.check_state(actual["state"], expected["state"])

    def check_state(self, actual, expected):
        for tensor, actual_tensor, expected_tensor in zip(
            self.state, actual, expected, strict=True
        ):
            self.assert_close(actual_tensor, expected_tensor)
            tensor.copy_(expected_tensor)

    def assert_close(self, actual, expected):
        """Terms cancel in the delta rule, so an error scales with the largest value."""
        tolerance = TOLERANCES[self.dtype] * float(expected.nan_to_num().abs().max())
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "group_count", "node_count"),
    [
        (TINY_SHAPE, torch.float32, 2, 8),
        (WIDE_SHAPE, HALF_DTYPE, 1, 1),
        pytest.param(QWEN_4B_SHAPE, torch.bfloat16, 1, 1, marks=pytest.mark.gpu),
        pytest.param(QWEN_4B_SHAPE, torch.bfloat16, 16, 4, marks=pytest.mark.gpu),
    ],
)
def test_prefill_decode_and_fold_match_reference(shape, dtype, group_count, node_count):
    harness = LayerHarness(shape, dtype, group_count, node_count)
    harness.check_prefill(starts=[0, 0], lengths=[16, 15], slots=[1, 2])
    harness.check_prefill(starts=[16], lengths=[79], slots=[1])
    # Row 1 has a whole chain, and row 2 has no drafts. Both complete an interval. Row 3 has had no
    # prefill, and its drafts are rejected.
    draft_rows = [1, PADDING_INDEX, PADDING_INDEX, 3]
    token_rows = [[1, PADDING_INDEX, 2, 3], *[draft_rows] * (node_count - 1)]
    harness.check_decode(
        token_rows, positions=[95, 0, 15, 0], new_lengths=[0, 96 + node_count, 17, 2]
    )
