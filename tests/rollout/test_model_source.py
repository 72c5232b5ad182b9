"""Engines that start from a model in memory, or from a revision of a Hub model."""

import copy
import gc
import tempfile
import weakref

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.utils.assertions import assert_matches
from tests.utils.models import (
    EOS,
    NORM,
    VOCAB_LIMIT,
    force_token_sequence,
    make_tiny_model,
    make_tiny_moe_model,
    make_tiny_tokenizer,
    save_checkpoint,
)

REPOSITORY_ID = "test/tiny"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["local", "workers"])
def test_model_in_memory_is_version_zero(make_engine, policy, other_policy, placement):
    tokenizer = make_tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    engine = make_engine(
        other_policy, tokenizer=tokenizer, placement=placement, weight_bucket_bytes=100_000
    )
    assert engine.weight_version == "0"
    assert engine.vocab_limit == VOCAB_LIMIT
    assert engine.tokenizer.decode(engine.tokenize([{"role": "user", "content": "a"}])) == "a!"
    assert_matches(engine, other_policy)
    with engine.awake(policy):
        assert assert_matches(engine, policy).weight_version == "1"


def test_loaded_model_supplies_its_tokenizer_and_current_settings(make_engine, checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    model.get_parameter(NORM).mul_(2)
    model.generation_config.eos_token_id = 3
    engine = make_engine(model, weight_version="start")
    assert assert_matches(engine, model).weight_version == "start"
    assert engine.get_model_info()["model_path"] == str(checkpoint)
    for stop_token_id in (3, EOS):
        force_token_sequence(engine, [1, stop_token_id, 4])
        assert engine.rollout([1]).response_ids.tolist() == [[stop_token_id]]


def test_lora_adapter_is_merged(make_engine, policy):
    lora_config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(policy), lora_config)
    assert_matches(make_engine(model), model)


def test_engine_keeps_neither_the_model_nor_files(make_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = make_tiny_moe_model(tie_word_embeddings=True)
    engine = make_engine(model)
    assert engine.tokenizer is None
    assert_matches(engine, model)
    model_reference = weakref.ref(model)
    del model
    gc.collect()
    assert model_reference() is None
    assert not list(tmp_path.glob("rollout-*"))


def test_unusable_model_is_rejected(make_engine, policy, tmp_path):
    with pytest.raises(ValueError, match="transformers model, not Linear"):
        make_engine(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="meta device"):
        make_engine(make_tiny_model().to("meta"))
    with pytest.raises(ValueError, match="LlamaModel has no LM head"):
        make_engine(policy.model)
    model = make_tiny_model()
    model.config.name_or_path = tmp_path / "deleted"
    with pytest.raises(ValueError, match="pass tokenizer or tokenizer_path"):
        make_engine(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "v1"}, "do not apply to a model in memory"),
        ({"load_format": "dummy"}, "do not apply to a model in memory"),
        ({"tokenizer": object()}, "tokenizer must be a transformers tokenizer"),
        ({"tokenizer": make_tiny_tokenizer(), "tokenizer_path": "x"}, "either tokenizer or"),
    ],
)
def test_conflicting_option_is_rejected(make_engine, policy, options, message):
    with pytest.raises(ValueError, match=message):
        make_engine(policy, **options)


def test_engine_without_weights_generates_after_its_first_update(make_engine, other_policy):
    engine = make_engine(load_format="none")
    with pytest.raises(RuntimeError, match="weights are missing"):
        engine.rollout([1])
    engine.update_weights_from_tensor(other_policy)
    assert_matches(engine, other_policy)


@pytest.fixture
def hub_models(tmp_path, monkeypatch):
    """An offline Hub cache with two revisions, which differ in config, tokenizer and weights."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--test--tiny"
    (repository / "refs").mkdir(parents=True)
    models = {"main": make_tiny_model(), "v1": make_tiny_model(seed=1, num_hidden_layers=1)}
    for revision, commit in COMMITS.items():
        (repository / "refs" / revision).write_text(commit)
        tokenizer = make_tiny_tokenizer()
        tokenizer.chat_template = revision
        directory = repository / "snapshots" / commit
        save_checkpoint(models[revision], directory, tokenizer, max_shard_size="300KB")
    return models


@pytest.mark.parametrize(
    ("options", "expected_revision"),
    [
        ({}, "main"),
        ({"revision": "v1"}, "v1"),
        ({"revision": COMMITS["v1"], "tokenizer_path": REPOSITORY_ID}, "v1"),
    ],
)
def test_revision_selects_config_tokenizer_and_weights(
    make_engine, hub_models, options, expected_revision
):
    engine = make_engine(REPOSITORY_ID, **options)
    assert engine.tokenizer.chat_template == expected_revision
    assert_matches(engine, hub_models[expected_revision])
    assert engine.get_server_info()["revision"] == (COMMITS["v1"] if options else None)


def test_revision_that_cannot_apply_is_rejected(make_engine, hub_models):
    with pytest.raises(ValueError, match="test/tiny@v2"):
        make_engine(REPOSITORY_ID, revision="v2")
    with pytest.raises(ValueError, match="revision='v1' needs a Hub model"):
        make_engine(revision="v1")
