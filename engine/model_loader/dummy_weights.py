"""Random weights for `load_format="dummy"`."""

from collections.abc import Iterator

import torch

from rollout.engine.layers.embedding import EMBEDDING_WEIGHT_NAME
from rollout.engine.model_loader.weight_schema import WeightChunk
from rollout.engine.models.decoder import DecoderWeights
from rollout.engine.models.mtp import MtpWeights

WEIGHT_STD = 0.02
# With random weights, attention makes the hidden states of all tokens converge, and a router then
# sends them to the same experts. A large embedding keeps the routing as even as a real model's.
MOE_EMBEDDING_STD = 8.0


def generate_dummy_weights(
    weights: DecoderWeights | MtpWeights, seed: int
) -> Iterator[WeightChunk]:
    """Yield every weight in full, without using torch's global random state.

    An unsharded, unquantized weight is filled in place, so that it needs no temporary memory.
    """
    table = weights.table
    device = table.device
    generator = torch.Generator(device).manual_seed(seed)
    embedding_std = WEIGHT_STD if weights.spec.moe is None else MOE_EMBEDDING_STD
    for name, local_tensor in table.tensors.items():
        full_shape = table.shards[name].full_shape
        if name in table.scales:
            tensor = torch.empty(full_shape, dtype=table.dtype, device=device)
        elif local_tensor.shape != full_shape:
            tensor = local_tensor.new_empty(full_shape)
        else:
            tensor = local_tensor
        if "norm" in name:
            # Gated DeltaNet's norm has no offset.
            tensor.fill_(1 if ".linear_attn." in name else 1 - weights.spec.norm_weight_offset)
        else:
            std = embedding_std if name == EMBEDDING_WEIGHT_NAME else WEIGHT_STD
            tensor.normal_(0, std, generator=generator)
        yield WeightChunk(name=name, rows=tensor)
