"""Mixture-of-experts layers: weight layouts, weight transports, sharding and config errors."""

import json
import random
import time

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from rollout import checksum
from rollout.engine.model_loader.weight_schema import WeightChunk, WeightSchema
from rollout.weight_sync import Receiver, Sender
from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import assert_matches
from tests.utils.models import (
    CONFIG,
    MOE_CONFIGS,
    make_random_prompts,
    make_tiny_moe_model,
    save_checkpoint,
)
from tests.utils.rank_weights import make_model_spec, make_rank_weights
from tests.utils.weight_transports import WEIGHT_TRANSPORTS

ROUTER = "model.layers.0.mlp.gate.weight"
PACKED_GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"
PACKED_DOWN = "model.layers.0.mlp.experts.down_proj"


def make_mixtral_spec(**config):
    return make_model_spec("mixtral", **MOE_CONFIGS["mixtral"] | config)


def write_in_shuffled_buckets(updater, tensors, bucket_bytes):
    shuffled = random.Random(bucket_bytes).sample(list(tensors.items()), len(tensors))
    with Sender("cpu", bucket_bytes) as sender, Receiver(sender.handle, "cpu") as receiver:
        for bucket in sender.pack(shuffled):
            with receiver.read_bucket(bucket) as entries:
                updater.write_chunks(
                    WeightChunk(name=entry.name, rows=rows, first_row=entry.first_row)
                    for entry, rows in entries
                )


