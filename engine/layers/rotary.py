"""Rotary position embedding (RoPE) and its scaling variants."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout.engine.layers.context import LayerContext
from rollout.engine.layers.spec import ModelSpec, RopeSpec

# Other types change their frequencies with the sequence length, which would invalidate cached keys.
SUPPORTED_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
# A channel pair that rotates by at most one radian over this many positions counts as constant.
KEY_CENTERING_POSITION_COUNT = 2048


class RotaryEmbedding:
    """Computes the cosines and sines that all layers of a forward pass share."""

    def __init__(self, rope: RopeSpec, device: torch.device) -> None:
        # Outside the memory regions, so that it survives a release.
        self._frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
        self._scale = rope.scale
        self._pair_axes = torch.tensor(rope.pair_axes, dtype=torch.int64, device=device)

    def compute_cos_sin(self, positions: Tensor, out: Tensor, context: LayerContext) -> None:
        """`positions` is [tokens] or, under M-RoPE and outside CUDA graphs, [axes, tokens]."""
        if positions.ndim == 1:
            context.ops.compute_rope_cos_sin(positions, self._frequencies, self._scale, out)
            return
        axis_values = out.new_empty(len(positions), *out.shape)
        self.compute_cos_sin(positions.flatten(), axis_values.flatten(0, 1), context)
        column_axes = self._pair_axes.repeat(2)  # for the cosines, then the sines
        out.copy_(axis_values.gather(0, column_axes.expand(1, *out.shape))[0])


def build_rope_spec(
    hf_config: Any, head_size: int, layer_type: str | None = None, *, is_partial: bool = False
) -> RopeSpec:
    """Compute the RoPE frequencies of a transformers config.

    `layer_type` is for a config that has RoPE parameters for each type. `is_partial` states that
    the family implements `partial_rotary_factor`.
    """
    parameters = _get_rope_parameters(hf_config, layer_type)
    rope_type = parameters["rope_type"]
    if rope_type not in SUPPORTED_ROPE_TYPES:
        raise ValueError(
            f"rope_type={rope_type!r} is not supported: expected one of {SUPPORTED_ROPE_TYPES}"
        )
    rotary_fraction = parameters.get("partial_rotary_factor", 1)
    if rotary_fraction != 1 and not is_partial:
        raise ValueError(f"partial_rotary_factor={rotary_fraction} is not supported: expected 1")
    rotary_size = int(head_size * rotary_fraction)
    if rotary_size % 2 or not 0 < rotary_size <= head_size:
        raise ValueError(
            f"partial_rotary_factor={rotary_fraction} times head_dim={head_size} must be an even "
            f"number between 2 and {head_size}"
        )
    if rope_type == "default":
        exponents = torch.arange(0, rotary_size, 2, dtype=torch.float32, device="cpu") / rotary_size
        frequencies = 1.0 / parameters["rope_theta"] ** exponents
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](hf_config, "cpu", layer_type=layer_type)
    return RopeSpec(frequencies=tuple(frequencies.tolist()), scale=float(scale))


def get_max_context_length(hf_config: Any, layer_type: str | None = None) -> int:
    """Return the number of positions that a transformers config supports.

    Linear and YaRN scaling extend the context by `factor`, whether or not the checkpoint raised
    `max_position_embeddings` to match. Llama 3 checkpoints always state the extended length.
    LongRoPE switches to other frequencies after the original length, so the context ends there.
    """
    parameters = _get_rope_parameters(hf_config, layer_type)
    max_positions: int = hf_config.max_position_embeddings
    original_length: int = parameters.get("original_max_position_embeddings") or max_positions
    if parameters["rope_type"] == "longrope":
        return original_length
    if parameters["rope_type"] not in ("linear", "yarn"):
        return max_positions
    return max(max_positions, int(original_length * (parameters.get("factor") or 1)))


def get_key_centering_starts(spec: ModelSpec) -> list[int]:
    """Return `LayerKV.first_centered_pair` for each layer of an FP8 KV cache.

    Some key biases (in Qwen2.5, for example) are so large that FP8 would lose the rest of the key.
    Where the rotated bias is nearly the same at every position, it is subtracted before
    quantization. That shifts all scores of a query equally, which leaves the softmax unchanged.
    This applies to the low-frequency channel pairs, and to all pairs of a layer without RoPE.
    A layer with sinks centers no pair, because the score of a sink would not shift.
    """
    starts = []
    for layer in spec.attention_layers:
        frequencies = spec.get_layer_rope(layer.attention).frequencies
        high_frequencies = [
            frequency for frequency in frequencies if frequency * KEY_CENTERING_POSITION_COUNT > 1
        ]
        if layer.attention.has_sinks:
            starts.append(spec.head_size // 2)
        else:
            starts.append(len(high_frequencies) if layer.attention.use_rope else 0)
    return starts


def _get_rope_parameters(hf_config: Any, layer_type: str | None) -> dict[str, Any]:
    parameters = hf_config.rope_parameters
    return dict(parameters if layer_type is None else parameters[layer_type])
