import pytest


@pytest.fixture(params=[1, 2], ids=["local", "workers"])
def rank_count(request):
    return request.param


@pytest.fixture
def engine_per_rank_count(request, rank_count):
    """An engine with one rank in this process, and then one with two worker processes."""
    return request.getfixturevalue("engine" if rank_count == 1 else "two_workers")
