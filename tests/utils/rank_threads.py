"""Runs tensor-parallel ranks as threads, which start much faster than processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import torch.distributed as dist


def run_in_rank_threads(rank_count, function):
    """Call `function` once for each rank. It may create engines with `placement="trainer"`."""
    store = dist.HashStore()
    thread_state = threading.local()
    fake_dist = SimpleNamespace(
        is_initialized=lambda: True,
        get_world_size=lambda: rank_count,
        get_rank=lambda: thread_state.rank,
        group=SimpleNamespace(WORLD=SimpleNamespace(get_group_store=lambda: store)),
        PrefixStore=dist.PrefixStore,
    )

    def run_rank(rank):
        thread_state.rank = rank
        function()

    with patch("rollout.executor.trainer.dist", fake_dist), ThreadPoolExecutor(rank_count) as pool:
        list(pool.map(run_rank, range(rank_count)))
