"""Online draft training: its effect, and its interaction with generation and memory releases."""

import math
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rollout.engine.spec_decode.speculator import Speculator
from rollout.engine.spec_decode.training import sizes
from rollout.engine.spec_decode.training import trainer as trainer_module
from rollout.engine.spec_decode.training.session import TRAIN_STEP_GRAPH_KEY, TrainingSession
from rollout.engine.spec_decode.training.trainer import DraftTrainer
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    assert_same_samples,
    assert_same_samples_and_verify_counts,
    assert_same_tensors,
    compute_acceptance_length,
    cycle_draft_trees,
    generate_seeded,
)
from tests.utils.draft_training import (
    CONTINUOUS_TRAINING_OPTIONS,
    EVALUATION_PROMPTS,
    copy_draft_weights,
    get_trainer,
    release_and_reload,
    run_training_steps,
)
from tests.utils.models import LM_HEAD, VOCAB_LIMIT, make_random_prompts
from tests.utils.stepping import get_core


def get_global_random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def test_training_raises_acceptance_length_without_changing_samples(
    make_engine, target_path, trained_draft
):
    length_before = compute_acceptance_length(trained_draft.results_before)
    assert compute_acceptance_length(trained_draft.results_after) > 1.15 * length_before
    expected = generate_seeded(make_engine(target_path), EVALUATION_PROMPTS)
    assert_same_samples(trained_draft.results_before, expected)
    assert_same_samples(trained_draft.results_after, expected)


@pytest.mark.slow
def test_loss_decreases_within_one_interval_in_bfloat16(
    make_engine, device, fake_clock, monkeypatch
):
    monkeypatch.setattr(sizes, "CPU_BATCH_TOKEN_COUNT", 64)  # bfloat16 is slow on a CPU
    losses = []
    get_losses = TrainingSession.get_losses

    def record_losses(self):
        losses.extend(get_losses(self))
        return get_losses(self)

    monkeypatch.setattr(TrainingSession, "get_losses", record_losses)
    engine = make_engine(device=device, dtype="bfloat16", **MANUAL_TRAINING_OPTIONS)
    engine.rollout(make_random_prompts(5, 5), max_new_tokens=20, ignore_eos=True)
    engine.train_draft(0.3)
    assert get_trainer(engine).step_count == len(losses)
    assert losses[-1] < 0.8 * losses[0]


def test_trained_weights_survive_release_and_can_be_saved_while_released(
    training_engine, target_model, tmp_path
):
    run_training_steps(training_engine, 2)
    training_engine.flush_cache()
    expected_results = generate_seeded(training_engine, EVALUATION_PROMPTS)
    expected_weights = copy_draft_weights(training_engine)
    training_engine.release_memory_occupation()
    training_engine.save_draft(tmp_path)
    saved_weights = load_file(tmp_path / "model.safetensors")
    del saved_weights["t2d"]
    assert_same_tensors(saved_weights, expected_weights)

    release_and_reload(training_engine, target_model)
    results = generate_seeded(training_engine, EVALUATION_PROMPTS)
    assert_same_samples_and_verify_counts(results, expected_results)
    assert_same_tensors(copy_draft_weights(training_engine), expected_weights)


def test_release_does_not_change_later_training(make_engine, target_path, target_model):
    released_engine = make_engine(target_path, **MANUAL_TRAINING_OPTIONS)
    reference_engine = make_engine(target_path, **MANUAL_TRAINING_OPTIONS)
    for engine in (released_engine, reference_engine):
        generate_seeded(engine, EVALUATION_PROMPTS)
        run_training_steps(engine, 2)
    release_and_reload(released_engine, target_model)
    for engine in (released_engine, reference_engine):
        run_training_steps(engine, 2)
    assert_same_tensors(copy_draft_weights(released_engine), copy_draft_weights(reference_engine))


def test_adaptive_engine_trains_and_drafts_across_releases_on_each_device(
    make_engine, target_path, target_model, device, monkeypatch
):
    cycle_draft_trees(monkeypatch)
    options = {"device": device, "chunked_prefill_size": 256}
    expected = generate_seeded(make_engine(target_path, **options), EVALUATION_PROMPTS)
    engine = make_engine(target_path, **MANUAL_TRAINING_OPTIONS, **options)
    trainer = get_trainer(engine)
    assert_same_samples(generate_seeded(engine, EVALUATION_PROMPTS), expected)
    for expected_step_count in (5, 10):
        run_training_steps(engine, 5)
        expected_weights = copy_draft_weights(engine)
        assert trainer.model.optimizer.weights.is_cpu, "an idle engine holds no training memory"
        assert TRAIN_STEP_GRAPH_KEY not in get_core(engine).model_runner.graph_cache.graph_keys
        release_and_reload(engine, target_model)
        assert_same_samples(generate_seeded(engine, EVALUATION_PROMPTS), expected)
        assert_same_tensors(copy_draft_weights(engine), expected_weights)
        assert trainer.step_count == expected_step_count
        assert engine.last_report.accepted_drafts > 0


