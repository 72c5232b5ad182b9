"""Speculation does not change samples, and batching or caching does not change draft tokens."""

import math

import pytest
import torch

from rollout.engine.scheduler.draft_tree import NO_DRAFT_TREE
from rollout.engine.spec_decode.controller import SpeculationController
from tests.utils.assertions import assert_close
from tests.utils.distributions import LIKELY_TOKENS, assert_sequences_match_distribution
from tests.utils.draft_models import (
    AUX_LAYER_IDS_KEY,
    CHAIN_OPTIONS,
    DRAFT_CONFIG,
    DRAFT_NOISE_SCALES,
    SAMPLING_VARIANTS,
    TREE_OPTIONS,
    assert_same_samples,
    assert_same_samples_and_verify_counts,
    compute_acceptance_length,
    cycle_draft_trees,
    generate_seeded,
    get_drafts_by_prefix_length,
    get_eagle3_shapes,
    get_meta_info,
    get_verify_counts,
    make_draft_options,
    make_predictable_model,
    make_random_tensors,
    record_drafts,
    write_checkpoint_files,
    write_draft_checkpoint,
)
from tests.utils.models import make_random_prompts, make_tiny_tokenizer, save_checkpoint

ACCEPTANCE_LENGTH_RANGES = {"good": (1.5, 4), "poor": (1.05, 2), "random": (1, 1.6)}

chain_and_tree = pytest.mark.parametrize(
    "tree_options", [CHAIN_OPTIONS, TREE_OPTIONS], ids=["chain", "tree"]
)


@pytest.fixture
def baseline_engine(make_engine, target_path):
    """An engine without speculation."""
    return make_engine(target_path)


@pytest.fixture
def make_speculative_engine(make_engine, target_path, draft_paths):
    def make_speculative_engine(quality="good", **options):
        return make_engine(target_path, **make_draft_options(draft_paths[quality]), **options)

    return make_speculative_engine


def get_top_logprobs(result):
    entries_by_token = result["meta_info"]["output_top_logprobs"]
    return [[entry[:2] for entry in entries] for entries in entries_by_token]


def find_verify_step_starts(chain_drafts, token_ids, prompt_length):
    """Return the sequence length before each verification step, by replaying the acceptance."""
    step_starts = []
    length = prompt_length
    while length < len(token_ids):
        step_starts.append(length)
        for draft_id in chain_drafts[length]:
            if token_ids[length : length + 1] != [draft_id]:
                break
            length += 1
        length += 1
    return step_starts


@chain_and_tree
@pytest.mark.parametrize(
    ("quality", "page_size"), [("good", 1), ("good", 4), ("poor", 16), ("random", 4)]
)
def test_seeded_samples_do_not_depend_on_draft_model(
    baseline_engine, make_speculative_engine, tree_options, quality, page_size
):
    prompts = make_random_prompts(1, 2, 5, 16, 17, 33, 9, 4)
    params = [{}, *SAMPLING_VARIANTS]
    engine = make_speculative_engine(quality, page_size=page_size, **tree_options)
    results = generate_seeded(engine, prompts, params)
    assert_same_samples(results, generate_seeded(baseline_engine, prompts, params))
    min_length, max_length = ACCEPTANCE_LENGTH_RANGES[quality]
    assert min_length <= compute_acceptance_length(results) <= max_length


@chain_and_tree
def test_mixed_batch_matches_baseline_and_accepts_drafts_on_each_device(
    make_engine, target_path, make_speculative_engine, device, tree_options
):
    prompts = make_random_prompts(300, 1, 2, 5, 16, 17, 33, 9)
    params = [{"n": 6}, *SAMPLING_VARIANTS]
    expected = generate_seeded(make_engine(target_path, device=device), prompts, params)
    engine = make_speculative_engine(device=device, **tree_options)
    uncached_results = generate_seeded(engine, prompts, params)
    cached_results = generate_seeded(engine, prompts, params)
    for results in (uncached_results, cached_results):
        assert_same_samples(results, expected)
        assert compute_acceptance_length(results) > 1.5
    assert get_meta_info(cached_results, "cached_tokens")[0] > 0
    assert get_verify_counts(cached_results) == get_verify_counts(uncached_results)


def test_tree_has_higher_acceptance_length_than_chain(make_speculative_engine):
    prompts = make_random_prompts(*[5] * 32)
    chain_results = generate_seeded(make_speculative_engine("poor", **CHAIN_OPTIONS), prompts)
    tree_results = generate_seeded(make_speculative_engine("poor", **TREE_OPTIONS), prompts)
    assert compute_acceptance_length(tree_results) > 1.1 * compute_acceptance_length(chain_results)


