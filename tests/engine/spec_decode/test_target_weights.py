"""A draft model keeps its own embedding and LM head if the target has no checkpoint to compare."""

from tests.utils.assertions import assert_matches
from tests.utils.dflash_formats import (
    DFLASH_FORMATS,
    DRAFT_EMBEDDING,
    TARGET_LAYER_COUNT,
    TARGET_VOCAB_SIZE,
)
from tests.utils.draft_models import CHAIN_OPTIONS
from tests.utils.models import make_random_prompts, make_tiny_model


def test_draft_model_with_own_embedding_serves_a_model_in_memory(make_engine, tmp_path):
    model = make_tiny_model(num_hidden_layers=TARGET_LAYER_COUNT, vocab_size=TARGET_VOCAB_SIZE)
    draft_format = DFLASH_FORMATS["deepspec"]
    engine = make_engine(model, **draft_format.write_files(tmp_path), **CHAIN_OPTIONS)
    batch = assert_matches(engine, model, make_random_prompts(5), max_new_tokens=4)
    assert batch.report.draft_checks > 0
    expected_rows = draft_format.make_tensors()[DRAFT_EMBEDDING][:1].tolist()
    assert engine.get_weights_by_name(f"draft.{DRAFT_EMBEDDING}", 1) == expected_rows