def test_target_lm_head_update_is_copied_to_draft_model_and_saved(
    training_engine, target_model, tmp_path
):
    weights_before = copy_draft_weights(training_engine)
    lm_head = target_model.state_dict()[LM_HEAD].flip(0)
    training_engine.update_weights_from_tensor({LM_HEAD: lm_head})
    generate_seeded(training_engine, EVALUATION_PROMPTS)
    expected_weights = weights_before | {LM_HEAD: lm_head[:VOCAB_LIMIT]}
    assert_same_tensors(copy_draft_weights(training_engine), expected_weights)
    training_engine.save_draft(tmp_path)
    assert_same_tensors(load_file(tmp_path / "model.safetensors")[LM_HEAD], lm_head[:VOCAB_LIMIT])


def test_training_preserves_callers_torch_modes_autograd_graph_and_random_state(
    make_engine, target_path, trained_draft, monkeypatch
):
    monkeypatch.setattr(trainer_module, "MIN_CPU_INTERVAL_SECONDS", 1e-6)
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    expected_random_states = get_global_random_states()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        engine = make_engine(target_path, **CONTINUOUS_TRAINING_OPTIONS)
        results = generate_seeded(engine, EVALUATION_PROMPTS)
        assert_same_samples(results, trained_draft.results_before)
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")
        assert not torch.is_grad_enabled()
    assert get_trainer(engine).step_count > 0
    assert 0 < engine.last_report.draft_training_seconds < engine.last_report.seconds
    assert get_global_random_states() == expected_random_states
    assert weight.grad is None
    assert torch.autograd.grad(loss, weight)[0].tolist() == [2, 2]


@pytest.mark.parametrize("max_total_tokens", [180, 4096])
def test_training_while_requests_are_running_does_not_change_samples(
    make_engine, target_path, device, monkeypatch, max_total_tokens
):
    kv_token_counts = []  # of the running requests, at the start of each training interval
    train_for = DraftTrainer.train_for

    def get_budget_for_four_intervals(self):
        is_decoding = get_core(engine).get_status().device_seconds["decode"] > 0
        return 1e-6 if is_decoding and len(kv_token_counts) < 4 else 0

    def record_and_train(self, *args, **kwargs):
        kv_token_counts.append(get_core(engine).scheduler.kv_token_count)
        train_for(self, *args, **kwargs)

    monkeypatch.setattr(Speculator, "get_training_budget_seconds", get_budget_for_four_intervals)
    monkeypatch.setattr(DraftTrainer, "train_for", record_and_train)
    monkeypatch.setattr("rollout.engine.core.MIN_MID_ROLLOUT_TRAINING_SECONDS", 1e-6)
    options = CONTINUOUS_TRAINING_OPTIONS | CHAIN_OPTIONS
    engine = make_engine(
        target_path, device=device, page_size=4, max_total_tokens=max_total_tokens, **options
    )
    params = [{"max_new_tokens": count} for count in (2, 90, 90, 2)]
    assert_same_samples(
        generate_seeded(engine, EVALUATION_PROMPTS, params),
        generate_seeded(make_engine(target_path, device=device), EVALUATION_PROMPTS, params),
    )
    assert kv_token_counts[0] > 0
    assert get_trainer(engine).step_count > 0


@pytest.mark.parametrize(("free_page_count", "expected_step_count"), [(0, 0), (2, 1)])
def test_training_uses_only_free_pages_and_returns_them(
    training_engine, free_page_count, expected_step_count
):
    trainer = get_trainer(training_engine)
    core = get_core(training_engine)
    with core.scheduler.lease_pages() as lease:
        lease.allocate_pages(lease.available_page_count - free_page_count)
        trainer.time_budget.consume_budget(-0.03)
        trainer.train_for(0, lease, [], is_budgeted=True)
        assert lease.available_page_count == free_page_count
    core.check_invariants()
    assert trainer.step_count == expected_step_count
    if expected_step_count == 0:
        assert trainer.time_budget.available_seconds == 0


def test_zero_training_share_disables_automatic_training(training_engine):
    generate_seeded(training_engine, EVALUATION_PROMPTS)
    assert training_engine.last_report.draft_training_seconds == 0
    assert get_trainer(training_engine).step_count == 0


def test_train_draft_raises_for_invalid_seconds_or_engine_state(make_engine, training_engine):
    for seconds in (-1, math.nan, math.inf, "1"):
        with pytest.raises(ValueError, match="seconds"):
            training_engine.train_draft(seconds)
    training_engine.release_memory_occupation()
    for engine, message in (
        (training_engine, "released"),
        (make_engine(), "no draft model"),
        (make_engine(**MANUAL_TRAINING_OPTIONS), "replay buffer is empty"),
    ):
        with pytest.raises(RuntimeError, match=message):
            engine.train_draft(0)
