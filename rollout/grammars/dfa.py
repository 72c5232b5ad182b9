"""Converts an NFA to a deterministic finite automaton (DFA), by subset construction."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.grammars.nfa import ACCEPTING_STATE, NFA, NoAutomatonError
from rollout.kernels.grammar import DEAD_GRAMMAR_STATE

MAX_STATE_COUNT = 4096
MAX_VISIT_COUNT = 1_000_000  # NFA states and edges, which bounds the time of the construction.

StateSet = frozenset[int]


class DFA(NamedTuple):
    """The initial state is 0. An accepting state is reachable from the target of any transition."""

    byte_classes: NDArray[np.intp]  # [256]. The bytes of a class have equal transitions.
    transitions: NDArray[np.int16]  # [state count, class count]
    is_accepting: NDArray[np.bool_]  # [state count]


def build_dfa(nfa: NFA) -> DFA:
    """Raise NoAutomatonError if the DFA is too large, and ValueError if it accepts nothing."""
    return DFABuilder(nfa).build_dfa()


class DFABuilder:
    def __init__(self, nfa: NFA) -> None:
        self._nfa = nfa
        class_starts = {0}
        for edges in nfa.byte_edges:
            for edge in edges:
                class_starts.update((edge.first_byte, edge.last_byte + 1))
        self._byte_classes = np.searchsorted(sorted(class_starts), range(256), side="right") - 1
        self._closures: list[StateSet] = []  # By DFA state.
        self._states_by_closure: dict[StateSet, int] = {}
        self._states_by_targets: dict[StateSet, int] = {}
        self._visit_count = 0

    def build_dfa(self) -> DFA:
        byte_classes = self._byte_classes.tolist()
        self._get_state(frozenset([self._nfa.start_state]))
        rows = []
        for closure in self._closures:  # The loop appends to the list.
            targets_by_class = defaultdict(list)
            for nfa_state in closure:
                for first_byte, last_byte, target in self._nfa.byte_edges[nfa_state]:
                    classes = range(byte_classes[first_byte], byte_classes[last_byte] + 1)
                    self._count_visits(len(classes))
                    for byte_class in classes:
                        targets_by_class[byte_class].append(target)
            row = [DEAD_GRAMMAR_STATE] * (byte_classes[-1] + 1)
            for byte_class, targets in targets_by_class.items():
                row[byte_class] = self._get_state(frozenset(targets))
            rows.append(row)

        is_accepting = np.array([ACCEPTING_STATE in closure for closure in self._closures])
        live_states = _find_live_states(rows, np.flatnonzero(is_accepting).tolist())
        if 0 not in live_states:
            raise ValueError("no text matches it")
        transitions = np.array(rows, np.int16)
        transitions[~np.isin(transitions, list(live_states))] = DEAD_GRAMMAR_STATE
        return DFA(
            byte_classes=self._byte_classes, transitions=transitions, is_accepting=is_accepting
        )

    def _get_state(self, targets: StateSet) -> int:
        if targets not in self._states_by_targets:
            closure = self._compute_closure(targets)
            if closure not in self._states_by_closure:
                if len(self._closures) >= MAX_STATE_COUNT:
                    raise NoAutomatonError(f"the DFA has more than {MAX_STATE_COUNT} states")
                self._states_by_closure[closure] = len(self._closures)
                self._closures.append(closure)
            self._states_by_targets[targets] = self._states_by_closure[closure]
        return self._states_by_targets[targets]

    def _compute_closure(self, nfa_states: StateSet) -> StateSet:
        """Return the states that epsilon edges reach and that accept or have byte edges."""
        visited = set(nfa_states)
        stack = list(nfa_states)
        while stack:
            for target in self._nfa.epsilon_edges[stack.pop()]:
                if target not in visited:
                    visited.add(target)
                    stack.append(target)
        self._count_visits(len(visited))
        byte_edges = self._nfa.byte_edges
        return frozenset(
            state for state in visited if byte_edges[state] or state == ACCEPTING_STATE
        )

    def _count_visits(self, count: int) -> None:
        self._visit_count += count
        if self._visit_count > MAX_VISIT_COUNT:
            raise NoAutomatonError(f"the DFA takes more than {MAX_VISIT_COUNT} steps to build")


def _find_live_states(rows: list[list[int]], accepting_states: list[int]) -> set[int]:
    """Return the states from which an accepting state is reachable."""
    predecessors = defaultdict(list)
    for state, row in enumerate(rows):
        for target in set(row):
            predecessors[target].append(state)
    live_states = set(accepting_states)
    stack = list(accepting_states)
    while stack:
        for state in predecessors[stack.pop()]:
            if state not in live_states:
                live_states.add(state)
                stack.append(state)
    return live_states
