"""`routed_experts` equals the routing of transformers, under the weights that saw each token."""

import asyncio

import numpy as np
import pytest
import torch

from tests.utils.assertions import assert_matches, get_samples
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    TREE_OPTIONS,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.models import (
    MOE_CONFIGS,
    TOKEN_STRINGS,
    make_random_prompts,
    make_tiny_moe_model,
    make_tiny_tokenizer,
    save_checkpoint,
)

LAST_ROUTER = "model.layers.2.mlp.gate.weight"
PRINTABLE_TOKEN_COUNT = 95


@pytest.fixture(scope="module")
def moe_model():
    return make_tiny_moe_model()


@pytest.fixture(scope="module")
def moe_checkpoint(moe_model, tmp_path_factory):
    return save_checkpoint(moe_model, tmp_path_factory.mktemp("moe"), make_tiny_tokenizer())


@pytest.fixture
def make_moe_engine(make_engine, moe_checkpoint):
    """Starts engines that record routed experts."""

    def start_engine(model_path=moe_checkpoint, **options):
        return make_engine(model_path, enable_return_routed_experts=True, **options)

    return start_engine


@torch.no_grad()
def compute_routed_experts(model, token_ids):
    """Return [tokens - 1, layers, top_k] expert ids, with zeros for dense layers."""
    top_k = model.config.num_experts_per_tok
    layers = model.model.layers
    moe_layer_indices = [
        index for index, layer in enumerate(layers) if hasattr(layer.mlp, "experts")
    ]
    output = model.model(torch.tensor([token_ids]), output_router_logits=True)
    routed_experts = np.zeros((len(token_ids) - 1, len(layers), top_k), np.uint8)
    for index, router_logits in zip(moe_layer_indices, output.router_logits, strict=True):
        routed_experts[:, index] = router_logits[:-1].topk(top_k).indices
    return routed_experts


def assert_routed_experts_equal(actual, model, token_ids):
    np.testing.assert_array_equal(actual, compute_routed_experts(model, token_ids), strict=True)


def assert_routing_matches(engine, model, prompts, **sampling):
    """Run a rollout, check its logprobs and routed experts, and return its report."""
    batch = assert_matches(engine, model, prompts, return_routed_experts=True, **sampling)
    for actual, (prompt, response, _) in zip(batch.routed_experts, get_samples(batch), strict=True):
        assert_routed_experts_equal(actual, model, prompt + response)
    return batch.report


def test_routing_matches_with_chunked_prefill_prefix_cache_preemption_and_release(
    make_moe_engine, moe_model, device
):
    engine = make_moe_engine(device=device, chunked_prefill_size=32, max_total_tokens=256)
    prompts = make_random_prompts(1, 75)
    # This request fills the prefix cache without asking for routed experts.
    assert_matches(engine, moe_model, prompts)
    report = assert_routing_matches(engine, moe_model, prompts, n=3, temperature=1)
    assert report.cached_tokens >= 3 * 64

    other_prompts = make_random_prompts(10, 20, seed=2)
    report = assert_routing_matches(engine, moe_model, other_prompts, max_new_tokens=130)
    assert report.preemptions > 0

    engine.release_memory_occupation()
    new_model = make_tiny_moe_model(seed=1)
    with engine.awake(new_model):
        assert_routing_matches(engine, new_model, prompts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((model_type, {}) for model_type in MOE_CONFIGS),
        pytest.param("qwen3_moe", {"device": "cuda", "gpu_ids": [0, 0]}, marks=pytest.mark.gpu),
    ],
)
def test_tensor_parallel_routing_matches_before_and_after_a_bucketed_update(
    make_moe_engine, tmp_path, model_type, options
):
    old_model = make_tiny_moe_model(model_type)
    new_model = make_tiny_moe_model(model_type, seed=1)
    engine = make_moe_engine(
        save_checkpoint(old_model, tmp_path), tp_size=2, weight_bucket_bytes=20_000, **options
    )
    assert_routing_matches(engine, old_model, make_random_prompts(5, 40), n=2, temperature=1)
    with engine.awake(new_model, verify=True):
        assert_routing_matches(engine, new_model, make_random_prompts(5, 40))
        result = engine.generate(
            input_ids=[1], sampling_params={"max_new_tokens": 0}, return_routed_experts=True
        )
    config = new_model.config
    expected_shape = (0, config.num_hidden_layers, config.num_experts_per_tok)
    assert result["meta_info"]["routed_experts"].shape == expected_shape


