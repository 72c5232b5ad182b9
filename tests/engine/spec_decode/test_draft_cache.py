"""The on-disk cache of draft models that the engine trains from scratch."""

import os
import shutil
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout.engine.config import EngineConfig
from rollout.engine.spec_decode import draft_cache
from rollout.engine.spec_decode.draft_cache import (
    DIRECTORY_VARIABLE,
    ENTRY_PATTERN,
    get_cache_directory,
)
from rollout.engine.spec_decode.training import sizes
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    MANUAL_TRAINING_OPTIONS,
    assert_same_tensors,
    generate_seeded,
)
from tests.utils.draft_training import (
    EVALUATION_PROMPTS,
    copy_draft_weights,
    get_trainer,
    run_training_steps,
)
from tests.utils.stepping import get_core


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def make_cached_engine(make_engine, target_path, cache_directory, monkeypatch):
    """A factory of engines that have generated once."""
    monkeypatch.setattr(sizes, "CPU_BATCH_TOKEN_COUNT", 32)

    def make_cached_engine(path=target_path, **options):
        options = MANUAL_TRAINING_OPTIONS | CHAIN_OPTIONS | options
        engine = make_engine(path, speculative_draft_cache=str(cache_directory), **options)
        generate_seeded(engine, EVALUATION_PROMPTS, max_new_tokens=4)
        return engine

    return make_cached_engine


def train_and_write(engine, step_count=1):
    run_training_steps(engine, step_count)
    get_core(engine).speculator.draft_cache.wait_for_write()


def test_model_in_memory_uses_the_entry_of_its_checkpoint(make_cached_engine, target_path):
    engine = make_cached_engine()
    train_and_write(engine)
    new_engine = make_cached_engine(AutoModelForCausalLM.from_pretrained(target_path))
    assert_same_tensors(copy_draft_weights(new_engine), copy_draft_weights(engine))


def test_new_engine_continues_from_cached_weights(make_cached_engine, cache_directory):
    engine = make_cached_engine()
    assert not cache_directory.exists()
    train_and_write(engine, 3)
    (entry_path,) = cache_directory.glob(ENTRY_PATTERN)
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    assert entry_path.stat().st_mode & 0o777 == 0o600

    new_engine = make_cached_engine()
    assert_same_tensors(copy_draft_weights(new_engine), copy_draft_weights(engine))
    train_and_write(new_engine)
    assert get_trainer(new_engine).model.optimizer.step_count == 4


def get_merged_weights(engine):
    """Return the weights that the engine's next training interval starts from."""
    speculator = get_core(engine).speculator
    delta = speculator.draft_cache.pop_delta()
    if delta is not None:
        speculator.trainer.add_delta(delta)
    return speculator.trainer.model.get_ema_weights()


def train_without_write(engine, step_count):
    with mock.patch.object(draft_cache.DraftCache, "start_write"):
        run_training_steps(engine, step_count)


@pytest.mark.parametrize(
    ("step_counts", "second_seed", "expected_first_share"),
    [((2, 2), 0, 0.5), ((2, 2), 1, 1), ((3, 1), 0, 1), ((1, 3), 0, 0)],
    ids=["mean", "other-initialization", "first-ahead", "second-ahead"],
)
def test_second_replica_merges_its_weights_with_the_first(
    make_cached_engine, step_counts, second_seed, expected_first_share
):
    first, second = make_cached_engine(), make_cached_engine(random_seed=second_seed)
    generate_seeded(second, [[7, 8, 9]], max_new_tokens=30)
    for engine, step_count in zip((first, second), step_counts, strict=True):
        train_without_write(engine, step_count - 1)
        train_and_write(engine)
    first_weights, second_weights = copy_draft_weights(first), copy_draft_weights(second)
    assert not torch.equal(first_weights["fc.weight"], second_weights["fc.weight"])
    cached_weights = copy_draft_weights(make_cached_engine())
    for name, merged_weight in get_merged_weights(second).items():
        expected = second_weights[name].lerp(first_weights[name], expected_first_share)
        torch.testing.assert_close(merged_weight, expected)
        torch.testing.assert_close(cached_weights[name], expected)
    assert get_trainer(second).model.optimizer.step_count == max(step_counts)