@pytest.mark.parametrize(
    ("tree_options", "page_size"),
    [(CHAIN_OPTIONS, 16), (TREE_OPTIONS, 4), (TREE_OPTIONS, 1)],
    ids=["chain", "tree", "tree-page-size-1"],
)
@pytest.mark.slow
def test_draft_tokens_do_not_depend_on_batching_caching_or_chunking(
    make_speculative_engine, monkeypatch, tree_options, page_size
):
    prefix, *suffixes = make_random_prompts(32, 0, 1, 2, 7)
    prompts = [prefix + suffix for suffix in suffixes]
    drafts = record_drafts(monkeypatch)
    options = tree_options | {"page_size": page_size}
    engine = make_speculative_engine(**options)
    expected_results = []
    for prompt in prompts:
        expected_results += generate_seeded(engine, [prompt], n=2)
        engine.flush_cache()
    expected_drafts = drafts.copy()
    assert compute_acceptance_length(expected_results) > 1.5

    def generate_and_compare(engine):
        drafts.clear()
        results = generate_seeded(engine, prompts, n=2)
        assert_same_samples_and_verify_counts(results, expected_results)
        assert drafts == expected_drafts
        return results

    # The first call reuses pages that the same prefill fills, and the second the prefix cache.
    assert get_meta_info(generate_and_compare(engine), "cached_tokens")[-2] >= 32
    assert get_meta_info(generate_and_compare(engine), "cached_tokens")[0] >= 16
    generate_and_compare(make_speculative_engine(chunked_prefill_size=7, **options))


@chain_and_tree
@pytest.mark.slow
def test_preemption_changes_neither_samples_nor_acceptance(make_speculative_engine, tree_options):
    prompts = make_random_prompts(3, 9)
    large_engine = make_speculative_engine(page_size=4, max_total_tokens=4096, **tree_options)
    small_engine = make_speculative_engine(page_size=4, max_total_tokens=160, **tree_options)
    expected = generate_seeded(large_engine, prompts, max_new_tokens=100)
    results = generate_seeded(small_engine, prompts, max_new_tokens=100)
    assert any(get_meta_info(results, "num_retractions"))
    assert_same_samples_and_verify_counts(results, expected)


@chain_and_tree
def test_pages_cached_during_decode_give_same_drafts_as_prefill(
    make_speculative_engine, monkeypatch, tree_options
):
    engine = make_speculative_engine(page_size=4, **tree_options)
    (prompt,) = make_random_prompts(5)
    token_ids = prompt + generate_seeded(engine, [prompt], max_new_tokens=30)[0]["output_ids"]
    prompts = [token_ids[:length] for length in (13, 17, 22, 29, 33)]

    drafts = record_drafts(monkeypatch)
    cached_results = generate_seeded(engine, prompts, sampling_seed=1, max_new_tokens=12)
    cached_drafts = drafts.copy()
    engine.flush_cache()
    drafts.clear()
    uncached_results = generate_seeded(engine, prompts, sampling_seed=1, max_new_tokens=12)
    assert get_meta_info(cached_results, "cached_tokens") == [12, 16, 20, 28, 32]
    assert_same_samples(cached_results, uncached_results)
    assert cached_drafts == drafts


@chain_and_tree
@pytest.mark.parametrize("skipped_step_count", [3, 6])
def test_drafting_after_steps_without_drafts_matches_drafting_after_prefill(
    baseline_engine, make_speculative_engine, monkeypatch, tree_options, skipped_step_count
):
    forced_trees = [NO_DRAFT_TREE] * skipped_step_count
    choose_tree = SpeculationController.choose_tree
    monkeypatch.setattr(
        SpeculationController,
        "choose_tree",
        lambda *args: forced_trees.pop() if forced_trees else choose_tree(*args),
    )
    engine = make_speculative_engine(page_size=4, **tree_options)
    drafts = record_drafts(monkeypatch)
    prompts = make_random_prompts(6, 9)
    params = [{"max_new_tokens": skipped_step_count + 24}, {"max_new_tokens": skipped_step_count}]
    results = generate_seeded(engine, prompts, params, top_logprobs_num=[0, 3])
    expected = generate_seeded(baseline_engine, prompts, params, top_logprobs_num=[0, 3])
    assert_same_samples(results, expected)
    assert_close(get_top_logprobs(results[1]), get_top_logprobs(expected[1]))

    resumed_drafts = {key: draft_ids for key, draft_ids in drafts.items() if draft_ids}
    drafts.clear()
    engine.flush_cache()
    longer_prompt = prompts[0] + results[0]["output_ids"][:skipped_step_count]
    prefilled_results = generate_seeded(engine, [longer_prompt], max_new_tokens=24)
    assert get_verify_counts(results) == [*get_verify_counts(prefilled_results), 0]
    assert resumed_drafts == drafts


