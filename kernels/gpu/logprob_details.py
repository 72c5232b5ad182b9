"""Top logprobs and sampling masks of a step's accepted tokens, in one pass over their logits.

The first kernel reduces each chunk of the vocabulary to a bitmap and its best logit. The second
packs the bitmaps, and finds each next top logit by reading again only the chunk of the last one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import logprob_details
from rollout.kernels.gpu.constants import PADDING_INDEX
from rollout.kernels.gpu.launch import launch_kernel, wait_for_inputs
from rollout.kernels.gpu.sampling import invert_temperature, load_logprob_scale
from rollout.kernels.logprob_details import LogprobDetails, count_bitmap_words
from rollout.kernels.tables import RequestState, SamplerOutput, TokenBatch
from rollout.kernels.workspace import slice_workspace_after, view_workspace

WORD_BITS = tl.constexpr(logprob_details.WORD_BITS)
CHUNK_SIZE = tl.constexpr(logprob_details.CHUNK_SIZE)
CHUNK_WORD_COUNT = tl.constexpr(logprob_details.CHUNK_SIZE // logprob_details.WORD_BITS)
TOP_COUNT_COLUMN = tl.constexpr(logprob_details.TOP_COUNT_COLUMN)
RETURNS_MASK_COLUMN = tl.constexpr(logprob_details.RETURNS_MASK_COLUMN)
SELECTION_COLUMN_COUNT = tl.constexpr(logprob_details.SELECTION_COLUMN_COUNT)
MIN_KEY = tl.constexpr(-(2**63) + 1)  # below the key of any logit
PACKING_BLOCK_SIZE = tl.constexpr(1024)  # in words


class ChunkSummaries(NamedTuple):
    """The first kernel's results. Fields are [token_count, chunk_count], except where noted."""

    bitmaps: Tensor  # [token_count, chunk_count, CHUNK_WORD_COUNT]
    best_keys: Tensor  # int64
    kept_counts: Tensor
    kept_weights: Tensor  # the probability of the kept ids, divided by that of the sampled id
    used_word_count: Tensor  # [1], from which the second kernel allocates `mask_words`


def record_logprob_details(
    logits: Tensor,
    tokens: TokenBatch,
    requests: RequestState,
    sampled: SamplerOutput,
    selection: Tensor,
    workspace: Tensor,
    out: LogprobDetails,
) -> None:
    token_count, vocab_size = logits.shape
    chunk_count = triton.cdiv(vocab_size, CHUNK_SIZE.value)
    chunks = _view_chunk_summaries(workspace, token_count * chunk_count)
    arguments = (logits, tokens, requests, sampled, selection, len(selection), chunks)
    launch_kernel(
        _summarize_chunks_kernel,
        (chunk_count, token_count),
        *arguments,
        LOGITS_STRIDE=logits.stride(0),
        VOCAB_SIZE=vocab_size,
        num_warps=2,
    )
    launch_kernel(
        _record_details_kernel,
        (token_count,),
        *arguments,
        out,
        LOGITS_STRIDE=logits.stride(0),
        VOCAB_SIZE=vocab_size,
        BITMAP_WORD_COUNT=count_bitmap_words(vocab_size),
        CHUNK_COUNT=chunk_count,
        BLOCK_CHUNKS=triton.next_power_of_2(chunk_count),
        BLOCK_TOP=out.top_ids.shape[1],
    )


def _view_chunk_summaries(workspace: Tensor, chunk_count: int) -> ChunkSummaries:
    layouts = {
        "bitmaps": (torch.int32, chunk_count * CHUNK_WORD_COUNT.value),
        "best_keys": (torch.int64, chunk_count),
        "kept_counts": (torch.int32, chunk_count),
        "kept_weights": (torch.float32, chunk_count),
        "used_word_count": (torch.int32, 1),
    }
    tensors = {}
    for name, (dtype, length) in layouts.items():
        tensors[name] = view_workspace(workspace, dtype, length)
        workspace = slice_workspace_after(workspace, tensors[name].nbytes)
    return ChunkSummaries(**tensors)


