"""Parses a LoRA adapter from PEFT's state dict and config, without importing PEFT."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rollout.weight_sync.lora import LoraDelta, check_tied_deltas

# Name segments that torch.compile, DDP, activation checkpointing and FSDP insert.
TORCH_WRAPPER_SEGMENTS = frozenset(
    {"_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)
PEFT_PREFIX = "base_model.model."
BASE_LAYER_SUFFIX = ".base_layer"
BASE_WEIGHT_SUFFIX = ".base_layer.weight"
FACTOR_NAME_PATTERN = re.compile(
    r"(?P<layer>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])"
    r"(?:\.[^.]+)??"  # The adapter's name, which `get_peft_model_state_dict` removes.
    r"(?:\.weight)?"
)
UNSUPPORTED_SETTINGS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "modules_to_save",
    "trainable_token_indices",
)
# The first value of each setting is its default.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Other initializations, such as PiSSA, modify the trainer's base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}
# Earlier versions store the factors of packed experts transposed.
MIN_PACKED_EXPERTS_PEFT_VERSION = (0, 19, 1)

GetWeightShape = Callable[[str], Sequence[int]]


@dataclass
class _LoraLayer:
    """The tensors of one of PEFT's layers."""

    # PEFT adapts each targeted parameter of a module by one more layer around the module, so the
    # name of an inner layer is the module's name followed by `.base_layer` suffixes.
    name: str
    is_embedding: bool = False
    factors: dict[str, Tensor] = field(default_factory=dict)
    base_weight: Tensor | None = None

    @property
    def module_name(self) -> str:
        return self.name.replace(BASE_LAYER_SUFFIX, "")


def parse_adapter(
    named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor],
    peft_config: Mapping[str, Any],
    get_weight_shape: GetWeightShape,
    tied_names: Mapping[str, str],
) -> list[LoraDelta]:
    """Validate one whole adapter, and return one delta for each weight that it changes.

    Args:
        named_tensors: The result of `get_peft_model_state_dict`, or the LoRA parameters.
        peft_config: The result of `LoraConfig.to_dict`.
        get_weight_shape: Returns the shape of one of the model's weights or packed experts, and
            raises `ValueError` for an unknown name. Needed for `target_parameters`, because the
            state dict does not name the parameter that a pair of factors belongs to.
        tied_names: Maps the name of each tied weight to the name under which it is stored. Both
            must have the same factors, and the result has one delta under the stored name.
    """
    _check_config(peft_config)
    deltas: dict[str, LoraDelta] = {}
    for layer in _group_by_layer(named_tensors):
        delta = _parse_layer(layer, peft_config, get_weight_shape)
        if delta.name in deltas:
            raise ValueError(f"{delta.name} has two pairs of factors: send one adapter at a time")
        deltas[delta.name] = delta
    for alias, stored_name in tied_names.items():
        alias_deltas = [deltas.pop(alias)] if alias in deltas else []
        stored_deltas = [deltas[stored_name]] if stored_name in deltas else []
        check_tied_deltas(alias, alias_deltas, stored_name, stored_deltas)
    return list(deltas.values())


def _check_config(peft_config: Mapping[str, Any]) -> None:
    if not isinstance(peft_config, Mapping):
        raise ValueError(f"peft_config must be a dict, not {type(peft_config).__name__}")
    unsupported_keys = [key for key in UNSUPPORTED_SETTINGS if peft_config.get(key)]
    for key, values in SUPPORTED_VALUES.items():
        if peft_config.get(key, values[0]) not in values:
            unsupported_keys.append(key)
    if unsupported_keys:
        key = unsupported_keys[0]
        raise ValueError(
            f"peft_config: {key}={peft_config[key]!r} is not supported in an adapter-only update"
        )


def _group_by_layer(
    named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor],
) -> list[_LoraLayer]:
    layers: dict[str, _LoraLayer] = {}
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    for name, tensor in pairs:
        segments = [segment for segment in name.split(".") if segment not in TORCH_WRAPPER_SEGMENTS]
        plain_name = ".".join(segments).removeprefix(PEFT_PREFIX)
        match = FACTOR_NAME_PATTERN.fullmatch(plain_name)
        if match is None and not plain_name.endswith(BASE_WEIGHT_SUFFIX):
            raise ValueError(f"{name} is not a LoRA factor: send the merged model instead")
        if tensor.ndim != 2 or not tensor.is_floating_point():
            raise ValueError(
                f"{name} must be a floating-point matrix, not {tensor.dtype} {tuple(tensor.shape)}"
            )
        layer_name = match["layer"] if match else plain_name.removesuffix(BASE_WEIGHT_SUFFIX)
        layer = layers.setdefault(layer_name, _LoraLayer(name=layer_name))
        if match is None:
            layer.base_weight = tensor
        elif match["factor"] in layer.factors:
            raise ValueError(f"{name} repeats a factor: send one adapter at a time")
        else:
            layer.factors[match["factor"]] = tensor
            layer.is_embedding = match["embedding"] is not None
    if not layers:
        raise ValueError("the adapter has no tensors")
    return list(layers.values())


