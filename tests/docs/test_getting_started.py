"""Runs the training loop of getting-started.md, with a tiny model on the CPU."""

import random

import torch

from tests.utils.markdown import DOCS_DIRECTORY, read_python_blocks
from tests.utils.models import REAL_MODEL

LOGPROB_TOLERANCE = 1e-4


def test_training_loop_samples_from_the_trained_policy(
    checkpoint, policy, make_engine, monkeypatch
):
    (script,) = read_python_blocks(DOCS_DIRECTORY / "getting-started.md")
    assert REAL_MODEL in script
    monkeypatch.setattr("rollout.Engine", make_engine)
    monkeypatch.setattr(random, "randrange", random.Random(0).randrange)
    variables = {}

    exec(script.replace(REAL_MODEL, str(checkpoint)), variables)

    batch = variables["batch"]
    mask = batch.response_mask
    trainer_logprobs = variables["logprobs"].detach()
    torch.testing.assert_close(
        batch.logprobs[mask], trainer_logprobs[mask], atol=LOGPROB_TOLERANCE, rtol=0
    )
    assert variables["loss"].isfinite()
    # An engine that still had the initial weights would have failed the comparison above.
    initial_logprobs = variables["compute_logprobs"](policy, batch)
    assert (batch.logprobs - initial_logprobs)[mask].abs().max() > 100 * LOGPROB_TOLERANCE
