"""Device functions of paged attention: the tree mask, page lookups and the dependent launch."""

import triton
import triton.language as tl

from rollout.kernels.gpu.launch import (
    launch_dependents,
    wait_for_inputs,
    wait_for_previous_kernel,
)


@triton.jit
def is_self_or_ancestor(
    kv_index: tl.tensor, ancestor_mask: tl.tensor, key_index: tl.tensor
) -> tl.tensor:
    """Return whether `key_index` is the token at `kv_index` or one of its ancestors."""
    distance = kv_index - key_index
    return (distance >= 0) & ((ancestor_mask >> tl.minimum(tl.maximum(distance, 0), 31)) & 1 != 0)


@triton.jit
def wait_for_queries(OVERLAPS_PREVIOUS: tl.constexpr) -> None:
    if OVERLAPS_PREVIOUS:
        # The previous launch has the same inputs, and let this one start only after they were
        # ready. One program waits for it, so that this kernel's completion implies that of both.
        launch_dependents()
        if tl.program_id(0) == tl.num_programs(0) - 1:
            wait_for_previous_kernel()
    else:
        wait_for_inputs()


@triton.jit
def look_up_kv_vectors(
    pages_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    kv_head: tl.tensor,
    KV_HEAD_COUNT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return the offsets of BLOCK_N keys in the layer's KV cache, in units of the head size."""
    key_indices = (start + tl.arange(0, BLOCK_N)).to(tl.uint32)
    pages = tl.load(pages_ptr + key_indices // PAGE_SIZE, mask=key_indices < end, other=0)
    return (pages * KV_HEAD_COUNT + kv_head) * PAGE_SIZE + key_indices % PAGE_SIZE
