"""Qwen3.5's weights arrive by every route, under the names of both of its model classes."""

from types import SimpleNamespace

import pytest
import torch

from rollout import Engine
from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import assert_matches
from tests.utils.hybrid_models import make_tiny_hybrid_model
from tests.utils.models import SMALL_ENGINE_OPTIONS, make_random_prompts, save_checkpoint
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.weight_transports import WEIGHT_TRANSPORTS, send_policy

PROMPTS = make_random_prompts(18)


def get_multimodal_weights(model):
    """Return the weights as a checkpoint of the multimodal class has them, with its MTP head."""
    weights = {
        name.replace("model.", "model.language_model.", 1): weight
        for name, weight in model.state_dict().items()
    }
    return weights | {
        "mtp.fc.weight": torch.ones(4, 8),
        "mtp.layers.0.mlp.experts.gate_up_proj": torch.ones(2, 4, 4),
        "model.visual.merger.norm.weight": torch.ones(4),
    }


@pytest.fixture(scope="module")
def policies():
    config = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 2,
    }
    return [make_tiny_hybrid_model("qwen3_5_moe_text", seed, **config) for seed in range(2)]


@pytest.fixture(scope="module")
def two_workers(policies, tmp_path_factory):
    """Buckets are smaller than the largest weights, so every update splits some weights."""
    path = save_checkpoint(policies[0], tmp_path_factory.mktemp("hybrid"))
    with Engine(path, **SMALL_ENGINE_OPTIONS, tp_size=2, weight_bucket_bytes=60_000) as engine:
        yield engine


@pytest.mark.slow
@pytest.mark.parametrize("send_weights", WEIGHT_TRANSPORTS)
def test_both_name_forms_update_two_ranks(two_workers, policies, send_weights, tmp_path):
    multimodal_policy = SimpleNamespace(state_dict=lambda: get_multimodal_weights(policies[1]))
    if send_weights is send_policy:
        multimodal_policy = multimodal_policy.state_dict()
    send_weights(two_workers, multimodal_policy, 2, tmp_path / "multimodal")
    assert_matches(two_workers, policies[1], PROMPTS, max_new_tokens=2)
    send_weights(two_workers, policies[0], 2, tmp_path / "text")
    assert_matches(two_workers, policies[0], PROMPTS, max_new_tokens=2)


@pytest.mark.slow
def test_adapter_on_the_split_projections_updates_two_ranks(two_workers, policies):
    targets = ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"]
    _, adapter_arguments, merged_model = make_lora_adapter(policies[0], seed=0, targets=targets)
    two_workers.update_weights_from_tensor(policies[0])
    two_workers.update_weights_from_adapter(*adapter_arguments)
    assert_matches(two_workers, merged_model, PROMPTS, n=2, temperature=1, max_new_tokens=16)


def test_interleaved_projections_are_sharded_by_key_head(tmp_path):
    model = make_tiny_hybrid_model("qwen3_next")
    path = save_checkpoint(model, tmp_path)

    def check_rank():
        with Engine(path, **SMALL_ENGINE_OPTIONS, tp_size=2, placement="trainer") as engine:
            assert_matches(engine, model, PROMPTS, max_new_tokens=2)

    run_in_rank_threads(2, check_rank)
