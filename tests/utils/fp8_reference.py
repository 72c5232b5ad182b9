"""Simulates the engine's FP8 quantization inside a transformers model."""

import copy
from functools import partial

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

KV_CACHE_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def fake_quantize(x, dtype=torch.float8_e4m3fn, shard_count=1):
    """Round to FP8 and back, with one scale for each of the `shard_count` parts of each row."""
    shards = x.unflatten(-1, (shard_count, -1))
    # Multiplies as the kernels do. Division would round a few weights of a model the other way.
    scales = shards.abs().amax(-1, keepdim=True) * (1 / torch.finfo(dtype).max)
    return ((shards * scales.reciprocal()).to(dtype).float() * scales).flatten(-2)


def make_fp8_reference(model, quantization=None, kv_cache_dtype=None, tp_size=1):
    """Return a copy of `model` that quantizes what an engine with these options quantizes.

    Key centering is not simulated, so with `kv_cache_dtype` the model must have no key bias.
    """
    reference = copy.deepcopy(model)
    if quantization is not None:
        for name, module in reference.model.layers.named_modules():
            if isinstance(module, torch.nn.Linear):
                is_row_parallel = name.endswith(("o_proj", "down_proj"))
                _quantize_linear(module, shard_count=tp_size if is_row_parallel else 1)
            elif name.endswith(".experts"):
                module.forward = partial(_run_quantized_experts, module)
    if kv_cache_dtype is not None:
        attention = partial(_run_quantized_kv_attention, KV_CACHE_DTYPES[kv_cache_dtype])
        AttentionInterface.register(kv_cache_dtype, attention)
        AttentionMaskInterface.register(kv_cache_dtype, sdpa_mask)
        reference.set_attn_implementation(kv_cache_dtype)
    return reference


def _quantize_linear(linear, shard_count):
    quantize = partial(fake_quantize, shard_count=shard_count)
    linear.weight.copy_(quantize(linear.weight))
    linear.register_forward_pre_hook(lambda _, inputs: quantize(*inputs))


def _run_quantized_experts(experts, hidden_states, expert_ids, routing_weights):
    output = torch.zeros_like(hidden_states)
    inputs = fake_quantize(hidden_states)
    for expert_id, gate_up_weight in enumerate(experts.gate_up_proj):
        gate, up = functional.linear(inputs, fake_quantize(gate_up_weight)).chunk(2, dim=-1)
        hidden = fake_quantize(functional.silu(gate) * up)
        expert_output = functional.linear(hidden, fake_quantize(experts.down_proj[expert_id]))
        token_weights = routing_weights.where(expert_ids == expert_id, 0).sum(-1, keepdim=True)
        output += token_weights * expert_output
    return output


def _run_quantized_kv_attention(dtype, module, queries, keys, values, *args, **kwargs):
    keys = fake_quantize(keys, dtype)
    values = fake_quantize(values, dtype)
    return sdpa_attention_forward(module, queries, keys, values, *args, **kwargs)