@pytest.mark.parametrize(
    ("tree_options", "device"),
    [
        (CHAIN_OPTIONS, "cpu"),
        (TREE_OPTIONS, "cpu"),
        pytest.param(TREE_OPTIONS, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_routing_includes_accepted_draft_tokens_only(
    make_moe_engine, tmp_path, tree_options, device
):
    model = make_predictable_model("qwen3_moe", **MOE_CONFIGS["qwen3_moe"])
    draft_path = write_draft_checkpoint(tmp_path / "draft", model, noise_scale=0.3)
    engine = make_moe_engine(
        save_checkpoint(model, tmp_path / "model"),
        device=device,
        page_size=4,
        **make_draft_options(draft_path),
        **tree_options,
    )
    report = assert_routing_matches(
        engine, model, make_random_prompts(3, 21), n=2, temperature=1, max_new_tokens=30
    )
    assert 0.3 * report.draft_checks < report.accepted_drafts < 2.7 * report.draft_checks


def test_routing_matches_after_draft_training(make_moe_engine, moe_model):
    engine = make_moe_engine(
        speculative_algorithm="auto", speculative_training_share=0, **CHAIN_OPTIONS
    )
    prompts = make_random_prompts(40)
    assert_routing_matches(engine, moe_model, prompts, temperature=1)
    engine.train_draft(0)
    assert assert_routing_matches(engine, moe_model, prompts, temperature=1).draft_checks > 0


def test_routing_omits_the_last_token_after_a_stop_string_or_empty_output(
    make_moe_engine, moe_model
):
    engine = make_moe_engine()
    [prompt] = make_random_prompts(20)
    greedy = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 12}
    output_ids = engine.generate(input_ids=prompt, sampling_params=greedy)["output_ids"]
    stop_token_id = next(token for token in output_ids[2:] if token < PRINTABLE_TOKEN_COUNT)
    for stop_params in ({"stop": TOKEN_STRINGS[stop_token_id]}, {"max_new_tokens": 0}):
        result = engine.generate(
            input_ids=prompt, sampling_params=greedy | stop_params, return_routed_experts=True
        )
        assert len(result["output_ids"]) < 12
        actual = result["meta_info"]["routed_experts"]
        assert_routed_experts_equal(actual, moe_model, prompt + result["output_ids"])


async def start_stream(engine, input_ids, max_new_tokens):
    params = {"max_new_tokens": max_new_tokens, "ignore_eos": True, "stream_interval": 1}
    return await engine.async_generate(
        input_ids=input_ids, sampling_params=params, stream=True, return_routed_experts=True
    )


@pytest.mark.parametrize("pause_mode", ["retract", "in_place"])
def test_tokens_processed_before_a_router_update_keep_their_routing(
    make_moe_engine, moe_model, pause_mode
):
    engine = make_moe_engine()
    [prompt] = make_random_prompts(20)
    # Changing only the last layer's router leaves the KV cache valid for both models.
    new_model = make_tiny_moe_model()
    new_router = new_model.state_dict()[LAST_ROUTER].neg_()

    async def generate_across_update():
        stream = await start_stream(engine, prompt, max_new_tokens=200)
        assert "routed_experts" not in (await anext(stream))["meta_info"]
        engine.pause_generation(pause_mode)
        engine.update_weights_from_tensor({LAST_ROUTER: new_router})
        engine.continue_generation()
        return [chunk async for chunk in stream][-1]

    result = asyncio.run(generate_across_update())
    token_ids = prompt + result["output_ids"]
    old_version_span, _ = result["meta_info"]["weight_versions"]
    old_token_count = len(prompt) + old_version_span["end"] - 1
    old_routing = compute_routed_experts(moe_model, token_ids)
    new_routing = compute_routed_experts(new_model, token_ids)
    assert (old_routing != new_routing).any((1, 2)).all()
    expected = np.concatenate([old_routing[:old_token_count], new_routing[old_token_count:]])
    np.testing.assert_array_equal(result["meta_info"]["routed_experts"], expected)


def test_aborted_request_returns_the_routing_of_its_processed_tokens(make_moe_engine, moe_model):
    engine = make_moe_engine(max_running_requests=1)
    prompts = make_random_prompts(20, 9)

    async def generate_and_abort():
        stream = await start_stream(engine, prompts, max_new_tokens=400)
        await anext(stream)
        engine.abort_request(abort_all=True)
        return {chunk["index"]: chunk async for chunk in stream}

    results = asyncio.run(generate_and_abort())
    running_result = results[0]
    assert running_result["meta_info"]["finish_reason"]["type"] == "abort"
    actual = running_result["meta_info"]["routed_experts"]
    assert_routed_experts_equal(actual, moe_model, prompts[0] + running_result["output_ids"])
    assert results[1]["meta_info"]["routed_experts"].shape == (0, 3, 3)


def test_continued_partial_group_keeps_its_earlier_routing(make_moe_engine, moe_model):
    engine = make_moe_engine()
    prompts = make_random_prompts(9, 20)
    per_prompt_params = [{"max_new_tokens": 2}, {"max_new_tokens": 200}]
    [partial_group] = engine.rollout(
        prompts, per_prompt_params, ignore_eos=True, enough=1, return_routed_experts=True
    ).unfinished
    new_model = make_tiny_moe_model(seed=1)
    engine.update_weights_from_tensor(new_model)
    batch = engine.rollout([], unfinished=[partial_group], return_routed_experts=True)

    token_ids = prompts[1] + batch.response_ids[0].tolist()
    old_token_count = len(prompts[1]) + int((batch.token_versions == 0).sum()) - 1
    old_routing = compute_routed_experts(moe_model, token_ids)
    new_routing = compute_routed_experts(new_model, token_ids)
    expected = np.concatenate([old_routing[:old_token_count], new_routing[old_token_count:]])
    assert batch.versions == ["0", "1"]
    np.testing.assert_array_equal(batch.routed_experts[0], expected)


def test_routed_experts_require_the_engine_option_and_an_moe_model(
    make_engine, make_moe_engine, moe_checkpoint
):
    with pytest.raises(ValueError, match="enable_return_routed_experts"):
        make_engine(moe_checkpoint).rollout([1], return_routed_experts=True)
    with pytest.raises(ValueError, match="needs a model with experts"):
        make_engine(enable_return_routed_experts=True)
    assert make_moe_engine().rollout([1], max_new_tokens=1).routed_experts is None
