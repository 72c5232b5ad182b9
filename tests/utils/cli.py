"""Flags and files for tests of the `rollout` command."""

import json

from rollout.cli.flags import format_flag
from tests.utils.models import SMALL_ENGINE_OPTIONS

SMALL_ENGINE_FLAGS = [
    argument
    for name, value in SMALL_ENGINE_OPTIONS.items()
    for argument in (format_flag(name), str(value))
]
CHAT = [{"role": "user", "content": "What is 3 + 4?"}]
# One prompt of each kind, with a line separator and a lone surrogate in another column.
PROMPT_RECORDS = [
    {"prompt": "abc", "answer": "é\u2028\ud83d"},
    {"prompt": CHAT, "extra": {"k": [1]}},
    {"prompt": [5, 6, 7]},
]


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def read_json_lines(path):
    """Fail on `NaN` and `Infinity`, which are not standard JSON."""

    def reject_constant(name):
        raise AssertionError(f"{path} contains {name}")

    lines = path.read_bytes().splitlines()
    return [json.loads(line, parse_constant=reject_constant) for line in lines]
