"""Sampling from the summaries of vocabulary shards equals sampling from whole rows."""

import torch

from rollout.kernels.tables import INVALID_TOKEN_ID, PADDING_INDEX, SHARD_SUMMARY_FIELD_COUNT
from rollout.kernels.workspace import get_sampling_workspace_bytes
from tests.utils.kernel_inputs import (
    UNWRITTEN,
    make_nan_tensor,
    make_request_state,
    make_sampler_output,
    make_token_batch,
    make_workspace,
)
from tests.utils.kernels import REFERENCE_OPS, assert_close, run_kernel_and_reference

SHARD_SIZE = 1048
SHARD_COUNT = 5
VOCAB_LIMIT = 3 * SHARD_SIZE + 101  # The last shard is all padding.
VALID_TOKEN_COUNT = 6


def test_summaries_of_shards_give_the_samples_of_whole_rows():
    requests = make_request_state(
        row_count=9,
        temperature=[1.0, 0.0, 0.3, 5.0, 0.7, 30.0, 1.0, 1.0, 1.0],
        raw_logprobs=[0, 0, 1, 0, 0, 0, 0, 0, 0],
        renormalize_logprobs=[0, 0, 0, 0, 1, 0, 0, 0, 0],
    )
    tokens = make_token_batch(rows=[*range(9), PADDING_INDEX], positions=[0] * 10)
    logits = torch.randn(10, SHARD_COUNT * SHARD_SIZE) * 3
    logits[:, VOCAB_LIMIT:] = torch.nan
    logits[0, : 2 * SHARD_SIZE] = -torch.inf
    logits[1, [1500, 2500]] = 20  # The lower id wins a tie.
    logits[6, 3000] = torch.nan
    logits[7, 5] = torch.inf
    logits[8] = -torch.inf
    thresholds = torch.where(torch.arange(10) == 4, 7.0, -torch.inf)
    inputs = {"tokens": tokens, "requests": requests}
    workspace = make_workspace(get_sampling_workspace_bytes(10, SHARD_SIZE))
    expected = make_sampler_output(10, thresholds)
    REFERENCE_OPS.sample_tokens(logits[:, :VOCAB_LIMIT], tokens, requests, workspace, expected)

    shard_results = []
    for start in range(0, SHARD_COUNT * SHARD_SIZE, SHARD_SIZE):
        results = run_kernel_and_reference(
            "summarize_logits_shard",
            logits=logits[:, start : start + SHARD_SIZE].contiguous(),
            token_ids=range(start, min(start + SHARD_SIZE, VOCAB_LIMIT)),
            workspace=workspace,
            sampled=make_sampler_output(10, thresholds),
            summaries=make_nan_tensor(10, SHARD_SUMMARY_FIELD_COUNT),
            **inputs,
        )
        shard_results.append([result["summaries"] for result in results])

    for summaries in zip(*shard_results, strict=True):
        for result in run_kernel_and_reference(
            "sample_from_summaries",
            summaries=torch.stack(summaries),
            sampled=make_sampler_output(10),
            **inputs,
        ):
            actual = result["sampled"]
            assert actual.token_id.tolist() == expected.token_id.tolist()
            assert actual.token_id[VALID_TOKEN_COUNT:].tolist() == [
                *[INVALID_TOKEN_ID] * 3,
                UNWRITTEN,
            ]
            assert_close(actual.logprob[:VALID_TOKEN_COUNT], expected.logprob[:VALID_TOKEN_COUNT])
            assert_close(actual.entropy[:VALID_TOKEN_COUNT], expected.entropy[:VALID_TOKEN_COUNT])
