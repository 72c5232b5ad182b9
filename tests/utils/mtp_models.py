"""Random MTP heads that consist of transformers' modules, under each family's checkpoint names."""

import copy
from typing import NamedTuple

import torch
from transformers.modeling_layers import MtpLayer

from tests.utils.models import EMBEDDING, HIDDEN_SIZE, LM_HEAD


class MtpNames(NamedTuple):
    """The checkpoint's name for each module of transformers' `MtpLayer`."""

    mtp_block: str
    enorm: str
    hnorm: str
    eh_proj: str
    post_norm: str


QWEN_NAMES = MtpNames(
    mtp_block="mtp.layers.0",
    enorm="mtp.pre_fc_norm_embedding",
    hnorm="mtp.pre_fc_norm_hidden",
    eh_proj="mtp.fc",
    post_norm="mtp.norm",
)
MIMO_NAMES = MtpNames(
    mtp_block="model.mtp_layers.0",
    enorm="model.mtp_layers.0.token_layernorm",
    hnorm="model.mtp_layers.0.hidden_layernorm",
    eh_proj="model.mtp_layers.0.input_proj",
    post_norm="model.mtp_layers.0.final_layernorm",
)
NEXTN_NAMES = MtpNames(
    mtp_block="model.layers.2",
    enorm="model.layers.2.enorm",
    hnorm="model.layers.2.hnorm",
    eh_proj="model.layers.2.eh_proj",
    post_norm="model.layers.2.shared_head.norm",
)


class MtpReference:
    """Drafts for `model` without a KV cache. Position t pairs hidden state t with token t + 1."""

    def __init__(self, model_type, model, seed=0):
        self._model = model
        decoder = model.model
        config = copy.deepcopy(model.config)
        config.mtp_hidden_states_first = model_type == "mimo"
        layer_index = max(
            index for index, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn")
        )
        layer_class = type(decoder.layers[layer_index])
        self._head = MtpLayer(config, layer_class, type(decoder.norm), layer_index).eval()
        self._names = MIMO_NAMES if model_type == "mimo" else NEXTN_NAMES
        if model_type.startswith("qwen3"):
            self._names = QWEN_NAMES
        norm_mean = 0 if self._names is QWEN_NAMES else 1
        generator = torch.Generator().manual_seed(100 + seed)
        for name, weight in self._head.state_dict().items():
            if weight.ndim >= 2:
                weight.normal_(0, 1.5 * weight.shape[-1] ** -0.5, generator=generator)
            else:
                weight.normal_(norm_mean if "norm" in name else 0, 0.25, generator=generator)

    def get_checkpoint_tensors(self):
        tensors = {}
        for name, weight in self._head.state_dict().items():
            module, _, local_name = name.partition(".")
            tensors[f"{getattr(self._names, module)}.{local_name}"] = weight
        if self._names is NEXTN_NAMES:
            weights = self._model.state_dict()
            tensors["model.layers.2.embed_tokens.weight"] = weights[EMBEDDING].clone()
            tensors["model.layers.2.shared_head.head.weight"] = weights[LM_HEAD].clone()
        return tensors

    def pass_embeddings_through(self):
        """Make the head predict like a model whose hidden state is its token's embedding."""
        halves = self._head.eh_proj.weight.data.split(HIDDEN_SIZE, dim=1)
        embedding_half = halves[1] if self._names is MIMO_NAMES else halves[0]
        embedding_half += 10 * torch.eye(HIDDEN_SIZE)
        self._head.post_norm.load_state_dict(self._model.model.norm.state_dict())

    @torch.no_grad()
    def compute_draft_logits(self, token_ids, draft_ids):
        """Return the logits after the verified `token_ids` and then the unverified `draft_ids`."""
        hidden_states = self._model.model(torch.tensor([token_ids[:-1]])).last_hidden_state
        input_ids = token_ids[1:]
        for draft_id in draft_ids:
            outputs = self._run_head(input_ids, hidden_states)
            hidden_states = torch.cat([hidden_states, outputs[:, -1:]], dim=1)
            input_ids = [*input_ids, draft_id]
        return self._model.lm_head(self._run_head(input_ids, hidden_states))[0, -1]

    def _run_head(self, input_ids, hidden_states):
        decoder = self._model.model
        token_count = len(input_ids)
        positions = torch.arange(token_count)[None]
        causal_mask = torch.full((1, 1, token_count, token_count), -torch.inf).triu(1)
        return self._head(
            decoder.embed_tokens(torch.tensor([input_ids])),
            hidden_states,
            decoder.rotary_emb(hidden_states, positions),
            causal_mask,
            positions,
            None,
        )
