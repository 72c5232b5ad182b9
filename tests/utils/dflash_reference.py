"""DFlash and DSpark in plain torch, without a KV cache and without the engine's code."""

import torch
import torch.nn.functional as F

from tests.utils.dflash_formats import (
    DRAFT_EMBEDDING,
    HEAD_SIZE,
    LAYER_CONFIG,
    MASK_TOKEN_ID,
    SLIDING_WINDOW,
)
from tests.utils.models import EMBEDDING, LM_HEAD


class DFlashReference:
    def __init__(self, draft_format, target_model):
        self._format = draft_format
        self._target_model = target_model
        target_tensors = target_model.state_dict()
        self._tensors = {
            DRAFT_EMBEDDING: target_tensors[EMBEDDING],
            LM_HEAD: target_tensors[LM_HEAD],
            **draft_format.make_tensors(),
        }

    def compute_features(self, token_ids):
        """Return the target's hidden states in the form that `fc` reads."""
        last_layer_outputs = []
        final_norm = self._target_model.model.norm
        with final_norm.register_forward_pre_hook(lambda _, args: last_layer_outputs.extend(args)):
            output = self._target_model(torch.tensor([token_ids]), output_hidden_states=True)
        residuals = [*output.hidden_states[:-1], *last_layer_outputs]
        return torch.cat([residuals[layer_id][0] for layer_id in self._format.aux_layer_ids], 1)

    def compute_block_logits(self, context_features, anchor_id, block_length):
        """Return a row of logits for each draft depth, without the Markov bias."""
        context = self._apply_norm(self._apply_linear(context_features, "fc"), "hidden_norm")
        block_ids = [anchor_id] + [MASK_TOKEN_ID] * (block_length - 1)
        hidden_states = self._tensors[DRAFT_EMBEDDING][block_ids]
        for layer_index in range(LAYER_CONFIG["num_hidden_layers"]):
            prefix = f"layers.{layer_index}"
            mask = self._build_mask(layer_index, len(context), block_length)
            normed = self._apply_norm(hidden_states, f"{prefix}.input_layernorm")
            hidden_states += self._run_attention(f"{prefix}.self_attn", context, normed, mask)
            normed = self._apply_norm(hidden_states, f"{prefix}.post_attention_layernorm")
            gate = F.silu(self._apply_linear(normed, f"{prefix}.mlp.gate_proj"))
            gated = gate * self._apply_linear(normed, f"{prefix}.mlp.up_proj")
            hidden_states += self._apply_linear(gated, f"{prefix}.mlp.down_proj")
        logits = self._apply_linear(self._apply_norm(hidden_states, "norm"), "lm_head")
        return logits if self._format.sample_from_anchor else logits[1:]

    def compute_markov_bias(self, previous_id):
        if not self._format.has_markov_head:
            return 0
        embedding = self._tensors["markov_head.markov_w1.weight"][previous_id]
        return self._apply_linear(embedding, "markov_head.markov_w2")

    def _build_mask(self, layer_index, context_length, block_length):
        key_positions = torch.arange(context_length + block_length)
        query_positions = key_positions[context_length:, None]
        mask = torch.ones(block_length, len(key_positions), dtype=torch.bool)
        if layer_index > 0:
            return mask
        if self._format.is_causal:
            mask &= key_positions <= query_positions
        if self._format.window_origin == "query":
            mask &= query_positions - key_positions < SLIDING_WINDOW
        if self._format.window_origin == "anchor":
            mask &= key_positions >= context_length - SLIDING_WINDOW
        return mask

    def _run_attention(self, prefix, context, block, mask):
        inputs = torch.cat([context, block])
        queries, keys, values = (
            self._apply_linear(inputs, f"{prefix}.{name}_proj").unflatten(1, (-1, HEAD_SIZE))
            for name in "qkv"
        )
        queries = apply_rope(self._apply_norm(queries, f"{prefix}.q_norm"))[len(context) :]
        keys = apply_rope(self._apply_norm(keys, f"{prefix}.k_norm"))
        by_head = (tensor.transpose(0, 1) for tensor in (queries, keys, values))
        output = F.scaled_dot_product_attention(*by_head, attn_mask=mask, enable_gqa=True)
        return self._apply_linear(output.transpose(0, 1).flatten(1), f"{prefix}.o_proj")

    def _apply_linear(self, inputs, name):
        return F.linear(inputs, self._tensors[f"{name}.weight"])

    def _apply_norm(self, inputs, name):
        weight = self._tensors[f"{name}.weight"]
        return F.rms_norm(inputs, weight.shape, weight, LAYER_CONFIG["rms_norm_eps"])


def apply_rope(heads):
    """Rotate [tokens, heads, head_size] for the positions 0, 1, 2, ..."""
    frequencies = LAYER_CONFIG["rope_theta"] ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = torch.arange(len(heads))[:, None, None] * frequencies
    rotated = torch.complex(*heads.chunk(2, dim=2)) * torch.exp(1j * angles)
    return torch.cat([rotated.real, rotated.imag], dim=2)