@chain_and_tree
def test_sliding_window_applies_to_draft_tokens(make_engine, tmp_path, tree_options):
    model = make_predictable_model("mistral", sliding_window=5)
    model_path = save_checkpoint(model, tmp_path / "model", make_tiny_tokenizer())
    draft_path = write_draft_checkpoint(tmp_path / "draft", model, DRAFT_NOISE_SCALES["good"])
    engine = make_engine(model_path, page_size=4, **make_draft_options(draft_path), **tree_options)
    prompts = make_random_prompts(2, 30)
    results = generate_seeded(engine, prompts, n=2)
    assert_same_samples(results, generate_seeded(make_engine(model_path), prompts, n=2))
    assert compute_acceptance_length(results) > 1.5


@chain_and_tree
def test_stop_conditions_truncate_accepted_tokens(
    baseline_engine, make_speculative_engine, tree_options
):
    (prompt,) = make_random_prompts(6)
    output_ids = generate_seeded(baseline_engine, [prompt])[0]["output_ids"]
    decode = baseline_engine.tokenizer.decode
    params = [{"stop_token_ids": [token_id]} for token_id in output_ids[:8]]
    params += [{"stop": decode(output_ids[index : index + 2])} for index in range(8)]
    params += [{"max_new_tokens": count, "stop_token_ids": [output_ids[4]]} for count in range(8)]
    prompts = [prompt] * len(params)
    results = generate_seeded(make_speculative_engine(**tree_options), prompts, params)
    assert_same_samples(results, generate_seeded(baseline_engine, prompts, params))
    assert compute_acceptance_length(results[:8]) > 1.5


def test_report_counts_only_steps_and_drafts_before_stop_string(
    make_speculative_engine, monkeypatch
):
    engine = make_speculative_engine(**CHAIN_OPTIONS)
    all_drafts = record_drafts(monkeypatch)
    (prompt,) = make_random_prompts(6)
    output_ids = generate_seeded(engine, [prompt])[0]["output_ids"][:4]
    drafts = get_drafts_by_prefix_length(all_drafts, prompt + output_ids)
    step_starts = find_verify_step_starts(drafts, prompt + output_ids, len(prompt))

    accepted_counts = []
    for stop_id in output_ids:
        generate_seeded(engine, [prompt], stop=engine.tokenizer.decode([stop_id]))
        output_length = output_ids.index(stop_id) + 1
        step_count = sum(1 for start in step_starts if start < len(prompt) + output_length)
        report = engine.last_report
        assert report.generated_tokens == output_length
        assert report.draft_checks == step_count
        assert report.accepted_drafts == output_length - step_count
        accepted_counts.append(report.accepted_drafts)
    assert max(accepted_counts) > 0


@pytest.mark.parametrize("top_k", [1, 3])
def test_prompts_near_context_length_match_baseline(
    make_engine, target_path, make_speculative_engine, top_k
):
    options = {"context_length": 32, "max_total_tokens": 32}
    engine = make_speculative_engine(
        speculative_num_steps=4, speculative_eagle_topk=top_k, **options
    )
    prompts = make_random_prompts(*range(24, 33))
    results = generate_seeded(engine, prompts)
    assert get_meta_info(results, "completion_tokens") == list(range(8, -1, -1))
    assert_same_samples(results, generate_seeded(make_engine(target_path, **options), prompts))


def test_changing_tree_every_step_does_not_change_samples(
    baseline_engine, make_speculative_engine, monkeypatch
):
    cycle_draft_trees(monkeypatch)
    prompts = make_random_prompts(*[5] * 8)
    params = [{"max_new_tokens": count} for count in range(4, 36, 4)]
    engine = make_speculative_engine()
    results = generate_seeded(engine, prompts, params)
    assert_same_samples(results, generate_seeded(baseline_engine, prompts, params))
    assert engine.last_report.tokens_per_check > 1.5


@chain_and_tree
def test_sequences_match_exact_distribution_with_random_draft_model(
    make_engine, tmp_path, device, tree_options
):
    draft_vocab_size = len(LIKELY_TOKENS)
    tensors = make_random_tensors(get_eagle3_shapes(draft_vocab_size=draft_vocab_size))
    tensors["d2t"] = torch.tensor(LIKELY_TOKENS) - torch.arange(draft_vocab_size)
    config = DRAFT_CONFIG | {"draft_vocab_size": draft_vocab_size, AUX_LAYER_IDS_KEY: [0, 1, 2]}
    draft_path = write_checkpoint_files(tmp_path, config, tensors)
    engine = make_engine(device=device, **make_draft_options(draft_path), **tree_options)
    params = {"temperature": 0.7, "top_p": 0.9, "logit_bias": {1: -math.inf}, "max_new_tokens": 3}
    batch = assert_sequences_match_distribution(engine, 1000 if device == "cpu" else 20_000, params)
    assert batch.report.accepted_drafts > 200
