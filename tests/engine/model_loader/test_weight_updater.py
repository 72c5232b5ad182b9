"""Weight updates in one process: names, tied weights, dtypes, failures and versions."""

import random

import pytest
import torch

from tests.utils.assertions import assert_matches
from tests.utils.models import EMBEDDING, LM_HEAD, NORM, make_tiny_model, save_checkpoint
from tests.utils.weight_updates import (
    QUERY_WEIGHT,
    assert_generation_raises,
    iter_then_disconnect,
)

WRAPPED_NAMES = {
    "compile": lambda name: f"_orig_mod.{name}",
    "ddp": lambda name: f"module.{name}",
    "peft": lambda name: "base_model.model." + name.replace("_proj.", "_proj.base_layer."),
    "checkpointing": lambda name: name.replace("layers.0.", "layers.0._checkpoint_wrapped_module."),
    "nested": lambda name: (
        "module._orig_mod.base_model.model." + name.replace(".mlp", "._fsdp_wrapped_module.mlp")
    ),
}


@pytest.fixture
def tied_engine(make_engine, tmp_path):
    return make_engine(save_checkpoint(make_tiny_model(tie_word_embeddings=True), tmp_path))


def test_each_update_matches_its_model_and_drops_cached_prefixes(
    device_engine, policy, other_policy
):
    assert_matches(device_engine, policy)
    checksums = [device_engine.weight_checksums()]
    for model in (other_policy, policy):
        weights = model.named_parameters()
        assert device_engine.update_weights_from_tensor(weights, flush_cache=False).success
        assert assert_matches(device_engine, model).report.cached_tokens == 0
        checksums.append(device_engine.weight_checksums())
    initial, changed, restored = checksums
    assert initial == restored
    assert initial.keys() == policy.state_dict().keys()
    assert all(initial[name] != changed[name] for name in initial)


@pytest.mark.parametrize("wrapper", WRAPPED_NAMES)
def test_wrapper_prefixes_are_removed_from_names(engine, other_policy, wrapper):
    wrap_name = WRAPPED_NAMES[wrapper]
    weights = {wrap_name(name): weight for name, weight in other_policy.state_dict().items()}
    with engine.awake(weights):
        assert_matches(engine, other_policy)


def test_awake_accepts_a_compiled_policy_with_gradients(engine):
    model = make_tiny_model(seed=2).requires_grad_(True)
    with engine.awake(torch.compile(model, backend="eager")):
        batch = assert_matches(engine, model)
    assert not batch.logprobs.requires_grad


def test_many_calls_in_any_order_make_one_version(engine, other_policy):
    engine.release_memory_occupation()
    engine.resume_memory_occupation(["weights"])
    named_tensors = list(other_policy.state_dict().items())
    random.Random(0).shuffle(named_tensors)
    for named_tensor in named_tensors:
        engine.update_weights_from_tensor([named_tensor])
    assert engine.weight_version == "0"
    engine.resume_memory_occupation(["kv_cache"])
    assert engine.weight_version == "1"
    assert assert_matches(engine, other_policy).weight_version == "1"


def test_partial_update_keeps_the_other_weights(engine, other_policy):
    changed_weights = {QUERY_WEIGHT: other_policy.state_dict()[QUERY_WEIGHT].T}
    expected_model = make_tiny_model()
    expected_model.load_state_dict(changed_weights, strict=False)
    engine.update_weights_from_tensor(changed_weights)
    assert_matches(engine, expected_model)


def test_results_carry_the_version_that_sampled_them(make_engine, policy):
    engine = make_engine(weight_version="initial")

    def get_sampled_version():
        return engine.generate("a", {"max_new_tokens": 1})["meta_info"]["weight_version"]

    assert get_sampled_version() == get_sampled_version() == "initial"
    engine.update_weights_from_tensor(policy.state_dict(), weight_version=70)
    assert get_sampled_version() == "70"
    engine.update_weights_from_tensor(policy.state_dict())
    assert get_sampled_version() == "2"


def test_weight_missing_after_a_release_is_named(engine, other_policy):
    weights = other_policy.state_dict()
    query_weight = weights.pop(QUERY_WEIGHT)
    engine.release_memory_occupation()
    with engine.awake(weights):
        assert_generation_raises(engine, QUERY_WEIGHT)
        assert engine.weight_version == "0"
        engine.update_weights_from_tensor({QUERY_WEIGHT: query_weight})
        assert_matches(engine, other_policy)


@pytest.mark.parametrize(
    ("invalid_entry", "message"),
    [
        (("model.layers.2.mlp.up_proj.weight", torch.ones(256, 128)), "no weight named.*layers.2"),
        (("model.layers.0.mlp.up_proj.lora_A.weight", torch.ones(4, 128)), "lora_A"),
        ((NORM, torch.ones(1)), rf"{NORM} has shape \(1,\).*\(128,\)"),
        ((NORM, torch.ones(128, dtype=torch.int8)), f"{NORM}.*int8"),
        ((NORM, torch.ones(128, device="meta")), f"{NORM}.*meta"),
        ((NORM, [1.0] * 128), "named_tensors"),
        (torch.ones(128), "named_tensors"),
    ],
)
def test_invalid_list_is_rejected_before_any_write(
    engine, policy, other_policy, invalid_entry, message
):
    named_tensors = [*other_policy.named_parameters(), invalid_entry]
    with pytest.raises(ValueError, match=message):
        engine.update_weights_from_tensor(named_tensors, weight_version="invalid")
    assert assert_matches(engine, policy).weight_version == "0"


