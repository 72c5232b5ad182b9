"""Every published EAGLE format, against a reference implementation and the training model."""

import json

import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine
from rollout.engine.spec_decode.eagle import sharding
from rollout.engine.spec_decode.eagle.eagle3 import Eagle3Model
from rollout.engine.spec_decode.training import attention
from rollout.engine.spec_decode.training.feature_buffer import TrainingBatch
from rollout.engine.spec_decode.training.model import TrainableDraftModel
from tests.utils.draft_models import (
    AUX_LAYER_IDS_KEY,
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    assert_same_samples,
    generate_seeded,
    get_drafts_by_prefix_length,
    make_draft_options,
    record_drafts,
)
from tests.utils.draft_training import copy_draft_weights, get_network
from tests.utils.eagle_formats import (
    ALL_CHECKPOINTS,
    DRAFT_EMBEDDING,
    DRAFT_VOCAB_IDS,
    DRAFT_VOCAB_SIZE,
    EAGLE3_CHECKPOINTS,
    TARGET_LAYER_COUNT,
    CheckpointContents,
)
from tests.utils.eagle_reference import EagleReference
from tests.utils.models import (
    EMBEDDING,
    LM_HEAD,
    SMALL_ENGINE_OPTIONS,
    VOCAB_SIZE,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.stepping import get_core


@pytest.fixture(scope="module")
def deep_model():
    return make_tiny_model(num_hidden_layers=TARGET_LAYER_COUNT)


@pytest.fixture(scope="module")
def deep_model_path(deep_model, tmp_path_factory):
    return save_checkpoint(deep_model, tmp_path_factory.mktemp("deep"), make_tiny_tokenizer())


@pytest.fixture
def draft_directory(tmp_path):
    return tmp_path / "draft"


@pytest.fixture
def make_eagle_engine(make_engine, deep_model_path, draft_directory):
    def make_eagle_engine(contents, **options):
        draft_options = make_draft_options(contents.write_files(draft_directory))
        return make_engine(deep_model_path, page_size=4, **draft_options | options)

    return make_eagle_engine


def record_greedy_drafts(engine, monkeypatch, max_new_tokens=12):
    """Return a greedy sequence, and the draft tokens of each step by the length before it."""
    (prompt,) = make_random_prompts(7)
    all_drafts = record_drafts(monkeypatch)
    (result,) = generate_seeded(engine, [prompt], temperature=0, max_new_tokens=max_new_tokens)
    token_ids = prompt + result["output_ids"]
    drafts = get_drafts_by_prefix_length(all_drafts, token_ids)
    assert len(drafts) >= 4
    return token_ids, drafts


@pytest.mark.parametrize("format_name", ALL_CHECKPOINTS)
def test_draft_tokens_match_reference(make_eagle_engine, deep_model, monkeypatch, format_name):
    contents = ALL_CHECKPOINTS[format_name]
    engine = make_eagle_engine(
        contents, speculative_eagle_topk=2, speculative_num_draft_tokens=6, **CHAIN_OPTIONS
    )
    (tree,) = get_core(engine).speculator.controller.candidate_trees
    token_ids, drafts = record_greedy_drafts(engine, monkeypatch)
    reference = EagleReference(contents, deep_model)
    features = reference.compute_features(token_ids)
    for length, draft_ids in drafts.items():
        assert draft_ids == reference.grow_greedy_tree(features, token_ids[:length], tree)


@pytest.mark.parametrize("format_name", ["eagle1", "two-layers"])
def test_sharded_lm_head_and_mlp_propose_the_drafts_of_one_rank(
    make_engine, deep_model_path, draft_directory, monkeypatch, format_name
):
    monkeypatch.setattr(sharding, "MIN_SAVED_BYTES", 0)
    draft_path = ALL_CHECKPOINTS[format_name].write_files(draft_directory)
    options = make_draft_options(draft_path) | {
        "speculative_num_steps": 2,
        "speculative_eagle_topk": 2,
        "speculative_num_draft_tokens": 4,
        "speculative_disable_ngram_bias": False,
    }
    prompts = [[7, 81, 7, 81, 7]]
    drafts = record_drafts(monkeypatch)
    expected = generate_seeded(make_engine(deep_model_path, **options), prompts, max_new_tokens=12)
    expected_drafts = drafts.copy()
    drafts.clear()
    options |= SMALL_ENGINE_OPTIONS | {"placement": "trainer", "tp_size": 2}

    def check_rank():
        with Engine(deep_model_path, **options) as engine:
            drafter = get_core(engine).model_runner.drafter
            assert drafter._lm_head.columns is not None
            assert all(isinstance(layer.ffn, sharding.ShardedMLP) for layer in drafter._layers)
            assert_same_samples(generate_seeded(engine, prompts, max_new_tokens=12), expected)

    run_in_rank_threads(2, check_rank)
    assert len(drafts) >= 4
    assert drafts == expected_drafts


@pytest.mark.parametrize("format_name", EAGLE3_CHECKPOINTS)
def test_draft_logits_match_reference(make_eagle_engine, deep_model, monkeypatch, format_name):
    contents = EAGLE3_CHECKPOINTS[format_name]
    engine = make_eagle_engine(contents, **CHAIN_OPTIONS)
    recorded_logits = []
    compute_logits = Eagle3Model.compute_logits

    def compute_and_record(self, layer_output, activations, target, out, context):
        compute_logits(self, layer_output, activations, target, out, context)
        recorded_logits.append(out[0].clone())

    monkeypatch.setattr(Eagle3Model, "compute_logits", compute_and_record)
    (prompt,) = make_random_prompts(11)
    generate_seeded(engine, [prompt], temperature=0, max_new_tokens=4)
    reference = EagleReference(contents, deep_model)
    features = reference.compute_features(prompt)
    draft_ids = []
    for depth in range(CHAIN_OPTIONS["speculative_num_steps"]):
        expected = reference.compute_draft_logits(features, prompt, draft_ids)
        torch.testing.assert_close(recorded_logits[depth], expected, atol=1e-4, rtol=0)
        draft_ids.append(int(reference.sort_token_ids(expected)[0]))


@pytest.mark.parametrize("format_name", EAGLE3_CHECKPOINTS)
@pytest.mark.slow
def test_training_model_predicts_same_draft_tokens_as_inference(
    make_eagle_engine, deep_model, monkeypatch, format_name
):
    contents = EAGLE3_CHECKPOINTS[format_name]
    pass_count = len(attention.PASS_BATCH_DIVISORS)
    monkeypatch.setattr(attention, "PASS_BATCH_DIVISORS", (1,) * pass_count)
    engine = make_eagle_engine(
        contents, speculative_num_steps=pass_count, **MANUAL_TRAINING_OPTIONS
    )
    token_ids, drafts = record_greedy_drafts(engine, monkeypatch, max_new_tokens=14)
    reference = EagleReference(contents, deep_model)
    weights = copy_draft_weights(engine)
    for length, draft_ids in drafts.items():
        sequence = token_ids[:length] + draft_ids
        positions = torch.arange(1, len(sequence))
        batch = TrainingBatch(
            token_ids=None,
            embeddings=reference.embed_tokens(sequence[1:]),
            aux_hidden_states=reference.compute_features(sequence)[:-1],
            final_hidden_states=None,
            window_starts=torch.zeros_like(positions),
            positions=positions,
            span_offsets=None,
            importance_weights=torch.ones_like(positions),
        )
        last_token_index = length - 2  # the batch starts at position 1
        predicted_ids = []
        passes = get_network(engine).compute_passes(batch, weights)
        for depth, (hidden_states, _) in enumerate(passes[: len(draft_ids)]):
            logits = reference.apply_lm_head(hidden_states[last_token_index + depth])
            predicted_ids.append(int(reference.sort_token_ids(logits)[0]))
        assert predicted_ids == draft_ids


@pytest.mark.parametrize("format_name", EAGLE3_CHECKPOINTS)
@pytest.mark.slow
def test_saved_checkpoint_gives_same_draft_tokens(
    make_eagle_engine, make_engine, deep_model_path, monkeypatch, tmp_path, format_name
):
    engine = make_eagle_engine(EAGLE3_CHECKPOINTS[format_name], **CHAIN_OPTIONS)
    engine.save_draft(tmp_path / "saved")
    saved_config = json.loads((tmp_path / "saved" / "config.json").read_text())
    expected_layer_ids = list(EAGLE3_CHECKPOINTS[format_name].aux_layer_ids)
    assert saved_config[AUX_LAYER_IDS_KEY] == expected_layer_ids, "vLLM reads these ids"
    sglang_layer_ids = saved_config["eagle_config"][AUX_LAYER_IDS_KEY]
    assert [layer_id + 1 for layer_id in sglang_layer_ids] == expected_layer_ids
    reloaded_engine = make_engine(
        deep_model_path, **make_draft_options(tmp_path / "saved"), **CHAIN_OPTIONS
    )
    expected = record_greedy_drafts(engine, monkeypatch)
    assert record_greedy_drafts(reloaded_engine, monkeypatch) == expected


@pytest.mark.parametrize(
    "format_name",
    ["llama-sliding-window", "fc-bias", "own-embedding", "two-layers", "vllm-layer-ids-no-lm-head"],
)
def test_published_variant_continues_training(
    make_eagle_engine, deep_model, monkeypatch, tmp_path, format_name
):
    contents = EAGLE3_CHECKPOINTS[format_name]
    engine = make_eagle_engine(contents, **MANUAL_TRAINING_OPTIONS, **CHAIN_OPTIONS)
    token_ids, _ = record_greedy_drafts(engine, monkeypatch)
    weights_before = copy_draft_weights(engine)
    batches = []
    train_step = TrainableDraftModel.train_step

    def record_and_train(self, batch, *lm_heads):
        batches.append(batch)
        train_step(self, batch, *lm_heads)

    monkeypatch.setattr(TrainableDraftModel, "train_step", record_and_train)
    engine.train_draft(0)
    batch_ids = torch.tensor(token_ids)[batches[0].positions]
    assert batches[0].embeddings.equal(EagleReference(contents, deep_model).embed_tokens(batch_ids))
    for name, weight in copy_draft_weights(engine).items():
        is_frozen = name in (DRAFT_EMBEDDING, LM_HEAD, "d2t")
        assert weight.equal(weights_before[name]) == is_frozen, name
    for _ in range(2):
        engine.save_draft(tmp_path / "saved")
    engine.update_weights_from_disk(str(tmp_path / "saved"))


def test_two_layers_draft_alike_after_chunked_prefill_and_cache_hit(make_eagle_engine, monkeypatch):
    contents = EAGLE3_CHECKPOINTS["two-layers"]
    expected = record_greedy_drafts(make_eagle_engine(contents, **CHAIN_OPTIONS), monkeypatch)
    engine = make_eagle_engine(contents, chunked_prefill_size=4, **CHAIN_OPTIONS)
    for _ in range(2):
        assert record_greedy_drafts(engine, monkeypatch) == expected


def test_omitted_lm_head_is_saved_once_copied_from_target(make_eagle_engine, deep_model, tmp_path):
    engine = make_eagle_engine(EAGLE3_CHECKPOINTS["no-lm-head"])
    engine.save_draft(tmp_path / "saved")
    assert LM_HEAD not in load_file(tmp_path / "saved" / "model.safetensors")
    generate_seeded(engine, make_random_prompts(3), max_new_tokens=1)
    engine.save_draft(tmp_path / "saved")
    saved_lm_head = load_file(tmp_path / "saved" / "model.safetensors")[LM_HEAD]
    assert saved_lm_head.equal(deep_model.state_dict()[LM_HEAD][DRAFT_VOCAB_IDS])


def test_copy_of_target_embedding_is_not_stored(make_eagle_engine, deep_model, draft_directory):
    contents = EAGLE3_CHECKPOINTS["own-embedding"]
    embedding = deep_model.state_dict()[EMBEDDING].bfloat16()
    engine = make_eagle_engine(
        contents._replace(tensors=contents.tensors | {DRAFT_EMBEDDING: embedding})
    )
    assert DRAFT_EMBEDDING not in copy_draft_weights(engine)
    engine.update_weights_from_disk(str(draft_directory))
    engine.update_weights_from_tensor({f"draft.{DRAFT_EMBEDDING}": embedding})


@pytest.mark.parametrize(
    ("config_changes", "tensor_changes", "message"),
    [
        ({"hidden_size": 64}, {}, "hidden_size is 64"),
        ({"target_hidden_size": 256}, {}, "target_hidden_size is 256"),
        ({"vocab_size": 256}, {}, "vocab_size is 256"),
        ({"num_hidden_layers": 2}, {}, "missing tensors: layers.1."),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers is 1000000000"),
        ({"layer_types": ["linear_attention"]}, {}, "layer_types is .*linear_attention"),
        ({"layer_types": ["sliding_attention"], "sliding_window": -1}, {}, "sliding_window is -1"),
        ({}, {DRAFT_EMBEDDING: torch.ones(2, 2)}, "embed_tokens.weight has shape"),
        ({"model_type": "mixtral"}, {}, "experts"),
        ({AUX_LAYER_IDS_KEY: [1, 2, 9]}, {}, AUX_LAYER_IDS_KEY),
        ({AUX_LAYER_IDS_KEY: [1, 2]}, {}, "fc.weight has shape"),
        ({"fc_norm": True}, {}, "missing tensors: fc_norm.0.weight"),
        ({}, {"d2t": None}, "missing tensors: d2t"),
        ({}, {"d2t": torch.full((DRAFT_VOCAB_SIZE,), VOCAB_SIZE - 1)}, "d2t maps .* outside"),
        ({}, {"extra.weight": torch.ones(1)}, "unexpected tensor extra.weight"),
    ],
)
def test_incompatible_checkpoint_raises_value_error(
    make_eagle_engine, config_changes, tensor_changes, message
):
    valid_contents = EAGLE3_CHECKPOINTS["original"]
    tensors = valid_contents.tensors | tensor_changes
    contents = CheckpointContents(
        config=valid_contents.config | config_changes,
        tensors={name: tensor for name, tensor in tensors.items() if tensor is not None},
    )
    with pytest.raises(ValueError, match=f"speculative_draft_model_path.*{message}"):
        make_eagle_engine(contents)


def test_eagle1_model_cannot_be_trained_or_saved(make_eagle_engine, tmp_path):
    contents = ALL_CHECKPOINTS["eagle1"]
    with pytest.raises(ValueError, match="cannot train"):
        make_eagle_engine(contents, speculative_algorithm="auto")
    engine = make_eagle_engine(contents, speculative_algorithm="EAGLE")
    with pytest.raises(RuntimeError, match="cannot be saved"):
        engine.save_draft(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="'auto'"):
        engine.train_draft(0)
