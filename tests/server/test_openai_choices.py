"""Conversion of results to OpenAI choices."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout.engine.detokenizer import TokenBytesCache
from rollout.server.openai_choices import ChatChoiceBuilder
from rollout.server.openai_protocol import ChatCompletionRequest


def test_token_bytes_of_byte_level_vocabulary_join_to_text():
    vocab = {token: index for index, token in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    builder = ChatChoiceBuilder(
        index=0,
        prompt_ids=[],
        request=ChatCompletionRequest(messages=[], logprobs=True),
        token_bytes=TokenBytesCache(PreTrainedTokenizerFast(tokenizer_object=tokenizer)),
    )
    text = " é\n漢\ufffd"
    token_ids = tokenizer.encode(text).ids
    meta_info = {
        "finish_reason": {"type": "length"},
        "output_token_logprobs": [(0.0, token_id, None) for token_id in token_ids],
    }
    choice = builder.build_choice({"text": text, "output_ids": token_ids, "meta_info": meta_info})
    tokens = choice["logprobs"]["content"]
    assert b"".join(bytes(token["bytes"]) for token in tokens) == text.encode()
