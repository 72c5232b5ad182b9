"""Predicts the duration of a decode step for each draft tree."""

from typing import NamedTuple

import numpy as np
import torch

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.draft_tree import DraftTreeShape
from rollout.kernels.tuning import DeviceProfile

FIT_HORIZON_BATCHES = 500
RIDGE_STRENGTH = 2e-5
MIN_RELATIVE_SCALE = 0.2
# What one more query adds to the time of the target's attention.
EXTRA_QUERY_COST_FRACTION = 1 / 32


class StepCosts(NamedTuple):
    """Prior estimates of the terms of a step's duration, in seconds per unit."""

    fixed_cost: float
    # Per token up to `DeviceProfile.memory_bound_token_count`, where reading the weights hides
    # part of the arithmetic, and per token beyond it.
    memory_bound_token_cost: float
    compute_bound_token_cost: float
    draft_pass_cost: float
    draft_token_cost: float
    kv_token_cost: float
    draft_kv_token_cost: float  # per KV token, for each draft token of a request
    # A block-parallel draft model runs its layers once in any step that has drafts.
    draft_block_cost: float = 0.0
    draft_block_kv_token_cost: float = 0.0


IS_KV_TERM = np.array([name.endswith("kv_token_cost") for name in StepCosts._fields])


def estimate_step_costs(
    target_spec: ModelSpec,
    draft_spec: ModelSpec,
    draft_parameter_count: int,
    dtype: torch.dtype,
    profile: DeviceProfile,
) -> StepCosts:
    """Return roofline estimates. Only their ratios last, since `StepCostModel` rescales them."""

    def estimate_pass_seconds(spec: ModelSpec, parameter_count: int) -> float:
        read_seconds = parameter_count * dtype.itemsize / profile.bytes_per_second
        return read_seconds + (spec.layer_count + 1) * profile.layer_seconds

    def estimate_kv_token_seconds(spec: ModelSpec) -> float:
        return 2 * spec.layer_count * spec.kv_size * dtype.itemsize / profile.bytes_per_second

    target_parameter_count = count_gemm_parameters(
        target_spec, qkv_input_size=target_spec.hidden_size, vocab_size=target_spec.vocab_size
    )
    token_gemm_seconds = 2 * target_parameter_count / profile.flops_per_second
    token_overhead_seconds = target_spec.layer_count * profile.layer_token_seconds
    kv_token_seconds = estimate_kv_token_seconds(target_spec)
    extra_query_seconds = kv_token_seconds * EXTRA_QUERY_COST_FRACTION
    return StepCosts(
        fixed_cost=estimate_pass_seconds(target_spec, target_parameter_count),
        memory_bound_token_cost=0.5 * token_gemm_seconds + token_overhead_seconds,
        compute_bound_token_cost=0.8 * token_gemm_seconds + token_overhead_seconds,
        draft_pass_cost=estimate_pass_seconds(draft_spec, draft_parameter_count),
        draft_token_cost=2 * draft_parameter_count / profile.flops_per_second,
        kv_token_cost=kv_token_seconds,
        draft_kv_token_cost=estimate_kv_token_seconds(draft_spec) + extra_query_seconds,
    )


def estimate_block_step_costs(
    target_spec: ModelSpec,
    draft_spec: ModelSpec,
    pass_parameter_count: int,
    dtype: torch.dtype,
    profile: DeviceProfile,
) -> StepCosts:
    """For a block-parallel draft model, whose passes read only `pass_parameter_count` weights."""
    block_parameter_count = count_gemm_parameters(
        draft_spec, qkv_input_size=draft_spec.hidden_size, vocab_size=draft_spec.vocab_size
    )
    costs = estimate_step_costs(target_spec, draft_spec, block_parameter_count, dtype, profile)
    pass_read_seconds = pass_parameter_count * dtype.itemsize / profile.bytes_per_second
    extra_query_seconds = costs.kv_token_cost * EXTRA_QUERY_COST_FRACTION
    return costs._replace(
        draft_pass_cost=pass_read_seconds + profile.layer_seconds,
        draft_kv_token_cost=extra_query_seconds,
        draft_block_cost=costs.draft_pass_cost,
        draft_block_kv_token_cost=costs.draft_kv_token_cost - extra_query_seconds,
    )


