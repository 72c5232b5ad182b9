"""Turns a transformers model on the meta device into one that runs on the engine's weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.context import LayerContext
from rollout.engine.layers.embedding import VocabParallelEmbedding
from rollout.engine.models.generic.builder import create_meta_model
from rollout.engine.models.generic.weights import TransformersWeights


def create_model(
    weights: TransformersWeights,
    context: LayerContext,
    attention_implementation: str,
    experts_implementation: str,
) -> Any:
    """Return a causal language model whose parameters are views of `weights`."""
    table = weights.table
    assert weights.spec.transformers_config is not None
    model = create_meta_model(
        weights.spec.transformers_config,
        table.dtype,
        attention_implementation,
        experts_implementation,
    )
    # Buffers that no checkpoint holds, such as RoPE frequencies, stay outside the memory regions.
    for name, buffer in list(model.named_buffers()):
        if name not in weights.tensors:
            _set_tensor(model, name, torch.empty_like(buffer, device=table.device))
    model.initialize_weights()
    for name, tensor in weights.tensors.items():
        _set_tensor(model, name, tensor)
    if weights.spec.pooling is not None:
        model.get_output_embeddings().bias = None  # The checkpoint has no LM head.
    if context.communicator is not None:
        _add_collectives(model, weights, context, context.communicator)
    return model


def fuse_rms_norms(model: nn.Module) -> None:
    """Replace each RMS norm that has the code of Llama's, eight kernels, with torch's one."""
    expected_code = LlamaRMSNorm.forward.__code__
    module: Any
    for name, module in list(model.named_modules()):
        code = type(module).forward.__code__
        is_same = code.co_code == expected_code.co_code and code.co_names == expected_code.co_names
        if is_same and module.weight.ndim == 1:
            model.set_submodule(name, FusedRMSNorm(module.weight, module.variance_epsilon))


def gather_last_dim(
    shard: Tensor, communicator: Communicator, tp_rank: int, tp_size: int
) -> Tensor:
    """Return the concatenation of all ranks' `shard` along its last dimension."""
    shards = shard.new_empty(tp_size, *shard.shape)
    communicator.all_gather(shards, shards[tp_rank].copy_(shard))
    return shards.movedim(0, -2).flatten(-2)


class FusedRMSNorm(nn.Module):
    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight = weight
        self._eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self._eps)


class GatheredLinear(nn.Module):
    """Computes one rank's output features, and gathers the others.

    It has no `weight` attribute, so a model that reads one fails instead of getting a shard.
    """

    def __init__(
        self, linear: nn.Module, communicator: Communicator, tp_rank: int, tp_size: int
    ) -> None:
        super().__init__()
        self._linear = linear
        self._communicator = communicator
        self._tp_rank = tp_rank
        self._tp_size = tp_size

    def forward(self, x: Tensor) -> Tensor:
        return gather_last_dim(self._linear(x), self._communicator, self._tp_rank, self._tp_size)


class LMHead(nn.Module):
    """Writes fp32 logits to `out`, which the caller sets, and returns those of the vocabulary."""

    out: Tensor

    def __init__(
        self, original: Any, lm_head: VocabParallelEmbedding, context: LayerContext
    ) -> None:
        super().__init__()
        self.weight = original.weight
        self._bias = original.bias
        self._vocab_size = original.out_features
        self._lm_head = lm_head
        self._context = context

    def forward(self, hidden_states: Tensor) -> Tensor:
        self._lm_head.compute_logits(hidden_states[0], self.out, self._context)
        logits = self.out[None, :, : self._vocab_size]
        return logits if self._bias is None else logits.add_(self._bias)


def _add_collectives(
    model: Any, weights: TransformersWeights, context: LayerContext, communicator: Communicator
) -> None:
    table = weights.table
    for name in weights.sharded_linear_names:
        linear = model.get_submodule(name)
        model.set_submodule(
            name, GatheredLinear(linear, communicator, table.tp_rank, table.tp_size)
        )

    def sum_output(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        communicator.all_reduce(output)

    for name in weights.expert_module_names:
        model.get_submodule(name).register_forward_hook(sum_output)

    # A subclass may scale the rows, so the module itself runs, on the ids in this rank's shard.
    embedding = model.get_input_embeddings()
    embedding.padding_idx = None
    look_up_rows = embedding.forward

    def embed_tokens(token_ids: Tensor) -> Tensor:
        offsets = token_ids - weights.embedding.first_token_id
        row_indices = offsets.clamp(0, len(weights.embedding.weight) - 1)
        rows = look_up_rows(row_indices).masked_fill_((offsets != row_indices)[..., None], 0)
        communicator.all_reduce(rows)
        return rows

    embedding.forward = embed_tokens


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    module_name, _, local_name = name.rpartition(".")
    module = model.get_submodule(module_name)
    if local_name in module._parameters:
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(module, local_name, tensor)
