"""Computes the logprob details that the decode graph does not record.

These are prompt logprobs, and all details of a request with `token_ids_logprob`, or with raw
logprobs under a penalty, bias or grammar. They run outside the CUDA graphs and wait for the device,
so only requests that ask for them pay.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollout.engine.models.decoder import Decoder
from rollout.engine.request import OutputOptions, Request, TokenIds, TokenLogprobs
from rollout.engine.scheduler.output import DecodeBatch, PrefillChunk
from rollout.kernels.tables import RequestState, SamplerOutput, TokenBatch

# Tokens per pass. It bounds the temporary tensors, which are outside the engine's memory regions.
LOGPROB_BATCH_SIZE = 128
ENTROPY_FIXED_POINT_SCALE = 2.0**56


class LogprobsProcessor:
    """Reads the buffers that the latest forward pass and sampling step left behind."""

    def __init__(
        self,
        *,
        decoder: Decoder,
        hidden_states: Tensor,
        logits: Tensor,
        tokens: TokenBatch,
        sampler_output: SamplerOutput,
        request_state: RequestState,
        vocab_limit: int,
    ) -> None:
        self._decoder = decoder
        self._hidden_states = hidden_states
        self._logits = logits
        self._tokens = tokens
        self._sampler_output = sampler_output
        self._request_state = request_state
        self._vocab_limit = vocab_limit

    def compute_prompt_logprobs(self, chunks: list[PrefillChunk]) -> dict[int, list[TokenLogprobs]]:
        """Return logprobs by request id. Call it after a full forward pass over `chunks`."""
        results: dict[int, list[TokenLogprobs]] = {}
        offset = 0
        for chunk in chunks:
            request = chunk.scored_request
            if request is not None and not request.output_options.return_pooled_output:
                for entry in self._score_chunk(chunk, request, self._hidden_states[offset:]):
                    results.setdefault(request.request_id, []).append(entry)
            offset += len(chunk.token_ids)
        return results

    def compute_output_logprobs(self, batch: DecodeBatch) -> dict[int, list[TokenLogprobs]]:
        """Return logprobs by row, for each accepted token. Call it after a single decode step."""
        results: dict[int, list[TokenLogprobs]] = {}
        for options, batch_indices in batch.detail_indices.items():
            node_offsets = np.arange(batch.tree.node_count)[:, None] * batch.padded_row_count
            indices = torch.from_numpy((node_offsets + batch_indices).ravel())
            indices = indices.to(self._logits.device)
            accepted_indices = indices[self._sampler_output.accepted_slot[indices] >= 0]
            for start in range(0, len(accepted_indices), LOGPROB_BATCH_SIZE):
                token_indices = accepted_indices[start : start + LOGPROB_BATCH_SIZE]
                rows = self._tokens.row[token_indices]
                entries = self._score_sampled_tokens(token_indices, rows, options)
                for row, entry in zip(rows.tolist(), entries, strict=True):
                    results.setdefault(row, []).append(entry)
        return results

    def _score_chunk(
        self, chunk: PrefillChunk, request: Request, hidden_states: Tensor
    ) -> Iterator[TokenLogprobs]:
        options = request.output_options
        next_token_ids = request.prompt_token_ids[chunk.start + 1 :][: len(chunk.token_ids)]
        target_ids = torch.from_numpy(next_token_ids).to(hidden_states.device)
        first_index = max((options.logprob_start_len or 0) - 1 - chunk.start, 0)
        for start in range(first_index, len(target_ids), LOGPROB_BATCH_SIZE):
            end = min(start + LOGPROB_BATCH_SIZE, len(target_ids))
            logits = self._compute_raw_logits(hidden_states[start:end])
            logits.div_(options.prompt_temperature)
            yield from _compute_token_logprobs(logits, target_ids[start:end], options, None)

    def _score_sampled_tokens(
        self, token_indices: Tensor, rows: Tensor, options: OutputOptions
    ) -> Iterator[TokenLogprobs]:
        logits = self._logits[token_indices, : self._vocab_limit]
        thresholds = self._sampler_output.logit_threshold[token_indices, None]
        sampling_mask = (logits >= thresholds) & (logits > -torch.inf)
        sampled_ids = self._sampler_output.token_id[token_indices]
        sampling_logprobs = None
        if options.return_kept_set and options.logprobs != "sampled":
            masked_logits = self._apply_temperature(logits, rows)
            masked_logits.masked_fill_(~sampling_mask, -torch.inf)
            sampling_logprobs = _gather_logprobs(_compute_log_softmax(masked_logits), sampled_ids)
        if options.logprobs in ("raw", "policy"):
            logits = self._compute_raw_logits(self._hidden_states[token_indices])
        if options.logprobs != "raw":
            logits = self._apply_temperature(logits, rows)
        if options.logprobs == "sampled":
            logits.masked_fill_(~sampling_mask, -torch.inf)
        return _compute_token_logprobs(
            logits, sampled_ids, options, sampling_mask, sampling_logprobs
        )

    def _apply_temperature(self, logits: Tensor, rows: Tensor) -> Tensor:
        temperature = self._request_state.temperature[rows, None]
        return logits / torch.where(temperature > 0, temperature, 1)

    def _compute_raw_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self._logits.new_empty(len(hidden_states), self._logits.shape[1])
        self._decoder.compute_logits(hidden_states, logits)
        return logits[:, : self._vocab_limit]


def _compute_token_logprobs(
    logits: Tensor,
    target_ids: Tensor,
    options: OutputOptions,
    sampling_mask: Tensor | None,
    sampling_logprobs: list[float] | None = None,
) -> Iterator[TokenLogprobs]:
    token_count, vocab_size = logits.shape
    logprobs = _compute_log_softmax(logits)

    target_logprobs = _gather_logprobs(logprobs, target_ids)
    top = logprobs.topk(min(options.top_logprobs_num, vocab_size))
    top_logprobs = top.values.tolist()
    top_ids = top.indices.tolist()
    requested_logprobs = logprobs[:, list(options.token_ids_logprob)].tolist()
    entropies = [0.0] * token_count
    if options.return_entropy:
        entropies = _compute_entropies(logprobs).tolist()
    mask_ids: list[TokenIds] | list[None] = [None] * token_count
    if sampling_mask is not None and options.return_kept_set:
        row_ends = sampling_mask.sum(1).cumsum(0).tolist()
        mask_ids = np.split(sampling_mask.nonzero()[:, 1].int().cpu().numpy(), row_ends[:-1])

    for index in range(token_count):
        top_pairs = zip(top_logprobs[index], top_ids[index], strict=True)
        yield TokenLogprobs(
            logprob=target_logprobs[index],
            entropy=entropies[index],
            top_logprobs=sorted(top_pairs, reverse=True),
            token_ids_logprobs=requested_logprobs[index],
            sampling_mask=mask_ids[index],
            sampling_logprob=None if sampling_logprobs is None else sampling_logprobs[index],
        )


def _compute_log_softmax(logits: Tensor) -> Tensor:
    vocab_size = logits.shape[1]
    # Pad rows to whole vectors: on a GPU, the order of a row's sum depends on its alignment.
    padded_logits = functional.pad(logits, (0, -vocab_size % 8), value=-torch.inf)
    return padded_logits.log_softmax(1)[:, :vocab_size]


def _gather_logprobs(logprobs: Tensor, token_ids: Tensor) -> list[float]:
    return logprobs.gather(1, token_ids.long()[:, None])[:, 0].tolist()


def _compute_entropies(logprobs: Tensor) -> Tensor:
    """Sum in fixed point, since the order of a floating-point sum depends on the batch size."""
    summands = torch.special.entr(logprobs.exp())
    entropies = (summands * ENTROPY_FIXED_POINT_SCALE).long().sum(1) / ENTROPY_FIXED_POINT_SCALE
    return entropies.where(summands.isfinite().all(1), torch.nan)
