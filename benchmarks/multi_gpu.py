"""Compares tensor parallelism and replicas on this machine's GPUs, with SGLang and vLLM.

Each workload's prompt count is multiplied by the GPU count, and the weights are random. This engine
dispatches to its own replicas. A baseline runs one engine for each replica, as in RL trainers, and
the groups are assigned to them round-robin.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import replica_process
from benchmarks.replica_process import ENGINE_STARTERS, ReplicaSettings, send_json
from benchmarks.workloads import FORCED_WORKLOADS, LARGE_SHAPE, SHAPE_DIRECTORY, ForcedWorkload
from rollout.cli.flags import parse_json_object, parse_positive_int

OWN_ENGINE_NAME = "rollout"
BASELINE_NAMES = [name for name in ENGINE_STARTERS if name != OWN_ENGINE_NAME]
DEFAULT_WORKLOAD_NAMES = ["reason-8b", "context-8b"]
MAX_RUNNING_REQUESTS = 1024
MEMORY_FRACTION = 0.8
REPLY_TIMEOUT_SECONDS = 1800  # It covers an engine's start with empty compilation caches.
EXIT_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Measurement:
    workload_name: str
    engine_name: str
    tp_size: int
    dp_size: int
    tokens_per_second: float | None  # None if the engine failed


@contextmanager
def start_process(python: str, gpu_ids: list[str]) -> Iterator[Connection]:
    """Run `replica_process`. On exit, stop it and all processes that it has started."""
    connection, child_connection = Pipe()
    with child_connection:
        process = subprocess.Popen(
            [python, "-m", replica_process.__name__, str(child_connection.fileno())],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)},
            stdout=sys.__stderr__,  # Standard output is for the table.
            pass_fds=[child_connection.fileno()],
            start_new_session=True,
        )
    try:
        yield connection
        send_json(connection, None)
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_TIMEOUT_SECONDS)
    finally:
        connection.close()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def time_workload(connections: list[Connection], workload: ForcedWorkload) -> float:
    """Run `workload` on all processes at once, and return the tokens per second of the slowest."""
    for connection in connections:
        send_json(connection, asdict(workload))
    throughputs = []
    for connection in connections:
        if not connection.poll(REPLY_TIMEOUT_SECONDS):
            raise TimeoutError(f"no reply in {REPLY_TIMEOUT_SECONDS} s")
        token_count, seconds = json.loads(connection.recv_bytes())
        throughputs.append(float(token_count / seconds))
    return min(throughputs)


def measure_layout(
    arguments: argparse.Namespace, engine_name: str, tp_size: int
) -> list[Measurement]:
    """Start the engine on all GPUs, in replicas of `tp_size` ranks, and time every workload."""
    gpu_ids = arguments.gpu_ids
    dp_size = len(gpu_ids) // tp_size
    workloads = {}
    for name in arguments.workload_names:
        workload = FORCED_WORKLOADS[name]
        workloads[name] = replace(workload, prompt_count=workload.prompt_count * len(gpu_ids))
    sample_count = max(
        workload.prompt_count * workload.group_size for workload in workloads.values()
    )
    process_count = 1 if engine_name == OWN_ENGINE_NAME else dp_size
    gpus_per_process = len(gpu_ids) // process_count
    settings = ReplicaSettings(
        engine_name=engine_name,
        model_path=str(arguments.shape.resolve()),
        tp_size=tp_size,
        dp_size=dp_size // process_count,
        process_index=0,
        process_count=process_count,
        max_running_requests=min(sample_count // dp_size, MAX_RUNNING_REQUESTS),
        context_length=max(map(_get_context_length, workloads.values())),
        memory_fraction=MEMORY_FRACTION,
        extra_options=arguments.options_by_engine[engine_name],
    )
    throughputs = {}
    try:
        with ExitStack() as stack:
            connections = []
            for index in range(process_count):
                process_gpu_ids = gpu_ids[index * gpus_per_process :][:gpus_per_process]
                python = arguments.python_by_engine[engine_name]
                connections.append(stack.enter_context(start_process(python, process_gpu_ids)))
                send_json(connections[-1], asdict(replace(settings, process_index=index)))
            for name, workload in workloads.items():
                time_workload(connections, workload)  # a warm-up
                runs = [time_workload(connections, workload) for _ in range(arguments.repeats)]
                throughputs[name] = max(runs)
    except (EOFError, OSError) as error:
        print(f"{engine_name} failed with tp_size={tp_size}: {error!r}", file=sys.stderr)
    return [
        Measurement(
            workload_name=name,
            engine_name=engine_name,
            tp_size=tp_size,
            dp_size=dp_size,
            tokens_per_second=throughputs.get(name),
        )
        for name in workloads
    ]


def _get_context_length(workload: ForcedWorkload) -> int:
    turn_length = workload.max_length + workload.tool_output_length
    max_length = math.ceil(1.25 * workload.prompt_length) + workload.turn_count * turn_length
    return max_length + 64  # Engines reserve a few positions.


def format_table(measurements: list[Measurement]) -> str:
    """Return a row for each workload and layout. A speedup is over the row's faster baseline."""
    rows: dict[tuple[str, int, int], dict[str, float | None]] = {}
    for entry in sorted(measurements, key=lambda entry: (entry.workload_name, entry.tp_size)):
        row = rows.setdefault((entry.workload_name, entry.tp_size, entry.dp_size), {})
        row[entry.engine_name] = entry.tokens_per_second
    engine_names = list(dict.fromkeys(entry.engine_name for entry in measurements))
    table = [["tokens/s", "TP", "replicas", *engine_names, "speedup"]]
    for (workload_name, tp_size, dp_size), throughputs in rows.items():
        values = [throughputs[name] for name in engine_names]
        cells = ["failed" if value is None else f"{value:,.0f}" for value in values]
        own_throughput = throughputs[OWN_ENGINE_NAME]
        baseline_throughput = max(throughputs.get(name) or 0 for name in BASELINE_NAMES)
        speedup = "-"
        if own_throughput and baseline_throughput:
            speedup = f"{own_throughput / baseline_throughput:.2f}x"
        table.append([workload_name, str(tp_size), str(dp_size), *cells, speedup])
    return "\n".join(
        f"{label:<16}" + "".join(f" {cell:>10}" for cell in cells) for label, *cells in table
    )


