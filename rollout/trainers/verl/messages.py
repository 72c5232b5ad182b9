"""The messages between a replica's server and its workers.

Token ids and logprobs are sent as bytes. Deserializing those holds a worker's GIL, which the engine
loop needs too, for far less time than lists would.
"""

from typing import Any

import numpy as np
from msgspec import Struct

from rollout.engine.request import FinishReason, LogprobKind


class GenerateRequest(Struct, array_like=True, kw_only=True):
    """One call of the server's `generate`."""

    request_index: int  # unique within a server, unlike verl's request id
    prompt_bytes: bytes  # int32 token ids
    sampling_params: dict[str, Any]
    logprob_kind: LogprobKind
    top_logprob_count: int  # per prompt token with `return_prompt_logprobs`, else per output token
    return_prompt_logprobs: bool
    images: list[Any] | None = None  # PIL images
    videos: list[Any] | None = None  # (sampled frames, metadata) pairs
    processor_kwargs: dict[str, Any] | None = None


class GenerateResponse(Struct, array_like=True, kw_only=True):
    """The finished sample of one request, or its error."""

    request_index: int
    token_bytes: bytes = b""  # int32 token ids
    logprob_bytes: bytes = b""  # float32
    finish_reason: FinishReason = "abort"
    preemption_count: int = 0
    cached_token_count: int = 0
    routed_experts: np.ndarray | None = None
    # Entries of `TokenOutput.extra_fields`:
    prompt_fields: dict[str, np.ndarray] = {}  # verl takes these as lists
    top_logprob_fields: dict[str, np.ndarray] = {}  # and these as arrays
    error: Exception | None = None
