"""The bytes that each token adds to an output's text, which are what a grammar matches."""

from typing import Any

from msgspec import Struct

from rollout.engine.detokenizer import TokenBytesCache


class Vocabulary(Struct, frozen=True, kw_only=True):
    token_bytes: list[bytes]  # By token id.
    special_token_ids: list[int]

    def get_token_bytes(self, skip_special_tokens: bool) -> list[bytes]:
        """A skipped token has no bytes, and a grammar never allows such a token."""
        token_bytes = self.token_bytes.copy()
        if skip_special_tokens:
            for token_id in self.special_token_ids:
                token_bytes[token_id] = b""
        return token_bytes


def read_vocabulary(tokenizer: Any, vocab_limit: int) -> Vocabulary:
    token_bytes = TokenBytesCache(tokenizer)
    special_token_ids = [
        token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special and token_id < vocab_limit
    ]
    return Vocabulary(
        token_bytes=token_bytes.get_bytes_list(range(vocab_limit), skip_special_tokens=False),
        special_token_ids=special_token_ids,
    )
