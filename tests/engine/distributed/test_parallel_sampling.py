"""Tensor-parallel ranks sample the tokens of one rank, without gathering all logits."""

import pytest

from rollout import Engine
from rollout.engine.layers.embedding import VocabParallelEmbedding
from rollout.engine.sampling.parallel_sampler import ParallelSampler
from tests.utils.assertions import assert_close, get_responses
from tests.utils.grammars import REGEX
from tests.utils.models import (
    EOS,
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.stepping import get_core

TP_SIZE = 3
MODEL_CONFIG = {
    "vocab_size": 160,  # The tokenizer ends in the second rank's shard.
    "hidden_size": 96,
    "intermediate_size": 96,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "num_hidden_layers": 1,
}
TREE_OPTIONS = {
    "speculative_algorithm": "auto",
    "speculative_training_share": 0,
    "speculative_num_steps": 2,
    "speculative_eagle_topk": 2,
    "speculative_num_draft_tokens": 5,
}
COMMON_PARAMS = {"max_new_tokens": 4, "sampling_seed": 3, "return_entropy": True}
# Each case has the sampling parameters, and whether they need whole rows of logits.
CASES = [
    ({"temperature": 30}, False),  # The noise decides, so drafts are accepted.
    ({"temperature": 0, "top_k": 3}, False),
    ({"top_k": 20, "top_p": 0.8, "min_p": 0.01, "logprobs": "sampled"}, True),
    ({"temperature": 30, "frequency_penalty": -2, "repetition_penalty": 1.5}, True),
    ({"min_new_tokens": 3, "logit_bias": {EOS: 100}, "logprobs": "temperature"}, True),
    (REGEX | {"temperature": 30, "logprobs": "temperature"}, True),
]


def get_rank_params(case_params, rank):
    """Only the first rank submits a grammar, since each engine starts a process to compile it."""
    params = COMMON_PARAMS | case_params
    if rank > 0:
        params.pop("regex", None)
    return params


@pytest.mark.slow
def test_three_ranks_match_one_without_an_all_gather_of_logits(make_engine, tmp_path, monkeypatch):
    model = make_tiny_model(**MODEL_CONFIG)
    checkpoint = save_checkpoint(model, tmp_path, make_tiny_tokenizer())
    # Four rows in all, so that the ranks' shares of a step's tokens differ.
    prompts_by_rank = [make_random_prompts(3, 18), [[5]], [[6, 7]]]
    reference_engine = make_engine(checkpoint)
    expected_batches = [
        [reference_engine.rollout(prompts, **get_rank_params(params, rank)) for params, _ in CASES]
        for rank, prompts in enumerate(prompts_by_rank)
    ]

    all_gather_calls = []
    compute_logits = VocabParallelEmbedding.compute_logits

    def record_all_gather(lm_head, hidden_states, out, context):
        if context.communicator is not None:
            all_gather_calls.append(lm_head)
        compute_logits(lm_head, hidden_states, out, context)

    row_exchange_counts = [0] * TP_SIZE
    sample_token_shards = ParallelSampler.sample_token_shards

    def count_row_exchange(sampler, *arguments):
        row_exchange_counts[sampler._communicator.rank] += 1
        sample_token_shards(sampler, *arguments)

    monkeypatch.setattr(VocabParallelEmbedding, "compute_logits", record_all_gather)
    monkeypatch.setattr(ParallelSampler, "sample_token_shards", count_row_exchange)
    options = SMALL_ENGINE_OPTIONS | TREE_OPTIONS | {"placement": "trainer", "tp_size": TP_SIZE}
    accepted_draft_counts = []

    def check_rank():
        with Engine(checkpoint, **options) as engine:
            rank = get_core(engine).tp_group.rank_in_group
            for (params, needs_rows), expected in zip(CASES, expected_batches[rank], strict=True):
                previous_count = row_exchange_counts[rank]
                batch = engine.rollout(prompts_by_rank[rank], **get_rank_params(params, rank))
                assert (row_exchange_counts[rank] > previous_count) == needs_rows
                assert get_responses(batch) == get_responses(expected)
                assert_close(batch.logprobs, expected.logprobs)
                assert_close(batch.entropies, expected.entropies)
                accepted_draft_counts.append(batch.report.accepted_drafts)

    run_in_rank_threads(TP_SIZE, check_rank)
    assert not all_gather_calls
    assert any(accepted_draft_counts)
