"""The automata allow the same tokens as xgrammar's matcher."""

import numpy as np
import pytest
import xgrammar

from rollout.engine.request import parse_sampling_params
from rollout.engine.sampling.grammar_matchers import create_matcher_compiler
from rollout.engine.sampling.vocabulary import read_vocabulary
from rollout.grammars.compilation import VocabularyCompiler
from rollout.grammars.protocol import CompileJob
from rollout.kernels.grammar import DEAD_GRAMMAR_STATE
from tests.utils.grammars import CHOICE, JSON, RECURSIVE, compute_allowed_ids
from tests.utils.tiny_tokenizers import make_byte_level_tokenizer

STEPS_SCHEMA = {
    "type": "object",
    "properties": {
        "steps": {"type": "array", "items": {"type": "string"}, "minItems": 3},
        "answer": {"type": "number"},
    },
    "required": ["steps", "answer"],
}
FREE_TEXT = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": "aab"}
STOP_TOKEN_IDS = (2, 40)  # The EOS token, and an ordinary token.


@pytest.fixture(scope="module")
def token_bytes():
    tokenizer = make_byte_level_tokenizer()
    vocabulary = read_vocabulary(tokenizer, len(tokenizer))
    return [*vocabulary.get_token_bytes(skip_special_tokens=True), b"aab", b'",', b'"]', b"aa"]


def compile_grammar(token_bytes, params):
    source = parse_sampling_params(params).grammar_source
    job = CompileJob(source=source, stop_token_ids=STOP_TOKEN_IDS, skip_special_tokens=True)
    return VocabularyCompiler(token_bytes).compile_grammar(job)


@pytest.mark.parametrize(
    "params",
    [
        CHOICE,
        JSON,
        {"json_schema": STEPS_SCHEMA},
        {"json_schema": {"type": "string", "minLength": 2, "maxLength": 6}},
        {"regex": r"([^a-z\u0100-\u3000]|[é-語]){3}.?(ab|a)*"},
        {"regex": ""},
        {"structural_tag": {"type": "structural_tag", "format": FREE_TEXT}},
    ],
)
def test_automaton_matches_xgrammar_along_random_outputs(token_bytes, params):
    grammar = compile_grammar(token_bytes, params)
    token_classes, transitions = np.split(grammar.automaton.decompress_table(), [len(token_bytes)])
    next_states = transitions.reshape(-1, grammar.automaton.class_count)[:, token_classes]
    compiled = create_matcher_compiler(token_bytes, STOP_TOKEN_IDS).compile_grammar(
        xgrammar.Grammar.deserialize_json(grammar.syntax_tree)
    )
    generator = np.random.default_rng(0)
    for _ in range(10):
        matcher = xgrammar.GrammarMatcher(compiled)
        state = 0
        for _ in range(100):
            is_allowed = next_states[state] != DEAD_GRAMMAR_STATE
            expected = compute_allowed_ids(matcher, len(token_bytes))
            assert np.flatnonzero(is_allowed).tolist() == np.flatnonzero(expected).tolist()
            # Every transition is equally likely, so that strings end soon.
            target = generator.choice(np.unique(next_states[state, is_allowed]))
            token_id = generator.choice(np.flatnonzero(next_states[state] == target))
            if token_id in STOP_TOKEN_IDS:
                break
            assert matcher.accept_token(int(token_id))
            state = target


@pytest.mark.parametrize(
    "params",
    [
        RECURSIVE,
        {"json_schema": {"type": "object"}},
        {"regex": "(a|b)*a(a|b){20}"},
        {"regex": "(a{1000}){1000}"},
    ],
)
def test_recursive_or_large_grammar_has_no_automaton(token_bytes, params):
    assert compile_grammar(token_bytes, params).automaton is None


def test_unknown_serialization_format_has_no_automaton(token_bytes, monkeypatch):
    monkeypatch.setattr("rollout.grammars.nfa.KNOWN_FORMAT_VERSIONS", ())
    assert compile_grammar(token_bytes, CHOICE).automaton is None
