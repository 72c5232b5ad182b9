"""What EAGLE-1/2 and EAGLE-3 draft models have in common: decoder layers after `fc`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.decoder_layer import DecoderLayer
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.region import Allocate, make_meta_arena
from rollout.engine.models.common import SUPPORTED_LAYER_TYPES
from rollout.engine.models.registry import build_model_spec, parse_hf_config
from rollout.engine.spec_decode.eagle.sharding import DraftLMHead
from rollout.engine.spec_decode.training.attention import UNROLLED_TOKEN_RATIO
from rollout.engine.spec_decode.training.network import DraftNetwork, TrainingSpec
from rollout.kernels.layer_options import DEFAULT_DRAFT_INPUT_OPTIONS, DraftInputOptions

# Tensors have the names of SpecForge's checkpoints.
LAYER_NAME = "midlayer"  # the first layer
LATER_LAYER_PREFIX = "layers."
MAX_LAYER_COUNT = 8
# The families whose layers a draft model can have. Any other `model_type` is read as llama.
LAYER_MODEL_TYPES = (
    "llama",
    "mistral",
    "ministral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)


@dataclass(frozen=True, kw_only=True)
class EagleConfig(ABC):
    """Two configs are equal if their models compute the same function of the same weights."""

    spec: ModelSpec  # `vocab_size` is the row count of the draft model's own LM head
    target_vocab_size: int
    # Whether the LM head is a copy of the target's rows, which is refreshed after weight updates.
    copies_target_lm_head: bool = False
    has_own_embedding: bool = False  # otherwise the model uses the target's
    has_fc_bias: bool = False

    @property
    @abstractmethod
    def qkv_input_size(self) -> int: ...

    @abstractmethod
    def allocate_model(
        self, dtype: torch.dtype, max_token_count: int, allocate: Allocate
    ) -> "EagleModel":
        """Allocate uninitialized weights, and buffers for batches of up to `max_token_count`."""

    def get_weight_shapes(self) -> dict[str, torch.Size]:
        model = self.allocate_model(torch.float32, 0, make_meta_arena())
        return {name: tensor.shape for name, tensor in model.tensors.items()}

    def build_training_spec(self) -> TrainingSpec | None:
        """Return None if the architecture cannot be trained."""
        return None

    def _build_training_spec(
        self, trainable_prefixes: tuple[str, ...], aux_hidden_size: int
    ) -> TrainingSpec:
        return TrainingSpec(
            draft_spec=self.spec,
            target_vocab_size=self.target_vocab_size,
            aux_hidden_size=aux_hidden_size,
            trainable_shapes={
                name: shape
                for name, shape in self.get_weight_shapes().items()
                if name.startswith(trainable_prefixes)
            },
            forward_token_ratio=UNROLLED_TOKEN_RATIO,
            copies_target_lm_head=self.copies_target_lm_head,
        )


class EagleModel(ABC):
    """The device weights of a draft model, and the operations that differ between versions."""

    tensors: dict[str, Tensor]  # by checkpoint name
    layers: list[DecoderLayer]  # only the first has an input size of `qkv_input_size`
    # [2, hidden_size]: the RMSNorm weights of the token embedding and of the hidden state.
    input_norm_weights: Tensor | None
    input_options: DraftInputOptions = DEFAULT_DRAFT_INPUT_OPTIONS

    def create_network(self, context: LayerContext) -> DraftNetwork | None:
        """Return None if the config has no `TrainingSpec`."""
        return None

    @abstractmethod
    def get_aux_hidden_states(self, final_hidden_states: Tensor) -> Tensor:
        """Return the buffer of the target's hidden states that `combine_hidden_states` reads."""

    @abstractmethod
    def needs_final_hidden_states(self, target_layer_count: int) -> bool:
        """Return whether the model reads anything that the target's last layer computes."""

    @abstractmethod
    def capture_aux_hidden_state(
        self, layer_index: int, residual: Tensor, context: LayerContext
    ) -> None:
        """Store the input of a target layer, if the model reads it."""

    @abstractmethod
    def combine_hidden_states(
        self, final_hidden_states: Tensor, out: Tensor, context: LayerContext
    ) -> None:
        """Reduce the target's hidden states to one input hidden state per token."""

    @abstractmethod
    def prepare_qkv_input(
        self, inputs: Tensor, activations: Activations, context: LayerContext
    ) -> Tensor:
        """Return the first QKV input, and leave the start of the residual stream in `activations`.

        On entry, `inputs` is [embedding, hidden state] after `input_norm_weights` and
        `input_options`, and `activations.residual` is the unnormalized hidden state.
        """

    @abstractmethod
    def compute_logits(
        self,
        layer_output: LinearOutput,
        activations: Activations,
        lm_head: DraftLMHead,
        out: Tensor,
        context: LayerContext,
    ) -> None:
        """Write draft logits to `out`, and the next depth's input to `activations.residual`."""


