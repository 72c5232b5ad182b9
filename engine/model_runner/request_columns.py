"""Declares each column of the device's request table once: dtype, width and initial value.

To add a per-request value, add a field to `RequestState`, through which kernels read it, and an
entry to `REQUEST_COLUMNS`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.engine.device.stream import DeviceStream
from rollout.engine.memory.region import Allocate
from rollout.engine.request import MAX_BIAS_COUNT, MAX_STOP_ID_COUNT, Request, SamplingParams
from rollout.engine.resolved_config import TOKEN_RING_SIZE
from rollout.engine.scheduler.output import NewRequest
from rollout.kernels.tables import RequestState, RequestStatus

MIN_TOP_P = 1e-30  # stays above zero in fp32
NEUTRAL_SAMPLING_PARAMS = SamplingParams()


class RowValues(NamedTuple):
    """The inputs from which the initial values of one row are computed."""

    new_request: NewRequest
    request: Request
    params: SamplingParams
    # `params`, or neutral values for a greedy request, which reports untruncated logprobs.
    truncation: SamplingParams
    vocab_limit: int


class Column(NamedTuple):
    dtype: torch.dtype
    get_initial_value: Callable[[RowValues], Any] | None = None  # None: only kernels write it
    width: int | None = None  # of a column that holds a list for each row
    padding: int | None = None  # fills the rest of such a list, if kernels read past its end


def _get_min_length(row: RowValues) -> int:
    return min(row.request.prompt_length + row.params.min_new_tokens, row.request.max_length)


def _get_top_k(row: RowValues) -> int:
    return row.truncation.top_k if 0 < row.truncation.top_k < row.vocab_limit else 0


REQUEST_COLUMNS = {
    "status": Column(torch.int32, lambda row: RequestStatus.RUNNING.value),
    "last_token_id": Column(torch.int32, lambda row: row.new_request.last_token_id),
    "length": Column(torch.int32, lambda row: row.new_request.length),
    "prompt_length": Column(torch.int32, lambda row: row.request.prompt_length),
    "min_length": Column(torch.int32, _get_min_length),
    "max_length": Column(torch.int32, lambda row: row.request.max_length),
    "seed": Column(torch.int64, lambda row: row.request.seed),
    "prefix_hash": Column(torch.int64, lambda row: row.new_request.prefix_hash),
    "temperature": Column(
        torch.float32, lambda row: 0.0 if row.params.is_greedy else row.params.temperature
    ),
    "top_k": Column(torch.int32, _get_top_k),
    "top_p": Column(torch.float32, lambda row: max(row.truncation.top_p, MIN_TOP_P)),
    "min_p": Column(torch.float32, lambda row: row.truncation.min_p),
    "repetition_penalty": Column(torch.float32, lambda row: row.params.repetition_penalty),
    "presence_penalty": Column(torch.float32, lambda row: row.params.presence_penalty),
    "frequency_penalty": Column(torch.float32, lambda row: row.params.frequency_penalty),
    "step_count": Column(torch.int32, lambda row: 0),
    "renormalize_logprobs": Column(
        torch.int32, lambda row: row.request.output_options.logprobs == "sampled"
    ),
    "raw_logprobs": Column(torch.int32, lambda row: row.request.output_options.logprobs == "raw"),
    "bias_count": Column(torch.int32, lambda row: len(row.params.logit_bias)),
    "bias_ids": Column(torch.int32, lambda row: list(row.params.logit_bias), width=MAX_BIAS_COUNT),
    "bias_values": Column(
        torch.float32, lambda row: list(row.params.logit_bias.values()), width=MAX_BIAS_COUNT
    ),
    "stop_ids": Column(
        torch.int32, lambda row: row.request.stop_token_ids, width=MAX_STOP_ID_COUNT, padding=-1
    ),
    "recent_token_ids": Column(torch.int32, width=TOKEN_RING_SIZE),
    "recent_logprobs": Column(torch.float32, width=TOKEN_RING_SIZE),
    "recent_entropies": Column(torch.float32, width=TOKEN_RING_SIZE),
}


def allocate_request_state(row_count: int, allocate: Allocate) -> RequestState:
    tensors = {}
    for name, column in REQUEST_COLUMNS.items():
        shape = (row_count,) if column.width is None else (row_count, column.width)
        tensors[name] = allocate(column.dtype, *shape)
    return RequestState(**tensors)


def write_new_requests(
    new_requests: list[NewRequest],
    request_state: RequestState,
    vocab_limit: int,
    stream: DeviceStream,
) -> None:
    """Queue the copies that initialize the rows of `new_requests`."""
    rows = [_make_row_values(new_request, vocab_limit) for new_request in new_requests]
    row_indices = stream.copy_to_device([request.row for request in new_requests], torch.int64)
    for name, tensor in request_state._asdict().items():
        column = REQUEST_COLUMNS[name]
        if column.get_initial_value is None:
            continue
        values = [column.get_initial_value(row) for row in rows]
        if column.width is None:
            tensor.index_copy_(0, row_indices, stream.copy_to_device(values, column.dtype))
            continue
        width = max(map(len, values)) if column.padding is None else column.width
        if width > 0:
            padded = _pad_lists(values, width, column.padding or 0)
            tensor[:, :width].index_copy_(
                0, row_indices, stream.copy_to_device(padded, column.dtype)
            )


def _make_row_values(new_request: NewRequest, vocab_limit: int) -> RowValues:
    params = new_request.request.sampling_params
    return RowValues(
        new_request=new_request,
        request=new_request.request,
        params=params,
        truncation=NEUTRAL_SAMPLING_PARAMS if params.is_greedy else params,
        vocab_limit=vocab_limit,
    )


def _pad_lists(lists: list[Any], width: int, padding: int) -> np.ndarray:
    padded = np.full((len(lists), width), padding, np.float64)
    for index, values in enumerate(lists):
        if values:
            padded[index, : len(values)] = values
    return padded
