"""NeMo-RL's `required_prefix_token_ids`: a chat's earlier turns keep the ids that were sampled.

Applying the chat template to those turns again could give other ids, on which nobody trains.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from rollout import Engine
from rollout.chat import Message
from rollout.engine.validation import parse_struct


class SampledTurn(msgspec.Struct):
    """The fields of an assistant message in which NeMo Gym sends the prefix."""

    prompt_token_ids: list[int]
    generation_token_ids: list[int]


def find_required_prefix(messages: list[Message]) -> list[int] | None:
    """Return the prompt and response ids that the last assistant message has, if it has them."""
    message_count = _count_earlier_messages(messages)
    message = messages[message_count - 1] if message_count else {}
    if message.get("generation_token_ids") is None:
        return None
    turn = parse_struct(message, SampledTurn, f"messages[{message_count - 1}]")
    return turn.prompt_token_ids + turn.generation_token_ids


def replace_earlier_turns(
    engine: Engine,
    prompt_ids: list[int],
    prefix_ids: list[int],
    messages: list[Message],
    template_variables: Mapping[str, Any],
) -> list[int]:
    """Return `prompt_ids` with `prefix_ids` in place of all up to the last assistant message's EOS.

    That EOS is found by counting, since a template may drop the reasoning of earlier turns.
    """
    message_count = _count_earlier_messages(messages)
    if message_count == 0 or template_variables["continue_final_message"]:
        raise ValueError("`required_prefix_token_ids` needs a complete assistant message")
    earlier_ids = engine.tokenize(
        messages[:message_count],
        {**template_variables, "add_generation_prompt": False},
        keep_null_arguments=True,
    )
    assert engine.tokenizer is not None
    eos_token_id = engine.tokenizer.eos_token_id
    eos_indices = [index for index, token_id in enumerate(prompt_ids) if token_id == eos_token_id]
    eos_count = earlier_ids.count(eos_token_id)
    if not 0 < eos_count <= len(eos_indices):
        raise ValueError(
            "`required_prefix_token_ids` needs a chat template that ends an assistant message "
            f"with the tokenizer's EOS id, {eos_token_id}"
        )
    if prefix_ids[-1] == eos_token_id:
        prefix_ids = prefix_ids[:-1]
    return engine.tokenize(prefix_ids + prompt_ids[eos_indices[eos_count - 1] :])


def _count_earlier_messages(messages: list[Message]) -> int:
    """Return the number of messages up to the last one of the assistant, or 0."""
    indices = [
        index for index, message in enumerate(messages) if message.get("role") == "assistant"
    ]
    return indices[-1] + 1 if indices else 0
