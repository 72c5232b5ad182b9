"""The n-gram bias lets even an untrained draft model copy earlier text."""

import torch

from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    assert_same_samples,
    compute_acceptance_length,
    generate_seeded,
)
from tests.utils.draft_training import release_and_reload
from tests.utils.models import make_random_prompts
from tests.utils.stepping import get_core

BIASED_OPTIONS = MANUAL_TRAINING_OPTIONS | CHAIN_OPTIONS | {"speculative_disable_ngram_bias": False}
GREEDY_PARAMS = {"temperature": 0, "max_new_tokens": 40}


def test_untrained_draft_model_copies_an_earlier_sample_of_the_same_prompt(make_engine, device):
    prompts = make_random_prompts(9)
    expected = generate_seeded(make_engine(device=device), prompts, **GREEDY_PARAMS)
    engine = make_engine(device=device, **BIASED_OPTIONS)
    first_results = generate_seeded(engine, prompts, **GREEDY_PARAMS)
    generate_seeded(engine, prompts, n=4, **GREEDY_PARAMS)  # raises the biases
    second_results = generate_seeded(engine, prompts, sampling_seed=99, **GREEDY_PARAMS)
    assert_same_samples(first_results, expected)
    assert_same_samples(second_results, expected)
    assert compute_acceptance_length(first_results) < 2
    assert compute_acceptance_length(second_results) > 2.5


def test_learned_biases_survive_a_release(make_engine, target_path, target_model):
    engine = make_engine(target_path, **BIASED_OPTIONS)
    generate_seeded(engine, make_random_prompts(9), n=4, max_new_tokens=40)
    biases = get_core(engine).model_runner.buffers.draft.ngram_state.biases
    expected_biases = biases.clone()
    assert len(expected_biases.unique()) > 1
    release_and_reload(engine, target_model)
    generate_seeded(engine, make_random_prompts(3), max_new_tokens=1)
    assert torch.equal(biases, expected_biases)