@pytest.mark.parametrize("failure", ["invalid tensor", "disconnected sender"])
def test_failure_in_a_later_call_blocks_generation_until_a_full_update(
    engine, other_policy, failure
):
    named_tensors = list(other_policy.named_parameters())
    failing_source = {NORM: torch.ones(1)}
    if failure == "disconnected sender":
        failing_source = iter_then_disconnect(named_tensors[5:10])

    engine.update_weights_from_tensor(named_tensors[:5], weight_version="failed")
    with pytest.raises((ValueError, ConnectionError)):
        engine.update_weights_from_tensor(failing_source)
    assert_generation_raises(engine)
    engine.update_weights_from_tensor(named_tensors[1:])
    assert_generation_raises(engine)
    assert engine.weight_version == "0"
    engine.update_weights_from_tensor(named_tensors)
    assert assert_matches(engine, other_policy).weight_version == "1"


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, torch.nan),
        ({}, -torch.inf),
        ({"dtype": "bfloat16"}, torch.nan),
        ({"dtype": "float16"}, 1e6),  # finite in the trainer's dtype
        ({"dtype": "bfloat16", "quantization": "fp8"}, torch.nan),
    ],
)
def test_non_finite_weight_fails_the_update_by_name(
    make_engine, device, other_policy, options, value
):
    engine = make_engine(device=device, **options)
    weights = {
        name: weight.to(device, copy=True) for name, weight in other_policy.named_parameters()
    }
    weights[QUERY_WEIGHT][77, 5] = value
    with pytest.raises(ValueError, match=f"{QUERY_WEIGHT}.*NaN or infinite"):
        engine.update_weights_from_tensor(weights, weight_version="diverged")
    assert_generation_raises(engine)
    assert engine.weight_version == "0"


@pytest.mark.parametrize(
    "names", [[EMBEDDING], [LM_HEAD], [EMBEDDING, LM_HEAD], [LM_HEAD, EMBEDDING]], ids="+".join
)
def test_either_name_of_a_tied_weight_updates_both(tied_engine, names):
    for seed in (1, 2):
        model = make_tiny_model(seed=seed, tie_word_embeddings=True)
        weights = model.state_dict()
        tied_weights = {name: weights.pop(name) for name in (EMBEDDING, LM_HEAD)}
        with tied_engine.awake(weights):
            for name in names:
                tied_engine.update_weights_from_tensor({name: tied_weights[name]})
            assert_matches(tied_engine, model)


def test_consecutive_tied_updates_do_not_conflict(tied_engine):
    for seed in (1, 2):
        model = make_tiny_model(seed=seed, tie_word_embeddings=True)
        tied_engine.update_weights_from_tensor(model.state_dict())
    assert_matches(tied_engine, model)


@pytest.mark.parametrize("label", [None, "8"])
def test_tied_name_after_the_commit_does_not_open_another_update(tied_engine, label):
    model = make_tiny_model(seed=1, tie_word_embeddings=True)
    options = {"flush_cache": False, "weight_version": label}
    tied_engine.update_weights_from_tensor(model.named_parameters(), **options)
    version = assert_matches(tied_engine, model).weight_version
    tied_engine.update_weights_from_tensor({LM_HEAD: model.lm_head.weight}, **options)
    assert assert_matches(tied_engine, model).weight_version == version


def test_tied_weights_that_differ_in_one_call_are_rejected_before_any_write(
    tied_engine, other_policy
):
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        tied_engine.update_weights_from_tensor(other_policy.state_dict())
    assert_matches(tied_engine, make_tiny_model(tie_word_embeddings=True))


def test_tied_weights_that_differ_across_calls_fail_the_update(tied_engine, policy):
    tied_engine.update_weights_from_tensor({LM_HEAD: policy.state_dict()[LM_HEAD]})
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        tied_engine.update_weights_from_tensor({EMBEDDING: policy.state_dict()[EMBEDDING]})
    assert_generation_raises(tied_engine)


@pytest.mark.parametrize("engine_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_tensor_is_converted_once_to_the_engine_dtype(make_engine, engine_dtype):
    engine = make_engine(dtype=engine_dtype)
    for sent_dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        values = torch.linspace(1.001, 3, 128).to(sent_dtype)
        engine.update_weights_from_tensor({NORM: values})
        assert engine.get_weights_by_name(NORM, 128) == values.to(engine_dtype).tolist()


def test_update_copies_the_tensor(engine, other_policy):
    sent_weight = other_policy.state_dict()[QUERY_WEIGHT].clone()
    engine.update_weights_from_tensor({QUERY_WEIGHT: sent_weight})
    expected_rows = sent_weight[:3].tolist()
    sent_weight.zero_()
    assert engine.get_weights_by_name(QUERY_WEIGHT, truncate_size=3) == expected_rows
