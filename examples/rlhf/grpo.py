"""Train a language model with GRPO, on devices that the trainer shares with the rollout engine.

On two ranks: accelerate launch --config_file examples/rlhf/fsdp.yaml -m examples.rlhf.grpo
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from examples.rlhf.progress import StepRecord, plot_history
from examples.rlhf.tasks import Task, load_gsm8k_task, make_arithmetic_task
from rollout import Engine

HAS_GPU = torch.cuda.is_available()
SAMPLES_PER_PROMPT = 8
MICRO_BATCH_SIZE = 64 if HAS_GPU else 16

Batch = Any  # a RolloutBatch, or any object with its padded ids, masks and logprobs


def compute_advantages(rewards: torch.Tensor) -> torch.Tensor:
    """Normalize each reward by the mean and standard deviation of its prompt's group."""
    groups = rewards.view(-1, SAMPLES_PER_PROMPT)
    return (
        (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    ).flatten()


def compute_logprobs(
    policy: torch.nn.Module, batch: Batch, rows: slice, device: torch.device, vocab_limit: int
) -> torch.Tensor:
    """Return the policy's logprob of each response token in `rows`."""
    response_ids = batch.response_ids[rows].to(device)
    input_ids = torch.cat([batch.prompt_ids[rows].to(device), response_ids], dim=1)[:, :-1]
    mask = torch.cat([batch.prompt_mask[rows], batch.response_mask[rows]], dim=1)[:, :-1].to(device)
    logits = policy(
        input_ids=input_ids,
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),  # Prompts are padded on the left.
        logits_to_keep=response_ids.shape[1],
        use_cache=False,
    ).logits[..., :vocab_limit]  # The engine never samples ids that the tokenizer lacks.
    return logits.log_softmax(-1).gather(-1, response_ids[..., None]).squeeze(-1)


def update_policy(
    accelerator: Accelerator,
    policy: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    loss_mask: torch.Tensor,
    rewards: torch.Tensor,
    vocab_limit: int,
    compute_logprobs: Callable[..., torch.Tensor] = compute_logprobs,
) -> float:
    """Take one GRPO step. Return the mean gap between the engine's and the trainer's logprobs."""
    device = accelerator.device
    advantages = compute_advantages(rewards).to(device)
    mask = loss_mask.to(device)
    rollout_logprobs = batch.logprobs.to(device)
    total_gap = torch.zeros((), device=device)
    for start in range(0, len(rewards), MICRO_BATCH_SIZE):
        rows = slice(start, start + MICRO_BATCH_SIZE)
        logprobs = compute_logprobs(policy, batch, rows, device, vocab_limit)
        # Each batch gives one update, so the policy ratio is 1 and needs no clipping.
        accelerator.backward(-(advantages[rows, None] * logprobs)[mask[rows]].sum() / mask.sum())
        total_gap += (logprobs.detach() - rollout_logprobs[rows])[mask[rows]].abs().sum()
    accelerator.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(total_gap / mask.sum())


def prepare_policy(
    accelerator: Accelerator, arguments: argparse.Namespace
) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    policy = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    # Accelerate applies FSDP only on GPUs.
    needs_manual_sharding = accelerator.distributed_type == DistributedType.MULTI_CPU
    if needs_manual_sharding:
        mesh = init_device_mesh("cpu", (accelerator.num_processes,))
        for module in (*policy.model.layers, policy):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(
        policy.parameters(), lr=arguments.learning_rate, weight_decay=0.0, fused=True
    )
    return (policy, optimizer) if needs_manual_sharding else accelerator.prepare(policy, optimizer)


def train_policy(
    accelerator: Accelerator, arguments: argparse.Namespace, task: Task
) -> list[StepRecord]:
    policy, optimizer = prepare_policy(accelerator, arguments)
    rng = random.Random(arguments.seed + accelerator.process_index)
    history = []

    with Engine(
        arguments.model,
        random_seed=arguments.seed,
        placement="trainer" if accelerator.num_processes > 1 else None,
        tp_size=arguments.tp_size,
        max_total_tokens=arguments.kv_tokens,
        speculative_algorithm="auto" if arguments.speculate else None,
    ) as engine:
        for step in range(1, arguments.steps + 1):
            problems = rng.choices(task.problems, k=arguments.prompts)
            chats = [problem.chat for problem in problems]

            # The engine holds device memory only inside this block, with the policy's weights.
            wake_time = time.perf_counter()
            with engine.awake(policy):
                rollout_start_time = time.perf_counter()
                batch = engine.rollout(
                    chats, n=SAMPLES_PER_PROMPT, max_new_tokens=task.max_new_tokens, temperature=1.0
                )
                rollout_seconds = time.perf_counter() - rollout_start_time
            sleep_wake_seconds = time.perf_counter() - wake_time - rollout_seconds

            rewards = torch.tensor(
                [
                    problems[row // SAMPLES_PER_PROMPT].compute_reward(text)
                    for row, text in enumerate(batch.texts)
                ]
            )
            gap = update_policy(
                accelerator,
                policy,
                optimizer,
                batch,
                batch.response_mask,
                rewards,
                engine.vocab_limit,
            )

            record = StepRecord(
                step=step,
                reward=float(accelerator.gather(rewards.to(accelerator.device)).mean()),
                rollout=batch.report,
                sleep_wake_seconds=sleep_wake_seconds,
                logprob_gap=gap,
            )
            history.append(record)
            accelerator.print(record, flush=True)
    return history


def parse_positive_int(text: str) -> int:
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or directory"
    )
    parser.add_argument("--steps", type=parse_positive_int, default=30, help="training steps")
    parser.add_argument(
        "--prompts",
        type=parse_positive_int,
        default=32 if HAS_GPU else 4,
        help="prompts per step, on each rank",
    )
    # In bf16 a small update is rounded out of most weights, so the GPU needs the larger rate.
    parser.add_argument(
        "--learning-rate", type=float, default=3e-5 if HAS_GPU else 1e-5, help="of AdamW"
    )
    parser.add_argument("--seed", type=int, default=0, help="for prompt selection and sampling")


def parse_arguments(argv: list[str] | None) -> tuple[argparse.Namespace, Task]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_training_arguments(parser)
    parser.add_argument(
        "--data", type=Path, help="GSM8K JSON Lines to train on, in place of generated arithmetic"
    )
    parser.add_argument("--tp-size", type=int, default=1, help="tensor-parallel size of the engine")
    parser.add_argument(
        "--kv-tokens",
        type=parse_positive_int,
        help="the KV cache's size, if not half of the free memory",
    )
    parser.add_argument(
        "--speculate", action="store_true", help="train a draft model online, and use it"
    )
    parser.add_argument(
        "--plot", type=Path, default=Path("grpo.png"), help="where to save the plot"
    )
    arguments = parser.parse_args(argv)
    if not arguments.plot.parent.is_dir():
        parser.error(f"--plot: there is no directory {arguments.plot.parent}")
    try:
        task = load_gsm8k_task(arguments.data) if arguments.data else make_arithmetic_task()
    except (OSError, ValueError) as error:
        parser.error(f"--data: {error}")
    return arguments, task


def create_accelerator() -> Accelerator:
    return Accelerator(cpu=not HAS_GPU, mixed_precision="bf16" if HAS_GPU else "no")


def main(argv: list[str] | None = None) -> None:
    arguments, task = parse_arguments(argv)
    accelerator = create_accelerator()
    history = train_policy(accelerator, arguments, task)
    if accelerator.is_main_process:
        plot_history(history).savefig(arguments.plot)
        print(f"Saved {arguments.plot}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
