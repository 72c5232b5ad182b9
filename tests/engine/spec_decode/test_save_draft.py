"""What `save_draft` writes, and which existing files it may replace."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout.engine.spec_decode.loader import check_draft_output_directory
from tests.utils.draft_models import (
    AUX_LAYER_IDS_KEY,
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    assert_same_samples_and_verify_counts,
    assert_same_tensors,
    generate_seeded,
    get_eagle3_shapes,
    make_draft_options,
    make_random_tensors,
    write_checkpoint_files,
)
from tests.utils.draft_training import EVALUATION_PROMPTS, copy_draft_weights, run_training_steps
from tests.utils.stepping import get_config, get_model_info

FC_WEIGHT = "draft.fc.weight"
VERSION_0_1_0_CONFIG = {
    "model_type": "llama",
    "vocab_size": 128,
    "draft_vocab_size": 103,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-06,
    "rope_theta": 1e6,
    "fc_norm": True,
    "follows_target_head": True,
    "num_hidden_layers": 1,
    "architectures": ["LlamaForCausalLMEagle3"],
    "eagle_config": {AUX_LAYER_IDS_KEY: [0, 0, 1], "use_aux_hidden_state": True},
    "tie_word_embeddings": False,
}


@pytest.mark.parametrize("placement", ["local", "workers"])
def test_reloaded_draft_model_has_same_acceptance(
    make_engine, target_path, trained_draft, placement
):
    engine = make_engine(
        target_path, placement=placement, **make_draft_options(trained_draft.path), **CHAIN_OPTIONS
    )
    results = generate_seeded(engine, EVALUATION_PROMPTS)
    assert_same_samples_and_verify_counts(results, trained_draft.results_after)


def test_save_replaces_draft_model_but_not_target_model(training_engine, target_path, tmp_path):
    training_engine.save_draft(tmp_path)
    run_training_steps(training_engine, 1)
    training_engine.save_draft(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert_same_tensors(
        load_file(tmp_path / "model.safetensors")["fc.weight"],
        copy_draft_weights(training_engine)["fc.weight"],
    )
    with pytest.raises(ValueError, match="another model"):
        training_engine.save_draft(target_path)


def test_version_0_1_0_checkpoint_drafts_trains_and_can_be_replaced(make_engine, tmp_path):
    shapes = get_eagle3_shapes(draft_vocab_size=103)
    shapes |= {f"fc_norm.{index}.weight": (128,) for index in range(3)}
    tensors = make_random_tensors(shapes)
    tensors["d2t"] = torch.zeros(103, dtype=torch.int64)
    tensors["t2d"] = torch.arange(128) < 103
    path = write_checkpoint_files(tmp_path, VERSION_0_1_0_CONFIG, tensors)
    engine = make_engine(
        speculative_algorithm="auto", speculative_draft_model_path=path, speculative_num_steps=2
    )
    assert engine.get_weights_by_name(FC_WEIGHT, 128) == tensors["fc.weight"].tolist()
    assert engine.rollout([1, 2], max_new_tokens=20, ignore_eos=True).report.draft_checks > 0
    engine.train_draft(0)
    engine.save_draft(path)

    untrained_engine = make_engine(speculative_algorithm="auto")
    untrained_engine.save_draft(path)
    expected = untrained_engine.get_weights_by_name(FC_WEIGHT)
    assert make_engine(**make_draft_options(path)).get_weights_by_name(FC_WEIGHT) == expected


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_weights_without_config(engine, model, directory):
    save_file(model.state_dict(), directory / "model.safetensors")


def write_weights_beside_draft_config(engine, model, directory):
    engine.save_draft(directory)
    write_weights_without_config(engine, model, directory)


def write_pytorch_weights(engine, model, directory):
    torch.save(model.state_dict(), directory / "pytorch_model.bin")


def write_shards_without_config(engine, model, directory):
    model.save_pretrained(directory, max_shard_size="500KB")
    (directory / "config.json").unlink()


def write_adapter_config(engine, model, directory):
    (directory / "adapter_config.json").write_text("{}")


def write_unreadable_weights(engine, model, directory):
    (directory / "model.safetensors").write_bytes(b"truncated")


def write_unreadable_config(engine, model, directory):
    (directory / "config.json").write_text("not JSON")


def write_draft_weights_of_other_shape(engine, model, directory):
    save_file(make_random_tensors(get_eagle3_shapes()), directory / "model.safetensors")


@pytest.mark.parametrize(
    ("write_files", "file_name"),
    [
        (write_weights_without_config, "model.safetensors"),
        (write_weights_beside_draft_config, "model.safetensors"),
        (write_pytorch_weights, "pytorch_model.bin"),
        (write_shards_without_config, "model.safetensors.index.json"),
        (write_adapter_config, "adapter_config.json"),
        (write_unreadable_weights, "model.safetensors"),
        (write_unreadable_config, "config.json"),
        (write_draft_weights_of_other_shape, "model.safetensors"),
    ],
)
def test_save_beside_files_of_another_model_raises_and_writes_nothing(
    make_engine, policy, tmp_path, write_files, file_name
):
    engine = make_engine(**MANUAL_TRAINING_OPTIONS)
    write_files(engine, policy, tmp_path)
    expected_files = read_files(tmp_path)
    message = f"its {file_name} belongs to another model"
    with pytest.raises(ValueError, match=message):
        engine.save_draft(tmp_path)
    with pytest.raises(ValueError, match=message):
        check_draft_output_directory(get_config(engine), get_model_info(engine), tmp_path)
    assert read_files(tmp_path) == expected_files


def test_save_completes_interrupted_save_and_keeps_unrelated_files(make_engine, tmp_path):
    engine = make_engine(**MANUAL_TRAINING_OPTIONS)
    (tmp_path / "notes.txt").write_text("unrelated")
    engine.save_draft(tmp_path)
    expected_files = read_files(tmp_path)
    (tmp_path / "config.json").unlink()
    engine.save_draft(tmp_path)
    assert read_files(tmp_path) == expected_files
    assert expected_files["notes.txt"] == b"unrelated"
