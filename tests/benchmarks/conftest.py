import pytest
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.utils.models import REAL_MODEL


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """A tiny model with a real tokenizer, whose vocabulary has every id that the workloads use."""
    directory = tmp_path_factory.mktemp("benchmark-model")
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    tokenizer.save_pretrained(directory)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    LlamaForCausalLM(config).save_pretrained(directory)
    return str(directory)
