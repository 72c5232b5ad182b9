"""Models with Gated DeltaNet layers match transformers, on every path that moves their state."""

import copy

import pytest
import torch

from rollout import Engine
from tests.utils.assertions import (
    GREEDY,
    assert_close,
    assert_matches,
    compute_response_logprobs,
    get_responses,
    get_samples,
)
from tests.utils.draft_models import (
    DRAFT_NOISE_SCALES,
    MANUAL_TRAINING_OPTIONS,
    assert_same_samples,
    compute_acceptance_length,
    cycle_draft_trees,
    generate_seeded,
    make_draft_options,
    write_draft_checkpoint,
)
from tests.utils.hybrid_models import HYBRID_CONFIGS, make_tiny_hybrid_model
from tests.utils.models import (
    EMBEDDING,
    SMALL_ENGINE_OPTIONS,
    VOCAB_LIMIT,
    make_random_prompts,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.stepping import get_core


@pytest.fixture(scope="module")
def policy():
    return make_tiny_hybrid_model()


@pytest.fixture(scope="module")
def checkpoint(policy, tmp_path_factory):
    return save_checkpoint(policy, tmp_path_factory.mktemp("hybrid"), make_tiny_tokenizer())


@pytest.fixture
def engine(make_engine):
    """Eight rows, and as many more slots for snapshots."""
    engine = make_engine(max_running_requests=8)
    yield engine
    get_core(engine).check_invariants()


def count_cached_tokens(engine, model, prompts, **sampling):
    return assert_matches(engine, model, prompts, **sampling).report.cached_tokens


@pytest.mark.parametrize("model_type", HYBRID_CONFIGS)
def test_family_matches_with_chunked_prefill_prefix_cache_groups_and_preemption(
    make_engine, tmp_path, model_type, device
):
    model = make_tiny_hybrid_model(model_type)
    engine = make_engine(
        save_checkpoint(model, tmp_path),
        device=device,
        chunked_prefill_size=70,
        max_total_tokens=224,
        max_running_requests=8,
    )
    assert_matches(engine, model, make_random_prompts(1, 2, 17, 33), max_new_tokens=18)

    prompts = make_random_prompts(100, seed=1)
    assert count_cached_tokens(engine, model, prompts, max_new_tokens=2) == 0
    assert count_cached_tokens(engine, model, prompts, max_new_tokens=2) == 96

    prompts = make_random_prompts(35, seed=2)
    batch = assert_matches(engine, model, prompts, n=2, temperature=1, max_new_tokens=100)
    assert batch.report.preemptions > 0
    get_core(engine).check_invariants()


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "qwen3_next"])
def test_two_ranks_match_with_prefix_cache_preemption_rejected_drafts_and_an_update(
    monkeypatch, tmp_path, model_type
):
    monkeypatch.setattr("rollout.engine.scheduler.prefill_policy.HEADROOM_TOKENS", 0)
    model = make_tiny_hybrid_model(model_type)
    checkpoint = save_checkpoint(make_tiny_hybrid_model(model_type, seed=1), tmp_path)
    options = SMALL_ENGINE_OPTIONS | MANUAL_TRAINING_OPTIONS
    options |= {
        "tp_size": 2,
        "placement": "trainer",
        "speculative_num_steps": 1,
        "page_size": 4,
        "chunked_prefill_size": 16,
        "max_total_tokens": 32,
        "max_running_requests": 2,
    }

    def check_rank():
        with Engine(checkpoint, **options) as engine:
            engine.update_weights_from_tensor(model)
            prompts = make_random_prompts(21)
            assert_matches(engine, model, prompts, max_new_tokens=1)
            sampling = {"n": 2, "temperature": 1, "max_new_tokens": 5}
            report = assert_matches(engine, model, prompts, **sampling).report
            assert report.cached_tokens >= 2 * 16
            assert report.preemptions > 0
            assert report.draft_checks > report.accepted_drafts

    run_in_rank_threads(2, check_rank)