def _parse_layer(
    layer: _LoraLayer, peft_config: Mapping[str, Any], get_weight_shape: GetWeightShape
) -> LoraDelta:
    for factor in ("A", "B"):
        if factor not in layer.factors:
            raise ValueError(f"{layer.name} has no lora_{factor}")
    lora_a = layer.factors["A"]
    lora_b = layer.factors["B"]

    # PEFT matches its patterns against a targeted parameter's name, or else the module's name.
    target_name = layer.module_name
    weight_name = f"{target_name}.weight"
    expert_count = None
    parameter_shapes = _find_target_parameters(layer.module_name, peft_config, get_weight_shape)
    if parameter_shapes:
        target_name = weight_name = _select_parameter(layer, parameter_shapes)
        shape = parameter_shapes[weight_name]
        if len(shape) == 3:
            _check_packed_layout(weight_name, shape, peft_config)
            expert_count = shape[0]

    rank = _get_setting(peft_config, "r", "rank_pattern", target_name)
    alpha = _get_setting(peft_config, "lora_alpha", "alpha_pattern", target_name)
    if not 0 < rank * (expert_count or 1) == lora_a.shape[0] == lora_b.shape[1]:
        raise ValueError(
            f"{target_name} has factors of shapes {tuple(lora_a.shape)} and "
            f"{tuple(lora_b.shape)}, but peft_config gives r={rank}"
        )
    scale = alpha / (math.sqrt(rank) if peft_config.get("use_rslora") else rank)
    delta = LoraDelta(
        name=weight_name, lora_a=lora_a, lora_b=lora_b, scale=scale, base_weight=layer.base_weight
    )
    if expert_count is not None:
        delta = delta.unpack_experts(expert_count)
    elif layer.is_embedding or peft_config.get("fan_in_fan_out"):
        delta = delta.transpose()
    if delta.base_weight is not None and delta.base_weight.shape != delta.shape:
        raise ValueError(
            f"{layer.name}{BASE_WEIGHT_SUFFIX} has shape {tuple(delta.base_weight.shape)}, "
            f"but its factors are for a weight of shape {delta.shape}"
        )
    return delta


def _find_target_parameters(
    module_name: str, peft_config: Mapping[str, Any], get_weight_shape: GetWeightShape
) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the module's parameters that `target_parameters` selects, by name."""
    shapes = {}
    for target in peft_config.get("target_parameters") or ():
        parameter_name = f"{module_name}.{target.rpartition('.')[2]}"
        if not f".{parameter_name}".endswith(f".{target}"):
            continue
        try:
            shapes[parameter_name] = tuple(get_weight_shape(parameter_name))
        except ValueError:
            continue  # The module has no such parameter.
    return shapes


def _select_parameter(layer: _LoraLayer, parameter_shapes: dict[str, tuple[int, ...]]) -> str:
    """Return the name of the parameter whose matrices have the shape of the factors' matmul."""
    matrix_shape = (layer.factors["B"].shape[0], layer.factors["A"].shape[1])
    names = [name for name, shape in parameter_shapes.items() if shape[-2:] == matrix_shape]
    if len(names) != 1:
        raise ValueError(
            f"{layer.name} has factors for a matrix of shape {matrix_shape}, which must match "
            f"exactly one of its target_parameters: {parameter_shapes}"
        )
    return names[0]


def _check_packed_layout(name: str, shape: tuple[int, ...], peft_config: Mapping[str, Any]) -> None:
    """Reject transposed factors of square matrices, which their shapes do not reveal."""
    version_text = str(peft_config.get("peft_version") or "")
    version = tuple(int(number) for number in re.findall(r"\d+", version_text)[:3])
    if shape[1] == shape[2] and version and version < MIN_PACKED_EXPERTS_PEFT_VERSION:
        min_version_text = ".".join(map(str, MIN_PACKED_EXPERTS_PEFT_VERSION))
        raise ValueError(
            f"an adapter of {name} needs PEFT {min_version_text} or later, "
            f"but peft_config has peft_version={version_text!r}"
        )


def _get_setting(
    peft_config: Mapping[str, Any], key: str, patterns_key: str, target_name: str
) -> float:
    """As in PEFT, the first pattern that matches the end of `target_name` overrides `key`."""
    value = peft_config.get(key)
    for pattern, pattern_value in (peft_config.get(patterns_key) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", target_name):
            value = pattern_value
            break
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"peft_config: {key} must be a number, not {value!r}")
    return value
