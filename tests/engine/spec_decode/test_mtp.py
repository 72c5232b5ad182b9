"""The checkpoint's MTP head as a drafter, against transformers' modules."""

import shutil
import threading
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout import Engine
from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.model_info import read_model_info
from rollout.engine.spec_decode.eagle import mtp_checkpoint
from rollout.engine.spec_decode.eagle.mtp import MtpModel
from rollout.engine.spec_decode.loader import load_draft_model
from rollout.weight_sync import Sender
from tests.engine.models.test_families import make_family_model
from tests.utils.assertions import assert_matches
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    TREE_OPTIONS,
    UNBIASED_OPTIONS,
    assert_same_samples,
    assert_same_samples_and_verify_counts,
    assert_same_tensors,
    compute_acceptance_length,
    generate_seeded,
)
from tests.utils.draft_training import (
    EVALUATION_PROMPTS,
    copy_draft_weights,
    get_weight_store,
    release_and_reload,
)
from tests.utils.hybrid_models import HYBRID_CONFIGS, make_tiny_hybrid_model
from tests.utils.models import (
    EMBEDDING,
    SMALL_ENGINE_OPTIONS,
    edit_json,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.mtp_models import MtpReference
from tests.utils.quantized_checkpoints import (
    BLOCK_FP8_CONFIG,
    quantize_block_fp8,
    save_quantized_checkpoint,
)
from tests.utils.rank_threads import run_in_rank_threads

MTP_OPTIONS = {"speculative_algorithm": "NEXTN", "page_size": 4, **CHAIN_OPTIONS}
AUTO_OPTIONS = MANUAL_TRAINING_OPTIONS | CHAIN_OPTIONS
DRAFT_DEPTH = CHAIN_OPTIONS["speculative_num_steps"]
FC_NAME = "mtp.fc.weight"


def make_model(model_type):
    if model_type in HYBRID_CONFIGS:
        return make_tiny_hybrid_model(model_type, vocab_size=120)  # padded under tp_size=2
    return make_family_model(model_type)


def save_with_head(model_type, model, head_tensors, directory):
    return add_head(model_type, head_tensors, save_checkpoint(model, directory))


def add_head(model_type, head_tensors, directory):
    edit_json(directory / "config.json", model_type=model_type, architectures=None)
    path = directory / "model.safetensors"
    save_file(load_file(path) | head_tensors, path)
    return str(directory)


@pytest.fixture
def assert_drafts_match(monkeypatch):
    """Return a function that compares the draft logits of a CPU engine with a reference's."""
    logits_by_thread = defaultdict(list)
    compute_logits = MtpModel.compute_logits

    def compute_and_record(self, layer_output, activations, target, out, context):
        compute_logits(self, layer_output, activations, target, out, context)
        logits_by_thread[threading.get_ident()].append(out[0].clone())

    def assert_drafts_match(engine, reference, prompt_length=21):
        recorded_logits = logits_by_thread[threading.get_ident()]
        recorded_logits.clear()
        (token_ids,) = make_random_prompts(prompt_length)
        (result,) = generate_seeded(engine, [token_ids], temperature=0, max_new_tokens=4)
        vocab_ids = get_weight_store(engine).vocab_ids
        # The second step reads the draft KV that the first one's verification wrote.
        for step_index, output_id in enumerate(result["output_ids"][:2]):
            draft_ids = []
            for depth in range(DRAFT_DEPTH):
                expected = reference.compute_draft_logits(token_ids, draft_ids)
                expected = expected[vocab_ids[: len(expected)]]
                actual = recorded_logits[step_index * DRAFT_DEPTH + depth]
                torch.testing.assert_close(actual[: len(expected)], expected, atol=1e-4, rtol=0)
                draft_ids.append(int(vocab_ids[expected.argmax()]))
            if draft_ids[0] == output_id:  # The next step starts after the accepted draft.
                break
            token_ids = [*token_ids, output_id]
        return result["meta_info"]["cached_tokens"]

    monkeypatch.setattr(MtpModel, "compute_logits", compute_and_record)
    return assert_drafts_match


@pytest.mark.parametrize(
    ("model_type", "tp_size"),
    [
        ("qwen3_5_text", 2),
        ("qwen3_5_moe_text", 1),
        ("qwen3_next", 1),
        ("mimo", 1),
        ("glm4_moe", 1),
        ("glm4_moe_lite", 1),
        ("deepseek_v3", 2),
    ],
)
def test_draft_logits_match_with_chunked_prefill_prefix_cache_release_and_update(
    assert_drafts_match, tmp_path, model_type, tp_size
):
    model = make_model(model_type)
    reference = MtpReference(model_type, model)
    updated_reference = MtpReference(model_type, model, seed=1)
    path = save_with_head(model_type, model, reference.get_checkpoint_tensors(), tmp_path)
    options = SMALL_ENGINE_OPTIONS | MTP_OPTIONS | UNBIASED_OPTIONS
    options |= {"tp_size": tp_size, "placement": "trainer", "chunked_prefill_size": 16}

    def check_rank():
        with Engine(path, **options) as engine:
            assert_drafts_match(engine, reference)
            engine.release_memory_occupation()
            with engine.awake(model):  # The model has no head.
                assert_drafts_match(engine, reference)
            engine.release_memory_occupation()
            with engine.awake(model.state_dict() | updated_reference.get_checkpoint_tensors()):
                assert_drafts_match(engine, updated_reference)
                assert assert_drafts_match(engine, updated_reference) >= 16

    run_in_rank_threads(tp_size, check_rank)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_5_moe_text", {}),
        ("glm4_moe_lite", TREE_OPTIONS),
        pytest.param("qwen3_5_moe_text", {"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param("mimo", TREE_OPTIONS | {"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param("glm4_moe_lite", TREE_OPTIONS | {"device": "cuda"}, marks=pytest.mark.gpu),
    ],
)
def test_accepted_drafts_keep_samples_exact(make_engine, tmp_path, model_type, options):
    model = make_model(model_type)
    model.state_dict()[EMBEDDING].mul_(100)
    reference = MtpReference(model_type, model)
    reference.pass_embeddings_through()
    path = save_with_head(model_type, model, reference.get_checkpoint_tensors(), tmp_path)
    engine = make_engine(path, **MTP_OPTIONS | UNBIASED_OPTIONS | options)
    prompts = make_random_prompts(5, 18)
    assert_matches(engine, model, prompts, n=2, temperature=1, max_new_tokens=10)
    assert compute_acceptance_length(generate_seeded(engine, prompts, max_new_tokens=12)) > 1.4


def test_head_takes_updates_from_buckets_and_checkpoints(
    assert_drafts_match, make_engine, tmp_path, caplog
):
    model_type = "qwen3_5_moe_text"
    model = make_model(model_type)
    path = save_with_head(model_type, model, {}, tmp_path / "without_head")
    options = MTP_OPTIONS | UNBIASED_OPTIONS | {"speculative_algorithm": "EAGLE"}
    engine = make_engine(path, load_format="dummy", **options)
    assert "the MTP head is random" in caplog.text

    reference = MtpReference(model_type, model)
    tensors = reference.get_checkpoint_tensors()
    version = engine.weight_version
    with Sender(torch.device("cpu"), 48 << 10) as sender:  # It splits the packed experts.
        for entries in sender.pack(tensors.items()):
            engine.update_weights_from_buffer(sender.handle, entries)
    generate_seeded(engine, make_random_prompts(2), max_new_tokens=1)
    assert engine.weight_version == version
    engine.update_weights_from_disk(path)
    assert_drafts_match(engine, reference, prompt_length=5)

    reference = MtpReference(model_type, model, seed=1)
    tensors = reference.get_checkpoint_tensors()
    engine.update_weights_from_disk(save_with_head(model_type, model, tensors, tmp_path / "new"))
    assert_drafts_match(engine, reference, prompt_length=5)
    packed_name = "mtp.layers.0.mlp.experts.down_proj"
    assert engine.get_weights_by_name(packed_name, 1) == tensors[packed_name][:1].tolist()

    for name, message in [
        (FC_NAME, r"mtp.fc.weight has shape \(2, 2\)"),
        ("mtp.layers.1.input_layernorm.weight", "no weight named 'mtp.layers.1"),
        ("draft.fc.weight", "the draft model has no weight named 'draft.fc.weight'"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.update_weights_from_tensor({name: torch.ones(2, 2)})
    with engine.awake(model.state_dict() | tensors, verify=True):
        assert_drafts_match(engine, reference, prompt_length=5)


def test_block_fp8_head_is_dequantized(make_engine, tmp_path):
    model = make_model("mimo")
    tensors = MtpReference("mimo", model).get_checkpoint_tensors()
    name = "model.mtp_layers.0.mlp.up_proj.weight"
    scale_name = f"{name}_scale_inv"
    quantized, expected = quantize_block_fp8(tensors[name])
    tensors |= {name: quantized["weight"], scale_name: quantized["weight_scale_inv"]}
    save_quantized_checkpoint(model, tmp_path, quantize_block_fp8, BLOCK_FP8_CONFIG)
    engine = make_engine(add_head("mimo", tensors, tmp_path), **MTP_OPTIONS)
    assert engine.get_weights_by_name(name, len(expected)) == expected.tolist()

    # Half of an update of the head does not block generation.
    engine.update_weights_from_tensor({name: tensors[name]})
    assert engine.rollout([[1, 2]], max_new_tokens=2).report.draft_checks > 0
    engine.update_weights_from_tensor({name: tensors[name], scale_name: 2 * tensors[scale_name]})
    assert engine.get_weights_by_name(name, len(expected)) == (2 * expected).tolist()


def test_missing_head_raises_error(make_engine, tmp_path):
    model_type = "qwen3_5_text"
    model = make_model(model_type)
    tensors = MtpReference(model_type, model).get_checkpoint_tensors()
    del tensors[FC_NAME]
    for path, message in [
        (save_checkpoint(make_tiny_model(), tmp_path / "llama"), "has none that"),
        (save_with_head(model_type, model, {}, tmp_path / "empty"), "no weights named mtp."),
        (save_with_head(model_type, model, tensors, tmp_path / "partial"), f"such as {FC_NAME}"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_engine(path, **MTP_OPTIONS)
    with pytest.raises(ValueError, match="speculative_draft_model_path is 'other'"):
        make_engine(speculative_draft_model_path="other", **MTP_OPTIONS)


@pytest.mark.parametrize(
    ("model_type", "tp_size"),
    [
        ("qwen3_5_text", 2),
        ("qwen3_5_moe_text", 1),
        ("mimo", 1),
        ("glm4_moe_lite", 1),
    ],
)
def test_auto_drafts_and_trains_the_same_function_over_the_most_frequent_tokens(
    assert_drafts_match, compute_training_logits, tmp_path, monkeypatch, model_type, tp_size
):
    monkeypatch.setattr(mtp_checkpoint, "DRAFT_VOCAB_SIZE", 24)
    model = make_model(model_type)
    reference = MtpReference(model_type, model)
    path = save_with_head(model_type, model, reference.get_checkpoint_tensors(), tmp_path)
    options = SMALL_ENGINE_OPTIONS | AUTO_OPTIONS | {"tp_size": tp_size, "placement": "trainer"}
    # Training prefills the sequence in several chunks, and runs the experts in several too.
    options |= {"chunked_prefill_size": 8, "max_running_requests": 2}
    (prompt,) = make_random_prompts(5)

    def check_rank():
        with Engine(path, **options) as engine:
            output_ids = generate_seeded(engine, [prompt], max_new_tokens=8)[0]["output_ids"]
            training_logits = compute_training_logits(engine)
            vocab_ids = get_weight_store(engine).vocab_ids.tolist()
            assert len(vocab_ids) == 24
            assert set(output_ids) <= set(vocab_ids)
            assert_drafts_match(engine, reference, prompt_length=5)
        token_ids = prompt + output_ids
        for (position, depth), logits in training_logits.items():
            if position == 9 and depth < DRAFT_DEPTH:
                expected = reference.compute_draft_logits(token_ids[:10], token_ids[10:][:depth])
                torch.testing.assert_close(logits, expected[vocab_ids], atol=1e-4, rtol=0)
                checked_depths.append(depth)

    checked_depths = []
    run_in_rank_threads(tp_size, check_rank)
    assert checked_depths == list(range(DRAFT_DEPTH))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mimo", {}),
        ("glm4_moe_lite", {}),
        pytest.param("qwen3_5_text", {"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param("qwen3_5_moe_text", {"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param("glm4_moe_lite", {"device": "cuda"}, marks=pytest.mark.gpu),
    ],
)
def test_training_raises_acceptance_and_survives_release_update_and_save(
    make_engine, tmp_path, fake_clock, fast_training, model_type, options
):
    model = make_model(model_type)
    model.state_dict()[EMBEDDING].mul_(100)
    tensors = MtpReference(model_type, model).get_checkpoint_tensors()
    path = save_checkpoint(model, tmp_path / "target", make_tiny_tokenizer())
    add_head(model_type, tensors, tmp_path / "target")
    engine = make_engine(path, **AUTO_OPTIONS | options)
    results_before = generate_seeded(engine, EVALUATION_PROMPTS, temperature=0)
    weights_before = copy_draft_weights(engine)
    engine.train_draft(0.2)
    weights = copy_draft_weights(engine)
    for name in tensors.keys() & weights.keys():
        is_trained = (
            model_type in ("mimo", "qwen3_5_text") or "shared_" in name or name == "mtp.norm.weight"
        )
        assert weights[name].equal(weights_before[name]) != is_trained, name

    release_and_reload(engine, model.state_dict() | tensors)  # The sent head is ignored.
    results = generate_seeded(engine, EVALUATION_PROMPTS, temperature=0)
    assert_same_tensors(copy_draft_weights(engine), weights)
    assert_same_samples(results, results_before)
    assert compute_acceptance_length(results) > 1.3 * compute_acceptance_length(results_before)

    for _ in range(2):
        engine.save_draft(tmp_path / "draft")
    with pytest.raises(ValueError, match="another model"):
        engine.save_draft(path)
    draft_options = {"speculative_draft_model_path": str(tmp_path / "draft")}
    resumed_engine = make_engine(path, **AUTO_OPTIONS | options | draft_options)
    resumed_results = generate_seeded(resumed_engine, EVALUATION_PROMPTS, temperature=0)
    assert_same_samples_and_verify_counts(resumed_results, results)
    engine.train_draft(0)
    engine.update_weights_from_disk(tmp_path / "draft")
    assert_same_tensors(copy_draft_weights(engine), weights)


def test_auto_uses_the_head_only_if_it_is_complete_and_small_enough(tmp_path, monkeypatch):
    model = make_model("mimo")
    tensors = MtpReference("mimo", model).get_checkpoint_tensors()

    def has_head(path, **options):
        config = EngineConfig(model_path=path, speculative_algorithm="auto", **options)
        return load_draft_model(config, read_model_info(config)).is_pretrained

    path = save_with_head("mimo", model, tensors, tmp_path / "complete")
    assert has_head(path)
    assert has_head(path, load_format="dummy")
    config_directory = tmp_path / "config_only"  # as the TRL integration writes it
    config_directory.mkdir()
    shutil.copy(tmp_path / "complete" / "config.json", config_directory)
    edit_json(config_directory / "config.json", _name_or_path=path)
    assert has_head(str(config_directory), load_format="dummy")
    assert not has_head(save_with_head("mimo", model, {}, tmp_path / "empty"))
    tensors.popitem()
    assert not has_head(save_with_head("mimo", model, tensors, tmp_path / "partial"))
    with monkeypatch.context() as patch:
        patch.setattr(mtp_checkpoint, "MAX_AUTO_PARAMETER_COUNT", 1000)
        assert not has_head(path)
    (tmp_path / "complete" / "model.safetensors").unlink()
    assert not has_head(path, load_format="dummy")