@triton.jit
def _load_selection(
    sampled: SamplerOutput, selection_ptr: tl.tensor, batch_size: int, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the token's top logprob count, and whether it returns a mask."""
    is_accepted = tl.load(sampled.accepted_slot + token) >= 0
    entry_ptr = selection_ptr + token % batch_size * SELECTION_COLUMN_COUNT
    top_count = tl.load(entry_ptr + TOP_COUNT_COLUMN, mask=is_accepted, other=0)
    return top_count, tl.load(entry_ptr + RETURNS_MASK_COLUMN, mask=is_accepted, other=0) != 0


@triton.jit
def _make_keys(logits: tl.tensor, ids: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """Return distinct int64 keys that sort by logit, then by id. The low half is the id."""
    bits = logits.to(tl.int32, bitcast=True)
    ordered_bits = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    keys = (ordered_bits.to(tl.int64) << 32) | ids.to(tl.int64)
    return tl.where(ids < VOCAB_SIZE, keys, MIN_KEY)


@triton.jit
def _count_set_bits(words: tl.tensor) -> tl.tensor:
    """`words` is uint32. This sums adjacent fields of 1, 2 and 4 bits, and then the four bytes."""
    sums = (words & 0x55555555) + ((words >> 1) & 0x55555555)
    sums = (sums & 0x33333333) + ((sums >> 2) & 0x33333333)
    sums = (sums + (sums >> 4)) & 0x0F0F0F0F
    return ((sums * 0x01010101) >> 24).to(tl.int32)


@triton.jit(do_not_specialize=["batch_size"])
def _summarize_chunks_kernel(
    all_logits_ptr: tl.tensor,
    tokens: TokenBatch,
    requests: RequestState,
    sampled: SamplerOutput,
    selection_ptr: tl.tensor,
    batch_size: int,
    chunks: ChunkSummaries,
    LOGITS_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    token = tl.program_id(1)
    index = token * tl.num_programs(0) + chunk
    wait_for_inputs()
    if index == 0:
        tl.store(chunks.used_word_count, 0)
    top_count, returns_mask = _load_selection(sampled, selection_ptr, batch_size, token)
    if (top_count > 0) | returns_mask:
        words = tl.arange(0, CHUNK_WORD_COUNT)
        bits = tl.arange(0, WORD_BITS)[None, :]
        ids = chunk * CHUNK_SIZE + words[:, None] * WORD_BITS + bits
        logits_ptr = all_logits_ptr + token.to(tl.int64) * LOGITS_STRIDE
        logits = tl.load(logits_ptr + ids, mask=ids < VOCAB_SIZE, other=-float("inf"))
        if top_count > 0:
            tl.store(chunks.best_keys + index, tl.max(_make_keys(logits, ids, VOCAB_SIZE)))
        if returns_mask:
            threshold = tl.load(sampled.logit_threshold + token)
            is_kept = (logits >= threshold) & (logits > -float("inf"))
            flags = is_kept.to(tl.int32)
            tl.store(chunks.bitmaps + index * CHUNK_WORD_COUNT + words, tl.sum(flags << bits, 1))
            tl.store(chunks.kept_counts + index, tl.sum(flags))
            # The noise is bounded, so the sampled logit is near the maximum, and nothing overflows.
            sampled_logit = tl.load(logits_ptr + tl.load(sampled.token_id + token))
            temperature = tl.load(requests.temperature + tl.load(tokens.row + token))
            weights = tl.exp((logits - sampled_logit) * invert_temperature(temperature))
            tl.store(chunks.kept_weights + index, tl.sum(tl.where(is_kept, weights, 0.0)))


@triton.jit
def _copy_bitmap(bitmap_ptr: tl.tensor, out_ptr: tl.tensor, WORD_COUNT: tl.constexpr) -> None:
    for start in range(0, WORD_COUNT, PACKING_BLOCK_SIZE):
        indices = start + tl.arange(0, PACKING_BLOCK_SIZE)
        mask = indices < WORD_COUNT
        tl.store(out_ptr + indices, tl.load(bitmap_ptr + indices, mask=mask), mask=mask)


@triton.jit
def _list_bitmap_ids(bitmap_ptr: tl.tensor, out_ptr: tl.tensor, WORD_COUNT: tl.constexpr) -> None:
    id_count = tl.zeros((), tl.int32)
    for start in range(0, WORD_COUNT, PACKING_BLOCK_SIZE):
        indices = start + tl.arange(0, PACKING_BLOCK_SIZE)
        words = tl.load(bitmap_ptr + indices, mask=indices < WORD_COUNT, other=0)
        words = words.to(tl.uint32, bitcast=True)
        bit_counts = _count_set_bits(words)
        offsets = id_count + tl.cumsum(bit_counts) - bit_counts
        for rank in range(tl.max(bit_counts)):
            higher_bits = words & (words - 1)
            lowest_bit = _count_set_bits((words ^ higher_bits) - 1)
            ids = indices * WORD_BITS + lowest_bit
            tl.store(out_ptr + offsets + rank, ids, mask=rank < bit_counts)
            words = higher_bits
        id_count += tl.sum(bit_counts)


@triton.jit
def _find_top_ids(
    logits_ptr: tl.tensor,
    best_keys: tl.tensor,
    top_count: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
) -> tl.tensor:
    """`best_keys` has the largest key of each chunk. The ids from `top_count` on are 0."""
    top_ids = tl.zeros((BLOCK_TOP,), tl.int32)
    for rank in range(top_count):
        best_key = tl.max(best_keys)
        best_id = best_key.to(tl.int32)
        top_ids = tl.where(tl.arange(0, BLOCK_TOP) == rank, best_id, top_ids)
        ids = best_id // CHUNK_SIZE * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
        logits = tl.load(logits_ptr + ids, mask=ids < VOCAB_SIZE, other=0.0)
        keys = _make_keys(logits, ids, VOCAB_SIZE)
        next_key = tl.max(tl.where(keys < best_key, keys, MIN_KEY))
        best_keys = tl.where(best_keys == best_key, next_key, best_keys)
    return top_ids


@triton.jit(do_not_specialize=["batch_size"])
def _record_details_kernel(
    all_logits_ptr: tl.tensor,
    tokens: TokenBatch,
    requests: RequestState,
    sampled: SamplerOutput,
    selection_ptr: tl.tensor,
    batch_size: int,
    chunks: ChunkSummaries,
    out: LogprobDetails,
    LOGITS_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BITMAP_WORD_COUNT: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    chunk_indices = token * CHUNK_COUNT + tl.arange(0, BLOCK_CHUNKS)
    chunk_mask = tl.arange(0, BLOCK_CHUNKS) < CHUNK_COUNT
    wait_for_inputs()
    top_count, returns_mask = _load_selection(sampled, selection_ptr, batch_size, token)
    row = tl.load(tokens.row + token)
    sampled_logprob = tl.load(sampled.logprob + token)
    tl.store(out.row + token, tl.where((top_count > 0) | returns_mask, row, PADDING_INDEX))
    tl.store(out.logprob + token, sampled_logprob)
    tl.store(out.entropy + token, tl.load(sampled.entropy + token))

    word_count = tl.zeros((), tl.int32)
    if returns_mask:
        kept_weights = tl.load(chunks.kept_weights + chunk_indices, mask=chunk_mask, other=0.0)
        tl.store(out.sampling_logprob + token, -tl.log(tl.sum(kept_weights)))
        kept_counts = tl.load(chunks.kept_counts + chunk_indices, mask=chunk_mask, other=0)
        word_count = tl.minimum(tl.sum(kept_counts), BITMAP_WORD_COUNT)
        mask_offset = tl.atomic_add(chunks.used_word_count, word_count, sem="relaxed")
        tl.store(out.mask_offset + token, mask_offset)
        bitmap_ptr = chunks.bitmaps + token * CHUNK_COUNT * CHUNK_WORD_COUNT
        if word_count == BITMAP_WORD_COUNT:
            _copy_bitmap(bitmap_ptr, out.mask_words + mask_offset, BITMAP_WORD_COUNT)
        else:
            _list_bitmap_ids(bitmap_ptr, out.mask_words + mask_offset, BITMAP_WORD_COUNT)
    tl.store(out.mask_word_count + token, word_count)

    if top_count > 0:
        logits_ptr = all_logits_ptr + token.to(tl.int64) * LOGITS_STRIDE
        best_keys = tl.load(chunks.best_keys + chunk_indices, mask=chunk_mask, other=MIN_KEY)
        top_ids = _find_top_ids(logits_ptr, best_keys, top_count, VOCAB_SIZE, BLOCK_TOP)
        top_logits = tl.load(logits_ptr + top_ids)
        # The sampled token's logprob already includes the normalization.
        sampled_logit = tl.load(logits_ptr + tl.load(sampled.token_id + token))
        differences = (top_logits - sampled_logit) * load_logprob_scale(requests, row)
        top_logprobs = tl.minimum(sampled_logprob + differences, 0.0)
        is_filtered = top_logits < tl.load(sampled.logit_threshold + token)
        is_filtered &= tl.load(requests.renormalize_logprobs + row) != 0
        top_logprobs = tl.where(is_filtered, -float("inf"), top_logprobs)
        top_indices = token * BLOCK_TOP + tl.arange(0, BLOCK_TOP)
        tl.store(out.top_ids + top_indices, top_ids)
        tl.store(out.top_logprobs + top_indices, top_logprobs)
