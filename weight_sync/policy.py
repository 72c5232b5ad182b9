"""Reads the weights of a trainer's model through its wrappers.

Wrappers are recognized by class name, so that this module need not import PEFT, DeepSpeed or FSDP.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from rollout.weight_sync.lora import (
    LoraDelta,
    check_tied_deltas,
    make_tied_weights_error,
    merge_lora_deltas,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The attribute that holds the wrapped module, by the wrapper's class name.
WRAPPED_MODULE_ATTRIBUTES = {
    "OptimizedModule": "_orig_mod",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}
SUPPORTED_LORA_LAYERS = (
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.layer.Embedding",
    "peft.tuners.lora.layer.ParamWrapper",
)
QUANTIZED_TENSOR_CLASSES = frozenset({"Params4bit", "Int8Params", "TorchAOBaseTensor"})

NamedWeights = Iterator[tuple[str, Tensor]]


def named_weights(policy: nn.Module) -> NamedWeights:
    """Yield (Hugging Face name, unsharded tensor) for each weight of the policy's forward pass.

    Persistent floating-point buffers count as weights, and tied weights are yielded once. Shards
    are gathered and LoRA adapters are merged one tensor at a time (FSDP1 gathers one wrapped unit
    at a time), so every rank of a sharded policy must exhaust the iterator. Other weights are not
    copied: do not modify them.
    """
    if not isinstance(policy, nn.Module):
        raise ValueError(f"policy must be a torch module, not {type(policy).__name__}")
    return _iter_policy_weights(policy)


def iter_persistent_buffers(model: nn.Module) -> NamedWeights:
    """Yield the weights that `named_parameters` omits."""
    for name, module in model.named_modules():
        yield from _iter_own_buffers(module, f"{name}." if name else "")


def get_policy_config(policy: object) -> "PreTrainedConfig | None":
    """Return the transformers config of the model inside `policy`, or None if it has none."""
    if not isinstance(policy, nn.Module):
        return None
    config: Any = vars(_unwrap_module(policy)).get("config")
    return config if "PreTrainedConfig" in _get_class_names(config.__class__) else None


def has_merged_adapter(policy: object) -> bool:
    """Return whether the tensors of `named_weights(policy)` include a LoRA adapter."""
    if not isinstance(policy, nn.Module):
        return False
    module: Any
    for module in policy.modules():
        if _is_lora_layer(module) and (module.merged or _get_active_adapters(module)):
            return True
    return False


class _VisitedWeight(NamedTuple):
    name: str
    parameter: Tensor  # Keeps the parameter alive, so that no other object can reuse its id.
    deltas: list[LoraDelta]


class _WeightReader:
    """One traversal of a module tree."""

    def __init__(self) -> None:
        self._visited: dict[int, _VisitedWeight] = {}  # By the id of the parameter.

    def iter_weights(
        self, module: Any, prefix: str, deltas: Mapping[str, list[LoraDelta]]
    ) -> NamedWeights:
        """Yield the module's weights, with the `deltas` of its enclosing LoRA layers merged."""
        class_names = _get_class_names(module.__class__)
        if "FSDPModule" in class_names:
            # A forward pass may have left a gathered copy that is stale or in lower precision.
            module.reshard()
        _check_module(module, class_names)

        wrapped_module = _get_wrapped_module(module)
        if "FullyShardedDataParallel" in class_names:
            with module.summon_full_params(module, recurse=False, writeback=False):
                for name, tensor in self.iter_weights(wrapped_module, prefix, deltas):
                    yield name, tensor.clone()  # FSDP frees the gathered unit on exit.
        elif wrapped_module is not None:
            yield from self.iter_weights(wrapped_module, prefix, deltas)
        elif "ModulesToSaveWrapper" in class_names:
            yield from self.iter_weights(_get_active_copy(module), prefix, deltas)
        elif "BaseTunerLayer" in class_names or "AuxiliaryTrainingWrapper" in class_names:
            name = prefix + vars(module).get("parameter_name", "weight")
            weight_deltas = deltas.get(name, []) + _read_deltas(module, name)
            yield from self.iter_weights(module.base_layer, prefix, {**deltas, name: weight_deltas})
        else:
            yield from self._iter_parameters(module, prefix, deltas)
            yield from _iter_own_buffers(module, prefix)
            for name, child in module._modules.items():
                if child is not None:
                    yield from self.iter_weights(child, f"{prefix}{name}.", deltas)

    def _iter_parameters(
        self, module: nn.Module, prefix: str, deltas: Mapping[str, list[LoraDelta]]
    ) -> NamedWeights:
        for local_name, parameter in module._parameters.items():
            if parameter is None:
                continue
            name = prefix + local_name
            weight_deltas = deltas.get(name, [])
            tied_weight = self._visited.get(id(parameter))
            if tied_weight is not None:
                check_tied_deltas(name, weight_deltas, tied_weight.name, tied_weight.deltas)
                continue
            # Only embeddings are tied. Keeping other deltas would keep a whole adapter gathered.
            self._visited[id(parameter)] = _VisitedWeight(
                name=name,
                parameter=parameter,
                deltas=weight_deltas if isinstance(module, nn.Embedding) else [],
            )
            tensor = _gather_parameter(name, parameter)
            yield name, merge_lora_deltas(tensor, weight_deltas) if weight_deltas else tensor


