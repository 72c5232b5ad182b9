import pytest
import torch

from rollout.kernels.moe import get_moe_workspace_bytes
from rollout.kernels.moe_tuning import MOE_DOWN_CONFIGS, MOE_GATE_UP_CONFIGS
from tests.utils.kernel_inputs import PAGE_SIZE, make_moe_weights, make_workspace
from tests.utils.kernels import HALF_DTYPE, REFERENCE_OPS, TRITON_OPS, assert_close, copy_to_device

UNWRITTEN_EXPERT_ID = 255


def run_moe(ops, x, weights, slots=None):
    """Return the expert outputs, and the routed experts by slot. Slots follow the null page."""
    expert_count = len(weights.router)
    _, hidden_size, intermediate_size = weights.down.shape
    if slots is None:
        slots = PAGE_SIZE + torch.arange(len(x))
    # The table has two layers, and the op gets a strided view of the second.
    table_shape = (PAGE_SIZE + len(x), 2, weights.top_k)
    routed_experts = torch.full(table_shape, UNWRITTEN_EXPERT_ID, dtype=torch.uint8)
    workspace_bytes = get_moe_workspace_bytes(
        x.dtype, len(x), hidden_size, intermediate_size, expert_count, weights.top_k
    )
    workspace = make_workspace(workspace_bytes)
    if ops is TRITON_OPS:
        x, weights, slots, routed_experts, workspace = copy_to_device(
            (x, weights, slots, routed_experts, workspace)
        )
    outputs = ops.run_fused_moe(x, weights, slots.int(), PAGE_SIZE, routed_experts[:, 1], workspace)
    assert (routed_experts[:, 0] == UNWRITTEN_EXPERT_ID).all()
    return outputs.cpu(), routed_experts[:, 1].cpu()


@pytest.mark.parametrize(
    ("dtype", "token_count", "expert_count", "top_k", "sizes", "renormalize"),
    [
        (HALF_DTYPE, 5, 70, 3, (512, 64), True),
        (HALF_DTYPE, 37, 5, 2, (72, 20), False),
        (torch.float32, 40, 3, 3, (264, 48), True),
    ],
)
def test_moe_with_padding_tokens_matches_reference(
    dtype, token_count, expert_count, top_k, sizes, renormalize
):
    hidden_size, intermediate_size = sizes
    x = torch.randn(token_count, hidden_size).to(dtype)
    weights = make_moe_weights(
        expert_count, top_k, hidden_size, intermediate_size, dtype, renormalize
    )
    slots = PAGE_SIZE + torch.randperm(token_count)
    # Every third token is padding, and one of those is NaN.
    slots[1::3] = 0
    x[1] = torch.nan
    outputs, routed_experts = run_moe(TRITON_OPS, x, weights, slots)
    expected_outputs, expected_experts = run_moe(REFERENCE_OPS, x, weights, slots)
    assert torch.equal(routed_experts, expected_experts)
    assert_close(outputs, expected_outputs)


@pytest.mark.parametrize("ops", [TRITON_OPS, REFERENCE_OPS], ids=["triton", "reference"])
def test_expert_shard_computes_its_own_experts_and_zeros_for_the_others(ops):
    x = torch.randn(7, 64).to(HALF_DTYPE)
    weights = make_moe_weights(
        expert_count=9, top_k=3, hidden_size=64, intermediate_size=32, dtype=HALF_DTYPE
    )
    all_outputs, expected_experts = run_moe(REFERENCE_OPS, x, weights)
    shard = weights._replace(
        gate_up=weights.gate_up[3:6].clone(), down=weights.down[3:6].clone(), first_expert=3
    )
    outputs, routed_experts = run_moe(ops, x, shard)
    assert torch.equal(routed_experts, expected_experts)
    is_local = expected_experts[PAGE_SIZE:].T // 3 == 1
    assert_close(outputs, all_outputs * is_local[:, :, None])


@pytest.mark.parametrize("tokens_per_expert", MOE_GATE_UP_CONFIGS)
def test_each_config_matches_reference_when_one_expert_gets_all_tokens(
    monkeypatch, tokens_per_expert
):
    def select_config(*arguments, is_swiglu):
        return (MOE_GATE_UP_CONFIGS if is_swiglu else MOE_DOWN_CONFIGS)[tokens_per_expert]

    monkeypatch.setattr("rollout.kernels.gpu.moe.select_moe_config", select_config)
    x = torch.randn(135, 128).to(HALF_DTYPE)
    weights = make_moe_weights(
        expert_count=3, top_k=2, hidden_size=128, intermediate_size=128, dtype=HALF_DTYPE
    )
    x[:, 0] = 1
    weights.router[2] = 0
    weights.router[:, 0] = torch.tensor([0, 0, 12])
    # Keep the second expert's routing weight large enough for the comparison to cover it.
    weights.router.div_(8)
    expected_outputs, routed_experts = run_moe(REFERENCE_OPS, x, weights)
    assert (routed_experts[PAGE_SIZE:, 0] == 2).all()
    outputs, _ = run_moe(TRITON_OPS, x, weights)
    assert_close(outputs, expected_outputs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_token_gets_valid_experts_and_does_not_affect_other_tokens():
    x = torch.randn(3, 64).to(HALF_DTYPE)
    weights = make_moe_weights(
        expert_count=5, top_k=3, hidden_size=64, intermediate_size=32, dtype=HALF_DTYPE
    )
    x[1, 7] = torch.nan
    outputs, routed_experts = run_moe(TRITON_OPS, x, weights)
    expected_outputs, _ = run_moe(REFERENCE_OPS, x, weights)
    assert len(set(routed_experts[PAGE_SIZE + 1].tolist()) & set(range(5))) == 3
    assert outputs[:, 1].isnan().all()
    assert_close(outputs[:, ::2], expected_outputs[:, ::2])


def test_router_distinguishes_logits_that_are_equal_in_16_bits():
    x = torch.ones(1, 64).to(HALF_DTYPE)
    weights = make_moe_weights(
        expert_count=4, top_k=1, hidden_size=64, intermediate_size=32, dtype=HALF_DTYPE
    )
    weights.router.zero_()
    weights.router[:, 0] = torch.tensor([1, 1.00001, 1.00002, 1])
    _, routed_experts = run_moe(TRITON_OPS, x, weights)
    assert routed_experts[PAGE_SIZE:].tolist() == [[2]]


@pytest.mark.gpu
def test_moe_is_batch_invariant():
    x = torch.randn(700, 512).to(HALF_DTYPE)
    weights = make_moe_weights(
        expert_count=16, top_k=4, hidden_size=512, intermediate_size=256, dtype=HALF_DTYPE
    )
    all_outputs, all_experts = run_moe(TRITON_OPS, x, weights)
    expected_outputs, _ = run_moe(REFERENCE_OPS, x[:16], weights)
    assert_close(all_outputs[:, :16], expected_outputs)
    # These token counts select every config.
    for token_count in (1, 30, 60, 150, 256):
        outputs, routed_experts = run_moe(TRITON_OPS, x[-token_count:], weights)
        assert torch.equal(outputs, all_outputs[:, -token_count:]), token_count
        assert torch.equal(routed_experts[PAGE_SIZE:], all_experts[-token_count:]), token_count
