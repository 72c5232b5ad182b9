"""The distribution that tokens are sampled from, and the logprobs that describe it."""

import itertools
import math

import numpy as np
import pytest
import torch

from rollout.kernels.reference import sampling as reference_sampling
from tests.utils.assertions import (
    GREEDY,
    assert_close,
    assert_matches,
    compute_next_logits,
    get_responses,
    get_samples,
)
from tests.utils.distributions import (
    TRUNCATION_WARPERS,
    assert_frequencies_match,
    assert_sequences_match_distribution,
    compute_expected_logprobs,
)
from tests.utils.models import (
    EMBEDDING,
    EOS,
    LM_HEAD,
    VOCAB_LIMIT,
    VOCAB_SIZE,
    edit_json,
    make_random_prompts,
    make_sparse_logits,
    make_tiny_tokenizer,
    save_checkpoint,
    set_logits,
)

MIXED_SAMPLING_PARAMS = [
    {},
    {"temperature": 0},
    {"temperature": 0.3},
    {"temperature": 2},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 1000},
    {"top_p": 0.6},
    {"top_p": 1e-9},
    {"min_p": 0.2},
    {"min_p": 1.0},
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.5},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.4},
    {"logit_bias": {3: 4.0, "8": 2.5, 50: -math.inf}},
    {"min_new_tokens": 10, "logit_bias": {EOS: 8}},
    {"temperature": 0, "top_k": 2, "repetition_penalty": 2.0, "frequency_penalty": 1.0},
    {"temperature": 1.4, "top_k": 20, "top_p": 0.8},
    {
        "temperature": 0.8,
        "top_p": 0.95,
        "min_p": 0.05,
        "repetition_penalty": 1.3,
        "presence_penalty": -1.0,
    },
    {"top_k": 4, "repetition_penalty": 1.5, "frequency_penalty": 0.2, "logit_bias": {3: 6.0}},
]


@pytest.mark.parametrize(
    "params",
    [
        {},
        {
            "temperature": 0.7,
            "top_p": 0.9,
            "logit_bias": {1: -math.inf, 2: 0.5},
            "sampling_seed": 5,
        },
        {
            "temperature": 1.5,
            "top_k": 4,
            "min_p": 0.3,
            "frequency_penalty": 0.8,
            "min_new_tokens": 2,
        },
    ],
    ids=["default", "top-p", "penalized"],
)
@pytest.mark.slow
def test_sequence_frequencies_match_exact_distribution(device_engine, params):
    assert_sequences_match_distribution(device_engine, 4000, params | {"max_new_tokens": 3})


def test_consecutive_tokens_have_independent_noise(device_engine):
    set_logits(device_engine, make_sparse_logits(dict.fromkeys(range(4), 0)))
    batch = device_engine.rollout([9], n=16, max_new_tokens=200)
    token_pairs = [tuple(pair) for pair in batch.response_ids.reshape(-1, 2).tolist()]
    uniform_weights = dict.fromkeys(itertools.product(range(4), repeat=2), 1)
    assert_frequencies_match(token_pairs, uniform_weights)


@pytest.mark.parametrize("returns_masks", [False, True], ids=["logprobs", "sampling-masks"])
def test_mixed_batch_matches_transformers_for_every_param(device_engine, policy, returns_masks):
    batch = device_engine.rollout(
        make_random_prompts(19) * len(MIXED_SAMPLING_PARAMS),
        MIXED_SAMPLING_PARAMS,
        max_new_tokens=20,
        return_kept_set=returns_masks,
    )
    samples = list(get_samples(batch))
    assert len(samples) == len(MIXED_SAMPLING_PARAMS)
    for index, params in enumerate(MIXED_SAMPLING_PARAMS):
        prompt, response, logprobs = samples[index]
        logits = compute_next_logits(policy, prompt, response, VOCAB_LIMIT)
        expected = torch.stack(
            [
                compute_expected_logprobs(position_logits, response[:position], params)
                for position, position_logits in enumerate(logits)
            ]
        )
        expected_logprobs = expected[range(len(response)), response].tolist()
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-4), params
        is_greedy = params.get("temperature") == 0
        if is_greedy:
            assert response == expected.argmax(1).tolist()
        if not returns_masks:
            continue
        if is_greedy or params.keys().isdisjoint(TRUNCATION_WARPERS):
            assert batch.kept_sets[index] is None
        else:
            expected_masks = [row.isfinite().nonzero()[:, 0].tolist() for row in expected]
            assert [mask.tolist() for mask in batch.kept_sets[index]] == expected_masks, params


def test_each_logprob_kind_matches_hand_computed_value(device_engine):
    set_logits(device_engine, make_sparse_logits({0: 2, 1: 1, 2: 0, 3: -1}))
    params = {"temperature": 0.5, "top_p": 0.9, "max_new_tokens": 1, "n": 16}
    for kind, expected in [("sampled", -0.1269), ("temperature", -0.1451), ("raw", -0.4402)]:
        batch = device_engine.rollout([9], logprobs=kind, return_kept_set=True, **params)
        top_logprob = batch.logprobs[batch.response_ids == 0][0].item()
        assert top_logprob == pytest.approx(expected, abs=1e-4)
        assert [mask.tolist() for [mask] in batch.kept_sets] == [[0, 1]] * 16

    results = device_engine.generate(input_ids=[9], sampling_params=params, return_logprob=True)
    logprob_by_token_id = {
        token_id: logprob
        for result in results
        for logprob, token_id, _ in result["meta_info"]["output_token_logprobs"]
    }
    assert logprob_by_token_id[0] == pytest.approx(-0.1451, abs=1e-4)


