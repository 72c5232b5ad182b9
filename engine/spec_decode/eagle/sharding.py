"""Splits the work of a draft model's LM head and MLPs across tensor-parallel ranks.

Every rank still holds all draft weights, which training and weight updates write in place. It only
reads a slice of them.
"""

import torch
from torch import Tensor
from torch.nn import functional

from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.decoder_layer import DecoderLayer
from rollout.engine.layers.linear import sum_across_ranks
from rollout.engine.layers.mlp import GatedMLP
from rollout.engine.layers.spec import LayerSpec, MLPSpec
from rollout.engine.models.decoder import Decoder
from rollout.kernels.ops import GemmOperand, KernelOps
from rollout.kernels.workspace import view_workspace

# An estimate: reading this many bytes takes about as long as a collective and its extra launches.
MIN_SAVED_BYTES = 64 << 20
SHARD_ALIGNMENT = 8


def select_shard(size: int, weight_bytes: int, communicator: Communicator) -> range | None:
    """Return this rank's part of a dimension of `size`, or None if sharding is not worthwhile."""
    shard_size, remainder = divmod(size, communicator.size)
    saved_bytes = weight_bytes - weight_bytes // communicator.size
    if remainder or shard_size % SHARD_ALIGNMENT or saved_bytes < MIN_SAVED_BYTES:
        return None
    return range(communicator.rank * shard_size, (communicator.rank + 1) * shard_size)


class DraftLMHead:
    """The draft model's own LM head or, if `own_weight` is None, the target's."""

    def __init__(
        self,
        own_weight: Tensor | None,
        target: Decoder,
        ops: KernelOps,
        communicator: Communicator | None,
    ) -> None:
        self._weight = own_weight
        self._target = target
        self._ops = ops
        self.columns: range | None = None  # If set, this rank computes only these draft logits.
        if communicator is None:
            return
        if own_weight is not None:
            self.columns = select_shard(len(own_weight), own_weight.nbytes, communicator)
            if self.columns is not None:
                self._weight = own_weight[self.columns.start : self.columns.stop]
        elif target.spec.transformers_config is None:  # Such a model may transform its logits.
            shard = target.weights.lm_head.weight
            weight_bytes = shard.nbytes * communicator.size
            self.columns = select_shard(target.spec.vocab_size, weight_bytes, communicator)
            if self.columns is not None:
                self._weight = shard

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        if self._weight is None:
            self._target.compute_logits(hidden_states, out)
        else:
            self._ops.compute_logits(hidden_states, self._weight, out)


class ShardedMLP:
    """Computes the intermediate `features` of a SwiGLU MLP, and sums the ranks' outputs.

    It uses torch's GEMMs, which accept the strided slice of the down projection.
    """

    def __init__(
        self,
        gate_up_weight: Tensor,
        down_weight: Tensor,
        features: range,
        communicator: Communicator,
    ) -> None:
        feature_slice = slice(features.start, features.stop)
        gate_weight, up_weight = gate_up_weight.chunk(2)
        self._gate_weight = gate_weight[feature_slice]
        self._up_weight = up_weight[feature_slice]
        self._down_weight = down_weight[:, feature_slice]
        self._communicator = communicator

    def forward(
        self, x: GemmOperand, activations: Activations, context: LayerContext
    ) -> LinearOutput:
        assert isinstance(x, Tensor)
        hidden = activations.get_mlp_hidden(len(self._gate_weight))
        up = view_workspace(context.workspace, x.dtype, *hidden.shape)
        torch.mm(x, self._gate_weight.T, out=hidden)
        torch.mm(x, self._up_weight.T, out=up)
        functional.silu(hidden, inplace=True).mul_(up)
        output = view_workspace(context.workspace, x.dtype, *x.shape)
        torch.mm(hidden, self._down_weight.T, out=output)
        return sum_across_ranks(output[None], None, context.ops, self._communicator)


def shard_mlp(layer: DecoderLayer, spec: LayerSpec, communicator: Communicator) -> None:
    """Replace the layer's MLP with a `ShardedMLP`, if it is a large SwiGLU MLP without biases."""
    if not isinstance(spec.ffn, MLPSpec) or spec.ffn.has_bias or spec.ffn.activation != "silu":
        return
    assert isinstance(layer.ffn, GatedMLP)
    gate_up_weight = layer.ffn.gate_up_proj.weight
    down_weight = layer.ffn.down_proj.weight
    assert isinstance(gate_up_weight, Tensor) and isinstance(down_weight, Tensor)
    weight_bytes = gate_up_weight.nbytes + down_weight.nbytes
    features = select_shard(spec.ffn.intermediate_size, weight_bytes, communicator)
    if features is not None:
        layer.ffn = ShardedMLP(gate_up_weight, down_weight, features, communicator)
