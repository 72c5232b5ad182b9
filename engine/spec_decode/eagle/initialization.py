"""The config and initial weights of the EAGLE-3 model that the engine trains from scratch."""

import math

import torch
from torch import Tensor

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.spec_decode.eagle.eagle3 import (
    AUX_LAYER_IDS_KEY,
    COPIES_LM_HEAD_KEY,
    Eagle3Config,
    parse_eagle3_config,
)
from rollout.engine.spec_decode.eagle.model import LAYER_NAME
from rollout.engine.spec_decode.weight_schema import D2T_NAME

MAX_HEAD_SIZE_FOR_LATENT_TARGET = 128
SELF_ATTENTION_LOGIT = 12.0
# With a window, drafting costs the same at any context length, and short spans suffice to train.
SLIDING_WINDOW = 512


def build_default_config(target_spec: ModelSpec, vocab_limit: int) -> Eagle3Config:
    """Return a config that reads the inputs of an early, the middle and the last target layer."""
    last_layer_id = target_spec.layer_count - 1
    head_size = target_spec.head_size
    if target_spec.latent is not None:  # the target's head is a whole latent
        head_size = min(target_spec.latent.value_size, MAX_HEAD_SIZE_FOR_LATENT_TARGET)
    # transformers' Llama config needs a head count that divides the hidden size.
    head_count = max(
        count
        for count in range(1, target_spec.head_count + 1)
        if target_spec.hidden_size % count == 0
    )
    saved_config = {
        "model_type": "llama",
        "vocab_size": target_spec.vocab_size,
        "draft_vocab_size": min(vocab_limit, 8192 if vocab_limit < 100_000 else 16384),
        "hidden_size": target_spec.hidden_size,
        "intermediate_size": min(target_spec.intermediate_size, 3 * target_spec.hidden_size),
        "num_attention_heads": head_count,
        "num_key_value_heads": math.gcd(head_count, target_spec.kv_head_count),
        "head_dim": head_size,
        "max_position_embeddings": target_spec.max_context_length,
        "rms_norm_eps": target_spec.rms_norm_eps,
        "rope_theta": 1e6,
        "layer_types": ["sliding_attention"],
        "sliding_window": SLIDING_WINDOW,
        "fc_norm": True,
        COPIES_LM_HEAD_KEY: True,
        AUX_LAYER_IDS_KEY: [min(2, last_layer_id), target_spec.layer_count // 2, last_layer_id],
    }
    return parse_eagle3_config(saved_config, target_spec)


def initialize_tensors(config: Eagle3Config, seed: int) -> dict[str, Tensor]:
    """Return untrained host tensors, without using the global random state."""
    spec = config.spec
    generator = torch.Generator().manual_seed(seed % 2**63)
    tensors = {}
    for name, shape in config.get_weight_shapes().items():
        if name == D2T_NAME:
            tensors[name] = torch.zeros(shape, dtype=torch.int64, device="cpu")
            continue
        tensors[name] = torch.ones(shape, dtype=torch.float32, device="cpu")
        if len(shape) == 2:
            tensors[name].normal_(0, 0.02, generator=generator)
    tensors["fc.weight"].normal_(0, 0.2 * config.aux_hidden_size**-0.5, generator=generator)
    tensors[f"{LAYER_NAME}.mlp.down_proj.weight"].zero_()

    # A token's embedding reaches the residual stream only through attention to itself. So the
    # first query head of each GQA group starts as a multiple of the group's key projection.
    key_weight = tensors[f"{LAYER_NAME}.self_attn.k_proj.weight"]
    key_weight.normal_(0, config.qkv_input_size**-0.5, generator=generator)
    key_heads = key_weight.view(spec.kv_head_count, spec.head_size, -1)
    query_weight = tensors[f"{LAYER_NAME}.self_attn.q_proj.weight"]
    query_heads = query_weight.view(spec.kv_head_count, -1, *key_heads.shape[1:])
    query_heads[:, 0] = key_heads * SELF_ATTENTION_LOGIT / spec.head_size**0.5
    return tensors
