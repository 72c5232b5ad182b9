"""PEFT models with a nonzero LoRA adapter, for the tests that read weights from them."""

import peft
import torch

from tests.utils.models import make_tiny_model, make_tiny_moe_model

QUERY_LAYER = "model.layers.0.self_attn.q_proj"
LORA_VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*down_proj": 3}},
    "embedding": {"target_modules": ["embed_tokens", "lm_head"]},
}
# PEFT rewrites "all-linear" to the target_parameters of both expert weights and the router.
MOE_LORA_VARIANTS = {
    "all_linear": {"target_modules": "all-linear"},
    "gate_up_only": {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]},
    "down_only": {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
    "patterns": {
        "target_modules": [],
        "target_parameters": ["down_proj", "gate_up_proj"],
        "rank_pattern": {"experts.down_proj": 2},
        "alpha_pattern": {"gate_up_proj": 3},
        "use_rslora": True,
    },
}


def make_lora_config(**settings):
    defaults = {
        "r": 4,
        "lora_alpha": 12,
        "target_modules": ["q_proj", "down_proj"],
        "init_lora_weights": False,  # Both factors are random.
    }
    return peft.LoraConfig(**(defaults | settings))


def make_lora_policy(model=None, autocast_adapter_dtype=True, **settings):
    if model is None:
        model = make_tiny_model()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, make_lora_config(**settings), autocast_adapter_dtype=autocast_adapter_dtype
        )


def make_moe_lora_policy(**settings):
    return make_lora_policy(make_tiny_moe_model(), **settings)


def make_tied_lora_policy(**settings):
    return make_lora_policy(make_tiny_model(tie_word_embeddings=True), **settings)


def assert_weights_reproduce_logits(weights, policy, model=None):
    """Load `weights` into `model`, by default an untied tiny model, and compare with `policy`."""
    if model is None:
        model = make_tiny_model(seed=9)
    weights = dict(weights)
    assert weights.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(weights, strict=False)  # Not strict, since tied weights appear once.
    token_ids = torch.arange(20)[None]
    torch.testing.assert_close(model(token_ids).logits, policy(token_ids).logits, atol=2e-3, rtol=0)
