"""Exact sampling distributions, and statistical tests of an engine's samples against them."""

import math
from collections import Counter

import numpy as np
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.utils.assertions import assert_close, get_responses
from tests.utils.models import EOS, VOCAB_SIZE, set_logits

LIKELY_TOKENS = [0, 1, 2, 3, EOS]
TRUNCATION_WARPERS = {
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
MIN_EXPECTED_COUNT = 5  # The chi-square test is unreliable for rarer outcomes.


def compute_expected_logprobs(logits, output_ids, params):
    """Apply the sampling `params` to the `logits` of the token that follows `output_ids`."""
    scores = logits[None].clone()
    history = torch.tensor([output_ids], dtype=torch.long)
    for token_id, bias in params.get("logit_bias", {}).items():
        scores[0, int(token_id)] += bias
    apply_penalty = RepetitionPenaltyLogitsProcessor(params.get("repetition_penalty", 1.0))
    scores = apply_penalty(history, scores)
    presence_penalty = params.get("presence_penalty", 0)
    frequency_penalty = params.get("frequency_penalty", 0)
    for token_id, count in Counter(output_ids).items():
        scores[0, token_id] -= presence_penalty + count * frequency_penalty
    if len(output_ids) < params.get("min_new_tokens", 0):
        scores[0, EOS] = -math.inf
    if params.get("temperature") != 0:
        scores /= params.get("temperature", 1)
        for key, warper_type in TRUNCATION_WARPERS.items():
            if key in params:
                scores = warper_type(params[key])(history, scores)
    return scores[0].log_softmax(0)


def compute_sequence_probabilities(logits_table, last_token_id, params, output_ids=()):
    """Return the probability of each complete output that starts with `output_ids`.

    `logits_table[token_id]` holds the logits that follow `token_id`.
    """
    if len(output_ids) == params["max_new_tokens"] or last_token_id == EOS:
        return {output_ids: 1.0}
    logprobs = compute_expected_logprobs(logits_table[last_token_id], output_ids, params)
    token_probabilities = logprobs.double().exp()
    sequence_probabilities = {}
    for token_id in (token_probabilities > 1e-12).nonzero()[:, 0].tolist():
        continuations = compute_sequence_probabilities(
            logits_table, token_id, params, (*output_ids, token_id)
        )
        for sequence, probability in continuations.items():
            sequence_probabilities[sequence] = float(token_probabilities[token_id]) * probability
    return sequence_probabilities


def assert_frequencies_match(outcomes, weights):
    """Run a chi-square test of `outcomes` against the distribution proportional to `weights`."""
    counts = Counter(outcomes)
    assert counts.keys() <= weights.keys()
    observed = np.array([counts[outcome] for outcome in weights], float)
    expected = np.array(list(weights.values()), float)
    expected = expected * len(outcomes) / expected.sum()
    is_rare = expected < MIN_EXPECTED_COUNT
    if is_rare.any():
        observed = np.append(observed[~is_rare], observed[is_rare].sum())
        expected = np.append(expected[~is_rare], expected[is_rare].sum())
    assert len(expected) > 5
    assert chisquare(observed, expected).pvalue > 0.001


def assert_sequences_match_distribution(engine, sample_count, params):
    """Check the frequencies and logprobs of whole outputs over `LIKELY_TOKENS`.

    Replaces the engine's weights, and returns the batch.
    """
    generator = torch.Generator().manual_seed(0)
    random_logits = torch.randn(VOCAB_SIZE, len(LIKELY_TOKENS), generator=generator)
    logits_table = torch.full((VOCAB_SIZE, VOCAB_SIZE), -100.0)
    logits_table[:, LIKELY_TOKENS] = 0.7 * random_logits
    set_logits(engine, logits_table)
    prompt_token_id = 9
    batch = engine.rollout([prompt_token_id], n=sample_count, **params)
    sequences = [tuple(response) for response in get_responses(batch)]
    probabilities = compute_sequence_probabilities(logits_table, prompt_token_id, params)
    assert_frequencies_match(sequences, probabilities)
    expected_logprobs = [math.log(probabilities[sequence]) for sequence in sequences]
    assert_close(batch.logprobs.sum(1), expected_logprobs)
    return batch