def test_raw_logprobs_ignore_bias_and_penalties(engine, policy):
    batch = engine.rollout(
        [1, 2],
        logprobs="raw",
        temperature=0.5,
        logit_bias={4: 5},
        repetition_penalty=1.5,
        max_new_tokens=10,
    )
    [(prompt, response, logprobs)] = get_samples(batch)
    expected = compute_next_logits(policy, prompt, response, VOCAB_LIMIT).log_softmax(1)
    assert_close(logprobs, expected[range(len(response)), response])


def test_checkpoint_generation_config_does_not_affect_sampling(make_engine, policy, tmp_path):
    save_checkpoint(policy, tmp_path)
    edit_json(
        tmp_path / "generation_config.json",
        do_sample=True,
        repetition_penalty=1.9,
        temperature=0.2,
        top_k=2,
        top_p=0.5,
    )
    assert_matches(make_engine(tmp_path), policy, temperature=None, max_new_tokens=30)


def test_bf16_model_computes_fp32_logits(make_engine, device):
    engine = make_engine(device=device, dtype="bfloat16")
    set_logits(engine, torch.zeros(VOCAB_SIZE))
    logit_gap = 0.03125  # In bf16, 20 + logit_gap rounds to 20.
    lm_head = torch.zeros(engine.weight_shapes[LM_HEAD])
    lm_head[:2, :2] = torch.tensor([[20, 0], [20, logit_gap]])
    engine.update_weights_from_tensor({EMBEDDING: torch.ones_like(lm_head), LM_HEAD: lm_head})
    result = engine.generate(
        input_ids=[9],
        sampling_params=GREEDY | {"max_new_tokens": 1},
        return_logprob=True,
        token_ids_logprob=[0, 1],
    )
    meta_info = result["meta_info"]
    [[(first_logprob, _, _), (second_logprob, _, _)]] = meta_info["output_token_ids_logprobs"]
    assert result["output_ids"] == [1]
    assert second_logprob - first_logprob == pytest.approx(logit_gap, abs=1e-5)
    assert meta_info["output_token_logprobs"][0][0] == pytest.approx(second_logprob, abs=1e-5)


@pytest.mark.parametrize("skip_tokenizer_init", [False, True])
def test_ids_outside_tokenizer_are_never_sampled(make_engine, device, skip_tokenizer_init):
    engine = make_engine(device=device, skip_tokenizer_init=skip_tokenizer_init)
    logits = torch.zeros(VOCAB_SIZE)
    logits[[VOCAB_LIMIT, 120]] = 10
    set_logits(engine, logits)
    batch = engine.rollout([9], n=64, max_new_tokens=40, ignore_eos=True)
    assert engine.vocab_limit == VOCAB_LIMIT
    assert batch.response_ids.unique().tolist() == list(range(VOCAB_LIMIT))
    assert_close(batch.logprobs, torch.full((64, 40), -math.log(VOCAB_LIMIT)))
    greedy_batch = engine.rollout(batch.response_ids[0], max_new_tokens=1, **GREEDY)
    assert get_responses(greedy_batch)[0][0] < VOCAB_LIMIT


def test_tokenizer_path_determines_vocab_limit(make_engine, policy, tmp_path):
    tokenizer_directory = tmp_path / "tokenizer"
    make_tiny_tokenizer().save_pretrained(tokenizer_directory)
    model_directory = save_checkpoint(policy, tmp_path / "model")
    assert make_engine(model_directory).vocab_limit == VOCAB_SIZE
    engine = make_engine(model_directory, tokenizer_path=tokenizer_directory)
    assert engine.vocab_limit == VOCAB_LIMIT


@pytest.mark.parametrize(
    "bits", [(0, 0xFFFFFFFF), (0xFFFFFFFF, 0), (0, 0), (0xFFFFFFFF, 0xFFFFFFFF)]
)
def test_extreme_random_bits_never_select_masked_token(engine, monkeypatch, bits):
    def generate_fixed_bits(seed, prefix_hash, count):
        return np.resize(np.array(bits, np.uint32), count)

    monkeypatch.setattr(reference_sampling, "generate_random_bits", generate_fixed_bits)
    set_logits(engine, make_sparse_logits({0: 9, 1: 0.9, 2: 0.9, 3: 1, 5: 1.1}))
    batch = engine.rollout([9], top_k=2, logit_bias={0: -math.inf}, max_new_tokens=2)
    assert get_responses(batch) == [[5, 5]]
    assert batch.logprobs.isfinite().all()


def test_request_with_all_ids_masked_fails_without_affecting_others(device_engine):
    params = [
        {"logit_bias": dict.fromkeys(range(VOCAB_LIMIT), -math.inf)},
        GREEDY | {"max_new_tokens": 2},
    ]
    results = device_engine.generate(input_ids=[[9], [9]], sampling_params=params)
    finish_reasons = [result["meta_info"]["finish_reason"]["type"] for result in results]
    assert finish_reasons == ["abort", "length"]
