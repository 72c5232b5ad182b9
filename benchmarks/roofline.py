"""The roofline time of a forced workload, from the model's shape and the lengths alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import ForcedWorkload, TokenIds

# Of an H100, each measured alone.
BYTES_PER_SECOND = 3.0e12
FLOPS_PER_SECOND = 790e12
BF16_BYTES = 2
FP32_BYTES = 4


@dataclass(frozen=True)
class Turn:
    prompts: list[TokenIds]
    response_lengths: list[int]


class KVTokenCounts(NamedTuple):
    """Token counts for each decode step of a turn."""

    read: np.ndarray  # with the first prompt of a group counted once
    attended: np.ndarray  # summed over the running samples


class ModelSizes(NamedTuple):
    layer_parameters: int
    parameters: int  # with the LM head
    # These are summed over the layers.
    query_size: int
    key_size: int
    state_size: int


def record_turns(workload: ForcedWorkload, seed: int) -> list[Turn]:
    """Return the workload's calls, as if every response consisted of zeros."""
    turns: list[Turn] = []

    def record_call(
        prompts: list[TokenIds], lengths: list[int], ignore_eos: bool
    ) -> list[TokenIds]:
        turns.append(Turn(prompts=prompts, response_lengths=lengths))
        return [[0] * length for length in lengths]

    workload.run(record_call, seed)
    return turns


def count_kv_tokens(workload: ForcedWorkload, first_turn: Turn, turn: Turn) -> KVTokenCounts:
    shared_lengths = np.array([len(prompt) for prompt in first_turn.prompts])
    prompt_lengths = np.array([len(prompt) for prompt in turn.prompts])
    response_lengths = np.array(turn.response_lengths)
    steps = np.arange(response_lengths.max())

    running_counts = _sum_running(np.ones_like(response_lengths), response_lengths)
    attended = _sum_running(prompt_lengths, response_lengths) + steps * running_counts
    group_lengths = response_lengths.reshape(-1, workload.group_size).max(1)
    shared_once = _sum_running(shared_lengths[:: workload.group_size], group_lengths)
    read = attended - _sum_running(shared_lengths, response_lengths) + shared_once
    return KVTokenCounts(read=read, attended=attended)


def compute_model_sizes(weight_shapes: Mapping[str, Sequence[int]]) -> ModelSizes:
    shapes = weight_shapes.items()
    layer_parameters = sum(math.prod(shape) for name, shape in shapes if ".layers." in name)
    return ModelSizes(
        layer_parameters=layer_parameters,
        parameters=layer_parameters + math.prod(weight_shapes["model.embed_tokens.weight"]),
        query_size=sum(shape[1] for name, shape in shapes if name.endswith(".o_proj.weight")),
        key_size=sum(shape[0] for name, shape in shapes if name.endswith("k_proj.weight")),
        state_size=sum(
            shape[1] * weight_shapes[name.replace("out_proj", "norm")][0]
            for name, shape in shapes
            if name.endswith("linear_attn.out_proj.weight")
        ),
    )


def compute_roofline_seconds(
    workload: ForcedWorkload, weight_shapes: Mapping[str, Sequence[int]], seed: int
) -> float:
    """Bound the GEMMs and the attention of each step by bandwidth or FLOPs, whichever is slower."""
    sizes = compute_model_sizes(weight_shapes)
    turns = record_turns(workload, seed)
    seconds = 0.0
    for turn in turns:
        context_lengths = np.array([len(prompt) for prompt in turn.prompts], float)
        new_token_counts = np.full_like(context_lengths, workload.tool_output_length)
        if turn is turns[0]:  # a group shares this prefill
            context_lengths = context_lengths[:: workload.group_size]
            new_token_counts = context_lengths
        mean_contexts = context_lengths - new_token_counts / 2
        flops_per_token = 2 * sizes.layer_parameters + 4 * sizes.query_size * mean_contexts
        seconds += (new_token_counts * flops_per_token).sum() / FLOPS_PER_SECOND

        response_lengths = np.array(turn.response_lengths)
        running_counts = _sum_running(np.ones_like(response_lengths), response_lengths)
        kv_tokens = count_kv_tokens(workload, turns[0], turn)
        seconds += _sum_decode_seconds(sizes, running_counts, kv_tokens)
    return seconds


def compute_step_roofline_seconds(
    weight_shapes: Mapping[str, Sequence[int]], row_count: int, context_length: float
) -> float:
    """Return the roofline time of one decode step whose rows share no KV."""
    row_counts = np.array([row_count])
    token_counts = row_counts * context_length
    kv_tokens = KVTokenCounts(read=token_counts, attended=token_counts)
    return _sum_decode_seconds(compute_model_sizes(weight_shapes), row_counts, kv_tokens)


def _sum_decode_seconds(
    sizes: ModelSizes, running_counts: np.ndarray, kv_tokens: KVTokenCounts
) -> float:
    gemm_seconds = _sum_step_seconds(
        sizes.parameters * BF16_BYTES, 2 * sizes.parameters * running_counts
    )
    # Each token reads the recurrent state of its sample. Writes can be deferred.
    state_seconds = int(running_counts.sum()) * sizes.state_size * FP32_BYTES / BYTES_PER_SECOND
    attention_seconds = _sum_step_seconds(
        kv_tokens.read * 2 * sizes.key_size * BF16_BYTES, kv_tokens.attended * 4 * sizes.query_size
    )
    return gemm_seconds + state_seconds + attention_seconds


def _sum_running(values: np.ndarray, response_lengths: np.ndarray) -> np.ndarray:
    """For each step, sum the `values` of the samples that are still running."""
    return np.bincount(response_lengths, values)[::-1].cumsum()[::-1][1:]


def _sum_step_seconds(byte_counts: np.ndarray | int, flops: np.ndarray) -> float:
    return float(np.maximum(byte_counts / BYTES_PER_SECOND, flops / FLOPS_PER_SECOND).sum())
