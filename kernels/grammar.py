"""The device state of constrained decoding."""

from typing import NamedTuple

from torch import Tensor

# The state of a grammar's automaton after a token that it does not allow.
DEAD_GRAMMAR_STATE = -1
NO_GRAMMAR_TABLE = -1


class GrammarState(NamedTuple):
    """The running requests' automata. `rollout.engine.grammar` describes their tables."""

    tables: Tensor  # int16
    table_offset: Tensor  # [row_count], an index into `tables`, or NO_GRAMMAR_TABLE
    class_count: Tensor  # [row_count]
    row_state: Tensor  # [row_count], the state after the row's first `consumed_length` tokens
    consumed_length: Tensor  # [row_count]
    # [token_count], the state after each token of a step. If it is dead, no mask is applied.
    token_state: Tensor
