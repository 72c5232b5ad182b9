"""CPU tensors and records to pass to kernels. Outputs start as invalid values."""

import torch

from rollout.kernels.moe import MoEWeights
from rollout.kernels.tables import (
    CAUSAL_ANCESTOR_MASK,
    PagedTokenIds,
    RequestState,
    SamplerOutput,
    TokenBatch,
)
from rollout.kernels.workspace import SPLIT_K_WORKSPACE_BYTES
from tests.utils.kernels import assert_kernel_matches_reference

PAGE_SIZE = 16
# The initial value of integer outputs.
UNWRITTEN = -7

# A root, its two children, and one child of each.
TREE_PARENTS = [None, 0, 0, 1, 2]
TREE_DEPTHS = [0, 1, 1, 2, 2]
TREE_ANCESTOR_MASKS = [~0b0, ~0b0, ~0b10, ~0b10, ~0b1010]


def make_nan_tensor(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def make_int32_tensor(values):
    return torch.tensor(values, dtype=torch.int32)


def make_workspace(byte_count=SPLIT_K_WORKSPACE_BYTES):
    """Return a byte buffer that reads as NaN in every floating-point dtype."""
    return torch.full((byte_count,), 0xFF, dtype=torch.uint8)


def make_token_batch(rows, positions, kv_indices=None, ancestor_masks=None):
    token_count = len(rows)
    return TokenBatch(
        token_id=torch.zeros(token_count, dtype=torch.int32),
        row=make_int32_tensor(rows),
        position=make_int32_tensor(positions),
        kv_index=make_int32_tensor(kv_indices or positions),
        ancestor_mask=make_int32_tensor(ancestor_masks or [CAUSAL_ANCESTOR_MASK] * token_count),
        slot=torch.zeros(token_count, dtype=torch.int32),
        prefix_hash=_make_random_int64(token_count),
        parent=torch.zeros(token_count, dtype=torch.int32),
    )


def make_request_state(row_count, **values_by_field):
    """Return rows with random seeds and hashes that sample from the unmodified distribution."""
    defaults = dict.fromkeys(RequestState._fields, 0) | {
        "temperature": 1.0,
        "top_p": 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "bias_ids": [0] * 4,
        "bias_values": [0.0] * 4,
        "stop_ids": [-1] * 4,
        "recent_token_ids": [0] * 4,
        "recent_logprobs": [0.0] * 4,
        "recent_entropies": [0.0] * 4,
    }
    values = {name: [default] * row_count for name, default in defaults.items()} | values_by_field
    columns = {}
    for name, column_values in values.items():
        column = torch.tensor(column_values)
        columns[name] = column if column.is_floating_point() else column.int()
    columns["seed"] = _make_random_int64(row_count)
    columns["prefix_hash"] = _make_random_int64(row_count)
    return RequestState(**columns)


def make_sampler_output(token_count, logit_threshold=-torch.inf):
    return SamplerOutput(
        token_id=make_int32_tensor([UNWRITTEN] * token_count),
        logprob=make_nan_tensor(token_count),
        entropy=torch.rand(token_count),
        logit_threshold=torch.zeros(token_count) + logit_threshold,
        accepted_slot=make_int32_tensor([UNWRITTEN] * token_count),
        last_in_page=torch.full((token_count,), UNWRITTEN),
    )


def make_decode_batch(requests, node_count, batch_rows):
    """Run and check `prepare_decode_tokens`, and return the tokens and the history.

    Row r has the pages 2r + 1 and 2r + 2.
    """
    token_count = len(batch_rows) * node_count
    page_count = 2 * len(requests.length)
    result = assert_kernel_matches_reference(
        "prepare_decode_tokens",
        batch_rows=make_int32_tensor(batch_rows),
        requests=requests,
        history=PagedTokenIds(
            page_table=make_int32_tensor(range(1, page_count + 1)).view(-1, 2),
            token_ids=torch.zeros(page_count + 1, PAGE_SIZE, dtype=torch.int32),
        ),
        node_count=node_count,
        tokens=make_token_batch(rows=[9] * token_count, positions=[9] * token_count),
    )
    return result["tokens"], result["history"]


def make_random_weight(*shape):
    """Return a matrix, or a stack of them, that preserves the variance of its input."""
    return torch.randn(shape) * shape[-1] ** -0.5


def make_moe_weights(expert_count, top_k, hidden_size, intermediate_size, dtype, renormalize=True):
    return MoEWeights(
        gate_up=make_random_weight(expert_count, 2 * intermediate_size, hidden_size).to(dtype),
        down=make_random_weight(expert_count, hidden_size, intermediate_size).to(dtype),
        router=2 * make_random_weight(expert_count, hidden_size),
        top_k=top_k,
        renormalize=renormalize,
    )


def _make_random_int64(count):
    return torch.randint(-(2**63), 2**63 - 1, (count,))
