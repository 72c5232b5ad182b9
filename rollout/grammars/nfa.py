"""Converts xgrammar's syntax tree to a nondeterministic finite automaton (NFA) over bytes."""

import json
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

# The serialization formats of xgrammar 0.2.7 and 0.2.9, whose syntax trees have the same layout.
KNOWN_FORMAT_VERSIONS = ("v16", "v18")
MAX_STATE_COUNT = 100_000
ACCEPTING_STATE = 0
UNBOUNDED_COUNT = -1
MAX_CODE_POINT = 0x10FFFF
UTF8_LENGTH_LIMITS = (0x7F, 0x7FF, 0xFFFF)  # The last code points with one, two and three bytes.
UTF8_CONTINUATION_BITS = 6
# A rule's token budget, character budget, capture name, laziness and temperature, if it has none.
DEFAULT_RULE_ATTRIBUTES = [-1, -1, "", False, None]

InclusiveRange = tuple[int, int]


class NoAutomatonError(Exception):
    """The grammar has no finite automaton within the size limits."""


class ExpressionType(IntEnum):
    """The node types of xgrammar's syntax tree that have a conversion."""

    BYTE_STRING = 0
    CHARACTER_CLASS = 1
    CHARACTER_CLASS_STAR = 2
    EMPTY_STRING = 3
    RULE_REFERENCE = 4
    SEQUENCE = 5
    CHOICES = 6
    TAG_DISPATCH = 7
    REPEAT = 8


class ByteEdge(NamedTuple):
    first_byte: int
    last_byte: int
    target: int


class NFA(NamedTuple):
    start_state: int
    byte_edges: list[list[ByteEdge]]  # By state.
    epsilon_edges: list[list[int]]  # By state.


def build_nfa(syntax_tree: str) -> NFA:
    """Convert the JSON of an `xgrammar.Grammar`, or raise NoAutomatonError."""
    try:
        return NFABuilder(syntax_tree).build_root()
    except RecursionError:
        raise NoAutomatonError("the rules are nested too deeply") from None


