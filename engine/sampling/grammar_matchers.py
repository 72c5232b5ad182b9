"""Token masks from xgrammar's matchers on the host, for grammars without a device automaton."""

import inspect
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollout.engine.sampling.vocabulary import Vocabulary, read_vocabulary
from rollout.engine.scheduler.output import NewMatcher

if TYPE_CHECKING:
    import xgrammar

MAX_CACHED_GRAMMARS = 64
MAX_CACHED_COMPILERS = 8
MAX_THREAD_COUNT = 8
MATCHERS_PER_THREAD = 32  # Starting a thread takes about as long as filling a few bitmasks.


def create_matcher_compiler(
    token_bytes: list[bytes], stop_token_ids: Sequence[int]
) -> "xgrammar.GrammarCompiler":
    """If xgrammar can, its grammars compute each mask at first use, so compiling is quick."""
    import xgrammar

    token_bytes = token_bytes.copy()
    for token_id in stop_token_ids:  # Some of xgrammar's masks would allow these as text.
        token_bytes[token_id] = b""
    tokenizer_info = xgrammar.TokenizerInfo(token_bytes, stop_token_ids=list(stop_token_ids))
    options = {}
    if "enable_dynamic_compilation" in inspect.signature(xgrammar.GrammarCompiler).parameters:
        options["enable_dynamic_compilation"] = True  # xgrammar 0.2.7 lacks it.
    return xgrammar.GrammarCompiler(tokenizer_info, max_threads=1, cache_enabled=False, **options)


class GrammarMatchers:
    """One matcher for each row that needs one. xgrammar is imported at first use."""

    def __init__(self, tokenizer: Any, vocab_limit: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_limit = vocab_limit
        self._get_compiler = lru_cache(MAX_CACHED_COMPILERS)(self._create_compiler)
        self._compile_cached = lru_cache(MAX_CACHED_GRAMMARS)(self._compile_grammar)
        self._matchers: dict[int, xgrammar.GrammarMatcher] = {}
        self._lengths: dict[int, int] = {}  # Each row's length when its matcher last advanced.

    def add_matcher(self, new_matcher: NewMatcher) -> None:
        import xgrammar

        row, request, output_token_ids = new_matcher
        assert request.grammar is not None
        grammar = self._compile_cached(
            request.grammar.syntax_tree,
            request.sampling_params.skip_special_tokens,
            request.stop_token_ids,
        )
        matcher = xgrammar.GrammarMatcher(grammar)
        for token_id in output_token_ids.tolist():
            matcher.accept_token(token_id)
        self._matchers[row] = matcher
        self._lengths[row] = request.prompt_length + len(output_token_ids)

    def compute_bitmasks(
        self, rows: list[int], lengths: list[int], last_token_ids: list[int]
    ) -> NDArray[np.int32]:
        """Return one bit for each token id and each of `rows`, which is set if it is allowed.

        The rows must be running, and must have grown by at most one token since the last call.
        """
        import xgrammar

        for row, length, token_id in zip(rows, lengths, last_token_ids, strict=True):
            if length > self._lengths[row]:
                self._matchers[row].accept_token(token_id)
                self._lengths[row] = length
        bitmasks = np.empty(xgrammar.get_bitmask_shape(len(rows), self._vocab_limit), np.int32)
        thread_count = min(len(rows) // MATCHERS_PER_THREAD + 1, MAX_THREAD_COUNT)
        xgrammar.BatchGrammarMatcher(thread_count).batch_fill_next_token_bitmask(
            [self._matchers[row] for row in rows], bitmasks
        )
        return bitmasks

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._tokenizer, self._vocab_limit)

    def _create_compiler(
        self, skip_special_tokens: bool, stop_token_ids: tuple[int, ...]
    ) -> "xgrammar.GrammarCompiler":
        token_bytes = self._vocabulary.get_token_bytes(skip_special_tokens)
        return create_matcher_compiler(token_bytes, stop_token_ids)

    def _compile_grammar(
        self, syntax_tree: str, skip_special_tokens: bool, stop_token_ids: tuple[int, ...]
    ) -> "xgrammar.CompiledGrammar":
        import xgrammar

        compiler = self._get_compiler(skip_special_tokens, stop_token_ids)
        return compiler.compile_grammar(xgrammar.Grammar.deserialize_json(syntax_tree))
