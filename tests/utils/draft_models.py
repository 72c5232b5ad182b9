"""Draft checkpoints of a chosen quality, their target model, and helpers to compare outputs."""

import itertools
import json
import math

import torch
from safetensors.torch import save_file

from rollout.engine.spec_decode.controller import SpeculationController
from rollout.engine.spec_decode.eagle.drafter import EagleDrafter
from rollout.kernels.hashing import compute_prefix_hashes
from rollout.kernels.tables import PADDING_INDEX
from tests.utils.assertions import assert_close
from tests.utils.models import (
    CONFIG,
    EMBEDDING,
    EOS,
    HIDDEN_SIZE,
    LM_HEAD,
    NORM,
    VOCAB_SIZE,
    make_tiny_model,
)

AUX_LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"
DRAFT_CONFIG = CONFIG | {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000.0,
}
DRAFT_NOISE_SCALES = {"good": 0.08, "poor": 0.6, "random": 30.0}
# Draft tokens then depend only on the draft weights and on the request.
UNBIASED_OPTIONS = {"speculative_disable_ngram_bias": True}
CHAIN_OPTIONS = {"speculative_num_steps": 3}
TREE_OPTIONS = {
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 3,
    "speculative_num_draft_tokens": 8,
}
# The draft model is trainable, but is trained only by `train_draft`.
MANUAL_TRAINING_OPTIONS = {
    "speculative_algorithm": "auto",
    "speculative_training_share": 0,
    **UNBIASED_OPTIONS,
}
# One entry for each sampling feature that verification has to respect.
SAMPLING_VARIANTS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1.5, "top_k": 5, "min_p": 0.2},
    {"repetition_penalty": 1.8, "temperature": 0.3},
    {"presence_penalty": -1.5, "frequency_penalty": 0.7},
    {"logit_bias": {3: 3.0, 4: -math.inf}},
    {"min_new_tokens": 6, "ignore_eos": False, "logit_bias": {EOS: 5.0}},
]


def make_predictable_model(model_type="llama", **config):
    """Return a model whose next token depends mostly, but not only, on the last token."""
    model = make_tiny_model(model_type, **config)
    model.state_dict()[EMBEDDING].mul_(100)
    return model


