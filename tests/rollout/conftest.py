"""Fixtures for the tests of the public API."""

import pytest


@pytest.fixture(params=["local", "workers", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine_per_placement(request, make_engine):
    if request.param == "workers":
        return request.getfixturevalue("two_workers")
    return make_engine(device="cuda" if request.param == "cuda" else "cpu")
