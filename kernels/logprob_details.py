"""The buffers in which a decode step records top logprobs and sampling masks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.workspace import ALIGNMENT

WORD_BITS = 32
WORD_BYTES = 4
CHUNK_SIZE = 2048  # The logits that one program of the first kernel reads.
# A step stores this many top logprobs for each token. Each width needs its own CUDA graphs.
TOP_WIDTHS = (1, 32, 128, 1024)
# The columns of a selection, which is int32 [batch_size, SELECTION_COLUMN_COUNT].
TOP_COUNT_COLUMN = 0
RETURNS_MASK_COLUMN = 1
SELECTION_COLUMN_COUNT = 2


class LogprobDetails(NamedTuple):
    """The details of a step's accepted tokens. Fields are [token_count], except where noted."""

    row: Tensor  # PADDING_INDEX for a token without details, whose other fields are undefined
    logprob: Tensor
    entropy: Tensor
    sampling_logprob: Tensor  # normalized over the mask, and undefined without one
    mask_offset: Tensor  # into `mask_words`
    mask_word_count: Tensor  # 0 without a mask
    top_ids: Tensor  # [token_count, top_width]
    top_logprobs: Tensor  # [token_count, top_width]
    # The masks, without gaps and in any order. A mask of `count_bitmap_words` words is a bitmap,
    # whose bit `id % 32` of word `id // 32` is set for each id. A shorter one lists ascending ids.
    mask_words: Tensor


def count_bitmap_words(vocab_size: int) -> int:
    return math.ceil(vocab_size / WORD_BITS)


def count_detail_words(token_count: int, top_width: int, mask_word_count: int) -> int:
    """Return the length of a buffer for `view_logprob_details` with this many `mask_words`."""
    field_sizes = _list_field_sizes(token_count, top_width)
    return sum(map(_align_word_count, [*field_sizes, mask_word_count]))


def view_logprob_details(words: Tensor, token_count: int, top_width: int) -> LogprobDetails:
    """View an int32 buffer, so that one copy moves all fields. `mask_words` is its remainder."""
    fields = []
    offset = 0
    for size in _list_field_sizes(token_count, top_width):
        fields.append(words[offset : offset + size])
        offset += _align_word_count(size)
    row, logprob, entropy, sampling_logprob, mask_offset, word_count, top_ids, top_logprobs = fields
    return LogprobDetails(
        row=row,
        logprob=logprob.view(torch.float32),
        entropy=entropy.view(torch.float32),
        sampling_logprob=sampling_logprob.view(torch.float32),
        mask_offset=mask_offset,
        mask_word_count=word_count,
        top_ids=top_ids.view(token_count, top_width),
        top_logprobs=top_logprobs.view(torch.float32).view(token_count, top_width),
        mask_words=words[offset:],
    )


def get_detail_workspace_bytes(token_count: int, vocab_size: int) -> int:
    """Return the size of the largest `LogprobDetails`, plus that of the kernels' workspace."""
    mask_word_count = token_count * count_bitmap_words(vocab_size)
    output_words = count_detail_words(token_count, TOP_WIDTHS[-1], mask_word_count)
    chunk_count = token_count * math.ceil(vocab_size / CHUNK_SIZE)
    # Each chunk has a bitmap, an int64 key, a count and a sum. There is also one counter.
    temporary_sizes = [chunk_count * size for size in (CHUNK_SIZE // WORD_BITS, 2, 1, 1)] + [1]
    return (output_words + sum(map(_align_word_count, temporary_sizes))) * WORD_BYTES


def _list_field_sizes(token_count: int, top_width: int) -> list[int]:
    return [token_count] * 6 + [token_count * top_width] * 2


def _align_word_count(word_count: int) -> int:
    return math.ceil(word_count * WORD_BYTES / ALIGNMENT) * ALIGNMENT // WORD_BYTES
