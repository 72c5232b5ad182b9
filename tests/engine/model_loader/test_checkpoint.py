"""Weight file formats, shard indexes, and errors for damaged or ambiguous checkpoints."""

import json
from pathlib import PurePosixPath

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.utils.assertions import assert_matches, get_responses
from tests.utils.models import LM_HEAD, NORM, edit_json, make_tiny_model, save_checkpoint

INDEX_FILE_NAME = "model.safetensors.index.json"
DOWN_PROJ = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def sharded_checkpoint(policy, tmp_path):
    return save_checkpoint(policy, tmp_path / "sharded", max_shard_size="300KB")


def set_shard_in_index(directory, name, shard_name):
    index_path = directory / INDEX_FILE_NAME
    weight_map = json.loads(index_path.read_text())["weight_map"]
    edit_json(index_path, weight_map=weight_map | {name: shard_name})


def test_sharded_safetensors_load(make_engine, policy, sharded_checkpoint):
    assert len(list(sharded_checkpoint.glob("*.safetensors"))) > 2
    assert_matches(make_engine(sharded_checkpoint), policy)


def test_missing_shard_error_names_the_file(make_engine, sharded_checkpoint):
    shard_path = sorted(sharded_checkpoint.glob("*.safetensors"))[1]
    shard_path.unlink()
    with pytest.raises(ValueError, match=shard_path.name):
        make_engine(sharded_checkpoint)


@pytest.mark.parametrize("shard_name", ["a-first.safetensors", "z-last.safetensors"])
def test_index_decides_between_two_copies_of_a_tensor(make_engine, sharded_checkpoint, shard_name):
    edited_model = make_tiny_model()
    edited_weight = edited_model.state_dict()[DOWN_PROJ].neg_()
    save_file({DOWN_PROJ: edited_weight}, sharded_checkpoint / shard_name)
    set_shard_in_index(sharded_checkpoint, DOWN_PROJ, shard_name)
    assert_matches(make_engine(sharded_checkpoint), edited_model)


def test_tensor_absent_from_its_indexed_shard_is_rejected(make_engine, sharded_checkpoint):
    save_file({}, sharded_checkpoint / "empty.safetensors")
    set_shard_in_index(sharded_checkpoint, DOWN_PROJ, "empty.safetensors")
    with pytest.raises(ValueError, match=rf"{DOWN_PROJ}.*empty\.safetensors"):
        make_engine(sharded_checkpoint)


def test_unindexed_tensor_in_two_shards_is_rejected(make_engine, checkpoint_copy, policy):
    weights = policy.state_dict()
    save_file(
        {name: weights[name] for name in (NORM, DOWN_PROJ)}, checkpoint_copy / "b.safetensors"
    )
    weight_map = {LM_HEAD: "model.safetensors", NORM: "b.safetensors"}
    (checkpoint_copy / INDEX_FILE_NAME).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=rf"{DOWN_PROJ} is in both.*b\.safetensors"):
        make_engine(checkpoint_copy)


def test_unsharded_file_beside_shards_is_rejected(make_engine, sharded_checkpoint, other_policy):
    save_file(other_policy.state_dict(), sharded_checkpoint / "model.safetensors")
    with pytest.raises(ValueError, match=rf"both model\.safetensors and.*{INDEX_FILE_NAME}"):
        make_engine(sharded_checkpoint)


def test_unsharded_file_beside_an_index_without_shards_loads(
    make_engine, sharded_checkpoint, other_policy
):
    for shard_path in sharded_checkpoint.glob("*.safetensors"):
        shard_path.unlink()
    save_file(other_policy.state_dict(), sharded_checkpoint / "model.safetensors")
    assert_matches(make_engine(sharded_checkpoint), other_policy)


def test_index_that_lists_the_unsharded_file_loads(make_engine, checkpoint_copy, policy):
    weight_map = dict.fromkeys(policy.state_dict(), "model.safetensors")
    (checkpoint_copy / INDEX_FILE_NAME).write_text(json.dumps({"weight_map": weight_map}))
    assert_matches(make_engine(checkpoint_copy), policy)


