"""Recovery of draft training from divergence and from out-of-memory errors."""

import math

import pytest
import torch

from rollout.engine.spec_decode.training import trainer as trainer_module
from rollout.engine.spec_decode.training.model import TrainableDraftModel
from rollout.engine.spec_decode.training.sizes import CPU_BATCH_TOKEN_COUNT
from tests.utils.draft_models import (
    MANUAL_TRAINING_OPTIONS,
    assert_same_samples,
    assert_same_samples_and_verify_counts,
    assert_same_tensors,
    generate_seeded,
)
from tests.utils.draft_training import (
    CONTINUOUS_TRAINING_OPTIONS,
    EVALUATION_PROMPTS,
    copy_draft_weights,
    get_trainer,
    run_training_steps,
)
from tests.utils.stepping import get_core


def test_nan_weights_are_rolled_back(training_engine, caplog):
    trainer = get_trainer(training_engine)
    run_training_steps(training_engine, 1)
    training_engine.flush_cache()
    expected_results = generate_seeded(training_engine, EVALUATION_PROMPTS)
    expected_weights = copy_draft_weights(training_engine)
    trainer.model.optimizer.weights[0] = math.nan

    # Training is skipped under anomaly detection, and ignores the caller's saved-tensor hooks.
    with torch.autograd.set_detect_anomaly(True):
        run_training_steps(training_engine, 1)
    assert trainer.learning_rate_scale == 1
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        run_training_steps(training_engine, 1)
    assert "diverged" in caplog.text
    assert trainer.learning_rate_scale == 0.5
    assert_same_tensors(copy_draft_weights(training_engine), expected_weights)
    training_engine.flush_cache()
    results = generate_seeded(training_engine, EVALUATION_PROMPTS)
    assert_same_samples_and_verify_counts(results, expected_results)

    run_training_steps(training_engine, 1)
    assert trainer.step_count == 2
    assert not copy_draft_weights(training_engine)["fc.weight"].equal(expected_weights["fc.weight"])


def test_finite_loss_spike_in_single_step_interval_is_rolled_back(training_engine):
    run_training_steps(training_engine, 1)
    expected_weights = copy_draft_weights(training_engine)
    optimizer = get_trainer(training_engine).model.optimizer
    optimizer.unflatten_weights(optimizer.weights)["norm.weight"].mul_(1000)
    run_training_steps(training_engine, 1)
    assert_same_tensors(copy_draft_weights(training_engine), expected_weights)


def test_rollback_halves_learning_rate_and_later_steps_raise_it(make_engine):
    engine = make_engine(**MANUAL_TRAINING_OPTIONS)
    engine.rollout([1, 2], n=2, max_new_tokens=20, ignore_eos=True)
    run_training_steps(engine, 1)
    trainer = get_trainer(engine)
    trainer.step_count = 10_000
    trainer.model.optimizer.weights.fill_(torch.nan)
    run_training_steps(engine, 1)
    assert trainer.learning_rate_scale == 0.5
    assert trainer.model is None

    run_training_steps(engine, 1)
    optimizer = trainer.model.optimizer
    assert optimizer.step_count > 10_000
    assert 0.5 < optimizer.learning_rate_scale < 1


def test_oom_in_automatic_training_does_not_fail_generation(
    make_engine, target_path, trained_draft, monkeypatch
):
    def raise_oom(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(TrainableDraftModel, "train_step", raise_oom)
    monkeypatch.setattr(trainer_module, "MIN_CPU_INTERVAL_SECONDS", 1e-6)
    engine = make_engine(target_path, **CONTINUOUS_TRAINING_OPTIONS)
    for _ in range(2):
        results = generate_seeded(engine, EVALUATION_PROMPTS)
        assert_same_samples(results, trained_draft.results_before)
    assert get_trainer(engine).batch_token_count < CPU_BATCH_TOKEN_COUNT


def test_batch_size_recovers_after_oom_with_backoff_and_only_in_budgeted_intervals(
    training_engine, monkeypatch
):
    batch_sizes = []
    monkeypatch.setattr(
        TrainableDraftModel,
        "train_step",
        lambda self, batch, *lm_heads: batch_sizes.append(len(batch.aux_hidden_states)),
    )
    monkeypatch.setattr(trainer_module, "RECOVERY_STEPS", 2)
    core = get_core(training_engine)

    def get_batch_sizes_after_oom(step_count, is_budgeted):
        batch_sizes.clear()
        core.speculator.recover_from_training_oom()
        for _ in range(step_count):
            with core.scheduler.lease_pages() as lease:
                core.speculator.train(0, lease, [], is_budgeted=is_budgeted)
        return batch_sizes

    full_size = CPU_BATCH_TOKEN_COUNT
    half_size = full_size // 2
    for delay_steps in (2, 4):
        expected = [half_size] * delay_steps + [full_size] * 3
        assert get_batch_sizes_after_oom(len(expected), is_budgeted=True) == expected
    assert get_batch_sizes_after_oom(10, is_budgeted=False) == [half_size] * 10
