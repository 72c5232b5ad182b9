"""Decides how each request's grammar is enforced, and allocates the device's automaton memory.

A grammar with an automaton is enforced inside the decode graph, like any other sampling parameter.
One without an automaton, or whose automaton does not fit, needs a matcher on the host. A batch with
such a row has a single step and no draft tokens, since the host must see each token.
"""

from typing import NamedTuple

import numpy as np

from rollout.engine.array_utils import Int32Array
from rollout.engine.grammar import TokenAutomaton
from rollout.engine.request import Request
from rollout.engine.scheduler.output import GrammarBatch, NewMatcher
from rollout.engine.scheduler.request_table import RequestTable
from rollout.kernels.grammar import NO_GRAMMAR_TABLE


class TableRange(NamedTuple):
    start: int
    end: int


class GrammarPolicy:
    """`table_capacity` is the number of entries that the device has for all automata."""

    def __init__(self, request_table: RequestTable, table_capacity: int) -> None:
        row_count = len(request_table.lengths)
        self._request_table = request_table
        self._table_capacity = table_capacity
        self._table_ranges: dict[str, TableRange] = {}  # By digest.
        self._row_generations = np.zeros(row_count, np.int64)  # When each row was added.
        self._table_offsets = np.full(row_count, NO_GRAMMAR_TABLE, np.int32)
        self._class_counts = np.zeros(row_count, np.int32)
        self._has_matcher = np.zeros(row_count, bool)
        self._has_seen_grammar = False
        # What the next batch with a grammar must set up.
        self._new_tables: list[tuple[int, TokenAutomaton]] = []
        self._new_automaton_rows: list[int] = []
        self._new_matchers: list[NewMatcher] = []

    def add_row(self, row: int, request: Request) -> None:
        self._table_offsets[row] = NO_GRAMMAR_TABLE
        self._has_matcher[row] = False
        grammar = request.grammar
        if grammar is None:
            return
        self._has_seen_grammar = True
        self._row_generations[row] = self._request_table.generations[row]
        if grammar.automaton is not None:
            offset = self._find_or_allocate_table(grammar.digest, grammar.automaton)
            if offset is not None:
                self._table_offsets[row] = offset
                self._class_counts[row] = grammar.automaton.class_count
                self._new_automaton_rows.append(row)
                return
        self._has_matcher[row] = True
        output_token_ids = self._request_table.get_output_token_ids(row).copy()
        matcher = NewMatcher(row=row, request=request, output_token_ids=output_token_ids)
        self._new_matchers.append(matcher)

    def needs_matcher(self, rows: Int32Array) -> bool:
        return self._has_seen_grammar and bool(self._has_matcher[rows].any())

    def schedule_grammars(self, rows: Int32Array) -> GrammarBatch | None:
        """Return the grammars of a decode batch of `rows`, or None if no row has one."""
        if not self._has_seen_grammar:
            return None
        matcher_indices = np.flatnonzero(self._has_matcher[rows])
        if len(matcher_indices) == 0 and (self._table_offsets[rows] == NO_GRAMMAR_TABLE).all():
            return None
        batch = GrammarBatch(
            new_tables=self._new_tables,
            new_automaton_rows=self._new_automaton_rows,
            new_matchers=self._new_matchers,
            table_offsets=self._table_offsets.copy(),
            class_counts=self._class_counts.copy(),
            matcher_indices=matcher_indices,
        )
        self._new_tables = []
        self._new_automaton_rows = []
        self._new_matchers = []
        return batch

    def _find_or_allocate_table(self, digest: str, automaton: TokenAutomaton) -> int | None:
        """Return the offset of the automaton's table, or None if it does not fit.

        A table that no running request uses is never reused, since a release may have erased it.
        """
        is_running = self._row_generations == self._request_table.generations
        used_offsets = self._table_offsets[is_running]
        if digest in self._table_ranges and self._table_ranges[digest].start in used_offsets:
            return self._table_ranges[digest].start
        used_starts = set(used_offsets.tolist())
        self._table_ranges = {
            key: table for key, table in self._table_ranges.items() if table.start in used_starts
        }
        size = automaton.entry_count
        start = 0
        for table in sorted(self._table_ranges.values()):
            if table.start - start >= size:
                break
            start = table.end
        if start + size > self._table_capacity:
            return None
        self._table_ranges[digest] = TableRange(start=start, end=start + size)
        self._new_tables.append((start, automaton))
        return start
