"""A request's grammar, as the caller gives it and as the ranks receive it."""

import zlib
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

GrammarKind = Literal["json_schema", "regex", "ebnf", "choice", "structural_tag"]


class GrammarSource(Struct, frozen=True, kw_only=True):
    kind: GrammarKind  # The sampling key that has the grammar.
    text: str  # For "choice", a JSON array of the strings.


class TokenAutomaton(Struct, frozen=True, kw_only=True):
    """A deterministic finite automaton over token ids, whose initial state is 0.

    Tokens that have the same effect in every state form a class. The table has the class of each
    token id, followed by the next state for each state and class, in row-major order.
    """

    class_count: int
    entry_count: int
    compressed_table: bytes

    def decompress_table(self) -> NDArray[np.int16]:
        return np.frombuffer(bytearray(zlib.decompress(self.compressed_table)), np.int16)


class CompiledGrammar(Struct, frozen=True, kw_only=True):
    """A validated grammar for one vocabulary and one set of stop token ids."""

    digest: str  # Equal digests mean equal grammars.
    syntax_tree: str  # The JSON of an `xgrammar.Grammar`.
    automaton: TokenAutomaton | None  # None if the grammar is recursive or has too many states.
