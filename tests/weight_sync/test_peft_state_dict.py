"""Parsing a LoRA adapter from PEFT's state dict, and merging it into the base weights."""

import peft
import pytest
import torch

from rollout.weight_sync import merge_lora_deltas, parse_adapter
from tests.utils.assertions import assert_matches
from tests.utils.lora_policies import (
    LORA_VARIANTS,
    MOE_LORA_VARIANTS,
    QUERY_LAYER,
    assert_weights_reproduce_logits,
    make_lora_policy,
    make_moe_lora_policy,
    make_tied_lora_policy,
)
from tests.utils.models import (
    EMBEDDING,
    HIDDEN_SIZE,
    LM_HEAD,
    make_tiny_model,
    make_tiny_moe_model,
    save_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")

FACTORS = {
    f"{QUERY_LAYER}.lora_A.weight": torch.ones(4, 8),
    f"{QUERY_LAYER}.lora_B.weight": torch.ones(6, 4),
}
PEFT_CONFIG = {"r": 4, "lora_alpha": 8}


def get_adapter(policy, **options):
    """Return the arguments of `update_weights_from_adapter`."""
    tensors = peft.get_peft_model_state_dict(policy, **options)
    return tensors, policy.peft_config["default"].to_dict()


def parse_for_model(model, tensors, peft_config):
    shapes = {name: weight.shape for name, weight in model.named_parameters()}

    def get_weight_shape(name):
        if name not in shapes:
            raise ValueError(f"the model has no weight named {name!r}")
        return shapes[name]

    tied_names = {LM_HEAD: EMBEDDING} if model.config.tie_word_embeddings else {}
    return parse_adapter(tensors, peft_config, get_weight_shape, tied_names)


def merge_adapter(model, tensors, peft_config):
    weights = dict(model.named_parameters())
    for delta in parse_for_model(model, tensors, peft_config):
        weights[delta.name] = merge_lora_deltas(weights[delta.name], [delta])
    return weights


@pytest.mark.parametrize("settings", LORA_VARIANTS.values(), ids=LORA_VARIANTS)
def test_adapter_merged_into_the_base_reproduces_the_policy(settings):
    policy = make_lora_policy(**settings)
    default_state, peft_config = get_adapter(policy)
    factors_only, _ = get_adapter(policy, save_embedding_layers=False)
    parameters = [(name, tensor) for name, tensor in policy.named_parameters() if "lora_" in name]
    for tensors in (default_state, factors_only, parameters):
        weights = merge_adapter(make_tiny_model(), tensors, peft_config)
        assert_weights_reproduce_logits(weights, policy)


def test_base_layer_weight_in_the_state_dict_replaces_the_base_on_every_shard(two_workers):
    policy = make_lora_policy(target_modules=["embed_tokens", "lm_head"])
    policy.get_output_embeddings().base_layer.weight.mul_(0.5)
    tensors, peft_config = get_adapter(policy)
    assert "base_model.model.lm_head.base_layer.weight" in tensors
    two_workers.update_weights_from_adapter(tensors, peft_config)
    assert_matches(two_workers, policy)


@pytest.mark.parametrize("intermediate_size", [48, HIDDEN_SIZE // 2], ids=["oblong", "square"])
@pytest.mark.parametrize("settings", MOE_LORA_VARIANTS.values(), ids=MOE_LORA_VARIANTS)
def test_adapter_on_target_parameters_reproduces_the_policy(settings, intermediate_size):
    def make_model():
        return make_tiny_moe_model(moe_intermediate_size=intermediate_size)

    policy = make_lora_policy(make_model(), **settings)
    weights = merge_adapter(make_model(), *get_adapter(policy))
    assert_weights_reproduce_logits(weights, policy, make_model())


def test_all_linear_adapter_of_a_moe_model_updates_an_engine(make_engine, tmp_path):
    engine = make_engine(save_checkpoint(make_tiny_moe_model(), tmp_path))
    policy = make_moe_lora_policy(target_modules="all-linear")
    engine.update_weights_from_adapter(*get_adapter(policy))
    assert_matches(engine, policy)


def test_square_packed_experts_from_an_old_peft_raise():
    def make_model():
        return make_tiny_moe_model(moe_intermediate_size=HIDDEN_SIZE // 2)

    policy = make_lora_policy(make_model(), **MOE_LORA_VARIANTS["gate_up_only"])
    tensors, peft_config = get_adapter(policy)
    with pytest.raises(ValueError, match=r"needs PEFT 0\.19\.1"):
        parse_for_model(make_model(), tensors, peft_config | {"peft_version": "0.18.1"})


def test_factors_that_match_no_target_parameter_raise():
    tensors, peft_config = get_adapter(make_moe_lora_policy(**MOE_LORA_VARIANTS["gate_up_only"]))
    with pytest.raises(ValueError, match="exactly one of its target_parameters"):
        parse_for_model(make_tiny_moe_model(moe_intermediate_size=32), tensors, peft_config)


@pytest.mark.parametrize("name_prefix", ["", "_orig_mod.module."])
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_new_adapter_that_unties_the_lm_head_raises(targets, name_prefix):
    policy = make_tied_lora_policy(target_modules=targets, init_lora_weights=True)
    tensors, peft_config = get_adapter(policy)
    tensors = {name_prefix + name: tensor for name, tensor in tensors.items()}
    with pytest.raises(ValueError, match="ensure_weight_tying=True"):
        parse_for_model(make_tiny_model(tie_word_embeddings=True), tensors, peft_config)


def test_ensure_weight_tying_updates_a_tied_engine_by_adapter_or_policy(make_engine, tmp_path):
    checkpoint = save_checkpoint(make_tiny_model(tie_word_embeddings=True), tmp_path)
    policy = make_tied_lora_policy(target_modules=["q_proj", "lm_head"], ensure_weight_tying=True)
    engine = make_engine(checkpoint)
    engine.update_weights_from_adapter(*get_adapter(policy))
    assert_matches(engine, policy)
    policy.get_input_embeddings().lora_embedding_A["default"].data.mul_(0.5)
    with engine.awake(policy):
        assert_matches(engine, policy)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (FACTORS, {"use_dora": True}, "use_dora"),
        (FACTORS, {"init_lora_weights": "pissa"}, "pissa"),
        (FACTORS, {"peft_type": "ADALORA"}, "peft_type"),
        (FACTORS, {"r": 2}, "r=2"),
        (FACTORS, {"lora_alpha": None}, "lora_alpha must be a number"),
        (FACTORS | {EMBEDDING: torch.ones(2, 2)}, {}, "not a LoRA factor"),
        (
            FACTORS | {f"{QUERY_LAYER}.lora_B.bias": torch.ones(6)},
            {},
            "lora_B.bias must be a floating-point matrix",
        ),
        (
            FACTORS | {f"{QUERY_LAYER}.lora_A.other.weight": torch.ones(4, 8)},
            {},
            "one adapter at a time",
        ),
        (
            FACTORS | {f"{QUERY_LAYER}.base_layer.weight": torch.ones(8, 6)},
            {},
            r"base_layer.weight has shape \(8, 6\)",
        ),
        (list(FACTORS.items())[:1], {}, "no lora_B"),
        ({}, {}, "no tensors"),
    ],
)
def test_invalid_adapter_raises(policy, tensors, settings, message):
    with pytest.raises(ValueError, match=message):
        parse_for_model(policy, tensors, PEFT_CONFIG | settings)


def test_merging_into_a_weight_of_another_shape_raises(policy):
    deltas = parse_for_model(policy, FACTORS, PEFT_CONFIG)
    with pytest.raises(ValueError, match=r"has shape \(6, 8\), but the weight has shape \(8, 6\)"):
        merge_lora_deltas(torch.zeros(8, 6), deltas)
