"""Compares weights cheaply, through a fixed random sample of each one's values."""

import zlib

import numpy as np
import torch
from torch import Tensor

from rollout.engine.layers.weight_table import WeightTable

MAX_VALUES_PER_WEIGHT = 512
# The indices stay on the device during a release, and a mixture of experts has many weights.
MAX_VALUE_COUNT = 1 << 19


class WeightFingerprint:
    """Reads the sampled values of all weights with one kernel."""

    def __init__(self, table: WeightTable) -> None:
        named_tensors = [*table.tensors.items(), *((None, t) for t in table.scales.values())]
        named_tensors = [(name, tensor) for name, tensor in named_tensors if tensor.numel()]
        self._row_by_name = {name: row for row, (name, _) in enumerate(named_tensors)}
        tensors = [tensor for _, tensor in named_tensors]

        # All weights share one region, which is indexed in elements of the model's dtype.
        itemsize = table.dtype.itemsize
        starts = np.array([t.storage_offset() * t.itemsize // itemsize for t in tensors])
        lengths = np.array([tensor.nbytes // itemsize for tensor in tensors])
        value_count = min(MAX_VALUES_PER_WEIGHT, -(-MAX_VALUE_COUNT // len(tensors)))
        generator = np.random.default_rng(0)
        self._offsets = generator.integers(lengths[:, None], size=(len(tensors), value_count))
        indices = starts[:, None] + self._offsets
        self._indices = torch.from_numpy(indices.ravel()).to(table.device)
        any_weight = next(tensor for tensor in tensors if tensor.dtype == table.dtype)
        self._region = any_weight.as_strided([int(indices.max()) + 1], [1], 0)

    def read_values(self) -> Tensor:
        """Return the sampled values, with one row for each weight."""
        return self._region.index_select(0, self._indices).view(self._offsets.shape)

    def compute_digest(self) -> int:
        return zlib.crc32(self.read_values().view(torch.uint8).cpu().numpy().data)

    def select_weight(self, values: Tensor, name: str) -> Tensor:
        """Return the row of a `read_values` result that belongs to the weight `name`."""
        return values[self._row_by_name[name]]

    def sample_tensor(self, tensor: Tensor, name: str) -> Tensor:
        """Return the elements of `tensor` at the positions that are sampled in weight `name`."""
        offsets = torch.from_numpy(self._offsets[self._row_by_name[name]])
        return tensor.flatten()[offsets.to(tensor.device)]
