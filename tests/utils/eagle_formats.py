"""Small random checkpoints in each published EAGLE format, for a target model with 8 layers."""

from typing import NamedTuple

import torch

from tests.utils.draft_models import (
    AUX_LAYER_IDS_KEY,
    DRAFT_CONFIG,
    get_eagle3_shapes,
    get_layer_shapes,
    make_random_tensors,
    write_checkpoint_files,
)
from tests.utils.models import HIDDEN_SIZE, LM_HEAD, VOCAB_SIZE

TARGET_LAYER_COUNT = 8
DEFAULT_AUX_LAYER_IDS = (2, 4, 5)  # for a config that lists none
HEAD_SIZE = 32
DRAFT_VOCAB_SIZE = 48
DRAFT_VOCAB_IDS = torch.arange(DRAFT_VOCAB_SIZE) * 2 + 5
DRAFT_EMBEDDING = "embed_tokens.weight"
SLIDING_LAYER_CONFIG = {"layer_types": ["sliding_attention"], "sliding_window": 6}
ORIGINAL_EAGLE3_CONFIG = DRAFT_CONFIG | {"architectures": ["LlamaForCausalLMEagle3"]}


class CheckpointContents(NamedTuple):
    config: dict
    tensors: dict
    aux_layer_ids: tuple = ()  # the target layers whose inputs the model is expected to read

    def write_files(self, directory):
        return write_checkpoint_files(directory, self.config, self.tensors)

    def add_random_tensors(self, shapes):
        return self._replace(tensors=self.tensors | make_random_tensors(shapes))

    def drop_tensor(self, name):
        return self._replace(tensors={key: t for key, t in self.tensors.items() if key != name})


def make_eagle1_checkpoint(has_fc_bias, **config):
    shapes = get_layer_shapes("layers.0.", HIDDEN_SIZE)
    shapes["fc.weight"] = (HIDDEN_SIZE, 2 * HIDDEN_SIZE)
    if has_fc_bias:
        shapes["fc.bias"] = (HIDDEN_SIZE,)
    if config.get("qkv_bias"):
        shapes["layers.0.self_attn.q_proj.bias"] = (HIDDEN_SIZE,)
        shapes["layers.0.self_attn.k_proj.bias"] = (HIDDEN_SIZE // 2,)
        shapes["layers.0.self_attn.v_proj.bias"] = (HIDDEN_SIZE // 2,)
    return CheckpointContents(
        config=DRAFT_CONFIG | {"architectures": ["LlamaForCausalLM"]} | config,
        tensors=make_random_tensors(shapes),
    )


def make_eagle3_checkpoint(aux_layer_ids, config, prefix="midlayer.", has_reduced_vocab=True):
    draft_vocab_size = DRAFT_VOCAB_SIZE if has_reduced_vocab else VOCAB_SIZE
    aux_layer_count = len(aux_layer_ids)
    shapes = get_eagle3_shapes(prefix, draft_vocab_size, aux_layer_count)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (HIDDEN_SIZE,) for index in range(aux_layer_count)}
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (aux_layer_count * HIDDEN_SIZE,)
    if config.get("transformer_layer_config", {}).get("model_type") == "qwen3":
        shapes |= {f"{prefix}self_attn.{name}_norm.weight": (HEAD_SIZE,) for name in "qk"}
    tensors = make_random_tensors(shapes)
    if has_reduced_vocab:
        tensors["d2t"] = DRAFT_VOCAB_IDS - torch.arange(DRAFT_VOCAB_SIZE)
        tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), DRAFT_VOCAB_IDS)
    return CheckpointContents(
        config=config | {"draft_vocab_size": draft_vocab_size},
        tensors=tensors,
        aux_layer_ids=aux_layer_ids,
    )


def make_specforge_checkpoint(output_layer_ids, **norm_flags):
    config = ORIGINAL_EAGLE3_CONFIG | {"eagle_config": {AUX_LAYER_IDS_KEY: output_layer_ids}}
    input_layer_ids = [layer_id + 1 for layer_id in output_layer_ids]
    return make_eagle3_checkpoint(input_layer_ids, config | norm_flags)


def make_speculators_checkpoint(aux_layer_ids, layer_overrides=None, **norm_flags):
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        AUX_LAYER_IDS_KEY: aux_layer_ids,
        "transformer_layer_config": DRAFT_CONFIG | (layer_overrides or {}),
    }
    return make_eagle3_checkpoint(
        aux_layer_ids or DEFAULT_AUX_LAYER_IDS, config | norm_flags, prefix="layers.0."
    )


def make_two_layer_checkpoint(input_norm_name, layer_overrides=None):
    layer_config = {"num_hidden_layers": 2} | (layer_overrides or {})
    shapes = get_layer_shapes("layers.1.", HIDDEN_SIZE)
    shapes[f"layers.1.{input_norm_name}.weight"] = (HIDDEN_SIZE,)
    return make_speculators_checkpoint([1, 3, 6], layer_config).add_random_tensors(shapes)


EAGLE1_CHECKPOINTS = {
    "eagle1": make_eagle1_checkpoint(has_fc_bias=True),
    "eagle1-qkv-bias": make_eagle1_checkpoint(has_fc_bias=False, qkv_bias=True),
}
EAGLE3_CHECKPOINTS = {
    "original": make_eagle3_checkpoint(DEFAULT_AUX_LAYER_IDS, ORIGINAL_EAGLE3_CONFIG),
    "full-vocabulary": make_eagle3_checkpoint(
        DEFAULT_AUX_LAYER_IDS, ORIGINAL_EAGLE3_CONFIG, has_reduced_vocab=False
    ),
    "specforge": make_specforge_checkpoint([0, 3, 6]),
    "specforge-five-layers-fc-norm": make_specforge_checkpoint([0, 1, 3, 5, 7], fc_norm=True),
    "speculators": make_speculators_checkpoint(None, norm_before_residual=True),
    "speculators-norm-before-fc": make_speculators_checkpoint([1, 3, 6], norm_before_fc=True),
    "speculators-3.1": make_speculators_checkpoint([1, 3, 6], fc_norm=True, norm_output=True),
    "speculators-qwen3": make_speculators_checkpoint(
        [2, 3, 7], {"model_type": "qwen3", "head_dim": HEAD_SIZE}
    ),
    "speculators-sliding-window": make_speculators_checkpoint(
        [2, 3, 7], {"model_type": "mistral", "sliding_window": 6}
    ),
    "llama-sliding-window": make_speculators_checkpoint([2, 3, 7], SLIDING_LAYER_CONFIG),
    "fc-bias": make_specforge_checkpoint([0, 3, 6]).add_random_tensors({"fc.bias": (HIDDEN_SIZE,)}),
    "own-embedding": make_speculators_checkpoint([1, 3, 6]).add_random_tensors(
        {DRAFT_EMBEDDING: (VOCAB_SIZE, HIDDEN_SIZE)}
    ),
    "two-layers": make_two_layer_checkpoint(
        "input_layernorm",
        {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 6},
    ),
    "two-layers-sglang": make_two_layer_checkpoint("hidden_norm"),
    "no-lm-head": make_specforge_checkpoint([0, 3, 6]).drop_tensor(LM_HEAD),
    "vllm-layer-ids-no-lm-head": make_eagle3_checkpoint(
        [1, 3, 6],
        ORIGINAL_EAGLE3_CONFIG | {"eagle_config": {"layer_ids": [1, 3, 6]}},
        has_reduced_vocab=False,
    ).drop_tensor(LM_HEAD),
}
ALL_CHECKPOINTS = EAGLE1_CHECKPOINTS | EAGLE3_CHECKPOINTS
