"""Models without a native family run transformers' modules, and give transformers' results."""

import logging

import pytest
from transformers import AutoConfig
from transformers.models.phi.modeling_phi import PhiMLP

from rollout.engine.layers.spec import AttentionSpec, LayerSpec
from rollout.engine.models.common import build_decoder_spec, build_mlp_spec
from rollout.engine.models.generic import model as generic_model
from rollout.engine.models.generic.experts import DENSE_EXPERTS
from rollout.engine.models.registry import ModelFamily
from rollout.engine.scheduler import prefill_policy
from tests.utils.assertions import assert_matches
from tests.utils.models import (
    CONFIG,
    make_random_prompts,
    make_tiny_model,
    save_checkpoint,
)
from tests.utils.parity import assert_same_seeded_samples
from tests.utils.stepping import get_core

TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 32}
MODEL_CONFIGS = {
    # Scaled logits, and a window and RoPE in the first layer only.
    "cohere2": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma": TIED | {"head_dim": 16},  # a scaled embedding
    "gpt2": TIED | {"scale_attn_by_inverse_layer_idx": True},  # learned positions
    "gpt_neox": {},  # a parallel residual, and another name for the LM head in checkpoints
    "granitemoe": EXPERTS | {"num_local_experts": 4, "logits_scaling": 2.0},
    # Keys and values of different sizes.
    "minicpm3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
    "minimax_m2": EXPERTS | {"num_local_experts": 4, "head_dim": 32},  # a buffer in the router
    "nemotron": {},  # drops the keyword arguments of `forward`
    "olmoe": EXPERTS | {"num_experts": 4},
    "opt": {"ffn_dim": 64},  # a nested decoder
    "phi": {},  # a bias in the LM head
    "starcoder2": {"sliding_window": 20},
}
GPU_MODEL_TYPES = ["cohere2", "gpt2", "minicpm3", "olmoe"]


def build_seed_oss_spec(hf_config):
    layer = LayerSpec(
        attention=AttentionSpec(has_qkv_bias=hf_config.attention_bias),
        ffn=build_mlp_spec(hf_config, hf_config.intermediate_size),
    )
    return build_decoder_spec(hf_config, [layer] * hf_config.num_hidden_layers)


SEED_OSS_FAMILY = ModelFamily(architecture="SeedOssForCausalLM", build_spec=build_seed_oss_spec)


def make_generic_model(model_type, seed=0):
    return make_tiny_model(model_type, seed, **MODEL_CONFIGS[model_type])


@pytest.mark.parametrize(
    ("model_type", "device"),
    [
        *((name, "cpu") for name in MODEL_CONFIGS),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in GPU_MODEL_TYPES),
    ],
)
def test_model_matches_with_chunked_prefill_prefix_cache_preemption_and_an_update(
    make_engine, tmp_path, monkeypatch, model_type, device
):
    # Without headroom, a few tokens cause a preemption.
    monkeypatch.setattr(prefill_policy, "HEADROOM_TOKENS", 0)
    model = make_generic_model(model_type)
    engine = make_engine(
        save_checkpoint(model, tmp_path),
        device=device,
        chunked_prefill_size=16,
        max_total_tokens=80,
    )
    assert get_core(engine).model_runner.decoder.spec.transformers_config is not None
    prompts = make_random_prompts(70)
    assert assert_matches(engine, model, prompts, max_new_tokens=2).report.cached_tokens == 0
    assert assert_matches(engine, model, prompts, max_new_tokens=2).report.cached_tokens == 64

    updated_model = make_generic_model(model_type, seed=1)
    engine.release_memory_occupation()
    with engine.awake(updated_model, verify=True):
        prompts = make_random_prompts(30, 31, seed=1)
        batch = assert_matches(engine, updated_model, prompts, temperature=1, max_new_tokens=6)
        assert batch.report.preemptions > 0


@pytest.mark.slow
def test_model_with_experts_matches_with_tensor_parallelism(make_engine, tmp_path):
    config = MODEL_CONFIGS["granitemoe"] | {"vocab_size": 125, "attention_bias": True}
    model = make_tiny_model("granitemoe", num_key_value_heads=1, **config)
    engine = make_engine(save_checkpoint(model, tmp_path), tp_size=2, chunked_prefill_size=16)
    assert_matches(engine, model, n=2, temperature=1)
    updated_model = make_tiny_model("granitemoe", seed=1, num_key_value_heads=1, **config)
    engine.update_weights_from_tensor(updated_model)
    assert_matches(engine, updated_model)