def _iter_own_buffers(module: nn.Module, prefix: str) -> NamedWeights:
    """Yield the floating-point buffers that a checkpoint stores, such as a router's bias."""
    for local_name, buffer in module._buffers.items():
        is_persistent = local_name not in module._non_persistent_buffers_set
        if buffer is not None and is_persistent and buffer.is_floating_point():
            yield prefix + local_name, _gather_parameter(prefix + local_name, buffer)


def _iter_policy_weights(policy: nn.Module) -> NamedWeights:
    config = get_policy_config(policy)
    if config is not None and vars(config).get("tie_word_embeddings"):
        _check_embeddings_stay_tied(_unwrap_module(policy))
    yield from _WeightReader().iter_weights(policy, "", {})


def _check_embeddings_stay_tied(model: Any) -> None:
    """Raise before any weight is sent if training would separate the embedding and the LM head."""
    embedding = _unwrap_module(model.get_input_embeddings())
    lm_head = _unwrap_module(model.get_output_embeddings())
    if embedding is None or lm_head is None:
        return
    if not _has_tied_copies(embedding, lm_head) or not _has_tied_factors(embedding, lm_head):
        raise make_tied_weights_error("the LM head", "the embedding")


def _has_tied_copies(embedding: Any, lm_head: Any) -> bool:
    """Return whether `modules_to_save` trains neither module, or one copy for both."""
    copies = [_get_trained_copy(embedding), _get_trained_copy(lm_head)]
    if all(copy is None for copy in copies):
        return True
    if any(copy is None for copy in copies):
        return False
    return copies[0].weight is copies[1].weight


def _has_tied_factors(embedding: Any, lm_head: Any) -> bool:
    """Return whether both modules have the same adapters, whose factors train together.

    Under `ensure_weight_tying`, PEFT makes separate parameters that only share their memory.
    """
    embedding_adapters = _get_active_adapters(embedding) if _is_lora_layer(embedding) else []
    lm_head_adapters = _get_active_adapters(lm_head) if _is_lora_layer(lm_head) else []
    if embedding_adapters != lm_head_adapters:
        return False
    for adapter in embedding_adapters:
        embedding_factor = embedding.lora_embedding_B[adapter]
        lm_head_factor = _unwrap_module(lm_head.lora_A[adapter]).weight
        if embedding_factor.requires_grad and not _is_same_memory(embedding_factor, lm_head_factor):
            return False
    return True


def _is_same_memory(tensor: Tensor, other: Tensor) -> bool:
    if "DTensor" in _get_class_names(tensor.__class__):
        return False  # FSDP shards each parameter into memory of its own.
    return tensor.data_ptr() == other.data_ptr()


@lru_cache(maxsize=256)
def _get_class_names(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__)


def _get_wrapped_module(module: Any) -> Any:
    """Return the module directly inside a wrapper, or None if `module` is not a wrapper."""
    wrapper_names = _get_class_names(module.__class__).intersection(WRAPPED_MODULE_ATTRIBUTES)
    if not wrapper_names:
        return None
    return getattr(module, WRAPPED_MODULE_ATTRIBUTES[min(wrapper_names)])


def _unwrap_module(module: Any) -> Any:
    wrapped_module = _get_wrapped_module(module)
    return module if wrapped_module is None else _unwrap_module(wrapped_module)


