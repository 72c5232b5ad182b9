"""DFlash and DSpark: draft logits against a reference, exact samples, and weight updates."""

import json
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine
from rollout.engine.spec_decode.dflash import checkpoint
from rollout.engine.spec_decode.training import network
from rollout.engine.spec_decode.tree_builder import TreeBuilder
from rollout.kernels.hashing import compute_prefix_hashes
from rollout.kernels.tables import PADDING_INDEX, TokenBatch
from tests.utils.dflash_formats import (
    DFLASH_FORMATS,
    DRAFT_EMBEDDING,
    TARGET_LAYER_COUNT,
    TARGET_VOCAB_SIZE,
)
from tests.utils.dflash_reference import DFlashReference
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    SAMPLING_VARIANTS,
    TREE_OPTIONS,
    UNBIASED_OPTIONS,
    assert_same_samples,
    assert_same_samples_and_verify_counts,
    assert_same_tensors,
    compute_acceptance_length,
    cycle_draft_trees,
    generate_seeded,
    get_verify_counts,
    make_predictable_model,
)
from tests.utils.draft_training import EVALUATION_PROMPTS, copy_draft_weights, release_and_reload
from tests.utils.hybrid_models import make_tiny_hybrid_model
from tests.utils.models import (
    EMBEDDING,
    LM_HEAD,
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.stepping import get_core

# The shared noise then outweighs the logits, so a random draft model's tokens are often accepted.
HIGH_TEMPERATURE = 6.0
WEIGHT_FILE = "model.safetensors"
PROMPTS = make_random_prompts(1, 9)


@pytest.fixture(scope="module")
def model():
    return make_tiny_model(num_hidden_layers=TARGET_LAYER_COUNT, vocab_size=TARGET_VOCAB_SIZE)


@pytest.fixture(scope="module")
def model_path(model, tmp_path_factory):
    return save_checkpoint(model, tmp_path_factory.mktemp("target"), make_tiny_tokenizer())


def generate_noisy(engine, prompts=PROMPTS, **sampling):
    return generate_seeded(engine, prompts, temperature=HIGH_TEMPERATURE, **sampling)


def record_draft_passes(monkeypatch):
    """Return a list that receives (logits, parent nodes, tree) for each row of each draft pass."""
    records = []
    add_nodes = TreeBuilder.add_nodes

    def record_and_add_nodes(self, logits, tree, parent_nodes, child_nodes, tokens):
        row_count = len(tokens.row) // tree.node_count
        for index in range(row_count):
            row_tokens = TokenBatch(*(column[index::row_count].tolist() for column in tokens))
            if row_tokens.row[0] != PADDING_INDEX:
                records.append((logits[index::row_count].clone(), parent_nodes, row_tokens))
        add_nodes(self, logits, tree, parent_nodes, child_nodes, tokens)

    monkeypatch.setattr(TreeBuilder, "add_nodes", record_and_add_nodes)
    return records


@pytest.mark.parametrize("format_name", DFLASH_FORMATS)
def test_draft_logits_match_reference(
    make_engine, model, model_path, tmp_path, monkeypatch, format_name
):
    draft_format = DFLASH_FORMATS[format_name]
    options = draft_format.write_files(tmp_path) | TREE_OPTIONS | UNBIASED_OPTIONS
    engine = make_engine(model_path, page_size=4, chunked_prefill_size=6, **options)
    records = record_draft_passes(monkeypatch)
    results = generate_noisy(engine, max_new_tokens=16)
    assert compute_acceptance_length(results) > 1.2

    reference = DFlashReference(draft_format, model)
    context_features_by_hash = {}
    for prompt, result in zip(PROMPTS, results, strict=True):
        token_ids = prompt + result["output_ids"]
        features = reference.compute_features(token_ids)
        for position, prefix_hash in enumerate(compute_prefix_hashes(token_ids).tolist()):
            context_features_by_hash[prefix_hash] = features[:position]
    assert len(records) > 10
    for logits, parent_nodes, tokens in records:
        active_node_count = sum(row != PADDING_INDEX for row in tokens.row)
        block_logits = reference.compute_block_logits(
            context_features=context_features_by_hash[tokens.prefix_hash[0]],
            anchor_id=tokens.token_id[0],
            block_length=min(draft_format.block_size, active_node_count),
        )
        for node, actual in zip(parent_nodes, logits, strict=True):
            if parent_nodes.stop < active_node_count:  # otherwise every child is padding
                expected = block_logits[tokens.position[node] - tokens.position[0]]
                expected = expected + reference.compute_markov_bias(tokens.token_id[node])
                torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("format_name", ["speculators-dflash", "speculators-dspark"])
def test_samples_are_exact_with_every_tree(
    make_engine, model_path, tmp_path, monkeypatch, device, format_name
):
    cycle_draft_trees(monkeypatch)
    options = DFLASH_FORMATS[format_name].write_files(tmp_path)
    params = [*SAMPLING_VARIANTS, {"temperature": HIGH_TEMPERATURE}]
    prompts = make_random_prompts(1, 2, 5, 16, 17, 3, 9, 4)
    results, expected = (
        generate_seeded(make_engine(model_path, device=device, **draft_options), prompts, params)
        for draft_options in (options, {})
    )
    assert_same_samples(results, expected)
    assert compute_acceptance_length(results) > 1


def test_cached_prefixes_keep_their_draft_kv(make_engine, model_path, tmp_path):
    options = DFLASH_FORMATS["deepspec"].write_files(tmp_path) | TREE_OPTIONS | UNBIASED_OPTIONS
    engine = make_engine(model_path, page_size=4, **options)
    (first_result,) = generate_noisy(engine, PROMPTS[1:])
    prompts = [PROMPTS[1] + first_result["output_ids"]]
    results = generate_noisy(engine, prompts)
    assert results[0]["meta_info"]["cached_tokens"] > len(PROMPTS[1])
    engine.flush_cache()
    assert_same_samples_and_verify_counts(results, generate_noisy(engine, prompts))


def test_hybrid_target_samples_are_exact(make_engine, tmp_path):
    hybrid_model = make_tiny_hybrid_model(vocab_size=TARGET_VOCAB_SIZE)
    path = save_checkpoint(hybrid_model, tmp_path / "target", make_tiny_tokenizer())
    options = DFLASH_FORMATS["z-lab"].write_files(tmp_path / "draft") | CHAIN_OPTIONS
    results = generate_noisy(make_engine(path, **options))
    assert_same_samples(results, generate_noisy(make_engine(path)))
    assert compute_acceptance_length(results) > 1.2


def test_tensor_parallel_ranks_draft_like_a_single_rank(make_engine, model_path, tmp_path):
    options = DFLASH_FORMATS["speculators-dspark"].write_files(tmp_path) | TREE_OPTIONS
    expected = generate_noisy(make_engine(model_path, **options))
    options |= SMALL_ENGINE_OPTIONS | {"tp_size": 2, "placement": "trainer"}
    results_by_rank = []

    def run_rank():
        with Engine(model_path, **options) as engine:
            results_by_rank.append(generate_noisy(engine))

    run_in_rank_threads(2, run_rank)
    assert len(results_by_rank) == 2
    for results in results_by_rank:
        assert_same_samples_and_verify_counts(results, expected)


def test_draft_weights_survive_a_release_and_take_updates(
    make_engine, model_path, tmp_path, device
):
    draft_format = DFLASH_FORMATS["deepspec"]
    options = draft_format.write_files(tmp_path) | CHAIN_OPTIONS | UNBIASED_OPTIONS
    engine = make_engine(model_path, device=device, **options)
    expected = generate_noisy(engine)
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights_from_disk(model_path)
    assert_same_samples_and_verify_counts(generate_noisy(engine), expected)

    tensors = {f"draft.{name}": tensor for name, tensor in draft_format.make_tensors().items()}
    tensors["draft.norm.weight"] *= 1000
    engine.release_memory_occupation(["kv_cache"])
    engine.update_weights_from_tensor(tensors)
    engine.resume_memory_occupation()
    results = generate_noisy(engine)
    assert_same_samples(results, expected)
    assert sum(get_verify_counts(results)) > sum(get_verify_counts(expected))

    engine.update_weights_from_disk(tmp_path)
    assert_same_samples_and_verify_counts(generate_noisy(engine), expected)
    with pytest.raises(ValueError, match="the draft model has no weight named"):
        engine.update_weights_from_tensor({"draft.midlayer.hidden_norm.weight": torch.ones(1)})


def test_checkpoint_is_read_once_at_startup(make_engine, model_path, tmp_path, monkeypatch):
    read_weights = Mock(wraps=checkpoint.read_weights)
    monkeypatch.setattr(checkpoint, "read_weights", read_weights)
    make_engine(model_path, **DFLASH_FORMATS["z-lab"].write_files(tmp_path))
    read_weights.assert_called_once_with(str(tmp_path))


def test_copies_of_target_weights_are_saved_but_not_allocated(
    make_engine, model, model_path, tmp_path
):
    copies = {DRAFT_EMBEDDING: model.state_dict()[EMBEDDING], LM_HEAD: model.state_dict()[LM_HEAD]}
    options = DFLASH_FORMATS["deepspec"].write_files(tmp_path, tensor_overrides=copies)
    engine = make_engine(model_path, **options)
    engine.update_weights_from_disk(tmp_path)
    assert get_core(engine).speculator.weight_store.device_tensors.keys().isdisjoint(copies)
    engine.save_draft(tmp_path / "saved")
    assert_same_tensors(
        load_file(tmp_path / "saved" / WEIGHT_FILE), load_file(tmp_path / WEIGHT_FILE)
    )


@pytest.mark.parametrize(
    ("format_name", "tp_size"),
    [("z-lab", 1), ("deepspec", 1), ("speculators-dflash", 1), ("speculators-dspark", 2)],
)
def test_training_logits_match_reference(
    model, model_path, tmp_path, compute_training_logits, monkeypatch, format_name, tp_size
):
    monkeypatch.setattr(network, "MAX_LOSS_VOCAB_SIZE", 40)
    draft_format = DFLASH_FORMATS[format_name]
    reference = DFlashReference(draft_format, model)
    options = SMALL_ENGINE_OPTIONS | draft_format.write_files(tmp_path) | MANUAL_TRAINING_OPTIONS
    options |= CHAIN_OPTIONS | {"tp_size": tp_size, "placement": "trainer"}

    def check_rank():
        with Engine(model_path, **options) as engine:
            output_ids = generate_noisy(engine, PROMPTS[1:], max_new_tokens=19)[0]["output_ids"]
            training_logits = compute_training_logits(engine)
        token_ids = PROMPTS[1] + output_ids
        frequencies = torch.tensor(output_ids).bincount(minlength=TARGET_VOCAB_SIZE)
        ranking = frequencies[draft_format.vocab_ids].argsort(descending=True, stable=True)
        loss_columns = ranking[:40].sort().values
        features = reference.compute_features(token_ids)
        for (position, depth), logits in training_logits.items():
            block_logits = reference.compute_block_logits(
                features[:position], token_ids[position], min(draft_format.block_size, 8)
            )
            markov_bias = reference.compute_markov_bias(token_ids[position + depth])
            expected = (block_logits[depth] + markov_bias)[loss_columns]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
            checked_depths.add(depth)

    checked_depths = set()
    run_in_rank_threads(tp_size, check_rank)
    assert checked_depths == set(range(3 if draft_format.block_size == 4 else 7))


@pytest.mark.parametrize("format_name", ["z-lab", "deepspec"])
def test_training_raises_acceptance_and_is_saved_in_the_same_format(
    make_engine, tmp_path, fake_clock, fast_training, device, format_name
):
    model = make_predictable_model(
        num_hidden_layers=TARGET_LAYER_COUNT, vocab_size=TARGET_VOCAB_SIZE
    )
    model_path = save_checkpoint(model, tmp_path / "target", make_tiny_tokenizer())
    draft_format = DFLASH_FORMATS[format_name]
    frozen_options = draft_format.write_files(tmp_path / "draft") | CHAIN_OPTIONS | UNBIASED_OPTIONS
    engine = make_engine(model_path, device=device, **frozen_options | MANUAL_TRAINING_OPTIONS)
    results_before = generate_seeded(engine, EVALUATION_PROMPTS, temperature=0)
    engine.train_draft(0.2)
    release_and_reload(engine, model)
    results = generate_seeded(engine, EVALUATION_PROMPTS, temperature=0)
    assert_same_samples(results, results_before)
    assert compute_acceptance_length(results) > 1.3 * compute_acceptance_length(results_before)

    for _ in range(2):
        engine.save_draft(tmp_path / "saved")
    with pytest.raises(ValueError, match="another model"):
        engine.save_draft(model_path)
    assert json.loads((tmp_path / "saved" / "config.json").read_text()) == draft_format.config
    weights = copy_draft_weights(engine)
    saved_tensors = load_file(tmp_path / "saved" / WEIGHT_FILE)
    assert_same_tensors(saved_tensors, draft_format.make_tensors() | weights)
    frozen_options["speculative_draft_model_path"] = str(tmp_path / "saved")
    frozen_engine = make_engine(model_path, device=device, **frozen_options)
    assert_same_samples_and_verify_counts(
        generate_seeded(frozen_engine, EVALUATION_PROMPTS, temperature=0), results
    )


@pytest.mark.parametrize(
    ("format_name", "config_overrides", "options", "message"),
    [
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, {}, "DFlash2DraftModel"),
        ("z-lab", {"model_type": "gemma4_text"}, {}, "model_type='gemma4_text'"),
        ("z-lab", {"projector_type": "domino"}, {}, "projector_type='domino'"),
        ("z-lab", {"block_size": None}, {}, "block_size"),
        ("deepspec", {}, {"speculative_algorithm": "EAGLE3"}, "'DFLASH' or 'DSPARK'"),
        ("deepspec", {"markov_head_type": "rnn"}, {}, "markov_head_type='rnn'"),
        ("deepspec", {"mask_token_id": TARGET_VOCAB_SIZE}, {}, "mask_token_id"),
        ("deepspec", {"target_layer_ids": [0, 3]}, {}, "target_layer_ids"),
        ("deepspec", {"target_layer_ids": [0]}, {}, "fc.weight has shape"),
        ("speculators-dflash", {"speculators_model_type": "dflash2"}, {}, "'dflash2'"),
        ("speculators-dflash", {}, {"speculative_num_steps": 4}, "predicts only 3"),
    ],
)
def test_unsupported_checkpoints_are_rejected(
    make_engine, model_path, tmp_path, format_name, config_overrides, options, message
):
    draft_options = DFLASH_FORMATS[format_name].write_files(tmp_path, config_overrides)
    with pytest.raises(ValueError, match=message):
        make_engine(model_path, **draft_options | options)
