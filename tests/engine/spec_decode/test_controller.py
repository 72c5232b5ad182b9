"""Draft tree selection, against simulated step times and acceptance rates."""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from rollout.engine.config import EngineConfig
from rollout.engine.scheduler.draft_tree import NO_DRAFT_TREE, build_draft_tree
from rollout.engine.scheduler.output import StepOutput
from rollout.engine.spec_decode.acceptance_model import compute_acceptance_lengths
from rollout.engine.spec_decode.candidate_trees import build_candidate_trees
from rollout.engine.spec_decode.controller import (
    GOOD_ACCEPTANCE_RATE,
    MAX_BACKOFF_INTERVAL,
    SpeculationController,
)
from rollout.engine.spec_decode.cost_model import StepCosts
from rollout.kernels.tuning import H100_PROFILE
from tests.utils.scheduling import GPU_LIKE_CONFIG

RESOLVED_CONFIG = replace(GPU_LIKE_CONFIG, max_running_requests=1024, max_decode_tokens=2048)
CHAINS = [build_draft_tree(depth, top_k=1, node_count=depth + 1) for depth in (0, 1, 2, 3, 5)]
DEFAULT_TREES = build_candidate_trees(EngineConfig(model_path="", speculative_algorithm="auto"))
PRIOR_COSTS = StepCosts(
    fixed_cost=2e-3,
    memory_bound_token_cost=4e-6,
    compute_bound_token_cost=8e-6,
    draft_pass_cost=1.5e-4,
    draft_token_cost=4e-7,
    kv_token_cost=1e-8,
    draft_kv_token_cost=5e-10,
)
ZERO_COSTS = StepCosts(**dict.fromkeys(StepCosts._fields, 0))
STEPS_PER_BATCH = 4
KV_TOKENS_PER_ROW = 200


def make_controller(trees, costs, acceptance_rate):
    return SpeculationController(
        trees,
        costs=costs,
        acceptance_rate=acceptance_rate,
        resolved_config=RESOLVED_CONFIG,
        profile=H100_PROFILE,
    )


class SimulationResult(NamedTuple):
    depths: np.ndarray  # for each batch
    node_counts: np.ndarray
    seconds: float
    speedup: float  # over decoding without drafts


class Simulation:
    """A controller that starts from `PRIOR_COSTS`, on a device that has `true_costs`."""

    def __init__(self, true_costs=PRIOR_COSTS, initial_acceptance_rate=0.6, trees=DEFAULT_TREES):
        self.controller = make_controller(trees, PRIOR_COSTS, initial_acceptance_rate)
        self._true_costs = true_costs
        self._rng = np.random.default_rng(0)

    def run_batches(self, row_count, acceptance_rate, batch_count=200, has_graph_capture=False):
        kv_token_count = row_count * KV_TOKENS_PER_ROW
        verify_step_count = row_count * STEPS_PER_BATCH
        trees = []
        total_token_count = 0
        total_seconds = 0.0
        for _ in range(batch_count):
            tree = self.controller.choose_tree(row_count, kv_token_count)
            accepted_count = self._sample_accepted_count(tree, verify_step_count, acceptance_rate)
            token_count = verify_step_count + accepted_count
            seconds = STEPS_PER_BATCH * self._compute_step_seconds(row_count, tree)
            measured_seconds = seconds * self._rng.uniform(0.97, 1.03)
            if has_graph_capture:
                measured_seconds += tree.depth
            batch = SimpleNamespace(
                rows=range(row_count),
                step_count=STEPS_PER_BATCH,
                tree=tree,
                kv_token_count=kv_token_count,
            )
            output = StepOutput(
                device_seconds=measured_seconds, has_graph_capture=has_graph_capture
            )
            self.controller.record_step(batch, output, row_count, token_count)
            trees.append(tree)
            total_token_count += token_count
            total_seconds += seconds
        baseline_throughput = row_count / self._compute_step_seconds(row_count, NO_DRAFT_TREE)
        return SimulationResult(
            depths=np.array([tree.depth for tree in trees]),
            node_counts=np.array([tree.node_count for tree in trees]),
            seconds=total_seconds,
            speedup=total_token_count / total_seconds / baseline_throughput,
        )

    def _compute_step_seconds(self, row_count, tree):
        token_count = row_count * tree.node_count
        kv_token_count = row_count * KV_TOKENS_PER_ROW
        unit_counts = StepCosts(
            fixed_cost=1,
            memory_bound_token_cost=min(token_count, 256),
            compute_bound_token_cost=max(token_count - 256, 0),
            draft_pass_cost=tree.depth,
            draft_token_cost=token_count - row_count,
            kv_token_cost=kv_token_count,
            draft_kv_token_cost=kv_token_count * (tree.node_count - 1),
        )
        return float(np.dot(self._true_costs, unit_counts))

    def _sample_accepted_count(self, tree, verify_step_count, acceptance_rate):
        """Branches gain less than the controller assumes."""
        chain_length = sum(acceptance_rate**depth for depth in range(tree.depth + 1))
        tree_length = compute_acceptance_lengths(tree)[round(100 * acceptance_rate)]
        accepted_count = chain_length + 0.9 * (tree_length - chain_length) - 1
        depth = max(tree.depth, 1)
        return self._rng.binomial(verify_step_count * depth, accepted_count / depth)


