"""Places the parameters of a transformers model in the weight table."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from rollout.engine.layers.embedding import VocabParallelEmbedding
from rollout.engine.layers.linear import shard_output_dim
from rollout.engine.layers.moe import allocate_experts
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.memory.region import Allocate
from rollout.engine.models.decoder import DecoderWeights
from rollout.engine.models.generic.builder import create_meta_model

PACKED_EXPERT_NAMES = {"gate_up_proj", "down_proj"}
# The conversions from one tensor for each expert to packed experts, which the table does itself.
SUPPORTED_CONVERSIONS = (MergeModulelist, Concatenate)


class TransformersWeights(DecoderWeights):
    """One rank's uninitialized parameters of a transformers model. It has no native `layers`.

    No tensor-parallel plan is needed. Every `nn.Linear` is sharded by output feature, and experts
    by intermediate feature. The other parameters are replicated.

    Attributes:
        tensors: This rank's part of each parameter and persistent buffer, by its name in the model.
            Experts are packed here, and separate in `table`.
        sharded_linear_names: The modules whose outputs must be gathered from all ranks.
        expert_module_names: The modules whose outputs must be summed over all ranks.
    """

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, tp_rank: int, tp_size: int, allocate: Allocate
    ) -> None:
        assert spec.transformers_config is not None
        model = create_meta_model(spec.transformers_config, dtype)
        self.spec = spec.shard_for_tp(tp_size)
        self.table = WeightTable(dtype, allocate, tp_rank, tp_size)
        self.layers = []
        self.vision_tower = None
        self.tensors: dict[str, Tensor] = {}
        self.sharded_linear_names: list[str] = []
        self.expert_module_names: list[str] = []

        module_names = {module: name for name, module in model.named_modules()}
        self.embedding_name = module_names[model.get_input_embeddings()]
        self.lm_head_name = module_names[model.get_output_embeddings()]
        self._allocate_vocabulary(spec)
        fp32_patterns = model._get_dtype_plan(dtype)
        for module, module_name in module_names.items():
            if spec.pooling is not None and module_name == self.lm_head_name:
                continue
            is_fp32 = any(re.search(pattern, f"{module_name}.weight") for pattern in fp32_patterns)
            self._allocate_module(module_name, module, is_fp32)
        self._register_checkpoint_names(model)
        if spec.pooling is not None:
            spec.pooling.allocate_head(self.table, spec.hidden_size, self.lm_head_name)

    def _allocate_vocabulary(self, spec: ModelSpec) -> None:
        embedding_weight_name = f"{self.embedding_name}.weight"
        lm_head_weight_name = f"{self.lm_head_name}.weight"
        self.embedding = VocabParallelEmbedding(
            self.table, embedding_weight_name, spec.vocab_size, spec.hidden_size
        )
        if spec.pooling is not None:
            self.lm_head = self.embedding
        elif spec.tie_word_embeddings:
            self.lm_head = self.embedding
            self.table.aliases[lm_head_weight_name] = embedding_weight_name
        else:
            self.lm_head = VocabParallelEmbedding(
                self.table, lm_head_weight_name, spec.vocab_size, spec.hidden_size
            )
        self.tensors[embedding_weight_name] = self.embedding.weight
        self.tensors[lm_head_weight_name] = self.lm_head.weight

    def _allocate_module(self, module_name: str, module: Any, is_fp32: bool) -> None:
        tensors = dict(_iter_persistent_tensors(module))
        if tensors.keys() == PACKED_EXPERT_NAMES and module_name.endswith(".experts"):
            self._allocate_experts(module_name, module)
            return
        table = self.table
        is_sharded = (
            type(module) is nn.Linear
            and module_name != self.lm_head_name
            and table.tp_size > 1
            and module.out_features % table.tp_size == 0
        )
        if is_sharded:
            self.sharded_linear_names.append(module_name)
        for local_name, tensor in tensors.items():
            name = f"{module_name}.{local_name}"
            if name in self.tensors:
                continue
            if tensor.ndim not in (1, 2) or not tensor.is_floating_point():
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)} and dtype {tensor.dtype}: expected a "
                    "floating-point vector or matrix, or packed SwiGLU experts without biases"
                )
            dtype = torch.float32 if is_fp32 else tensor.dtype
            if is_sharded:
                shard = shard_output_dim(table, module.out_features, module.in_features)
                shard = shard._replace(full_shape=tuple(tensor.shape))
                self.tensors[name] = table.allocate_fused({name: shard}, dtype)
            else:
                self.tensors[name] = table.allocate_replicated(name, *tensor.shape, dtype=dtype)

    def _allocate_experts(self, module_name: str, experts: Any) -> None:
        table = self.table
        if experts.is_transposed or not experts.is_concatenated:
            raise ValueError(f"{module_name}.gate_up_proj is transposed or interleaved")
        expert_count, hidden_size, intermediate_size = experts.down_proj.shape
        if intermediate_size % table.tp_size:
            raise ValueError(
                f"tp_size={table.tp_size} must divide the intermediate size of the experts, "
                f"{intermediate_size}"
            )
        packed_weights = allocate_experts(
            table, module_name, expert_count, hidden_size, intermediate_size, is_quantized=False
        )
        for name, weight in zip(("gate_up_proj", "down_proj"), packed_weights, strict=True):
            assert isinstance(weight, Tensor)
            self.tensors[f"{module_name}.{name}"] = weight.unflatten(0, (expert_count, -1))
        self.expert_module_names.append(module_name)

    def _register_checkpoint_names(self, model: Any) -> None:
        """Record the names that transformers would translate or skip when it loads a checkpoint."""
        renamings = []
        for transform in reversed(get_model_conversion_mapping(model, add_legacy=False)):
            if not isinstance(transform, WeightConverter):
                renamings.append(transform.reverse_transform())
                continue
            for operation in transform.operations:
                if not isinstance(operation, SUPPORTED_CONVERSIONS):
                    raise ValueError(
                        f"its checkpoints need the conversion {type(operation).__name__}"
                    )
        table = self.table
        for name in dict.fromkeys([*self.tensors, *table.tensors]):
            checkpoint_name = name
            for renaming in renamings:
                checkpoint_name, _ = renaming.rename_source_key(checkpoint_name)
            table.alternative_names[name] = name
            table.alternative_names[checkpoint_name] = name
            table.alternative_names[name.removeprefix(f"{model.base_model_prefix}.")] = name
        table.ignored_patterns += model._keys_to_ignore_on_load_unexpected or []


def _iter_persistent_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the module's own entries of a state dict, without those of its children."""
    yield from module.named_parameters(recurse=False)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield name, buffer
