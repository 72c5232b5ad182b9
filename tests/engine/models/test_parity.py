"""Tokens and logprobs equal those of transformers, for every model family and scheduling path."""

import copy

import pytest
import torch

from rollout.engine.model_runner.decode import GraphKey
from tests.utils.assertions import (
    assert_matches,
    compute_response_logprobs,
    get_responses,
    get_samples,
)
from tests.utils.models import (
    MOE_CONFIGS,
    VOCAB_LIMIT,
    make_random_prompts,
    make_tiny_model,
    save_checkpoint,
)
from tests.utils.stepping import get_core


def make_head_config(head_count, kv_head_count, head_size=16):
    return {
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "hidden_size": head_count * head_size,
    }


def make_rope_config(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **parameters}}


TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
SLIDING_WINDOW = {"use_sliding_window": True, "sliding_window": 24}
SLIDING_LAST_LAYER = SLIDING_WINDOW | {"max_window_layers": 1}
YARN_ROPE = make_rope_config("yarn", factor=4.0, original_max_position_embeddings=128)
LLAMA3_ROPE = make_rope_config(
    "llama3",
    factor=4.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=128,
)
# Each value is (model_type, config). Numbers in a key are the query and KV head counts.
MODEL_VARIANTS = {
    "llama-tied-9-3": ("llama", make_head_config(9, 3) | TIED),
    "llama-biases-15-5": ("llama", make_head_config(15, 5, head_size=8) | BIASES),
    "llama-llama3-rope": ("llama", LLAMA3_ROPE),
    "llama-yarn-4-4": ("llama", make_head_config(4, 4) | YARN_ROPE),
    "llama-linear-rope-4-1": (
        "llama",
        make_head_config(4, 1) | make_rope_config("linear", factor=2.0),
    ),
    "qwen2-28-4": ("qwen2", make_head_config(28, 4, head_size=8) | TIED),
    "qwen2-window-12-2": ("qwen2", make_head_config(12, 2) | SLIDING_LAST_LAYER),
    "qwen3-tied-9-3": ("qwen3", make_head_config(9, 3) | TIED | {"head_dim": 64}),
    "qwen3-biases-window": ("qwen3", {"head_dim": 16, "attention_bias": True} | SLIDING_LAST_LAYER),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "qwen3-moe": ("qwen3_moe", MOE_CONFIGS["qwen3_moe"] | SLIDING_WINDOW),
    "mixtral": ("mixtral", MOE_CONFIGS["mixtral"]),
    # By default, the fourth layer has no RoPE.
    "smollm3": ("smollm3", TIED | {"num_hidden_layers": 4}),
    # The layer without RoPE is the one with the window, and must not get YaRN's attention factor.
    "smollm3-biases-window-yarn": (
        "smollm3",
        BIASES | SLIDING_WINDOW | YARN_ROPE | {"no_rope_layers": [0, 1]},
    ),
}
GPU_VARIANTS = ["qwen2-window-12-2", "qwen3-tied-9-3", "qwen3-moe", "smollm3-biases-window-yarn"]


def make_variant(name):
    model_type, config = MODEL_VARIANTS[name]
    return make_tiny_model(model_type, **config)


@pytest.mark.parametrize(
    ("variant", "device"),
    [
        *((name, "cpu") for name in MODEL_VARIANTS),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in GPU_VARIANTS),
    ],
)
@pytest.mark.slow
def test_family_matches_with_chunked_prefill_prefix_cache_groups_and_preemption(
    make_engine, tmp_path, variant, device
):
    model = make_variant(variant)
    engine = make_engine(
        save_checkpoint(model, tmp_path),
        device=device,
        chunked_prefill_size=64,
        max_total_tokens=512,
    )
    assert_matches(engine, model, make_random_prompts(1, 2, 17, 33))

    prompts = make_random_prompts(150, seed=1)
    assert assert_matches(engine, model, prompts).report.cached_tokens == 0
    assert assert_matches(engine, model, prompts).report.cached_tokens == 144
    assert_matches(engine, model, prompts, n=3, temperature=1)

    prompts = make_random_prompts(10, 20, 30, 40, seed=2)
    # Sliding-window layers free their pages, so only longer responses fill the cache.
    length = 280 if MODEL_VARIANTS[variant][1].get("sliding_window") else 130
    assert assert_matches(engine, model, prompts, max_new_tokens=length).report.preemptions > 0


