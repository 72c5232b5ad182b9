"""Compiles one grammar. Only the compiler process runs this, since it can hang or crash."""

import hashlib
import json
import re
import time

import msgspec
import xgrammar

from rollout.engine.grammar import CompiledGrammar, GrammarSource, TokenAutomaton
from rollout.engine.sampling.grammar_matchers import create_matcher_compiler
from rollout.grammars.dfa import build_dfa
from rollout.grammars.nfa import NoAutomatonError, build_nfa
from rollout.grammars.protocol import CompileJob
from rollout.grammars.schema_keywords import check_schema_keywords
from rollout.grammars.token_automaton import build_token_automaton, split_into_columns

# Each rank repeats the compilation of xgrammar's matcher between two steps.
MAX_MATCHER_COMPILE_SECONDS = 0.25
MAX_ERROR_LENGTH = 500
ERROR_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")  # The time and a location in xgrammar's source.


class VocabularyCompiler:
    """Compiles grammars for the tokens that have `token_bytes`."""

    def __init__(self, token_bytes: list[bytes]) -> None:
        self._vocab_limit = len(token_bytes)
        self._columns = split_into_columns(token_bytes)
        self._matcher_compiler = create_matcher_compiler(token_bytes, stop_token_ids=())

    def compile_grammar(self, job: CompileJob) -> CompiledGrammar:
        """Raise ValueError if the grammar is invalid."""
        try:
            grammar = parse_grammar(job.source)
            check_schema_keywords(job.source)
            syntax_tree = grammar.serialize_json()
            automaton = self._build_automaton(syntax_tree, job.stop_token_ids)
            if automaton is None:
                self._check_matcher(grammar)
        except RuntimeError as error:
            raise ValueError(ERROR_PREFIX.sub("", str(error)).strip()[:MAX_ERROR_LENGTH]) from None
        return CompiledGrammar(
            digest=hashlib.sha256(msgspec.msgpack.encode(job)).hexdigest(),
            syntax_tree=syntax_tree,
            automaton=automaton,
        )

    def _build_automaton(
        self, syntax_tree: str, stop_token_ids: tuple[int, ...]
    ) -> TokenAutomaton | None:
        try:
            dfa = build_dfa(build_nfa(syntax_tree))
            return build_token_automaton(dfa, self._columns, self._vocab_limit, stop_token_ids)
        except NoAutomatonError:
            return None

    def _check_matcher(self, grammar: xgrammar.Grammar) -> None:
        start_seconds = time.process_time()
        xgrammar.GrammarMatcher(self._matcher_compiler.compile_grammar(grammar))
        if time.process_time() - start_seconds > MAX_MATCHER_COMPILE_SECONDS:
            raise ValueError(
                f"it is too complex: building its matcher exceeds {MAX_MATCHER_COMPILE_SECONDS} s"
            )


def parse_grammar(source: GrammarSource) -> xgrammar.Grammar:
    match source.kind:
        case "json_schema":
            return xgrammar.Grammar.from_json_schema(source.text)
        case "regex":
            return xgrammar.Grammar.from_regex(source.text)
        case "ebnf":
            return xgrammar.Grammar.from_ebnf(source.text)
        case "choice":
            # EBNF has JSON's escape sequences.
            literals = [json.dumps(text, ensure_ascii=False) for text in json.loads(source.text)]
            return xgrammar.Grammar.from_ebnf("root ::= " + " | ".join(literals))
        case "structural_tag":
            return xgrammar.Grammar.from_structural_tag(source.text)
