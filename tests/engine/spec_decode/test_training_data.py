"""The data path of draft training: replay buffer, feature extraction and batch packing."""

import numpy as np
import pytest
import torch

from rollout.engine.model_runner.model_runner import ModelRunner
from rollout.engine.request import Sample
from rollout.engine.spec_decode.eagle.initialization import build_default_config
from rollout.engine.spec_decode.speculator import Speculator
from rollout.engine.spec_decode.training import attention, feature_recorder
from rollout.engine.spec_decode.training import replay_buffer as replay_buffer_module
from rollout.engine.spec_decode.training.feature_buffer import (
    USES_PER_WINDOW,
    FeatureBuffer,
    TrainingBatch,
)
from rollout.engine.spec_decode.training.model import TrainableDraftModel
from rollout.engine.spec_decode.training.replay_buffer import MAX_WINDOW_TOKEN_COUNT, ReplayBuffer
from rollout.engine.spec_decode.training.sizes import CPU_BATCH_TOKEN_COUNT
from tests.utils.assertions import assert_close
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    TREE_OPTIONS,
    generate_seeded,
)
from tests.utils.draft_training import copy_draft_weights, get_network, run_training_steps
from tests.utils.models import HIDDEN_SIZE, VOCAB_LIMIT, make_random_prompts
from tests.utils.scheduling import make_request
from tests.utils.stepping import get_model_info


@pytest.fixture
def recorded_batches(monkeypatch):
    """Receives the batch of each training step, which is not executed."""
    batches = []
    monkeypatch.setattr(
        TrainableDraftModel, "train_step", lambda self, batch, *lm_heads: batches.append(batch)
    )
    return batches


def assert_batch_has_target_features(batch, engine, target_model, token_ids):
    output = target_model.model(token_ids[None], output_hidden_states=True)
    hidden_states = [layer_input[0].detach() for layer_input in output.hidden_states]
    assert batch.token_ids.tolist() == token_ids[batch.positions].tolist()
    assert_close(batch.embeddings, hidden_states[0][batch.positions])
    has_loss = batch.span_offsets >= 0
    assert_close(batch.final_hidden_states[has_loss], hidden_states[-1][batch.positions[has_loss]])
    draft_config = build_default_config(get_model_info(engine).spec, VOCAB_LIMIT)
    first_aux_hidden_states = hidden_states[draft_config.aux_layer_ids[0]][batch.positions - 1]
    eps = target_model.config.rms_norm_eps
    expected = torch.rms_norm(first_aux_hidden_states, [HIDDEN_SIZE], eps=eps)
    assert_close(batch.aux_hidden_states[:, :HIDDEN_SIZE], expected)


def test_replay_buffer_evicts_oldest_sequences_and_samples_without_replacement(monkeypatch):
    monkeypatch.setattr(replay_buffer_module, "MAX_REPLAY_TOKEN_COUNT", 200)
    replay_buffer = ReplayBuffer(VOCAB_LIMIT, sliding_window=0, seed=0)
    request = make_request([99], max_new_tokens=99)
    for token_id in range(60):
        token_ids = np.array([99] + [token_id] * 27, np.int32)
        replay_buffer.add_samples([Sample(request=request, token_ids=token_ids)])
    expected_ids = list(range(53, 60))
    assert len(replay_buffer) == 7
    assert replay_buffer.get_most_frequent_ids(7).tolist() == expected_ids
    for _ in range(2):
        epoch = [replay_buffer.sample_sequence() for _ in range(7)]
        assert sorted(sequence.token_ids[-1] for sequence in epoch) == expected_ids


def test_batch_holds_target_hidden_states_after_chunked_prefill(
    make_engine, target_path, target_model, recorded_batches
):
    engine = make_engine(target_path, chunked_prefill_size=64, **MANUAL_TRAINING_OPTIONS)
    (prompt,) = make_random_prompts(400)
    token_ids = torch.tensor(prompt + generate_seeded(engine, [prompt])[0]["output_ids"])
    run_training_steps(engine, 1)
    (batch,) = recorded_batches
    assert set(batch.positions[batch.span_offsets >= 0].tolist()) == set(range(399, 420))
    assert batch.importance_weights[batch.window_starts == 0].sum() == 419
    assert (batch.positions[0], batch.importance_weights[0]) == (1, 1)

    assert_batch_has_target_features(batch, engine, target_model, token_ids)


