"""Reads a sample's logprobs, weight versions and text, for every result format."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.detokenizer import IncrementalDetokenizer, TokenBytesCache, get_text_prefix
from rollout.engine.request import Request, Sample, TokenIds, TokenLogprobs
from rollout.sampling_masks import SamplingMasks


class TopLogprobs(NamedTuple):
    """The most likely tokens at each position, in descending order: [positions, k]."""

    token_ids: TokenIds
    logprobs: NDArray[np.float32]


def get_output_logprobs(sample: Sample) -> NDArray[np.float32]:
    """Return the logprobs of the output tokens, of the kind that the request asked for."""
    if not sample.request.needs_unadjusted_logits:
        return sample.logprobs
    return _replace_prefix(sample.logprobs, [detail.logprob for detail in sample.output_details])


def get_output_entropies(sample: Sample) -> NDArray[np.float32]:
    """Return the entropies of the distributions that `get_output_logprobs` is taken from."""
    if not sample.request.needs_unadjusted_logits:
        return sample.entropies
    return _replace_prefix(sample.entropies, [detail.entropy for detail in sample.output_details])


def get_sampling_masks(sample: Sample) -> SamplingMasks | None:
    """Return the ids that each output token was sampled from, if they were recorded."""
    if not sample.request.output_options.return_kept_set:
        return None
    masks = (detail.sampling_mask for detail in sample.output_details)
    return SamplingMasks([mask for mask in masks if mask is not None])


def get_sampling_logprobs(sample: Sample) -> list[float]:
    """Return each output token's logprob, normalized over its recorded sampling mask."""
    if sample.request.output_options.logprobs == "sampled":
        return sample.logprobs.tolist()
    logprobs = (detail.sampling_logprob for detail in sample.output_details)
    return [logprob for logprob in logprobs if logprob is not None]


def stack_top_logprobs(details: list[TokenLogprobs], top_count: int) -> TopLogprobs:
    """A position has fewer than `top_count` entries only if the vocabulary is smaller."""
    pairs = chain.from_iterable(detail.top_logprobs for detail in details)
    values = np.fromiter(chain.from_iterable(pairs), np.float64)
    values = values.reshape(len(details), -1 if details else top_count, 2)
    return TopLogprobs(
        token_ids=values[..., 1].astype(np.int32), logprobs=values[..., 0].astype(np.float32)
    )


def iter_version_spans(sample: Sample) -> Iterator[tuple[str, int, int]]:
    """Yield (weight version, start, end) over the output tokens."""
    start = 0
    for version, end in sample.version_spans:
        yield version, start, end
        start = end


class OutputText:
    """The text of one sample. Each update decodes only the tokens that are new.

    Attributes:
        token_offsets: Where each output token starts in the text, if `record_offsets` is set.
    """

    def __init__(
        self, token_bytes: TokenBytesCache, request: Request, record_offsets: bool = False
    ) -> None:
        self._sampling_params = request.sampling_params
        self._detokenizer = IncrementalDetokenizer(
            token_bytes,
            get_text_prefix(request),
            skip_special_tokens=self._sampling_params.skip_special_tokens,
        )
        self._records_offsets = record_offsets
        self._text = ""
        self._decoded_count = 0
        self.token_offsets: list[int] = []

    def update_text(self, sample: Sample) -> str:
        """Return the text of `sample`, which starts with the text that the last call returned.

        A final text excludes the stop token or string unless `no_stop_trim` is set. Any other
        excludes an incomplete character, and what may be the start of a stop string.
        """
        new_token_ids = sample.output_token_ids[self._decoded_count :].tolist()
        self._decoded_count += len(new_token_ids)
        should_trim = not self._sampling_params.no_stop_trim
        if sample.finish_reason is None:
            self._append_tokens(new_token_ids, is_final=False)
            stop_strings = self._sampling_params.stop_strings if should_trim else ()
            return self._text[: find_partial_stop(self._text, stop_strings)]

        matched_stop = sample.matched_stop
        if isinstance(matched_stop, str):
            text = self._cut_at_stop_string(new_token_ids, matched_stop, should_trim)
        elif matched_stop is not None and should_trim:
            self._append_tokens(new_token_ids[:-1], is_final=True)
            text = self._text
            if self._records_offsets:
                self.token_offsets.append(len(text))
        else:
            self._append_tokens(new_token_ids, is_final=True)
            text = self._text
        if self._records_offsets:
            self.token_offsets = [min(offset, len(text)) for offset in self.token_offsets]
        return text

    def _cut_at_stop_string(self, new_token_ids: list[int], stop: str, should_trim: bool) -> str:
        # `min_new_tokens` may have passed over earlier matches. The last token completes this one.
        self._append_tokens(new_token_ids[:-1], is_final=False)
        search_start = max(len(self._text) - len(stop) + 1, 0)
        self._append_tokens(new_token_ids[-1:], is_final=True)
        start = self._text.find(stop, search_start)
        if start < 0:  # The stop string contains a special token that the text skips.
            return self._text
        return self._text[: start if should_trim else start + len(stop)]

    def _append_tokens(self, token_ids: list[int], is_final: bool) -> None:
        if self._records_offsets:
            text, offsets = self._detokenizer.decode_with_offsets(token_ids, is_final)
            self.token_offsets += offsets
        else:
            text = self._detokenizer.decode_tokens(token_ids, is_final)
        self._text += text


def find_partial_stop(text: str, stop_strings: Sequence[str]) -> int:
    """Return where the longest suffix of `text` that begins a stop string starts, or its length."""
    earliest_start = len(text)
    for stop in stop_strings:
        start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            earliest_start = min(earliest_start, start)
    return earliest_start


def _replace_prefix(values: NDArray[np.float32], prefix: list[float]) -> NDArray[np.float32]:
    """The details cover the positions whose logits were adjusted. The sampler covers the rest."""
    return np.concatenate([np.array(prefix, np.float32), values[len(prefix) :]])
