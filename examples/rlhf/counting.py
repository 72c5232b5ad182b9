"""Train SmolVLM with GRPO to count the circles in images that this program draws."""

import argparse
import random
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from examples.rlhf.grpo import (
    SAMPLES_PER_PROMPT,
    add_training_arguments,
    create_accelerator,
    update_policy,
)
from examples.rlhf.progress import StepRecord, plot_history
from examples.rlhf.tasks import Problem
from rollout import Engine, RolloutBatch

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "How many circles are there? Answer with a digit."
MAX_NEW_TOKENS = 6
MAX_SHAPE_COUNT = 5
COLORS = ("red", "green", "blue", "orange", "purple")
GRID_SIZE = 4  # Each shape gets one cell of a square grid.
CELL_PIXELS = 64
MARGIN_PIXELS = 8
IMAGE_PIXELS = GRID_SIZE * CELL_PIXELS
PIXELS_PER_TOKEN = 64  # along each side: patches of 16, merged 4 by 4


def draw_problem(rng: random.Random) -> Problem:
    """Return a question about an image with circles and squares."""
    shape_count = rng.randint(1, MAX_SHAPE_COUNT)
    circle_count = rng.randint(1, shape_count)
    image = Image.new("RGB", (IMAGE_PIXELS, IMAGE_PIXELS), "white")
    canvas = ImageDraw.Draw(image)
    for index, cell in enumerate(rng.sample(range(GRID_SIZE**2), shape_count)):
        top, left = (CELL_PIXELS * offset + MARGIN_PIXELS for offset in divmod(cell, GRID_SIZE))
        size = CELL_PIXELS - 2 * MARGIN_PIXELS
        draw_shape = canvas.ellipse if index < circle_count else canvas.rectangle
        draw_shape((left, top, left + size, top + size), fill=rng.choice(COLORS))
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return Problem(chat=[{"role": "user", "content": content}], answer=Decimal(circle_count))


def load_processor(model: str) -> Any:
    """One small tile for each image takes 16 tokens. The default is 17 tiles of 64 tokens."""
    return AutoProcessor.from_pretrained(
        model,
        do_image_splitting=False,
        max_image_size={"longest_edge": IMAGE_PIXELS},
        size={"longest_edge": IMAGE_PIXELS},
        image_seq_len=(IMAGE_PIXELS // PIXELS_PER_TOKEN) ** 2,
    )


def compute_logprobs(
    policy: torch.nn.Module,
    batch: RolloutBatch,
    rows: slice,
    device: torch.device,
    vocab_limit: int,
) -> torch.Tensor:
    """Return the policy's logprob of each response token in `rows`."""
    micro_batch = batch[rows].to(device)
    response_ids = micro_batch.response_ids
    output = policy(
        **micro_batch.model_inputs, logits_to_keep=response_ids.shape[1] + 1, use_cache=False
    )
    logits: torch.Tensor = output.logits[:, :-1, :vocab_limit]
    return logits.log_softmax(-1).gather(-1, response_ids[..., None]).squeeze(-1)


def train_policy(arguments: argparse.Namespace) -> list[StepRecord]:
    accelerator = create_accelerator()
    policy = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    policy.model.vision_model.requires_grad_(False)
    optimizer = torch.optim.AdamW(
        policy.parameters(), lr=arguments.learning_rate, weight_decay=0.0, fused=True
    )
    policy, optimizer = accelerator.prepare(policy, optimizer)
    rng = random.Random(arguments.seed)
    history = []

    processor = load_processor(arguments.model)
    with Engine(arguments.model, processor=processor, random_seed=arguments.seed) as engine:
        for step in range(1, arguments.steps + 1):
            problems = [draw_problem(rng) for _ in range(arguments.prompts)]
            wake_time = time.perf_counter()
            with engine.awake(policy):
                rollout_start_time = time.perf_counter()
                batch = engine.rollout(
                    [problem.chat for problem in problems],
                    labels=problems,
                    n=SAMPLES_PER_PROMPT,
                    max_new_tokens=MAX_NEW_TOKENS,
                )
                rollout_seconds = time.perf_counter() - rollout_start_time
            sleep_wake_seconds = time.perf_counter() - wake_time - rollout_seconds

            pairs = zip(batch.labels, batch.texts, strict=True)
            rewards = torch.tensor([problem.compute_reward(text) for problem, text in pairs])
            gap = update_policy(
                accelerator,
                policy,
                optimizer,
                batch,
                batch.response_mask,
                rewards,
                engine.vocab_limit,
                compute_logprobs,
            )
            record = StepRecord(
                step=step,
                reward=float(rewards.mean()),
                rollout=batch.report,
                sleep_wake_seconds=sleep_wake_seconds,
                logprob_gap=gap,
            )
            history.append(record)
            print(record, flush=True)
    return history


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_training_arguments(parser)
    parser.set_defaults(model=MODEL)
    parser.add_argument(
        "--plot", type=Path, default=Path("counting.png"), help="where to save the plot"
    )
    arguments = parser.parse_args(argv)
    if not arguments.plot.parent.is_dir():
        parser.error(f"--plot: there is no directory {arguments.plot.parent}")
    plot_history(train_policy(arguments)).savefig(arguments.plot)
    print(f"Saved {arguments.plot}")


if __name__ == "__main__":
    main()
