"""Quantizes a tiny model's projections to each format, independently of the engine's readers.

Each `quantize_` function takes a weight, and returns its stored tensors and their exact value.
"""

import torch
from safetensors.torch import save_file

from tests.utils.models import edit_json

GROUP_SIZE = 32
FP8_BLOCK_SIZE = 128
BLOCK_FP8_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [FP8_BLOCK_SIZE, FP8_BLOCK_SIZE],
}
AWQ_COLUMN_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def quantize_state_dict(model, quantize):
    """Return the tensors to store, and replace the model's weights with their quantized values."""
    tensors = {}
    for name, weight in iter_checkpoint_tensors(model):
        if not name.endswith("_proj.weight"):
            tensors[name] = weight.clone()
            continue
        stored_tensors, values = quantize(weight)
        weight.copy_(values)
        for local_name, tensor in stored_tensors.items():
            tensors[name.removesuffix("weight") + local_name] = tensor.contiguous()
    return tensors


def iter_checkpoint_tensors(model):
    """Yield views of the model's weights, with one tensor for each projection of an expert."""
    for name, weight in model.state_dict().items():
        module_name, _, local_name = name.rpartition(".")
        if not module_name.endswith(".experts"):
            yield name, weight
            continue
        projections = ["gate_proj", "up_proj"] if local_name == "gate_up_proj" else [local_name]
        for expert_id, expert in enumerate(weight):
            for projection, rows in zip(projections, expert.chunk(len(projections)), strict=True):
                yield f"{module_name}.{expert_id}.{projection}.weight", rows


def save_quantized_checkpoint(model, directory, quantize, quantization_config):
    model.config.save_pretrained(directory)
    edit_json(directory / "config.json", quantization_config=quantization_config)
    save_file(quantize_state_dict(model, quantize), directory / "model.safetensors")
    return directory


def quantize_block_fp8(weight):
    """Scales differ widely between blocks, so that using another block's is a large error."""
    row_count, column_count = weight.shape
    shape = (-(-row_count // FP8_BLOCK_SIZE), column_count // FP8_BLOCK_SIZE)
    scales = weight.abs().max() / 448 * 3 ** (torch.arange(shape[0] * shape[1]).view(shape) % 3)
    element_scales = torch.kron(scales, torch.ones(FP8_BLOCK_SIZE, FP8_BLOCK_SIZE))[:row_count]
    data = (weight / element_scales).to(torch.float8_e4m3fn)
    return {"weight": data, "weight_scale_inv": scales}, data.float() * element_scales


def quantize_tensor_fp8(weight):
    scale = weight.abs().max() / 448
    data = (weight / scale).to(torch.float8_e4m3fn)
    tensors = {"weight": data, "weight_scale": scale, "input_scale": torch.tensor(0.5)}
    return tensors, data.float() * scale


def quantize_awq(weight):
    groups = torch.arange(weight.shape[1]) // GROUP_SIZE
    integers, zeros, scales, values = _quantize_int4(weight, groups)

    def pack_columns(matrix):
        return _pack_nibbles(matrix.unflatten(1, (-1, 8))[..., AWQ_COLUMN_ORDER])

    return {
        "qweight": pack_columns(integers),
        "qzeros": pack_columns(zeros),
        "scales": scales,
    }, values


def quantize_gptq(weight):
    """Uses activation order, and stores a bias of zeros for a layer without one, like AutoGPTQ."""
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    groups = order // GROUP_SIZE
    integers, zeros, scales, values = _quantize_int4(weight, groups)
    tensors = {
        "qweight": _pack_nibbles(integers.T.unflatten(1, (-1, 8))).T,
        "qzeros": _pack_nibbles((zeros - 1).unflatten(1, (-1, 8))),
        "scales": scales,
        "g_idx": groups.int(),
        "bias": torch.zeros(len(weight)),
    }
    return tensors, values


def make_compressed_tensors_format(preset_name, format_name):
    """Return the quantizer and the config of one of the library's preset schemes."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset_name, ["Linear"])
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format_name)

    def quantize(weight):
        groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
        scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        tensors = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        compressed = BaseCompressor.get_value_from_registry(format_name).compress(tensors, scheme)
        return compressed, fake_quantize(weight, scale, zero_point, scheme.weights)

    return quantize, config.model_dump(mode="json")


def _quantize_int4(weight, groups):
    """Return integers [inputs, outputs], zeros and scales [groups, outputs], and the values."""
    generator = torch.Generator().manual_seed(0)
    shape = (weight.shape[1] // GROUP_SIZE, len(weight))
    zeros = torch.randint(6, 11, shape, generator=generator)
    scales = weight.abs().max() / 8 * (1 + torch.rand(shape, generator=generator))
    integers = ((weight.T / scales[groups]).round().long() + zeros[groups]).clamp(0, 15)
    return integers, zeros, scales, ((integers - zeros[groups]) * scales[groups]).T


def _pack_nibbles(nibbles):
    """Pack the last dimension, of size 8, into an int32, from the least significant bits."""
    return (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.int32)
