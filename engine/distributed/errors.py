"""Exceptions as plain data, so that they can be sent between processes without pickling."""

from typing import Self

import torch
from msgspec import Struct


class RankError(RuntimeError):
    """A rank died, hung or diverged from the other ranks. The engine can only be shut down."""


# The exception types that survive serialization, with subclasses before their base classes.
SERIALIZABLE_TYPES: dict[str, type[Exception]] = {
    exception_type.__name__: exception_type
    for exception_type in (
        RankError,
        torch.OutOfMemoryError,
        ValueError,
        TimeoutError,
        RuntimeError,
    )
}


class SerializedError(Struct, tag=True):
    """The type name and message of an exception. The message starts with the rank at fault."""

    type_name: str
    message: str

    @classmethod
    def from_exception(cls, error: BaseException, rank: int) -> Self:
        """Serialize `error`. A type outside `SERIALIZABLE_TYPES` becomes a `RuntimeError`."""
        type_name = RuntimeError.__name__
        message = repr(error)
        for name, exception_type in SERIALIZABLE_TYPES.items():
            if isinstance(error, exception_type):
                type_name = name
                message = str(error)
                break
        if not message.startswith("rank "):
            message = f"rank {rank}: {message}"
        return cls(type_name=type_name, message=message)

    @property
    def is_rank_error(self) -> bool:
        return self.type_name == RankError.__name__

    def to_exception(self) -> Exception:
        return SERIALIZABLE_TYPES[self.type_name](self.message)
