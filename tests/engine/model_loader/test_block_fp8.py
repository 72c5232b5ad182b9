"""A block FP8 checkpoint runs with its own values and scales, and takes updates in either form."""

import pytest
import torch

from tests.utils.assertions import assert_close, compute_response_logprobs, get_samples
from tests.utils.models import make_random_prompts, make_tiny_model, make_tiny_moe_model
from tests.utils.quantized_checkpoints import (
    BLOCK_FP8_CONFIG,
    iter_checkpoint_tensors,
    quantize_block_fp8,
    quantize_state_dict,
    save_quantized_checkpoint,
)
from tests.utils.stepping import get_core

UP_PROJ = "model.layers.1.mlp.up_proj.weight"
# With two ranks, each has one block of every row-parallel weight's columns.
MODEL_CONFIG = {
    "num_hidden_layers": 2,
    "num_experts": 3,
    "head_dim": 64,
    "moe_intermediate_size": 256,
}


def make_model(seed=0):
    """Return a model with experts in its first layer and a dense MLP in its second."""
    return make_tiny_moe_model(seed=seed, **MODEL_CONFIG)


def save_fp8_checkpoint(model, directory, **config):
    return save_quantized_checkpoint(
        model, directory, quantize_block_fp8, BLOCK_FP8_CONFIG | config
    )


def read_weight(engine, name):
    return torch.tensor(engine.get_weights_by_name(name, truncate_size=1000))


def assert_has_exact_weights(engine, model):
    for name, weight in iter_checkpoint_tensors(model):
        assert torch.equal(read_weight(engine, name), weight), name


def assert_error_is_that_of_fp8(engine, row_scaled_engine, model):
    """Both engines round their GEMM inputs, so neither equals `model`. Compare their errors."""
    row_scaled_engine.update_weights_from_tensor(model)
    batch = engine.rollout(make_random_prompts(5, 40), n=8, max_new_tokens=8)
    expected = torch.stack(
        [
            compute_response_logprobs(model, prompt, response, engine.vocab_limit)
            for prompt, response, _ in get_samples(batch)
        ]
    )
    row_scaled_error = (row_scaled_engine.score(batch).logprobs - expected).abs().mean()
    assert (batch.logprobs - expected).abs().mean() < 1.5 * row_scaled_error


@pytest.mark.parametrize(
    ("tp_size", "device"),
    [
        (1, "cpu"),
        pytest.param(2, "cpu", marks=pytest.mark.slow),
        pytest.param(1, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_checkpoint_and_updates_keep_their_own_values(make_engine, tmp_path, tp_size, device):
    model = make_model()
    engine = make_engine(
        save_fp8_checkpoint(model, tmp_path),
        device=device,
        dtype="bfloat16" if device == "cuda" else "float32",
        tp_size=tp_size,
        weight_bucket_bytes=20_000,  # splits the FP8 weights
    )
    row_scaled_engine = make_engine(model, quantization="fp8")
    quantized_names = [name for name, _ in iter_checkpoint_tensors(model) if "_proj" in name]

    def assert_runs_model(expected_model):
        expected = dict(iter_checkpoint_tensors(expected_model))
        for name in quantized_names:
            assert torch.equal(read_weight(engine, name), expected[name]), name
        assert_error_is_that_of_fp8(engine, row_scaled_engine, expected_model)

    assert_runs_model(model)

    # All scales arrive in a later call than their weights.
    model = make_model(seed=1)
    tensors = quantize_state_dict(model, quantize_block_fp8)
    scales = {name: tensors.pop(name) for name in list(tensors) if name.endswith("_scale_inv")}
    engine.update_weights_from_tensor(tensors, flush_cache=False)
    engine.update_weights_from_tensor(scales)
    assert_runs_model(model)

    model = make_model(seed=2)
    engine.update_weights_from_tensor(model)
    expected = model.state_dict()[UP_PROJ]
    assert 0.01 < (read_weight(engine, UP_PROJ) - expected).norm() / expected.norm() < 0.04
    assert_error_is_that_of_fp8(engine, row_scaled_engine, model)


def test_packed_experts_take_scales_and_incomplete_or_nan_weights_are_errors(make_engine, tmp_path):
    engine = make_engine(save_fp8_checkpoint(make_model(), tmp_path))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors, expected = quantize_block_fp8(torch.randn(3 * 512, 128))
    data = tensors["weight"].view(3, 512, 128)
    scales = tensors["weight_scale_inv"].view(3, 4, 1)
    engine.update_weights_from_tensor({name: data})
    with pytest.raises(RuntimeError, match=r"6 of .* weights are missing"):
        engine.rollout([[1]], max_new_tokens=1)
    engine.update_weights_from_tensor({f"{name}_scale_inv": scales})
    assert_close(read_weight(engine, name), expected.view(3, 512, 128), tolerance=0)

    with pytest.raises(ValueError, match=r"_scale_inv has shape \(3, 2, 1\)"):
        engine.update_weights_from_tensor({f"{name}_scale_inv": scales[:, :2]})
    data.view(torch.uint8)[1, 2, 3] = 0xFF
    with pytest.raises(ValueError, match="NaN"):
        engine.update_weights_from_tensor({name: data, f"{name}_scale_inv": scales})


@pytest.mark.parametrize(
    ("config", "options", "runs_in_fp8"),
    [
        ({"modules_to_not_convert": ["lm_head", "mlp.gate"]}, {}, True),
        ({"modules_to_not_convert": ["model.layers.0.self_attn"]}, {}, False),
        ({"modules_to_not_convert": ["model.layers.0.self_attn"]}, {"quantization": "fp8"}, True),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, {}, False),
        ({"modules_to_not_convert": [r".*mlp\.down_proj"]}, {}, False),
        ({"modules_to_not_convert": ["model.layers.*.mlp.gate", "*visual*"]}, {}, True),
        ({}, {"json_model_override_args": {"quantization_config": None}}, False),
    ],
)
def test_checkpoint_is_dequantized_unless_fp8_reproduces_it(
    make_engine, tmp_path, caplog, config, options, runs_in_fp8
):
    model = make_tiny_model(num_hidden_layers=1)
    engine = make_engine(save_fp8_checkpoint(model, tmp_path, **config), **options)
    assert get_core(engine).model_runner.decoder.spec.is_quantized == runs_in_fp8
    assert ("dequantized" in caplog.text) != runs_in_fp8
    assert_has_exact_weights(engine, model)
