"""Compares an engine's results with those of a transformers model."""

import torch

from rollout import checksum
from tests.utils.models import make_random_prompts

GREEDY = {"temperature": 0, "ignore_eos": True}


def remove_padding(values, mask):
    return [row[row_mask].tolist() for row, row_mask in zip(values, mask, strict=True)]


def get_responses(batch):
    return remove_padding(batch.response_ids, batch.response_mask)


def get_samples(batch):
    """Return an iterator over the unpadded (prompt, response, logprobs) of each sample."""
    prompts = remove_padding(batch.prompt_ids, batch.prompt_mask)
    logprobs = remove_padding(batch.logprobs, batch.response_mask)
    return zip(prompts, get_responses(batch), logprobs, strict=True)


@torch.no_grad()
def compute_next_logits(model, prompt, response, vocab_limit):
    """Return the model's logits at each position where a response token is sampled."""
    token_ids = torch.tensor([prompt + response[:-1]])
    logits = model(token_ids, logits_to_keep=len(response), use_cache=False).logits
    return logits[0, :, :vocab_limit].float()


def compute_response_logprobs(model, prompt, response, vocab_limit):
    """Return the model's logprob of each response token at temperature 1."""
    logits = compute_next_logits(model, prompt, response, vocab_limit)
    return logits.log_softmax(1)[range(len(response)), response]


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        torch.as_tensor(actual, dtype=torch.float64),
        torch.as_tensor(expected, dtype=torch.float64),
        atol=tolerance,
        rtol=0,
    )


def assert_matches(engine, model, prompts=None, **sampling):
    """Run a rollout, check all logprobs and greedy tokens against `model`, and return the batch.

    Sampling is greedy unless `sampling` sets a temperature.
    """
    sampling = GREEDY | {"max_new_tokens": 8} | sampling
    batch = engine.rollout(prompts or make_random_prompts(5, 40), **sampling)
    for prompt, response, logprobs in get_samples(batch):
        assert len(response) == min(sampling["max_new_tokens"], engine.context_length - len(prompt))
        logits = compute_next_logits(model, prompt, response, engine.vocab_limit)
        if sampling["temperature"] == 0:
            assert response == logits.argmax(1).tolist()
        expected = (logits / (sampling["temperature"] or 1)).log_softmax(1)
        assert_close(logprobs, expected[range(len(response)), response])
    return batch


def assert_has_weights(engine, model):
    expected = {name: checksum(weight, engine.dtype) for name, weight in model.state_dict().items()}
    assert engine.weight_checksums() == expected
