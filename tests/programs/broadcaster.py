"""A trainer that prints its port, then broadcasts a checkpoint over NCCL, sorted by name."""

import sys

import torch
from safetensors.torch import load_file

from tests.utils.weight_transports import join_as_trainer, make_loopback_store

checkpoint = sys.argv[1]
world_size = int(sys.argv[2])
weights = load_file(f"{checkpoint}/model.safetensors", "cuda:0")
store = make_loopback_store(world_size)
print(store.port, flush=True)
process_group = join_as_trainer(store, "nccl", world_size)
for name in sorted(weights):
    process_group.broadcast(weights[name], 0).wait()
torch.cuda.synchronize()
input()  # Keep the group open until the test ends.
