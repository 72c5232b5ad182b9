"""The kernels that record top logprobs and sampling masks."""

import torch

from rollout.kernels.logprob_details import (
    count_bitmap_words,
    count_detail_words,
    get_detail_workspace_bytes,
    view_logprob_details,
)
from rollout.kernels.tables import PADDING_INDEX
from tests.utils.kernel_inputs import (
    UNWRITTEN,
    make_int32_tensor,
    make_request_state,
    make_sampler_output,
    make_token_batch,
    make_workspace,
)
from tests.utils.kernels import DEVICE, REFERENCE_OPS, assert_close, run_kernel_and_reference

# The CPU size also spans several blocks of bitmap words.
VOCAB_SIZE = 151_643 if DEVICE == "cuda" else 33_003
BITMAP_WORD_COUNT = count_bitmap_words(VOCAB_SIZE)
TOP_WIDTH = 32
# For each row: its top logprob count, whether it returns masks, and how many ids they have.
ROW_CASES = [
    (7, True, 3),
    (0, True, BITMAP_WORD_COUNT - 1),
    (0, True, BITMAP_WORD_COUNT),
    (TOP_WIDTH, False, 5),
    (0, False, 5),
    (2, True, VOCAB_SIZE),
]


def get_mask_words(details, token):
    offset = details.mask_offset[token]
    return details.mask_words[offset : offset + details.mask_word_count[token]].tolist()


def test_details_match_reference_for_lists_bitmaps_ties_and_rejected_tokens():
    row_count = len(ROW_CASES)
    token_count = 2 * row_count
    rows = list(reversed(range(row_count))) * 2
    tokens = make_token_batch(rows, [0] * token_count)
    requests = make_request_state(
        row_count,
        temperature=[0.0, 1.0, 0.3, 5.0, 1.0, 0.7],
        renormalize_logprobs=[0, 0, 0, 0, 0, 1],
        raw_logprobs=[0, 0, 1, 0, 0, 0],
    )
    logits = (torch.randn(token_count, VOCAB_SIZE + 5) * 3)[:, :VOCAB_SIZE]
    logits[1, 64:96] = 20.0  # a whole word of the bitmap
    logits[3] = logits[3].round()  # ties
    logits[5, :5000] = -torch.inf
    kept_counts = torch.tensor([kept_count for _, _, kept_count in ROW_CASES] * 2)
    thresholds = logits.sort(descending=True).values[range(token_count), kept_counts - 1]
    sampled = make_sampler_output(token_count, thresholds)
    REFERENCE_OPS.sample_tokens(logits, tokens, requests, None, sampled)
    sampled.accepted_slot[: row_count + 1] = 0  # Only the first row's draft token is accepted.

    word_count = count_detail_words(token_count, TOP_WIDTH, token_count * BITMAP_WORD_COUNT)
    words = torch.full((word_count,), UNWRITTEN, dtype=torch.int32)
    kernel_arguments, reference_arguments = run_kernel_and_reference(
        "record_logprob_details",
        logits=logits,
        tokens=tokens,
        requests=requests,
        sampled=sampled,
        selection=make_int32_tensor([case[:2] for case in ROW_CASES]),
        workspace=make_workspace(get_detail_workspace_bytes(token_count, VOCAB_SIZE)),
        out=view_logprob_details(words, token_count, TOP_WIDTH),
    )
    actual = kernel_arguments["out"]
    expected = reference_arguments["out"]
    assert actual.row.tolist() == expected.row.tolist()
    recorded_tokens = (expected.row != PADDING_INDEX).nonzero()[:, 0].tolist()
    assert recorded_tokens == [0, 1, 2, 3, 5, 6]
    for token in recorded_tokens:
        top_count, returns_mask, _ = ROW_CASES[token % row_count]
        assert actual.logprob[token] == sampled.logprob[token]
        assert actual.entropy[token] == sampled.entropy[token]
        assert actual.top_ids[token, :top_count].equal(expected.top_ids[token, :top_count])
        assert_close(
            actual.top_logprobs[token, :top_count], expected.top_logprobs[token, :top_count]
        )
        assert actual.mask_word_count[token] == expected.mask_word_count[token]
        if returns_mask:
            assert get_mask_words(actual, token) == get_mask_words(expected, token)
            assert_close(actual.sampling_logprob[token], expected.sampling_logprob[token])
