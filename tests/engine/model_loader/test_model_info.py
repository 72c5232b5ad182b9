"""Reading config.json: overrides, legacy fields, EOS tokens and unsupported settings."""

import json

import pytest
from transformers import AutoModelForCausalLM

from tests.utils.assertions import assert_matches
from tests.utils.models import edit_json, make_random_prompts, make_tiny_model, save_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SAVED_THETA = {"rope_theta": 700.0}
SLIDING_LAST_LAYER = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("overrides", "equivalent_config", "context_length"),
    [
        pytest.param({"rms_norm_eps": 0.1}, {"rms_norm_eps": 0.1}, 512, id="eps"),
        pytest.param({"max_position_embeddings": 1000}, {}, 1000, id="positions"),
        pytest.param({"rope_theta": 50.0}, {"rope_theta": 50.0}, 512, id="theta"),
        pytest.param(
            {"rope_scaling": YARN}, {"rope_parameters": YARN | SAVED_THETA}, 2048, id="rope_scaling"
        ),
        pytest.param(
            {"rope_parameters": YARN},
            {"rope_parameters": YARN | SAVED_THETA},
            2048,
            id="rope_parameters",
        ),
        pytest.param(
            {"rope_scaling": LINEAR}, {"rope_parameters": LINEAR | SAVED_THETA}, 1024, id="linear"
        ),
        pytest.param({"rope_scaling": None}, {}, 512, id="no-scaling"),
        pytest.param(SLIDING_LAST_LAYER, SLIDING_LAST_LAYER, 512, id="window"),
    ],
)
def test_override_is_equivalent_to_editing_the_config(
    make_engine, tmp_path, overrides, equivalent_config, context_length
):
    save_checkpoint(make_tiny_model("qwen2", **SAVED_THETA), tmp_path)
    engine = make_engine(tmp_path, json_model_override_args=json.dumps(overrides))
    assert engine.context_length == context_length
    reference = make_tiny_model("qwen2", **SAVED_THETA | equivalent_config)
    assert_matches(engine, reference, make_random_prompts(5, context_length - 20))


@pytest.mark.parametrize("overrides", [{"no_rope_layer_interval": 2}, {"no_rope_layers": [0, 1]}])
def test_smollm3_override_moves_the_sliding_window_with_the_nope_layers(
    make_engine, tmp_path, overrides
):
    window = {"use_sliding_window": True, "sliding_window": 8}
    save_checkpoint(make_tiny_model("smollm3", **window), tmp_path)
    engine = make_engine(tmp_path, json_model_override_args=overrides)
    assert_matches(engine, make_tiny_model("smollm3", **window, **overrides))


def test_layer_count_override_keeps_the_saved_per_layer_settings(make_engine, tmp_path):
    make_tiny_model("smollm3", no_rope_layers=[0, 1]).config.save_pretrained(tmp_path)
    engine = make_engine(
        tmp_path, load_format="dummy", json_model_override_args={"num_hidden_layers": 1}
    )
    model = make_tiny_model("smollm3", num_hidden_layers=1, no_rope_layers=[0])
    engine.update_weights_from_tensor(model)
    assert_matches(engine, model)


def test_legacy_rope_fields_load(make_engine, checkpoint_copy):
    config_path = checkpoint_copy / "config.json"
    config = json.loads(config_path.read_text())
    del config["rope_parameters"]
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    config_path.write_text(json.dumps(config | SAVED_THETA | {"rope_scaling": scaling}))
    reference = make_tiny_model(rope_parameters=YARN | SAVED_THETA)
    assert_matches(make_engine(checkpoint_copy), reference)


def test_fsdp_class_name_in_architectures_loads(make_engine, checkpoint_copy, policy):
    edit_json(checkpoint_copy / "config.json", architectures=["FSDPLlamaForCausalLM"])
    assert_matches(make_engine(checkpoint_copy), policy)


@pytest.mark.parametrize(
    "layer_types",
    [["full_attention"] * 2, ["sliding_attention"] * 2, ["full_attention", "sliding_attention"]],
    ids=["full", "sliding", "mixed"],
)
def test_mistral_layer_types_are_read_as_in_transformers(make_engine, tmp_path, layer_types):
    save_checkpoint(make_tiny_model("mistral", sliding_window=8), tmp_path)
    edit_json(tmp_path / "config.json", layer_types=layer_types)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    engine = make_engine(tmp_path)
    assert_matches(engine, reference)
    with engine.awake(reference):
        assert_matches(engine, reference)


@pytest.mark.parametrize("file_name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("eos_token_id", ["</s>", 2.5, True, [2, "3"], [[2]]], ids=repr)
def test_non_integer_eos_token_id_is_rejected(
    make_engine, checkpoint_copy, file_name, eos_token_id
):
    edit_json(checkpoint_copy / file_name, eos_token_id=eos_token_id)
    with pytest.raises(ValueError, match=f"/{file_name}: eos_token_id"):
        make_engine(checkpoint_copy)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model"),
        ({"model_type": "nemotron_h", "architectures": None}, "nemotron_h"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic",
        ),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        (
            {"model_type": "qwen3", "architectures": None, "layer_types": ["linear_attention"] * 2},
            "linear_attention",
        ),
        (
            {
                "model_type": "smollm3",
                "architectures": None,
                "no_rope_layers": [1],
                "layer_types": ["full_attention"] * 2,
            },
            "no_rope_layers",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_config_error_names_the_setting(
    make_engine, checkpoint_without_weights, config, message
):
    edit_json(checkpoint_without_weights / "config.json", **config)
    with pytest.raises(ValueError, match=message):
        make_engine(checkpoint_without_weights)
