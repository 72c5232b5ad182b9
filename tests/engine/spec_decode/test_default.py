"""When speculative decoding is on without being asked for, and when it falls back."""

import pytest
import torch

from rollout import Engine
from rollout.cli.flags import SubcommandParser, get_struct_arguments
from rollout.engine import cache_sizing
from rollout.engine.config import EngineConfig, parse_engine_config
from tests.utils.assertions import assert_matches
from tests.utils.draft_models import generate_seeded
from tests.utils.models import make_tiny_model, save_checkpoint
from tests.utils.stepping import get_core

FALLBACK_OPTIONS = {"speculative_algorithm": "auto", "speculative_allow_fallback": True}
PROMPTS = [[5, 6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("options", "expected_algorithm"),
    [
        ({"device": "cuda"}, "auto"),
        ({"device": "cuda:1", "mem_fraction_static": 0.3, "max_total_tokens": None}, "auto"),
        ({"device": "cuda", "tp_size": 2, "enable_deterministic_inference": True}, "auto"),
        ({"device": "cpu"}, None),
        ({"device": "cuda", "speculative_algorithm": None}, None),
        ({"device": "cuda", "speculative_algorithm": "none"}, None),
        ({"device": "cuda", "max_total_tokens": 4096}, None),
        ({"device": "cuda", "kv_cache_bytes": 1 << 30}, None),
    ],
    ids=str,
)
def test_default_depends_on_device_and_options(options, expected_algorithm):
    config = parse_engine_config({"model_path": "model"} | options)
    assert config.speculative_algorithm == expected_algorithm
    assert config.speculative_allow_fallback == (expected_algorithm == "auto")


@pytest.mark.parametrize(
    ("flags", "expected_algorithm"), [("", "auto"), ("--speculative-algorithm none", None)]
)
def test_command_line_default(flags, expected_algorithm):
    parser = SubcommandParser("test", None)
    parser.add_engine_flags()
    arguments = parser.parse_args(f"--model model --device cuda {flags}".split())
    config = parse_engine_config(get_struct_arguments(arguments, EngineConfig))
    assert config.speculative_algorithm == expected_algorithm


def test_draft_model_that_fits_is_kept(make_engine):
    assert get_core(make_engine(**FALLBACK_OPTIONS)).speculator is not None


def test_draft_model_that_does_not_fit_gives_a_plain_engine(make_engine, caplog):
    plain_engine = make_engine(kv_cache_bytes=1 << 20)
    engine = make_engine(kv_cache_bytes=1 << 20, **FALLBACK_OPTIONS)
    assert "Speculative decoding is off" in caplog.text
    assert get_core(engine).resolved_config == get_core(plain_engine).resolved_config
    draft_name = "draft.norm.weight"
    hidden_size = engine.weight_shapes["model.norm.weight"][0]
    engine.update_weights_from_tensor([(draft_name, torch.ones(hidden_size))])
    results = generate_seeded(engine, PROMPTS)
    expected = generate_seeded(plain_engine, PROMPTS)
    assert [result["output_ids"] for result in results] == [
        result["output_ids"] for result in expected
    ]


@pytest.mark.parametrize(("min_context_length", "has_draft_model"), [(1 << 20, False), (16, True)])
def test_draft_model_lowers_the_default_context_length_only_to_a_minimum(
    make_engine, monkeypatch, min_context_length, has_draft_model
):
    monkeypatch.setattr(cache_sizing, "MIN_CONTEXT_LENGTH_WITH_DRAFT", min_context_length)
    context_length = 1 << 18
    # A token takes 1,028 bytes, and half as much again with the draft model's layer.
    engine = make_engine(
        json_model_override_args={"max_position_embeddings": context_length},
        max_total_tokens=None,
        max_running_requests=1,
        kv_cache_bytes=1100 * context_length,
        **FALLBACK_OPTIONS,
    )
    assert (get_core(engine).speculator is not None) == has_draft_model
    assert (engine.context_length < context_length) == has_draft_model


def test_draft_memory_is_taken_from_the_default_kv_cache(monkeypatch):
    free_bytes = 60 << 30
    draft_bytes = 10 << 30
    reported_bytes = free_bytes + cache_sizing.GPU_RESERVED_BYTES
    monkeypatch.setattr(cache_sizing, "get_free_bytes", lambda device: reported_bytes)
    budget = cache_sizing.MemoryBudget(
        config=EngineConfig(model_path="model"), device=torch.device("cuda"), fixed_bytes=0
    )
    cache_bytes = budget.add_draft_bytes(draft_bytes).get_cache_bytes()
    assert cache_bytes + draft_bytes == free_bytes // 2


@pytest.mark.parametrize(
    ("model_type", "model_config"),
    [
        ("qwen3", {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64}),
    ],
    ids=["head count does not divide hidden size", "embedding is smaller than hidden size"],
)
def test_default_draft_model_supports_unusual_target_shapes(
    make_engine, tmp_path, model_type, model_config
):
    model = make_tiny_model(model_type, **model_config)
    engine = make_engine(
        save_checkpoint(model, tmp_path),
        speculative_num_steps=2,
        speculative_training_share=0,
        **FALLBACK_OPTIONS,
    )
    assert assert_matches(engine, model, PROMPTS, max_new_tokens=4).report.draft_checks > 0


def test_embedding_model_has_no_draft_model(make_engine):
    assert get_core(make_engine(is_embedding=True, **FALLBACK_OPTIONS)).speculator is None


@pytest.mark.gpu
def test_gpu_engine_speculates_within_its_memory_fraction(checkpoint):
    memory_fraction = 0.1
    torch.cuda.reset_peak_memory_stats()
    reserved_bytes = torch.cuda.memory_reserved()
    with Engine(checkpoint, mem_fraction_static=memory_fraction) as engine:
        generate_seeded(engine, PROMPTS, max_new_tokens=64)
        engine.train_draft(0.5)
        region = get_core(engine)._pool_sizer._region  # Torch does not count this memory.
        kv_bytes = region.get_size_bytes(region.slab_count)
    _, total_bytes = torch.cuda.mem_get_info()
    peak_bytes = torch.cuda.max_memory_reserved() - reserved_bytes + kv_bytes
    assert peak_bytes < memory_fraction * total_bytes
