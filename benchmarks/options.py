"""The command line of `python -m benchmarks`."""

import argparse
import math
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.thinking import DRAFT_BENCHMARK_NAME
from benchmarks.throughput import INTERFACES
from benchmarks.workloads import (
    FORCED_WORKLOADS,
    HYBRID_SHAPE,
    LARGE_SHAPE,
    NATURAL_WORKLOADS,
    REAL_MODEL,
    SMALL_SHAPE,
    THINKING_MODEL,
    THINKING_SHAPE,
    THINKING_WORKLOADS,
)
from rollout.cli.flags import parse_json_object

SLEEP_WAKE_SHAPES = {
    "switch-1.5b": SMALL_SHAPE,
    "switch-8b": LARGE_SHAPE,
    "leaks-1.5b": SMALL_SHAPE,
}
STEP_COST_SHAPES = {"steps-1.5b": SMALL_SHAPE, "steps-8b": LARGE_SHAPE}
LONG_STEP_COST_SHAPES = {"long-steps-3b": THINKING_SHAPE, "long-steps-8b": LARGE_SHAPE}
RANK_STEP_COST_SHAPES = {"tp4-rank-32b": "qwen3-32b-tp4-rank"}
MTP_STEP_COST_SHAPES = {"mtp-step-4b": HYBRID_SHAPE}
THINKING_NAMES = (DRAFT_BENCHMARK_NAME, *THINKING_WORKLOADS)
ASYNC_WORKLOAD_NAMES = {"async-short": "short-1.5b", "async-agent": "agent-1.5b"}
STRESS_NAMES = ("half-kv", "tenfold")
# In running order. A sleep and wake benchmark leaves its engine released, so workloads go first.
BENCHMARK_NAMES = [
    "startup",
    *FORCED_WORKLOADS,
    *ASYNC_WORKLOAD_NAMES,
    *SLEEP_WAKE_SHAPES,
    *NATURAL_WORKLOADS,
    "gap",
    *STRESS_NAMES,
    *STEP_COST_SHAPES,
    *LONG_STEP_COST_SHAPES,
    *RANK_STEP_COST_SHAPES,
    *MTP_STEP_COST_SHAPES,
    "taught",
    *THINKING_NAMES,
]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    for pattern in arguments.names:
        if not any(fnmatchcase(name, pattern) for name in BENCHMARK_NAMES):
            parser.error(
                f"no benchmark matches {pattern!r}; choose from {', '.join(BENCHMARK_NAMES)}"
            )
    arguments.names = [
        name
        for name in BENCHMARK_NAMES
        if any(fnmatchcase(name, pattern) for pattern in arguments.names)
    ]
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not 0 <= arguments.think_budget < math.inf:
        parser.error("--think-budget must be a finite number of seconds from 0 up")
    for flag, path in (
        ("--think-draft", arguments.think_draft),
        ("--save-tokens", arguments.save_tokens),
    ):
        if path and path.exists() and not path.is_dir():
            parser.error(f"{flag}: {path} is not a directory")
    for flag, path in (
        ("--gsm8k", arguments.gsm8k),
        ("--gsm8k-train", arguments.gsm8k_train),
        ("--math", arguments.math),
        ("--math-train", arguments.math_train),
    ):
        if path and not path.is_file():
            parser.error(f"{flag}: there is no file {path}")
    if arguments.shape and not (arguments.shape / "config.json").is_file():
        parser.error(f"--shape: there is no config.json in {arguments.shape}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no directory {arguments.json.parent}")
    return arguments


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time the engine, and print the results beside the baselines' figures.",
    )
    add_argument = parser.add_argument
    add_argument(
        "names",
        nargs="*",
        default=["*"],
        help=f"names or patterns like '*-8b' (default: all): {', '.join(BENCHMARK_NAMES)}",
    )
    add_argument(
        "--interface",
        choices=[*INTERFACES, "both"],
        default="generate",
        help="the method to time (default: generate)",
    )
    add_argument(
        "--gsm8k",
        type=Path,
        metavar="FILE",
        help="test.jsonl of GSM8K (Cobbe et al. 2021), for the gsm8k workloads",
    )
    add_argument(
        "--gsm8k-train",
        type=Path,
        metavar="FILE",
        help="its train.jsonl, on which 'taught' trains a draft model",
    )
    add_argument(
        "--teach",
        dest="training_seconds",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long to train that draft model (default: 120)",
    )
    add_argument(
        "--head",
        dest="draft_directory",
        type=Path,
        metavar="DIRECTORY",
        help="save that draft model here, starting from any that is there",
    )
    add_argument(
        "--useless-head",
        dest="repeat_with_draft",
        action="store_true",
        help="time the workloads and 'switch-*' again, with an untrained draft model",
    )
    add_argument(
        "--model",
        default=REAL_MODEL,
        help=f"hub name or directory of the real weights (default: {REAL_MODEL})",
    )
    add_argument(
        "--shape",
        type=Path,
        metavar="DIRECTORY",
        help="a directory with a config.json, in place of all random-weight models",
    )
    add_argument("--seed", type=int, default=0, help="for the workloads and sampling (default: 0)")
    add_argument(
        "--repeats",
        type=int,
        help="runs to take the best of (default: 2 if under 9 s, else 1; 3 for 'switch-*')",
    )
    add_argument(
        "--sampling",
        type=parse_json_object,
        default={},
        metavar="JSON",
        help='more sampling parameters: {"top_p": 0.95}',
    )
    add_argument(
        "--engine",
        type=parse_json_object,
        default={},
        metavar="JSON",
        help='more Engine options: {"page_size": 32}',
    )
    add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    _add_thinking_arguments(parser)
    return parser


def _add_thinking_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options of 'think-*'")
    group.add_argument(
        "--math",
        type=Path,
        metavar="FILE",
        help="test questions, as JSON Lines with a 'question' field",
    )
    group.add_argument(
        "--math-train",
        type=Path,
        metavar="FILE",
        help="training questions, for 'think-draft' and 'think-cold-3b'",
    )
    group.add_argument(
        "--think-model",
        default=THINKING_MODEL,
        help=f"hub name or directory of the weights (default: {THINKING_MODEL})",
    )
    draft_group = group.add_mutually_exclusive_group()
    draft_group.add_argument(
        "--think-draft",
        type=Path,
        metavar="DIRECTORY",
        help="load the draft model from here; if there is none, train one and save it here",
    )
    draft_group.add_argument(
        "--think-plain", action="store_true", help="time the workloads without speculation"
    )
    group.add_argument(
        "--think-budget",
        type=float,
        default=480,
        metavar="SECONDS",
        help="time for training the draft model, generation included (default: 480)",
    )
    group.add_argument(
        "--save-tokens",
        type=Path,
        metavar="DIRECTORY",
        help="write the prompts and sampled token ids of each benchmark to NAME.jsonl here",
    )
