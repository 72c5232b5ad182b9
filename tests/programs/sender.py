"""A trainer that prints the handle and entries of each bucket of a checkpoint.

It overwrites each bucket once a line of input acknowledges it, which exposes a late read.
"""

import sys

import msgspec
from safetensors.torch import load_file

from rollout.weight_sync import Sender

checkpoint, device = sys.argv[1:]
weights = load_file(f"{checkpoint}/model.safetensors", device)
with Sender(device, 200_000) as sender:
    for entries in sender.pack(weights.items()):
        print(msgspec.json.encode((sender.handle, entries)).decode(), flush=True)
        input()
        sender._buffer.fill_(0xFF)