def make_random_tensors(shapes, scale=1.0):
    """Return seeded vectors near 1, and matrices that multiply a norm by about `scale`."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = 1 + noise / 4 if noise.ndim == 1 else noise * scale * shape[1] ** -0.5
    return tensors


def get_layer_shapes(prefix, qkv_input_size, kv_size=HIDDEN_SIZE // 2):
    intermediate_size = CONFIG["intermediate_size"]
    shapes = {
        "self_attn.q_proj": (HIDDEN_SIZE, qkv_input_size),
        "self_attn.k_proj": (kv_size, qkv_input_size),
        "self_attn.v_proj": (kv_size, qkv_input_size),
        "self_attn.o_proj": (HIDDEN_SIZE, HIDDEN_SIZE),
        "mlp.gate_proj": (intermediate_size, HIDDEN_SIZE),
        "mlp.up_proj": (intermediate_size, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, intermediate_size),
        "post_attention_layernorm": (HIDDEN_SIZE,),
    }
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def get_eagle3_shapes(
    prefix="midlayer.", draft_vocab_size=VOCAB_SIZE, aux_layer_count=3, kv_size=HIDDEN_SIZE // 2
):
    return get_layer_shapes(prefix, 2 * HIDDEN_SIZE, kv_size) | {
        f"{prefix}input_layernorm.weight": (HIDDEN_SIZE,),
        f"{prefix}hidden_norm.weight": (HIDDEN_SIZE,),
        "norm.weight": (HIDDEN_SIZE,),
        "fc.weight": (HIDDEN_SIZE, aux_layer_count * HIDDEN_SIZE),
        LM_HEAD: (draft_vocab_size, HIDDEN_SIZE),
    }


def write_checkpoint_files(directory, config, tensors):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, directory / "model.safetensors")
    return str(directory)


def write_draft_checkpoint(directory, model, noise_scale):
    """Write an EAGLE-3 checkpoint for a model from `make_predictable_model`.

    Each token attends to itself, which passes its embedding to the target's LM head. The noise
    makes a draft token depend on every other input too.
    """
    tensors = make_random_tensors(get_eagle3_shapes(kv_size=HIDDEN_SIZE), noise_scale)
    identity = torch.eye(HIDDEN_SIZE)
    for name, gain in (("q", 1.3), ("k", 1.3), ("v", 1)):
        tensors[f"midlayer.self_attn.{name}_proj.weight"][:, :HIDDEN_SIZE] += gain * identity
    tensors["midlayer.self_attn.o_proj.weight"] += identity
    tensors["midlayer.input_layernorm.weight"].fill_(1)
    tensors["fc.weight"] /= 8
    tensors["norm.weight"] = model.state_dict()[NORM]
    tensors[LM_HEAD] = model.state_dict()[LM_HEAD]
    config = DRAFT_CONFIG | {
        "num_key_value_heads": CONFIG["num_attention_heads"],
        AUX_LAYER_IDS_KEY: [0, 1, 2],
    }
    return write_checkpoint_files(directory, config, tensors)


def make_draft_options(path):
    return {
        "speculative_algorithm": "EAGLE3",
        "speculative_draft_model_path": str(path),
        **UNBIASED_OPTIONS,
    }


def generate_seeded(engine, prompts, per_prompt_params=None, top_logprobs_num=None, **sampling):
    """Generate with a fixed seed, so that every engine is expected to return the same samples."""
    common_params = {"max_new_tokens": 20, "ignore_eos": True, "sampling_seed": 7} | sampling
    params = [common_params | overrides for overrides in per_prompt_params or [{}] * len(prompts)]
    return engine.generate(
        None, params, prompts, return_logprob=True, top_logprobs_num=top_logprobs_num
    )


def get_meta_info(results, key):
    return [result["meta_info"][key] for result in results]


def get_verify_counts(results):
    return get_meta_info(results, "spec_verify_ct")


def compute_acceptance_length(results):
    """Return the mean number of generated tokens per verification step."""
    return sum(get_meta_info(results, "completion_tokens")) / sum(get_verify_counts(results))


def _get_output_logprobs(results):
    entries_by_result = get_meta_info(results, "output_token_logprobs")
    return [logprob for entries in entries_by_result for logprob, _, _ in entries]


def assert_same_samples(actual, expected):
    for key in ("output_ids", "text"):
        assert [result[key] for result in actual] == [result[key] for result in expected]
    assert get_meta_info(actual, "finish_reason") == get_meta_info(expected, "finish_reason")
    assert_close(_get_output_logprobs(actual), _get_output_logprobs(expected))


def assert_same_samples_and_verify_counts(actual, expected):
    assert_same_samples(actual, expected)
    assert get_verify_counts(actual) == get_verify_counts(expected)


def assert_same_tensors(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def cycle_draft_trees(monkeypatch):
    """Make controllers cycle through their trees, since their real choice depends on timing."""
    call_indices = itertools.count()
    choose_tree = SpeculationController.choose_tree

    def choose_next_tree(self, row_count, kv_token_count):
        choose_tree(self, row_count, kv_token_count)
        return self.candidate_trees[next(call_indices) % len(self.candidate_trees)]

    monkeypatch.setattr(SpeculationController, "choose_tree", choose_next_tree)


def record_drafts(monkeypatch):
    """Return a dict that receives each CPU step's draft tokens, keyed by (seed, prefix hash)."""
    drafts = {}
    propose_tokens = EagleDrafter.propose_tokens

    def propose_and_record(self, tree, tokens, make_attention):
        propose_tokens(self, tree, tokens, make_attention)
        request_state = self.step_buffers.request_state
        token_ids, rows, prefix_hashes = (
            column.view(tree.node_count, -1).T
            for column in (tokens.token_id, tokens.row, tokens.prefix_hash)
        )
        for index in (rows != PADDING_INDEX).all(1).nonzero()[:, 0]:
            seed = int(request_state.seed[rows[index, 0]])
            drafts[seed, int(prefix_hashes[index, 0])] = token_ids[index, 1:].tolist()

    monkeypatch.setattr(EagleDrafter, "propose_tokens", propose_and_record)
    return drafts


def get_drafts_by_prefix_length(drafts, token_ids):
    """Select the drafts of one sequence from the result of `record_drafts`."""
    drafts_by_hash = {prefix_hash: draft_ids for (_, prefix_hash), draft_ids in drafts.items()}
    return {
        length: drafts_by_hash[prefix_hash]
        for length, prefix_hash in enumerate(compute_prefix_hashes(token_ids).tolist(), start=1)
        if prefix_hash in drafts_by_hash
    }
