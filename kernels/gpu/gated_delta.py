"""Gated DeltaNet between its two projections."""

from torch import Tensor

from rollout.kernels.gated_delta import (
    GatedDeltaActivations,
    GatedDeltaMetadata,
    GatedDeltaWeights,
    RecurrentState,
)
from rollout.kernels.gpu.gated_delta_decode import run_decode
from rollout.kernels.gpu.gated_delta_inputs import prepare_inputs
from rollout.kernels.gpu.gated_delta_prefill import run_prefill


def run_gated_delta(
    partial_sums: Tensor,
    weights: GatedDeltaWeights,
    state: RecurrentState,
    metadata: GatedDeltaMetadata,
    activations: GatedDeltaActivations,
    workspace: Tensor,
) -> None:
    prepare_inputs(partial_sums, weights, state, metadata, activations)
    if metadata.is_decode:
        run_decode(weights, state, metadata, activations)
    else:
        run_prefill(weights, state, metadata, activations, workspace)
