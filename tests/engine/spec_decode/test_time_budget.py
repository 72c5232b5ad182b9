"""The time that automatic draft training may take."""

import pytest

from rollout.engine.spec_decode.training.model import TrainableDraftModel
from rollout.engine.spec_decode.training.time_budget import (
    EVALUATION_INTERVAL_STEPS,
    MIN_BUDGET_FRACTION,
    TrainingTimeBudget,
)
from rollout.engine.spec_decode.training.trainer import MIN_CPU_INTERVAL_SECONDS
from tests.utils.draft_training import get_trainer
from tests.utils.stepping import get_core


@pytest.mark.parametrize("rollout_count", [1, 10, 100])
def test_training_time_matches_budget_for_any_rollout_length(
    training_engine, fake_clock, monkeypatch, rollout_count
):
    monkeypatch.setattr(TrainableDraftModel, "train_step", lambda *_: None)
    trainer = get_trainer(training_engine)
    trainer.time_budget = TrainingTimeBudget(MIN_CPU_INTERVAL_SECONDS, max_share=0.5)
    with get_core(training_engine).scheduler.lease_pages() as lease:
        for _ in range(rollout_count):
            trainer.time_budget.add_budget(0.4 / rollout_count, unrealized_savings_seconds=1)
            budget_seconds = trainer.time_budget.available_seconds
            if budget_seconds > 0:
                trainer.train_for(budget_seconds, lease, [], is_budgeted=True)
    assert 0.17 < fake_clock.seconds < 0.211


@pytest.mark.parametrize(
    ("unrealized_seconds", "max_share", "expected_seconds"),
    [(50, 0.5, 32), (5, 0.5, 5), (-5, 0.5, 2), (50, 0.1, 10), (50, 0, 0)],
)
def test_budget_follows_unrealized_savings_up_to_max_share(
    unrealized_seconds, max_share, expected_seconds
):
    budget = TrainingTimeBudget(min_interval_seconds=1, max_share=max_share)
    budget.add_budget(generation_seconds=100, unrealized_savings_seconds=unrealized_seconds)
    assert budget.available_seconds == pytest.approx(expected_seconds)


@pytest.mark.parametrize(("loss_ratio", "expected_fraction"), [(0.98, 1), (1, MIN_BUDGET_FRACTION)])
def test_budget_backs_off_while_loss_plateaus(loss_ratio, expected_fraction):
    budget = TrainingTimeBudget(min_interval_seconds=1, max_share=1)
    loss = 2.0
    for _ in range(6):
        loss *= loss_ratio
        budget.update_fraction([loss] * EVALUATION_INTERVAL_STEPS)
    assert budget.fraction == expected_fraction

    budget.update_fraction([2 * loss] * EVALUATION_INTERVAL_STEPS)  # as after a large update
    assert budget.fraction == 1
