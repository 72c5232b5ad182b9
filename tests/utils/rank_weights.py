"""The weights of one tensor-parallel rank, without an engine."""

from functools import partial

import torch

from rollout.engine.memory.region import Arena, measure_bytes
from rollout.engine.model_loader.weight_schema import WeightSchema
from rollout.engine.model_loader.weight_updater import WeightUpdater
from rollout.engine.models.decoder import DecoderWeights
from rollout.engine.models.registry import build_model_spec, parse_hf_config
from tests.utils.models import CONFIG


def make_model_spec(model_type="llama", **config):
    return build_model_spec(parse_hf_config(CONFIG | config | {"model_type": model_type}, {}))


def make_rank_weights(spec, tp_rank=0, tp_size=1, device="cpu"):
    """Return the rank's fp32 `DecoderWeights`, filled with NaN, and their `WeightUpdater`."""
    build_weights = partial(DecoderWeights, spec, torch.float32, tp_rank, tp_size)
    memory = torch.full((measure_bytes(build_weights),), 0xFF, dtype=torch.uint8, device=device)
    weights = build_weights(Arena(memory))
    schema = WeightSchema(spec, torch.float32)
    return weights, WeightUpdater(weights.table, schema, draft_writer=None)
