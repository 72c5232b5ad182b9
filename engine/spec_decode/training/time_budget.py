"""Limits the time that draft training takes from generation."""

import math

import numpy as np

# Training gets this fraction of the time that a good draft model would have saved, beyond what the
# present one did. That is much for an untrained model and long responses, and little otherwise.
UNREALIZED_SAVINGS_FRACTION = 0.6
# It also gets this fraction of the generation time, to follow the policy.
BASE_GENERATION_FRACTION = 0.02

EVALUATION_INTERVAL_STEPS = 200
MIN_BUDGET_FRACTION = 1 / 8
# The loss has plateaued if its ratio to that of the previous evaluation lies between these.
SLOW_DECREASE_RATIO = 0.99
POLICY_SHIFT_RATIO = 1.05  # a higher loss means that the policy has changed


class TrainingTimeBudget:
    """A balance of seconds that generation adds to and training consumes.

    At most `max_share` of the generation time is offered. `fraction` is the part of the offer that
    is added, and backs off exponentially while the loss does not fall.
    """

    def __init__(self, min_interval_seconds: float, max_share: float) -> None:
        self.fraction = 1.0
        self._min_interval_seconds = min_interval_seconds
        self._max_share = max_share
        self._balance_seconds = 0.0
        self._losses: list[float] = []  # since the previous evaluation
        self._previous_loss = math.inf

    @property
    def available_seconds(self) -> float:
        """The balance, or 0.0 if it is too small to amortize the setup of a training interval."""
        if self._balance_seconds < self._min_interval_seconds:
            return 0.0
        return self._balance_seconds

    def add_budget(self, generation_seconds: float, unrealized_savings_seconds: float) -> None:
        offered_seconds = BASE_GENERATION_FRACTION * generation_seconds
        offered_seconds += UNREALIZED_SAVINGS_FRACTION * max(unrealized_savings_seconds, 0.0)
        offered_seconds = min(offered_seconds, self._max_share * generation_seconds)
        self._balance_seconds += offered_seconds * self.fraction

    def consume_budget(self, seconds: float) -> None:
        self._balance_seconds -= seconds

    def reset_budget(self) -> None:
        """Discard a positive balance. A negative one is kept."""
        self._balance_seconds = min(self._balance_seconds, 0.0)

    def update_fraction(self, losses: list[float]) -> None:
        """Record `losses`, and reevaluate `fraction` every `EVALUATION_INTERVAL_STEPS` steps."""
        self._losses += losses
        if len(self._losses) < EVALUATION_INTERVAL_STEPS:
            return
        loss = max(float(np.mean(self._losses[-EVALUATION_INTERVAL_STEPS:])), 1e-6)
        if SLOW_DECREASE_RATIO < loss / self._previous_loss < POLICY_SHIFT_RATIO:
            self.fraction = max(self.fraction / 2, MIN_BUDGET_FRACTION)
        else:
            self.fraction = 1.0
        self._losses = []
        self._previous_loss = loss
