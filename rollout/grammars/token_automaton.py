"""Converts a DFA over bytes to one over token ids."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.grammar import TokenAutomaton
from rollout.grammars.dfa import DFA
from rollout.grammars.nfa import NoAutomatonError
from rollout.kernels.grammar import DEAD_GRAMMAR_STATE

MAX_TRANSITION_COUNT = 1 << 22
MAX_CLASS_COUNT = np.iinfo(np.int16).max
MAX_LOOKUP_COUNT = 1 << 27  # Bounds the time of the conversion.


class ByteColumn(NamedTuple):
    """The tokens that have a byte at one offset, and those bytes."""

    token_ids: NDArray[np.intp]
    values: NDArray[np.uint8]


def split_into_columns(token_bytes: list[bytes]) -> list[ByteColumn]:
    """Return a column for each byte offset within a token."""
    lengths = np.array([len(data) for data in token_bytes])
    starts = np.cumsum(lengths) - lengths
    joined_bytes = np.frombuffer(b"".join(token_bytes), np.uint8)
    columns = []
    for offset in range(lengths.max()):
        token_ids = np.flatnonzero(lengths > offset)
        values = joined_bytes[starts[token_ids] + offset]
        columns.append(ByteColumn(token_ids=token_ids, values=values))
    return columns


def build_token_automaton(
    dfa: DFA, columns: list[ByteColumn], vocab_limit: int, stop_token_ids: Sequence[int]
) -> TokenAutomaton:
    """Raise NoAutomatonError if the table is too large.

    Stop tokens are allowed exactly in the accepting states, and tokens without bytes in none.
    """
    states = np.arange(len(dfa.transitions), dtype=np.int16)
    classes = StringClasses(dfa)
    token_classes = np.full(
        vocab_limit, classes.add_class(np.full_like(states, DEAD_GRAMMAR_STATE))
    )
    token_classes[columns[0].token_ids] = classes.add_class(states)  # The empty string.
    for token_ids, values in columns:
        token_classes[token_ids] = classes.append_bytes(token_classes[token_ids], values)
    stop_targets = np.where(dfa.is_accepting, states, np.int16(DEAD_GRAMMAR_STATE))
    token_classes[list(stop_token_ids)] = classes.add_class(stop_targets)

    used_classes, token_classes = np.unique(token_classes, return_inverse=True)
    transitions = np.stack([classes.targets[index] for index in used_classes], axis=1)
    table = np.concatenate([token_classes, transitions.ravel()], dtype=np.int16)
    return TokenAutomaton(
        class_count=len(used_classes),
        entry_count=len(table),
        compressed_table=zlib.compress(table.tobytes(), level=1),
    )


class StringClasses:
    """Numbers the classes of byte strings that lead from each state of a DFA to equal states."""

    def __init__(self, dfa: DFA) -> None:
        self.targets: list[NDArray[np.int16]] = []  # For each class, the target of each state.
        self._byte_classes = dfa.byte_classes
        # The added row is at index DEAD_GRAMMAR_STATE, which is -1.
        padded = np.pad(dfa.transitions, ((0, 1), (0, 0)), constant_values=DEAD_GRAMMAR_STATE)
        self._targets_by_byte_class = padded.T.copy()
        self._classes_by_targets: dict[bytes, int] = {}
        self._classes_by_pair: dict[int, int] = {}

    def add_class(self, targets: NDArray[np.int16]) -> int:
        """Return the class that has `targets`, which may exist already."""
        key = targets.tobytes()
        if key not in self._classes_by_targets:
            class_count = len(self.targets) + 1
            if class_count > min(MAX_CLASS_COUNT, MAX_TRANSITION_COUNT // len(targets)):
                raise NoAutomatonError(f"{class_count} token classes exceed the table's size")
            self._classes_by_targets[key] = len(self.targets)
            self.targets.append(targets)
        return self._classes_by_targets[key]

    def append_bytes(self, classes: np.ndarray, values: NDArray[np.uint8]) -> np.ndarray:
        """Return the classes of strings of `classes` that are followed by the bytes `values`."""
        pairs = classes * len(self._targets_by_byte_class) + self._byte_classes[values]
        unique_pairs, pair_indices = np.unique(pairs, return_inverse=True)
        new_classes = [self._get_pair_class(pair) for pair in unique_pairs.tolist()]
        return np.array(new_classes)[pair_indices]

    def _get_pair_class(self, pair: int) -> int:
        if pair not in self._classes_by_pair:
            string_class, byte_class = divmod(pair, len(self._targets_by_byte_class))
            targets = self._targets_by_byte_class[byte_class].take(self.targets[string_class])
            if len(self._classes_by_pair) * len(targets) > MAX_LOOKUP_COUNT:
                raise NoAutomatonError(f"the table takes more than {MAX_LOOKUP_COUNT} lookups")
            self._classes_by_pair[pair] = self.add_class(targets)
        return self._classes_by_pair[pair]
