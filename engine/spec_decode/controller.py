"""Chooses each decode batch's draft tree from its size, step times and the acceptance rate."""

import logging

import numpy as np

from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.draft_tree import NO_DRAFT_TREE, DraftTreeShape
from rollout.engine.scheduler.output import DecodeBatch, StepOutput
from rollout.engine.spec_decode.acceptance_model import (
    ACCEPTANCE_RATE_GRID,
    compute_acceptance_lengths,
)
from rollout.engine.spec_decode.cost_model import StepCostModel, StepCosts
from rollout.kernels.tuning import DeviceProfile

logger = logging.getLogger("rollout")

# Intervals, in decode batches. A probe drafts while speculation is off, to measure the acceptance
# rate. An exploration uses the next larger or smaller tree, to measure its step time. Both back off
# exponentially, since a rarely used tree may need a graph capture.
MIN_PROBE_INTERVAL = 64
MIN_EXPLORATION_INTERVAL = 32
MAX_BACKOFF_INTERVAL = 256

# The mean speedup has to be clearly above 1, since a rollout ends with its slowest request.
MIN_SPEEDUP = 1.03
GOOD_ACCEPTANCE_RATE = 0.8  # what a well-trained draft model reaches

# The weight of the acceptance rate estimate, in verification steps summed over requests.
MAX_ESTIMATE_WEIGHT = 4000
ESTIMATE_WEIGHT_AFTER_UPDATE = 100
ESTIMATE_WEIGHT_DECAY = 0.95  # per batch without drafts

# Long enough that one atypical response at the end of a rollout does not cause a warning.
MONITOR_WINDOW_VERIFY_STEPS = 4096
MIN_MONITORED_ACCEPTANCE_RATE = 0.4
# Both are small, so a short peak barely raises the baseline and a steady decline is still reported.
BASELINE_INCREASE_RATE = 0.05
BASELINE_DECREASE_RATE = 0.005


