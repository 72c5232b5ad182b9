"""Expert parallelism gives the results of the unsharded model. The ranks run as threads."""

import pytest
import torch

from rollout import Engine
from tests.engine.models.test_families import FAMILY_CONFIGS
from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import assert_matches
from tests.utils.models import (
    MOE_CONFIGS,
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_model,
    make_tiny_moe_model,
    save_checkpoint,
)
from tests.utils.quantized_checkpoints import (
    BLOCK_FP8_CONFIG,
    iter_checkpoint_tensors,
    quantize_block_fp8,
    save_quantized_checkpoint,
)
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.rank_weights import make_model_spec, make_rank_weights
from tests.utils.stepping import get_core

OPTIONS = SMALL_ENGINE_OPTIONS | {"placement": "trainer", "tp_size": 2, "ep_size": 2}


@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("gpt_oss", {"num_local_experts": 6}, {"tp_size": 4}),
        ("deepseek_v3", {}, {}),
        ("qwen2_moe", {}, {"speculative_algorithm": "auto", "speculative_num_steps": 2}),
    ],
)
def test_ranks_match_the_model_before_and_after_an_update(tmp_path, model_type, config, options):
    model = make_tiny_model(model_type, **FAMILY_CONFIGS[model_type] | config)
    updated_model = make_tiny_model(model_type, seed=1, **FAMILY_CONFIGS[model_type] | config)
    checkpoint = save_checkpoint(model, tmp_path)
    options = OPTIONS | options

    def check_rank():
        with Engine(checkpoint, **options) as engine:
            assert_matches(engine, model, make_random_prompts(21), max_new_tokens=3)
            engine.release_memory_occupation()
            with engine.awake(updated_model, verify=True):
                assert_matches(engine, updated_model, make_random_prompts(9), max_new_tokens=2)

    run_in_rank_threads(options["tp_size"], check_rank)


def test_each_rank_stores_one_width_shard_of_its_groups_experts():
    spec = make_model_spec("qwen3_moe", **MOE_CONFIGS["qwen3_moe"]).partition_experts(2)
    weights, _ = make_rank_weights(spec, tp_rank=2, tp_size=4)
    names = [f"model.layers.0.mlp.experts.{expert}.up_proj.weight" for expert in range(6)]
    assert [len(weights.table.tensors[name]) for name in names] == [0, 0, 0, 24, 24, 24]


def test_adapter_on_experts_is_merged(tmp_path):
    model = make_tiny_moe_model("mixtral")
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    _, adapter, merged_model = make_lora_adapter(model, 1, [], parameters)
    checkpoint = save_checkpoint(model, tmp_path)

    def check_rank():
        with Engine(checkpoint, **OPTIONS) as engine:
            engine.update_weights_from_adapter(*adapter)
            assert_matches(engine, merged_model, make_random_prompts(9), max_new_tokens=2)

    run_in_rank_threads(2, check_rank)


def test_block_fp8_experts_stay_quantized_if_their_width_is_one_block(tmp_path):
    config = {"num_hidden_layers": 1, "mlp_only_layers": [], "moe_intermediate_size": 128}
    model = make_tiny_moe_model(head_dim=64, **config)
    checkpoint = save_quantized_checkpoint(model, tmp_path, quantize_block_fp8, BLOCK_FP8_CONFIG)
    expected_weights = dict(iter_checkpoint_tensors(model))
    prompts = make_random_prompts(9)
    with Engine(checkpoint, **SMALL_ENGINE_OPTIONS) as reference_engine:
        batch = reference_engine.rollout(prompts, max_new_tokens=8, sampling_seed=0)

    def check_rank():
        with Engine(checkpoint, **OPTIONS) as engine:
            assert get_core(engine).weight_schema.accepts_block_fp8
            for expert in (0, 5):
                name = f"model.layers.0.mlp.experts.{expert}.down_proj.weight"
                weight = torch.tensor(engine.get_weights_by_name(name, truncate_size=1000))
                assert torch.equal(weight, expected_weights[name])
            # Each rank quantizes its own part of the attention output, so the results differ.
            assert (engine.score(batch).logprobs - batch.logprobs).abs().mean() < 0.1

    run_in_rank_threads(2, check_rank)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("qwen3_moe", {"ep_size": 2}, "ep_size=2 must divide tp_size=1"),
        ("qwen3_moe", {"tp_size": 4, "ep_size": 4}, "ep_size=4 must divide the 6 experts"),
        ("llama", {"tp_size": 2, "ep_size": 2}, "ep_size=2 needs a model with experts"),
        ("mixtral", {"tp_size": 2, "ep_size": 2, "model_impl": "transformers"}, "native family"),
    ],
)
def test_invalid_ep_size_raises(tmp_path, model_type, options, message):
    make_tiny_model(model_type, **MOE_CONFIGS.get(model_type, {})).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        Engine(tmp_path, **options)
