"""Converts token ids to text, for whole outputs, streams, stop strings and text offsets.

Every token is mapped to its bytes once, and a text is the UTF-8 decoding of the joined bytes, with
U+FFFD for invalid sequences. The result therefore does not depend on how the ids are split into
chunks. That is not true of `tokenizer.decode`: with byte fallback, one incomplete character turns
all adjacent byte tokens into U+FFFD. `tokenizers.decoders.DecodeStream` raises on such output,
which policies do produce.
"""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

from rollout.engine.request import Request, TokenIds

REPLACEMENT_CHARACTER = "\ufffd"
MAX_INCOMPLETE_BYTES = 3  # A UTF-8 character has at most four bytes.
BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

PromptTokenIds = Sequence[int] | TokenIds


class TokenBytesCache:
    """The bytes of each token of one tokenizer, computed at first use. Thread-safe."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Keyed by `skip_special_tokens`. A skipped token has no bytes.
        self._byte_lookups: dict[bool, Callable[[int], bytes]] = {
            should_skip: cache(partial(self._compute_bytes, should_skip))
            for should_skip in (False, True)
        }
        self._get_start_bytes = cache(self._compute_start_bytes)

    def __reduce__(self) -> tuple[type["TokenBytesCache"], tuple[Any]]:
        return TokenBytesCache, (self._tokenizer,)

    def get_bytes(self, token_id: int) -> bytes:
        """Return the bytes of a token in the middle of a text. They may be part of a character."""
        return self._byte_lookups[False](token_id)

    def get_bytes_list(self, token_ids: Sequence[int], skip_special_tokens: bool) -> list[bytes]:
        """Return the bytes of each of `token_ids`, in the middle of a text."""
        return list(map(self._byte_lookups[skip_special_tokens], token_ids))

    def has_text(self, token_ids: Sequence[int], skip_special_tokens: bool) -> bool:
        return any(map(self._byte_lookups[skip_special_tokens], token_ids))

    def get_continuation_bytes(
        self, token_ids: Sequence[int], prompt_token_ids: PromptTokenIds, skip_special_tokens: bool
    ) -> list[bytes]:
        """Return the bytes of each of `token_ids`, which directly follow the prompt.

        If the prompt has no text, the first token starts a text, where a SentencePiece tokenizer
        drops its leading space. If the first token continues a character that the prompt started,
        its bytes include that start.
        """
        get_bytes = self._byte_lookups[skip_special_tokens]
        token_bytes = list(map(get_bytes, token_ids))
        for index, data in enumerate(token_bytes):
            if not data:
                continue
            if _is_continuation_byte(data[0]):
                suffix = _get_suffix_bytes(get_bytes, prompt_token_ids, MAX_INCOMPLETE_BYTES)
                token_bytes[index] = _get_incomplete_character(suffix) + data
            elif data.startswith(b" ") and not _get_suffix_bytes(get_bytes, prompt_token_ids, 1):
                token_bytes[index] = self._get_start_bytes(token_ids[index])
            break
        return token_bytes

    def _compute_bytes(self, skip_special_tokens: bool, token_id: int) -> bytes:
        # Decoders treat the start and the end of a text specially, so the token is decoded
        # between two others.
        anchor_id, anchor_prefix, anchor_suffix = self._anchor
        text = self._decode(
            [anchor_id, token_id, anchor_id], skip_special_tokens=skip_special_tokens
        )
        text = text.removeprefix(anchor_prefix).removesuffix(anchor_suffix)
        return self._encode_token_text(token_id, text)

    def _compute_start_bytes(self, token_id: int) -> bytes:
        anchor_id, _, anchor_suffix = self._anchor
        text = self._decode([token_id, anchor_id], skip_special_tokens=False)
        return self._encode_token_text(token_id, text.removesuffix(anchor_suffix))

    def _encode_token_text(self, token_id: int, text: str) -> bytes:
        """Decoding loses the bytes of a partial character, so they are read from the vocabulary."""
        if REPLACEMENT_CHARACTER in text:
            raw_bytes = _parse_raw_bytes(self._tokenizer.convert_ids_to_tokens(token_id))
            if raw_bytes is not None:
                return raw_bytes
        return text.encode()

    @cached_property
    def _anchor(self) -> tuple[int, str, str]:
        """The id of an ordinary token, its text at the start of a text, and its text elsewhere."""
        anchor_id = 0
        for token_id in range(len(self._tokenizer)):
            if self._decode([token_id], skip_special_tokens=True).isalnum():
                anchor_id = token_id
                break
        prefix = self._decode([anchor_id], skip_special_tokens=False)
        repeated = self._decode([anchor_id, anchor_id], skip_special_tokens=False)
        return anchor_id, prefix, repeated.removeprefix(prefix)

    @cached_property
    def _decode(self) -> Callable[..., str]:
        decode: Callable[..., str]
        if self._tokenizer.is_fast:
            decode = self._tokenizer.backend_tokenizer.decode  # Several times faster.
        else:
            decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        return decode


class IncrementalDetokenizer:
    """Decodes one sequence in any number of calls, as the continuation of `prompt_token_ids`.

    Without a prompt, the sequence starts a text, as a chat reply does.
    """

    def __init__(
        self,
        token_bytes: TokenBytesCache,
        prompt_token_ids: PromptTokenIds = (),
        *,
        skip_special_tokens: bool = True,
    ) -> None:
        self._token_bytes = token_bytes
        self._prompt_token_ids = prompt_token_ids
        self._skip_special_tokens = skip_special_tokens
        self._incomplete_character = b""
        self._has_first_token = False  # Whether a token with any bytes has been decoded.
        self._character_count = 0

    def decode_tokens(self, token_ids: Sequence[int], is_final: bool = False) -> str:
        """Return the text that `token_ids` add.

        An incomplete last character is left for the next call, or becomes U+FFFD if `is_final`.
        """
        return self._decode_bytes(b"".join(self._get_bytes_list(token_ids)), is_final)

    def decode_with_offsets(
        self, token_ids: Sequence[int], is_final: bool = False
    ) -> tuple[str, list[int]]:
        """Return the text that `token_ids` add, and where each token starts in the whole text.

        All tokens of one character have that character's offset.
        """
        texts = []
        offsets = []
        for data in self._get_bytes_list(token_ids):
            if data and not _is_continuation_byte(data[0]):
                # An incomplete character ends here, and its U+FFFD precedes this token.
                texts.append(self._decode_bytes(b"", is_final=True))
            offsets.append(self._character_count)
            texts.append(self._decode_bytes(data, is_final=False))
        texts.append(self._decode_bytes(b"", is_final))
        return "".join(texts), offsets

    def _get_bytes_list(self, token_ids: Sequence[int]) -> list[bytes]:
        should_skip = self._skip_special_tokens
        if self._has_first_token:
            return self._token_bytes.get_bytes_list(token_ids, should_skip)
        self._has_first_token = self._token_bytes.has_text(token_ids, should_skip)
        return self._token_bytes.get_continuation_bytes(
            token_ids, self._prompt_token_ids, should_skip
        )

    def _decode_bytes(self, data: bytes, is_final: bool) -> str:
        data = self._incomplete_character + data
        text, decoded_byte_count = codecs.utf_8_decode(data, "replace", is_final)
        self._incomplete_character = data[decoded_byte_count:]
        self._character_count += len(text)
        return text


def get_text_prefix(request: Request) -> PromptTokenIds:
    """Return the tokens whose text the request's output continues. A chat reply continues none."""
    return () if request.output_options.is_chat else request.prompt_token_ids


