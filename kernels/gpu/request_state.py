"""The first and last kernels of a decode step: they read and update `RequestState`."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import hashing
from rollout.kernels.gpu.constants import (
    CAUSAL_ANCESTOR_MASK,
    INVALID_TOKEN_ID,
    MAX_TREE_NODE_COUNT,
    NULL_PAGE,
    PADDING_INDEX,
    STATUS_FAILED,
    STATUS_LENGTH,
    STATUS_RUNNING,
    STATUS_STOP,
)
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.tables import PagedTokenIds, RequestState, SamplerOutput, TokenBatch

SPLITMIX_INCREMENT = tl.constexpr(hashing.SPLITMIX_INCREMENT)
SPLITMIX_MULTIPLIER_1 = tl.constexpr(hashing.SPLITMIX_MULTIPLIER_1)
SPLITMIX_MULTIPLIER_2 = tl.constexpr(hashing.SPLITMIX_MULTIPLIER_2)


def prepare_decode_tokens(
    batch_rows: Tensor,
    requests: RequestState,
    history: PagedTokenIds,
    node_count: int,
    tokens: TokenBatch,
) -> None:
    launch_kernel(
        _prepare_decode_tokens_kernel,
        (len(batch_rows), node_count),
        batch_rows,
        requests,
        history,
        tokens,
        history.page_table.stride(0),
        PAGE_SIZE=history.token_ids.shape[1],
        num_warps=1,
    )


def accept_and_append_tokens(
    tokens: TokenBatch,
    sampled: SamplerOutput,
    requests: RequestState,
    history: PagedTokenIds,
    node_count: int,
) -> None:
    launch_kernel(
        _accept_and_append_kernel,
        (len(tokens.row) // node_count,),
        tokens,
        sampled,
        requests,
        history,
        node_count,
        RING_SIZE=requests.recent_token_ids.shape[1],
        MAX_STOP_ID_COUNT=requests.stop_ids.shape[1],
        PAGE_SIZE=history.token_ids.shape[1],
        num_warps=1,
    )


@triton.jit
def compute_token_hash(token_id: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The device version of `rollout.kernels.hashing.compute_token_hashes`."""
    bits = (position.to(tl.uint64) << 32) + token_id.to(tl.uint64)
    bits += tl.full((), SPLITMIX_INCREMENT, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full((), SPLITMIX_MULTIPLIER_1, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full((), SPLITMIX_MULTIPLIER_2, tl.uint64)
    return (bits ^ (bits >> 31)).to(tl.int64, bitcast=True)


@triton.jit
def load_history_ids(
    token_ids_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the token ids at `indices` of the row whose page table starts at `pages_ptr`."""
    pages = tl.load(pages_ptr + indices // PAGE_SIZE, mask=mask, other=0)
    return tl.load(token_ids_ptr + pages * PAGE_SIZE + indices % PAGE_SIZE, mask=mask, other=0)


@triton.jit(do_not_specialize=["page_table_stride"])
def _prepare_decode_tokens_kernel(
    batch_rows_ptr: tl.tensor,
    requests: RequestState,
    history: PagedTokenIds,
    tokens: TokenBatch,
    page_table_stride: int,
    PAGE_SIZE: tl.constexpr,
) -> None:
    batch_index = tl.program_id(0)
    node = tl.program_id(1)
    batch_size = tl.num_programs(0)
    token = node * batch_size + batch_index
    wait_for_inputs()
    row = tl.load(batch_rows_ptr + batch_index)
    has_request = row != PADDING_INDEX
    root_index = tl.load(requests.length + row, mask=has_request, other=1) - 1
    new_length = root_index + node + 1
    is_active = new_length < tl.load(requests.max_length + row, mask=has_request, other=0)
    status = tl.load(requests.status + row, mask=has_request, other=STATUS_STOP)
    is_active &= status == STATUS_RUNNING
    token_id = tl.load(requests.last_token_id + row, mask=is_active, other=0)
    kv_index = tl.where(is_active, root_index + node, 0)
    pages_ptr = history.page_table + row * page_table_stride
    page = tl.load(pages_ptr + kv_index // PAGE_SIZE, mask=is_active, other=NULL_PAGE)
    slot = page * PAGE_SIZE + kv_index % PAGE_SIZE
    parent_page = tl.load(
        pages_ptr + (root_index - 1) // PAGE_SIZE,
        mask=is_active & (root_index > 0),
        other=NULL_PAGE,
    )
    tl.store(tokens.token_id + token, token_id)
    tl.store(tokens.row + token, tl.where(is_active, row, PADDING_INDEX))
    tl.store(tokens.position + token, kv_index)
    tl.store(tokens.kv_index + token, tl.where(is_active, kv_index, PADDING_INDEX))
    tl.store(tokens.ancestor_mask + token, CAUSAL_ANCESTOR_MASK)
    tl.store(tokens.slot + token, slot)
    tl.store(
        tokens.prefix_hash + token, tl.load(requests.prefix_hash + row, mask=is_active, other=0)
    )
    tl.store(tokens.parent + token, tl.where(node > 0, token - batch_size, -1 - parent_page))
    tl.store(history.token_ids + slot, token_id)


@triton.jit(do_not_specialize=["node_count"])
def _accept_and_append_kernel(
    tokens: TokenBatch,
    sampled: SamplerOutput,
    requests: RequestState,
    history: PagedTokenIds,
    node_count: int,
    RING_SIZE: tl.constexpr,
    MAX_STOP_ID_COUNT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Walk one row's tree from the root while the sampled tokens match the draft tokens."""
    batch_index = tl.program_id(0)
    batch_size = tl.num_programs(0)
    nodes = tl.arange(0, MAX_TREE_NODE_COUNT)
    tree_tokens = nodes * batch_size + batch_index
    node_mask = nodes < node_count
    wait_for_inputs()
    row = tl.load(tokens.row + batch_index)
    tree_rows = tl.load(tokens.row + tree_tokens, mask=node_mask, other=PADDING_INDEX)
    is_active = tree_rows != PADDING_INDEX
    tree_ids = tl.load(tokens.token_id + tree_tokens, mask=node_mask)
    parents = tl.load(tokens.parent + tree_tokens, mask=node_mask)
    has_request = row != PADDING_INDEX
    stop_id_ptrs = requests.stop_ids + row * MAX_STOP_ID_COUNT + tl.arange(0, MAX_STOP_ID_COUNT)
    stop_ids = tl.load(stop_id_ptrs, mask=has_request, other=-1)
    max_length = tl.load(requests.max_length + row, mask=has_request, other=0)
    accepted_slots = tl.full((MAX_TREE_NODE_COUNT,), -1, tl.int32)
    last_in_page = tl.full((MAX_TREE_NODE_COUNT,), NULL_PAGE, tl.int32)
    tl.atomic_add(requests.step_count + row, 1, mask=has_request, sem="relaxed")

    # `token` is the most recently accepted token, or -1 when the walk has ended. The accepted token
    # at depth d takes the slot of node d, which is `slot_token`.
    token = tl.where(has_request, batch_index, -1)
    slot_token = batch_index
    while token >= 0:
        sampled_id = tl.load(sampled.token_id + token)
        position = tl.load(tokens.position + token) + 1
        if sampled_id == INVALID_TOKEN_ID:
            tl.store(requests.status + row, STATUS_FAILED)
            token = tl.full((), -1, tl.int32)
        else:
            is_stop_id = tl.max((stop_ids == sampled_id).to(tl.int32)) != 0
            length_status = tl.where(position + 1 >= max_length, STATUS_LENGTH, STATUS_RUNNING)
            status = tl.where(is_stop_id, STATUS_STOP, length_status)
            ring_start = row * RING_SIZE
            tl.store(requests.recent_token_ids + ring_start + position % RING_SIZE, sampled_id)
            tl.store(
                requests.recent_logprobs + ring_start + position % RING_SIZE,
                tl.load(sampled.logprob + token),
            )
            tl.store(
                requests.recent_entropies + ring_start + position % RING_SIZE,
                tl.load(sampled.entropy + token),
            )
            tl.store(requests.last_token_id + row, sampled_id)
            tl.store(requests.length + row, position + 1)
            tl.store(
                requests.prefix_hash + row,
                tl.load(tokens.prefix_hash + token) + compute_token_hash(sampled_id, position),
            )
            tl.store(requests.status + row, status)

            is_match = is_active & (parents == token) & (tree_ids == sampled_id)
            is_match &= status == STATUS_RUNNING
            token_count = node_count * batch_size
            # `child` is `token_count` if no draft token matches.
            child = tl.min(tl.where(is_match, tree_tokens, token_count))
            slot = tl.load(tokens.slot + slot_token)
            tl.store(history.token_ids + slot, tl.load(tokens.token_id + token))
            is_last_in_page = (child == token_count) | (slot % PAGE_SIZE == PAGE_SIZE - 1)
            is_current = tree_tokens == token
            accepted_slots = tl.where(is_current, slot, accepted_slots)
            last_in_page = tl.where(is_current & is_last_in_page, slot // PAGE_SIZE, last_in_page)
            token = tl.where(child < token_count, child, -1)
            slot_token += batch_size
    tl.store(sampled.accepted_slot + tree_tokens, accepted_slots, mask=node_mask)
    tl.store(sampled.last_in_page + tree_tokens, last_in_page, mask=node_mask)
