"""Selects the rows whose new tokens could complete a stop string."""

import numpy as np
from numpy.typing import NDArray

from rollout.engine.array_utils import Int32Array, expand_counts
from rollout.engine.resolved_config import TOKEN_RING_SIZE
from rollout.engine.scheduler.output import RequestStateSnapshot
from rollout.engine.scheduler.stop_checker import StopChecker


class StopStringFilter:
    """Avoids detokenizing every row after every batch, which would take longer than the batch.

    It keeps one mask of candidate token ids for the stop strings of all rows.
    """

    def __init__(self, stop_checker: StopChecker, row_count: int) -> None:
        self._stop_checker = stop_checker
        self._has_stop_strings = np.zeros(row_count, bool)
        self._is_candidate_token = np.zeros(stop_checker.vocab_size, bool)
        self._stop_strings: set[str] = set()  # Those that the mask covers.

    def add_row(self, row: int, stop_strings: tuple[str, ...]) -> None:
        self._has_stop_strings[row] = bool(stop_strings)
        for stop_string in stop_strings:
            if stop_string not in self._stop_strings:
                token_ids = self._stop_checker.find_candidate_token_ids(stop_string)
                self._is_candidate_token[token_ids] = True
                self._stop_strings.add(stop_string)

    def clear_if_unused(self, is_decoding: NDArray[np.bool_]) -> None:
        """Clear the candidate mask if no row in `is_decoding` has stop strings."""
        if self._stop_strings and not (self._has_stop_strings & is_decoding).any():
            self._is_candidate_token[:] = False
            self._stop_strings.clear()

    def select_rows(
        self, rows: Int32Array, old_lengths: Int32Array, state: RequestStateSnapshot
    ) -> Int32Array:
        """Return the `rows` with stop strings that sampled a candidate token.

        `old_lengths` is indexed by row, and gives the lengths before the batch.
        """
        rows = rows[self._has_stop_strings[rows]]
        if len(rows) == 0:
            return rows
        row_indices, offsets = expand_counts(state.length[rows] - old_lengths[rows])
        token_rows = rows[row_indices]
        positions = old_lengths[token_rows] + offsets
        token_ids = state.recent_token_ids[token_rows, positions % TOKEN_RING_SIZE]
        return np.unique(token_rows[self._is_candidate_token[token_ids]])
