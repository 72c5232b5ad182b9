"""Grammars for the tiny tokenizer, and their masks according to xgrammar's own matcher."""

import json
from functools import cache

import numpy as np
import torch
import xgrammar

from rollout.engine.request import parse_sampling_params
from rollout.engine.sampling.vocabulary import read_vocabulary
from rollout.grammars.compilation import parse_grammar
from tests.utils.models import EOS, VOCAB_LIMIT, make_tiny_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": ["é", 12]}},
    "required": ["a", "b"],
}
REGEX = {"regex": r"[a-d]{2,4}(é|-\d)?"}
CHOICE = {"choice": ["abcd", 'a"\n', "é"]}
JSON = {"json_schema": json.dumps(SCHEMA)}
RECURSIVE = {"ebnf": 'root ::= "(" root ")" | "[" root root "]" | [a-d]'}


def compute_allowed_ids(matcher, vocab_size):
    """Return a boolean for each token id."""
    bitmask = xgrammar.allocate_token_bitmask(1, vocab_size)
    matcher.fill_next_token_bitmask(bitmask)
    bits = np.unpackbits(bitmask.numpy().view(np.uint8), count=vocab_size, bitorder="little")
    return torch.from_numpy(bits).bool()


def compute_output_masks(grammar_params, output_ids):
    """Return the allowed ids before each of `output_ids`, all of which must be allowed."""
    matcher = xgrammar.GrammarMatcher(
        _compile(parse_sampling_params(grammar_params).grammar_source)
    )
    masks = []
    for token_id in output_ids:
        masks.append(compute_allowed_ids(matcher, VOCAB_LIMIT))
        assert matcher.accept_token(token_id)
    return torch.stack(masks)


@cache
def _compile(source):
    token_bytes = read_vocabulary(make_tiny_tokenizer(), VOCAB_LIMIT).get_token_bytes(True)
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(token_bytes, stop_token_ids=EOS))
    return compiler.compile_grammar(parse_grammar(source))