@pytest.mark.parametrize("tp_size", [1, 2, 4])
@pytest.mark.parametrize(
    "intermediate_size", [16, 32, 64], ids=["square-gate-up", "square-down", "rectangular"]
)
def test_expert_shards_do_not_depend_on_layout_order_or_bucket_size(
    tmp_path, intermediate_size, tp_size
):
    config = {
        "hidden_size": 32,
        "intermediate_size": intermediate_size,
        "num_attention_heads": 8,
        "num_hidden_layers": 1,
    }
    model = make_tiny_moe_model("mixtral", **config)
    spec = make_mixtral_spec(**config)
    packed = model.state_dict()
    per_expert = load_file(save_checkpoint(model, tmp_path) / "model.safetensors")
    assert PACKED_GATE_UP in packed
    assert "model.layers.0.block_sparse_moe.experts.3.w2.weight" in per_expert

    last_shard = slice(intermediate_size - intermediate_size // tp_size, intermediate_size)
    expected_gate_up = packed[PACKED_GATE_UP].unflatten(1, (2, -1))[:, :, last_shard].flatten(1, 2)
    for tensors, bucket_bytes in (
        (packed, 1024),
        (packed, 5000),
        (packed, 1 << 20),
        (per_expert, 1024),
        (per_expert, 1 << 20),
    ):
        weights, updater = make_rank_weights(spec, tp_rank=tp_size - 1, tp_size=tp_size)
        write_in_shuffled_buckets(updater, tensors, bucket_bytes)
        assert not updater.missing_names
        moe_weights = weights.layers[0].ffn.weights
        assert torch.equal(moe_weights.router, packed[ROUTER])
        assert torch.equal(moe_weights.gate_up, expected_gate_up)
        assert torch.equal(moe_weights.down, packed[PACKED_DOWN][:, :, last_shard])


def measure_update_seconds(tensor_count):
    """Return the CPU time of an update that takes one call for each tensor."""
    # An expert has three tensors in each of the two layers.
    spec = make_mixtral_spec(
        num_local_experts=tensor_count // 6, hidden_size=8, intermediate_size=1
    )
    _, updater = make_rank_weights(spec)
    schema = WeightSchema(spec, torch.float32)
    named_tensors = [(name, torch.zeros(shape)) for name, shape in schema.shapes.items()]
    durations = []
    for _ in range(3):
        start = time.process_time()
        for named_tensor in named_tensors:
            updater.write_chunks(schema.iter_chunks([named_tensor]))
        updater.commit_update()
        durations.append(time.process_time() - start)
    assert updater.version == "2"
    return min(durations)


def test_update_time_is_linear_in_the_tensor_count():
    assert measure_update_seconds(20_000) < 15 * measure_update_seconds(2_000)


@pytest.mark.parametrize("send_weights", WEIGHT_TRANSPORTS, ids=lambda function: function.__name__)
def test_packed_experts_load_through_every_weight_transport(make_engine, tmp_path, send_weights):
    engine = make_engine(save_checkpoint(make_tiny_moe_model(), tmp_path))
    new_model = make_tiny_moe_model(seed=1)
    engine.release_memory_occupation()
    with engine.awake():
        send_weights(engine, new_model, 1, tmp_path / "new")
        assert_matches(engine, new_model)


def test_fp32_router_is_not_rounded_in_a_bf16_engine(make_engine, tmp_path):
    engine = make_engine(save_checkpoint(make_tiny_moe_model(), tmp_path), dtype="bfloat16")
    router = torch.full((6, 128), 1.001)  # rounds to 1 in bfloat16
    engine.update_weights_from_tensor({ROUTER: router})
    assert engine.get_weights_by_name(ROUTER) == router.tolist()

    with Sender("cpu", 1024) as sender:
        for bucket in sender.pack([(ROUTER, -router)], torch.bfloat16):
            engine.update_weights_from_buffer(*msgspec.to_builtins((sender.handle, bucket)))
    assert engine.get_weights_by_name(ROUTER) == (-router).tolist()


@pytest.mark.gpu
def test_captured_graphs_match_a_fresh_engine_bitwise_after_an_update(make_engine, tmp_path):
    def compute_logprobs(engine):
        prompts = make_random_prompts(5, 40)
        batch = engine.rollout(prompts, n=3, max_new_tokens=8, ignore_eos=True, sampling_seed=0)
        return batch.logprobs

    new_model = make_tiny_moe_model(seed=1)
    options = {"device": "cuda", "dtype": "bfloat16"}
    engine = make_engine(save_checkpoint(make_tiny_moe_model(), tmp_path / "old"), **options)
    fresh_engine = make_engine(save_checkpoint(new_model, tmp_path / "new"), **options)
    old_logprobs = compute_logprobs(engine)
    engine.release_memory_occupation()
    with engine.awake(new_model):
        new_logprobs = compute_logprobs(engine)
    assert torch.equal(new_logprobs, compute_logprobs(fresh_engine))
    assert not torch.equal(new_logprobs, old_logprobs)


def test_experts_are_readable_by_packed_and_per_expert_names(make_engine, tmp_path):
    model = make_tiny_moe_model()
    engine = make_engine(save_checkpoint(model, tmp_path))
    gate_up = model.state_dict()[PACKED_GATE_UP]
    assert engine.get_weights_by_name(PACKED_GATE_UP, 2) == gate_up[:2].tolist()
    up_checksum = engine.weight_checksums()["model.layers.0.mlp.experts.5.up_proj.weight"]
    assert up_checksum == checksum(gate_up[5, 48:], torch.float32)


def test_packed_experts_are_rejected_if_transposed_or_sent_to_a_dense_layer(make_engine, tmp_path):
    model = make_tiny_moe_model()
    engine = make_engine(save_checkpoint(model, tmp_path))
    gate_up = model.state_dict()[PACKED_GATE_UP]
    with pytest.raises(ValueError, match=r"gate_up_proj has shape \(6, 128, 96\).*\(6, 96, 128\)"):
        engine.update_weights_from_tensor({PACKED_GATE_UP: gate_up.mT})
    with pytest.raises(ValueError, match=r"no weight named.*layers\.1"):
        engine.update_weights_from_tensor({"model.layers.1.mlp.experts.gate_up_proj": gate_up})


@pytest.mark.parametrize("model_type", MOE_CONFIGS)
def test_lora_on_packed_experts_and_routers_is_merged(make_engine, tmp_path, model_type):
    base = make_tiny_moe_model(model_type, mlp_only_layers=[])
    parameters = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
    peft_model, adapter_arguments, merged_model = make_lora_adapter(base, 1, ["q_proj"], parameters)
    merged_gate_up = merged_model.state_dict()[PACKED_GATE_UP]
    assert not torch.equal(merged_gate_up, base.state_dict()[PACKED_GATE_UP])
    save_checkpoint(base, tmp_path)

    adapter_engine = make_engine(tmp_path)
    adapter_engine.update_weights_from_adapter(*adapter_arguments)
    assert_matches(adapter_engine, merged_model)
    policy_engine = make_engine(tmp_path)
    with policy_engine.awake(peft_model):
        assert_matches(policy_engine, merged_model)


@pytest.mark.parametrize(
    ("config", "tp_size", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, 1, "quant_method='hqq'"),
        ({"num_experts_per_tok": 7}, 1, "num_experts_per_tok=7"),
        ({"decoder_sparse_step": 0}, 1, "decoder_sparse_step"),
        ({"moe_intermediate_size": 49}, 2, "intermediate size of the experts, 49"),
    ],
)
def test_unsupported_moe_config_error_names_the_setting(
    make_engine, tmp_path, config, tp_size, message
):
    values = CONFIG | MOE_CONFIGS["qwen3_moe"] | {"model_type": "qwen3_moe"} | config
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(ValueError, match=message):
        make_engine(tmp_path, tp_size=tp_size)


def test_decoder_sparse_step_and_norm_topk_prob_match_transformers(make_engine, tmp_path):
    model = make_tiny_moe_model(
        decoder_sparse_step=2, num_hidden_layers=4, mlp_only_layers=[3], norm_topk_prob=True
    )
    assert_matches(make_engine(save_checkpoint(model, tmp_path)), model)
