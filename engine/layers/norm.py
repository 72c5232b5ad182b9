"""RMS normalization, fused with the residual addition that precedes it."""

from torch import Tensor

from rollout.engine.layers.context import LayerContext, LinearOutput
from rollout.engine.layers.weight_table import WeightTable
from rollout.kernels.layer_options import NormOptions
from rollout.kernels.ops import GemmOperand


class RMSNorm:
    """An RMS norm whose weight is replicated on all ranks.

    With `name=None` it has no weight and does not normalize: it only adds to the residual.
    """

    def __init__(
        self,
        table: WeightTable,
        name: str | None,
        size: int,
        eps: float,
        weight_offset: float = 0.0,
        output_scale: float = 1.0,
    ) -> None:
        self.weight = None if name is None else table.allocate_replicated(name, size)
        self._eps = eps
        self._weight_offset = weight_offset
        self._output_scale = output_scale

    def forward(
        self, addend: LinearOutput | None, residual: Tensor, out: GemmOperand, context: LayerContext
    ) -> None:
        """Add `addend` to `residual` in place, and write the normalized sum to `out`."""
        options = NormOptions(weight_offset=self._weight_offset, output_scale=self._output_scale)
        partial_sums = None
        bias = None
        if addend is not None:
            partial_sums = addend.partial_sums
            bias = addend.bias
            options = options._replace(
                addend_norm_weight=addend.norm_weight, addend_scale=addend.scale, peers=addend.peers
            )
        context.ops.apply_add_rms_norm(
            partial_sums, bias, residual, self.weight, self._eps, out, options
        )