@pytest.mark.gpu
def test_bfloat16_error_at_real_head_sizes_is_comparable_to_that_of_transformers(
    make_engine, tmp_path
):
    model = make_tiny_hybrid_model(
        head_dim=256,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        max_position_embeddings=4096,
    )
    path = save_checkpoint(model, tmp_path)
    engine = make_engine(path, device="cuda", dtype="bfloat16", chunked_prefill_size=2304)
    half_model = copy.deepcopy(model)
    # Module.to would also round the RoPE frequencies.
    for weight in half_model.parameters():
        weight.data = weight.data.bfloat16()

    engine_error = 0
    transformers_error = 0
    # The first prefill batch is too long for a CUDA graph, and the second is not.
    prompts = make_random_prompts(9, 140, 2400)
    batch = engine.rollout(prompts, n=2, max_new_tokens=40, ignore_eos=True)
    for prompt, response, logprobs in get_samples(batch):
        expected = compute_response_logprobs(model, prompt, response, engine.vocab_limit)
        half_logprobs = compute_response_logprobs(half_model, prompt, response, engine.vocab_limit)
        engine_error += (torch.tensor(logprobs) - expected).abs().sum()
        transformers_error += (half_logprobs - expected).abs().sum()
    assert engine_error < 1.5 * transformers_error


@pytest.mark.parametrize("page_size", [4, 16])
def test_prefix_hit_needs_a_snapshot_at_the_end_of_a_prompt_or_a_turn(
    make_engine, policy, page_size
):
    engine = make_engine(page_size=page_size)
    [prompt] = make_random_prompts(41)
    [response] = get_responses(assert_matches(engine, policy, [prompt], max_new_tokens=30))
    prompts = [[*prompt, *response, 1], [*prompt, *response[:20], 2], [*prompt[:30], 3]]
    cached_counts = [count_cached_tokens(engine, policy, [prompt]) for prompt in prompts]
    assert cached_counts == [64, 32, 0]


def test_state_past_a_stop_string_is_not_cached(engine, policy):
    [prompt] = make_random_prompts(30)
    [response] = get_responses(assert_matches(engine, policy, [prompt], max_new_tokens=40))
    engine.flush_cache()
    # The step that is queued when the host finds this string completes the third interval.
    stop_string = engine.tokenizer.decode(response[:18])
    batch = engine.rollout([prompt], stop=stop_string, max_new_tokens=40, **GREEDY)
    assert get_responses(batch) == [response[:18]]
    assert count_cached_tokens(engine, policy, [[*prompt, *response]]) == 16


def test_snapshots_are_evicted_when_the_slots_run_out(make_engine, policy):
    engine = make_engine(max_running_requests=2)
    prompts = make_random_prompts(*[18] * 5)
    for _ in range(2):
        assert_matches(engine, policy, prompts, n=2, temperature=1, max_new_tokens=2)
    assert count_cached_tokens(engine, policy, prompts[-1:]) == 16
    assert count_cached_tokens(engine, policy, prompts[:1]) == 0
    get_core(engine).check_invariants()


def test_state_slots_share_kv_cache_bytes_and_limit_the_running_requests(make_engine):
    engine = make_engine(kv_cache_bytes=1 << 20, max_total_tokens=None)
    buffers = get_core(engine).model_runner.buffers
    state_bytes = sum(tensor.nbytes for tensor in buffers.gated_delta.state)
    kv_bytes = sum(plane.nbytes for plane in buffers.kv_cache.kv_planes)
    assert state_bytes + kv_bytes == pytest.approx(1 << 20, rel=0.1)
    config = get_core(engine).resolved_config
    assert 1 < config.max_running_requests < config.state_slot_count < 64


def test_scores_match_after_a_rollout_has_cached_the_prompts(engine, policy):
    batch = assert_matches(engine, policy, make_random_prompts(3, 40), n=2, temperature=1)
    assert_close(engine.score(batch).logprobs, batch.logprobs)


