"""The entry point. It imports only the selected subcommand, so `--help` does not load torch."""

import argparse
import os
import signal
import sys
from importlib import import_module
from typing import NamedTuple


class Subcommand(NamedTuple):
    module_name: str  # defines `main(argv) -> int`
    help: str


SUBCOMMANDS = {
    "serve": Subcommand(
        module_name="rollout.cli.serve",
        help="serve a model over HTTP, with SGLang's, vLLM's and OpenAI's routes",
    ),
    "generate": Subcommand(
        module_name="rollout.cli.generate",
        help="generate rollouts for a file of prompts",
    ),
    "score": Subcommand(
        module_name="rollout.cli.score",
        help="compute the logprobs of the responses in a file",
    ),
    "train-draft": Subcommand(
        module_name="rollout.cli.train_draft",
        help="train a draft model on a file of prompts",
    ),
    "tune": Subcommand(
        module_name="rollout.cli.tune",
        help="find the fastest kernel configurations for a model on this GPU",
    ),
    "openrlhf": Subcommand(
        module_name="rollout.trainers.openrlhf.launch",
        help="run OpenRLHF's training, with its usual arguments",
    ),
}
# The package extra that installs each optional dependency.
EXTRA_BY_MODULE = {
    "prometheus_client": "serve",
    "pyarrow": "parquet",
    "starlette": "serve",
    "uvicorn": "serve",
}
INTERRUPTED_EXIT_CODE = 130


def main(argv: list[str] | None = None) -> int:
    """Run a subcommand and return its exit code. An expected error is printed as one line."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="rollout", description="A generation engine for RL post-training."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, subcommand in SUBCOMMANDS.items():
        subparsers.add_parser(name, help=subcommand.help)
    command = parser.parse_args(argv[:1]).command

    if command == "openrlhf":  # the trainer handles its own exceptions and signals
        return _run_subcommand(command, argv[1:])
    # SIGTERM raises KeyboardInterrupt, so it runs the same cleanup as Ctrl-C.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run_subcommand(command, argv[1:])
    except KeyboardInterrupt:
        print(f"rollout {command}: interrupted", file=sys.stderr)
        return INTERRUPTED_EXIT_CODE
    except (ValueError, RuntimeError, OSError, ModuleNotFoundError) as error:
        if os.environ.get("ROLLOUT_TRACEBACK"):
            raise
        print(f"rollout {command}: {_format_error(error)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _run_subcommand(command: str, argv: list[str]) -> int:
    module = import_module(SUBCOMMANDS[command].module_name)
    return int(module.main(argv))


def _format_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRA_BY_MODULE:
        extra = EXTRA_BY_MODULE[error.name]
        return f"{error.name} is missing: install rollout-engine with its [{extra}] extra"
    return " ".join(str(error).split())
