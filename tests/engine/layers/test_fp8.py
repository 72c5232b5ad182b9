"""FP8 weights and the FP8 KV cache: accuracy, weight updates and unsupported combinations."""

import copy
from dataclasses import replace

import pytest
import torch

from rollout import checksum
from rollout.engine.attention import flashinfer_backend
from rollout.engine.config_resolver import resolve_config
from rollout.engine.model_loader import weight_updater
from rollout.engine.model_loader.weight_schema import WeightChunk
from rollout.kernels.flashinfer_prefill import FlashInferPrefill
from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import (
    assert_close,
    compute_response_logprobs,
    get_responses,
    get_samples,
)
from tests.utils.draft_models import (
    DRAFT_NOISE_SCALES,
    TREE_OPTIONS,
    compute_acceptance_length,
    generate_seeded,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.draft_training import get_trainer
from tests.utils.fp8_reference import fake_quantize, make_fp8_reference
from tests.utils.models import (
    LM_HEAD,
    MOE_CONFIGS,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.rank_weights import make_model_spec, make_rank_weights
from tests.utils.stepping import (
    TIMEOUT_SECONDS,
    StepLimiter,
    get_config,
    get_core,
    get_model_info,
)
from tests.utils.weight_transports import WEIGHT_TRANSPORTS, send_in_many_calls

FP8_WEIGHTS = {"quantization": "fp8"}
FP8_KV = {"kv_cache_dtype": "fp8_e4m3"}
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"
DOWN_PROJ = "model.layers.1.mlp.down_proj.weight"
PROMPTS = make_random_prompts(*range(2, 40, 4))


def run_rollout(engine, prompts=PROMPTS):
    return engine.rollout(prompts, max_new_tokens=8, ignore_eos=True, sampling_seed=0)


def measure_logprob_errors(engine, model, prompts=PROMPTS):
    """Return the absolute difference from `model` of each sampled token's logprob."""
    errors = []
    for prompt, response, logprobs in get_samples(run_rollout(engine, prompts)):
        expected = compute_response_logprobs(model, prompt, response, engine.vocab_limit)
        errors.append(torch.tensor(logprobs) - expected)
    return torch.cat(errors).abs()


def assert_matches_fp8_reference(engine, reference, min_exact_fraction=0.4):
    """Check that at least `min_exact_fraction` of the logprobs agree to fp32 precision.

    In about one sample in five, a value near a rounding boundary rounds the other way, which
    shifts all later logprobs of that sample. A wrong scale or format shifts those of every sample.
    """
    errors = measure_logprob_errors(engine, reference)
    assert errors.quantile(min_exact_fraction) < 1e-4
    assert errors.mean() < 0.1


def save_with_tokenizer(model, directory):
    return save_checkpoint(model, directory, make_tiny_tokenizer())


def test_weights_and_gemm_inputs_are_quantized_per_row(make_engine, tmp_path):
    model = make_tiny_model(attention_bias=True, mlp_bias=True)
    engine = make_engine(save_with_tokenizer(model, tmp_path), **FP8_WEIGHTS)
    reference = make_fp8_reference(model, **FP8_WEIGHTS)
    assert_matches_fp8_reference(engine, reference, min_exact_fraction=0.7)
    for name in (DOWN_PROJ, LM_HEAD):
        assert_close(engine.get_weights_by_name(name, 3), reference.state_dict()[name][:3], 1e-6)


@pytest.mark.parametrize(
    ("model_type", "fp8_options", "max_mean_error"),
    [
        ("qwen3", FP8_KV, 0.15),
        ("qwen3", {"kv_cache_dtype": "fp8_e5m2"}, 0.3),
        ("qwen3", FP8_WEIGHTS | FP8_KV, 0.4),
        ("qwen3_moe", FP8_WEIGHTS | FP8_KV, 0.5),
    ],
)
def test_logprob_error_is_that_of_fp8_rounding_before_and_after_an_update(
    make_engine, device, tmp_path, model_type, fp8_options, max_mean_error
):
    config = {"head_dim": 32} | MOE_CONFIGS.get(model_type, {})
    old_model = make_tiny_model(model_type, seed=0, **config)
    new_model = make_tiny_model(model_type, seed=1, **config)
    # These two scalings cancel out, but put the value vectors far beyond FP8's range.
    for layer in new_model.model.layers:
        layer.self_attn.v_proj.weight.mul_(1000)
        layer.self_attn.o_proj.weight.div_(1000)
    dtype = "bfloat16" if device == "cuda" else "float32"
    options = fp8_options | {"device": device, "dtype": dtype}

    def assert_accuracy(engine, model):
        assert 1e-3 < measure_logprob_errors(engine, model).mean() < max_mean_error
        # In bfloat16, too many values cross a rounding boundary for an exact comparison.
        if dtype == "float32":
            assert_matches_fp8_reference(engine, make_fp8_reference(model, **fp8_options))

    engine = make_engine(save_with_tokenizer(old_model, tmp_path / "old"), **options)
    assert_accuracy(engine, old_model)
    table = get_core(engine).model_runner.weights.table
    tensors = [*table.tensors.values(), *table.scales.values()]
    addresses = [tensor.data_ptr() for tensor in tensors]
    engine.release_memory_occupation()
    with engine.awake(new_model):
        if device == "cuda":  # only CUDA graphs depend on the addresses
            assert [tensor.data_ptr() for tensor in tensors] == addresses
        fresh_engine = make_engine(save_with_tokenizer(new_model, tmp_path / "new"), **options)
        assert torch.equal(run_rollout(engine).logprobs, run_rollout(fresh_engine).logprobs)
        assert_accuracy(engine, new_model)


def test_large_key_bias_in_low_frequency_channels_keeps_fp8_kv_accurate(
    make_engine, device, tmp_path
):
    model = make_tiny_model("qwen2", rope_theta=1e6)
    for layer in model.model.layers:
        # As in Qwen2.5. The dimensions are KV head, half of the channel pair, and frequency.
        layer.self_attn.k_proj.bias.view(2, 2, 16)[..., -3:] = 300
    engine = make_engine(save_with_tokenizer(model, tmp_path), device=device, **FP8_KV)
    assert measure_logprob_errors(engine, model).mean() < 0.2


def test_large_key_bias_in_any_channel_of_a_nope_layer_keeps_fp8_kv_accurate(
    make_engine, device, tmp_path
):
    model = make_tiny_model("smollm3", attention_bias=True, no_rope_layers=[0, 1])
    model.model.layers[0].self_attn.k_proj.bias.fill_(300)
    engine = make_engine(save_with_tokenizer(model, tmp_path), device=device, **FP8_KV)
    assert measure_logprob_errors(engine, model).mean() < 0.2


@pytest.mark.parametrize(
    "send_weights",
    # send_in_many_calls passes checksums, which quantization does not support.
    [transport for transport in WEIGHT_TRANSPORTS if transport is not send_in_many_calls],
)
def test_every_weight_transport_stores_the_same_fp8_weights(
    make_engine, other_policy, tmp_path, send_weights
):
    engine = make_engine(**FP8_WEIGHTS)
    send_weights(engine, other_policy, 1, tmp_path / "sent")
    fresh_engine = make_engine(save_with_tokenizer(other_policy, tmp_path / "fresh"), **FP8_WEIGHTS)
    assert engine.weight_checksums() == fresh_engine.weight_checksums()


@pytest.mark.parametrize("tp_rank", range(2))
def test_rank_quantizes_its_shard_from_unaligned_chunks(policy, device, monkeypatch, tp_rank):
    monkeypatch.setattr(weight_updater, "QUANTIZE_STAGING_BYTES", 3000)
    spec = replace(make_model_spec(), is_quantized=True)
    weights, updater = make_rank_weights(spec, tp_rank, tp_size=2, device=device)
    state_dict = policy.state_dict()
    chunk_row_count = 23
    for first_row in range(0, 128, chunk_row_count):
        for name in (DOWN_PROJ, Q_PROJ):
            rows = state_dict[name][first_row : first_row + chunk_row_count]
            updater.write_chunks([WeightChunk(name=name, rows=rows, first_row=first_row)])
    for name, shard_dim in ((Q_PROJ, 0), (DOWN_PROJ, 1)):
        expected = fake_quantize(state_dict[name].chunk(2, shard_dim)[tp_rank])
        assert_close(weights.table.get_local_values(name), expected, 1e-6)


@pytest.mark.slow
def test_tensor_parallel_ranks_scale_their_shards_separately(make_engine, other_policy):
    options = FP8_WEIGHTS | FP8_KV | {"tp_size": 2}
    engine = make_engine(weight_bucket_bytes=30_000, **options)
    engine.update_weights_from_tensor(other_policy)
    assert measure_logprob_errors(engine, other_policy).mean() < 0.4
    assert_matches_fp8_reference(engine, make_fp8_reference(other_policy, **options))
    expected = fake_quantize(other_policy.state_dict()[DOWN_PROJ], shard_count=2)
    assert_close(engine.get_weights_by_name(DOWN_PROJ, 128), expected, 1e-6)


def test_request_paused_in_place_keeps_its_kv_scales_across_an_update(
    make_engine, policy, submit_request
):
    engine = make_engine(**FP8_KV)
    # The update scales the values of the first KV head, whose output both models ignore.
    new_model = copy.deepcopy(policy)
    attention = new_model.model.layers[0].self_attn
    attention.v_proj.weight[:32].mul_(1024)
    attention.o_proj.weight[:, :64] = 0
    engine.update_weights_from_tensor(
        {name: weight for name, weight in new_model.state_dict().items() if "o_proj" in name}
    )
    sampling = {"temperature": 0, "max_new_tokens": 30}
    expected = submit_request(engine, PROMPTS[5], **sampling).result(TIMEOUT_SECONDS)
    engine.flush_cache()

    step_limiter = StepLimiter(engine)
    future = submit_request(engine, PROMPTS[5], **sampling)
    step_limiter.allow(4)
    engine.pause_generation("in_place")
    engine.update_weights_from_tensor(new_model)
    engine.continue_generation()
    step_limiter.release()
    result = future.result(TIMEOUT_SECONDS)
    assert result["output_ids"] == expected["output_ids"]
    assert len(result["meta_info"]["weight_versions"]) == 2


def test_kv_scales_move_with_copied_pages_and_accepted_draft_tokens(make_engine, device, tmp_path):
    model = make_predictable_model()
    draft_path = write_draft_checkpoint(tmp_path / "draft", model, DRAFT_NOISE_SCALES["good"])
    options = FP8_WEIGHTS | FP8_KV | TREE_OPTIONS | make_draft_options(draft_path)
    engine = make_engine(save_with_tokenizer(model, tmp_path / "model"), device=device, **options)
    kv_cache = get_core(engine).model_runner.buffers.kv_cache
    amax = kv_cache.layers[0].amax.zero_()
    prompt = PROMPTS[5]
    results = generate_seeded(engine, [prompt] * 3, max_new_tokens=40)
    assert compute_acceptance_length(results) > 1.5

    # In the first layer a value vector depends only on its token, so a stale amax is detectable.
    layer = model.model.layers[0]
    values = layer.self_attn.v_proj(layer.input_layernorm(model.model.embed_tokens.weight))
    expected_amax_by_token = values[:, :32].abs().amax(1)
    # Both skip the null page. The amax is that of the first KV head's value vectors.
    amax_by_page = amax[1:, 0, :, 1].cpu()
    token_ids_by_page = kv_cache.paged_token_ids.token_ids[1:].tolist()
    for result in results:
        for page_start in (16, 32):
            token_ids = (prompt + result["output_ids"])[page_start : page_start + 16]
            actual = amax_by_page[token_ids_by_page.index(token_ids)]
            torch.testing.assert_close(actual, expected_amax_by_token[token_ids], atol=0, rtol=0.1)


def test_draft_training_on_an_fp8_model_does_not_change_samples(make_engine):
    options = FP8_WEIGHTS | FP8_KV
    engine = make_engine(speculative_algorithm="auto", speculative_num_steps=2, **options)
    run_rollout(engine)
    engine.train_draft(0.1)
    assert get_trainer(engine).learning_rate_scale == 1, "training must not diverge"
    assert get_trainer(engine).step_count > 0
    responses = get_responses(run_rollout(engine))
    expected_responses = get_responses(run_rollout(make_engine(**options)))
    mismatches = [
        response
        for response, expected in zip(responses, expected_responses, strict=True)
        if response != expected
    ]
    assert len(mismatches) <= 2  # a value near a rounding boundary may round the other way


@pytest.mark.gpu
def test_flashinfer_prefill_reads_dequantized_kv_pages(make_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(flashinfer_backend, "MIN_MEAN_CONTEXT_LENGTH", 0)
    kv_dtypes = set()
    run_attention = FlashInferPrefill.run_attention

    def record_kv_dtype(kernel, queries, kv, sliding_window, out):
        kv_dtypes.add(kv.k.dtype)
        run_attention(kernel, queries, kv, sliding_window, out)

    monkeypatch.setattr(FlashInferPrefill, "run_attention", record_kv_dtype)
    model = make_tiny_model(head_dim=128, max_position_embeddings=4096)
    prompts = make_random_prompts(3000, 2500)
    engine = make_engine(
        save_with_tokenizer(model, tmp_path),
        device="cuda",
        dtype="bfloat16",
        chunked_prefill_size=4096,
        **FP8_KV,
    )
    run_rollout(engine, prompts)  # starts the compilation
    engine.wait_for_kernels()
    engine.flush_cache()
    kv_dtypes.clear()
    assert measure_logprob_errors(engine, model, prompts).mean() < 0.25
    assert kv_dtypes == {torch.bfloat16}


def test_fp8_kv_holds_more_tokens_in_the_same_bytes_and_runs_with_dummy_weights(make_engine):
    options = {
        "dtype": "bfloat16",
        "kv_cache_bytes": 1 << 20,
        "max_total_tokens": None,
        "load_format": "dummy",
    }
    bf16_engine = make_engine(**options)
    fp8_engine = make_engine(**options, **FP8_WEIGHTS, **FP8_KV)
    assert fp8_engine.load().kv_capacity > 1.7 * bf16_engine.load().kv_capacity
    assert run_rollout(fp8_engine).logprobs.isfinite().all()


def test_updates_that_need_unquantized_weights_are_rejected_without_effect(make_engine, policy):
    engine = make_engine(**FP8_WEIGHTS)
    expected_responses = get_responses(run_rollout(engine))
    _, adapter_arguments, _ = make_lora_adapter(policy, 1, ["q_proj"])
    with pytest.raises(ValueError, match=r"quantization.*adapter"):
        engine.update_weights_from_adapter(*adapter_arguments)
    with (
        pytest.raises(ValueError, match=r"verify.*quantization"),
        engine.awake(policy, verify=True),
    ):
        pass
    engine.begin_weight_update()
    with pytest.raises(ValueError, match=r"checksums.*quantization"):
        engine.end_weight_update({Q_PROJ: checksum(policy.state_dict()[Q_PROJ], engine.dtype)})
    engine.end_weight_update()
    assert get_responses(run_rollout(engine)) == expected_responses


@pytest.mark.parametrize("options", [FP8_WEIGHTS, FP8_KV])
def test_fp8_is_rejected_in_deterministic_mode_and_on_pre_hopper_gpus(
    make_engine, monkeypatch, options
):
    [option_name] = options
    with pytest.raises(ValueError, match=f"{option_name}.*enable_deterministic_inference"):
        make_engine(enable_deterministic_inference=True, **options)

    engine = make_engine(**options)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(ValueError, match=f"{option_name}.*A100"):
        resolve_config(
            config=get_config(engine),
            model_info=get_model_info(engine),
            draft_model=None,
            dtype=engine.dtype,
            device=torch.device("cuda"),
            weight_bytes=1,
        )


def test_fp32_policy_and_its_bf16_copy_give_the_same_fp8_weights(make_engine, other_policy):
    """Worker processes receive the bf16 copy, so every placement must quantize from it."""
    engine = make_engine(dtype="bfloat16", **FP8_WEIGHTS)
    state_dict = other_policy.state_dict()
    engine.update_weights_from_tensor(state_dict)
    expected = engine.weight_checksums()
    engine.update_weights_from_tensor({name: state_dict[name].bfloat16() for name in state_dict})
    assert engine.weight_checksums() == expected
