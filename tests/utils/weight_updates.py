"""Shared by the tests of weight updates."""

import pytest

QUERY_WEIGHT = "model.layers.1.self_attn.q_proj.weight"


def assert_generation_raises(engine, match="missing"):
    with pytest.raises(RuntimeError, match=match):
        engine.rollout([1])


def iter_then_disconnect(named_tensors):
    """Yield `named_tensors`, and then fail as a sender that has lost its connection."""
    yield from named_tensors
    raise ConnectionError
