"""The flags of `rollout serve` that select the chat template and the parsers of replies."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from rollout.server.parsing.reasoning_formats import REASONING_FORMATS
from rollout.server.parsing.tool_call_formats import TOOL_CALL_FORMATS

JINJA_DELIMITERS = ("{{", "{%")


def add_chat_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("chat options")
    group.add_argument(
        "--chat-template",
        type=load_chat_template,
        metavar="TEMPLATE",
        help="a Jinja file, or the template itself (default: the tokenizer's)",
    )
    group.add_argument(
        "--tool-call-parser",
        choices=TOOL_CALL_FORMATS,
        metavar="NAME",
        help="the format of tool calls: %(choices)s (default: detected from the chat template)",
    )
    group.add_argument(
        "--reasoning-parser",
        choices=REASONING_FORMATS,
        metavar="NAME",
        help="separate reasoning from content in every chat: %(choices)s (default: detected from "
        "the chat template, for chats with tools and /v1/responses)",
    )
    group.add_argument(
        "--enable-auto-tool-choice",
        action="store_true",
        help="no effect, because tool calls are always parsed; accepted as in vLLM",
    )


def load_chat_template(value: str) -> str:
    """Return `value` if it is a Jinja template, and otherwise the text of the file at that path."""
    if any(delimiter in value for delimiter in JINJA_DELIMITERS):
        return value
    try:
        return Path(value).read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise ArgumentTypeError(f"cannot read the template file {value!r}: {error}") from None
