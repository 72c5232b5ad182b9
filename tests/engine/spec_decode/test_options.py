"""Validation of the speculation options, and the draft trees that they select."""

import pytest

from rollout.engine.config import EngineConfig
from rollout.engine.spec_decode.candidate_trees import build_candidate_trees

CHAIN_SHAPES = [(depth, depth + 1) for depth in (0, 1, 2, 3, 5, 7)]


@pytest.mark.parametrize(
    ("options", "expected_shapes"),
    [
        ({"speculative_eagle_topk": 1}, CHAIN_SHAPES),
        ({"enable_deterministic_inference": True}, CHAIN_SHAPES),
        ({"speculative_num_draft_tokens": 3}, [(0, 1), (1, 2), (2, 3)]),
        ({"speculative_num_steps": 3}, [(3, 4)]),
        ({"speculative_num_steps": 3, "speculative_num_draft_tokens": 8}, [(3, 8)]),
    ],
)
def test_options_limit_candidate_trees(options, expected_shapes):
    config = EngineConfig(model_path="", speculative_algorithm="auto", **options)
    trees = build_candidate_trees(config)
    assert [(tree.depth, tree.node_count) for tree in trees] == expected_shapes


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_algorithm": "NGRAM"},
        {"speculative_algorithm": "EAGLE3"},
        {"speculative_draft_model_path": "draft", "speculative_algorithm": None},
        {"speculative_num_steps": 0},
        {"speculative_num_steps": 8},
        {"speculative_eagle_topk": 0},
        {"speculative_num_draft_tokens": 3, "speculative_num_steps": 3},
        {"speculative_num_draft_tokens": 1000},
        {"speculative_training_share": 1.5},
    ],
    ids=str,
)
def test_invalid_option_raises_error_that_names_it(make_engine, options):
    invalid_name = next(iter(options))
    with pytest.raises(ValueError, match=invalid_name):
        make_engine(**{"speculative_algorithm": "auto"} | options)
