"""Questions whose answer is one number, and the reward that checks it."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

Chat = list[dict[str, Any]]

# A minus directly after a digit or a parenthesis is a subtraction, not a sign.
NUMBER_PATTERN = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")


@dataclass(frozen=True)
class Problem:
    chat: Chat
    answer: Decimal

    def compute_reward(self, response: str) -> float:
        """Return 1 if the last number in `response` is the answer, and otherwise 0."""
        return 1.0 if find_last_number(response) == self.answer else 0.0


@dataclass(frozen=True)
class Task:
    problems: list[Problem]
    max_new_tokens: int


def find_last_number(text: str) -> Decimal | None:
    numbers = NUMBER_PATTERN.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def make_arithmetic_task() -> Task:
    """One-digit addition and multiplication, with only enough tokens for a direct answer."""
    problems = [
        Problem(
            chat=_make_chat("Answer briefly.", f"What is {left} {operator} {right}?"),
            answer=Decimal(answer),
        )
        for left in range(2, 10)
        for right in range(2, 10)
        for operator, answer in (("+", left + right), ("times", left * right))
    ]
    return Task(problems=problems, max_new_tokens=16)


def load_gsm8k_task(path: Path) -> Task:
    """Read word problems in the JSON Lines format of GSM8K (Cobbe et al. 2021)."""
    problems = []
    for line_number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            text = line.decode("utf-8-sig").strip()
            if text:
                problems.append(_parse_gsm8k_line(text))
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
    if not problems:
        raise ValueError(f"{path} contains no questions")
    return Task(problems=problems, max_new_tokens=256)


def _parse_gsm8k_line(line: str) -> Problem:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}: column {error.colno})") from None
    match record:
        case {"question": str(question), "answer": str(solution)} if question.strip():
            _, marker, result = solution.rpartition("####")
            answer = find_last_number(result)
            if not marker or answer is None:
                raise ValueError('"answer" must end with "#### <number>"')
            chat = _make_chat("Think step by step, and end with the final number.", question)
            return Problem(chat=chat, answer=answer)
    raise ValueError('expected an object with a "question" string and an "answer" string')


def _make_chat(instruction: str, question: str) -> Chat:
    return [{"role": "system", "content": instruction}, {"role": "user", "content": question}]
