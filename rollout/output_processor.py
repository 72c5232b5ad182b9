"""Builds a `RolloutBatch` from a call's finished samples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.batch import RolloutBatch
from rollout.engine.detokenizer import TokenBytesCache
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.request import OutputOptions, Sample
from rollout.groups import PartialGroup
from rollout.sample_output import (
    get_output_entropies,
    get_output_logprobs,
    get_sampling_masks,
    stack_top_logprobs,
)
from rollout.stats import RolloutReport


class OutputProcessor:
    """Pads samples into batches, and holds the tokenizer's byte table for their texts.

    Attributes:
        token_bytes: None if the engine returns no text.
    """

    def __init__(self, model_info: ModelInfo, returns_text: bool) -> None:
        self._tokenizer = model_info.tokenizer
        self._vocab_limit = model_info.vocab_limit
        self.token_bytes: TokenBytesCache | None = None
        if returns_text and self._tokenizer is not None:
            self.token_bytes = TokenBytesCache(self._tokenizer)

    def build_batch(
        self,
        groups: list[PartialGroup],
        *,
        unfinished: list[PartialGroup],
        output_options: OutputOptions,
        weight_version: str,
        report: RolloutReport,
        min_widths: tuple[int, int] = (0, 0),
    ) -> RolloutBatch:
        """`min_widths` has the minimum column counts of the prompts and of the responses."""
        prompt_width, response_width = min_widths
        samples = [sample for group in groups for sample in group.samples]
        pad_token_id = self._get_pad_token_id()
        prompt_ids, prompt_mask = _pad_rows(
            [sample.request.prompt_token_ids for sample in samples],
            np.int64,
            pad_token_id,
            prompt_width,
            pad_left=True,
        )
        response_ids, response_mask = _pad_rows(
            [sample.output_token_ids for sample in samples], np.int64, pad_token_id, response_width
        )
        logprob_rows = [get_output_logprobs(sample) for sample in samples]
        logprobs, _ = _pad_rows(logprob_rows, np.float32, 0, response_width)
        entropies = None
        if output_options.return_entropy:
            entropy_rows = [get_output_entropies(sample) for sample in samples]
            entropies, _ = _pad_rows(entropy_rows, np.float32, 0, response_width)
        sampling_masks = None
        if output_options.return_kept_set:
            sampling_masks = [get_sampling_masks(sample) for sample in samples]
        top_token_ids = None
        top_logprobs = None
        if output_options.top_logprobs_num > 0:
            top_count = min(output_options.top_logprobs_num, self._vocab_limit)
            top_token_ids, top_logprobs = _pad_top_logprobs(
                samples, (*response_ids.shape, top_count), pad_token_id
            )
        return RolloutBatch(
            prompt_ids=prompt_ids,
            prompt_mask=prompt_mask,
            response_ids=response_ids,
            response_mask=response_mask,
            logprobs=logprobs,
            entropies=entropies,
            top_token_ids=top_token_ids,
            top_logprobs=top_logprobs,
            finish_reasons=[sample.finish_reason or "abort" for sample in samples],
            labels=[group.label for group in groups for _ in group.samples],
            weight_version=weight_version,
            report=report,
            kept_sets=sampling_masks,
            unfinished=unfinished,
            _samples=samples,
            _token_bytes=self.token_bytes,
        )

    def _get_pad_token_id(self) -> int:
        """Read for each batch, since trainers set `engine.tokenizer.pad_token` after the start."""
        pad_token_id: int | None = None if self._tokenizer is None else self._tokenizer.pad_token_id
        if pad_token_id is None or pad_token_id >= self._vocab_limit:
            return 0
        return pad_token_id


def _pad_top_logprobs(
    samples: list[Sample], shape: tuple[int, ...], pad_token_id: int
) -> tuple[Tensor, Tensor]:
    """Return the ids and the logprobs of the most likely tokens: [rows, positions, k]."""
    token_ids = np.full(shape, pad_token_id, np.int64)
    logprobs = np.zeros(shape, np.float32)
    for row, sample in enumerate(samples):
        top = stack_top_logprobs(sample.output_details, shape[2])
        token_ids[row, : len(top.token_ids)] = top.token_ids
        logprobs[row, : len(top.logprobs)] = top.logprobs
    return torch.from_numpy(token_ids), torch.from_numpy(logprobs)


def _pad_rows(
    rows: Sequence[np.ndarray], dtype: type, pad_value: int, min_width: int, pad_left: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the padded rows, and a mask that is true at their values."""
    max_length = max([min_width, *map(len, rows)])
    mask = np.zeros((len(rows), max_length), bool)
    values: np.ndarray = np.full(mask.shape, pad_value, dtype)
    for index, row in enumerate(rows):
        columns = slice(max_length - len(row), max_length) if pad_left else slice(len(row))
        values[index, columns] = row
        mask[index, columns] = True
    return torch.from_numpy(values), torch.from_numpy(mask)