def test_depth_increases_as_batch_shrinks_and_returns_to_zero_when_it_grows():
    simulation = Simulation()
    *shrinking_depths, final_depth = (
        np.median(simulation.run_batches(row_count, 0.7).depths)
        for row_count in (1024, 256, 64, 16, 2, 1024)
    )
    assert shrinking_depths == sorted(shrinking_depths)
    assert shrinking_depths[0] == 0
    assert shrinking_depths[-1] >= 3
    assert final_depth == 0


@pytest.mark.parametrize("row_count", [1, 16, 128, 1024])
def test_zero_acceptance_rate_costs_under_three_percent(row_count):
    assert Simulation().run_batches(row_count, 0.0, batch_count=500).speedup > 0.97
    result = Simulation().run_batches(row_count, 0.0, batch_count=1500)
    assert result.speedup > 0.97
    assert np.count_nonzero(result.depths[-2 * MAX_BACKOFF_INTERVAL :]) <= 2


@pytest.mark.parametrize(("speedup", "expected_depth"), [(1.02, 0), (1.05, 1)])
def test_drafting_requires_minimum_predicted_speedup(speedup, expected_depth):
    costs = ZERO_COSTS._replace(fixed_cost=1, draft_pass_cost=1.5 / speedup - 1)
    controller = make_controller(CHAINS[:2], costs, acceptance_rate=0.5)
    assert controller.choose_tree(row_count=4, kv_token_count=0).depth == expected_depth


@pytest.mark.parametrize("is_update_recorded", [True, False])
def test_drafting_stops_at_zero_acceptance_and_resumes_after_recovery(is_update_recorded):
    simulation = Simulation()
    assert simulation.run_batches(8, 0.8).speedup > 2
    assert np.median(simulation.run_batches(8, 0.0, batch_count=1000).depths[-100:]) == 0
    if is_update_recorded:
        simulation.controller.record_draft_update()
    result = simulation.run_batches(8, 0.8, batch_count=50 if is_update_recorded else 1000)
    assert result.depths[-10:].min() >= 3


@pytest.mark.parametrize("acceptance_rate", [0.3, 0.6, 0.9])
def test_acceptance_rate_estimate_converges(acceptance_rate):
    simulation = Simulation()
    simulation.run_batches(16, acceptance_rate)
    assert simulation.controller.acceptance_rate == pytest.approx(acceptance_rate, abs=0.03)


