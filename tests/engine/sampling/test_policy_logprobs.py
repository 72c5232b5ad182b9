"""`logprobs="policy"`: the model's logits after the temperature, as a trainer computes them."""

import pytest
import torch

from tests.utils.models import VOCAB_LIMIT, make_random_prompts
from tests.utils.stepping import get_core

TEMPERATURE = 1.3


@pytest.mark.parametrize(
    "sampling_params",
    [
        {},
        {"top_p": 0.8, "top_k": 20, "min_p": 0.05},
        {"min_new_tokens": 1},
        {"min_new_tokens": 9, "top_p": 0.8},
        {"logit_bias": {5: 4.0}, "presence_penalty": 1.0},
    ],
    ids=str,
)
def test_policy_logprobs_ignore_all_sampling_params_but_the_temperature(
    device_engine, policy, sampling_params
):
    [prompt] = make_random_prompts(7)
    batch = device_engine.rollout(
        [prompt],
        sampling_params,
        n=4,
        max_new_tokens=24,
        temperature=TEMPERATURE,
        stop_token_ids=list(range(10, 20)),  # so that min_new_tokens excludes likely tokens
        logprobs="policy",
        return_entropy=True,
    )
    input_ids = torch.cat([batch.prompt_ids, batch.response_ids], dim=1)
    logits = policy(input_ids).logits[:, len(prompt) - 1 : -1, :VOCAB_LIMIT]
    distribution = torch.distributions.Categorical(logits=logits / TEMPERATURE)
    mask = batch.response_mask
    expected_logprobs = distribution.log_prob(batch.response_ids)
    torch.testing.assert_close(batch.logprobs[mask], expected_logprobs[mask], atol=1e-3, rtol=0)
    expected_entropies = distribution.entropy()
    torch.testing.assert_close(batch.entropies[mask], expected_entropies[mask], atol=1e-3, rtol=0)


def test_decoding_needs_logprob_details_only_below_min_new_tokens(engine, monkeypatch):
    model_runner = get_core(engine).model_runner
    original_execute = model_runner.execute_batch
    batches = []

    def record_and_execute(batch):
        batches.append(batch)
        return original_execute(batch)

    monkeypatch.setattr(model_runner, "execute_batch", record_and_execute)
    engine.rollout(
        [[1, 2, 3]], max_new_tokens=20, min_new_tokens=2, ignore_eos=True, logprobs="policy"
    )
    _prefill_batch, *decode_batches = batches
    has_details = [bool(batch.detail_indices) for batch in decode_batches]
    assert has_details[:2] == [True, True]
    assert has_details[2:]
    assert not any(has_details[2:])
