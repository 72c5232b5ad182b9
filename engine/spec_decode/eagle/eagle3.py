"""EAGLE-3, in the original, SpecForge and speculators checkpoint formats.

The model reads the inputs of several target layers (the auxiliary hidden states) and has its own
LM head, usually over a reduced vocabulary. If a checkpoint omits the LM head, it is a copy of the
target's rows.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rollout.engine.layers.context import Activations, LayerContext, LinearOutput
from rollout.engine.layers.decoder_layer import DecoderLayer
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.norm import RMSNorm
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.memory.region import Allocate
from rollout.engine.spec_decode.eagle.eagle3_network import Eagle3Network
from rollout.engine.spec_decode.eagle.model import (
    LATER_LAYER_PREFIX,
    LAYER_NAME,
    EagleConfig,
    EagleModel,
    build_layer_spec,
    get_layer_config,
    get_layer_name,
)
from rollout.engine.spec_decode.eagle.sharding import DraftLMHead
from rollout.engine.spec_decode.training.network import TrainingSpec
from rollout.engine.spec_decode.weight_schema import D2T_NAME, EMBEDDING_NAME

AUX_LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"
COPIES_LM_HEAD_KEY = "follows_target_head"
FC_BIAS_KEY = "bias"  # SGLang needs it to load `fc.bias`
NORM_FLAG_KEYS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
HIDDEN_NORM_NAME = f"{LAYER_NAME}.hidden_norm.weight"  # EAGLE-1 and EAGLE-2 do not have it
# The norms before `fc` are frozen: the engine applies them, and `fc` absorbs their scale.
TRAINABLE_PREFIXES = (f"{LAYER_NAME}.", LATER_LAYER_PREFIX, "fc.", "norm.")


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(EagleConfig):
    """The four norm flags have the names that config.json gives them."""

    # The target layers whose inputs are read. The layer count stands for the last layer's output.
    aux_layer_ids: tuple[int, ...]
    fc_norm: bool  # normalize each auxiliary hidden state
    norm_before_fc: bool  # normalize their concatenation
    norm_before_residual: bool  # start the residual stream from the normalized hidden state
    norm_output: bool  # pass the normalized output to the next draft depth
    saved_config: dict[str, Any] = field(compare=False)  # config.json, in SpecForge's format

    @property
    def aux_hidden_size(self) -> int:
        return len(self.aux_layer_ids) * self.spec.hidden_size

    @property
    def qkv_input_size(self) -> int:
        return 2 * self.spec.hidden_size

    def allocate_model(
        self, dtype: torch.dtype, max_token_count: int, allocate: Allocate
    ) -> "Eagle3Model":
        return Eagle3Model(self, dtype, max_token_count, allocate)

    def build_training_spec(self) -> TrainingSpec:
        return self._build_training_spec(TRAINABLE_PREFIXES, self.aux_hidden_size)


class Eagle3Model(EagleModel):
    """`fc` fuses the auxiliary hidden states, and attention reads [embedding, hidden state]."""

    def __init__(
        self, config: Eagle3Config, dtype: torch.dtype, max_token_count: int, allocate: Allocate
    ) -> None:
        self.config = config
        spec = config.spec
        hidden_size = spec.hidden_size
        eps = spec.rms_norm_eps
        table = WeightTable(dtype, allocate)
        table.allocate_replicated(LM_HEAD_WEIGHT_NAME, spec.vocab_size, hidden_size)
        self.layers = [
            DecoderLayer(
                table,
                get_layer_name(layer_index),
                spec,
                layer_spec,
                qkv_input_size=config.qkv_input_size if layer_index == 0 else None,
            )
            for layer_index, layer_spec in enumerate(spec.layers)
        ]
        self._final_norm = RMSNorm(table, "norm.weight", hidden_size, eps)
        self._fc_weight = table.allocate_replicated(
            "fc.weight", hidden_size, config.aux_hidden_size
        )
        self._fc_bias = None
        if config.has_fc_bias:
            self._fc_bias = table.allocate_replicated("fc.bias", hidden_size)
        if config.has_own_embedding:
            table.allocate_replicated(EMBEDDING_NAME, config.target_vocab_size, hidden_size)
        self._aux_norms: list[RMSNorm] = []
        if config.fc_norm:
            self._aux_norms = [
                RMSNorm(table, f"fc_norm.{index}.weight", hidden_size, eps)
                for index in range(len(config.aux_layer_ids))
            ]
        self._fc_input_norm = None
        if config.norm_before_fc:
            self._fc_input_norm = RMSNorm(table, "input_norm.weight", config.aux_hidden_size, eps)
        table.allocate_replicated(D2T_NAME, spec.vocab_size, dtype=torch.int64)

        # One kernel applies both input norms, so their weights are stacked outside the layer.
        self.input_norm_weights = allocate(dtype, 2, hidden_size)
        self.tensors = table.tensors | {
            f"{LAYER_NAME}.input_layernorm.weight": self.input_norm_weights[0],
            HIDDEN_NORM_NAME: self.input_norm_weights[1],
        }
        # Of the target's latest batch. After `combine_hidden_states`, this is the input of `fc`.
        self.aux_hidden_states = allocate(dtype, max_token_count, config.aux_hidden_size)

    def create_network(self, context: LayerContext) -> Eagle3Network:
        return Eagle3Network(
            self.config.spec,
            context.workspace.device,
            norm_before_residual=self.config.norm_before_residual,
            norm_output=self.config.norm_output,
        )

    def get_aux_hidden_states(self, final_hidden_states: Tensor) -> Tensor:
        return self.aux_hidden_states

    def needs_final_hidden_states(self, target_layer_count: int) -> bool:
        return target_layer_count in self.config.aux_layer_ids

    def capture_aux_hidden_state(
        self, layer_index: int, residual: Tensor, context: LayerContext
    ) -> None:
        token_count, hidden_size = residual.shape
        for index, aux_layer_id in enumerate(self.config.aux_layer_ids):
            if aux_layer_id != layer_index:
                continue
            out = self.aux_hidden_states[:token_count].split(hidden_size, dim=1)[index]
            if self.config.fc_norm:
                self._aux_norms[index].forward(None, residual, out, context)
            else:
                out.copy_(residual)

    def combine_hidden_states(
        self, final_hidden_states: Tensor, out: Tensor, context: LayerContext
    ) -> None:
        aux_hidden_states = self.aux_hidden_states[: len(out)]
        if self._fc_input_norm is not None:
            self._fc_input_norm.forward(None, aux_hidden_states, aux_hidden_states, context)
        torch.mm(aux_hidden_states, self._fc_weight.T, out=out)
        if self._fc_bias is not None:
            out += self._fc_bias

    def prepare_qkv_input(
        self, inputs: Tensor, activations: Activations, context: LayerContext
    ) -> Tensor:
        residual = activations.residual
        if self.config.norm_before_residual:
            residual.copy_(inputs[:, residual.shape[1] :])
        return inputs

    def compute_logits(
        self,
        layer_output: LinearOutput,
        activations: Activations,
        lm_head: DraftLMHead,
        out: Tensor,
        context: LayerContext,
    ) -> None:
        self._final_norm.forward(layer_output, activations.residual, activations.normed, context)
        lm_head.compute_logits(activations.normed, out)
        if self.config.norm_output:
            activations.residual.copy_(activations.normed)


def parse_eagle3_checkpoint(
    saved_config: dict[str, Any], tensors: dict[str, Tensor], target_spec: ModelSpec
) -> tuple[Eagle3Config, dict[str, Tensor]]:
    """Return the config, and the tensors with the `d2t` that a full vocabulary may omit."""
    # The tensors decide these two fields, since most formats do not record them.
    saved_config = {key: value for key, value in saved_config.items() if key != FC_BIAS_KEY}
    if "fc.bias" in tensors:
        saved_config[FC_BIAS_KEY] = True
    if LM_HEAD_WEIGHT_NAME not in tensors:
        saved_config[COPIES_LM_HEAD_KEY] = True
    config = parse_eagle3_config(saved_config, target_spec)
    config = replace(config, has_own_embedding=EMBEDDING_NAME in tensors)
    if config.spec.vocab_size == target_spec.vocab_size:
        identity_d2t = torch.zeros(target_spec.vocab_size, dtype=torch.int64, device="cpu")
        tensors = {D2T_NAME: identity_d2t} | tensors
    return config, _merge_later_input_norms(tensors, config.spec.layer_count)


def get_input_norm_aliases(layer_count: int) -> dict[str, str]:
    """Map SGLang's name for each later layer's input norm to that of vLLM and speculators."""
    layer_names = map(get_layer_name, range(1, layer_count))
    return {f"{name}.hidden_norm.weight": f"{name}.input_layernorm.weight" for name in layer_names}


def _merge_later_input_norms(tensors: dict[str, Tensor], layer_count: int) -> dict[str, Tensor]:
    """If a checkpoint has both names, the unused norm is a copy or has its initial value of 1."""
    tensors = dict(tensors)
    for alias, name in get_input_norm_aliases(layer_count).items():
        alias_weight = tensors.pop(alias, None)
        if alias_weight is None:
            continue
        if name not in tensors or (tensors[name] == 1).all():
            tensors[name] = alias_weight
        elif not ((alias_weight == 1).all() or alias_weight.equal(tensors[name])):
            raise ValueError(f"{alias} and {name} differ, but the layer has only one input norm")
    return tensors


def parse_eagle3_config(saved_config: dict[str, Any], target_spec: ModelSpec) -> Eagle3Config:
    """Parse the contents of config.json, in any of the three formats."""
    spec = build_layer_spec(saved_config, target_spec)
    aux_layer_ids = _parse_aux_layer_ids(saved_config, target_spec.layer_count)
    eagle_config = saved_config.get("eagle_config") or {}
    norm_flags = {key: bool(eagle_config.get(key, saved_config.get(key))) for key in NORM_FLAG_KEYS}
    other_flags = {key: bool(saved_config.get(key)) for key in (COPIES_LM_HEAD_KEY, FC_BIAS_KEY)}
    draft_vocab_size = saved_config.get("draft_vocab_size") or target_spec.vocab_size

    specforge_config = get_layer_config(saved_config)
    for key, is_set in (norm_flags | other_flags).items():
        if is_set or key in specforge_config:
            specforge_config[key] = is_set
    specforge_config |= {
        "vocab_size": target_spec.vocab_size,
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": draft_vocab_size,
        # vLLM selects layers by the top-level ids, and SGLang by those in `eagle_config`.
        AUX_LAYER_IDS_KEY: aux_layer_ids,
        "eagle_config": {
            AUX_LAYER_IDS_KEY: [layer_id - 1 for layer_id in aux_layer_ids],
            "use_aux_hidden_state": True,
        },
        "tie_word_embeddings": False,
    }
    return Eagle3Config(
        spec=replace(spec, vocab_size=draft_vocab_size, tie_word_embeddings=False),
        target_vocab_size=target_spec.vocab_size,
        copies_target_lm_head=other_flags[COPIES_LM_HEAD_KEY],
        has_fc_bias=other_flags[FC_BIAS_KEY],
        aux_layer_ids=tuple(aux_layer_ids),
        saved_config=specforge_config,
        **norm_flags,
    )


def _parse_aux_layer_ids(saved_config: dict[str, Any], target_layer_count: int) -> list[int]:
    # SpecForge lists the layers whose outputs are read, the other formats those whose inputs are.
    eagle_config = saved_config.get("eagle_config") or {}
    output_layer_ids = eagle_config.get(AUX_LAYER_IDS_KEY)
    if output_layer_ids:
        layer_ids = [layer_id + 1 for layer_id in output_layer_ids]
    else:
        default_layer_ids = [2, target_layer_count // 2, target_layer_count - 3]
        listed_layer_ids = saved_config.get(AUX_LAYER_IDS_KEY) or eagle_config.get("layer_ids")
        layer_ids = listed_layer_ids or default_layer_ids
    if not all(0 <= layer_id <= target_layer_count for layer_id in layer_ids):
        raise ValueError(
            f"{AUX_LAYER_IDS_KEY} selects the inputs of layers {layer_ids}, "
            f"but the target model has {target_layer_count} layers"
        )
    return layer_ids
