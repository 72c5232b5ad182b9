"""Quantized checkpoints load as the values that their formats define."""

import gguf
import pytest
import torch
from safetensors.torch import save_file

from tests.utils.assertions import assert_close, assert_matches
from tests.utils.models import CONFIG, edit_json, make_tiny_model, save_checkpoint
from tests.utils.quantized_checkpoints import (
    BLOCK_FP8_CONFIG,
    GROUP_SIZE,
    make_compressed_tensors_format,
    quantize_awq,
    quantize_block_fp8,
    quantize_gptq,
    quantize_tensor_fp8,
    save_quantized_checkpoint,
)
from tests.utils.stepping import get_core

MXFP4_BLOCK_SIZE = 32
E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1_VALUES = torch.cat([E2M1_MAGNITUDES, -E2M1_MAGNITUDES])
INT4_CONFIG = {"bits": 4, "group_size": GROUP_SIZE}
# Each value returns a quantizer and its `quantization_config`.
FORMATS = {
    "awq": lambda: (quantize_awq, INT4_CONFIG | {"quant_method": "awq", "version": "GEMM"}),
    "gptq": lambda: (quantize_gptq, INT4_CONFIG | {"quant_method": "gptq", "desc_act": True}),
    "int4": lambda: make_compressed_tensors_format("W4A16", "pack-quantized"),
    "int4-asymmetric": lambda: make_compressed_tensors_format("W4A16_ASYM", "pack-quantized"),
    "int8": lambda: make_compressed_tensors_format("W8A8", "int-quantized"),
    "fp8-channel": lambda: make_compressed_tensors_format("FP8_DYNAMIC", "float-quantized"),
    "fp8-tensor": lambda: (quantize_tensor_fp8, {"quant_method": "fp8"}),
}


def assert_has_weights(engine, model):
    for name, weight in model.state_dict().items():
        assert_close(get_core(engine).read_weight(name), weight, tolerance=1e-6)


@pytest.mark.parametrize("format_name", FORMATS)
def test_checkpoint_loads_as_its_dequantized_weights(make_engine, tmp_path, caplog, format_name):
    model = make_tiny_model(num_hidden_layers=1)
    engine = make_engine(save_quantized_checkpoint(model, tmp_path, *FORMATS[format_name]()))
    assert caplog.text.count("dequantized") == 1
    assert_has_weights(engine, model)


def test_update_from_disk_dequantizes_block_fp8_for_an_unquantized_engine(engine, tmp_path):
    model = make_tiny_model(seed=1)
    save_quantized_checkpoint(model, tmp_path, quantize_block_fp8, BLOCK_FP8_CONFIG)
    engine.update_weights_from_disk(tmp_path)
    assert_matches(engine, model)


def test_mxfp4_experts_load_as_their_values(make_engine, tmp_path):
    config = {"head_dim": 16, "intermediate_size": 32, "num_local_experts": 4, "rope_scaling": None}
    model = make_tiny_model("gpt_oss", **config)
    generator = torch.Generator().manual_seed(0)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = tensors.pop(name).transpose(1, 2).unflatten(2, (-1, MXFP4_BLOCK_SIZE))
        codes = torch.randint(16, weight.shape, generator=generator, dtype=torch.uint8)
        exponents = torch.randint(-6, -3, weight.shape[:-1], generator=generator)
        weight.copy_(E2M1_VALUES[codes.long()] * 2.0 ** exponents[..., None])
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    model.config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(make_engine(tmp_path), model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_unsupported_format_is_rejected_by_name(make_engine, policy, tmp_path, config, message):
    edit_json(save_checkpoint(policy, tmp_path) / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=message):
        make_engine(tmp_path)


def write_gguf(model, path, has_rope_scaling=False):
    """Save a Qwen2 model in Q8_0, and replace its weights with their quantized values."""
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_name("tiny")
    writer.add_block_count(CONFIG["num_hidden_layers"])
    writer.add_context_length(CONFIG["max_position_embeddings"])
    writer.add_embedding_length(CONFIG["hidden_size"])
    writer.add_feed_forward_length(CONFIG["intermediate_size"])
    writer.add_head_count(CONFIG["num_attention_heads"])
    writer.add_head_count_kv(CONFIG["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_rope_freq_base(model.config.rope_parameters["rope_theta"])
    writer.add_vocab_size(CONFIG["vocab_size"])
    if has_rope_scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, CONFIG["num_hidden_layers"])
    for name, weight in model.state_dict().items():
        data_type = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.numpy(), data_type)
        weight.copy_(torch.tensor(gguf.dequantize(data, data_type)))
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=data_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_gguf_file_loads_as_its_dequantized_weights(make_engine, checkpoint, tmp_path):
    model = make_tiny_model("qwen2")
    path = write_gguf(model, tmp_path / "tiny.gguf")
    engine = make_engine(path, tokenizer_path=str(checkpoint))
    assert_has_weights(engine, model)
    assert_matches(engine, model)

    with pytest.raises(ValueError, match=r"rope\.scaling\.type"):
        make_engine(write_gguf(model, tmp_path / "scaled.gguf", has_rope_scaling=True))
