"""Times the example's rollout on the CPU, alternating with transformers' `generate`.

It takes the example's arguments: python -m benchmarks.against_transformers
"""

import random
import sys
import time
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.rlhf.grpo import SAMPLES_PER_PROMPT, parse_arguments
from rollout import Engine

DEFAULT_ARGUMENTS = ["--prompts", "4"]  # the example's default without a GPU
ROUND_COUNT = 5


class RoundSeconds(NamedTuple):
    engine: float
    transformers: float


def compare_with_transformers(argv: list[str]) -> list[RoundSeconds]:
    arguments, task = parse_arguments(DEFAULT_ARGUMENTS + argv)
    rng = random.Random(arguments.seed)
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    policy: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    sampling: dict[str, Any] = {"max_new_tokens": task.max_new_tokens, "temperature": 1.0}
    rounds = []
    with Engine(arguments.model, device="cpu") as engine:
        for round_number in range(1, ROUND_COUNT + 1):
            chats = [problem.chat for problem in rng.choices(task.problems, k=arguments.prompts)]
            engine.flush_cache()
            engine_seconds = engine.rollout(chats, n=SAMPLES_PER_PROMPT, **sampling).report.seconds

            start_time = time.perf_counter()
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            policy.generate(
                **inputs,
                do_sample=True,
                top_k=0,
                num_return_sequences=SAMPLES_PER_PROMPT,
                **sampling,
            )
            transformers_seconds = time.perf_counter() - start_time
            rounds.append(RoundSeconds(engine=engine_seconds, transformers=transformers_seconds))
            print(
                f"round {round_number}: engine {engine_seconds:.2f} s, "
                f"transformers {transformers_seconds:.2f} s",
                flush=True,
            )
    return rounds


if __name__ == "__main__":
    compare_with_transformers(sys.argv[1:])
