"""Converts a text, a chat or a list of token ids to validated token ids."""

import operator
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollout.arguments import convert_to_list
from rollout.chat import TOOLS_VARIABLE, is_chat_prompt, map_developer_role, normalize_chat
from rollout.engine.request import TokenIds

# A text with more characters for each position of the context is rejected without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 256


class PromptTokenizer:
    """Tokenizes and validates prompts. `tokenizer` is None if the checkpoint has none."""

    def __init__(self, tokenizer: Any, vocab_size: int, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context_length = context_length

    def check_tokenizer(self, feature: str) -> None:
        if self._tokenizer is None:
            raise ValueError(
                f"{feature} needs a tokenizer, and the checkpoint has none: set tokenizer_path"
            )

    def tokenize_prompt(
        self,
        prompt: Any,
        template_variables: Mapping[str, Any] | None = None,
        add_special_tokens: bool | None = None,
        keep_null_arguments: bool = False,
    ) -> TokenIds:
        """Return the token ids of one prompt. `Engine.tokenize` describes the arguments."""
        prompt = convert_to_list(prompt)
        if not isinstance(prompt, str | list | tuple):
            raise ValueError(
                f"a prompt is a text, a chat or a list of token ids, not {type(prompt).__name__}"
            )
        is_chat = is_chat_prompt(prompt)
        if is_chat or isinstance(prompt, str):
            self.check_tokenizer("a text or chat prompt")
            if is_chat:
                prompt = self._render_chat(prompt, template_variables or {}, keep_null_arguments)
            if add_special_tokens is None:
                add_special_tokens = not is_chat  # A chat template writes its own.
            prompt = self._encode_text(prompt, add_special_tokens)
        return self._validate_token_ids(prompt)

    def check_template_variables(self, prompt: Any, template_variables: Mapping[str, Any]) -> None:
        """Raise if the variables would be dropped silently. Call it after `tokenize_prompt`."""
        if not is_chat_prompt(prompt):
            raise ValueError("tools and chat_template_kwargs need a prompt that is a chat")
        tools = template_variables.get("tools")
        if tools and not TOOLS_VARIABLE.search(self._tokenizer.get_chat_template(tools=tools)):
            raise ValueError("tools were given, but the chat template does not use them")

    def _render_chat(
        self, messages: Any, template_variables: Mapping[str, Any], keep_null_arguments: bool
    ) -> str:
        messages = normalize_chat(messages, keep_null_arguments)
        if "chat_template" in template_variables:
            # A template is a program, which an HTTP client must not be able to supply.
            raise ValueError("chat_template cannot be given as a variable")
        template_variables = {
            "add_generation_prompt": not template_variables.get("continue_final_message"),
            **template_variables,
        }
        try:
            template = self._tokenizer.get_chat_template(tools=template_variables.get("tools"))
            text: str = self._tokenizer.apply_chat_template(
                map_developer_role(messages, template), tokenize=False, **template_variables
            )
        except Exception as error:  # A template can raise any exception.
            raise ValueError(f"the chat template failed: {error}") from error
        return text

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self._context_length * MAX_CHARACTERS_PER_TOKEN:
            raise ValueError(
                f"the prompt has {len(text):,} characters, which cannot fit in the model's "
                f"context length (context_length={self._context_length})"
            )
        text.encode()  # A lone surrogate raises ValueError here, but TypeError in the tokenizer.
        token_ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return token_ids

    def _validate_token_ids(self, token_ids: Sequence[int]) -> TokenIds:
        if len(token_ids) == 0:
            raise ValueError("the prompt has 0 tokens, but must have at least 1")
        if len(token_ids) > self._context_length:
            # Clients recognize a prompt that is too long by the words "context length".
            raise ValueError(
                f"the prompt has {len(token_ids)} tokens, which exceeds the model's context "
                f"length (context_length={self._context_length})"
            )
        try:
            # `array` is CPython's fastest conversion from a list.
            unsigned_ids = np.frombuffer(array("I", token_ids), np.uint32)
            if unsigned_ids.max() < self._vocab_size:
                return unsigned_ids.view(np.int32)
        except TypeError as error:
            raise ValueError(f"token ids must be integers: {error}") from None
        except OverflowError:
            pass  # An id is negative or too large, and the error below names it.
        invalid_id = next(
            token_id
            for token_id in map(operator.index, token_ids)
            if not 0 <= token_id < self._vocab_size
        )
        raise ValueError(f"token id {invalid_id} is outside the vocabulary of {self._vocab_size}")
