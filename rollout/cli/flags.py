"""Derives command-line flags from the structs that define engine options and sampling keys."""

import json
from argparse import (
    SUPPRESS,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
)
from collections.abc import Collection
from typing import Any, NoReturn

from msgspec import Struct, inspect

from rollout.cli.flag_descriptions import FIELD_DESCRIPTIONS
from rollout.engine.config import EngineConfig
from rollout.engine.request import SamplingParams
from rollout.engine.vllm_names import ENGINE_OPTION_EQUIVALENTS, SAMPLING_KEY_EQUIVALENTS

SCALAR_ARGUMENT_OPTIONS: dict[type[inspect.Type], dict[str, Any]] = {
    inspect.IntType: {"type": int, "metavar": "N"},
    inspect.FloatType: {"type": float, "metavar": "X"},
    inspect.StrType: {"type": str, "metavar": "TEXT"},
}
SGLANG_FLAG_ALIASES = {
    "model_path": ["--model"],
    "tp_size": ["--tp", "--tensor-parallel-size"],
    "ep_size": ["--ep", "--expert-parallel-size"],
    "dp_size": ["--dp", "--data-parallel-size"],
}
VLLM_EQUIVALENTS: dict[type[Struct], dict[str, str]] = {
    EngineConfig: ENGINE_OPTION_EQUIVALENTS,
    # As a flag, `seed` is the engine's.
    SamplingParams: {
        name: equivalent
        for name, equivalent in SAMPLING_KEY_EQUIVALENTS.items()
        if name not in ENGINE_OPTION_EQUIVALENTS
    },
}


class VllmFlagAction(Action):
    """Rejects a flag of vLLM's. `const` describes its equivalent."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, flag: str | None = None
    ) -> None:
        parser.error(f"for vLLM's `{flag}`, use {self.const}")


class SubcommandParser(ArgumentParser):
    """An argument parser with a short usage line and one-line errors."""

    def __init__(
        self,
        command: str,
        description: str | None,
        *positional_names: str,
        model_usage: str = "--model-path MODEL",
    ) -> None:
        super().__init__(
            prog=f"rollout {command}",
            usage=" ".join(["%(prog)s", *positional_names, model_usage, "[options]"]),
            description=description,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def add_struct_flags(
        self, title: str, struct_type: type[Struct], exclude: Collection[str] = (), **defaults: Any
    ) -> None:
        """Add a flag for each field of `struct_type`.

        Unless it is in `defaults`, an omitted flag stays unset, so the struct's default applies.
        """
        group = self.add_argument_group(title)
        struct_info = inspect.type_info(struct_type)
        assert isinstance(struct_info, inspect.StructType)
        for field in struct_info.fields:
            if field.name in exclude:
                continue
            default = defaults.get(field.name, field.default)
            options = (
                {"action": "store_true"} if default is False else _get_argument_options(field.type)
            )
            group.add_argument(
                format_flag(field.name),
                *SGLANG_FLAG_ALIASES.get(field.name, []),
                required=field.required and field.name not in defaults,
                default=defaults.get(field.name, SUPPRESS),
                help=_format_help(field.name, default),
                **options,
            )
        self._add_vllm_flags(struct_type)

    def add_engine_flags(self, exclude: Collection[str] = (), **defaults: Any) -> None:
        self.add_struct_flags("engine options", EngineConfig, exclude, **defaults)

    def _add_vllm_flags(self, struct_type: type[Struct]) -> None:
        """Add a hidden flag for each of vLLM's names that is not an accepted alias."""
        aliases = {alias for aliases in SGLANG_FLAG_ALIASES.values() for alias in aliases}
        for name, equivalent in VLLM_EQUIVALENTS[struct_type].items():
            if format_flag(name) in aliases:
                continue
            for field_name in struct_type.__struct_fields__:
                equivalent = equivalent.replace(f"`{field_name}`", f"`{format_flag(field_name)}`")
            self.add_argument(
                format_flag(name),
                action=VllmFlagAction,
                nargs="*",
                const=equivalent,
                default=SUPPRESS,
                help=SUPPRESS,
            )


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def get_struct_arguments(arguments: Namespace, struct_type: type[Struct]) -> dict[str, Any]:
    """Return the parsed arguments that are fields of `struct_type`."""
    field_names = struct_type.__struct_fields__
    return {name: value for name, value in vars(arguments).items() if name in field_names}


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"expected a JSON object, got {text!r}")
    return value


def _format_help(field_name: str, default: object) -> str:
    description = FIELD_DESCRIPTIONS.get(field_name, "")
    if type(default) in (str, int, float):
        return f"{description} (default: {default})"
    return description


def _get_argument_options(field_type: inspect.Type) -> dict[str, Any]:
    """Return the keywords of `add_argument` that parse a value of `field_type`."""
    match field_type:
        case inspect.UnionType(types=members):
            # The structs list the most general member of a union last.
            non_null = [member for member in members if not isinstance(member, inspect.NoneType)]
            return _get_argument_options(non_null[-1])
        case inspect.BoolType():
            return {"action": BooleanOptionalAction}
        case inspect.LiteralType(values=values):
            return {"type": type(values[0]), "choices": values}
        case inspect.CollectionType(item_type=item_type):
            return {**_get_argument_options(item_type), "nargs": "+"}
        case inspect.DictType():
            return {"type": parse_json_object, "metavar": "JSON"}
    return SCALAR_ARGUMENT_OPTIONS[type(field_type)]