def _check_module(module: Any, class_names: frozenset[str]) -> None:
    if "PeftModel" in class_names and module.active_peft_config.is_prompt_learning:
        config_name = type(module.active_peft_config).__name__
        raise ValueError(f"policy: {config_name} trains a prompt, not weights: use LoRA")
    if vars(module).get("hf_quantizer") is not None:
        raise ValueError("policy is quantized: train on a floating-point base model")


def _get_trained_copy(module: Any) -> Any:
    """Return the copy of a module that `modules_to_save` trains, or None if none is active."""
    if "ModulesToSaveWrapper" not in _get_class_names(module.__class__):
        return None
    if module.disable_adapters or not module.active_adapters:
        return None
    adapter = module.active_adapters[0]
    return dict(module.modules_to_save.items()).get(adapter)


def _get_active_copy(wrapper: Any) -> Any:
    trained_copy = _get_trained_copy(wrapper)
    return wrapper.original_module if trained_copy is None else trained_copy


def _gather_parameter(name: str, parameter: Any) -> Tensor:
    class_names = _get_class_names(parameter.__class__)
    if hasattr(parameter, "ds_id"):
        raise ValueError(f"{name} is partitioned by DeepSpeed ZeRO-3: use ZeRO-2 or FSDP")
    is_quantized = not parameter.is_floating_point() or parameter.itemsize == 1
    if is_quantized or class_names & QUANTIZED_TENSOR_CLASSES:
        raise ValueError(
            f"{name} is quantized ({parameter.dtype}): train on a floating-point base model"
        )
    if "FlatParameter" in class_names:
        raise ValueError(
            f"{name} belongs to an FSDP wrapper: pass the outermost wrapper as the policy"
        )
    if parameter.is_meta:
        raise ValueError(f"{name} is on the meta device, so it holds no data")
    tensor = parameter.detach()
    if "DTensor" not in class_names:
        return tensor
    # A shard that was offloaded to the host must return to the device that gathers it.
    return tensor.to(tensor.device_mesh.device_type).full_tensor()


def _is_lora_layer(module: Any) -> bool:
    return "LoraLayer" in _get_class_names(module.__class__)


def _get_active_adapters(layer: Any) -> list[str]:
    """Return the adapters that a LoRA layer's forward pass adds to its base layer's output."""
    if layer.merged or layer.disable_adapters:
        return []
    return [adapter for adapter in layer.active_adapters if adapter in layer.scaling]


def _read_deltas(layer: Any, name: str) -> list[LoraDelta]:
    layer_class = f"{type(layer).__module__}.{type(layer).__name__}"
    if layer_class not in SUPPORTED_LORA_LAYERS:
        raise ValueError(
            f"{name}: {layer_class} is not supported: "
            "use LoRA on unquantized linear and embedding layers"
        )
    if layer.merged and layer.disable_adapters:
        raise ValueError(
            f"{name}: its adapter is disabled but still merged: call unmerge_adapter() first"
        )
    return [_read_delta(layer, name, adapter) for adapter in _get_active_adapters(layer)]


def _read_delta(layer: Any, name: str, adapter: str) -> LoraDelta:
    if adapter in layer.lora_variant:
        variant_name = type(layer.lora_variant[adapter]).__name__
        raise ValueError(f"{name}: {variant_name} is not supported: use plain LoRA")
    if layer.lora_bias.get(adapter):
        raise ValueError(f"{name}: lora_bias is not supported")
    is_embedding = adapter in layer.lora_embedding_A
    if is_embedding:
        lora_a = _gather_parameter(name, layer.lora_embedding_A[adapter])
        lora_b = _gather_parameter(name, layer.lora_embedding_B[adapter])
    else:
        lora_a = _read_linear_weight(layer.lora_A[adapter], f"{name}.lora_A.")
        lora_b = _read_linear_weight(layer.lora_B[adapter], f"{name}.lora_B.")
    delta = LoraDelta(name=name, lora_a=lora_a, lora_b=lora_b, scale=layer.scaling[adapter])
    is_transposed = is_embedding or layer.fan_in_fan_out
    if "parameter_name" in vars(layer) and layer.num_experts > 1:
        delta = delta.unpack_experts(layer.num_experts)
        is_transposed = not vars(layer).get("_did_swap_in_out_features")
    return delta.transpose() if is_transposed else delta


def _read_linear_weight(linear: nn.Module, prefix: str) -> Tensor:
    """Read a LoRA factor by a traversal of its own, because FSDP may have wrapped it separately."""
    return dict(_WeightReader().iter_weights(linear, prefix, {}))[f"{prefix}weight"]