def test_partial_rollout_continues_from_new_weights_after_a_release(engine):
    limits = [{"max_new_tokens": 3}, {"max_new_tokens": 24}]
    batch = engine.rollout(make_random_prompts(5, 30), limits, enough=1, ignore_eos=True)
    [group] = batch.unfinished
    old_token_count = len(group.samples[0].output_token_ids)
    new_policy = make_tiny_hybrid_model(seed=1)
    engine.release_memory_occupation()
    with engine.awake(new_policy):
        batch = engine.rollout([], unfinished=[group])
    [(prompt, response, logprobs)] = get_samples(batch)
    expected = compute_response_logprobs(new_policy, prompt, response, VOCAB_LIMIT)
    assert 0 < old_token_count < len(response)
    assert_close(logprobs[old_token_count:], expected[old_token_count:])


def test_snapshot_with_nan_is_dropped(make_engine, policy, tmp_path):
    nan_token_id = VOCAB_LIMIT + 1
    model = copy.deepcopy(policy)
    model.state_dict()[EMBEDDING][nan_token_id] = torch.nan
    engine = make_engine(save_checkpoint(model, tmp_path, make_tiny_tokenizer()))
    [prefix] = make_random_prompts(20)
    result = engine.generate(input_ids=[*prefix, nan_token_id, 5])
    assert result["meta_info"]["finish_reason"]["type"] == "abort"
    assert count_cached_tokens(engine, policy, [prefix]) == 0
    assert count_cached_tokens(engine, policy, [prefix]) == 16


def test_routed_experts_cover_recurrent_layers(make_engine, tmp_path):
    model = make_tiny_hybrid_model("qwen3_5_moe_text")
    engine = make_engine(save_checkpoint(model, tmp_path), enable_return_routed_experts=True)
    for _ in range(2):  # the second call hits the prefix cache
        batch = assert_matches(engine, model, make_random_prompts(20), return_routed_experts=True)
        [(prompt, response, _)] = get_samples(batch)
        output = model.model(torch.tensor([prompt + response[:-1]]), output_router_logits=True)
        expected = torch.stack(output.router_logits, dim=1).topk(2).indices
        assert batch.routed_experts[0].tolist() == expected.tolist()


def test_speculation_rolls_back_rejected_drafts(make_engine, tmp_path, monkeypatch, device):
    cycle_draft_trees(monkeypatch)
    model = make_tiny_hybrid_model()
    model.state_dict()[EMBEDDING].mul_(30)  # the next token depends mostly on the last one
    path = save_checkpoint(model, tmp_path / "target", make_tiny_tokenizer())
    draft_path = write_draft_checkpoint(tmp_path / "draft", model, DRAFT_NOISE_SCALES["good"])
    options = make_draft_options(draft_path) | MANUAL_TRAINING_OPTIONS
    engine = make_engine(path, device=device, chunked_prefill_size=32, **options)
    prompts = make_random_prompts(1, 14, 40)
    expected = generate_seeded(make_engine(path, device=device), prompts, max_new_tokens=40)
    results = generate_seeded(engine, prompts, max_new_tokens=40)
    assert_same_samples(results, expected)
    assert 1.3 < compute_acceptance_length(results) < 3.5
    next_turn = [*prompts[-1], *results[-1]["output_ids"]]
    assert count_cached_tokens(engine, model, [next_turn]) == 64

    # Training prefills its sequences in the scratch slot, and must leave the snapshots intact.
    engine.train_draft(0)
    assert_same_samples(generate_seeded(engine, prompts, max_new_tokens=40), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_size": 32}, "page_size=32"),
        ({"host_kv_cache_bytes": 1000}, "host_kv_cache_bytes=1000"),
        ({"enable_deterministic_inference": True}, "enable_deterministic_inference"),
        ({"speculative_algorithm": "auto", "speculative_eagle_topk": 2}, "eagle_topk=2"),
        ({"json_model_override_args": {"linear_key_head_dim": 32}}, "linear_key_head_dim=32"),
        ({"json_model_override_args": {"num_hidden_layers": 2}}, "full_attention"),
    ],
)
def test_unsupported_option_is_refused_by_name(make_engine, options, message):
    with pytest.raises(ValueError, match=message):
        make_engine(**options)
