"""Detects draft tensors that merely copy the target's, and would waste device memory."""

import torch
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.checkpoint import read_weights
from rollout.engine.model_loader.weight_schema import normalize_weight_name

COMPARED_ROWS_PER_CHUNK = 4096


def is_target_weight(weight: Tensor | None, target_name: str, config: EngineConfig) -> bool:
    """Return whether `weight` equals `target_name` in the target's checkpoint, if it has one."""
    if weight is None or config.load_format in ("dummy", "none"):
        return False
    for name, tensor in read_weights(config.checkpoint_path, config.load_format):
        if normalize_weight_name(name) == target_name and tensor.shape == weight.shape:
            chunk_pairs = zip(
                tensor.split(COMPARED_ROWS_PER_CHUNK),
                weight.split(COMPARED_ROWS_PER_CHUNK),
                strict=True,
            )
            return all(
                torch.equal(target_rows.to(rows.dtype), rows) for target_rows, rows in chunk_pairs
            )
    return False
