"""DFlash and DSpark checkpoints with random weights, in each published format."""

from dataclasses import dataclass, field

import torch

from tests.utils.draft_models import get_layer_shapes, make_random_tensors, write_checkpoint_files
from tests.utils.models import CONFIG, HIDDEN_SIZE, LM_HEAD

# Not a multiple of the shard alignment, so the target's logits are padded at `tp_size=2`.
TARGET_VOCAB_SIZE = 122
TARGET_LAYER_COUNT = 3
DRAFT_EMBEDDING = "embed_tokens.weight"
MASK_TOKEN_ID = 120
MARKOV_RANK = 16
HEAD_SIZE = 32
SLIDING_WINDOW = 5
LAYER_CONFIG = CONFIG | {
    "model_type": "qwen3",
    "vocab_size": TARGET_VOCAB_SIZE,
    "head_dim": HEAD_SIZE,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000.0,
}
WINDOW_CONFIG = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": SLIDING_WINDOW,
    "use_sliding_window": True,
}


@dataclass(frozen=True, kw_only=True)
class DFlashFormat:
    """A config.json. The other fields state what it means, for the reference model."""

    config: dict
    aux_layer_ids: tuple
    block_size: int
    sample_from_anchor: bool = False
    has_markov_head: bool = False
    own_tensor_names: tuple = ()
    vocab_ids: torch.Tensor = field(default_factory=lambda: torch.arange(TARGET_VOCAB_SIZE))
    # These describe the first layer. The second has bidirectional full attention.
    window_origin: str | None = None  # "query" or "anchor"
    is_causal: bool = False

    def make_tensors(self):
        draft_vocab_size = len(self.vocab_ids)
        shapes = {
            "fc.weight": (HIDDEN_SIZE, len(self.aux_layer_ids) * HIDDEN_SIZE),
            "hidden_norm.weight": (HIDDEN_SIZE,),
            "norm.weight": (HIDDEN_SIZE,),
        }
        for prefix in ("layers.0.", "layers.1."):
            shapes |= get_layer_shapes(prefix, HIDDEN_SIZE)
            shapes[f"{prefix}input_layernorm.weight"] = (HIDDEN_SIZE,)
            shapes[f"{prefix}self_attn.q_norm.weight"] = (HEAD_SIZE,)
            shapes[f"{prefix}self_attn.k_norm.weight"] = (HEAD_SIZE,)
        if self.has_markov_head:
            shapes["markov_head.markov_w1.weight"] = (TARGET_VOCAB_SIZE, MARKOV_RANK)
            shapes["markov_head.markov_w2.weight"] = (draft_vocab_size, MARKOV_RANK)
            shapes["confidence_head.proj.weight"] = (1, HIDDEN_SIZE + MARKOV_RANK)
            shapes["confidence_head.proj.bias"] = (1,)
        if DRAFT_EMBEDDING in self.own_tensor_names:
            shapes[DRAFT_EMBEDDING] = (TARGET_VOCAB_SIZE, HIDDEN_SIZE)
        if LM_HEAD in self.own_tensor_names:
            shapes[LM_HEAD] = (draft_vocab_size, HIDDEN_SIZE)
        tensors = make_random_tensors(shapes)
        if draft_vocab_size < TARGET_VOCAB_SIZE:
            tensors["d2t"] = self.vocab_ids - torch.arange(draft_vocab_size)
            tensors["t2d"] = torch.isin(torch.arange(TARGET_VOCAB_SIZE), self.vocab_ids)
        return tensors

    def write_files(self, directory, config_overrides=None, tensor_overrides=None):
        """Return the engine options that load the checkpoint."""
        config = self.config | (config_overrides or {})
        tensors = self.make_tensors() | (tensor_overrides or {})
        return {
            "speculative_algorithm": "DSPARK" if self.has_markov_head else "DFLASH",
            "speculative_draft_model_path": write_checkpoint_files(directory, config, tensors),
        }


DFLASH_FORMATS = {
    "z-lab": DFlashFormat(
        config=LAYER_CONFIG
        | WINDOW_CONFIG
        | {
            "architectures": ["DFlashDraftModel"],
            "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
            "block_size": 16,
            "dflash_config": {"mask_token_id": MASK_TOKEN_ID, "target_layer_ids": [0, 1]},
            "num_target_layers": TARGET_LAYER_COUNT,
        },
        aux_layer_ids=(1, 2),
        block_size=16,
        window_origin="query",
        is_causal=True,
    ),
    "deepspec": DFlashFormat(
        config=LAYER_CONFIG
        | {
            "architectures": ["Qwen3DSparkModel"],
            "block_size": 7,
            "mask_token_id": MASK_TOKEN_ID,
            "target_layer_ids": [0, 2],
            "markov_rank": MARKOV_RANK,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
        },
        aux_layer_ids=(1, 3),
        block_size=7,
        sample_from_anchor=True,
        has_markov_head=True,
        own_tensor_names=(DRAFT_EMBEDDING, LM_HEAD),
    ),
    "speculators-dflash": DFlashFormat(
        config={
            "speculators_model_type": "dflash",
            "transformer_layer_config": LAYER_CONFIG | WINDOW_CONFIG | {"model_type": "llama"},
            "aux_hidden_state_layer_ids": [0, 1, 2],
            "block_size": 4,
            "draft_vocab_size": TARGET_VOCAB_SIZE // 2,
            "mask_token_id": MASK_TOKEN_ID,
        },
        aux_layer_ids=(0, 1, 2),
        block_size=4,
        own_tensor_names=(LM_HEAD,),
        vocab_ids=torch.arange(1, TARGET_VOCAB_SIZE, 2),
        window_origin="anchor",
        is_causal=True,
    ),
    "speculators-dspark": DFlashFormat(
        config={
            "speculators_model_type": "dspark",
            "transformer_layer_config": LAYER_CONFIG | WINDOW_CONFIG,
            "aux_hidden_state_layer_ids": [1, 2],
            "block_size": 8,
            "draft_vocab_size": TARGET_VOCAB_SIZE,
            "mask_token_id": MASK_TOKEN_ID,
            "markov_rank": MARKOV_RANK,
            "sample_from_anchor": False,
            "sliding_window_non_causal": True,
        },
        aux_layer_ids=(1, 2),
        block_size=8,
        has_markov_head=True,
        window_origin="anchor",
    ),
}