class SpeculationController:
    """Selects the candidate tree with the highest predicted throughput.

    A single candidate is always used. Several must be in order of increasing size, starting with
    `NO_DRAFT_TREE`. `acceptance_rate` is the estimated probability that a top-1 draft token is
    accepted, given that its ancestors were.
    """

    def __init__(
        self,
        candidate_trees: list[DraftTreeShape],
        *,
        costs: StepCosts,
        acceptance_rate: float,
        resolved_config: ResolvedConfig,
        profile: DeviceProfile,
    ) -> None:
        self.candidate_trees = candidate_trees
        self.acceptance_rate = acceptance_rate
        self._unrealized_savings_seconds = 0.0
        # Index 0 is always the baseline without drafts.
        self._trees = candidate_trees
        if candidate_trees[0] != NO_DRAFT_TREE:
            self._trees = [NO_DRAFT_TREE, *candidate_trees]
        self._acceptance_lengths = np.array(
            [compute_acceptance_lengths(tree) for tree in self._trees]
        )
        self._cost_model = StepCostModel(self._trees, costs, resolved_config, profile)
        self._monitor = AcceptanceMonitor(acceptance_rate)
        self._estimate_weight = 0.0
        self._batches_since_draft = 0
        self._probe_interval = MIN_PROBE_INTERVAL
        self._batches_since_exploration = 0
        self._exploration_interval = MIN_EXPLORATION_INTERVAL
        self._should_explore_larger = False

    def choose_tree(self, row_count: int, kv_token_count: int) -> DraftTreeShape:
        if len(self.candidate_trees) == 1:
            return self.candidate_trees[0]
        terms = self._cost_model.compute_terms(row_count, kv_token_count)
        step_seconds = self._cost_model.predict_seconds(terms)
        step_seconds[0] /= MIN_SPEEDUP
        tree_index = int(self._predict_throughputs(self.acceptance_rate, step_seconds).argmax())
        if tree_index > 0:
            self._probe_interval = MIN_PROBE_INTERVAL
        elif self._should_probe(step_seconds):
            tree_index = 1
            self._probe_interval = min(2 * self._probe_interval, MAX_BACKOFF_INTERVAL)
        else:
            self._batches_since_draft += 1
            self._estimate_weight *= ESTIMATE_WEIGHT_DECAY
            return NO_DRAFT_TREE

        self._batches_since_draft = 0
        self._batches_since_exploration += 1
        if self._batches_since_exploration >= self._exploration_interval:
            tree_index = self._explore_neighbor(tree_index, tree_count=len(step_seconds))
        return self._trees[tree_index]

    def record_step(
        self, batch: DecodeBatch, output: StepOutput, row_count: int, token_count: int
    ) -> None:
        """Update the estimates: `row_count` requests ran every step and generated `token_count`."""
        tree_index = self._trees.index(batch.tree)
        terms = self._cost_model.compute_terms(len(batch.rows), batch.kv_token_count)
        verify_step_count = row_count * batch.step_count
        if verify_step_count > 0:
            acceptance_length = token_count / verify_step_count
            step_seconds = self._cost_model.predict_seconds(terms)
            best_throughput = self._predict_throughputs(GOOD_ACCEPTANCE_RATE, step_seconds).max()
            excess_seconds = step_seconds[tree_index] - acceptance_length / best_throughput
            self._unrealized_savings_seconds += batch.step_count * float(excess_seconds)
            if batch.tree.depth > 0:
                self._update_acceptance_rate(tree_index, acceptance_length, verify_step_count)
        if not output.has_graph_capture and output.device_seconds > 0:
            self._cost_model.add_measurement(
                terms[tree_index], output.device_seconds / batch.step_count
            )

    def pop_unrealized_savings(self) -> float:
        """Return how much more time a good draft model would have saved since the last call."""
        seconds = self._unrealized_savings_seconds
        self._unrealized_savings_seconds = 0.0
        return seconds

    def record_draft_update(self) -> None:
        """Discount the acceptance rate estimate and probe soon, after the draft weights changed."""
        self._estimate_weight = min(self._estimate_weight, ESTIMATE_WEIGHT_AFTER_UPDATE)
        self._probe_interval = MIN_PROBE_INTERVAL
        self._batches_since_draft = MIN_PROBE_INTERVAL

    def _predict_throughputs(self, acceptance_rate: float, step_seconds: np.ndarray) -> np.ndarray:
        """Return one request's tokens per second for each tree in `step_seconds`."""
        grid_index = round(acceptance_rate * (len(ACCEPTANCE_RATE_GRID) - 1))
        return self._acceptance_lengths[: len(step_seconds), grid_index] / step_seconds

    def _should_probe(self, step_seconds: np.ndarray) -> bool:
        """Probe only at batch sizes where a good draft model would give a speedup."""
        if self._batches_since_draft < self._probe_interval:
            return False
        return int(self._predict_throughputs(GOOD_ACCEPTANCE_RATE, step_seconds).argmax()) > 0

    def _explore_neighbor(self, tree_index: int, tree_count: int) -> int:
        """Return the index of the next smaller and the next larger tree in alternation.

        The step times of a single tree cannot separate the draft terms of the cost model.
        """
        is_larger = self._should_explore_larger
        self._should_explore_larger = not is_larger
        self._batches_since_exploration = 0
        if is_larger:
            self._exploration_interval = min(2 * self._exploration_interval, MAX_BACKOFF_INTERVAL)
        return tree_index + 1 if is_larger and tree_index + 1 < tree_count else tree_index - 1

    def _update_acceptance_rate(
        self, tree_index: int, acceptance_length: float, verify_step_count: int
    ) -> None:
        measured_rate = float(
            np.interp(acceptance_length, self._acceptance_lengths[tree_index], ACCEPTANCE_RATE_GRID)
        )
        max_weight = max(MAX_ESTIMATE_WEIGHT, verify_step_count)
        self._estimate_weight = min(self._estimate_weight + verify_step_count, max_weight)
        # One batch moves the estimate at most halfway.
        total_weight = max(self._estimate_weight, 2 * verify_step_count)
        error = measured_rate - self.acceptance_rate
        self.acceptance_rate += error * verify_step_count / total_weight
        self._monitor.add_measurement(measured_rate, verify_step_count)


class AcceptanceMonitor:
    """Logs one warning each time the acceptance rate falls below half of its baseline."""

    def __init__(self, baseline_rate: float) -> None:
        self._baseline_rate = baseline_rate
        self._weighted_rate_sum = 0.0
        self._verify_step_count = 0

    def add_measurement(self, acceptance_rate: float, verify_step_count: int) -> None:
        self._weighted_rate_sum += acceptance_rate * verify_step_count
        self._verify_step_count += verify_step_count
        if self._verify_step_count < MONITOR_WINDOW_VERIFY_STEPS:
            return
        recent_rate = self._weighted_rate_sum / self._verify_step_count
        self._weighted_rate_sum = 0.0
        self._verify_step_count = 0

        baseline_rate = self._baseline_rate
        if baseline_rate >= MIN_MONITORED_ACCEPTANCE_RATE and recent_rate < baseline_rate / 2:
            logger.warning(
                "the draft acceptance rate is %.0f%%, but %.0f%% was expected: the draft model "
                "does not match the policy or the prompts. Samples are unaffected.",
                100 * recent_rate,
                100 * baseline_rate,
            )
            self._baseline_rate = recent_rate
        elif recent_rate > baseline_rate:
            self._baseline_rate += (recent_rate - baseline_rate) * BASELINE_INCREASE_RATE
        else:
            self._baseline_rate += (recent_rate - baseline_rate) * BASELINE_DECREASE_RATE
