"""Maps each Hugging Face weight name to this rank's shard of that weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engine.layers.lora import LoraLayer
from rollout.engine.memory.region import Allocate
from rollout.kernels.fp8 import E4M3, SCALE_BLOCK_SIZE, QuantizedTensor


class ShardSpec(NamedTuple):
    """The part of a weight that one rank holds: `length` indices from `start` along `dim`."""

    full_shape: tuple[int, ...]
    dim: int
    start: int
    length: int

    @staticmethod
    def replicate(*shape: int) -> "ShardSpec":
        """Return the shard that covers a whole weight."""
        return ShardSpec(full_shape=shape, dim=0, start=0, length=shape[0])

    def make_empty(self) -> "ShardSpec":
        """Return the shard of a rank that holds no part of this weight."""
        return self._replace(dim=0, start=0, length=0)

    @property
    def index_range(self) -> slice:
        return slice(self.start, self.start + self.length)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return (*self.full_shape[: self.dim], self.length, *self.full_shape[self.dim + 1 :])

    def get_overlap(
        self, local_tensor: Tensor, rows: Tensor, first_row: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return views of `local_tensor` and of `rows` that cover the same elements.

        `local_tensor` stores this shard, and `rows` holds consecutive rows of the full weight,
        starting at `first_row`. The views are empty if none of these rows is in the shard.
        """
        if local_tensor.shape == rows.shape == self.full_shape:
            return local_tensor, rows
        end_row = first_row + len(rows)
        if self.dim == 1:
            return local_tensor[first_row:end_row], rows.narrow(1, self.start, self.length)
        overlap_start = max(self.start, first_row)
        overlap_end = min(self.start + self.length, end_row)
        row_count = max(overlap_end - overlap_start, 0)
        local_view = local_tensor[overlap_start - self.start :][:row_count]
        rows_view = rows[overlap_start - first_row :][:row_count]
        return local_view, rows_view


class ConcatenatedWeight(NamedTuple):
    """A weight of a checkpoint whose row ranges the table stores, and shards, separately."""

    shape: tuple[int, ...]
    component_names: list[str]


class WeightTable:
    """Allocates the weights of one rank and records them by name.

    The first load and every update write through `tensors`, so the addresses that CUDA graphs
    captured stay valid.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        allocate: Allocate,
        tp_rank: int = 0,
        tp_size: int = 1,
        has_block_scales: bool = False,
    ) -> None:
        self.dtype = dtype
        self.allocate = allocate
        self.tp_rank = tp_rank
        self.tp_size = tp_size
        self.has_block_scales = has_block_scales
        self.tensors: dict[str, Tensor] = {}
        self.shards: dict[str, ShardSpec] = {}
        self.scales: dict[str, Tensor] = {}  # of the tensors that are stored in FP8
        self.aliases: dict[str, str] = {}  # from a tied name to the name in `tensors`
        self.lora_layers: list[LoraLayer] = []  # the layers that can apply unmerged adapters
        self.alternative_names: dict[str, str] = {}  # from another spelling to a weight's name
        self.ignored_patterns: list[str] = []  # match the names of tensors that are discarded
        # Of the weights that are stored as matrices, although they have more dimensions.
        self.unflattened_shapes: dict[str, torch.Size] = {}
        self.concatenated_weights: dict[str, ConcatenatedWeight] = {}

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def register_weight(self, name: str, tensor: Tensor, shard: ShardSpec) -> None:
        self.tensors[name] = tensor
        self.shards[name] = shard

    def allocate_replicated(
        self, name: str, *shape: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Allocate a weight that every rank holds in full."""
        return self.allocate_fused({name: ShardSpec.replicate(*shape)}, dtype)

    def allocate_flattened(self, name: str, shape: torch.Size, shard: ShardSpec) -> Tensor:
        """Allocate a convolution's weight, which updates write as a matrix of its last dimension.

        `shape` is the full weight's, and `shard` refers to the matrix.
        """
        self.unflattened_shapes[name] = shape
        return self.allocate_fused({name: shard})

    def allocate_fused(
        self, shards: dict[str, ShardSpec], dtype: torch.dtype | None = None
    ) -> Tensor:
        """Allocate one tensor that concatenates the named shards along dimension 0."""
        local_shapes = [shard.local_shape for shard in shards.values()]
        row_counts = [shape[0] for shape in local_shapes]
        row_shape = min(shape[1:] for shape in local_shapes)  # An empty shard has all columns.
        fused = self.allocate(dtype or self.dtype, sum(row_counts), *row_shape)
        for (name, shard), tensor in zip(shards.items(), fused.split(row_counts), strict=True):
            self.register_weight(name, tensor.view(shard.local_shape), shard)
        return fused

    def allocate_matrix(
        self, shards: dict[str, ShardSpec], is_quantized: bool
    ) -> Tensor | QuantizedTensor:
        """Allocate a fused GEMM weight, in FP8 with its scales if `is_quantized`."""
        if not is_quantized:
            return self.allocate_fused(shards)
        data = self.allocate_fused(shards, E4M3)
        scale_shape = [len(data)]
        if self.has_block_scales:
            block_count, remainder = divmod(data.shape[1], SCALE_BLOCK_SIZE)
            if remainder:
                raise ValueError(
                    f"weight_block_size={SCALE_BLOCK_SIZE} must divide the {data.shape[1]} columns "
                    f"of {next(iter(shards))} on each of the tp_size={self.tp_size} ranks"
                )
            scale_shape.append(block_count)
        scales = self.allocate(torch.float32, *scale_shape)
        row_counts = [shard.local_shape[0] for shard in shards.values()]
        self.scales.update(zip(shards, scales.split(row_counts), strict=True))
        return QuantizedTensor(data=data, scales=scales)

    def get_local_values(self, name: str) -> Tensor:
        """Return this rank's shard of a weight. An FP8 weight is dequantized into a host copy."""
        tensor = self.tensors[name]
        if name not in self.scales:
            return tensor
        if len(tensor) == 0:
            return tensor.cpu().float()
        return QuantizedTensor(data=tensor.cpu(), scales=self.scales[name].cpu()).dequantize()