class FinalStateModel(EagleModel):
    """A model that reads only the target's final hidden state."""

    def get_aux_hidden_states(self, final_hidden_states: Tensor) -> Tensor:
        return final_hidden_states

    def needs_final_hidden_states(self, target_layer_count: int) -> bool:
        return True

    def capture_aux_hidden_state(
        self, layer_index: int, residual: Tensor, context: LayerContext
    ) -> None:
        pass

    def combine_hidden_states(
        self, final_hidden_states: Tensor, out: Tensor, context: LayerContext
    ) -> None:
        out.copy_(final_hidden_states)


def get_layer_name(layer_index: int) -> str:
    return LAYER_NAME if layer_index == 0 else f"{LATER_LAYER_PREFIX}{layer_index}"


def get_layer_config(saved_config: dict[str, Any]) -> dict[str, Any]:
    """Return the Hugging Face config of the decoder layer. The speculators format nests it."""
    layer_config = dict(saved_config.get("transformer_layer_config") or saved_config)
    layer_config.pop("architectures", None)
    if layer_config.get("model_type") not in LAYER_MODEL_TYPES:
        layer_config["model_type"] = "llama"
    layer_count = layer_config.setdefault("num_hidden_layers", 1)
    if layer_count not in range(1, MAX_LAYER_COUNT + 1):
        raise ValueError(f"num_hidden_layers is {layer_count!r}, expected 1 to {MAX_LAYER_COUNT}")
    # A config that was derived from the target's may have an entry for each target layer.
    layer_types = layer_config.pop("layer_types", None)
    if layer_types:
        layer_config["layer_types"] = layer_types[:layer_count]
    return layer_config


def build_layer_spec(saved_config: dict[str, Any], target_spec: ModelSpec) -> ModelSpec:
    """Return the draft layer's spec, or raise `ValueError` if it does not match the target.

    The draft model reads the target's hidden states and token ids, so it needs the same hidden size
    and vocabulary.
    """
    layer_config = get_layer_config(saved_config)
    layer_types = layer_config.pop("layer_types", None)
    spec = build_model_spec(parse_hf_config(layer_config, {}))
    target_hidden_size = saved_config.get("target_hidden_size") or target_spec.hidden_size
    for field, actual, expected in (
        ("hidden_size", spec.hidden_size, target_spec.hidden_size),
        ("target_hidden_size", target_hidden_size, target_spec.hidden_size),
        ("vocab_size", spec.vocab_size, target_spec.vocab_size),
    ):
        if actual != expected:
            raise ValueError(f"{field} is {actual}, expected {expected}")
    if spec.moe is not None:
        raise ValueError("a draft layer with experts is not supported")
    if layer_types is None:
        return spec
    return _apply_layer_types(spec, layer_types, layer_config.get("sliding_window") or 0)


def _apply_layer_types(spec: ModelSpec, layer_types: list[str], sliding_window: int) -> ModelSpec:
    """In a draft model, `layer_types` selects the windowed layers even if `model_type` is llama."""
    if len(layer_types) != spec.layer_count or any(
        layer_type not in SUPPORTED_LAYER_TYPES for layer_type in layer_types
    ):
        raise ValueError(
            f"layer_types is {layer_types!r}, expected one of {SUPPORTED_LAYER_TYPES} for each of "
            f"{spec.layer_count} layers"
        )
    if not isinstance(sliding_window, int) or sliding_window < 0:
        raise ValueError(f"sliding_window is {sliding_window!r}, expected a positive integer")
    layers = []
    for layer, layer_type in zip(spec.layers, layer_types, strict=True):
        window = sliding_window if layer_type == "sliding_attention" else 0
        layers.append(replace(layer, attention=replace(layer.attention, sliding_window=window)))
    return replace(spec, layers=tuple(layers))
