"""The class names in a `PartialGroup` that version 0.2.0 pickled. See `request.py` for requests.

`pickle` imports these names while it opens such a file. The classes only record their pickled
state, which `rollout.stored_group.migrate_legacy_state` converts to the current format.
"""

from typing import Any


class LegacyRecord:
    """Records the state of a msgspec struct (keywords) or of a dataclass (`__setstate__`)."""

    def __init__(self, **fields: Any) -> None:
        self.state: Any = fields

    def __setstate__(self, state: Any) -> None:
        self.state = state


def __getattr__(name: str) -> type[LegacyRecord]:
    if name not in ("Sample", "Request", "SamplingParams", "Wanted", "TokenDetail"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return LegacyRecord
