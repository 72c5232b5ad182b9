"""How a command is distributed over data-parallel replicas."""

from enum import Enum, auto


class FanOut(Enum):
    """Which replicas execute a command, and whose errors count. All ranks of a replica take part.

    The command's result is that of the lowest rank that counts.
    """

    ALL = auto()
    # The replicas that run any request in `Command.get_aborted_request_ids()`.
    REQUEST_OWNERS = auto()
    # The replica that has generated the most tokens, whose draft model has had the most data.
    # Only replicas that start on node 0 are considered, so that files are written there.
    MOST_TOKENS = auto()
    # All replicas, so that all commit a pending weight update. Errors from replicas that have not
    # generated a token are ignored, unless no replica has.
    ALL_IGNORING_UNUSED = auto()
