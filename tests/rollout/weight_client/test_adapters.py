"""Updates that carry only a LoRA adapter."""

import pytest
import torch

from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import assert_matches
from tests.utils.weight_updates import assert_generation_raises


def test_each_adapter_is_merged_into_the_unchanged_base(
    engine_per_rank_count, policy, other_policy
):
    _, first, first_merged = make_lora_adapter(policy, 1, ["q_proj", "down_proj", "embed_tokens"])
    _, second, second_merged = make_lora_adapter(policy, 2, ["v_proj", "o_proj", "lm_head"])
    for adapter, merged in [(first, first_merged), *[(second, second_merged)] * 2]:
        engine_per_rank_count.update_weights_from_adapter(*adapter)
        assert_matches(engine_per_rank_count, merged)
    engine_per_rank_count.release_memory_occupation()
    with engine_per_rank_count.awake():
        engine_per_rank_count.update_weights_from_adapter(*first)
        assert_matches(engine_per_rank_count, first_merged)
        engine_per_rank_count.update_weights_from_tensor(other_policy)
        _, third, third_merged = make_lora_adapter(other_policy, 3, ["q_proj"])
        engine_per_rank_count.update_weights_from_adapter(*third)
        assert_matches(engine_per_rank_count, third_merged)


def test_adapter_needs_its_layers_and_a_base(engine_per_rank_count, policy):
    peft_model, (tensors, config), merged = make_lora_adapter(policy, 1, ["q_proj"])
    renamed = {name.replace("layers", "blocks"): tensor for name, tensor in tensors.items()}
    with pytest.raises(ValueError, match="no weight named"):
        engine_per_rank_count.update_weights_from_adapter(renamed, config)
    with engine_per_rank_count.awake(peft_model):
        assert_matches(engine_per_rank_count, merged)
    with engine_per_rank_count.awake(), pytest.raises(RuntimeError, match="missing"):
        engine_per_rank_count.update_weights_from_adapter(tensors, config)


@pytest.mark.parametrize("source", ["peft model", "plain tensors"])
def test_adapter_after_its_merged_model_does_not_count_twice(engine_per_rank_count, policy, source):
    peft_model, adapter, merged = make_lora_adapter(policy, 1, ["q_proj", "down_proj"])
    engine_per_rank_count.update_weights_from_tensor(
        peft_model if source == "peft model" else merged.state_dict()
    )
    assert_matches(engine_per_rank_count, merged)
    with pytest.raises(ValueError, match="count twice"):
        engine_per_rank_count.update_weights_from_adapter(*adapter)
    assert_matches(engine_per_rank_count, merged)

    engine_per_rank_count.update_weights_from_tensor(policy)
    engine_per_rank_count.update_weights_from_adapter(*adapter)
    assert_matches(engine_per_rank_count, merged)


def test_new_adapter_is_accepted_on_a_base_with_an_earlier_one_merged(engine, policy):
    _, _, new_base = make_lora_adapter(policy, 1, ["q_proj"])
    engine.update_weights_from_tensor(new_base)
    _, adapter, merged = make_lora_adapter(new_base, 2, ["q_proj"])
    engine.update_weights_from_adapter(*adapter)
    assert_matches(engine, merged)


def test_small_adapter_is_accepted_in_the_direction_of_an_earlier_merged_one(engine, policy):
    """After merging an adapter into the base, a trainer continues with a new one from zero."""
    _, _, new_base = make_lora_adapter(policy, 1, ["q_proj"])
    engine.update_weights_from_tensor(new_base)
    peft_model, (tensors, config), _ = make_lora_adapter(new_base, 1, ["q_proj"])
    for name, tensor in tensors.items():
        if "lora_B" in name:
            tensor.mul_(0.05)  # The PEFT model shares this memory.
    engine.update_weights_from_adapter(tensors, config)
    assert_matches(engine, peft_model.merge_and_unload())


def test_adapter_is_accepted_after_an_untrained_peft_model(engine_per_rank_count, policy):
    peft_model, _, _ = make_lora_adapter(policy, 1, ["q_proj"])
    for name, weight in peft_model.named_parameters():
        if "lora_B" in name:
            weight.zero_()
    _, adapter, merged = make_lora_adapter(policy, 1, ["q_proj"])
    engine_per_rank_count.update_weights_from_adapter(*adapter)
    with engine_per_rank_count.awake(peft_model):
        engine_per_rank_count.update_weights_from_adapter(*adapter)
        assert_matches(engine_per_rank_count, merged)


def test_adapter_with_nan_fails_the_update_by_name(engine, policy):
    _, (tensors, config), _ = make_lora_adapter(policy, 1, ["q_proj"])
    next(iter(tensors.values()))[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.q_proj.*NaN"):
        engine.update_weights_from_adapter(tensors, config)
    assert_generation_raises(engine)


def test_repeated_adapter_logs_a_warning(engine, policy, caplog):
    _, adapter, merged = make_lora_adapter(policy, 1, ["q_proj"])
    for expects_warning in (False, True):
        engine.update_weights_from_adapter(*adapter)
        assert_matches(engine, merged)
        assert ("changes nothing" in caplog.text) == expects_warning
