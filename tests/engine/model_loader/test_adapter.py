"""A LoRA adapter in the directory of its base weights is applied, as transformers applies it."""

import pytest
from transformers import AutoModelForCausalLM

from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import assert_matches
from tests.utils.models import (
    edit_json,
    make_tiny_model,
    make_tiny_moe_model,
    save_checkpoint,
)


def save_base_and_adapter(base, peft_model, directory, **save_options):
    save_checkpoint(base, directory)
    peft_model.save_pretrained(directory, **save_options)
    return directory


def test_adapter_beside_base_weights_matches_transformers(make_engine, policy, tmp_path):
    peft_model, _, _ = make_lora_adapter(policy, 1, ["q_proj", "down_proj", "lm_head"])
    save_base_and_adapter(policy, peft_model, tmp_path, save_embedding_layers=True)
    engine = make_engine(tmp_path)
    assert_matches(engine, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_matches(engine, peft_model)


def test_adapter_in_a_pytorch_file_is_merged(make_engine, policy, tmp_path):
    peft_model, _, _ = make_lora_adapter(policy, 1, ["q_proj"])
    save_base_and_adapter(policy, peft_model, tmp_path, safe_serialization=False)
    assert_matches(make_engine(tmp_path), peft_model)


def test_adapter_with_modules_to_save_replaces_those_weights(make_engine, policy, tmp_path):
    peft_model, _, _ = make_lora_adapter(policy, 1, ["v_proj"], modules_to_save=["lm_head"])
    for name, weight in peft_model.named_parameters():
        if "modules_to_save" in name:
            weight.neg_()
    assert_matches(make_engine(save_base_and_adapter(policy, peft_model, tmp_path)), peft_model)


def test_adapter_on_packed_experts_is_merged(make_engine, tmp_path):
    base = make_tiny_moe_model(mlp_only_layers=[])
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    peft_model, _, merged_model = make_lora_adapter(base, 1, ["q_proj"], parameters)
    assert_matches(make_engine(save_base_and_adapter(base, peft_model, tmp_path)), merged_model)


def test_update_from_disk_applies_the_adapter_on_every_rank(two_workers, other_policy, tmp_path):
    peft_model, _, merged_model = make_lora_adapter(other_policy, 1, ["k_proj", "o_proj"])
    two_workers.update_weights_from_disk(save_base_and_adapter(other_policy, peft_model, tmp_path))
    assert_matches(two_workers, merged_model)


def test_adapter_update_is_not_added_on_top_of_a_merged_adapter(make_engine, policy, tmp_path):
    peft_model, update_arguments, merged_model = make_lora_adapter(policy, 1, ["q_proj"])
    engine = make_engine(save_base_and_adapter(policy, peft_model, tmp_path))
    with pytest.raises((ValueError, RuntimeError), match="merged"):
        engine.update_weights_from_adapter(*update_arguments)
    assert_matches(engine, merged_model)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("targets", "lora_options"),
    [(["embed_tokens"], {}), (["q_proj"], {"modules_to_save": ["lm_head"]})],
    ids=["lora", "modules_to_save"],
)
def test_adapter_that_unties_the_embedding_is_rejected(
    make_engine, tmp_path, targets, lora_options
):
    base = make_tiny_model(tie_word_embeddings=True)
    peft_model, _, _ = make_lora_adapter(base, 1, targets, **lora_options)
    save_base_and_adapter(base, peft_model, tmp_path, save_embedding_layers=False)
    with pytest.raises(ValueError, match=r"adapter_config\.json.*(tie_word|ensure_weight_tying)"):
        make_engine(tmp_path)


def test_unsupported_or_incomplete_adapter_is_rejected(make_engine, policy, tmp_path):
    peft_model, _, _ = make_lora_adapter(policy, 1, ["q_proj"])
    save_base_and_adapter(policy, peft_model, tmp_path)
    edit_json(tmp_path / "adapter_config.json", use_dora=True)
    with pytest.raises(ValueError, match=r"adapter_config\.json.*use_dora"):
        make_engine(tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors"):
        make_engine(tmp_path)