@pytest.mark.parametrize("file_name", ["new.safetensors", "new.safetensors.index.json"])
def test_transformers_weights_selects_the_weight_file(
    make_engine, checkpoint_copy, other_policy, file_name
):
    weights = other_policy.state_dict()
    save_file(weights, checkpoint_copy / "new.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "new.safetensors")}
    (checkpoint_copy / "new.safetensors.index.json").write_text(json.dumps(index))
    edit_json(checkpoint_copy / "config.json", transformers_weights=file_name)
    reference = AutoModelForCausalLM.from_pretrained(checkpoint_copy)
    assert torch.equal(reference.lm_head.weight, weights[LM_HEAD])
    assert_matches(make_engine(checkpoint_copy), reference)


@pytest.mark.parametrize(
    "file_name", ["absent.safetensors", "../copy/model.safetensors", "config.json", 7]
)
def test_invalid_transformers_weights_is_rejected(make_engine, checkpoint_copy, file_name):
    edit_json(checkpoint_copy / "config.json", transformers_weights=file_name)
    with pytest.raises(ValueError, match=r"config\.json.*transformers_weights"):
        make_engine(checkpoint_copy)


def test_pytorch_file_loads_if_requested_or_if_there_are_no_safetensors(
    make_engine, checkpoint_copy, policy, other_policy
):
    legacy_buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    torch.save(other_policy.state_dict() | legacy_buffer, checkpoint_copy / "pytorch_model.bin")
    assert_matches(make_engine(checkpoint_copy), policy)
    assert_matches(make_engine(checkpoint_copy, load_format="pt"), other_policy)
    (checkpoint_copy / "model.safetensors").unlink()
    assert_matches(make_engine(checkpoint_copy), other_policy)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({NORM: PurePosixPath("an object")}, r"pytorch_model\.bin"),
        ([torch.ones(1)], r"pytorch_model\.bin holds a list"),
        ({"state_dict": {NORM: torch.ones(1)}, "step": 3}, r"pytorch_model\.bin.*'state_dict'"),
    ],
    ids=["object", "list", "nested"],
)
def test_pytorch_file_that_is_not_a_flat_state_dict_is_rejected(
    make_engine, checkpoint_without_weights, content, message
):
    torch.save(content, checkpoint_without_weights / "pytorch_model.bin")
    with pytest.raises(ValueError, match=message):
        make_engine(checkpoint_without_weights)


def test_tied_checkpoint_that_stores_both_names_loads(make_engine, tmp_path):
    model = make_tiny_model(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_matches(make_engine(tmp_path), model)


def test_dummy_weights_are_reproducible_and_replaceable(
    make_engine, device, checkpoint_without_weights, policy
):
    engine = make_engine(checkpoint_without_weights, load_format="dummy", device=device)
    other_engine = make_engine(checkpoint_without_weights, load_format="dummy", device=device)
    assert engine.weight_checksums() == other_engine.weight_checksums()
    [response] = get_responses(engine.rollout([1], max_new_tokens=4, ignore_eos=True))
    assert len(response) == 4
    engine.update_weights_from_tensor(policy.state_dict())
    assert_matches(engine, policy)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks.*layers.2"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"intermediate_size": 64}, "mlp.*shape"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_rejected(make_engine, overrides, message):
    with pytest.raises(ValueError, match=message):
        make_engine(json_model_override_args=overrides)


def test_missing_weight_error_names_the_weight(make_engine, checkpoint_copy, policy):
    weights = policy.state_dict()
    del weights[LM_HEAD]
    save_file(weights, checkpoint_copy / "model.safetensors")
    with pytest.raises(ValueError, match=f"lacks.*{LM_HEAD}"):
        make_engine(checkpoint_copy)


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors"])
def test_missing_file_error_names_the_file(make_engine, checkpoint_copy, file_name):
    (checkpoint_copy / file_name).unlink()
    with pytest.raises(ValueError, match=f"has no {file_name}"):
        make_engine(checkpoint_copy)


@pytest.mark.parametrize(
    "file_name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
)
def test_truncated_file_error_names_the_file(make_engine, checkpoint_copy, file_name):
    path = checkpoint_copy / file_name
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=file_name.removesuffix(".json")):
        make_engine(checkpoint_copy)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [("config.json", "[]"), (INDEX_FILE_NAME, "{}"), ("pytorch_model.bin", "not a checkpoint")],
)
def test_malformed_file_error_names_the_file(
    make_engine, checkpoint_without_weights, file_name, content
):
    (checkpoint_without_weights / file_name).write_text(content)
    with pytest.raises(ValueError, match=file_name):
        make_engine(checkpoint_without_weights)


def test_nonexistent_path_error_names_the_option(make_engine, tmp_path):
    with pytest.raises(ValueError, match=r"model_path.*absent"):
        make_engine(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"tokenizer_path.*absent"):
        make_engine(tokenizer_path=tmp_path / "absent")
