"""Predicts the acceptance length of a draft tree shape from the top-1 acceptance rate."""

from functools import cache

import numpy as np

from rollout.engine.scheduler.draft_tree import DraftTreeShape

ACCEPTANCE_RATE_GRID = np.linspace(0, 1, 101)
# If a node's best candidate is accepted with probability p, its second is accepted with
# p * (1 - p) * SECOND_CHOICE_FACTOR, and each later one with LATER_CHOICE_DECAY times the
# probability of the one before it.
SECOND_CHOICE_FACTOR = 0.85
LATER_CHOICE_DECAY = 0.35
SIMULATED_TREE_COUNT = 128


@cache
def compute_acceptance_lengths(tree: DraftTreeShape) -> np.ndarray:
    """Return the expected tokens per verification step, at each rate of `ACCEPTANCE_RATE_GRID`."""
    chain_lengths = (ACCEPTANCE_RATE_GRID[:, None] ** np.arange(tree.depth + 1)).sum(1)
    if tree.is_chain:
        return np.asarray(chain_lengths)
    # Most of the simulation's noise cancels in the difference from a chain.
    chain = DraftTreeShape(pass_widths=(1,) * tree.depth, top_k=1)
    return np.asarray(chain_lengths + _simulate_trees(tree) - _simulate_trees(chain))


def _simulate_trees(tree: DraftTreeShape) -> np.ndarray:
    """Return the mean number of accepted draft tokens of trees that grow as the drafter's do."""
    rates = ACCEPTANCE_RATE_GRID[:, None, None].clip(1e-6, 1)
    later_factors = SECOND_CHOICE_FACTOR * LATER_CHOICE_DECAY ** np.arange(tree.top_k - 1)
    # Both are [rates, trees, nodes], and hold the probability that a whole path is accepted.
    new_nodes = np.ones((len(rates), SIMULATED_TREE_COUNT, 1))
    candidates = new_nodes[..., :0]
    accepted_counts = np.zeros(len(rates))
    for pass_index, width in enumerate(tree.pass_widths):
        # A node's top-1 probability has the distribution Beta(rate / (1 - rate), 1).
        uniform = np.random.default_rng(pass_index).random(
            (new_nodes.shape[2], SIMULATED_TREE_COUNT)
        )
        best_probabilities = uniform.T ** (1 / rates - 1)
        best_children = new_nodes * best_probabilities
        later_children = [best_children * (1 - best_probabilities) * x for x in later_factors]
        candidates = np.sort(np.concatenate([candidates, best_children, *later_children], axis=2))
        new_nodes = candidates[..., : -width - 1 : -1]
        candidates = candidates[..., :-width]
        accepted_counts += new_nodes.sum(2).mean(1)
    return accepted_counts