class NFABuilder:
    """Each `_add_` method returns a state that matches an expression and then goes to `target`.

    A rule is expanded once for each target, so tail recursion becomes a loop.
    """

    def __init__(self, syntax_tree: str) -> None:
        tree = json.loads(syntax_tree)
        if tree["__VERSION__"] not in KNOWN_FORMAT_VERSIONS:
            raise NoAutomatonError(f"the syntax tree has the format {tree['__VERSION__']!r}")
        self._rules = tree["rules"]
        self._root_rule_id = tree["root_rule_id"]
        self._expression_data = tree["grammar_expr_data"]
        self._expression_offsets = tree["grammar_expr_indptr"]
        self._byte_edges: list[list[ByteEdge]] = [[]]
        self._epsilon_edges: list[list[int]] = [[]]
        self._rule_states: dict[tuple[int, int], int] = {}  # By (rule id, target).
        self._open_rule_ids: set[int] = set()

    def build_root(self) -> NFA:
        return NFA(
            start_state=self._add_rule(self._root_rule_id, ACCEPTING_STATE),
            byte_edges=self._byte_edges,
            epsilon_edges=self._epsilon_edges,
        )

    def _read_expression(self, expression_id: int) -> tuple[int, list[int]]:
        """Return the type and the operands of an expression."""
        offset = self._expression_offsets[expression_id]
        expression_type, length = self._expression_data[offset : offset + 2]
        return expression_type, self._expression_data[offset + 2 : offset + 2 + length]

    def _add_state(self, *epsilon_targets: int) -> int:
        if len(self._byte_edges) >= MAX_STATE_COUNT:
            raise NoAutomatonError(f"the NFA has more than {MAX_STATE_COUNT} states")
        self._byte_edges.append([])
        self._epsilon_edges.append(list(epsilon_targets))
        return len(self._byte_edges) - 1

    def _add_rule(self, rule_id: int, target: int) -> int:
        if (rule_id, target) in self._rule_states:
            return self._rule_states[rule_id, target]
        name, body_id, _lookahead_id, _is_exact_lookahead, *attributes = self._rules[rule_id]
        if rule_id in self._open_rule_ids or attributes != DEFAULT_RULE_ATTRIBUTES:
            raise NoAutomatonError(f"rule {name!r} is recursive or has attributes")
        state = self._add_state()
        self._rule_states[rule_id, target] = state
        self._open_rule_ids.add(rule_id)
        self._epsilon_edges[state].append(self._add_expression(body_id, target))
        self._open_rule_ids.remove(rule_id)
        return state

    def _add_expression(self, expression_id: int, target: int) -> int:
        expression_type, operands = self._read_expression(expression_id)
        match expression_type:
            case ExpressionType.BYTE_STRING:
                return self._add_byte_ranges([(value, value) for value in operands], target)
            case ExpressionType.CHARACTER_CLASS:
                return self._add_character_class(operands, target)
            case ExpressionType.CHARACTER_CLASS_STAR:
                loop = self._add_state(target)
                self._epsilon_edges[loop].append(self._add_character_class(operands, loop))
                return loop
            case ExpressionType.EMPTY_STRING:
                return target
            case ExpressionType.RULE_REFERENCE:
                return self._add_rule(operands[0], target)
            case ExpressionType.SEQUENCE:
                for element_id in reversed(operands):
                    target = self._add_expression(element_id, target)
                return target
            case ExpressionType.CHOICES:
                choices = [self._add_expression(choice_id, target) for choice_id in operands]
                return self._add_state(*choices)
            case ExpressionType.TAG_DISPATCH:
                return self._add_free_text(operands, target)
            case ExpressionType.REPEAT:
                return self._add_repetition(operands, target)
        raise NoAutomatonError(f"expression type {expression_type} has no conversion")

    def _add_byte_ranges(self, byte_ranges: Sequence[InclusiveRange], target: int) -> int:
        for first_byte, last_byte in reversed(byte_ranges):
            state = self._add_state()
            self._byte_edges[state].append(ByteEdge(first_byte, last_byte, target))
            target = state
        return target

    def _add_character_class(self, operands: list[int], target: int) -> int:
        is_negated, *bounds = operands
        code_point_ranges = list(zip(bounds[::2], bounds[1::2], strict=True))
        if is_negated:
            code_point_ranges = _complement_ranges(code_point_ranges)
        state = self._add_state()
        # Encodings that end alike share states, or the DFA would have one for each first byte.
        suffix_states: dict[tuple[InclusiveRange, ...], int] = {(): target}
        for first, last in code_point_ranges:
            for byte_ranges in _encode_code_point_range(first, last):
                for index in reversed(range(1, len(byte_ranges))):
                    suffix = byte_ranges[index:]
                    if suffix not in suffix_states:
                        next_state = suffix_states[suffix[1:]]
                        suffix_states[suffix] = self._add_byte_ranges(suffix[:1], next_state)
                edge = ByteEdge(*byte_ranges[0], suffix_states[byte_ranges[1:]])
                self._byte_edges[state].append(edge)
        return state

    def _add_repetition(self, operands: list[int], target: int) -> int:
        rule_id, min_count, max_count = operands
        state = self._add_state(target)
        if max_count == UNBOUNDED_COUNT:
            self._epsilon_edges[state].append(self._add_rule(rule_id, state))
        else:
            for _ in range(max_count - min_count):
                state = self._add_state(target, self._add_rule(rule_id, state))
        for _ in range(min_count):
            state = self._add_rule(rule_id, state)
        return state

    def _add_free_text(self, operands: list[int], target: int) -> int:
        """Match any bytes without an excluded string. A state is the longest prefix of one."""
        *tags, _loops_after_tag, excluded_list_id = operands
        if tags:
            raise NoAutomatonError("free text with tags has no conversion")
        _, excluded_ids = self._read_expression(excluded_list_id)
        excluded = tuple(bytes(self._read_expression(string_id)[1]) for string_id in excluded_ids)
        prefixes = {b""} | {string[:end] for string in excluded for end in range(len(string))}
        states = {prefix: self._add_state(target) for prefix in sorted(prefixes)}
        for prefix, state in states.items():
            edges = self._byte_edges[state]
            for value in range(256):
                text = prefix + bytes([value])
                if text.endswith(excluded):
                    continue
                while text not in states:
                    text = text[1:]
                if edges and (edges[-1].last_byte, edges[-1].target) == (value - 1, states[text]):
                    edges[-1] = edges[-1]._replace(last_byte=value)
                else:
                    edges.append(ByteEdge(value, value, states[text]))
        return states[b""]


def _complement_ranges(code_point_ranges: list[InclusiveRange]) -> list[InclusiveRange]:
    complement = []
    start = 0
    for first, last in sorted(code_point_ranges):
        if first > start:
            complement.append((start, first - 1))
        start = max(start, last + 1)
    return [*complement, (start, MAX_CODE_POINT)]


def _encode_code_point_range(first: int, last: int) -> Iterator[tuple[InclusiveRange, ...]]:
    """Yield sequences of byte ranges that together match the UTF-8 of the code points."""
    last = min(last, MAX_CODE_POINT)
    if first > last:
        return
    split = _find_split(first, last)
    if split is None:
        yield tuple(zip(_encode_code_point(first), _encode_code_point(last), strict=True))
    else:
        yield from _encode_code_point_range(first, split)
        yield from _encode_code_point_range(split + 1, last)


def _find_split(first: int, last: int) -> int | None:
    """Return the end of the range's first part, or None if its bytes vary independently."""
    for limit in UTF8_LENGTH_LIMITS:
        if first <= limit < last:
            return limit
    for byte_count in range(1, len(_encode_code_point(first))):
        low_bits = (1 << UTF8_CONTINUATION_BITS * byte_count) - 1
        if first & ~low_bits == last & ~low_bits:
            break
        if first & low_bits != 0:
            return first | low_bits
        if last & low_bits != low_bits:
            return (last & ~low_bits) - 1
    return None


def _encode_code_point(code_point: int) -> bytes:
    return chr(code_point).encode(errors="surrogatepass")  # xgrammar allows surrogates too.
