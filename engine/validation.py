"""Converts keyword arguments into validated structs."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec
import torch

StructT = TypeVar("StructT", bound=msgspec.Struct)


def parse_struct(
    values: Mapping[str, Any], struct_type: type[StructT], description: str
) -> StructT:
    """Build a `struct_type` from `values`.

    Raises:
        ValueError: A value is invalid. The message starts with `description` and names the field.
    """
    if not isinstance(values, Mapping):
        raise ValueError(f"{description} must be a dict, not {type(values).__name__}")
    try:
        builtin_values = msgspec.to_builtins(
            dict(values), enc_hook=_convert_to_builtin, str_keys=True
        )
        return msgspec.convert(builtin_values, struct_type, str_keys=True)
    except (msgspec.ValidationError, TypeError) as error:
        raise ValueError(f"{description}: {error}".replace("`$.", "`")) from None


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, PurePath | torch.device):
        return str(value)
    if hasattr(value, "tolist"):  # Any array, tensor or array scalar.
        return value.tolist()
    # No field accepts a nested list of strings, so validation fails with the field's name.
    return [[repr(value)]]
