"""The kernels, buffers and intermediate results that layers share in a forward pass."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.region import Allocate
from rollout.kernels.fp8 import E4M3, QuantizedTensor
from rollout.kernels.lora import LoraBatch
from rollout.kernels.ops import GemmOperand, KernelOps
from rollout.kernels.peer_buffers import PeerBuffers


class LayerContext(NamedTuple):
    """What a layer needs to run, apart from its weights.

    Layers receive it on each call because weights and workspace are in different memory regions,
    which are allocated and released independently.
    """

    ops: KernelOps
    workspace: Tensor
    communicator: Communicator | None = None  # None without tensor parallelism
    lora_batch: LoraBatch | None = None  # None unless a token of the step has an adapter


class LinearOutput(NamedTuple):
    """The unreduced output of a GEMM: its value is `partial_sums.sum(0) + bias`.

    The kernel that consumes it does the reduction, which saves a launch. `partial_sums` may be a
    view of the workspace, and is then valid only until the next GEMM.
    """

    partial_sums: Tensor  # [split-K or top-k, tokens, features]
    bias: Tensor | None
    # The value is RMS-normalized with this weight, then scaled, as it is added to the residual.
    norm_weight: Tensor | None = None
    scale: float = 1.0
    # If set, `partial_sums` are only this rank's, and the next norm must all-reduce them.
    peers: PeerBuffers | None = None


class Activations(NamedTuple):
    """Preallocated per-token buffers, which all layers reuse."""

    residual: Tensor
    normed: Tensor
    cos_sin: Tensor
    sliding_cos_sin: Tensor  # has no columns unless the model has a `sliding_rope`
    qk_mean_squares: Tensor  # for QK norms that span all heads
    queries: Tensor
    attention_gates: Tensor  # has no columns unless the model has an attention gate
    attention_output: Tensor
    mlp_hidden: Tensor
    # The quantized input of the next GEMM. Both are empty unless the weights are in FP8.
    fp8_data: Tensor
    fp8_scales: Tensor

    @staticmethod
    def allocate(
        spec: ModelSpec, dtype: torch.dtype, token_count: int, allocate: Allocate
    ) -> "Activations":
        """Allocate the buffers of one rank. `spec` must be sharded already."""
        fp8_column_count = 0
        fp8_scale_count = 0
        if spec.is_quantized:
            fp8_column_count = max(spec.hidden_size, spec.query_size, spec.dense_intermediate_size)
            if spec.gated_delta is not None:
                fp8_column_count = max(fp8_column_count, spec.gated_delta.value_size)
            fp8_scale_count = token_count
        sliding_rotary_size = 0 if spec.sliding_rope is None else spec.sliding_rope.rotary_size
        return Activations(
            residual=allocate(dtype, token_count, spec.hidden_size),
            normed=allocate(dtype, token_count, spec.hidden_size),
            cos_sin=allocate(torch.float32, token_count, spec.rope.rotary_size),
            sliding_cos_sin=allocate(torch.float32, token_count, sliding_rotary_size),
            qk_mean_squares=allocate(torch.float32, token_count, 2),
            queries=allocate(dtype, token_count, spec.head_count, spec.head_size),
            attention_gates=allocate(dtype, token_count, spec.attention_gate_size),
            attention_output=allocate(dtype, token_count, spec.head_count, spec.head_size),
            mlp_hidden=allocate(dtype, token_count, spec.dense_intermediate_size),
            fp8_data=allocate(E4M3, token_count, fp8_column_count),
            fp8_scales=allocate(torch.float32, fp8_scale_count),
        )

    def get_prefix(self, token_count: int) -> "Activations":
        """Return views of the first `token_count` tokens."""
        return Activations(*(buffer[:token_count] for buffer in self))

    def get_mlp_hidden(self, intermediate_size: int) -> Tensor:
        """Return a contiguous buffer. A model's MLPs and shared experts may differ in size."""
        token_count, column_count = self.mlp_hidden.shape
        if intermediate_size == column_count:
            return self.mlp_hidden
        return view_buffer(self.mlp_hidden, token_count, intermediate_size)

    def get_gemm_input_buffer(self, x: Tensor) -> GemmOperand:
        """Return the buffer from which a GEMM reads `x`: `x` itself, or the FP8 buffer."""
        if self.fp8_data.shape[1] == 0:
            return x
        return QuantizedTensor(data=self.fp8_data[:, : x.shape[1]], scales=self.fp8_scales)

    def prepare_gemm_input(self, x: Tensor, context: LayerContext) -> GemmOperand:
        """Return `x` as a GEMM input, quantizing it if the weights are in FP8."""
        gemm_input = self.get_gemm_input_buffer(x)
        if isinstance(gemm_input, QuantizedTensor):
            context.ops.quantize_rows(x, gemm_input)
        return gemm_input


def view_buffer(buffer: Tensor, *shape: int) -> Tensor:
    """View the first elements of the contiguous `buffer` as a contiguous tensor of `shape`."""
    return buffer.view(-1)[: math.prod(shape)].view(shape)
