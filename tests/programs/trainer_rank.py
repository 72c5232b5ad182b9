"""One of two trainer ranks on one device. It generates, then shuts its engine down normally."""

import os
import sys

import torch.distributed as dist

from rollout import Engine
from rollout.engine.model_runner.decode import GraphKey
from tests.utils.assertions import assert_matches
from tests.utils.models import SMALL_ENGINE_OPTIONS, make_random_prompts, make_tiny_model
from tests.utils.stepping import get_core

checkpoint, store_path, device = sys.argv[1:4]
rank = int(sys.argv[4])
dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=2)
options = SMALL_ENGINE_OPTIONS | {
    "device": device,
    "placement": "trainer",
    "tp_size": 2,
    "watchdog_timeout": 90,
}
with Engine(checkpoint, **options) as engine, engine.awake(make_tiny_model(seed=1).to(device)):
    assert_matches(engine, make_tiny_model(seed=1), make_random_prompts(20, seed=rank), n=2)
    if device == "cuda":
        graph_keys = get_core(engine).model_runner.graph_cache.graph_keys
        assert any(isinstance(key, GraphKey) for key in graph_keys)
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
dist.destroy_process_group()