def test_speculation_does_not_change_samples_and_backend_is_logged_once(
    make_engine, tmp_path, device, caplog
):
    save_checkpoint(make_generic_model("cohere2"), tmp_path)
    with caplog.at_level(logging.WARNING, "rollout"):
        reference_engine = make_engine(tmp_path, device=device)
    assert caplog.text.count("generic backend") == 1
    engine = make_engine(
        tmp_path,
        device=device,
        speculative_algorithm="auto",
        speculative_num_steps=2,
        speculative_eagle_topk=2,
        speculative_num_draft_tokens=5,
        speculative_training_share=0,
    )
    assert_same_seeded_samples(engine, reference_engine, make_random_prompts(30), max_new_tokens=10)
    assert engine.last_report.draft_checks > 0


def test_model_impl_selects_the_backend_in_half_precision(make_engine, tmp_path, device):
    model = make_tiny_model(
        "qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=64
    )
    save_checkpoint(model, tmp_path)
    engine = make_engine(tmp_path, device=device, dtype="bfloat16", model_impl="transformers")
    assert get_core(engine).model_runner.decoder.spec.transformers_config is not None
    batch = engine.rollout(make_random_prompts(9, 40), max_new_tokens=8)
    expected = make_engine(tmp_path).score(batch)
    assert (batch.logprobs - expected.logprobs).abs().mean() < 0.05


def test_experts_without_a_grouped_gemm_match(make_engine, monkeypatch):
    monkeypatch.setattr(generic_model, "select_experts_implementation", lambda *_: DENSE_EXPERTS)
    model = make_generic_model("olmoe")
    assert_matches(make_engine(model), model)


def test_model_that_mixes_tokens_outside_attention_fails_the_startup_comparison(
    make_engine, tmp_path, monkeypatch
):
    save_checkpoint(make_generic_model("phi"), tmp_path)
    original_forward = PhiMLP.forward
    monkeypatch.setattr(PhiMLP, "forward", lambda mlp, x: original_forward(mlp, x.cumsum(1)))
    with pytest.raises(ValueError, match="logits differ from those of transformers"):
        make_engine(tmp_path, load_format="none", dtype="bfloat16")


@pytest.mark.parametrize(
    ("model_type", "config", "options", "message"),
    [
        ("minimax", {}, {}, "layer_types has 'linear_attention'"),
        ("mamba", {}, {}, "no recurrent layers"),
        ("gemma2", {}, {}, "attn_logit_softcapping=50.0"),
        ("phi", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "'dynamic'"),
        ("gemma", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ("phi", {}, {"enable_lora": True}, "enable_lora"),
        ("phi", {}, {"quantization": "fp8"}, "quantization='fp8'"),
        ("phi", {}, {"enable_deterministic_inference": True}, "enable_deterministic_inference"),
    ],
)
def test_unsupported_model_or_option_is_rejected_by_name(
    make_engine, tmp_path, model_type, config, options, message
):
    AutoConfig.for_model(model_type, **CONFIG | config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        make_engine(tmp_path, load_format="dummy", **options)


def test_policy_with_another_config_is_rejected(make_engine, tmp_path):
    model = make_generic_model("phi")
    engine = make_engine(model, model_impl="transformers", device="cpu")
    model.config.use_cache = False
    engine.update_weights_from_tensor(model)
    model.config.layer_norm_eps = 0.1
    with pytest.raises(ValueError, match=r"layer_norm_eps=0\.1"):
        engine.update_weights_from_tensor(model)


def test_installed_package_registers_a_native_family(make_engine, tmp_path, monkeypatch):
    metadata_directory = tmp_path / "seed_plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: seed-plugin\nVersion: 1\n")
    entry_points = f"[rollout.model_families]\nseed_oss = {__name__}:SEED_OSS_FAMILY\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    model = make_tiny_model("seed_oss", head_dim=32)
    engine = make_engine(model)
    assert get_core(engine).model_runner.decoder.spec.transformers_config is None
    assert_matches(engine, model)