def _list_visible_gpu_ids() -> list[str]:
    gpu_count = torch.cuda.device_count()
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_ids is None:
        return [str(index) for index in range(gpu_count)]
    return visible_ids.split(",")[:gpu_count]


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.multi_gpu", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--workloads",
        dest="workload_names",
        nargs="+",
        choices=FORCED_WORKLOADS,
        default=DEFAULT_WORKLOAD_NAMES,
        metavar="NAME",
        help=f"default: {' '.join(DEFAULT_WORKLOAD_NAMES)}",
    )
    add_argument(
        "--shape",
        type=Path,
        default=SHAPE_DIRECTORY / LARGE_SHAPE,
        metavar="DIRECTORY",
        help=f"has the config.json of the model for all workloads (default: {LARGE_SHAPE})",
    )
    add_argument(
        "--tp-sizes",
        nargs="+",
        type=parse_positive_int,
        metavar="N",
        help="default: every divisor of the number of visible GPUs",
    )
    add_argument("--repeats", type=parse_positive_int, default=2, help="runs to take the best of")
    add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    for name in ENGINE_STARTERS:
        add_argument(
            f"--{name}-options",
            type=parse_json_object,
            default={},
            metavar="JSON",
            help=f"more options for {name}'s engine",
        )
    for name in BASELINE_NAMES:
        add_argument(
            f"--{name}-python",
            metavar="PATH",
            help=f"the interpreter that has {name} (default: this one, if it is installed here)",
        )
    arguments = parser.parse_args(argv)

    arguments.gpu_ids = _list_visible_gpu_ids()
    gpu_count = len(arguments.gpu_ids)
    if gpu_count == 0:
        parser.error("no GPU is visible")
    divisors = [size for size in range(1, gpu_count + 1) if gpu_count % size == 0]
    arguments.tp_sizes = arguments.tp_sizes or divisors
    if not set(arguments.tp_sizes) <= set(divisors):
        parser.error(f"--tp-sizes must divide the number of visible GPUs, {gpu_count}")
    if not (arguments.shape / "config.json").is_file():
        parser.error(f"--shape: there is no config.json in {arguments.shape}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no directory {arguments.json.parent}")

    values = vars(arguments)
    arguments.options_by_engine = {name: values[f"{name}_options"] for name in ENGINE_STARTERS}
    arguments.python_by_engine = {OWN_ENGINE_NAME: sys.executable}
    for name in BASELINE_NAMES:
        python = values[f"{name}_python"]
        if python is not None:
            executable = shutil.which(python)
            if executable is None:
                parser.error(f"--{name}-python: {python} is not an executable")
            arguments.python_by_engine[name] = os.path.abspath(executable)
        elif find_spec(name) is not None:
            arguments.python_by_engine[name] = sys.executable
        else:
            print(f"{name} is not installed, and --{name}-python is not set.", file=sys.stderr)
    return arguments


def main(argv: list[str] | None = None) -> int:
    """Return the exit status, which is 1 if any measurement failed."""
    arguments = _parse_arguments(argv)
    measurements = []
    for tp_size in arguments.tp_sizes:
        for engine_name in arguments.python_by_engine:
            print(f"Timing {engine_name} with tp_size={tp_size}.", file=sys.stderr, flush=True)
            measurements += measure_layout(arguments, engine_name, tp_size)
            if arguments.json is not None:  # An interrupted run keeps what it has measured.
                text = json.dumps([asdict(entry) for entry in measurements], indent=2)
                arguments.json.write_text(text + "\n", encoding="utf-8")
    print(format_table(measurements))
    return 1 if any(entry.tokens_per_second is None for entry in measurements) else 0


if __name__ == "__main__":
    sys.exit(main())
