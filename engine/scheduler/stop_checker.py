"""Finds stop strings on the host.

Outputs are never re-encoded: the token that completes a stop string is kept whole. Stop strings
are matched against the bytes of the output, special tokens included.
"""

import re
from bisect import bisect_left
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.detokenizer import TokenBytesCache, get_text_prefix
from rollout.engine.request import Request, TokenIds

SUFFIX_CHARACTER_COUNT = 4  # The end of a stop string by which its candidate tokens are found.
SUFFIX_CACHE_SIZE = 256
TOKEN_SEPARATOR = b"\xff"  # Occurs in no UTF-8 text.


class StopMatch(NamedTuple):
    output_length: int  # Includes the token that completes the stop string.
    stop_string: str


class StopChecker:
    """Finds the first stop string in a request's new tokens.

    Checking every request after every batch would take longer than the batch. The scheduler
    therefore calls `find_stop` only for requests with a token from `find_candidate_token_ids`.
    """

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._token_bytes = TokenBytesCache(tokenizer)
        self._find_tokens_cached = lru_cache(SUFFIX_CACHE_SIZE)(self._find_tokens_completing)

    def find_candidate_token_ids(self, stop: str) -> NDArray[np.intp]:
        """Return the ids of all tokens that can complete `stop`, and possibly some others."""
        return self._find_tokens_cached(stop[-SUFFIX_CHARACTER_COUNT:].encode())

    def find_stop(
        self, request: Request, output_token_ids: TokenIds, checked_count: int
    ) -> StopMatch | None:
        """Return the first stop string that a token after the first `checked_count` completes.

        If one token completes several, the one that starts first in the text is returned.
        """
        sampling_params = request.sampling_params
        checked_count = max(checked_count, sampling_params.min_new_tokens - 1)
        if checked_count >= len(output_token_ids):
            return None
        stops = {stop: stop.encode() for stop in sampling_params.stop_strings}
        # A token has at least one byte, which bounds how far back a match can start.
        window_start = max(checked_count - max(map(len, stops.values())), 0)
        token_bytes = self._get_window_bytes(request, output_token_ids, window_start)
        window = b"".join(token_bytes)
        boundaries = list(accumulate(map(len, token_bytes), initial=0))
        checked_byte_count = boundaries[checked_count - window_start]

        matches = []
        for stop, stop_bytes in stops.items():
            start = window.find(stop_bytes, max(checked_byte_count - len(stop_bytes) + 1, 0))
            if start >= 0:
                output_length = window_start + bisect_left(boundaries, start + len(stop_bytes))
                matches.append((output_length, start, stop))
        if not matches:
            return None
        output_length, _, stop = min(matches)
        return StopMatch(output_length=output_length, stop_string=stop)

    def _get_window_bytes(
        self, request: Request, output_token_ids: TokenIds, window_start: int
    ) -> list[bytes]:
        token_ids = output_token_ids[window_start:].tolist()
        if window_start > 0:
            return self._token_bytes.get_bytes_list(token_ids, skip_special_tokens=False)
        return self._token_bytes.get_continuation_bytes(
            token_ids, get_text_prefix(request), skip_special_tokens=False
        )

    def _find_tokens_completing(self, suffix: bytes) -> NDArray[np.intp]:
        """Return the ids of the tokens that contain `suffix`, or start with its end."""
        vocabulary_bytes, token_offsets = self._joined_vocabulary
        patterns = [suffix, *(TOKEN_SEPARATOR + suffix[start:] for start in range(1, len(suffix)))]
        matches = re.finditer(b"|".join(map(re.escape, patterns)), vocabulary_bytes)
        last_byte_offsets = [match.end() - 1 for match in matches]
        return np.searchsorted(token_offsets, last_byte_offsets, side="right") - 1

    @cached_property
    def _joined_vocabulary(self) -> tuple[bytes, NDArray[np.intp]]:
        """The bytes of all tokens, each after a separator, and the offsets of the separators."""
        token_bytes = self._token_bytes.get_bytes_list(
            range(self.vocab_size), skip_special_tokens=False
        )
        entries = [TOKEN_SEPARATOR + data for data in token_bytes]
        return b"".join(entries), np.cumsum([0, *map(len, entries)])
