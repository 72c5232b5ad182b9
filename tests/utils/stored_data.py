"""Rebuilds the models and replays the calls with which the files in `tests/data` were recorded."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Engine

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
BASE_CONFIG = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 5,
}
BASE_OPTIONS = {"device": "cpu", "dtype": "float32", "max_total_tokens": 2048, "random_seed": 7}


def save_recorded_model(directory, model_type="llama", **config):
    """The weights come from NumPy's `RandomState`, whose stream is the same in every release."""
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **BASE_CONFIG | config)
    )
    generator = np.random.RandomState(0)
    for name, weight in sorted(model.requires_grad_(False).named_parameters()):
        mean = 1.0 if "norm" in name else 0.0
        deviation = 0.25 if weight.ndim == 1 else weight.shape[-1] ** -0.5
        if name in ("lm_head.weight", "model.embed_tokens.weight"):
            deviation = 0.5
        weight.copy_(torch.from_numpy(generator.normal(mean, deviation, weight.shape)))
    model.save_pretrained(directory)
    return directory


def make_recorded_prompts():
    """The last two prompts share a prefix of several pages."""
    generator = np.random.RandomState(1)
    prompts = [generator.randint(6, 96, length).tolist() for length in (1, 17, 100)]
    return [*prompts, prompts[-1][:90] + prompts[1][:4]]


def describe_batch(batch):
    """The unpadded token ids and logprobs of each sample."""
    rows = list(zip(batch.response_ids, batch.logprobs, batch.response_mask, strict=True))
    return {
        "token_ids": [token_ids[mask].tolist() for token_ids, _, mask in rows],
        "logprobs": [logprobs[mask].tolist() for _, logprobs, mask in rows],
        "finish_reasons": batch.finish_reasons,
        "accepted_drafts": batch.report.accepted_drafts,
    }


def run_recorded_case(case, directory):
    save_recorded_model(directory, **case["model"])
    options = BASE_OPTIONS | case["options"]
    if "speculative_draft_model_path" in options:
        draft_directory = DATA_DIRECTORY / options["speculative_draft_model_path"]
        options["speculative_draft_model_path"] = draft_directory
    with Engine(directory, **options) as engine:
        arguments = {"n": 2, "max_new_tokens": 16} | case["arguments"]
        return describe_batch(engine.rollout(make_recorded_prompts(), **arguments))