@pytest.mark.slow
def test_smollm3_matches_with_tensor_parallelism(make_engine, tmp_path):
    model = make_tiny_model("smollm3", num_hidden_layers=5, **TIED, **BIASES, **SLIDING_WINDOW)
    assert model.config.no_rope_layers == [1, 1, 1, 0, 1]
    engine = make_engine(save_checkpoint(model, tmp_path), tp_size=2)
    assert_matches(engine, model)
    assert_matches(engine, model, make_random_prompts(70), n=2, temperature=1)


@pytest.mark.parametrize("page_size", [1, 4, 64, 256])
def test_page_size_does_not_change_results(make_engine, policy, page_size):
    engine = make_engine(page_size=page_size, chunked_prefill_size=50)
    prompts = make_random_prompts(1, 63, 64, 65, 257)
    assert_matches(engine, policy, prompts, n=2, temperature=1)
    cached_token_count = assert_matches(engine, policy, prompts).report.cached_tokens
    full_page_count = sum((len(prompt) - 1) // page_size for prompt in prompts)
    assert cached_token_count == full_page_count * page_size


@pytest.mark.parametrize("chunk_size", [1, 7, 16])
def test_prefill_chunk_size_does_not_change_results(make_engine, policy, chunk_size):
    engine = make_engine(chunked_prefill_size=chunk_size)
    assert_matches(engine, policy, make_random_prompts(1, 16, 17, 35), n=2, temperature=1)


def test_large_group_with_long_prompt_matches_with_cascade_attention(device_engine, policy):
    assert_matches(device_engine, policy, make_random_prompts(400), n=12, temperature=1)
    if device_engine.device.type == "cuda":
        graph_keys = get_core(device_engine).model_runner.graph_cache.graph_keys
        assert any(isinstance(key, GraphKey) and key.layout.has_prefix_items for key in graph_keys)


def test_groups_that_share_long_prefixes_match(device_engine, policy):
    system_prompt, long_suffix, short_suffix, unrelated = make_random_prompts(140, 150, 9, 5)
    prompts = [system_prompt + long_suffix, unrelated, system_prompt + short_suffix, system_prompt]
    batch = assert_matches(device_engine, policy, prompts, n=7, temperature=0.8, max_new_tokens=20)
    assert len({tuple(response) for response in get_responses(batch)}) == 28


def test_group_larger_than_max_running_requests_matches(device_engine, policy):
    prompts = make_random_prompts(130)
    assert_matches(device_engine, policy, prompts, n=70, temperature=1, max_new_tokens=4)


def test_preempted_group_matches(make_engine, policy, device):
    engine = make_engine(device=device, max_total_tokens=512)
    prompts = make_random_prompts(135)
    batch = assert_matches(engine, policy, prompts, n=4, temperature=1, max_new_tokens=130)
    assert batch.report.preemptions > 0


def test_next_turn_reuses_the_kv_of_generated_tokens(device_engine, policy):
    [prompt] = make_random_prompts(20)
    [response] = get_responses(assert_matches(device_engine, policy, [prompt], max_new_tokens=44))
    next_turn = assert_matches(device_engine, policy, [[*prompt, *response, 1, 2]])
    # The 64th token was never fed to the model, so the fourth page is incomplete.
    assert next_turn.report.cached_tokens == 48


@pytest.mark.parametrize(
    ("dtype", "device"),
    [
        ("bfloat16", "cpu"),
        ("float16", "cpu"),
        pytest.param("float16", "cuda", marks=pytest.mark.gpu),
        pytest.param("bfloat16", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_half_precision_error_is_comparable_to_that_of_transformers(
    make_engine, policy, dtype, device
):
    engine = make_engine(dtype=dtype, device=device)
    assert engine.dtype == getattr(torch, dtype)
    half_policy = copy.deepcopy(policy)
    # Module.to would also round the RoPE frequencies.
    for weight in half_policy.parameters():
        weight.data = weight.data.to(engine.dtype)

    engine_error = 0
    transformers_error = 0
    batch = engine.rollout(make_random_prompts(9, 140), n=4, max_new_tokens=32)
    for prompt, response, logprobs in get_samples(batch):
        expected = compute_response_logprobs(policy, prompt, response, VOCAB_LIMIT)
        half_logprobs = compute_response_logprobs(half_policy, prompt, response, VOCAB_LIMIT)
        engine_error += (torch.tensor(logprobs) - expected).abs().sum()
        transformers_error += (half_logprobs - expected).abs().sum()
    assert engine_error < 1.5 * transformers_error