def count_gemm_parameters(spec: ModelSpec, qkv_input_size: int, vocab_size: int) -> int:
    """Return the size of the weights that one forward pass reads, treating each layer as dense."""
    attention_count = (spec.qkv_size + spec.query_size) * spec.hidden_size
    mlp_count = 3 * spec.intermediate_size * spec.hidden_size
    first_layer_extra_count = spec.qkv_size * (qkv_input_size - spec.hidden_size)
    layer_parameter_count = spec.layer_count * (attention_count + mlp_count)
    return layer_parameter_count + first_layer_extra_count + vocab_size * spec.hidden_size


class StepCostModel:
    """A linear model of step time: each term of `StepCosts` has a scale that is fitted online.

    `trees` must be in order of increasing node count.
    """

    def __init__(
        self,
        trees: list[DraftTreeShape],
        costs: StepCosts,
        resolved_config: ResolvedConfig,
        profile: DeviceProfile,
    ) -> None:
        self._trees = trees
        self._costs = np.array(costs)
        self._config = resolved_config
        self._memory_bound_token_count = profile.memory_bound_token_count
        self._terms_by_row_count: dict[int, np.ndarray] = {}
        self._scales = np.ones(len(costs))
        # Moving averages of the two sides of the normal equations.
        self._gram = np.zeros((len(costs), len(costs)))
        self._moment = np.zeros(len(costs))

    def compute_terms(self, row_count: int, kv_token_count: int) -> np.ndarray:
        """Return the unscaled seconds [trees, terms], for the trees that fit in a decode step."""
        if row_count not in self._terms_by_row_count:
            unit_counts = [
                self._count_units(row_count, tree)
                for tree in self._trees
                if row_count * tree.node_count <= self._config.max_decode_tokens
            ]
            self._terms_by_row_count[row_count] = self._costs * unit_counts
        return self._terms_by_row_count[row_count] * np.where(IS_KV_TERM, kv_token_count, 1)

    def predict_seconds(self, terms: np.ndarray) -> np.ndarray:
        return terms @ self._scales

    def add_measurement(self, tree_terms: np.ndarray, step_seconds: float) -> None:
        """Refit the scales by least squares on the relative error."""
        features = tree_terms / step_seconds
        self._gram += (features[:, None] * features - self._gram) / FIT_HORIZON_BATCHES
        self._moment += (features - self._moment) / FIT_HORIZON_BATCHES
        # The ridge penalty keeps the scales equal unless the measurements separate them.
        common_scale = self._moment.sum() / self._gram.sum()
        ridge = RIDGE_STRENGTH * self._gram.sum()
        scales = np.linalg.solve(
            self._gram + ridge * np.eye(len(features)), self._moment + ridge * common_scale
        )
        self._scales = np.maximum(scales, MIN_RELATIVE_SCALE * common_scale)

    def _count_units(self, row_count: int, tree: DraftTreeShape) -> StepCosts:
        """Return how often a step pays each cost. KV terms are counted for one KV token."""
        padded_row_count = self._config.pad_row_count(row_count, tree.node_count)
        token_count = padded_row_count * tree.node_count
        memory_bound_count = min(token_count, self._memory_bound_token_count)
        return StepCosts(
            fixed_cost=1,
            memory_bound_token_cost=memory_bound_count,
            compute_bound_token_cost=token_count - memory_bound_count,
            draft_pass_cost=tree.depth,
            draft_token_cost=token_count - padded_row_count,
            kv_token_cost=1,
            draft_kv_token_cost=tree.node_count - 1,
            draft_block_cost=min(tree.depth, 1),
            draft_block_kv_token_cost=min(tree.depth, 1),
        )
