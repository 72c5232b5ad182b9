"""Runs the GRPO example twice with one seed: without speculation, and training a draft model.

It takes the example's arguments: python -m benchmarks.grpo --data train.jsonl
"""

import gc
import sys
from argparse import Namespace
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from benchmarks.workloads import REAL_MODEL
from examples.rlhf import grpo
from examples.rlhf.progress import StepRecord

# Few and long responses, so that rollouts take most of a step. At this learning rate, the
# responses of the two runs stay about equally long.
DEFAULT_ARGUMENTS = [
    f"--model={REAL_MODEL}",
    "--prompts=4",
    "--steps=100",
    "--learning-rate=3e-6",
    "--kv-tokens=65536",
    "--plot=speculation.png",
]
MAX_NEW_TOKENS = 640
WARM_UP_STEP_COUNT = 2
SMOOTHING_STEP_COUNT = 10
PLAIN_RUN = "no speculation"
SPECULATIVE_RUN = "online-trained draft model"


def format_summary(name: str, history: list[StepRecord]) -> str:
    token_count = sum(record.rollout.generated_tokens for record in history)
    seconds = sum(record.rollout.seconds for record in history)
    training_seconds = sum(record.rollout.draft_training_seconds for record in history)
    sleep_wake_seconds = sum(record.sleep_wake_seconds for record in history)
    return (
        f"{name}: {seconds:.2f} s in rollouts, with {training_seconds:.2f} s of draft training; "
        f"{token_count:,} tokens, {token_count / seconds:,.0f} a second; "
        f"{sleep_wake_seconds:.2f} s in sleep and wake"
    )


def plot_runs(runs: dict[str, list[StepRecord]]) -> Figure:
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    acceptance_axes, throughput_axes, time_axes = figure.subplots(1, 3)
    window = np.ones(SMOOTHING_STEP_COUNT)
    for name, history in runs.items():
        steps = [record.step for record in history]
        token_counts = [record.rollout.generated_tokens for record in history]
        seconds = [record.rollout.seconds for record in history]
        throughput = np.convolve(token_counts, window) / np.convolve(seconds, window)
        throughput_axes.plot(steps, throughput[: len(steps)], label=name)
        time_axes.plot(steps, np.cumsum(seconds), label=name)
    acceptance_lengths = [record.rollout.tokens_per_check for record in runs[SPECULATIVE_RUN]]
    acceptance_axes.plot(steps, acceptance_lengths, color="C1")
    acceptance_axes.set_title("Tokens per verification step")
    throughput_axes.set_title(f"Tokens per second, over {SMOOTHING_STEP_COUNT} steps")
    time_axes.set_title("Cumulative rollout seconds")
    for axes in figure.axes:
        axes.set(xlabel="step", ylim=(0, None))
        axes.grid(alpha=0.3)
    time_axes.legend(title="Draft training is included")
    return figure


def compare_runs(argv: list[str]) -> dict[str, list[StepRecord]]:
    arguments, task = grpo.parse_arguments([*DEFAULT_ARGUMENTS, *argv])
    if arguments.data is None:
        sys.exit("give GSM8K's train.jsonl with --data")
    task = replace(task, max_new_tokens=MAX_NEW_TOKENS)
    accelerator = grpo.create_accelerator()

    def run_training(speculate: bool, step_count: int) -> list[StepRecord]:
        run_arguments = Namespace(**vars(arguments) | {"speculate": speculate, "steps": step_count})
        history = grpo.train_policy(accelerator, run_arguments, task)
        accelerator.free_memory()
        gc.collect()
        return history

    if WARM_UP_STEP_COUNT:  # compiles and loads the kernels
        run_training(speculate=True, step_count=WARM_UP_STEP_COUNT)
    runs = {}
    for name in (PLAIN_RUN, SPECULATIVE_RUN):
        runs[name] = run_training(speculate=name == SPECULATIVE_RUN, step_count=arguments.steps)
        print(format_summary(name, runs[name]), flush=True)
    plot_runs(runs).savefig(arguments.plot)
    print(f"Saved {arguments.plot}")
    return runs


if __name__ == "__main__":
    compare_runs(sys.argv[1:])
