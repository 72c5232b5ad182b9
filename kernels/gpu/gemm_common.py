"""Device functions that several GEMM kernels use."""

import triton
import triton.language as tl

from rollout.kernels.gpu.fast_math import apply_activation


@triton.jit
def get_tile_origin(
    tile: tl.tensor,
    m_tile_count: tl.tensor,
    n_tile_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first row and the first column of output tile number `tile`."""
    # This many consecutive M tiles read each weight tile together, so that L2 serves both operands.
    GROUP_SIZE_M: tl.constexpr = 16
    first_m_tile = tile // (GROUP_SIZE_M * n_tile_count) * GROUP_SIZE_M
    index_in_group = tile % (GROUP_SIZE_M * n_tile_count)
    group_size = tl.minimum(m_tile_count - first_m_tile, GROUP_SIZE_M)
    m_start = (first_m_tile + index_in_group % group_size) * BLOCK_M
    n_start = index_in_group // group_size * BLOCK_N
    return m_start, n_start


@triton.jit
def compute_transposed_tile(
    weight_ptrs: tl.tensor,
    x_ptrs: tl.tensor,
    m: tl.tensor,
    k_offsets: tl.tensor,
    M: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
) -> tl.tensor:
    """Return `weight @ x.T` in fp32, for the rows of K elements at `weight_ptrs` and `x_ptrs`.

    The weight is the left operand, because the tensor core's tile is larger in that dimension. A
    small M then wastes little of the tile. `m` has the indices of the rows of `x`, and those at or
    above M are not read. `k_offsets` is `arange(0, BLOCK_K)`.
    """
    accumulator = tl.zeros((weight_ptrs.shape[0], x_ptrs.shape[0]), tl.float32)
    for k_start in range(0, K, BLOCK_K):
        k = k_start + k_offsets
        if K % BLOCK_K:
            weight = tl.load(weight_ptrs[:, None] + k[None, :], mask=k[None, :] < K, other=0.0)
            x_mask = (m[None, :] < M) & (k[:, None] < K)
            x = tl.load(x_ptrs[None, :] + k[:, None], mask=x_mask, other=0.0)
        else:
            weight = tl.load(weight_ptrs[:, None] + k[None, :], eviction_policy=EVICTION_POLICY)
            x = tl.load(x_ptrs[None, :] + k[:, None], mask=m[None, :] < M, other=0.0)
        accumulator = tl.dot(weight, x, accumulator)
    return accumulator


@triton.jit
def compute_block_scaled_tile(
    weight_ptrs: tl.tensor,
    scale_ptrs: tl.tensor,
    x_ptrs: tl.tensor,
    m_mask: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
) -> tl.tensor:
    """Like `compute_transposed_tile`, for a weight with a scale for every BLOCK_K columns.

    `weight_ptrs` is [rows, BLOCK_K], `scale_ptrs` is [rows], and `x_ptrs` is [BLOCK_K, BLOCK_M].
    """
    tl.static_assert(K % BLOCK_K == 0)
    accumulator = tl.zeros((weight_ptrs.shape[0], x_ptrs.shape[1]), tl.float32)
    for block in range(K // BLOCK_K):
        weight = tl.load(weight_ptrs + block * BLOCK_K, eviction_policy=EVICTION_POLICY)
        x = tl.load(x_ptrs + block * BLOCK_K, mask=m_mask, other=0.0)
        accumulator += tl.dot(weight, x) * tl.load(scale_ptrs + block)[:, None]
    return accumulator


@triton.jit
def get_interleaved_gate_up_rows(
    n_start: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the weight rows of a SwiGLU tile: 8 gate rows, the same 8 up rows, and so on.

    In this order, one thread holds both the gate and the up result of an output column.
    """
    index = tl.arange(0, 2 * BLOCK_N)
    return (n_start + index // 16 * 8 + index % 8) % N + index // 8 % 2 * N


@triton.jit
def split_interleaved_gate_up(accumulator: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split [2 * BLOCK_N, BLOCK_M] into gate and up, each [BLOCK_N / 8, 8, BLOCK_M]."""
    BLOCK_N: tl.constexpr = accumulator.shape[0] // 2
    BLOCK_M: tl.constexpr = accumulator.shape[1]
    gate, up = accumulator.reshape(BLOCK_N // 8, 2, 8, BLOCK_M).permute(0, 2, 3, 1).split()
    return gate, up


@triton.jit
def apply_interleaved_swiglu(accumulator: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Reduce [2 * BLOCK_N, BLOCK_M], with interleaved gate and up rows, to [BLOCK_N, BLOCK_M]."""
    gate, up = split_interleaved_gate_up(accumulator)
    result = apply_activation(gate, ACTIVATION) * up
    return result.reshape(accumulator.shape[0] // 2, accumulator.shape[1])
