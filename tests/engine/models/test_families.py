"""The families that differ from Llama in their layers match transformers, on one rank and two."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Engine
from rollout.engine.models.registry import build_model_spec, parse_hf_config
from rollout.weight_sync import Sender
from tests.utils.assertions import assert_matches, compute_response_logprobs, get_samples
from tests.utils.models import (
    MOE_CONFIGS,
    SMALL_ENGINE_OPTIONS,
    edit_json,
    make_random_prompts,
    make_tiny_model,
    save_checkpoint,
)
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.rank_weights import make_model_spec

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [9] * 4}
ALTERNATING_WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
SIGMOID_MOE = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
FAMILY_CONFIGS = {
    "deepseek_v3": SIGMOID_MOE
    | LATENT_ATTENTION
    | {"q_lora_rank": None, "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    "gemma3_text": ALTERNATING_WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 100},
    "glm4": {"head_dim": 24},
    "glm4_moe": SIGMOID_MOE | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": SIGMOID_MOE | LATENT_ATTENTION | {"q_lora_rank": 48, "rope_interleave": False},
    "gpt_oss": ALTERNATING_WINDOW
    | {"head_dim": 16, "num_local_experts": 5, "intermediate_size": 48, "swiglu_limit": 1.5},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": GRANITE
    | {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "position_embedding_type": "rope",
        "tie_word_embeddings": True,
    },
    "mimo": {},
    "olmo2": {"num_key_value_heads": 1, "attention_bias": True},
    "olmo3": ALTERNATING_WINDOW | {"rope_scaling": YARN},
    "phi3": {
        "sliding_window": 6,
        "partial_rotary_factor": 0.25,
        "original_max_position_embeddings": 256,
        "rope_scaling": LONGROPE,
    },
    "qwen2_moe": MOE_CONFIGS["qwen3_moe"] | {"shared_expert_intermediate_size": 80},
}
# A tensor of each family's multi-token prediction layers, which the engine must ignore.
MTP_WEIGHT_NAMES = {
    "deepseek_v3": "model.layers.2.enorm.weight",
    "glm4_moe_lite": "model.layers.2.enorm.weight",
    "glm4_moe": "model.layers.2.eh_proj.weight",
    "mimo": "model.mtp_layers.0.input_proj.weight",
}
GPU_FAMILIES = ["deepseek_v3", "gemma3_text", "glm4_moe_lite", "gpt_oss", "olmo3"]


def make_family_model(model_type, seed=0):
    # transformers has no class for MiMo, whose layers are Qwen2's.
    config = copy.deepcopy(FAMILY_CONFIGS[model_type])
    model = make_tiny_model("qwen2" if model_type == "mimo" else model_type, seed, **config)
    generator = torch.Generator().manual_seed(seed)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)
    return model


def save_family_checkpoint(model_type, model, directory):
    save_checkpoint(model, directory)
    edit_json(directory / "config.json", model_type=model_type, architectures=None)
    if model_type in MTP_WEIGHT_NAMES:
        path = directory / "model.safetensors"
        save_file(load_file(path) | {MTP_WEIGHT_NAMES[model_type]: torch.ones(2, 2)}, path)
    return directory


@pytest.mark.parametrize(
    ("model_type", "tp_size", "device"),
    [
        *((name, tp_size, "cpu") for name in FAMILY_CONFIGS for tp_size in (1, 2)),
        *(pytest.param(name, 1, "cuda", marks=pytest.mark.gpu) for name in GPU_FAMILIES),
    ],
)
def test_family_matches_with_chunked_prefill_prefix_cache_preemption_and_update(
    monkeypatch, tmp_path, model_type, tp_size, device
):
    monkeypatch.setattr("rollout.engine.scheduler.prefill_policy.HEADROOM_TOKENS", 0)
    model = make_family_model(model_type)
    updated_model = make_family_model(model_type, seed=1)
    checkpoint = save_family_checkpoint(model_type, model, tmp_path)
    options = SMALL_ENGINE_OPTIONS | {
        "device": device,
        "tp_size": tp_size,
        "placement": "trainer",
        "page_size": 4,
        "chunked_prefill_size": 16,
        "max_total_tokens": 32,
    }

    def check_rank():
        with Engine(checkpoint, **options) as engine:
            prompts = make_random_prompts(21)
            assert_matches(engine, model, prompts, max_new_tokens=2)
            sampling = {"n": 3, "temperature": 1, "max_new_tokens": 6}
            report = assert_matches(engine, model, prompts, **sampling).report
            assert report.cached_tokens >= 20
            assert report.preemptions > 0
            engine.release_memory_occupation()
            with engine.awake(updated_model, verify=tp_size == 1):
                assert_matches(engine, updated_model, make_random_prompts(9), max_new_tokens=2)

    run_in_rank_threads(tp_size, check_rank)


def test_gemma3_with_a_vision_tower_matches_on_text(make_engine, tmp_path):
    text_model = make_family_model("gemma3_text")
    vision_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision_config |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    config = AutoConfig.for_model(
        "gemma3", text_config=text_model.config, vision_config=vision_config, mm_tokens_per_image=4
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    engine = make_engine(save_checkpoint(model, tmp_path))
    assert_matches(engine, model, max_new_tokens=2)
    engine.release_memory_occupation()
    with engine.awake(model):
        assert_matches(engine, model, max_new_tokens=2)


def test_fp8_kv_cache_keeps_the_key_bias_of_a_layer_with_sinks(make_engine, tmp_path):
    model = make_family_model("gpt_oss")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.mul_(4)
        layer.self_attn.sinks.add_(4)
    engine = make_engine(save_checkpoint(model, tmp_path), kv_cache_dtype="fp8_e4m3")
    batch = engine.rollout(make_random_prompts(12), n=8, max_new_tokens=4)
    expected = [
        compute_response_logprobs(model, prompt, response, engine.vocab_limit)
        for prompt, response, _ in get_samples(batch)
    ]
    assert (batch.logprobs - torch.stack(expected)).abs().mean() < 0.15


def test_mtp_weights_in_a_bucket_are_ignored(make_engine, tmp_path):
    checkpoint = save_family_checkpoint("mimo", make_family_model("mimo"), tmp_path)
    engine = make_engine(checkpoint)
    updated_model = make_family_model("mimo", seed=1)
    tensors = updated_model.state_dict() | {MTP_WEIGHT_NAMES["mimo"]: torch.ones(2, 2)}
    with Sender(torch.device("cpu"), 4 << 20) as sender:
        for entries in sender.pack(tensors.items()):
            engine.update_weights_from_buffer(sender.handle, entries)
    assert_matches(engine, updated_model, max_new_tokens=2)


@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [
        ("deepseek_v3", "attention_bias", True),
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "relu"),
        ("glm4", "partial_rotary_factor", 0.3),
        ("glm4_moe", "n_group", 4),
        ("glm4_moe", "topk_group", 4),
        ("glm4_moe", "num_experts_per_tok", 5),
        ("glm4_moe", "scoring_func", "softmax"),
        ("granitemoehybrid", "num_local_experts", 4),
        ("granitemoehybrid", "layer_types", ["mamba", "attention"]),
        ("olmo2", "partial_rotary_factor", 0.5),
        ("qwen2_moe", "hidden_act", "gelu_pytorch_tanh"),
    ],
)
def test_unimplemented_config_value_is_rejected_by_name(model_type, field, value):
    with pytest.raises(ValueError, match=field):
        make_model_spec(model_type, **FAMILY_CONFIGS[model_type] | {field: value})


def test_rope_scaling_override_applies_only_to_full_attention_layers():
    saved_config = make_tiny_model("olmo3", **ALTERNATING_WINDOW).config.to_dict()
    spec = build_model_spec(parse_hf_config(saved_config, {"rope_scaling": YARN}))
    assert spec == make_model_spec("olmo3", **FAMILY_CONFIGS["olmo3"])
    assert spec.rope != spec.sliding_rope


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model_path", ["ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct"]
)
def test_pretrained_model_in_bfloat16_is_as_accurate_as_transformers(make_engine, model_path):
    engine = make_engine(model_path, device="cuda", dtype="bfloat16")
    prompts = ["The history of the bicycle", "def fibonacci(n):"]
    batch = engine.rollout(prompts, n=4, max_new_tokens=48, ignore_eos=True)
    samples = list(get_samples(batch))

    def compute_logprobs(dtype):
        model = AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype).cuda()
        with torch.device("cuda"):
            logprobs = [
                compute_response_logprobs(model, prompt, response, engine.vocab_limit)
                for prompt, response, _ in samples
            ]
        return torch.stack(logprobs).cpu()

    expected = compute_logprobs(torch.float32)
    transformers_error = (compute_logprobs(torch.bfloat16) - expected).abs().mean()
    assert (batch.logprobs.cpu() - expected).abs().mean() <= transformers_error
