"""Logprobs, entropies, sampling masks and scoring, with and without speculative decoding."""

import pytest
import torch
from torch.distributions import Categorical

from tests.utils.assertions import (
    assert_close,
    compute_next_logits,
    get_responses,
    get_samples,
    remove_padding,
)
from tests.utils.draft_models import (
    DRAFT_NOISE_SCALES,
    TREE_OPTIONS,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.models import VOCAB_LIMIT, make_random_prompts

BIASED_TOKEN_ID = 7


@pytest.mark.parametrize("has_drafts", [False, True])
def test_entropies_and_sampling_masks_follow_logprob_kind(
    make_engine, device, tmp_path, has_drafts
):
    model = make_predictable_model()
    options = {}
    if has_drafts:
        draft_path = write_draft_checkpoint(tmp_path, model, DRAFT_NOISE_SCALES["good"])
        options = TREE_OPTIONS | make_draft_options(draft_path)
    engine = make_engine(device=device, **options)
    engine.update_weights_from_tensor(model)

    cases = [("sampled", 0), ("temperature", 0), ("temperature", 2), ("raw", 0), ("raw", 2)]
    for kind, bias in cases:
        batch = engine.rollout(
            make_random_prompts(5, 20),
            temperature=0.7,
            top_k=5,
            logit_bias={BIASED_TOKEN_ID: bias} if bias else {},
            max_new_tokens=14,
            ignore_eos=True,
            logprobs=kind,
            return_entropy=True,
            return_kept_set=kind == "sampled",
        )
        assert (batch.report.accepted_drafts > 0) == has_drafts
        for index, (prompt, response, logprobs) in enumerate(get_samples(batch)):
            logits = compute_next_logits(model, prompt, response, VOCAB_LIMIT)
            if kind != "raw":
                logits[:, BIASED_TOKEN_ID] += bias
                logits /= 0.7
            if kind == "sampled":
                top_logits, top_ids = logits.topk(5)
                masks = [mask.tolist() for mask in batch.kept_sets[index]]
                assert masks == top_ids.sort().values.tolist()
                logits[logits < top_logits[:, -1:]] = -torch.inf
            assert_close(logprobs, logits.log_softmax(1)[range(14), response])
            assert_close(batch.entropies[index], Categorical(logits=logits).entropy())


def test_generate_returns_same_logprobs_entropies_and_masks_as_rollout(engine):
    params = {"top_p": 0.8, "max_new_tokens": 6, "sampling_seed": 2}
    batch = engine.rollout([1], params, return_entropy=True, return_kept_set=True)
    result = engine.generate(
        input_ids=[1],
        sampling_params=params,
        logprobs="sampled",
        return_logprob=True,
        return_entropy=True,
        return_sampling_mask=True,
    )
    meta_info = result["meta_info"]
    logprobs = [logprob for logprob, _, _ in meta_info["output_token_logprobs"]]
    assert_close(logprobs, batch.logprobs[0])
    assert_close(meta_info["output_token_entropies"], batch.entropies[0])
    expected_masks = [mask.tolist() for mask in batch.kept_sets[0]]
    assert meta_info["output_token_sampling_mask"] == expected_masks


def test_score_reproduces_sampled_logprobs_and_entropies(make_engine, device):
    engine = make_engine(device=device, chunked_prefill_size=32)
    prompts = make_random_prompts(1, 50, 50)
    params = [{"max_new_tokens": count} for count in (40, 0, 7)]
    batch = engine.rollout(prompts, params, temperature=0.6, return_entropy=True)
    scored = engine.score(prompts, get_responses(batch), temperature=0.6, return_entropy=True)
    assert get_responses(scored) == get_responses(batch)
    assert remove_padding(scored.prompt_ids, scored.prompt_mask) == prompts
    assert_close(scored.logprobs, batch.logprobs)
    assert_close(scored.entropies, batch.entropies)
    assert scored.report.generated_tokens == 0


def test_score_rejects_invalid_responses(device_engine):
    cases = [
        ("text", "token ids"),
        ([[1], [2]], "2 entries for 1"),
        ([127], "outside the vocabulary"),
    ]
    for responses, expected_message in cases:
        with pytest.raises(ValueError, match=expected_message):
            device_engine.score("a", responses)


@pytest.mark.parametrize("kind", ["sampled", "temperature", "policy", "raw"])
def test_sampling_logprobs_are_the_sampled_kind_under_every_kind(engine, kind):
    params = {
        "top_k": 5,
        "temperature": 0.7,
        "presence_penalty": 1.0,
        "max_new_tokens": 6,
        "sampling_seed": 2,
    }
    batch = engine.rollout([1], params)
    result = engine.generate(None, params, [1], logprobs=kind, return_sampling_mask=True)
    meta_info = result["meta_info"]
    assert_close(meta_info["output_token_sampling_logprobs"], batch.logprobs[0])
    assert meta_info["output_token_sampling_mask_length"] == len(result["output_ids"])