@pytest.mark.parametrize("row_count", [4, 128])
@pytest.mark.parametrize(
    "true_costs",
    [
        StepCosts(*(10 * cost for cost in PRIOR_COSTS)),
        PRIOR_COSTS._replace(memory_bound_token_cost=3e-5, compute_bound_token_cost=4e-5),
        PRIOR_COSTS._replace(draft_pass_cost=1.5e-3),
    ],
    ids=["slow-device", "slow-tokens", "slow-draft-passes"],
)
def test_measured_step_times_correct_wrong_prior_costs(true_costs, row_count):
    simulation = Simulation(true_costs)
    for warmup_row_count in (512, 128, 32, 4, row_count):
        simulation.run_batches(warmup_row_count, 0.6, batch_count=100)
    best_fixed_speedup = max(
        Simulation(true_costs, trees=[tree]).run_batches(row_count, 0.6).speedup
        for tree in DEFAULT_TREES
    )
    assert simulation.run_batches(row_count, 0.6).speedup > 0.9 * best_fixed_speedup


def test_exploration_of_other_trees_backs_off():
    node_counts = Simulation().run_batches(4, 0.8, batch_count=2000).node_counts
    is_exploration = node_counts != np.median(node_counts)
    assert is_exploration[20:300].sum() >= 4
    assert 1 <= is_exploration[-2 * MAX_BACKOFF_INTERVAL :].sum() <= 2


def test_step_times_that_include_graph_capture_are_ignored():
    assert Simulation().run_batches(4, 0.8, has_graph_capture=True).depths.min() >= 3


def test_chosen_tree_never_exceeds_max_decode_tokens():
    true_costs = ZERO_COSTS._replace(
        fixed_cost=PRIOR_COSTS.fixed_cost, draft_pass_cost=PRIOR_COSTS.draft_pass_cost
    )
    simulation = Simulation(true_costs, initial_acceptance_rate=0.9)
    max_tokens = RESOLVED_CONFIG.max_decode_tokens
    for row_count in (129, 300, 513, 683, 1024):
        node_counts = simulation.run_batches(row_count, 0.9, batch_count=100).node_counts
        assert max_tokens / 2 < row_count * node_counts.max() <= max_tokens


def test_small_batch_uses_wide_trees_that_outperform_chains():
    tree_result = Simulation().run_batches(4, 0.6, batch_count=1000)
    chain_result = Simulation(trees=CHAINS).run_batches(4, 0.6, batch_count=1000)
    assert np.median(tree_result.node_counts) >= 8
    assert tree_result.speedup > 1.05 * chain_result.speedup


@pytest.mark.parametrize("acceptance_rate", [0.0, 0.6])
def test_unrealized_savings_are_the_time_that_a_good_draft_model_would_save(acceptance_rate):
    simulation = Simulation(initial_acceptance_rate=acceptance_rate)
    result = simulation.run_batches(16, acceptance_rate)
    good_speedup = Simulation().run_batches(16, GOOD_ACCEPTANCE_RATE).speedup
    expected_seconds = result.seconds * (1 - result.speedup / good_speedup)
    assert simulation.controller.pop_unrealized_savings() == pytest.approx(
        expected_seconds, rel=0.1
    )
    assert simulation.controller.pop_unrealized_savings() == 0


def test_acceptance_rate_drop_logs_one_warning(caplog):
    simulation = Simulation(initial_acceptance_rate=0.0)
    for acceptance_rate in (0.1, 0.7, 0.5):
        simulation.run_batches(16, acceptance_rate, batch_count=1000)
    assert not caplog.records
    simulation.run_batches(16, 0.05, batch_count=2000)
    assert len(caplog.records) == 1
    assert "draft acceptance rate" in caplog.text


def test_single_candidate_tree_is_used_even_if_slower():
    assert set(Simulation(trees=[CHAINS[3]]).run_batches(512, 0.0).depths) == {3}
