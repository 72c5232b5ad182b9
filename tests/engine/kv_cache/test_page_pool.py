"""The page pool's invariants and the prefix cache keys."""

import numpy as np
import pytest

from rollout.engine.kv_cache.page_pool import PagePool, compute_prefix_keys


def test_check_invariants_detects_leaked_page():
    pool = PagePool(4)
    pages = pool.allocate_pages(2)
    pool.check_invariants([pages])
    with pytest.raises(AssertionError):
        pool.check_invariants([pages[:1]])


def test_prefix_keys_differ_at_every_position_between_cache_salts():
    token_ids = np.arange(50, dtype=np.int32)
    salts = [None, "", "a", "b", "\ud800"]
    keys = np.concatenate([compute_prefix_keys(token_ids, salt) for salt in salts])
    assert len(np.unique(keys)) == len(salts) * len(token_ids)


def test_prefix_keys_do_not_depend_on_later_tokens():
    token_ids = np.arange(50, dtype=np.int32)
    expected = compute_prefix_keys(token_ids, "a")[:20]
    assert np.array_equal(compute_prefix_keys(token_ids[:20], "a"), expected)
