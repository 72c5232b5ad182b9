"""Models with sliding windows hold more tokens in the same KV bytes, with the same results."""

from dataclasses import replace

import pytest
import torch

from rollout.engine.kv_cache.groups import choose_cache_groups, locate_layers
from rollout.engine.spec_decode.training.feature_extractor import FeatureExtractor
from tests.engine.layers.test_routed_experts import assert_routing_matches
from tests.engine.spec_decode.test_mtp import save_with_head
from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import assert_close, assert_matches, get_responses, get_samples
from tests.utils.dflash_formats import DFLASH_FORMATS, TARGET_VOCAB_SIZE
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    TREE_OPTIONS,
    assert_same_samples,
    compute_acceptance_length,
    generate_seeded,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.models import (
    make_random_prompts,
    make_tiny_moe_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.mtp_models import MtpReference
from tests.utils.paged_memory import get_pool_sizer
from tests.utils.scheduling import CPU_LIKE_CONFIG
from tests.utils.stepping import get_core

# Seven of eight layers have a sliding window.
MODEL_CONFIG = {
    "num_hidden_layers": 8,
    "intermediate_size": 32,
    "use_sliding_window": True,
    "sliding_window": 10,
    "max_window_layers": 1,
}
SMALL_PAGES = {"page_size": 4, "chunked_prefill_size": 24}


@pytest.fixture(scope="module")
def model():
    return make_predictable_model("qwen2", **MODEL_CONFIG)


@pytest.fixture(scope="module")
def model_path(model, tmp_path_factory):
    return save_checkpoint(model, tmp_path_factory.mktemp("sliding"), make_tiny_tokenizer())


@pytest.fixture
def make_engine_pair(make_engine, model_path, monkeypatch):
    """Starts an engine with window groups, and one whose layers all share one page table."""
    # The tiny draft models are large in relation to their target.
    monkeypatch.setattr("rollout.engine.kv_cache.groups.MAX_SHORT_REQUEST_BYTES_RATIO", 2.5)

    def start_engines(**options):
        engine = make_engine(model_path, **SMALL_PAGES | options)
        assert get_core(engine).resolved_config.has_window_groups
        with monkeypatch.context() as patch:
            patch.setattr("rollout.engine.kv_cache.groups.MAX_GROUP_COUNT", 1)
            return engine, make_engine(model_path, **SMALL_PAGES | options)

    return start_engines


@pytest.mark.parametrize(
    ("sliding_windows", "draft_layer_count", "expected_group_count"),
    [
        pytest.param([128, 0] * 12, 1, 2, id="gpt-oss"),
        pytest.param([4096, 4096, 4096, 0] * 8, 1, 4, id="olmo-3"),
        pytest.param(([1024] * 5 + [0]) * 5 + [1024] * 4, 0, 7, id="gemma-3"),
        pytest.param([4096] * 32, 0, 8, id="mistral"),
        pytest.param([4096] * 32, 5, 2, id="large-draft-model"),
        pytest.param([32768] * 32, 0, 1, id="window-spans-the-context"),
        pytest.param([128] + [0] * 31, 0, 1, id="one-sliding-layer"),
        pytest.param([128, 0, 32768, 128], 0, 2, id="two-windows"),
    ],
)
def test_group_count_depends_on_windows_and_draft_model(
    sliding_windows, draft_layer_count, expected_group_count
):
    def measure_page_bytes(config):
        locations = locate_layers(sliding_windows, config.cache_group_count)
        assert len(set(locations)) == len(sliding_windows)
        return len({location.index_in_group for location in locations}) + draft_layer_count

    config = replace(CPU_LIKE_CONFIG, context_length=32768)
    config = choose_cache_groups(config, sliding_windows, measure_page_bytes)
    assert config.cache_group_count == expected_group_count
    locations = locate_layers(sliding_windows, expected_group_count)
    for window, location in zip(sliding_windows, locations, strict=True):
        assert location.group_index == 0 or 0 < window <= config.sliding_window


def test_same_kv_bytes_need_no_preemption_and_give_identical_results(make_engine_pair, monkeypatch):
    monkeypatch.setattr("rollout.engine.scheduler.prefill_policy.HEADROOM_TOKENS", 0)
    engines = make_engine_pair(
        kv_cache_bytes=220_000, max_total_tokens=None, enable_deterministic_inference=True
    )
    sampling = {"max_new_tokens": 10, "sampling_seed": 7}
    batch, expected = (
        engine.rollout(make_random_prompts(20, 20), **sampling) for engine in engines
    )
    assert batch.report.preemptions == 0 < expected.report.preemptions
    assert get_responses(batch) == get_responses(expected)
    assert torch.equal(batch.logprobs, expected.logprobs)


def test_same_kv_bytes_hold_longer_requests_and_their_next_turn(make_engine_pair, model, device):
    engine, ungrouped_engine = make_engine_pair(
        device=device, kv_cache_bytes=800_000, max_total_tokens=None
    )
    assert ungrouped_engine.context_length < 200
    batch = assert_matches(engine, model, make_random_prompts(301), n=3, max_new_tokens=18)
    assert batch.report.preemptions == 0
    prompt, response, _ = next(get_samples(batch))
    batch = assert_matches(engine, model, [prompt + response + [1, 2]], max_new_tokens=2)
    assert batch.report.cached_tokens == 316


@pytest.mark.parametrize(
    "options",
    [CHAIN_OPTIONS, TREE_OPTIONS | {"kv_cache_dtype": "fp8_e4m3"}],
    ids=["chain", "fp8-tree"],
)
def test_speculation_gives_the_same_samples(make_engine_pair, model, device, tmp_path, options):
    draft_path = write_draft_checkpoint(tmp_path, model, noise_scale=0.08)
    engines = make_engine_pair(device=device, **make_draft_options(draft_path), **options)
    prompts = make_random_prompts(30) * 2 + make_random_prompts(3)
    params = [{"sampling_seed": seed} for seed in range(3)]
    actual, expected = (generate_seeded(engine, prompts, params) for engine in engines)
    assert_same_samples(actual, expected)
    assert compute_acceptance_length(actual) > 1.2


@pytest.mark.parametrize("drafter", ["from_scratch", "dflash", "mtp"])
def test_auto_speculation_with_swapping_and_an_adapter_gives_plain_samples(
    make_engine, monkeypatch, tmp_path, drafter
):
    monkeypatch.setattr("rollout.engine.kv_cache.groups.MAX_SHORT_REQUEST_BYTES_RATIO", 4)
    monkeypatch.setattr("rollout.engine.scheduler.prefill_policy.HEADROOM_TOKENS", 0)
    monkeypatch.setattr("rollout.engine.spec_decode.training.sizes.CPU_BATCH_TOKEN_COUNT", 32)
    config = MODEL_CONFIG | {"num_hidden_layers": 3, "vocab_size": TARGET_VOCAB_SIZE}
    model = make_predictable_model("qwen2", **config)
    head_tensors = MtpReference("mimo", model).get_checkpoint_tensors() if drafter == "mtp" else {}
    path = save_with_head("mimo", model, head_tensors, tmp_path / "target")
    options = SMALL_PAGES | TREE_OPTIONS | {"max_total_tokens": 32, "max_running_requests": 3}
    if drafter == "dflash":
        options |= DFLASH_FORMATS["z-lab"].write_files(tmp_path / "draft")
    options |= {"speculative_algorithm": "auto", "speculative_training_share": 0}
    engine = make_engine(path, enable_lora=True, **options)
    assert get_core(engine).resolved_config.has_window_groups
    _, adapter_arguments, merged_model = make_lora_adapter(model, 0, ["q_proj", "v_proj"])
    engine.load_lora_adapter_from_tensors("math", *adapter_arguments)

    # With two likely ids, even a random draft model's trees have accepted branches.
    sampling = {"n": 2, "max_new_tokens": 14, "sampling_seed": 7, "logit_bias": {3: 20.0, 4: 20.0}}
    prompts = make_random_prompts(13)
    expected = make_engine(merged_model).rollout(prompts, **sampling)
    engine.rollout(prompts, max_new_tokens=2)
    engine.train_draft(0)
    batch = engine.rollout(prompts, lora_path="math", **sampling)
    assert get_responses(batch) == get_responses(expected)
    assert_close(batch.logprobs, expected.logprobs)
    assert batch.report.accepted_drafts > 0
    assert batch.report.preemptions > 0
    assert get_core(engine).model_runner.host_kv_storage.allocated_bytes > 0


def test_draft_training_prefill_reuses_window_pages(make_engine_pair, device):
    """The sequence is longer than the ring buffer of a window group."""
    sequences = [torch.tensor(prompt).int().numpy() for prompt in make_random_prompts(168)]
    hidden_states = []
    for engine in make_engine_pair(device=device, **MANUAL_TRAINING_OPTIONS):
        engine.rollout([1], max_new_tokens=1)
        core = get_core(engine)
        runner = core.model_runner
        extractor = FeatureExtractor(runner, core.resolved_config)
        with core.scheduler.lease_pages() as lease, runner.stream.activate():
            available_page_count = lease.available_page_count
            for _ in extractor.run_prefills(sequences, lease):
                leased_page_count = available_page_count - lease.available_page_count
                assert leased_page_count == core.resolved_config.count_request_pages(168)
            hidden_states.append(runner.buffers.activations.normed[:24].cpu())
    assert_close(*hidden_states)


def test_window_pages_follow_a_pool_that_grows_after_a_resume(
    make_engine, model, model_path, monkeypatch
):
    monkeypatch.setattr("rollout.engine.memory.slab_layout.SLAB_BYTES", 64 << 10)
    engine = make_engine(model_path, context_length=48, max_total_tokens=400, **SMALL_PAGES)
    engine.release_memory_occupation()
    with engine.awake(model):
        initial_page_count = get_pool_sizer(engine).page_count
        assert_matches(engine, model, make_random_prompts(30, 41), n=3, max_new_tokens=6)
        assert get_pool_sizer(engine).page_count > initial_page_count


def test_routed_experts_cover_tokens_whose_window_pages_are_freed(make_engine, device, tmp_path):
    model = make_tiny_moe_model("mixtral", sliding_window=6)
    options = SMALL_PAGES | {"device": device, "enable_return_routed_experts": True}
    engine = make_engine(save_checkpoint(model, tmp_path), **options)
    assert get_core(engine).resolved_config.has_window_groups
    assert_routing_matches(engine, model, make_random_prompts(50), n=2, max_new_tokens=12)