def _is_continuation_byte(value: int) -> bool:
    return value & 0xC0 == 0x80


def _get_suffix_bytes(
    get_bytes: Callable[[int], bytes], token_ids: PromptTokenIds, min_byte_count: int
) -> bytes:
    """Return at least the last `min_byte_count` bytes of the tokens, or all of them."""
    suffix = b""
    index = len(token_ids)
    while index > 0 and len(suffix) < min_byte_count:
        index -= 1
        suffix = get_bytes(int(token_ids[index])) + suffix
    return suffix


def _get_incomplete_character(data: bytes) -> bytes:
    """Return the bytes at the end of `data` that start a character and do not complete it."""
    _, decoded_byte_count = codecs.utf_8_decode(data, "replace", False)
    return data[decoded_byte_count:]


def _parse_raw_bytes(token: str | bytes) -> bytes | None:
    """Return the bytes of a tiktoken, byte-fallback or byte-level token, and None for others."""
    if isinstance(token, bytes):
        return token
    match = BYTE_FALLBACK_TOKEN.fullmatch(token)
    if match:
        return bytes.fromhex(match[1])
    byte_values = _get_byte_level_values()
    if all(character in byte_values for character in token):
        return bytes(byte_values[character] for character in token)
    return None


@cache
def _get_byte_level_values() -> dict[str, int]:
    """Return the byte that each character of a byte-level BPE vocabulary stands for."""
    # Imported here so that the command line does not wait for transformers to print its help.
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: value for value, character in bytes_to_unicode().items()}