@pytest.mark.parametrize("options", [CHAIN_OPTIONS, TREE_OPTIONS], ids=["chain", "tree"])
def test_training_reads_hidden_states_that_decoding_saved(
    make_engine, target_path, target_model, recorded_batches, monkeypatch, options
):
    monkeypatch.setattr(Speculator, "get_training_budget_seconds", lambda _: 0)
    monkeypatch.setattr(ModelRunner, "prefill_for_training", pytest.fail)
    # Scaled down, so that a short response has a second window.
    monkeypatch.setattr(feature_recorder, "MAX_WINDOW_TOKEN_COUNT", 100)
    monkeypatch.setattr(feature_recorder, "LOCAL_CONTEXT_LENGTH", 8)
    monkeypatch.setattr(feature_recorder, "MIN_LATER_WINDOW_OFFSET", 0)
    engine = make_engine(target_path, speculative_algorithm="auto", **options)
    (prompt,) = make_random_prompts(40)
    # The duplicate has the same tokens, but no prefill of its own.
    results = generate_seeded(engine, [prompt, prompt], max_new_tokens=150, temperature=100)
    assert engine.last_report.accepted_drafts > 0
    run_training_steps(engine, 1)
    (batch,) = recorded_batches
    loss_positions = batch.positions[batch.span_offsets >= 0]
    assert loss_positions.min() == 39
    assert loss_positions.max() == 188
    token_ids = torch.tensor(prompt + results[0]["output_ids"])
    assert_batch_has_target_features(batch, engine, target_model, token_ids)


def test_window_output_does_not_depend_on_other_windows_in_batch(training_engine, monkeypatch):
    network = get_network(training_engine)
    weights = copy_draft_weights(training_engine)
    start = 100
    end = start + MAX_WINDOW_TOKEN_COUNT
    token_count = 2 * end
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(token_count, 4 * HIDDEN_SIZE, generator=generator)
    window_lengths = torch.tensor([start, end - start, token_count - end])
    window_starts = torch.tensor([0, start, end]).repeat_interleave(window_lengths)
    positions = torch.arange(token_count) - window_starts + 1
    packed_batch = TrainingBatch(
        token_ids=positions,
        embeddings=features[:, :HIDDEN_SIZE],
        aux_hidden_states=features[:, HIDDEN_SIZE:],
        final_hidden_states=features[:, :HIDDEN_SIZE],
        window_starts=window_starts,
        positions=positions,
        span_offsets=positions,
        importance_weights=1 + positions % 3,
    )
    single_batch = TrainingBatch(*(field[start:end] for field in packed_batch))
    single_batch = single_batch._replace(window_starts=single_batch.window_starts - start)

    monkeypatch.setattr(attention, "PASS_BATCH_DIVISORS", (1, 2, 2))
    packed_passes = network.compute_passes(packed_batch, weights)
    monkeypatch.setattr(attention, "PASS_BATCH_DIVISORS", (1, 1, 1))
    single_passes = network.compute_passes(single_batch, weights)
    for depth, (packed, single) in enumerate(zip(packed_passes, single_passes, strict=True)):
        assert_close(packed.hidden_states[start + depth : end], single.hidden_states[depth:])


def test_extracted_features_are_reused_by_several_steps(
    training_engine, fake_clock, recorded_batches, monkeypatch
):
    extracted_token_counts = []
    reserve_slots = FeatureBuffer.reserve_slots

    def reserve_and_count_slots(self, slot_count):
        extracted_token_counts.append(slot_count)
        return reserve_slots(self, slot_count)

    monkeypatch.setattr(FeatureBuffer, "reserve_slots", reserve_and_count_slots)
    training_engine.train_draft(0.2)
    uses_per_token = 20 * CPU_BATCH_TOKEN_COUNT / sum(extracted_token_counts)
    assert USES_PER_WINDOW / 2 < uses_per_token <= USES_PER_WINDOW
