"""Small tokenizers with the three kinds of decoder that the supported models use."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
SAMPLE_TEXT = "I drink green tea.  Naïve 日本語, 한국어 and 😀 (x);\n\nf(x); \ufffd"
CHAT_TEMPLATE = "<s>{% for message in messages %}{{ message.content }}{% endfor %}:"


def make_byte_level_tokenizer():
    """A tokenizer like Qwen's and Llama 3's, some of whose tokens are parts of characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=295,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([SAMPLE_TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def make_byte_fallback_tokenizer(byte_values=range(256)):
    """A tokenizer like Llama 2's and Mistral's, which drops the space that starts a text."""
    byte_tokens = [f"<0x{value:02X}>" for value in byte_values]
    words = ["▁green", "▁tea", "▁▁", ");", "é"]
    tokens = [*SPECIAL_TOKENS, *byte_tokens, "▁", *map(chr, range(33, 127)), *words]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    return LlamaTokenizer(vocab=vocab, merges=[], add_bos_token=True, chat_template=CHAT_TEMPLATE)


def make_metaspace_tokenizer():
    """A SentencePiece tokenizer without byte fallback."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=SPECIAL_TOKENS, show_progress=False)
    tokenizer.train_from_iterator([SAMPLE_TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
