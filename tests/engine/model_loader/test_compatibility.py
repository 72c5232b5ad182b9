"""A policy or checkpoint that does not fit the running model is rejected before any write."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.compatibility import check_config_matches
from rollout.engine.model_loader.model_info import read_model_info
from tests.utils.assertions import assert_matches
from tests.utils.models import (
    CONFIG,
    LM_HEAD,
    MOE_CONFIGS,
    NORM,
    edit_json,
    make_tiny_model,
    save_checkpoint,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
SLIDING_LAST_LAYER = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


def make_config(model_type, **values):
    return AutoConfig.for_model(model_type, **CONFIG | MOE_CONFIGS.get(model_type, {}) | values)


def make_model_info(hf_config, directory, **overrides):
    hf_config.save_pretrained(directory)
    config = EngineConfig(model_path=str(directory), json_model_override_args=overrides)
    return read_model_info(config)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"rope_theta": 500.0}, r"rope_theta=500\.0.*rope_theta=10000\.0"),
        ("llama", {"rope_parameters": YARN | {"rope_theta": 1e4}}, "rope_scaling=.*yarn.*default"),
        ("llama", {"num_hidden_layers": 1}, "num_hidden_layers=1.*num_hidden_layers=2"),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings=True.*=False"),
        ("llama", {"rms_norm_eps": 0.1}, r"rms_norm_eps=0\.1.*=1e-06"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'.*'silu'"),
        ("llama", {"attention_bias": True}, "attention_bias=.*True.*attention_bias=.*False"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True.*=False"),
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 4}, "attention_heads=8.*=4"),
        ("qwen2", SLIDING_LAST_LAYER, "layer 1 .*sliding_window=8.*=None"),
        ("mistral", {"sliding_window": 8}, "sliding_window=8.*=None"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "layer 1 .*no_rope_layers=0.*=1"),
        ("qwen3_moe", {"num_experts_per_tok": 2}, "num_experts_per_tok=2.*=3"),
        ("qwen3_moe", {"norm_topk_prob": True}, "norm_topk_prob=True.*=False"),
        ("qwen3_moe", {"mlp_only_layers": []}, "layer 1 .*num_experts=6.*=0"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok=1.*=2"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_config_that_changes_the_logits_is_rejected(tmp_path, model_type, changes, message):
    model_info = make_model_info(make_config(model_type), tmp_path)
    check_config_matches(model_info, make_config(model_type), "policy")
    changed_config = make_config(model_type, **changes)
    for config_values in (changed_config, changed_config.to_diff_dict()):
        with pytest.raises(ValueError, match=message):
            check_config_matches(model_info, config_values, "policy")


@pytest.mark.parametrize(
    "changes",
    [
        {"max_position_embeddings": 4096},
        {"dtype": "bfloat16", "use_cache": False, "attention_dropout": 0.1, "pad_token_id": 3},
        {"architectures": ["AutoModelForCausalLMWithValueHead"]},
        {"hidden_act": "swish"},
        {"rope_parameters": {"rope_type": "linear", "factor": 1.0, "rope_theta": 1e4}},
        {"model_type": "mistral", "sliding_window": 512},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_config_with_the_same_logits_is_accepted(tmp_path, changes):
    hf_config = make_config("llama")
    check_config_matches(
        make_model_info(hf_config, tmp_path), hf_config.to_dict() | changes, "policy"
    )


def test_only_overridden_fields_may_differ(tmp_path):
    model_info = make_model_info(
        make_config("qwen2"), tmp_path, rope_scaling=YARN, **SLIDING_LAST_LAYER
    )
    check_config_matches(model_info, make_config("qwen2"), "policy")
    check_config_matches(model_info, model_info.hf_config, "policy")
    with pytest.raises(ValueError, match=r"rope_theta=500\.0"):
        check_config_matches(model_info, make_config("qwen2", rope_theta=500.0), "policy")


def test_mistral_config_object_is_read_without_its_layer_types(tmp_path):
    layer_types = ["full_attention"] * 2
    hf_config = make_config("mistral", sliding_window=8, layer_types=layer_types)
    # AutoModelForCausalLM applies the saved layer_types, but MistralForCausalLM does not.
    model_info = make_model_info(hf_config, tmp_path)
    with pytest.raises(ValueError, match=r"sliding_window=8.*=None"):
        check_config_matches(model_info, hf_config, "policy")


def change_rope_theta(directory, last_shard_path):
    rope_parameters = {"rope_type": "default", "rope_theta": 500.0}
    edit_json(directory / "config.json", rope_parameters=rope_parameters)


def delete_shard(directory, last_shard_path):
    last_shard_path.unlink()


def truncate_shard(directory, last_shard_path):
    last_shard_path.write_bytes(last_shard_path.read_bytes()[:-1])


def assert_update_from_disk_is_rejected(engine, policy, directory, message):
    version = engine.weight_version
    with pytest.raises(ValueError, match=message):
        engine.update_weights_from_disk(directory)
    assert engine.weight_version == version
    assert_matches(engine, policy)


@pytest.mark.parametrize(
    ("damage_checkpoint", "message"),
    [
        (change_rope_theta, r"config\.json has rope_theta=500\.0"),
        (delete_shard, r"model-0000\d-of.*missing"),
        (truncate_shard, r"model-0000\d-of"),
    ],
)
def test_damaged_checkpoint_leaves_the_served_weights_intact(
    engine, policy, other_policy, tmp_path, damage_checkpoint, message
):
    save_checkpoint(other_policy, tmp_path, max_shard_size="300KB")
    damage_checkpoint(tmp_path, max(tmp_path.glob("*.safetensors")))
    assert_update_from_disk_is_rejected(engine, policy, tmp_path, message)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (NORM, None, f"lacks.*{NORM}"),
        (NORM, torch.ones(3), rf"{NORM} has shape \(3,\)"),
        (NORM, torch.ones(128, dtype=torch.int8), f"{NORM}.*int8"),
        ("v_head.weight", torch.ones(3), "v_head.weight"),
    ],
    ids=["missing", "shape", "dtype", "unknown"],
)
def test_checkpoint_with_a_bad_tensor_leaves_the_served_weights_intact(
    engine, policy, other_policy, tmp_path, name, tensor, message
):
    weights = other_policy.state_dict() | {name: tensor}
    if tensor is None:
        del weights[name]
    save_file(weights, tmp_path / "model.safetensors")
    assert_update_from_disk_is_rejected(engine, policy, tmp_path, message)


def test_checkpoint_with_unequal_tied_weights_leaves_the_served_weights_intact(
    make_engine, other_policy, tmp_path
):
    tied_model = make_tiny_model(tie_word_embeddings=True)
    engine = make_engine(save_checkpoint(tied_model, tmp_path / "tied"))
    save_file(other_policy.state_dict(), tmp_path / "model.safetensors")
    assert_update_from_disk_is_rejected(engine, tied_model, tmp_path, f"{LM_HEAD} differs")
