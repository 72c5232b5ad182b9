"""The unmerged LoRA adapters of a linear layer."""

from collections.abc import Iterable

from torch import Tensor

from rollout.kernels.lora import LoraBatch, LoraWeights
from rollout.kernels.ops import GemmOperand, KernelOps


class LoraLayer:
    """`weight_names` are the projections that the layer fuses, in order.

    A module that applies the adapters adds this to `WeightTable.lora_layers`. It then gets
    `weights` if the engine has `enable_lora`.
    """

    def __init__(self, weight_names: Iterable[str]) -> None:
        self.weight_names = list(weight_names)
        self.weights: LoraWeights | None = None

    def add_delta(
        self, x: GemmOperand, partial_sums: Tensor, batch: LoraBatch | None, ops: KernelOps
    ) -> None:
        """Call it directly after the GEMM that computes `partial_sums` from `x`."""
        if batch is not None and self.weights is not None:
            assert isinstance(x, Tensor)
            ops.add_lora_delta(x, self.weights, batch, partial_sums)
