"""Multi-turn GRPO: the model may call a calculator, and is trained only on the tokens it sampled.

Each conversation is a separate task, so none waits for another's turn. It stays in token ids
throughout, since encoding its text again could give ids that were never sampled.
"""

import argparse
import asyncio
import operator
import random
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from examples.rlhf import grpo
from examples.rlhf.tasks import Problem
from rollout import Engine

MAX_TURN_COUNT = 3
MAX_TOKENS_PER_TURN = 14
TOOL_CALL_PATTERN = re.compile(r"calc\( *(\d{1,9}) *([-+*]) *(\d{1,9}) *\)")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
FEW_SHOT_MESSAGES = [
    {"role": "system", "content": "You can use a calculator by writing calc(...)."},
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "content": "calc(12 * 34) gives 408\nThe answer is 408"},
]


def make_problem(rng: random.Random) -> Problem:
    """Return a multiplication that a small model cannot do without the tool."""
    left = rng.randrange(13, 100)
    right = rng.randrange(13, 100)
    question = {"role": "user", "content": f"What is {left} times {right}?"}
    return Problem(chat=[*FEW_SHOT_MESSAGES, question], answer=Decimal(left * right))


def run_calculator(text: str) -> str:
    match = TOOL_CALL_PATTERN.search(text)
    if match is None:
        return " is not understood\n"
    left, symbol, right = match.groups()
    return f" gives {OPERATORS[symbol](int(left), int(right))}\n"


@dataclass
class Conversation:
    prompt_ids: list[int]
    response_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)  # false for the tool's tokens
    last_turn_text: str = ""

    def append_tokens(self, token_ids: list[int], logprobs: list[float] | None = None) -> None:
        """Append sampled tokens with their `logprobs`, or a tool's output without any."""
        self.response_ids += token_ids
        self.logprobs += logprobs or [0.0] * len(token_ids)
        self.loss_mask += [logprobs is not None] * len(token_ids)


async def run_conversation(engine: Engine, problem: Problem) -> Conversation:
    conversation = Conversation(prompt_ids=engine.tokenize(problem.chat))
    sampling = {"max_new_tokens": MAX_TOKENS_PER_TURN, "stop": ")", "no_stop_trim": True}
    for turn in range(1, MAX_TURN_COUNT + 1):
        # The prefix cache still has the KV of the earlier turns.
        history = conversation.prompt_ids + conversation.response_ids
        result = await engine.async_generate(
            input_ids=history, sampling_params=sampling, return_logprob=True
        )
        meta_info = result["meta_info"]
        logprobs = [logprob for logprob, _, _ in meta_info["output_token_logprobs"]]
        conversation.append_tokens(result["output_ids"], logprobs)
        conversation.last_turn_text = result["text"]
        if meta_info["finish_reason"].get("matched") != ")" or turn == MAX_TURN_COUNT:
            break
        assert engine.tokenizer is not None
        tool_output = run_calculator(result["text"])
        conversation.append_tokens(engine.tokenizer.encode(tool_output, add_special_tokens=False))
    return conversation


async def run_conversations(engine: Engine, problems: list[Problem]) -> list[Conversation]:
    return await asyncio.gather(*(run_conversation(engine, problem) for problem in problems))


class ConversationBatch(NamedTuple):
    prompt_ids: torch.Tensor
    prompt_mask: torch.Tensor
    response_ids: torch.Tensor
    response_mask: torch.Tensor
    logprobs: torch.Tensor
    loss_mask: torch.Tensor


def collate_conversations(conversations: list[Conversation]) -> ConversationBatch:
    def pad_rows(rows: list, side: str = "right") -> torch.Tensor:
        return pad_sequence(
            [torch.tensor(row) for row in rows], batch_first=True, padding_side=side
        )

    prompts = [conversation.prompt_ids for conversation in conversations]
    responses = [conversation.response_ids for conversation in conversations]
    return ConversationBatch(
        prompt_ids=pad_rows(prompts, "left"),
        prompt_mask=pad_rows([[True] * len(prompt) for prompt in prompts], "left"),
        response_ids=pad_rows(responses),
        response_mask=pad_rows([[True] * len(response) for response in responses]),
        logprobs=pad_rows([conversation.logprobs for conversation in conversations]),
        loss_mask=pad_rows([conversation.loss_mask for conversation in conversations]),
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    grpo.add_training_arguments(parser)
    parser.set_defaults(steps=6)
    arguments = parser.parse_args(argv)
    accelerator = grpo.create_accelerator()
    policy, optimizer = grpo.prepare_policy(accelerator, arguments)
    rng = random.Random(arguments.seed)

    with Engine(arguments.model, random_seed=arguments.seed) as engine:
        for step in range(1, arguments.steps + 1):
            problems = []
            for _ in range(arguments.prompts):
                problems += [make_problem(rng)] * grpo.SAMPLES_PER_PROMPT
            with engine.awake(policy):
                conversations = asyncio.run(run_conversations(engine, problems))

            batch = collate_conversations(conversations)
            rewards = torch.tensor(
                [
                    problem.compute_reward(conversation.last_turn_text)
                    for problem, conversation in zip(problems, conversations, strict=True)
                ]
            )
            gap = grpo.update_policy(
                accelerator, policy, optimizer, batch, batch.loss_mask, rewards, engine.vocab_limit
            )
            tool_use_rate = (batch.loss_mask != batch.response_mask).any(1).float().mean()
            print(
                f"step {step:3d}  reward {rewards.mean():.3f}  tool use {tool_use_rate:.2f}  "
                f"logprob gap {gap:.1e}"
            )


if __name__ == "__main__":
    main()
