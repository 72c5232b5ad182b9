"""Top logprobs and sampling masks of a step's accepted tokens, computed by sorting."""

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.logprob_details import (
    RETURNS_MASK_COLUMN,
    TOP_COUNT_COLUMN,
    WORD_BITS,
    LogprobDetails,
    count_bitmap_words,
)
from rollout.kernels.tables import PADDING_INDEX, RequestState, SamplerOutput, TokenBatch


def record_logprob_details(
    logits: Tensor,
    tokens: TokenBatch,
    requests: RequestState,
    sampled: SamplerOutput,
    selection: Tensor,
    workspace: Tensor,
    out: LogprobDetails,
) -> None:
    out.row.fill_(PADDING_INDEX)
    mask_offset = 0
    for token_index in (sampled.accepted_slot >= 0).nonzero()[:, 0].tolist():
        token_selection = selection[token_index % len(selection)]
        if not token_selection.any():
            continue
        row = int(tokens.row[token_index])
        out.row[token_index] = row
        out.logprob[token_index] = sampled.logprob[token_index]
        out.entropy[token_index] = sampled.entropy[token_index]

        raw_logits = logits[token_index]
        is_kept = (raw_logits >= sampled.logit_threshold[token_index]) & (raw_logits > -torch.inf)
        scaled_logits = raw_logits / (float(requests.temperature[row]) or 1)
        sampling_logprobs = scaled_logits.masked_fill(~is_kept, -torch.inf).log_softmax(0)
        out.mask_word_count[token_index] = 0
        if token_selection[RETURNS_MASK_COLUMN]:
            words = _pack_mask(is_kept)
            out.mask_words[mask_offset : mask_offset + len(words)] = words
            out.mask_offset[token_index] = mask_offset
            out.mask_word_count[token_index] = len(words)
            out.sampling_logprob[token_index] = sampling_logprobs[sampled.token_id[token_index]]
            mask_offset += len(words)

        top_count = int(token_selection[TOP_COUNT_COLUMN])
        if top_count == 0:
            continue
        if requests.renormalize_logprobs[row]:
            logprobs = sampling_logprobs
        elif requests.raw_logprobs[row]:
            logprobs = raw_logits.log_softmax(0)
        else:
            logprobs = scaled_logits.log_softmax(0)
        top_ids = raw_logits.argsort(stable=True).flip(0)[:top_count]
        out.top_ids[token_index, :top_count] = top_ids
        out.top_logprobs[token_index, :top_count] = logprobs[top_ids]


def _pack_mask(is_kept: Tensor) -> Tensor:
    token_ids = is_kept.nonzero()[:, 0]
    if len(token_ids) < count_bitmap_words(len(is_kept)):
        return token_ids.int()
    bits = np.pad(is_kept.numpy(), (0, -len(is_kept) % WORD_BITS))
    return torch.from_numpy(np.packbits(bits, bitorder="little").view(np.int32))