def test_merged_weights_reach_the_drafter_after_the_next_interval(make_cached_engine):
    ahead, lagging = make_cached_engine(), make_cached_engine(random_seed=1)
    train_and_write(ahead, 2)

    def compute_similarity():
        weights = [copy_draft_weights(engine)["fc.weight"].flatten() for engine in (ahead, lagging)]
        return torch.cosine_similarity(*weights, dim=0)

    train_and_write(lagging)
    assert compute_similarity() < 0.1
    train_and_write(lagging)
    assert compute_similarity() > 0.99


def test_oom_in_a_merge_is_raised_after_the_collectives_of_the_interval(make_cached_engine):
    """Only the first rank merges, and the others would otherwise wait for it."""
    ahead, lagging = make_cached_engine(), make_cached_engine()
    train_and_write(ahead, 2)
    train_and_write(lagging)
    optimizer = get_trainer(lagging).model.optimizer
    with (
        mock.patch.object(optimizer, "add_delta", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError, match="draft training ran out of memory"),
    ):
        lagging.train_draft(0)
    lagging.train_draft(0)
    assert get_trainer(lagging).step_count == 2


def test_engine_does_not_merge_with_its_own_entry(make_cached_engine):
    engine = make_cached_engine()
    train_without_write(engine, 10)
    train_and_write(engine)
    train_and_write(engine)
    assert get_core(engine).speculator.draft_cache.pop_delta() is None


@pytest.mark.parametrize("fault", ["truncated", "flipped-byte", "other-model", "other-owner"])
def test_bad_entry_is_ignored_with_one_log_line(
    make_cached_engine, cache_directory, target_path, tmp_path, monkeypatch, caplog, fault
):
    train_and_write(make_cached_engine())
    (entry_path,) = cache_directory.glob(ENTRY_PATTERN)
    contents = bytearray(entry_path.read_bytes())
    if fault == "truncated":
        del contents[len(contents) // 2 :]
    elif fault == "flipped-byte":
        contents[len(contents) // 2] ^= 1
    elif fault == "other-model":
        other_engine = make_cached_engine(shutil.copytree(target_path, tmp_path / "other"))
        assert get_trainer(other_engine).step_count == 0
        train_and_write(other_engine)
        (other_path,) = set(cache_directory.glob(ENTRY_PATTERN)) - {entry_path}
        contents = other_path.read_bytes()
    else:
        monkeypatch.setattr(os, "geteuid", lambda: entry_path.stat().st_uid + 1)
    entry_path.write_bytes(contents)
    assert get_trainer(make_cached_engine()).step_count == 0
    (message,) = caplog.messages
    assert message.startswith("ignoring the cached draft model")
    assert "\n" not in message


def test_write_evicts_only_old_entries(make_cached_engine, cache_directory, monkeypatch):
    monkeypatch.setattr(draft_cache, "MAX_CACHE_BYTES", 4 << 20)
    old_entry = cache_directory / f"draft-{'0' * draft_cache.KEY_LENGTH}.pt"
    abandoned_entry = cache_directory / ".rollout-1" / old_entry.name
    unrelated_file = cache_directory / "draft-mine.pt"
    abandoned_entry.parent.mkdir(parents=True)
    for path in (old_entry, abandoned_entry, unrelated_file):
        path.write_bytes(bytes(4 << 20))
        os.utime(path, (0, 0))
    train_and_write(make_cached_engine())
    assert len(list(cache_directory.glob(ENTRY_PATTERN))) == 1
    assert not abandoned_entry.parent.exists()
    assert unrelated_file.exists()
    assert not old_entry.exists()


def test_failed_write_is_only_logged(make_cached_engine, cache_directory, caplog):
    engine = make_cached_engine()
    cache_directory.touch()
    train_and_write(engine)
    assert "cannot write the cached draft model" in caplog.text


def test_option_and_environment_select_directory(monkeypatch, tmp_path):
    def get_directory(**options):
        config = EngineConfig(model_path="model", speculative_algorithm="auto", **options)
        return get_cache_directory(config)

    assert get_directory() is None, "the tests must not use the user's cache"
    assert get_directory(speculative_draft_cache=str(tmp_path)) == tmp_path
    monkeypatch.delenv(DIRECTORY_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert get_directory() == tmp_path / "rollout-engine" / "drafts"
    assert get_directory(speculative_draft_cache="none") is None
    assert get_directory(speculative_draft_model_path="draft") is None
