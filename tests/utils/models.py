"""Tiny transformers models, a matching tokenizer, and weights that produce chosen logits."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_ENGINE_OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "max_total_tokens": 4096,
    "max_running_requests": 64,
    "chunked_prefill_size": 512,
    "random_seed": 0,
}
VOCAB_SIZE = 128
HIDDEN_SIZE = VOCAB_SIZE  # `set_logits` uses an identity matrix as the embedding
CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
MOE_CONFIGS = {
    # A dense layer between two MoE layers.
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
}
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
NORM = "model.norm.weight"

# The last two entries are the UTF-8 bytes of "é".
TOKEN_STRINGS = [*map(chr, range(32, 127)), "\n", "ab", "cd", "<0xC3>", "<0xA9>"]
BOS = 100
PAD = 101
EOS = 102
VOCAB_LIMIT = 103
UNREACHABLE_LOGIT = -100.0


def make_tiny_model(model_type="llama", seed=0, **config):
    """Return a model with non-trivial norms and biases, whose logits are far from uniform."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **CONFIG | config))
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.ndim >= 2:
            weight.normal_(0, 1.5 * weight.shape[-1] ** -0.5, generator=generator)
        else:
            weight.normal_(1 if "norm" in name else 0, 0.25, generator=generator)
    return model


def make_tiny_moe_model(model_type="qwen3_moe", seed=0, **config):
    return make_tiny_model(model_type, seed, **MOE_CONFIGS[model_type] | config)


def make_tiny_tokenizer():
    """Return a tokenizer with 100 base tokens and 3 added ones, fewer than `VOCAB_SIZE`."""
    vocab = {token: token_id for token_id, token in enumerate(TOKEN_STRINGS)}
    tokenizer = Tokenizer(models.BPE(vocab, [("a", "b"), ("c", "d")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "<pad>", "</s>"])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    chat_template = (
        "<s>{% for m in messages %}{{ m.role + ':' + m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        chat_template=chat_template,
    )


def save_checkpoint(model, directory, tokenizer=None, **save_options):
    model.save_pretrained(directory, **save_options)
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)
    return directory


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def get_token_ids(*token_strings):
    return [TOKEN_STRINGS.index(token) for token in token_strings]


def make_random_prompts(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(len(TOKEN_STRINGS), size=length).tolist() for length in lengths]


def set_logits(engine, table):
    """Update the weights so that the logits after a token are `table[token]`, in any context.

    A one-dimensional `table` gives the same logits after every token.
    """
    weights = {
        name: torch.ones(shape) if "norm" in name else torch.zeros(shape)
        for name, shape in engine.weight_shapes.items()
    }
    weights[EMBEDDING] = torch.eye(VOCAB_SIZE) * HIDDEN_SIZE**0.5
    weights[LM_HEAD] = table.expand(VOCAB_SIZE, VOCAB_SIZE).T / HIDDEN_SIZE**0.5
    engine.update_weights_from_tensor(weights)


def make_sparse_logits(logits):
    """Return a row of logits in which only the ids in the dict `logits` can be sampled."""
    row = torch.full((VOCAB_SIZE,), UNREACHABLE_LOGIT)
    row[list(logits)] = torch.tensor(list(logits.values()), dtype=torch.float32)
    return row


def force_token_sequence(engine, tokens):
    """Make the model follow each of these distinct tokens with the next, and repeat the last."""
    table = torch.full((VOCAB_SIZE, VOCAB_SIZE), UNREACHABLE_LOGIT)
    next_tokens = [*tokens[1:], tokens[-1]]
    table[tokens, next_tokens] = 0
    set_logits(engine, table)
