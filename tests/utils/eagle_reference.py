"""A plain PyTorch implementation of EAGLE drafting, without a KV cache."""

import torch
from torch.nn import functional

from rollout.kernels.tables import CANDIDATE_CONFIDENCE
from tests.utils.draft_models import DRAFT_CONFIG
from tests.utils.eagle_formats import DRAFT_EMBEDDING, DRAFT_VOCAB_IDS, HEAD_SIZE
from tests.utils.models import EMBEDDING, LM_HEAD, VOCAB_LIMIT


class EagleReference:
    """Draft position t pairs the target's hidden state at t with the token at t + 1."""

    def __init__(self, checkpoint, target_model):
        self._config = checkpoint.config
        self._aux_layer_ids = checkpoint.aux_layer_ids
        self._is_eagle3 = len(checkpoint.aux_layer_ids) > 0
        self._weights = {
            name.removeprefix("midlayer.").removeprefix("layers.0."): tensor
            for name, tensor in checkpoint.tensors.items()
        }
        self._target_model = target_model
        self._target_weights = target_model.state_dict()
        vocab_ids = DRAFT_VOCAB_IDS if "d2t" in self._weights else slice(None)
        self._weights.setdefault(LM_HEAD, self._target_weights[LM_HEAD][vocab_ids])
        self._weights.setdefault(DRAFT_EMBEDDING, self._target_weights[EMBEDDING])

    def embed_tokens(self, token_ids):
        return self._weights[DRAFT_EMBEDDING][token_ids]

    def apply_lm_head(self, hidden_states):
        return self._apply_linear(hidden_states, "lm_head")

    def compute_features(self, token_ids):
        """Return the target's hidden states in the form that the draft model's `fc` reads."""
        last_layer_outputs = []
        final_norm = self._target_model.model.norm
        with final_norm.register_forward_pre_hook(lambda _, args: last_layer_outputs.extend(args)):
            output = self._target_model(torch.tensor([token_ids]), output_hidden_states=True)
        *layer_inputs, final_hidden_states = output.hidden_states
        if not self._is_eagle3:
            return final_hidden_states[0]
        residuals = [*layer_inputs, *last_layer_outputs]
        aux_hidden_states = [residuals[layer_id][0] for layer_id in self._aux_layer_ids]
        if self._config.get("fc_norm"):
            aux_hidden_states = [
                self._apply_norm(hidden_states, f"fc_norm.{index}")
                for index, hidden_states in enumerate(aux_hidden_states)
            ]
        features = torch.cat(aux_hidden_states, 1)
        if self._config.get("norm_before_fc"):
            features = self._apply_norm(features, "input_norm")
        return features

    def compute_draft_logits(self, features, token_ids, draft_ids):
        """Return the logits after the verified `token_ids` and then the unverified `draft_ids`."""
        hidden_states = features[: len(token_ids) - 1]
        if self._is_eagle3:
            hidden_states = self._apply_linear(hidden_states, "fc")
        input_ids = token_ids[1:]
        for draft_id in draft_ids:
            next_hidden_state, _ = self._run_draft_pass(hidden_states, input_ids)
            hidden_states = torch.cat([hidden_states, next_hidden_state[None]])
            input_ids = [*input_ids, draft_id]
        return self._run_draft_pass(hidden_states, input_ids)[1]

    def grow_greedy_tree(self, features, token_ids, tree):
        """Return the draft tokens of a best-first search, in the order in which it adds them."""
        new_paths = [(1.0, [])]
        candidates = []
        draft_ids = []
        for width in tree.pass_widths:
            for path_probability, path in new_paths:
                logits = self.compute_draft_logits(features, token_ids, path)
                best_logits = logits[self._sort_columns(logits)[: tree.top_k]]
                probabilities = CANDIDATE_CONFIDENCE * best_logits.softmax(0)
                best_ids = self.sort_token_ids(logits).tolist()
                for probability, token_id in zip(probabilities.tolist(), best_ids, strict=False):
                    candidates.append((path_probability * probability, [*path, token_id]))
            candidates.sort(reverse=True)
            new_paths = candidates[:width]
            del candidates[:width]
            draft_ids += [path[-1] for _, path in new_paths]
        return draft_ids

    def sort_token_ids(self, draft_logits):
        """Return the target ids that can be sampled, by decreasing logit."""
        return self._get_target_ids(self._sort_columns(draft_logits))

    def _sort_columns(self, draft_logits):
        columns = draft_logits.argsort(descending=True)
        return columns[self._get_target_ids(columns) < VOCAB_LIMIT]

    def _get_target_ids(self, columns):
        return DRAFT_VOCAB_IDS[columns] if "d2t" in self._weights else columns

    def _run_draft_pass(self, hidden_states, input_ids):
        """Return the last position's output hidden state, and its logits."""
        embeddings = self.embed_tokens(input_ids)
        if not self._is_eagle3:
            inputs = self._apply_linear(torch.cat([embeddings, hidden_states], 1), "fc")
            output = self._run_layer(inputs, residual=inputs)[-1]
            return output, self.apply_lm_head(output)

        normed = self._apply_norm(hidden_states, "hidden_norm")
        inputs = torch.cat([self._apply_norm(embeddings, "input_layernorm"), normed], 1)
        residual = normed if self._config.get("norm_before_residual") else hidden_states
        outputs = self._run_layer(inputs, residual)
        for norm_name in ("layers.1.input_layernorm", "layers.1.hidden_norm"):
            if f"{norm_name}.weight" in self._weights:
                outputs = self._run_layer(self._apply_norm(outputs, norm_name), outputs, 1)
        output = outputs[-1]
        normed_output = self._apply_norm(output, "norm")
        logits = self.apply_lm_head(normed_output)
        return normed_output if self._config.get("norm_output") else output, logits

    def _run_layer(self, inputs, residual, layer_index=0):
        prefix = f"layers.{layer_index}." if layer_index else ""
        hidden_state = residual + self._run_attention(inputs, layer_index, prefix)
        normed = self._apply_norm(hidden_state, f"{prefix}post_attention_layernorm")
        gate = functional.silu(self._apply_linear(normed, f"{prefix}mlp.gate_proj"))
        up = self._apply_linear(normed, f"{prefix}mlp.up_proj")
        return hidden_state + self._apply_linear(gate * up, f"{prefix}mlp.down_proj")

    def _run_attention(self, inputs, layer_index, prefix):
        positions = torch.arange(len(inputs))
        frequencies = DRAFT_CONFIG["rope_theta"] ** -torch.arange(0, 1, 2 / HEAD_SIZE)
        rotations = torch.exp(1j * (positions[:, None] * frequencies))

        def project_heads(name):
            heads = self._apply_linear(inputs, f"{prefix}self_attn.{name}_proj")
            heads = heads.view(len(inputs), -1, HEAD_SIZE).transpose(0, 1)
            if f"{prefix}self_attn.{name}_norm.weight" in self._weights:
                heads = self._apply_norm(heads, f"{prefix}self_attn.{name}_norm")
            return heads

        def apply_rope(heads):
            rotated = torch.complex(*heads.chunk(2, -1)) * rotations
            return torch.cat([rotated.real, rotated.imag], -1)

        layer_config = self._config.get("transformer_layer_config", {})
        sliding_window = layer_config.get("sliding_window", len(inputs))
        layer_types = layer_config.get("layer_types")
        if layer_types and layer_types[layer_index] == "full_attention":
            sliding_window = len(inputs)
        distances = positions[:, None] - positions
        output = functional.scaled_dot_product_attention(
            apply_rope(project_heads("q")),
            apply_rope(project_heads("k")),
            project_heads("v"),
            attn_mask=(distances >= 0) & (distances < sliding_window),
            enable_gqa=True,
        )
        return self._apply_linear(output.transpose(0, 1).flatten(1), f"{prefix}self_attn.o_proj")

    def _apply_norm(self, x, name):
        inverse_rms = (x.square().mean(-1, keepdim=True) + DRAFT_CONFIG["rms_norm_eps"]).rsqrt()
        return x * inverse_rms * self._weights[f"{name}.weight"]

    def _apply_linear(self, x, name):
        return x @ self._weights[f"{name}.weight"].T + self._weights.get(f"{name}.bias", 0)
